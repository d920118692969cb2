"""Reads JSON Lines and JSON arrays, whichever the file turns out to hold."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from beam_vllm._core import Failure, InputError, Row, set_to
from beam_vllm._io._input import (
    MAX_NESTING,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LONG,
    ReadSettings,
    as_text,
    check_decoded,
    length_problem,
    open_input,
    read_lines,
    unreadable,
)

# Not orjson, which rounds long integers (ids) and refuses the NaN that Python programs write.
_DECODER = json.JSONDecoder(strict=False)
_CHUNK_CHARS = 1 << 20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json(path: str, encoding: str | None) -> Iterator[Row | Failure]:
    if has_one_value_per_line(path, encoding):
        yield from read_json_lines(path, read_lines(path, encoding))
    else:
        with open_input(path) as stream:
            yield from _Document(path, as_text(path, stream, encoding)).rows()


def unpack_table(items: Iterator[Row | Failure], settings: ReadSettings) -> Iterator[Row | Failure]:
    """Gives the rows of a file that is one object with a whole table in it."""
    start = list(itertools.islice(items, 2))
    if len(start) != 1 or not isinstance(whole := start[0], Row):
        return itertools.chain(start, items)
    found = {} if settings.finds_columns_in(whole) else dict(_lists_of_rows(whole, settings))
    if len(found) > 1:
        raise InputError(
            f"{whole.file} has rows with these columns under several keys ({', '.join(found)}). "
            "Save the rows that you want as a JSON array of their own."
        )
    table = next(iter(found.values()), None) or _table_in(whole) or [whole]
    return (_to_row(cells, whole.file, whole.line, "") for cells in table)


def _lists_of_rows(
    parent: dict[str, Any], settings: ReadSettings, keys: str = ""
) -> Iterator[tuple[str, list[Any]]]:
    for key, value in parent.items():
        if isinstance(value, dict):
            yield from _lists_of_rows(value, settings, f"{keys}{key}.")
        elif isinstance(value, list) and settings.finds_columns_in(
            {name for row in value if isinstance(row, dict) for name in row}
        ):
            yield keys + key, value


def _table_in(whole: Row) -> list[dict[str, Any]] | None:
    """The tables that pandas writes."""
    match whole:
        case {"schema": {"fields": _}, "data": [*rows]} if all(isinstance(r, dict) for r in rows):
            return rows
        case {"columns": [*names], "data": [*rows]} if all(
            isinstance(row, list) and len(row) == len(names) for row in rows
        ):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    parts = list(whole.values())
    if not parts or not all(isinstance(p, dict) and p.keys() == parts[0].keys() for p in parts):
        return None
    if all(map(str.isdigit, parts[0])):
        return [{name: column[key] for name, column in whole.items()} for key in parts[0]]
    if all(map(str.isdigit, whole)):
        return parts
    if len(parts) > 1 and len(parts[0]) > 1:
        raise InputError(
            f"{whole.file}, line {whole.line}: this object may be one row or a whole table. For "
            f"one row, set {set_to('input_format', 'jsonl')}. For a table, save it as an array of "
            'rows: in pandas, with to_json(orient="records").'
        )
    return None


def has_one_value_per_line(path: str, encoding: str | None) -> bool:
    filled = (line.strip() for line in read_lines(path, encoding) if line.strip())
    filled = (line for line in filled if not line.startswith(("//", "#")))
    first, *more = list(itertools.islice(filled, 3)) or [""]
    if first.startswith("["):
        return bool(more) and _is_json(first)
    # Below a first line that is merely malformed, the next lines are whole objects.
    return not first.startswith("{") or _is_json(first) or not more or any(
        line.startswith("{") and _is_json(line) for line in more
    )  # fmt: skip


def _is_json(text: str) -> bool:
    try:
        _DECODER.decode(text.removesuffix(","))
    except (ValueError, RecursionError):
        return False
    return True


def read_json_lines(
    path: str, lines: Iterator[str], first_line: int = 1
) -> Iterator[Row | Failure]:
    for number, line in enumerate(lines, first_line):
        if problem := length_problem(line):
            yield unreadable(path, number, problem, line)
        elif stripped := line.strip():
            try:
                yield _to_row(_DECODER.decode(stripped.removesuffix(",")), path, number, line)
            except RecursionError:
                yield unreadable(path, number, TOO_DEEP, line)
            except ValueError as error:
                yield unreadable(path, number, _explain(error), line)


def _explain(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return f"not valid JSON ({error})"


def _to_row(value: Any, path: str, line: int, raw: str) -> Row | Failure:
    if raw.count("[") + raw.count("{") > MAX_NESTING and _is_too_deep(value):
        return unreadable(path, line, TOO_DEEP, raw)
    if isinstance(value, dict):
        return Row(value, path, line)
    if isinstance(value, str):
        return Row({"prompt": value}, path, line)
    if (
        isinstance(value, list)
        and value
        and all(isinstance(v, dict) and "role" in v for v in value)
    ):
        return Row({"messages": value}, path, line)
    reason = "a row must be an object, a string or a list of messages"
    return unreadable(path, line, reason, raw or json.dumps(value))


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


class _Document:
    """Streams the items of an array, or objects that follow each other over several lines."""

    def __init__(self, path: str, text: io.TextIOWrapper) -> None:
        self._path = path
        self._text = text
        self._buffer = ""
        self._offset = 0
        self._line = 1

    def rows(self) -> Iterator[Row | Failure]:
        while first := self._peek():
            if first == "[":
                yield from self._items()
            else:
                yield self._row()

    def _items(self) -> Iterator[Row | Failure]:
        self._advance(self._offset + 1)
        while (following := self._peek()) != "]":
            if not following:
                raise self._broken(self._line, "the file ends before its array is closed")
            yield self._row()
            if self._peek() == ",":
                self._advance(self._offset + 1)
        self._advance(self._offset + 1)

    def _row(self) -> Row | Failure:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._offset)
            except RecursionError:
                raise self._broken(self._line, TOO_DEEP) from None
            except ValueError as error:
                # The value may only be cut off by the end of the buffer.
                if len(self._buffer) - self._offset <= MAX_ROW_CHARS and self._read_more():
                    continue
                raise self._syntax_error(error) from None
            if end < len(self._buffer) or not self._read_more():
                break
        raw, line = self._buffer[self._offset : end], self._line
        self._advance(end)
        check_decoded(self._path, line, raw, self._text.encoding)
        if problem := length_problem(raw):
            return unreadable(self._path, line, problem, raw)
        return _to_row(value, self._path, line, raw)

    def _peek(self) -> str:
        """Moves to the next character that is not a space. Returns "" at the end of the file."""
        while not (match := _NOT_SPACE.search(self._buffer, self._offset)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def _advance(self, offset: int) -> None:
        self._line += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        more = self._text.read(max(_CHUNK_CHARS, len(self._buffer) - self._offset))
        if more:
            self._buffer, self._offset = self._buffer[self._offset :] + more, 0
        return bool(more)

    def _syntax_error(self, error: ValueError) -> InputError:
        if not isinstance(error, json.JSONDecodeError):
            return self._broken(self._line, _explain(error))
        reason = f"not valid JSON ({error.msg.removesuffix(' at')})"
        ran_out = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - 16
        if ran_out and len(self._buffer) - self._offset > MAX_ROW_CHARS:
            return self._broken(self._line, TOO_LONG)
        return self._broken(self._line + self._buffer.count("\n", self._offset, error.pos), reason)

    def _broken(self, line: int, reason: str) -> InputError:
        return InputError(
            f"{self._path}, line {line}: {reason}. The rows after it cannot be found, so correct "
            "the file, or save it as JSON Lines, where a bad line fails alone."
        )
