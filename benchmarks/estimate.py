"""`--estimate` against the real run, on skewed and sorted input: python -m benchmarks.estimate"""

import argparse
import contextlib
import io
import os
import random
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import command, servers
from benchmarks.loads import MODEL, Load
from benchmarks.trial import SIMULATOR, simulated_env


def _rows(load: Load, median_words: int) -> list[dict[str, str]]:
    """Log-normal notes before the usual questions, shortest first."""
    draw = random.Random(0)
    words = [word for prompt in replace(load, rows=100).prompts() for word in prompt.split()[2:]]
    lengths = (min(draw.lognormvariate(0, 1), 20) * median_words for _ in range(load.rows))
    prompts = (
        f"Notes: {' '.join(draw.choices(words, k=round(length)))}\n{question}"
        for length, question in zip(lengths, load.prompts(), strict=True)
    )
    return [{"prompt": prompt} for prompt in sorted(prompts, key=len)]


def _figures(line: str) -> list[float]:
    """The estimate, if there is one, and the ends of its range. A time is given in seconds."""
    found = re.findall(r"\d[\d,:]*", line.replace(",", ""))[:3]
    return [sum(int(n) * 60**i for i, n in enumerate(reversed(f.split(":")))) for f in found]


def compare(load: Load, median_words: int, sample: int, tries: int, folder: Path) -> None:
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    command.write_rows(source, _rows(load, median_words))
    flags = [f"--input={source}", "--temperature=0", f"--max_tokens={load.max_tokens}"]
    servers.started(load)
    began = time.perf_counter()
    command.timed(load, *flags, f"--output={output}")
    seconds, rows = time.perf_counter() - began, command.read_rows(output)
    actual = {
        "Prompt tokens": sum(row["prompt_tokens"] for row in rows),
        "Answer tokens": sum(row["completion_tokens"] for row in rows),
        "Time": round(seconds, 1),
    }
    print(f"The run of {load.rows:,} rows: {actual}. Estimates from {sample:,}:", flush=True)
    for _ in range(tries):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            command.timed(load, *flags, f"--estimate={sample}")
        cells = []
        for name, truth in actual.items():
            *value, low, high = _figures(re.findall(f"{name}:(.*)", printed.getvalue())[0])
            place = "inside" if low <= truth <= high else "outside"
            errors = " to ".join(f"{one / truth - 1:+.1%}" for one in value or (low, high))
            cells.append(f"{name} {errors} (truth {place} the range)")
        print(", ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["simulated", "real"], default="simulated")
    parser.add_argument("--model", default=MODEL, help="for real vLLM")
    parser.add_argument("--tries", type=int, default=3, help="estimates, each of another sample")
    parser.add_argument(
        "--sample", type=int, help="rows in each; by default, enough to fill the slots"
    )
    args = parser.parse_args()
    flags = {"enable-prefix-caching": False}  # No run may find another's prompts.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        if args.engine == "simulated":
            os.environ.update(simulated_env(folder))
            sys.path.insert(0, str(SIMULATOR))
            load = Load("simulated", True, 8000, 1024, flags)
            compare(load, 100, args.sample or 1000, args.tries, Path(folder))
        else:
            # So few slots that a small sample fills them.
            flags |= {"max-num-seqs": 4, "max-model-len": 1024, "kv-cache-memory-bytes": 256 << 20}
            load = Load(args.model, False, 160, 16, flags)
            compare(load, 15, args.sample or 40, args.tries, Path(folder))


if __name__ == "__main__":
    main()
