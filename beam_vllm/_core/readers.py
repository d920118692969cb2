"""Who may read a job's input, so that nobody else can read what the job makes from it."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Readers:
    """Those who may read all of some local files."""

    # The mode and the group of each file that is closed to somebody.
    limits: frozenset[tuple[int, int]] = frozenset()

    @classmethod
    def of(cls, paths: Iterable[str]) -> "Readers":
        """Leaves out URLs, since a bucket has its own rules of access."""
        files = map(os.stat, filter(os.path.exists, paths))
        return cls(frozenset((one.st_mode, one.st_gid) for one in files if _closed(one.st_mode)))

    def restrict(self, path: str) -> None:
        """Closes a local file or folder to all other users."""
        if self.limits:
            # It may be a URL, belong to someone else, or lie on a disk that has no modes.
            with contextlib.suppress(OSError):
                file = os.stat(path)
                os.chmod(path, file.st_mode & ~self._closed_bits(file.st_gid))

    def _closed_bits(self, group: int) -> int:
        """The permissions that a file of this group must not have."""
        closed = 0
        for mode, own_group in self.limits:
            # With two groups, a user may be a member for one file and a stranger for the other.
            closed |= _closed(mode) if own_group == group else stat.S_IRWXG | stat.S_IRWXO
        return closed


def _closed(mode: int) -> int:
    """All the permissions of the group if it may not read, and of others if they may not."""
    group = 0 if mode & stat.S_IRGRP else stat.S_IRWXG
    return group | (0 if mode & stat.S_IROTH else stat.S_IRWXO)
