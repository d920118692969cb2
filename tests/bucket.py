"""A stand-in for an object store, which every process on this machine can reach.

bucket://path is kept at /path. As in a real store, there are no folders, and an object shows only
once it is closed. Beam's SDK workers know the scheme; another process must import this module.
"""

import io
import os
import shutil
import tempfile
import zlib
from pathlib import Path

from apache_beam.io.filesystem import BeamIOError, FileMetadata, FileSystem

_PREFIX = "bucket:/"
_UNFINISHED = ".uploading"


def url(path):
    return f"{_PREFIX}{path}"


class Bucket:
    """The objects below one folder, by their names in it."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def url(self, name=""):
        return f"{url(self._folder)}/{name}"

    def write(self, name, data):
        with _Upload(self._folder / name) as upload:
            upload.write(data)
        return self.url(name)

    def read(self, name):
        return (self._folder / name).read_bytes()

    def names(self):
        return sorted(str(path.relative_to(self._folder)) for path in _objects(self._folder))


def _local(path):
    return Path(path.removeprefix(_PREFIX))


def _objects(folder):
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names if not name.endswith(_UNFINISHED))


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self._path = path

    def close(self):
        if not self.closed:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=self._path.parent)
            with open(descriptor, "wb") as file:
                file.write(self.getvalue())
            os.replace(unfinished, self._path)
        super().close()


class BucketFileSystem(FileSystem):
    @classmethod
    def scheme(cls):
        return "bucket"

    def join(self, basepath, *paths):
        return "/".join([basepath.rstrip("/"), *paths])

    def split(self, path):
        return tuple(path.rsplit("/", 1))

    def mkdirs(self, path):
        pass

    def has_dirs(self):
        return False

    def _list(self, prefix):
        paths = map(url, _objects(_local(prefix.rpartition("/")[0])))
        return [self.metadata(path) for path in paths if path.startswith(prefix)]

    def create(self, path, mime_type=None, compression_type=None):
        return _Upload(_local(path))

    def open(self, path, mime_type=None, compression_type=None):
        if not self.exists(path):
            raise BeamIOError(f"No such object: {path}")
        return io.BytesIO(_local(path).read_bytes())

    def copy(self, source_file_names, destination_file_names):
        for source, destination in zip(source_file_names, destination_file_names, strict=True):
            with self.create(destination) as upload:
                shutil.copyfileobj(self.open(source), upload)

    def rename(self, source_file_names, destination_file_names):
        self.copy(source_file_names, destination_file_names)
        self.delete(source_file_names)

    def exists(self, path):
        return _local(path).is_file()

    def size(self, path):
        return _local(path).stat().st_size

    def last_updated(self, path):
        return _local(path).stat().st_mtime

    def checksum(self, path):
        """Like S3's ETag, it differs between two copies of the same contents."""
        return f"{zlib.crc32(_local(path).read_bytes())}-{_local(path).stat().st_mtime_ns}"

    def metadata(self, path):
        return FileMetadata(path, self.size(path), self.last_updated(path))

    def delete(self, paths):
        for path in paths:
            _local(path).unlink()
