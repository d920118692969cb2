"""A server as its users see it. The defaults suit one that they cannot restart."""

import contextlib
import threading
from collections.abc import Iterator

from beam_vllm._server.address import Address
from beam_vllm._server.gate import Gate


class Server:
    restartable = False
    slots: int | None = None
    progress_metrics: tuple[str, ...] = ()
    waiting_metric: str | None = None

    def __init__(self) -> None:
        self.gate = Gate()
        self._closed = threading.Event()

    def connect(self, since: float) -> Address:
        """Blocks until the server is ready. What failed before `since` is tried afresh."""
        raise NotImplementedError

    def is_healthy(self, status: int) -> bool:
        """Reads the status of the address's health URL."""
        raise NotImplementedError

    def is_current(self, address: Address) -> bool:
        return True

    def condemn(self, address: Address) -> None:
        """Has the engine at this address replaced; a later one is left alone."""

    def last_words(self) -> str:
        return ""

    def take_restarts(self) -> int:
        """How many restarts this user has made since it last asked."""
        return 0

    def relay_output(self) -> None:
        """Logs what the engine has written since the last call."""

    @contextlib.contextmanager
    def busy(self, *, pinned: bool = False) -> Iterator[None]:
        """Keeps the server from giving way to another model."""
        yield

    def note_progress(self) -> None:
        """Tells the machine's other users that the engine answered."""

    def progress_noted_at(self) -> float:
        return 0.0

    def note_deadly(self, payload: bytes) -> None:
        """Tells the machine's other users that this request kills the engine."""

    def is_deadly(self, payload: bytes, since: float) -> bool:
        return False

    def close(self) -> None:
        self._closed.set()

    def wait_until_stopped(self) -> None:
        """After `close`, waits for the engine to go unless others still use it."""
