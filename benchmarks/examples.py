"""What a table of examples costs.

    python -m benchmarks.examples cost --data FOLDER --rows 1000 [--dummy]
    python -m benchmarks.examples choice TABLE COLUMN

`cost` labels rows of CLINC with ten examples of each label, and without them. `choice` measures the
choosing itself. TABLE has its texts in a column named `text`, and their answers in COLUMN. For the
CPU time, 10,000 of its rows are the examples, and 2,000 others are asked about. For the memory, its
texts are joined at random into 14 MB of examples, and the command answers 200 on a fake engine.
"""

import argparse
import csv
import random
import sys
import tempfile
import time
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import beam_vllm
from beam_vllm._core import JobRow
from beam_vllm._tables.plan import build_plan
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tasks import make_model
from beam_vllm.testing import FakeEngine
from benchmarks import forms, servers
from benchmarks.cli_scale import measure
from benchmarks.command import write_rows
from benchmarks.meter import METER

ENGINE = FakeEngine()
_TABLE_BYTES = 14_000_000
# One small layer of random weights is quick, and leaves the tokenizer and the prefix cache real.
_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
_DUMMY_FLAGS = {"load-format": "dummy", "hf-overrides": _SIZES | _HEADS}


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


def timed_job(
    handler: Any, rows: list[dict[str, str]], **settings: Any
) -> tuple[float, float, Any]:
    """Returns a job's seconds, the tokens that the engine computed for it, and its table."""
    fields = {"cache_salt": uuid.uuid4().hex}  # No job finds another's prompts in the cache.
    before, began = METER.engine_totals()["computed_tokens"], time.perf_counter()
    table = beam_vllm.run(rows, handler, prompt="{text}", inference_args=fields, **settings)
    seconds = time.perf_counter() - began
    return seconds, METER.engine_totals()["computed_tokens"] - before, table


def cost(args: argparse.Namespace) -> None:
    flags = {"max-model-len": 2048} | (_DUMMY_FLAGS if args.dummy else {})
    handler = servers.handler(SimpleNamespace(model=args.model, flags=flags, job="chat", tcp=False))
    whole = forms.data_set(args.data, "clinc")
    rows, labels = whole[: args.rows], sorted({row["gold"] for row in whole})
    timed_job(handler, whole[-4:], choices=labels)  # The engine's first requests are slow.
    print("| Job | Seconds | Computed tokens | Right |")
    for name, more in (("Plain", {}), ("Examples", forms.examples_from(whole[::-1]))):
        seconds, computed, table = timed_job(handler, rows, choices=labels, **more)
        right = sum(row["answer"] == row["gold"] for row in table)
        print(
            f"| {name} | {seconds:.0f} | {computed:,.0f} | {right:,} of {len(rows):,} |", flush=True
        )
        if args.answers:
            write_rows(args.answers / f"{name.lower()}.jsonl", table)
    servers.release()


def choice(args: argparse.Namespace) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)
    own = measures.add_parser("cost")
    own.set_defaults(measure=cost)
    own.add_argument("--data", type=Path, required=True)
    own.add_argument("--rows", type=int, default=15_000)
    own.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    own.add_argument("--dummy", action="store_true", help="count tokens, with random weights")
    own.add_argument("--answers", type=Path, help="a folder for the two tables")
    own = measures.add_parser("choice")
    own.set_defaults(measure=choice)
    own.add_argument("table", type=Path)
    own.add_argument("column")
    args = parser.parse_args()
    args.measure(args)


if __name__ == "__main__":
    main()
