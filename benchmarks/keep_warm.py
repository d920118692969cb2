"""Tries of five rows with `--keep_warm` on real vLLM: python -m benchmarks.keep_warm"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2

from benchmarks import command
from benchmarks.loads import MODEL, Load

_WORDINGS = ["{question}", "Be brief. {question}", "{question} Be exact.", "Please: {question}"]


def _tries(load: Load) -> tuple[list[float], float]:
    """The seconds of each try, and those of the engine alone."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ["BEAM_VLLM_HOME"] = folder  # So that the first try finds no server.
        source = Path(folder, "in.jsonl")
        command.write_rows(source, ({"question": prompt} for prompt in load.prompts()))
        flags = [f"--input={source}", "--limit=5", f"--max_tokens={load.max_tokens}"]
        seconds = []
        try:
            for wording in _WORDINGS:
                began = time.perf_counter()
                argv = command.argv(load, *flags, "--keep_warm=1m", f"--prompt={wording}")
                subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
                seconds.append(time.perf_counter() - began)
            return seconds, _engine_seconds(folder, load)
        finally:
            subprocess.run([sys.executable, "-m", "beam_vllm", "stop"], check=True)


def _engine_seconds(home: str, load: Load) -> float:
    """The five rows in yet another wording, sent straight to the warm server."""
    (socket,) = Path(home).glob("*/http.sock")
    transport = httpx2.HTTPTransport(uds=str(socket))
    with httpx2.Client(transport=transport, timeout=600, trust_env=False) as http:

        def ask(question: str) -> None:
            messages = [{"role": "user", "content": f"Tell me. {question}"}]
            body = {"model": load.model, "messages": messages, "max_tokens": load.max_tokens}
            http.post("http://localhost/v1/chat/completions", json=body).raise_for_status()

        began = time.perf_counter()
        with ThreadPoolExecutor(load.rows) as pool:
            list(pool.map(ask, load.prompts()))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    load = Load(args.model, False, rows=5, max_tokens=32)
    shares: dict[str, list[float]] = {"The second try": [], "All later tries": [], "The engine": []}
    for _ in range(args.rounds):
        (first, *later), engine = _tries(load)
        times = ", ".join(f"{seconds:.1f}" for seconds in later)
        print(f"First {first:.1f} s; then {times} s; the engine alone {engine:.1f} s", flush=True)
        for found, own in zip(shares.values(), (later[:1], later, [engine]), strict=True):
            found += [seconds / first for seconds in own]
    for name, found in shares.items():
        median = statistics.median(found)
        print(f"{name}: {median:.1%} of the first ({min(found):.1%} to {max(found):.1%})")


if __name__ == "__main__":
    main()
