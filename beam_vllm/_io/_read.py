"""Reads files of any supported format into rows: whole, or in ranges for several workers."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import pickle
import re
import tempfile
import threading
import uuid
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa

from beam_vllm._core import (
    CORES,
    IO_LOG,
    PAGE_SIZE,
    Failure,
    InputError,
    Row,
    extension,
    fold,
    open_plain,
    set_to,
    setting,
)
from beam_vllm._io._csv import Dialect, csv_dialect, read_csv
from beam_vllm._io._documents import PICTURES, READ_SCANS, read_document, read_pages
from beam_vllm._io._formats import drop_old_failure
from beam_vllm._io._input import (
    FORMAT_OF_EXTENSION,
    INPUT_FORMATS,
    ReadSettings,
    as_text,
    bounded_lines,
    length_problem,
    open_input,
    read_lines,
    unreadable,
)
from beam_vllm._io._json import has_one_value_per_line, read_json, read_json_lines, unpack_table
from beam_vllm._io._output import CORRECTIONS_SUFFIX, FAILED_SUFFIX
from beam_vllm._io._parquet import parquet_types, read_parquet, row_group_sizes
from beam_vllm._io._stats import LinePosition
from beam_vllm._io._workbook import read_workbook

_FORMAT_OF_SIGNATURE = {
    b"%PDF-": "document",
    b"{\\rtf": "document",
    b"PAR1\x15": "parquet",
    b"PK\x03\x04": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}
# A full stop before a new paragraph, or a sentence that runs on to the next line.
_PROSE = re.compile(r"[.。]\s*\n\n\S|^[A-Z].{50,}[a-z,]\n[a-z]", re.MULTILINE)
# The files in which a folder describes itself.
_NOTE = re.compile(r"(?i)(^|/)(README|LICEN[CS]E|CITATION|CHANGELOG)(\.(md|txt|rst|cff))?$")
_NOTES_NAMED = 5
# A worker keeps all the rows of a range, and a model is slow, so ranges are small.
_RANGE_BYTES = 256 << 10
_RANGE_ROWS = 5000
_HEAD_FILES, _HEAD_ROWS = 10, 1000
_LONGEST_LINE_BYTES = 8 << 20


def with_rows(files: Sequence[str], settings: ReadSettings) -> list[str]:
    """Returns the files of an input, less notes and a job's corrections, which it names."""
    corrections = [path for path in files if path.endswith(CORRECTIONS_SUFFIX)]
    if corrections:
        reason = f"a file named *{CORRECTIONS_SUFFIX} holds a job's corrections"
        if len(corrections) == len(files):
            raise InputError(f"{files[0]} is no input: {reason}. If it has rows, rename it.")
        IO_LOG.warning(f"Leaving out {', '.join(corrections[:_NOTES_NAMED])}: {reason}.")
    return _without_notes([path for path in files if path not in corrections], settings)


def _without_notes(files: Sequence[str], settings: ReadSettings) -> list[str]:
    """Leaves out notes such as README.md, if the input has tables, and names them in a warning."""
    notes = [path for path in files if _NOTE.search(path)]
    kinds = {FORMAT_OF_EXTENSION.get(extension(path), "text") for path in files}
    has_tables = kinds - {"text", "document"} and settings.input_format not in ("document", "pages")
    if not (notes and has_tables):
        return list(files)
    more = f" and {len(notes) - _NOTES_NAMED:,} more" if notes[_NOTES_NAMED:] else ""
    IO_LOG.warning(
        f"Leaving out {', '.join(notes[:_NOTES_NAMED])}{more}: such a file describes the tables "
        "beside it. To read it, give it without them."
    )
    return [path for path in files if not _NOTE.search(path)]


def settings_for(files: Sequence[str], settings: ReadSettings) -> ReadSettings:
    """Among documents, and with no table beside them, every file is taken for a document."""
    kinds = {FORMAT_OF_EXTENSION.get(extension(path), "text") for path in files}
    # A picture's name tells no format, so a folder of only photos counts as text here.
    are_documents = kinds - {"text"} == {"document"} or (settings.keep_scans and kinds == {"text"})
    if settings.input_format is None and are_documents:
        return dataclasses.replace(settings, input_format="document")
    return settings


def document_format(path: str, settings: ReadSettings) -> str | None:
    """The format, if the settings or the file's name say that it is a document or pages."""
    kind = settings.input_format or FORMAT_OF_EXTENSION.get(extension(path))
    return kind if kind in ("document", "pages") else None


def format_of(path: str, settings: ReadSettings) -> str:
    if kind := document_format(path, settings):
        return kind
    with open_input(path) as stream:
        start = stream.read(8)
        name = stream.name if isinstance(stream, zipfile.ZipExtFile) else path
    for signature, found in _FORMAT_OF_SIGNATURE.items():
        if start.startswith(signature):
            return found
    name = re.sub(r"(?i)\.zstd?$", "", name)
    if named := settings.input_format or FORMAT_OF_EXTENSION.get(extension(name)):
        return named
    if extension(path) in PICTURES:
        raise InputError(f"{path} is a picture; {READ_SCANS}.")
    raise InputError(
        f"The name of {path} does not tell its format. Set {setting('input_format')} to one of "
        f"{', '.join(INPUT_FORMATS)}."
    )


