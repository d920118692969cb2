"""An input file: what a user can say about it, its text and lines, and a line that gives no row."""

import bz2
import codecs
import contextlib
import dataclasses
import gzip
import io
import itertools
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from beam_vllm._core import (
    IO_LOG,
    ConfigError,
    Failure,
    InputError,
    Row,
    fold,
    must_be,
    open_plain,
    set_to,
    setting,
)

MAX_ROW_CHARS = 32_000_000
MAX_NESTING = 64
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

_KEPT_RAW_CHARS = 100_000
_UNDECODED = re.compile("[\udc80-\udcff]")
INPUT_FORMATS = ("text", "csv", "tsv", "jsonl", "json", "parquet", "workbook", "document", "pages")
FORMAT_OF_EXTENSION = {
    **{name: name for name in ("text", "csv", "tsv", "jsonl", "json", "parquet")},
    **dict.fromkeys(("xlsx", "xlsm", "xls", "ods"), "workbook"),
    **dict.fromkeys(("pdf", "docx", "doc", "html", "htm", "xhtml", "md"), "document"),
    **dict.fromkeys(("pptx", "ppt", "odt", "odp", "rtf", "epub", "eml"), "document"),
    "txt": "text",
    "tab": "tsv",
    "ndjson": "jsonl",
    "pq": "parquet",
}

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_ZIP_BYTES = 4_000_000_000
# Beam's own decompression takes a truncated archive for a short file, which would lose rows.
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
_DAMAGE = (
    EOFError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    zstd.ZstdError,
)
# Workbooks, office files and EPUB books are zips too, and have one of these parts.
_PACKAGE_PARTS = ("[Content_Types].xml", "META-INF/manifest.xml", "META-INF/container.xml")
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OPENING_FENCE = re.compile(r"```\w*\s*")


def length_problem(text: str) -> str | None:
    return TOO_LONG if len(text) - text.endswith("\n") > MAX_ROW_CHARS else None


def unreadable(file: str, line: int, reason: str, raw: str | None = None) -> Failure:
    """The failure of a line that gives no row. It keeps the line's text, so nothing is lost."""
    if raw is not None:
        raw = raw[:_KEPT_RAW_CHARS].rstrip("\n")
    message = f"{file}, line {line}: {reason}"
    return Failure(Row((), file, line), "invalid_request", message, raw=raw)


@dataclasses.dataclass
class ReadSettings:
    """Each setting that is None is worked out from the file."""

    input_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    columns: tuple[str, ...] = ()
    quoting: str | None = None
    sheet: str | int | None = None
    page_size: int | None = None
    keep_scans: bool = False  # A document's scanned pages are marked in its text, for `ocr_model`.

    def __post_init__(self) -> None:
        if self.page_size is not None:
            if self.input_format != "pages" and not self.keep_scans:
                raise ConfigError(
                    f"{setting('page_size')} needs {set_to('input_format', 'pages')} or "
                    f"{setting('ocr_model')}."
                )
            if not (isinstance(self.page_size, int) and 64 <= self.page_size <= 10_000):
                raise must_be("page_size", "from 64 to 10,000 pixels", self.page_size)
        if self.keep_scans and self.input_format == "pages":
            raise ConfigError(
                f"{setting('ocr_model')} gives a row for each document, and "
                f"{set_to('input_format', 'pages')} one for each page. Remove one of them."
            )
        self.input_format = FORMAT_OF_EXTENSION.get(str(self.input_format), self.input_format)
        if self.input_format not in (None, *INPUT_FORMATS):
            raise ConfigError(
                f"{setting('input_format', given=self.input_format)} is {self.input_format!r}; "
                f"choose from {', '.join(INPUT_FORMATS)}."
            )
        if self.quoting not in (None, "standard", "backslash", "none"):
            raise must_be("quoting", "standard, backslash or none", self.quoting)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except LookupError:
                raise ConfigError(
                    f"There is no text encoding {self.encoding!r}. Common ones are utf-8, utf-16, "
                    "cp1252, cp1251, gbk and shift_jis."
                ) from None
            self.encoding = codecs.lookup(self.encoding).name
        if self.delimiter is not None:
            self.delimiter = _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
                raise ConfigError(
                    f"{setting('delimiter', given=self.delimiter)} is {self.delimiter!r}; give "
                    "one character, such as ';', or 'tab'."
                )
        if self.header_line is not None and self.header_line < 0:
            raise ConfigError(
                f"{setting('header_line', given=self.header_line)} must be a line's number, or 0 "
                "for no header."
            )

    def note(self, level: int, what: str, name: str) -> None:
        """Logs what was worked out from the file, and the setting that can say otherwise."""
        IO_LOG.log(level, f"{what} (see {setting(name)}).")

    def finds_columns_in(self, names: Iterable[str]) -> bool:
        """Whether these hold all the columns that were asked for, or else a default one."""
        folded = set(map(fold, names))
        if not self.columns:
            return not folded.isdisjoint(("prompt", "messages"))
        return all({fold(c), fold(re.split(r"[.\[]", c)[0])} & folded for c in self.columns)


