"""How the time for a reviewed copy grows with the table: python -m benchmarks.corrections

All the rows have one text, which is the hardest case for telling them apart. In a copy of the whole
output, every second row is changed and marked. The engine is a fake, and is asked once.
"""

import csv
import sys
import tempfile
from pathlib import Path

from beam_vllm.testing import FakeEngine
from benchmarks.cli_scale import measure
from benchmarks.command import write_rows

ENGINE = FakeEngine()
_SIZES = (10_000, 20_000, 40_000)


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def cost(rows: int, has_ids: bool, folder: Path) -> tuple[float, float]:
    """Returns the CPU seconds and the peak megabytes of the run that takes the copy."""
    cells = ({"id": number} if has_ids else {} for number in range(rows))
    write_rows(folder / "in.jsonl", (one | {"text": "The same"} for one in cells))
    command = [sys.executable, "-m", "beam_vllm", "run", "--model=fake", "--prompt={text}"]
    command += ["--engine=benchmarks.corrections:ENGINE", "--temperature=0", "--all_rows"]
    command += [f"--input={folder}/in.jsonl", f"--output={folder}/out.csv"]
    measure(command)
    table = read_table(folder / "out.csv")
    for number in range(0, rows, 2):
        table[number] |= {"answer": f"Mine {number}", "confirmed": "x"}
    with (folder / "copy.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, table[0])
        writer.writeheader()
        writer.writerows(table)
    _, cpu, peak = measure([*command, f"--corrections={folder}/copy.csv"])
    assert [row["answer"] for row in read_table(folder / "out.csv")] == [r["answer"] for r in table]
    return cpu, peak


def main() -> None:
    for has_ids in (True, False):
        for rows in _SIZES:
            with tempfile.TemporaryDirectory() as folder:
                cpu, peak = cost(rows, has_ids, Path(folder))
            kind = "with ids" if has_ids else "with only the text"
            print(f"{rows:,} rows {kind}: {cpu:.1f} s of CPU, {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
