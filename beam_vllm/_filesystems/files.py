"""Opens and lists files, whether a path or a URL names them."""

import glob
import os
import re
import sys
from typing import IO, Any

from beam_vllm._checkpoint import PART_PATTERN

_URL = re.compile(r"\s*[a-zA-Z][-a-zA-Z0-9+.]*://")
_COMPRESSED = (".bz2", ".deflate", ".gz", ".lzma", ".xz", ".zst", ".zstd")
_UNCOMPRESSED = "uncompressed"

_needs_options = False


def use_default_options() -> None:
    """For work without a pipeline, which would give Beam's filesystems the options they need."""
    global _needs_options
    _needs_options = True
    if "apache_beam" in sys.modules:
        _beam()


def _beam() -> Any:
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions

    global _needs_options
    if _needs_options:
        FileSystems.set_options(PipelineOptions([]))
        _needs_options = False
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
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        return open(path, "wb")
    return _beam().create(path, compression_type=_UNCOMPRESSED)


def match(pattern: str) -> list[str]:
    """The URLs of the files that fit a pattern."""
    files = _beam().match([pattern])[0].metadata_list
    return sorted(file.path for file in files if not file.path.endswith("/"))


def delete(urls: list[str]) -> None:
    _beam().delete(urls)


class _Files:
    """For the layers below this one."""

    def read(self, path: str) -> bytes:
        with _beam().open(path) if path.lower().endswith(_COMPRESSED) else open_plain(path) as file:
            return b"".join(iter(lambda: file.read(8 << 20), b""))

    def create(self, path: str) -> IO[bytes]:
        return create_plain(path)

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name) if is_local(folder) else str(_beam().join(folder, name))


FILES = _Files()


def list_parts(folder: str) -> list[str]:
    if is_local(folder):
        return sorted(glob.glob(f"{glob.escape(folder)}/{PART_PATTERN}"))
    return match(FILES.join(folder, PART_PATTERN))
