"""Splits a file into parts that several workers can read, each with its rows' true places."""

import io
import itertools
from collections.abc import Iterator
from typing import IO, NamedTuple

from beam_vllm._filesystems import open_plain
from beam_vllm._tables import Row
from beam_vllm._types import Failure
from beam_vllm.io._encoding import detect_encoding
from beam_vllm.io._lines import bounded_lines
from beam_vllm.io._paths import open_input
from beam_vllm.io._read_file import format_of, read_file, with_positions
from beam_vllm.io._read_json import has_one_value_per_line, read_json_lines
from beam_vllm.io._read_parquet import read_parquet, row_group_sizes
from beam_vllm.io._read_text import read_prompts
from beam_vllm.io._settings import ReadSettings

# A worker keeps all the rows of a part, and a model is slow, so parts are small.
_PART_BYTES = 256 << 10
_PART_ROWS = 5000
_LONGEST_LINE_BYTES = 8 << 20


class Part(NamedTuple):
    """With no `file_format`, the whole file. `start` is a byte's offset or a row group's number.

    `lines` is None for all the rest of the file.
    """

    path: str
    file_number: int
    file_format: str | None = None
    encoding: str = "utf-8"
    start: int = 0
    lines: int | None = None
    lines_before: int = 0
    rows_before: int = 0

    @property
    def is_small(self) -> bool:
        return self.lines is not None and self.lines <= _PART_ROWS


def split_file(path: str, settings: ReadSettings, file_number: int) -> Iterator[Part]:
    whole = Part(path, file_number)
    file_format = format_of(path, settings)
    if file_format not in ("parquet", "text", "jsonl") or not _can_seek(path):
        return iter([whole])
    if file_format == "parquet":
        return _split_parquet(whole._replace(file_format=file_format))
    encoding = settings.encoding or detect_encoding(path)
    if encoding not in ("utf-8", "utf-8-sig", "cp1252") or (
        file_format == "jsonl" and not has_one_value_per_line(path, encoding)
    ):
        return iter([whole])
    return _split_lines(whole._replace(file_format=file_format, encoding=encoding))


def _can_seek(path: str) -> bool:
    """Whether the file is neither compressed nor in a code fence."""
    with open_plain(path) as plain, open_input(path) as unpacked:
        start = plain.read(10)
        return start == unpacked.read(10) and b"```" not in start


def _split_parquet(file: Part) -> Iterator[Part]:
    before = 0
    for group, size in enumerate(row_group_sizes(file.path)):
        yield file._replace(start=group, lines=size, lines_before=before, rows_before=before)
        before += size


def _split_lines(part: Part) -> Iterator[Part]:
    """Counts lines in one pass, since a row's line cannot be told from its offset."""
    with open_input(part.path) as stream:
        while block := stream.read(_PART_BYTES) + stream.readline(_LONGEST_LINE_BYTES):
            if not block.endswith(b"\n") and len(block) >= _PART_BYTES:
                yield part
                return
            lines = list(_decode(io.BytesIO(block), part.encoding))
            yield part._replace(lines=len(lines))
            part = part._replace(
                start=part.start + len(block),
                lines_before=part.lines_before + len(lines),
                rows_before=part.rows_before + sum(1 for line in lines if line.strip()),
            )


def _decode(stream: IO[bytes], encoding: str) -> Iterator[str]:
    return bounded_lines(io.TextIOWrapper(stream, encoding, "surrogateescape"))


def read_part(part: Part, settings: ReadSettings) -> Iterator[Row | Failure]:
    """Yields just what `read_file` does for these rows."""
    if part.file_format is None:
        return read_file(part.path, settings, part.file_number)
    if part.file_format == "parquet":
        items = read_parquet(part.path, [part.start], part.lines_before + 1)
    else:
        read = read_prompts if part.file_format == "text" else read_json_lines
        items = read(part.path, _lines_of(part), part.lines_before + 1)
    return with_positions(items, part.file_number, part.rows_before)


def _lines_of(part: Part) -> Iterator[str]:
    with open_input(part.path) as stream:
        stream.seek(part.start)
        yield from itertools.islice(_decode(stream, part.encoding), part.lines)
