"""Lets one user have the engine to itself, to see whether a row of its own is what kills it."""

from pathlib import Path
from typing import Literal

from beam_vllm._server.locks import FileLock, is_held


class Gate:
    """For a server whose other users are unknown, so it always opens."""

    def __init__(self) -> None:
        self.mode: Literal["shared", "alone"] | None = None

    def try_shared(self) -> bool:
        self.mode = "shared"
        return True

    def try_alone(self) -> bool:
        self.mode = "alone"
        return True

    def is_requested(self) -> bool:
        """Whether another user waits for this one to finish its requests and leave."""
        return False

    def leave(self) -> None:
        self.mode = None


class MachineGate(Gate):
    """A readers-writer lock. The turnstile keeps a stream of readers from starving a writer."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._turnstile_path = folder / "turnstile.lock"
        self._turnstile = FileLock(self._turnstile_path)
        self._room = FileLock(folder / "room.lock")

    def try_shared(self) -> bool:
        self.leave()
        if self.is_requested() or not self._room.acquire(shared=True, wait=False):
            return False
        return super().try_shared()

    def try_alone(self) -> bool:
        self._room.release()
        self.mode = None
        if not (self._turnstile.acquire(wait=False) and self._room.acquire(wait=False)):
            return False
        return super().try_alone()

    def is_requested(self) -> bool:
        return is_held(self._turnstile_path, exclusively=True)

    def leave(self) -> None:
        self._room.release()
        self._turnstile.release()
        super().leave()
