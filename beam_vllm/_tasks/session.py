"""One thread's rows on their way through the client, each in one HTTP request or several."""

import asyncio
import collections
import functools
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from beam_vllm._client import Call, Caller, Client, decode
from beam_vllm._core import CORES, EngineError, Json, RowFault, describe, is_too_long
from beam_vllm._tasks.embeddings import PackedTask
from beam_vllm._tasks.task import Answer, Length, PreparedRequest, Task, encode
from beam_vllm._tasks.tokens import Post

_MOST_BYTES = 256 << 20
_PACK_ROWS, _PACK_BYTES = 32, 128 << 10
_MOST_PACKED_ROWS = 16 * _PACK_ROWS  # Their vectors are large.
# Waking the caller for each answer would have two threads fight over the interpreter.
_WAKE_AFTER_ROWS, _WAKE_AFTER_SECONDS = 64, 0.02
_ROOM_CHECK_SECONDS = 0.05  # Other threads' answers make room too.


class Sender:
    def __init__(self, task: Task, client: Client, caller: Caller) -> None:
        self.task, self.client, self.caller = task, client, caller
        self._has_passed_trial, self._trial_reply = False, b""
        self._last: tuple[Any, list[bytes]] = (None, [])  # The last request, and its reply.

    def send_unless_repeated(
        self, request: PreparedRequest, on_done: Callable[[Call], None], **fields: Any
    ) -> Call:
        """For programs. Sorting puts equal rows side by side, and one reply serves them all."""
        payload = self.task.lone_payload(request)
        asked = (payload, request.options, request.fields, request.reading)
        if not request.deterministic or self._last[0] != asked:
            self._last = (asked, [])
        if replies := self._last[1]:
            call = Call(self.caller, payload, request.options, on_done, outcome=replies[0])
            call.merged = True
            on_done(call)
            return call

        def remember(call: Call) -> None:
            if isinstance(call.outcome, bytes):
                replies.append(call.outcome)
            on_done(call)

        return self.send(request, remember, payload, **fields)

    def send(
        self,
        request: PreparedRequest,
        on_done: Callable[[Call], None],
        payload: bytes,
        **fields: Any,
    ) -> Call:
        """`on_done` mostly runs on the client's thread. `fields` are the call's.

        It waits only at first, while the task finds out what the server can do.
        """
        task = self.task
        if task.needs_probe(request):
            self.client.spawn(task.probe(request, self._aside(request))).result()
        if (final := task.as_sent(request)) is not request:
            request, payload = final, final.payload
        if self._has_passed_trial or not task.needs_trial(request):
            return self._start(request, on_done, payload, fields)
        if self._trial_reply:  # A program's other rows must not each pay for the same lesson.
            task.passes_trial(self._trial_reply)
        done = threading.Event()
        call = self._start(request, lambda _: done.set(), payload, fields)
        done.wait()
        on_done(call)
        if isinstance(call.outcome, bytes):
            self._trial_reply = call.outcome
            self._has_passed_trial = task.passes_trial(call.outcome)
        return call

    def _start(
        self,
        request: PreparedRequest,
        on_done: Callable[[Call], None],
        payload: bytes,
        fields: Json,
    ) -> Call:
        task = self.task
        call = Call(
            self.caller,
            task.adapt(payload),
            request.options,
            on_done,
            mergeable=request.deterministic,
            **fields,
        )
        if task.is_in_steps(request):
            self._run_steps(call, self._fetch(call, request))
            return call

        def check(call: Call) -> None:
            outcome, call.on_done = call.outcome, on_done
            if isinstance(outcome, bytes) and task.is_unclear(request, outcome):
                self._run_steps(call, task.clarify(request, outcome, self._aside(request)))
            elif isinstance(outcome, RowFault) and not call.divisible:
                self._run_steps(call, self._after_refusal(call, request, outcome))
            else:
                on_done(call)

        call.on_done = check
        self.client.submit(call)
        return call

    async def measure(self, request: PreparedRequest) -> Length | None:
        """For a caller with a loop of its own."""
        task, request, post = self.task, self.task.rendered(request), self._aside(request)

        async def steps() -> Length | None:
            if task.needs_probe(request):
                await task.probe(request, post)
            return await task.measure(task.as_sent(request), post)

        return await asyncio.wrap_future(self.client.spawn(steps()))

    def _aside(self, request: PreparedRequest) -> Post:
        """For questions about a request, which do not count as attempts at it."""
        uncounted = Call(
            self.caller, b"", request.options, lambda _: None, mergeable=True, urgent=True
        )
        return functools.partial(self._post, uncounted)

    def _run_steps(self, whole: Call, steps: Coroutine[Any, Any, bytes | RowFault]) -> None:
        async def run() -> None:
            try:
                whole.outcome = await steps
            except EngineError as error:
                whole.outcome = error
            except Exception as error:  # A caller must never be left waiting.
                whole.outcome = RowFault(
                    "server_error", f"The server's reply is not understood ({describe(error)})."
                )
            whole.on_done(whole)

        self.client.spawn(run())

    async def _fetch(self, whole: Call, request: PreparedRequest) -> bytes | RowFault:
        try:
            return await self.task.fetch(request, functools.partial(self._post, whole))
        except RowFault as fault:
            return await self._with_length(whole, request, fault)

    async def _after_refusal(
        self, whole: Call, request: PreparedRequest, fault: RowFault
    ) -> bytes | RowFault:
        """Asks again, for as long as a refusal shows how the server would take the request."""
        task, payload = self.task, whole.payload
        while (other := task.adapt(payload, fault)) != payload:
            try:
                reply = encode(await self._post(whole, decode(payload := other), None))
            except RowFault as next_fault:
                fault = next_fault
                continue
            if task.is_unclear(request, reply):
                return await task.clarify(request, reply, self._aside(request))
            return reply
        return await self._with_length(whole, request, fault)

    async def _with_length(
        self, whole: Call, request: PreparedRequest, fault: RowFault
    ) -> RowFault:
        """A server says that a prompt is too long, but seldom by how much."""
        if not is_too_long(fault):
            return fault
        length = await self.task.measure(request, self._aside(request))
        if length is None:
            size = f"The request has {len(whole.payload):,} bytes."
        else:
            size = (
                f"The prompt has {length.prompt:,} tokens, and the context holds "
                f"{length.context:,}."
            )
        return fault.reworded(f"{size} {fault.message}")

    async def _post(self, whole: Call, body: Json, path: str | None) -> Json:
        """Runs on the client's loop, as one step of `whole`."""
        if whole.cancelled:
            raise EngineError("It was cancelled.")
        done: asyncio.Future[Call] = asyncio.get_running_loop().create_future()
        step = Call(self.caller, encode(body), whole.options, done.set_result, path=path)
        step.mergeable = whole.mergeable
        step.urgent = whole.urgent or whole.attempts > 0
        step.affinity = whole.affinity
        self.client.submit(step)
        await asyncio.shield(done)
        whole.attempts = max(whole.attempts, step.attempts)
        whole.restarts += step.restarts
        whole.seconds += step.seconds
        if not isinstance(step.outcome, bytes):
            raise step.outcome
        return dict(decode(step.outcome))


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


