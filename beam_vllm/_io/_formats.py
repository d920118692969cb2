"""Writes records to an open file in each format of text."""

import codecs
import csv
import io
import re
import uuid
from collections.abc import Callable, Iterable
from typing import IO, Any

from beam_vllm._core import FIELD, Json, Record, free_names, in_column_order, to_json, to_text
from beam_vllm._io._stats import Stats, whole_row, with_errors

FAILURE_COLUMNS = ("error_kind", "error", "source_file", "source_line", "raw")
_FAILURE_COLUMN = re.compile(rf"({'|'.join(FAILURE_COLUMNS)})(_\d+)?")
_STATUS_OF_KIND = {"invalid_request": 400, "invalid_output": 422, "timeout": 504}
# Text that only looks guarded is guarded too, so that a reader can tell the two apart.
_FORMULA = re.compile(r"'*([\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"\s*-(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?\s*")
_LINE_BREAK = re.compile("[\\\\\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_SAMPLE_BYTES = 100_000


def write_jsonl(file: IO[bytes], records: Iterable[Record], stats: Stats) -> None:
    names = stats.added_names()
    for record in records:
        file.write(to_json(whole_row(record, names)) + b"\n")


def write_json(file: IO[bytes], records: Iterable[Record], stats: Stats) -> None:
    names, separator = stats.added_names(), b"\n"
    file.write(b"[")
    for record in records:
        file.write(separator + to_json(whole_row(record, names)))
        separator = b",\n"
    file.write(b"\n]\n")


def write_failures(file: IO[bytes], records: Iterable[Record], stats: Stats) -> None:
    for row in map(row_view(stats), records):
        file.write(to_json(row) + b"\n")


def row_view(stats: Stats) -> Callable[[Record], Json]:
    """Gives a record's row, which for a failed or unsure one has all that is known of why.

    It keeps its cells, so that a failed file can be corrected and used as an input. An unsure row's
    answer stands between `error_kind` and `error`, where `drop_old_failure` can find it.
    """
    names = free_names(["sample"], stats.cells, stats.layout.answer_column) | stats.added_names()
    answer = {key: name for key, name in names.items() if key not in FAILURE_COLUMNS}
    names = answer | free_names(FAILURE_COLUMNS, [*stats.cells, *answer.values()])

    def view(record: Record) -> Json:
        added = {key: record.added[key] for key in in_column_order(record.added)}
        if problem := record.problem:
            added = {"error_kind": problem.kind, **added, "error": problem.message}
            if problem.file:
                added.update(source_file=problem.file, source_line=problem.line)
            if problem.raw is not None:
                added["raw"] = problem.raw
        return record.cells | {names[key]: value for key, value in added.items()}

    return view


def drop_old_failure(row: Json) -> None:
    """Takes from a failed file's row what that file added, which would now be stale."""
    names = list(row)

    def last(column: str) -> int:
        places = (n for n, name in enumerate(names) if re.fullmatch(rf"{column}(_\d+)?", name))
        return max(places, default=len(names))

    start, end = last("error_kind"), last("error")
    for place, name in enumerate(names[start:], start):
        if place < end < len(names) or _FAILURE_COLUMN.fullmatch(name):
            del row[name]


def write_csv(
    file: IO[bytes], records: Iterable[Record], stats: Stats, delimiter: str, guard_formulas: bool
) -> None:
    def guarded(cells: list[str]) -> list[str]:
        safe = [f"'{cell}" if guard_formulas and _needs_guard(cell) else cell for cell in cells]
        stats.totals["guarded"] += sum(a != b for a, b in zip(cells, safe, strict=True))
        return safe

    names, rows = as_table(records, stats)
    header = (
        _guarded_header(guarded(names), delimiter)
        if guard_formulas
        else _csv_line(names, delimiter)
    )
    # Without the mark, Excel reads UTF-8 as a legacy encoding.
    file.write(codecs.BOM_UTF8 + encoded(header))
    for row in rows:
        file.write(encoded(_csv_line(guarded(list(map(to_text, row))), delimiter)))


def as_table(records: Iterable[Record], stats: Stats) -> tuple[list[str], Iterable[list[Any]]]:
    """Returns the columns' names, and each record's cells in that order."""
    own, added = stats.cell_names(), stats.added_names()
    rows = (
        [*map(record.cells.get, own), *map(with_errors(record).get, added)] for record in records
    )
    return [*own, *added.values()], rows


def _csv_line(cells: list[str], delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> str:
    csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(cells)
    return line.getvalue()


def _guarded_header(names: list[str], delimiter: str) -> str:
    """One header name is put in quotes that it does not need, which marks the file as ours."""
    cells = [_csv_line([name], delimiter)[:-2] for name in names]
    if bare := [place for place, name in enumerate(names) if cells[place] == name]:
        cells[bare[-1]] = f'"{names[bare[-1]]}"'
    return delimiter.join(cells) + "\r\n"


def is_guarded(file: IO[bytes], delimiter: str) -> bool:
    """Whether the header's quoting marks this CSV as one that we wrote."""
    start = file.read(_SAMPLE_BYTES)
    text = start.removeprefix(codecs.BOM_UTF8).decode(errors="replace")
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    names = next(rows, [])
    ours = _guarded_header(names, delimiter)
    if ours == _csv_line(names, delimiter):
        return False
    if ours == _csv_line(names, delimiter, csv.QUOTE_ALL):  # Only the rows can tell the writer.
        whole = list(rows)[: -1 if len(start) == _SAMPLE_BYTES else None]
        ours += "".join(_csv_line(row, delimiter) for row in whole)
    return start.startswith(codecs.BOM_UTF8 + encoded(ours))


def _needs_guard(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NEGATIVE_NUMBER.fullmatch(text)


def unguarded(text: str) -> str:
    """Takes off the apostrophe that we put before text that a spreadsheet would run."""
    return text[1:] if text.startswith("'") and _needs_guard(text[1:]) else text


def write_text(file: IO[bytes], records: Iterable[Record], stats: Stats) -> None:
    """One line a row. A failed row's is empty, since only its place ties a line to its prompt."""
    for record in records:
        if record.problem:
            value: Any = None
        elif record.added:
            fields = {
                k.removeprefix(FIELD): v for k, v in record.added.items() if k.startswith(FIELD)
            }
            value = record.added.get("answer", fields)
        else:
            value = next(iter(record.cells.values())) if len(record.cells) == 1 else record.cells
        text = _LINE_BREAK.sub(_escape, value) if isinstance(value, str) else to_text(value)
        blank_lines = getattr(record.position, "blank_lines", 0)
        file.write(b"\n" * blank_lines + encoded(text) + b"\n")


def _escape(match: re.Match[str]) -> str:
    return match.group().encode("unicode_escape").decode()


def write_batch(file: IO[bytes], records: Iterable[Record], stats: Stats) -> None:
    """OpenAI's batch output, in which a failed request has a line too."""
    for record in records:
        status, error = 200, None
        if problem := record.problem:
            status = _STATUS_OF_KIND.get(problem.kind, 500)
            error = {"code": problem.kind, "message": problem.message}
        request_id = uuid.uuid4().hex
        line = {
            "id": f"vllm-{request_id}",
            "custom_id": record.cells.get("custom_id"),
            "response": {
                "status_code": status,
                "request_id": f"vllm-batch-{request_id}",
                "body": record.reply,
            },
            "error": error,
        }
        file.write(to_json(line) + b"\n")


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
