"""File locks, which the kernel drops when their holder dies."""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

_OPEN: weakref.WeakSet["FileLock"] = weakref.WeakSet()


class FileLock:
    """Two instances on one path exclude each other, in one process as in two."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None

    def fileno(self) -> int:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            _OPEN.add(self)
        return self._fd

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self.fileno(), mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        """Closes rather than unlocks, so that a child that was handed the lock keeps it."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


@contextlib.contextmanager
def holding(path: Path, *, shared: bool = False) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(shared=shared)
        yield
    finally:
        lock.release()


def is_held(path: Path, *, exclusively: bool = False) -> bool:
    lock = FileLock(path)
    try:
        return not lock.acquire(shared=exclusively, wait=False)
    finally:
        lock.release()


def _release_inherited() -> None:
    for lock in list(_OPEN):
        lock.release()


os.register_at_fork(after_in_child=_release_inherited)