@dataclass(slots=True)
class _Submission:
    tag: Any
    request: PreparedRequest
    earlier_attempts: int = 0
    reply: bytes = b""
    # The tags of equal rows that came right after it. None once it has been collected.
    equals: list[Any] | None = field(default_factory=list)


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
        self._rows = self._bytes = self._restarts = 0
        self._open: set[Call] = set()
        self._unsent: dict[Any, list[_Submission]] = {}
        self._done: collections.deque[Call] = collections.deque()
        self._rendering: collections.deque[tuple[_Submission, Future[PreparedRequest]]]
        self._rendering = collections.deque()
        self._last: _Submission | None = None
        self._ready: collections.deque[Outcome] = collections.deque()
        self._wake = threading.Event()
        self._wake_at = 0

    def submit(self, tag: Any, request: PreparedRequest) -> None:
        """It does not wait for room; `collect` gives the back-pressure."""
        last = self._last  # Sorting puts equal rows side by side.
        if request.deterministic and last and last.request == request:
            if last.equals is not None:
                self._rows += 1
                return last.equals.append(tag)
            if last.reply:
                result = self._sender.task.read(request, last.reply)
                return self._ready.append(Outcome(tag, result, 1, merged=True))
        self._rows += 1
        self._bytes += len(request.payload)
        row = self._last = _Submission(tag, request)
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

    def collect(self, *, drain: bool = False) -> Iterator[Outcome]:
        """Yields what has finished, and waits until there is room or, to drain, nothing is left."""
        while self._ready:
            yield self._ready.popleft()
        while True:
            while self._done:
                yield from self._outcomes(self._done.popleft())
            if not self._rows or (not drain and self._has_room()):
                return
            self._send_rendered(leave=0)
            if drain or len(self._open) < 4:
                while self._unsent:
                    self._send(self._unsent.popitem()[1])
            self._sender.task.get_ready_to_read()
            self._wait_for(1, None if drain else _ROOM_CHECK_SECONDS)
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
        return self._rows < most_rows and self._bytes < _MOST_BYTES and self._client.room > 0

    def _wait_for(self, calls: int, seconds: float | None) -> None:
        self._wake.clear()
        self._wake_at = calls
        if len(self._done) < calls:
            self._wake.wait(seconds)
        self._wake_at = 0

    def _send(self, rows: list[_Submission]) -> None:
        request, packer = rows[0].request, self._packer
        payload = packer.pack([row.request for row in rows]) if packer else request.payload
        call = self._sender.send(
            request, self._arrived, payload, context=rows, divisible=len(rows) > 1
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
                result = self._sender.task.read(row.request, row.reply)
            elif call.divisible:  # Some row of the pack is at fault; alone, each finds out.
                row.earlier_attempts = call.attempts
                self._send([row])
                continue
            else:
                result = call.outcome
            self._rows -= 1
            self._bytes -= len(row.request.payload)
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
            equals, row.equals = row.equals, None
            for tag in equals or ():
                self._rows -= 1
                # Read again, as rows must not share one object.
                own = self._sender.task.read(row.request, row.reply) if row.reply else result
                yield Outcome(tag, own, attempts, seconds=call.seconds, merged=True)
