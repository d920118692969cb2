"""Finds, opens and removes files, whether a path or a URL names them."""

import contextlib
import difflib
import glob
import os
import re
import shutil
from collections.abc import Sequence
from typing import IO, Any
from urllib.parse import unquote

from beam_vllm._core.errors import InputError
from beam_vllm._core.readers import Readers

_URL = re.compile(r"\s*[a-zA-Z][-a-zA-Z0-9+.]*://")
_COMPRESSED = (".bz2", ".deflate", ".gz", ".lzma", ".xz", ".zst", ".zstd")
_UNCOMPRESSED = "uncompressed"
# What Spark, Hadoop, Office and Windows leave among data.
_MARKER = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_[^/]*|[^/]*_\$folder\$|~\$[^/]*"
    r"|Thumbs\.db|desktop\.ini|_temporary/\d+/.*|_spark_metadata/.*)$"
)
_LOG_OF_TABLE = {
    "a Delta": "_delta_log/*.json",
    "an Iceberg": "metadata/*.metadata.json",
    "a Hudi": ".hoodie/hoodie.properties",
}


def _beam() -> Any:
    """Imported when a URL first needs it."""
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions

    # Some of them need options, which only a pipeline or the user would have set.
    if FileSystems._pipeline_options is None:  # noqa: SLF001
        FileSystems.set_options(PipelineOptions([]))
    return FileSystems


def is_local(path: str) -> bool:
    return not _URL.match(path)


def exists(path: str) -> bool:
    return os.path.exists(path) if is_local(path) else bool(_beam().exists(path))


def open_plain(path: str) -> IO[bytes]:
    if is_local(path):
        return open(path, "rb")
    return _beam().open(path, compression_type=_UNCOMPRESSED)


def create_plain(path: str) -> IO[bytes]:
    if is_local(path):
        os.makedirs(folder := os.path.dirname(path) or ".", exist_ok=True)
        mode = 0o666 & (os.stat(folder).st_mode | 0o600)  # No more open than its folder.
        return open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode))
    return _beam().create(path, compression_type=_UNCOMPRESSED)


def _match(pattern: str) -> list[str]:
    """The URLs of the files that fit a pattern."""
    files = _beam().match([pattern])[0].metadata_list
    return sorted(file.path for file in files if not file.path.endswith("/"))


def read_bytes(path: str) -> bytes:
    with _beam().open(path) if path.lower().endswith(_COMPRESSED) else open_plain(path) as file:
        return b"".join(iter(lambda: file.read(8 << 20), b""))


def join_path(folder: str, name: str) -> str:
    return os.path.join(folder, name) if is_local(folder) else str(_beam().join(folder, name))


def list_files(folder: str, pattern: str) -> list[str]:
    if is_local(folder):
        return sorted(glob.glob(f"{glob.escape(folder)}/{pattern}"))
    return _match(join_path(folder, pattern))


def replace_file(draft: str, path: str) -> None:
    """A local file keeps its mode and its group, and a link its target."""
    if not is_local(path):
        return _beam().rename([draft], [path])
    target = os.path.realpath(path)
    if os.path.exists(target):
        with contextlib.suppress(OSError):  # Only a group's members may give it a file.
            os.chown(draft, -1, os.stat(target).st_gid)
        shutil.copymode(target, draft)
        Readers.of([target]).restrict(draft)
    os.replace(draft, target)


def store_tag(url: str) -> str:
    """Asks a bucket for its own checksum of a file, such as S3's ETag. Nothing is downloaded.

    Other contents have another tag, but so may a copy of the same contents.
    """
    return str(_beam().checksum(url))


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
    takes in marker files, or the files and folders of `exclude`.
    """
    excluded = tuple(_identity(path) for path in exclude)
    found: dict[str, str] = {}

    def is_left_out(path: str) -> bool:
        return _identity(path).startswith(excluded) or bool(_MARKER.search(path))

    for pattern in patterns:
        pattern = os.path.expanduser(pattern)
        paths = _find_local(pattern) if is_local(pattern) else _find_remote(pattern)
        paths = [p for p in paths if p == pattern or not is_left_out(p)]
        if not paths:
            raise InputError(f"No file matches {pattern}.{_suggestion(pattern)}")
        for path in paths:
            found.setdefault(_identity(path), path)
    for folder in {partitions_of(path[:-1])[0] for path in found if path.endswith(".parquet/")}:
        _refuse_logged_table(folder)
    return list(found.values())


def partitions_of(path: str) -> tuple[str, dict[str, str]]:
    """The folder of a file's table, and the values of the `name=value` folders below that."""
    folders, values = path.split("/")[:-1], []
    while folders and (match := re.fullmatch("([^=]+)=(.*)", folders[-1])):
        values.append((unquote(match[1]), unquote(match[2])))
        folders.pop()
    return "/".join(folders), dict(reversed(values))


def _refuse_logged_table(folder: str) -> None:
    """Only such a table's log says which of its files, and which of their rows, still count."""
    # Iceberg keeps its files below `data`, and Delta may put them in folders of two letters.
    for root in {folder, re.sub(r"(?<=[^/])/(data(/[01]+)*|\w\w)$", "", folder)}:
        for kind, log in _LOG_OF_TABLE.items():
            try:
                is_table = bool(list_files(root, log))
            except OSError:  # A user may be allowed to read a file, but not to list its folder.
                continue
            if is_table:
                raise InputError(
                    f"{root} is {kind} table, whose files also hold rows that were deleted or "
                    "changed. Export it to plain Parquet with its own library or with Spark."
                )


def _identity(path: str) -> str:
    """One form of a path. It ends in a slash, so that a folder's is a prefix of its files'."""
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
        return _match(pattern) or [
            path for path in _match(folder + "**") if "/." not in path[len(folder) - 1 :]
        ]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot list {pattern}: {error}") from error


def _suggestion(pattern: str) -> str:
    folder, name = os.path.split(pattern)
    paths = glob.glob(os.path.join(glob.escape(folder), "*"))
    neighbours = {os.path.basename(path).lower(): path for path in paths if path != pattern}
    close = difflib.get_close_matches(name.lower(), neighbours, n=1)
    return f" Did you mean {neighbours[close[0]]}?" if close else ""


def remove_file(path: str) -> None:
    """Removes a file if it is there."""
    if is_local(path):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
    elif exists(path):
        _beam().delete([path])


def remove_folder(folder: str) -> None:
    """Removes a folder with all that is in it, if it is there."""
    if is_local(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif paths := _match(join_path(folder, "**")):
        # Given a list, Beam's GCS filesystem looks up and deletes each file on its own.
        is_gcs = folder.startswith("gs://")
        _beam().delete([folder.rstrip("/") + "/"] if is_gcs else paths)
