"""What a table of examples costs: python -m benchmarks.examples TABLE COLUMN

TABLE has its texts in a column named `text`, and their answers in COLUMN. For the CPU time, 10,000
of its rows are the examples, and 2,000 others are asked about. For the memory, its texts are joined
at random into 14 MB of examples, and the whole command answers 200 rows on a fake engine.
"""

import argparse
import csv
import random
import sys
import tempfile
import time
from pathlib import Path

from beam_vllm._core import JobRow
from beam_vllm._tables.plan import build_plan
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tasks import make_model
from beam_vllm.testing import FakeEngine
from benchmarks.cli_scale import measure
from benchmarks.command import write_rows

ENGINE = FakeEngine()
_TABLE_BYTES = 14_000_000


def show_memory(rows: list[dict[str, str]], column: str, joined: int, folder: Path) -> None:
    """Each example is made of `joined` texts."""
    draw, count = random.Random(0), 0
    with (folder / "examples.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "answer"])
        while file.tell() < _TABLE_BYTES:
            some, count = draw.choices(rows, k=joined), count + 1
            writer.writerow([f"{' '.join(row['text'] for row in some)} {count}", some[0][column]])
    write_rows(folder / "in.jsonl", ({"text": row["text"]} for row in rows[:200]))
    command = [sys.executable, "-m", "beam_vllm", "run", "--model=fake", "--prompt={text}"]
    command += ["--engine=benchmarks.examples:ENGINE", f"--examples={folder}/examples.csv"]
    command += [f"--input={folder}/in.jsonl", f"--output={folder}/out.jsonl"]
    _, cpu, peak = measure(command)
    print(f"With {count:,} examples in 14 MB: {peak:,.0f} MB at the peak, and {cpu:.0f} s of CPU.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("column")
    args = parser.parse_args()
    with args.table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    settings = TableSettings(prompt="{text}", examples=rows[:10_000], example_answer=args.column)
    examples = build_plan(make_model("chat", "unused", None, {}), settings).questions[0].examples
    began = time.process_time()
    examples.chosen(JobRow.of({"text": "The first row builds the index."}))
    indexed, asked = time.process_time(), rows[-2000:]
    for row in asked:
        examples.chosen(JobRow.of(row))
    each = (time.process_time() - indexed) / len(asked)
    print(
        f"With {len(examples.items):,} examples: {indexed - began:.1f} s for the index, and "
        f"{1000 * each:.2f} ms for each row."
    )
    for joined in (1, 25):
        with tempfile.TemporaryDirectory() as folder:
            show_memory(rows, args.column, joined, Path(folder))


if __name__ == "__main__":
    main()