def dialect_of(path: str, settings: ReadSettings) -> Dialect | None:
    """Returns how a CSV or TSV file is written, or None for any other format."""
    kind = format_of(path, settings)
    return csv_dialect(path, settings, is_tsv=kind == "tsv") if kind in ("csv", "tsv") else None


def read_file(path: str, settings: ReadSettings, file_number: int = 0) -> Iterator[Row | Failure]:
    """Yields each row, or the failure of each line that gives none, in order."""
    file_format = format_of(path, settings)
    span = FileRange(path, file_number, file_format)
    yield from _with_positions(_read(path, file_format, settings), span)


def read_files(
    files: Iterable[tuple[int, str]], settings: ReadSettings, converted: "_Converted | None" = None
) -> Iterator[Row | Failure]:
    """The items of these numbered files, in order. Documents are converted on every core."""

    def convert(number: int, path: str) -> list[Row | Failure]:
        if converted and (items := converted.get(number)) is not None:
            return items
        items = list(read_file(path, settings, number))
        if converted:
            converted.add(number, items)
        return items

    pool = concurrent.futures.ThreadPoolExecutor(CORES)
    ahead: collections.deque[concurrent.futures.Future[list[Row | Failure]]] = collections.deque()
    try:
        for number, path in files:
            if is_document := document_format(path, settings):
                ahead.append(pool.submit(convert, number, path))
            while len(ahead) > (2 * CORES if is_document else 0):
                yield from ahead.popleft().result()
            if not is_document:
                yield from read_file(path, settings, number)
        while ahead:
            yield from ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Converted:
    """Documents that were read before, in a file that has no name and so is never left behind.

    A copy in another process of this machine reads the same file, through /proc.
    """

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int]] = {}  # Each document's offset and size.
        self._file: IO[bytes] | None = None
        self._mark = uuid.uuid4().bytes  # The file starts with it, and another machine's does not.
        self._lock = threading.Lock()

    def get(self, number: int) -> list[Row | Failure] | None:
        if not (self._file and number in self._places):
            return None
        offset, size = self._places[number]
        return pickle.loads(os.pread(self._file.fileno(), size, offset))

    def add(self, number: int, items: list[Row | Failure]) -> None:
        with self._lock:
            if self._file is None:
                self._open(tempfile.TemporaryFile()).write(self._mark)  # noqa: SIM115
            if self._file and self._file.writable():
                offset, size = self._file.tell(), self._file.write(pickle.dumps(items))
                self._file.flush()
                self._places[number] = offset, size

    def _open(self, file: IO[bytes]) -> IO[bytes]:
        weakref.finalize(self, file.close)
        self._file = file
        return file

    def __getstate__(self) -> Any:
        if self._file and self._file.writable():
            self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        return getattr(self, "_path", ""), self._mark, dict(self._places)

    def __setstate__(self, state: Any) -> None:
        self.__init__()  # type: ignore[misc]
        path, mark, _ = state
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and (file := open(path, "rb")):  # noqa: SIM115
                if file.read(len(mark)) != mark:
                    return file.close()
                self._open(file)
                self._path, self._mark, self._places = state


@dataclasses.dataclass
class Input:
    """A job's files. `limit` counts across them."""

    files: list[str]
    settings: ReadSettings
    limit: int | None

    def __post_init__(self) -> None:
        self.files = with_rows(self.files, self.settings)
        self.settings, self._converted = settings_for(self.files, self.settings), _Converted()

    def items(self) -> Iterator[Row | Failure]:
        every = read_files(enumerate(self.files), self.settings, self._converted)
        return itertools.islice(every, self.limit)

    @property
    def has_documents(self) -> bool:
        return any(document_format(path, self.settings) for path in self.files)

    def head(self) -> Iterator[Row | Failure]:
        """Only the start of the first files, since a cluster's input may be huge."""
        for path in self.files[:_HEAD_FILES]:
            yield from itertools.islice(read_file(path, self.settings), self.limit or _HEAD_ROWS)


def _with_positions(items: Iterator[Row | Failure], span: "FileRange") -> Iterator[Row | Failure]:
    last_line = span.last_row_line
    for index, item in enumerate(items, span.rows_before):
        row = item if isinstance(item, Row) else item.example
        row.position = (span.file_number, index)
        if span.file_format == "text" and row.line > last_line + 1:
            row.position = position = LinePosition(row.position)
            position.blank_lines = row.line - last_line - 1
        last_line = row.line
        if row.file.endswith(FAILED_SUFFIX):
            drop_old_failure(row)
        yield item


