"""The checksum by which a job knows a file's contents, whether it is reading or writing them."""

import hashlib
import io
from typing import IO, Any

from beam_vllm._core.files import open_plain

_DIGITS = 32


def file_checksum(path: str) -> str:
    """Reads the whole file, so one in a bucket is downloaded."""
    digest = hashlib.sha256()
    with open_plain(path) as file:
        while data := file.read(8 << 20):
            digest.update(data)
    return digest.hexdigest()[:_DIGITS]


class ChecksumWriter(io.RawIOBase):
    """Passes bytes on to a file, and gives its `file_checksum` without reading it back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._digest, self._size = file, hashlib.sha256(), 0

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()[:_DIGITS]

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._digest.update(data)
        self._size += len(data)
        return len(data)

    def tell(self) -> int:
        return self._size
