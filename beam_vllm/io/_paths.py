"""Finds, opens and removes files on any Beam filesystem."""

import bz2
import contextlib
import difflib
import glob
import gzip
import lzma
import os
import re
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from beam_vllm._filesystems import FILES, delete, exists, is_local, match, open_plain
from beam_vllm.io._settings import InputError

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
# A workbook is a zip too, and has one of these parts.
_WORKBOOK_PARTS = ("xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml")


def extension(path: str) -> str:
    """The lower-case extension that tells the format: `csv` for `Reviews.CSV.gz`."""
    name = re.sub(r"\.(gz|gzip|bz2|xz)$", "", os.path.basename(path).strip().lower())
    return os.path.splitext(name)[1].lstrip(".").strip()


def beside(path: str, name: str) -> str:
    """The path of a file called `name` in the same folder."""
    return path[: len(path) - len(os.path.basename(path))] + name


def find_files(patterns: Sequence[str], exclude: Sequence[str] = ()) -> list[str]:
    """The files of each pattern in turn, sorted by name. None is listed twice.

    A folder stands for all the files below it that are not hidden. Neither a folder nor a glob
    takes in the files and folders of `exclude`.
    """
    excluded = tuple(_identity(path) for path in exclude)
    found: dict[str, str] = {}
    for pattern in patterns:
        pattern = os.path.expanduser(pattern)
        paths = _find_local(pattern) if is_local(pattern) else _find_remote(pattern)
        paths = [p for p in paths if p == pattern or not _identity(p).startswith(excluded)]
        if not paths:
            raise InputError(f"No file matches {pattern}.{_suggestion(pattern)}")
        for path in paths:
            found.setdefault(_identity(path), path)
    return list(found.values())


def _identity(path: str) -> str:
    """One spelling of a path. It ends in a slash, so that a folder's is a prefix of its files'."""
    return (os.path.abspath(os.path.expanduser(path)) if is_local(path) else path).rstrip("/") + "/"


def _find_local(pattern: str) -> list[str]:
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "**")
    elif os.path.exists(pattern) or pattern == "-":
        raise InputError(f"{pattern} is a stream, which cannot be read twice. Save it to a file.")
    return sorted(path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path))


def _find_remote(pattern: str) -> list[str]:
    folder = pattern.rstrip("/") + "/"
    try:
        return match(pattern) or [
            path for path in match(folder + "**") if "/." not in path[len(folder) - 1 :]
        ]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot list {pattern}: {error}") from error


def _suggestion(pattern: str) -> str:
    folder, name = os.path.split(pattern)
    paths = glob.glob(os.path.join(glob.escape(folder), "*"))
    neighbours = {os.path.basename(path).lower(): path for path in paths if path != pattern}
    close = difflib.get_close_matches(name.lower(), neighbours, n=1)
    return f" Did you mean {neighbours[close[0]]}?" if close else ""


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
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _unzip(path: str, stream: IO[bytes]) -> IO[bytes]:
    """The one file in a zip. A workbook is left as it is."""
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{path} is an Excel workbook or another zip that is cut short. Copy it again."
        ) from error
    if any(name in _WORKBOOK_PARTS for name in archive.namelist()):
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


def remove_file(path: str) -> None:
    """Removes a file if it is there."""
    if is_local(path):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
    elif exists(path):
        delete([path])


def remove_folder(folder: str) -> None:
    """Removes a folder with all that is in it, if it is there."""
    if is_local(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif paths := match(FILES.join(folder, "**")):
        # Given a list, Beam's GCS filesystem looks up and deletes each file on its own.
        is_gcs = folder.startswith("gs://")
        delete([folder.rstrip("/") + "/"] if is_gcs else paths)
