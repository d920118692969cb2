"""Reads CSV and TSV. Every cell is text, as typed, and a stray quote costs one row only."""

import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from beam_vllm._core import Failure, InputError, Row, set_to, setting
from beam_vllm._io._formats import is_guarded, unguarded
from beam_vllm._io._header import SAMPLE_ROWS, TableLine, column_names, find_header, unclear_header
from beam_vllm._io._input import (
    MAX_ROW_CHARS,
    ReadSettings,
    length_problem,
    open_input,
    read_lines,
    unreadable,
)

# No text holds this, so the commas in a table of one column stay in its cells.
_NO_DELIMITER = "\ud801"
_BAD_QUOTE = 'a quote is not closed where its cell ends; inside a quoted cell, write a quote as ""'
_MAX_BROKEN_CELL_LINES = 100


class _Layout(NamedTuple):
    """A table's first rows, as one delimiter splits them."""

    delimiter: str
    sample: list[TableLine]
    header: TableLine
    is_clear: bool

    @property
    def fit(self) -> float:
        """The share of rows that are as wide as the header, or 0 if this makes no table."""
        header = self.header
        below = [record for record in self.sample if record.line > header.line]
        fits = [r.width <= len(header.cells) and header.width <= len(r.cells) for r in below]
        share = statistics.fmean(fits or [True])
        return share if share >= 0.6 and len(header.cells) > 1 else 0


class Dialect(NamedTuple):
    delimiter: str
    is_ours: bool  # The file is as we wrote it, so reading it takes off our formula guards.


class _OpenFile(NamedTuple):
    """A file whose first rows have been looked at. `layout` is None if it has no rows."""

    lines: Iterator[str]
    layout: _Layout | None
    is_ours: bool
    quoting: str | None
    has_given_delimiter: bool


def csv_dialect(path: str, settings: ReadSettings, *, is_tsv: bool) -> Dialect:
    file = _open(path, settings, is_tsv)
    return Dialect(file.layout.delimiter if file.layout else ",", file.is_ours)


def _open(path: str, settings: ReadSettings, is_tsv: bool) -> _OpenFile:
    with open_input(path) as stream:
        is_ours = is_guarded(stream, usual := "\t" if is_tsv else ",")
    if is_ours:
        line = 1 if settings.header_line is None else settings.header_line
        settings = dataclasses.replace(
            settings, delimiter=usual, header_line=line, quoting="standard"
        )
    quoting = settings.quoting
    lines = read_lines(path, settings.encoding, "" if quoting == "standard" else None)
    first = next(lines, "")
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*\r?\n?', first, re.IGNORECASE)
    lines = itertools.chain(["\n" if hint else first], lines)
    given = settings.delimiter or (hint and hint[1])
    layouts = []
    for delimiter in given or ",;\t|":
        lines, ahead = itertools.tee(lines)
        records = read_records(path, ahead, delimiter, quoting, padded=delimiter != "\t")
        sample = list(itertools.islice(records, (settings.header_line or 0) + SAMPLE_ROWS))
        if not sample:
            return _OpenFile(lines, None, is_ours, quoting, bool(given))
        layouts.append(_Layout(delimiter, sample, *find_header(sample, settings)))
    return _OpenFile(lines, _choose(path, layouts, settings, is_tsv), is_ours, quoting, bool(given))


def read_csv(path: str, settings: ReadSettings, *, is_tsv: bool) -> Iterator[Row | Failure]:
    lines, layout, is_ours, quoting, has_given_delimiter = _open(path, settings, is_tsv)
    if layout is None:
        return
    delimiter, sample, header, _ = layout
    if problem := length_problem(header.raw) or header.problem:
        raise InputError(f"{path}, line {header.line}: {problem}.")
    if len(header.cells) == 1 and not has_given_delimiter:
        delimiter = _NO_DELIMITER
    gaps = re.sub(r'"[^"]*"', '""', header.raw.rstrip().rstrip(delimiter)).split(delimiter)[1:]
    padded = not is_ours and bool(gaps) and all(gap.startswith(" ") for gap in gaps)
    header = header._replace(cells=list(map(unguarded, header.cells))) if is_ours else header
    names = column_names(path, header, sample, settings)
    # Empty cells at the end are harmless only if the whole file has them. Otherwise an unquoted
    # delimiter has pushed the row's cells to the right.
    widths = {len(header.cells), statistics.mode(len(record.cells) for record in sample[::-1])}
    for record in read_records(path, lines, delimiter, quoting, padded=padded):
        if record.line > header.line:
            if is_ours:
                record = record._replace(cells=list(map(unguarded, record.cells)))
            elif quoting is None:
                record = _settle_quotes(path, record, delimiter, len(header.cells), padded)
            yield _to_row(path, record, names, widths, delimiter)


def _choose(path: str, layouts: list[_Layout], settings: ReadSettings, is_tsv: bool) -> _Layout:
    """The delimiter that fits best. `csv.Sniffer` is misled by titles and by cells of prose."""

    def merit(layout: _Layout) -> tuple[float, ...]:
        width = len(layout.header.cells)
        return (
            is_tsv and layout.delimiter == "\t" and width > 1,
            settings.finds_columns_in(layout.header.cells),
            layout.fit > 0,
            -layout.header.line,
            layout.fit,
            width if layout.fit or layout.header.line else 0,
            not layout.is_clear,
        )

    best, *others = sorted(layouts, key=merit, reverse=True)
    if others and best.fit and merit(others[0]) == merit(best):
        raise InputError(
            f"The columns of {path} could be separated by {best.delimiter!r} or by "
            f"{others[0].delimiter!r}. Set {setting('delimiter')}."
        )
    if not best.is_clear:
        raise unclear_header(path, best.header, settings)
    return best


