"""Prints a job's report: a preview or an estimate, the rows of a try, and the summary."""

import itertools
import shutil
import sys
import textwrap

from beam_vllm._cli.console import STATUS, printable, say
from beam_vllm._core import Json, split_key, to_json, to_text
from beam_vllm._tables.report import Report

_NOT_IN_THE_TABLE = {
    "prompt_tokens",
    "completion_tokens",
    "probabilities",
    "scores",
    "error_kind",
}
_LINES_OF_A_CELL, _LINES_OF_AN_ANSWER = 3, 20
_NARROWEST_COLUMN = 10


def show(report: Report) -> None:
    """Prints what was asked for to standard output, and the summary to standard error."""
    with STATUS.hidden():
        if report.text:
            print(printable(report.text))
        elif report.table and sys.stdout.isatty():
            print(printable(_table(report.table, report.input_columns, report.added_columns)))
        else:
            for row in report.table or ():
                print(to_json(row).decode())
        sys.stdout.flush()
    for line in report.summary:
        say(line)


def _table(table: list[Json], cell_names: list[str], names: dict[str, str]) -> str:
    added = [
        name
        for key, name in names.items()
        if split_key(key)[1] not in _NOT_IN_THE_TABLE
        and any(row.get(name) not in (None, "stop") for row in table)
    ]
    screen = shutil.get_terminal_size().columns
    cell_names = cell_names[: max(1, screen // (_NARROWEST_COLUMN + 2) - len(added))]
    rows = [[*cell_names, *added]]
    for values in (map(row.get, rows[0]) for row in table):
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
    """Returns each column's width. Narrow ones keep theirs, and wide ones share the rest."""
    limit = screen
    while limit > 4 and sum(min(width, limit) + 2 for width in wanted) > screen + 1:
        limit -= 1
    return [max(1, min(width, limit)) for width in wanted]
