"""How fast pages are read and rendered, and the command's memory: python -m benchmarks.documents

The PDFs are made up: ten pages each, of 50 lines of prose or of a table with four columns.
"""

import concurrent.futures
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from beam_vllm._core import CORES, Page
from beam_vllm._io import Input, ReadSettings
from tests.io.documents import pdf

_WORDS = "the of a rent is due on each month and tenant shall pay to landlord within days".split()  # noqa: SIM905


def write_pdfs(folder: Path, pages: int) -> list[str]:
    draw = random.Random(0)

    def page(number: int) -> list[object]:
        if number % 5 == 4:
            return [[f"{draw.random():.3f}" for _ in range(4)] for _ in range(50)]
        return [" ".join(draw.choices(_WORDS, k=15)) for _ in range(50)]

    paths = [folder / f"{number:05}.pdf" for number in range(pages // 10)]
    for path in paths:
        path.write_bytes(pdf(*map(page, range(10))))
    return list(map(str, paths))


def speeds(paths: list[str]) -> tuple[float, float]:
    """Pages a second for each core, as text and as pictures. The workers' start is left out."""
    settings = ReadSettings("pages")
    list(Input(paths[: 2 * CORES], settings, None).items())
    began = time.monotonic()
    rows = list(Input(paths, settings, None).items())
    read, pages = time.monotonic(), [Page.named(row["image"]) for row in rows[:200]]
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        list(pool.map(Page.jpeg, pages))
    return len(rows) / (read - began) / CORES, len(pages) / (time.monotonic() - read) / CORES


def peak_memory(folder: Path) -> float:
    """In MB, of the command and its workers, with small pictures and a fake engine."""
    flags = (
        f"--input {folder} --input_format pages --page_size 256 --image {{image}} --prompt Read."
    )
    flags += f" --model m --engine beam_vllm.testing:FakeEngine --output {folder}.jsonl"
    argv = [sys.executable, "-m", "beam_vllm", "run", *flags.split()]
    command, peak = psutil.Popen(argv, stderr=subprocess.DEVNULL), 0
    while command.poll() is None:
        try:
            workers = [one for one in command.children() if "workers" in " ".join(one.cmdline())]
            peak = max(peak, sum(one.memory_info().rss for one in (command, *workers)))
        except psutil.Error:  # One has just ended.
            pass
        time.sleep(0.2)
    assert command.returncode == os.EX_OK
    return peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for pages in (1000, 10_000):
            (folder := Path(root, str(pages))).mkdir()
            paths = write_pdfs(folder, pages)
            if pages == 1000:
                print(
                    "For each core: {:.0f} pages of text and {:.0f} pictures a second".format(
                        *speeds(paths)
                    )
                )
            print(f"{pages:,} pages: {peak_memory(folder):.0f} MB", flush=True)


if __name__ == "__main__":
    main()
