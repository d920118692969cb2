"""Finds the header among the first rows of a CSV file or a sheet, and names the columns."""

import logging
import re
from typing import NamedTuple

from beam_vllm._core import (
    IO_LOG,
    InputError,
    columns_like,
    did_you_mean,
    set_to,
    setting,
    unused_name,
)
from beam_vllm._io._input import ReadSettings

SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30
_NUMBER = re.compile(r"[\s.,:+-]*\d[\d\s.,:/-]*")


class TableLine(NamedTuple):
    line: int
    cells: list[str]
    raw: str
    problem: str | None = None

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def width(self) -> int:
        """The number of cells, not counting empty ones at the end."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_blank(self) -> bool:
        return self.problem is None and not any(map(str.strip, self.cells))

    @property
    def is_names(self) -> bool:
        """No cell reads like a sentence or a number."""
        return not any(
            len(cell.split()) > 3 or cell.strip().endswith(tuple(".?!")) or _NUMBER.fullmatch(cell)
            for cell in self.cells
        )


def find_header(records: list[TableLine], settings: ReadSettings) -> tuple[TableLine, bool]:
    """Returns the likeliest header, and whether it is beyond doubt. No record may be blank.

    The header is the first row. Only titles, which have one cell, are ever skipped, and only above
    a wider row that has the columns that were asked for.
    """
    if settings.header_line == 0:
        return TableLine(
            0, [f"column_{n + 1}" for n in range(len(records[0].cells) or 1)], ""
        ), True
    if settings.header_line:
        header = next((r for r in records if r.line == settings.header_line), records[0])
        return header, header.line == settings.header_line

    first, *below = rows = records[:_MAX_TITLE_ROWS]
    if named := [row for row in rows if settings.finds_columns_in(row.cells)]:
        header = max(named, key=lambda row: row.width)
        above = rows[: rows.index(header)]
        has_own_rows = len(above) > 1 and named[0] in above
        return header, all(row.filled == 1 < header.filled for row in above) and not has_own_rows
    wider = [row for row in below if row.width > first.width]
    if len(wider) > len(below) / 2 and wider[0].is_names:
        return wider[0], False
    if first.width == 1 and len(below) > 1 and below[1].line - 1 == below[0].line > first.line + 1:
        return below[0], False  # A lone column, whose first cell is set apart like a title.
    # Long names are still names where one of them heads a column of numbers.
    pairs = zip(first.cells, below[0].cells if below else (), strict=False)
    heads_numbers = any(a and not _NUMBER.fullmatch(a) and _NUMBER.fullmatch(b) for a, b in pairs)
    return first, first.is_names or heads_numbers


def unclear_header(path: str, record: TableLine, settings: ReadSettings) -> InputError:
    missing = [name for name in settings.columns if not columns_like(name, record.cells)]
    hint = f" It has no {missing[0]!r}.{did_you_mean(missing[0], record.cells)}" if missing else ""
    return InputError(
        f"It is unclear whether line {record.line} of {path} ({record.raw.strip()[:60]!r}) is the "
        f"header.{hint} Set {setting('header_line')} to the header's line, above which nothing is "
        f"read, or set {set_to('header_line', 0)} if there is no header."
    )


def column_names(
    path: str, header: TableLine, records: list[TableLine], settings: ReadSettings
) -> list[str]:
    if records[0].line < header.line:
        skipped = f"The header of {path} is line {header.line}; what is above it is skipped"
        settings.note(logging.INFO, skipped, "header_line")
    # A nameless column at the end counts only if rows use it; else it is a trailing delimiter.
    below = [r for r in records if r.line > header.line and len(r.cells) == len(header.cells)]
    typed = [cell.strip() for cell in header.cells[: max(r.width for r in [header, *below])]]
    names: list[str] = []
    for number, name in enumerate(typed, 1):
        if not name or name in names:
            renamed = unused_name(name or f"column_{number}", [*typed, *names])
            if name:
                IO_LOG.warning("%s has two columns named %r; the later is %r.", path, name, renamed)
            name = renamed
        names.append(name)
    return names