@contextlib.contextmanager
def open_input(path: str) -> Iterator[IO[bytes]]:
    """Opens a file, decompressed if its first bytes say so, whatever its name."""
    try:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(open_plain(path))
            start = stream.read(10)
            stream.seek(0)
            for signature, decompress in _DECOMPRESSORS.items():
                if re.match(signature, start):
                    stream = stack.enter_context(decompress(stream))
            if start.startswith(b"PK\x03\x04"):
                stream = stack.enter_context(_unzip(path, stream))
            yield stream
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Copy it again.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not valid text ({error}). If it is whole, set {setting('encoding')}."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _unzip(path: str, stream: IO[bytes]) -> IO[bytes]:
    """The one file in a zip. A workbook, an office file or a book is left as it is."""
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{path} is an Excel workbook, Word file or other zip that is cut short. Copy it again."
        ) from error
    if any(name in _PACKAGE_PARTS for name in archive.namelist()):
        stream.seek(0)
        return stream
    # macOS adds hidden files to each zip that it makes.
    files = [f for f in archive.infolist() if not re.search(r"(^|/)\.[^./]|/$", f.filename)]
    if len(files) != 1:
        raise InputError(f"{path} is a zip of {len(files)} files, not of one. Unpack it first.")
    if files[0].file_size > MAX_ZIP_BYTES:
        raise InputError(
            f"{path} unpacks to more than the limit of {MAX_ZIP_BYTES:,} bytes. Unpack it first, "
            "or compress it with gzip or zstd, which have no limit."
        )
    try:
        return archive.open(files[0])
    except RuntimeError as error:  # It has a password, or a rare method of compression.
        raise InputError(f"{path} is encrypted or packed unusually. Unpack it first.") from error


def as_text(
    path: str, stream: IO[bytes], encoding: str | None, newline: str | None = None
) -> io.TextIOWrapper:
    """In the encoding of its byte-order mark, or else the given one, or else UTF-8."""
    start = stream.read(4)
    stream.seek(0)
    marked = (name for mark, name in _ENCODING_OF_MARK.items() if start.startswith(mark))
    if not (encoding := next(marked, encoding)) and 0 in start:  # Such as UTF-16 with no mark.
        raise _undecodable(path, 1, 0, "utf-8")
    # Bad bytes are kept as surrogates, so that `check_decoded` can name their line.
    return io.TextIOWrapper(stream, encoding or "utf-8", "surrogateescape", newline)


def check_decoded(path: str, line: int, text: str, encoding: str) -> None:
    if not text.isascii() and (match := _UNDECODED.search(text)):
        line += text.count("\n", 0, match.start())
        raise _undecodable(path, line, ord(match.group()) - 0xDC00, encoding)


def _undecodable(path: str, line: int, byte: int, encoding: str) -> InputError:
    return InputError(
        f"{path}, line {line}: byte 0x{byte:02X} is not {encoding} text. Save the file as UTF-8, "
        f"or, for an input, set {setting('encoding')}. Excel's plain CSV is usually cp1252."
    )


def whole_text(path: str, stream: IO[bytes], encoding: str | None) -> str:
    file = as_text(path, stream, encoding)
    check_decoded(path, 1, text := file.read().removeprefix("\ufeff"), file.encoding)
    return text


def read_text(path: str) -> str:
    with open_input(path) as stream:
        return whole_text(path, stream, None)


def read_lines(path: str, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    """Yields each line. A code fence around the whole file, as copied from a chat, reads blank."""
    with open_input(path) as stream:
        yield from _without_fence(bounded_lines(path, as_text(path, stream, encoding, newline)))


def _without_fence(lines: Iterator[str]) -> Iterator[str]:
    first = next(lines, "")
    if not _OPENING_FENCE.fullmatch(first):
        yield from itertools.chain([first] if first else [], lines)
        return
    held = "\n"
    for line in lines:
        yield held
        held = line
    if held.strip() != "```":
        yield held


def bounded_lines(path: str, text: io.TextIOWrapper, number: int = 1) -> Iterator[str]:
    """A line over the limit is cut just past it, and never held whole."""
    while line := text.readline(MAX_ROW_CHARS + 2):
        check_decoded(path, number, line, text.encoding)
        rest, number = line, number + 1
        while len(line) > MAX_ROW_CHARS and rest and not rest.endswith("\n"):
            rest = text.readline(1 << 20)
        # Joined files carry a byte-order mark at each seam.
        yield line.removeprefix("\ufeff") if len(line) <= MAX_ROW_CHARS else line