def _read(path: str, file_format: str, settings: ReadSettings) -> Iterator[Row | Failure]:
    if file_format == "document":
        scan_size = (settings.page_size or PAGE_SIZE) if settings.keep_scans else None
        return iter([read_document(path, settings.encoding, scan_size)])
    if file_format == "pages":
        return iter(read_pages(path, settings.page_size or PAGE_SIZE))
    if file_format == "parquet":
        return read_parquet(path)
    if file_format == "workbook":
        return read_workbook(path, settings)
    if file_format == "jsonl":
        return read_json(path, settings.encoding)
    if file_format == "json":
        return unpack_table(read_json(path, settings.encoding), settings)
    if file_format == "text":
        if settings.input_format is None:
            _check_lines_are_meant(path, settings)
        return read_prompts(path, read_lines(path, settings.encoding))
    return read_csv(path, settings, is_tsv=file_format == "tsv")


def read_prompts(path: str, lines: Iterator[str], first_line: int = 1) -> Iterator[Row | Failure]:
    for number, line in enumerate(lines, first_line):
        if problem := length_problem(line):
            yield unreadable(path, number, problem, line)
        elif prompt := line.rstrip():
            yield Row({"prompt": prompt}, path, number)


def _check_lines_are_meant(path: str, settings: ReadSettings) -> None:
    if asked := {"text", "path"}.intersection(map(fold, settings.columns)):
        raise InputError(
            f"Each line of {path} is a row, whose only column is {{prompt}}. For {{{max(asked)}}} "
            f"and one row for each file, set {set_to('input_format', 'document')}."
        )
    with open_input(path) as stream:
        if _PROSE.search(as_text(path, stream, settings.encoding).read(10_000)):
            _warn_of_prose_in(os.path.dirname(path) or os.getcwd())


@functools.cache  # Once for a folder, not for each of its files.
def _warn_of_prose_in(folder: str) -> None:
    IO_LOG.warning(
        f"The text in {folder} looks like prose, but each line is read as a row. For one row for "
        f"each file, set {set_to('input_format', 'document')}."
    )


class FileRange(NamedTuple):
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
    last_row_line: int = 0

    @property
    def is_small(self) -> bool:
        return self.lines is not None and self.lines <= _RANGE_ROWS


def split_file(path: str, settings: ReadSettings, file_number: int) -> Iterator[FileRange]:
    whole = FileRange(path, file_number)
    file_format = format_of(path, settings)
    if file_format not in ("parquet", "text", "jsonl") or not _can_seek(path):
        return iter([whole])
    if file_format == "parquet":
        return _split_parquet(whole._replace(file_format=file_format))
    with open_input(path) as stream:
        encoding = as_text(path, stream, settings.encoding).encoding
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


def _split_parquet(file: FileRange) -> Iterator[FileRange]:
    before = 0
    for group, size in enumerate(row_group_sizes(file.path)):
        yield file._replace(start=group, lines=size, lines_before=before, rows_before=before)
        before += size


def _split_lines(span: FileRange) -> Iterator[FileRange]:
    """Counts lines in one pass, since a row's line cannot be told from its offset."""
    with open_input(span.path) as stream:
        while block := stream.read(_RANGE_BYTES) + stream.readline(_LONGEST_LINE_BYTES):
            if not block.endswith(b"\n") and len(block) >= _RANGE_BYTES:
                yield span
                return
            lines = list(_decode(io.BytesIO(block), span))
            filled = [n for n, line in enumerate(lines, span.lines_before + 1) if line.strip()]
            yield span._replace(lines=len(lines))
            span = span._replace(
                start=span.start + len(block),
                lines_before=span.lines_before + len(lines),
                rows_before=span.rows_before + len(filled),
                last_row_line=max(filled, default=span.last_row_line),
            )


def _decode(stream: IO[bytes], span: FileRange) -> Iterator[str]:
    text = io.TextIOWrapper(stream, span.encoding, "surrogateescape")
    return bounded_lines(span.path, text, span.lines_before + 1)


def read_range(span: FileRange, settings: ReadSettings) -> Iterator[Row | Failure]:
    """Yields just what `read_file` does for these rows."""
    if span.file_format is None:
        return read_file(span.path, settings, span.file_number)
    if span.file_format == "parquet":
        items = read_parquet(span.path, [span.start], span.lines_before + 1)
    else:
        read = read_prompts if span.file_format == "text" else read_json_lines
        items = read(span.path, _lines_of(span), span.lines_before + 1)
    return _with_positions(items, span)


def _lines_of(span: FileRange) -> Iterator[str]:
    with open_input(span.path) as stream:
        stream.seek(span.start)
        yield from itertools.islice(_decode(stream, span), span.lines)


def column_types_of(files: Sequence[str], settings: ReadSettings) -> dict[str, pa.DataType]:
    """For each column, the type that holds it in all these files, if they are all Parquet."""
    if any(format_of(path, settings) != "parquet" for path in files):
        return {}
    found = collections.defaultdict(list)
    for path in files:
        for name, type_ in parquet_types(path).items():
            found[name].append(pa.schema({name: type_}))
    types = {}
    for name, schemas in found.items():
        with contextlib.suppress(pa.ArrowException):  # Its values then decide.
            types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return types
