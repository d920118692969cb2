"""A stand-in for an object store: bucket://path is /path, and shows only once it is closed."""

import io
import os
from pathlib import Path

from apache_beam.io.filesystem import FileMetadata
from apache_beam.io.localfilesystem import LocalFileSystem

_PREFIX = "bucket:/"


def url(path):
    return f"{_PREFIX}{path}"


def _local(path):
    return Path(path.removeprefix(_PREFIX))


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self._path = path

    def close(self):
        if not self.closed:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(self.getvalue())
        super().close()


class BucketFileSystem(LocalFileSystem):
    @classmethod
    def scheme(cls):
        return "bucket"

    def has_dirs(self):
        return False

    def create(self, path, *args, **kwargs):
        return _Upload(_local(path))

    def open(self, path, *args, **kwargs):
        return _local(path).open("rb")

    def exists(self, path):
        return _local(path).is_file()

    def _list(self, prefix):
        for folder, _, names in os.walk(_local(prefix).parent):
            for path in (Path(folder, name) for name in names):
                if url(path).startswith(prefix):
                    yield FileMetadata(url(path), path.stat().st_size)
