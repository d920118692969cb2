"""One thread's rows on their way through the client, with equal rows asked once."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from beam_vllm._client import Call
from beam_vllm._core import CORES, EngineError, RowFault, describe
from beam_vllm._tasks.embeddings import PackedTask
from beam_vllm._tasks.sender import Sender
from beam_vllm._tasks.task import Answer, PreparedRequest

_MOST_BYTES = 256 << 20
_MOST_REPEATS = 4096  # Rows that wait for an equal one's reply, and so take no slot.
_PACK_ROWS, _PACK_BYTES = 32, 128 << 10
_MOST_PACKED_ROWS = 16 * _PACK_ROWS  # Their vectors are large.
# Waking the caller for each answer would have two threads fight over the interpreter.
_WAKE_AFTER_ROWS, _WAKE_AFTER_SECONDS = 64, 0.02
_ROOM_CHECK_SECONDS = 0.05  # Other threads' answers make room too.


@dataclass(slots=True)
class Outcome:
    """How a row ended. `tag` is whatever its caller submitted with it."""

    tag: Any
    result: Answer | RowFault
    attempts: int = 0
    retries: int = 0
    restarts: int = 0
    seconds: float | None = None
    merged: bool = False  # An equal request's answer served it.
    resumed: bool = False  # The checkpoint did.
    paid_tokens: tuple[int, int] = (0, 0)  # The prompt and answer tokens of this run.
    used_saved: int = 0  # How many of the checkpoint's answers it used up.
    element: Any = None  # The row, which the asker fills in along with `output`.
    output: Any = None  # The row's result, record or `Failure`.
    # If the row was asked by several steps together, it has each one's outcome, or None.
    parts: Sequence["Outcome | None"] = ()


@dataclass(slots=True)
class _Submission:
    tag: Any
    request: PreparedRequest
    digest: bytes
    earlier_attempts: int = 0
    reply: bytes = b""
    # The tag and the size of each equal row that waits for this one's reply. Most have none.
    repeats: list[tuple[Any, int]] | None = None


@functools.cache
def _renderers() -> ThreadPoolExecutor:
    """Each thread only waits for a worker process."""
    return ThreadPoolExecutor(CORES, "beam_vllm pages")


class Session:
    """`on_reply` sees each reply at once, on the client's thread, even if the caller is held up."""

    def __init__(
        self, sender: Sender, on_reply: Callable[[PreparedRequest, bytes], None] | None = None
    ) -> None:
        self._sender, self._client, self._on_reply = sender, sender.client, on_reply
        self._packer = sender.task if isinstance(sender.task, PackedTask) else None
        self._rows = self._repeats = self._bytes = self._restarts = 0
        self._open: set[Call] = set()
        self._unsent: dict[Any, list[_Submission]] = {}
        self._done: collections.deque[Call] = collections.deque()
        self._rendering: collections.deque[tuple[_Submission, Future[PreparedRequest]]]
        self._rendering = collections.deque()
        self._by_digest: dict[bytes, _Submission] = {}  # The open rows that others can share.
        self._ready: collections.deque[Outcome] = collections.deque()
        self._wake = threading.Event()
        self._wake_at = 0

    def submit(self, tag: Any, request: PreparedRequest) -> None:
        """It does not wait for room; `collect` gives the back-pressure."""
        digest, size = self._sender.digest_of(request), len(request.payload)
        if equal := self._by_digest.get(digest):
            self._repeats += 1
            self._bytes += size
            equal.repeats = equal.repeats or []
            return equal.repeats.append((tag, size))
        if reply := self._client.recent.get(digest):
            result = self._sender.read(request, reply, digest)
            return self._ready.append(Outcome(tag, result, 1, merged=True))
        self._rows += 1
        self._bytes += size
        row = _Submission(tag, request, digest)
        if digest:
            self._by_digest[digest] = row
        if self._sender.task.has_pages(request):
            self._rendering.append((row, _renderers().submit(self._sender.task.rendered, request)))
            return self._send_rendered(leave=2 * CORES)
        if not self._packer:
            return self._send([row])
        key = (request.reading, request.options)
        rows = self._unsent.setdefault(key, [])
        rows.append(row)
        full = len(rows) == _PACK_ROWS or sum(len(r.request.payload) for r in rows) > _PACK_BYTES
        if full or not self._open:
            self._send(self._unsent.pop(key))

    def collect(self, wait_until: float = 0) -> Iterator[Outcome]:
        """Yields what has finished, and returns once there is room for another row.

        Before the time `wait_until`, by `time.monotonic`, it also waits for the open rows.
        """
        while self._ready:
            yield self._ready.popleft()
        while True:
            while self._done:
                yield from self._outcomes(self._done.popleft())
            seconds_left = wait_until and min(wait_until - time.monotonic(), threading.TIMEOUT_MAX)
            is_draining = seconds_left > 0
            if not self._rows or (not is_draining and self._has_room()):
                return
            self._send_rendered(leave=0)
            if is_draining or len(self._open) < 4:
                while self._unsent:
                    self._send(self._unsent.popitem()[1])
            self._sender.task.get_ready_to_read()
            self._wait_for(1, seconds_left if is_draining else _ROOM_CHECK_SECONDS)
            self._wait_for(min(_WAKE_AFTER_ROWS, len(self._open)), _WAKE_AFTER_SECONDS)

    def abandon(self) -> None:
        """Stops the engine from working on rows that nobody will collect."""
        if self._open:
            self._client.cancel(self._open)
            self._open = set()

    def _send_rendered(self, leave: int) -> None:
        """Sends the rows whose pages are ready, and waits until at most `leave` others are left."""
        while self._rendering and (len(self._rendering) > leave or self._rendering[0][1].done()):
            row, rendering = self._rendering.popleft()
            try:
                self._bytes += len(rendering.result().payload) - len(row.request.payload)
                row.request = rendering.result()
                self._send([row])
            except RowFault as fault:
                caller, options = self._sender.caller, row.request.options
                self._arrived(Call(caller, b"", options, self._arrived, [row], outcome=fault))

    def _has_room(self) -> bool:
        most_rows = _MOST_PACKED_ROWS if self._packer else self._client.capacity
        holds_few = self._rows < most_rows and self._repeats < _MOST_REPEATS
        return holds_few and self._bytes < _MOST_BYTES and self._client.room > 0

    def _wait_for(self, calls: int, seconds: float) -> None:
        self._wake.clear()
        self._wake_at = calls
        if len(self._done) < calls:
            self._wake.wait(seconds)
        self._wake_at = 0

    def _send(self, rows: list[_Submission]) -> None:
        request, packer = rows[0].request, self._packer
        payload = packer.pack([row.request for row in rows]) if packer else request.payload
        is_pack = len(rows) > 1
        digest = b"" if is_pack else rows[0].digest
        call = self._sender.send(
            request, self._arrived, payload, context=rows, divisible=is_pack, digest=digest
        )
        self._open.add(call)

    def _arrived(self, call: Call) -> None:
        rows: list[_Submission] = call.context
        if isinstance(call.outcome, bytes):
            packer = self._packer if call.divisible else None
            replies = packer.unpack(call.outcome, len(rows)) if packer else [call.outcome]
            if not replies:
                call.outcome = RowFault("server_error", "The reply lacks some of its rows.")
            else:
                for row, reply in zip(rows, replies, strict=True):
                    row.reply = reply
                    if self._on_reply:
                        self._on_reply(row.request, reply)
                    if row.digest:
                        self._client.recent.add(row.digest, reply)
        self._done.append(call)
        if 0 < self._wake_at <= len(self._done) and not self._wake.is_set():
            self._wake.set()

    def _outcomes(self, call: Call) -> Iterator[Outcome]:
        self._open.discard(call)
        self._restarts += call.restarts
        if isinstance(call.outcome, EngineError):
            raise EngineError(describe(call.outcome))
        for row in call.context:
            result: Answer | RowFault
            if not isinstance(call.outcome, RowFault):
                result = self._sender.read(row.request, row.reply, row.digest)
            elif call.divisible:  # Some row of the pack is at fault; alone, each finds out.
                row.earlier_attempts = call.attempts
                self._send([row])
                continue
            else:
                result = call.outcome
            self._rows -= 1
            self._bytes -= len(row.request.payload)
            self._by_digest.pop(row.digest, None)
            restarts, self._restarts = self._restarts, 0
            attempts = call.attempts + row.earlier_attempts
            paid = (0, 0) if call.merged else (result.prompt_tokens, result.completion_tokens)
            retries = 0 if call.merged else max(0, attempts - 1)
            yield Outcome(
                row.tag,
                result,
                attempts,
                retries,
                restarts,
                call.seconds,
                call.merged,
                paid_tokens=paid,
            )
            for tag, size in row.repeats or ():
                self._repeats -= 1
                self._bytes -= size
                # Read again, as rows must not share one object.
                own = self._sender.task.read(row.request, row.reply) if row.reply else result
                yield Outcome(tag, own, attempts, seconds=call.seconds, merged=True)
