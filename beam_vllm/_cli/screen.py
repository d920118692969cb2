"""A try on a few rows, with the answers on the screen."""

import itertools
import shutil
import sys
import textwrap
import time
from typing import Any

from beam_vllm._answering import Step, answer_in_process
from beam_vllm._cli.console import STATUS, printable
from beam_vllm._cli.progress import showing_progress
from beam_vllm._cli.report import report
from beam_vllm._cli.scan import Input
from beam_vllm._cli.spelling import as_flags
from beam_vllm._tables import Row, free_names, to_json, to_text
from beam_vllm._tasks import Outcome
from beam_vllm._types import Failure, spelled
from beam_vllm.io import Entry, Stats, to_entry

_NOT_IN_THE_TABLE = {
    "prompt_tokens",
    "completion_tokens",
    "probabilities",
    "scores",
    "source_file",
    "error_kind",
}
_LINES_OF_A_CELL, _LINES_OF_AN_ANSWER = 3, 20
_NARROWEST_COLUMN = 10


def answer_on_screen(source: Input, step: Step, started: float) -> bool:
    """Returns whether every row was answered."""
    items = list(source.items())
    rows = [item for item in items if isinstance(item, Row)]
    outputs = [spelled(item, as_flags) for item in items if isinstance(item, Failure)]
    resumed = 0

    def note(output: Any, outcome: Outcome) -> None:
        nonlocal resumed
        outputs.append(output)
        resumed += outcome.resumed

    with showing_progress(step, len(rows)) as shown:
        answer_in_process(rows, shown, note)
    stats, entries = Stats(), []
    for entry, types in (to_entry(output, keep_reply=False) for output in outputs):
        stats.count(entry, types)
        entries.append(entry)
    entries.sort(key=lambda entry: entry.position)
    added = dict.fromkeys(name for entry in entries for name in entry.added)
    names = free_names(added, stats.cells)
    with STATUS.hidden():
        if sys.stdout.isatty():
            print(printable(_table(entries, stats.cell_names(), names)))
        else:
            for entry in entries:
                print(to_json(entry.whole(names)).decode())
        sys.stdout.flush()
    report(stats.summary() | stats.spread(), resumed, time.monotonic() - started)
    return not stats.failures


def _table(entries: list[Entry], cell_names: list[str], names: dict[str, str]) -> str:
    added = [
        name
        for name in names
        if name not in _NOT_IN_THE_TABLE
        and any(e.added.get(name) not in (None, "stop") for e in entries)
    ]
    screen = shutil.get_terminal_size().columns
    cell_names = cell_names[: max(1, screen // (_NARROWEST_COLUMN + 2) - len(added))]
    rows = [[*cell_names, *(names[name] for name in added)]]
    for entry in entries:
        values = [*map(entry.cells.get, cell_names), *map(entry.added.get, added)]
        rows.append(
            [
                f"{v:.3g}"
                if isinstance(v, float) and n >= len(cell_names)
                else " ".join(to_text(v)[:4000].split())
                for n, v in enumerate(values)
            ]
        )
    widths = _widths([max(map(len, column)) for column in zip(*rows, strict=True)], screen)
    heights = [_LINES_OF_A_CELL] * len(cell_names) + [_LINES_OF_AN_ANSWER] * len(added)
    lines = []
    for row in rows:
        cells = [
            textwrap.wrap(text, width, max_lines=height, placeholder="…")
            for text, width, height in zip(row, widths, heights, strict=True)
        ]
        for parts in itertools.zip_longest(*cells, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        lines.append("  ".join("-" * width for width in widths))
    return "\n".join(lines)


def _widths(wanted: list[int], screen: int) -> list[int]:
    """Narrow columns keep their width, and the wide ones share the rest equally."""
    limit = screen
    while limit > 4 and sum(min(width, limit) + 2 for width in wanted) > screen + 1:
        limit -= 1
    return [max(1, min(width, limit)) for width in wanted]