def _settle_quotes(
    path: str, record: TableLine, delimiter: str, width: int, padded: bool
) -> TableLine:
    """Many files are written with no quoting, and then a quote is only a character."""
    text = record.raw.rstrip("\n")
    is_quoted = delimiter != "\t" or re.search(r'(^|\t)"[^"\t]*\\"', text)
    if '\\"' in text and is_quoted and (record.problem or len(record.cells) != width):
        raise InputError(
            f'{path}, line {record.line}: a quote is written as \\". If the file escapes its '
            f"quotes so, as Spark does, set {set_to('quoting', 'backslash')}; if not, "
            f"{set_to('quoting', 'standard')}."
        )
    if "\n" in text:
        if look_like_rows(text.split("\n"), delimiter, width, padded):
            last = record.line + text.count("\n")
            raise InputError(
                f"{path}, line {record.line}: a quote joins the lines up to {last} into one row, "
                "but they look like rows of their own. If they are, set "
                f"{set_to('quoting', 'none')}; if not, {set_to('quoting', 'standard')}."
            )
    elif record.problem and (
        delimiter == "\t" or (delimiter == _NO_DELIMITER and text.count('"') % 2 == 0)
    ):
        return TableLine(record.line, text.split(delimiter), record.raw)
    return record


def _to_row(
    path: str, record: TableLine, names: list[str], widths: set[int], delimiter: str
) -> Row | Failure:
    problem, count = length_problem(record.raw) or record.problem, len(record.cells)
    if (
        not problem
        and count != len(names)
        and not (count in widths and record.width <= len(names) < count)
    ):
        problem = (
            f"the row has {count} cells and the header has {len(names)}; a cell that holds "
            f"{delimiter!r} or a line break must be in quotes"
        )
    if problem:
        return unreadable(path, record.line, problem, record.raw)
    return Row(zip(names, record.cells, strict=False), path, record.line)


def read_records(
    path: str, lines: Iterator[str], delimiter: str, quoting: str | None, *, padded: bool
) -> Iterator[TableLine]:
    """Yields the records that are not blank. `padded` drops the spaces after each delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    dialect = csv.reader(
        (),
        delimiter=delimiter,
        skipinitialspace=padded,
        strict=True,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quoting == "backslash" else None,
    ).dialect
    if quoting == "backslash":  # The parser would also drop the backslash of C:\temp.
        escape = re.compile(rf'(\\["\\\n{re.escape(delimiter)}])|\\')
        lines = (escape.sub(lambda match: match[1] or "\\\\", line) for line in lines)
    number, reread = 1, 0
    while True:
        lines, ahead = itertools.tee(lines)
        parser = csv.reader(_within_limit(ahead), dialect)
        try:
            cells, problem, count = next(parser), None, parser.line_num
        except StopIteration:
            return
        except csv.Error:
            lines, ahead = itertools.tee(lines)
            cells, problem, count = [], _BAD_QUOTE, _broken_length(ahead, delimiter)
            reread += parser.line_num - 1
        if reread > 5 * (number + parser.line_num) + 50_000:  # It would take quadratic time.
            raise InputError(
                f"{path} leaves so many quotes open that its rows cannot be told apart. Export it "
                f"again, or set {set_to('quoting', 'none')} if its quotes are plain text."
            )
        record = TableLine(number, cells, "".join(itertools.islice(lines, count)), problem)
        if not record.is_blank:
            yield record
        number += count


def _within_limit(lines: Iterator[str]) -> Iterator[str]:
    size = 0
    while size <= MAX_ROW_CHARS and (line := next(lines, "")):
        size += len(line)
        yield line


def _broken_length(lines: Iterator[str], delimiter: str) -> int:
    """The lines of a row with a bad quote: up to a later closing quote, or else only its first."""
    edge = re.escape(delimiter)
    taken = [next(lines)]
    for line in itertools.islice(lines, _MAX_BROKEN_CELL_LINES):
        taken.append(line)
        if quote := re.search(f'(?P<closing>"({edge}|\r?$))|(^|{edge} ?)"', line):
            are_rows = look_like_rows(taken, delimiter, taken[0].count(delimiter) + 1)
            return len(taken) if quote["closing"] and not are_rows else 1
    return 1


def look_like_rows(lines: list[str], delimiter: str, width: int, padded: bool = False) -> bool:
    """Whether most lines that a quote joins to the first would also do as rows of this width."""
    first, *others = (line.split(delimiter) for line in lines if line.strip())
    if len(first) < width:
        return False
    # In code, a tab starts the line. In prose, a space follows a comma, as in a padded file.
    alike = [cells for cells in others if len(cells) == width > 1 and cells[0]]
    if delimiter == "\t" or padded:
        return len(alike) > len(others) / 2
    return sum(not cells[1].startswith(" ") for cells in alike) > max(1, len(others) / 2)
