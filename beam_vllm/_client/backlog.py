"""A client's unfinished requests: which goes next, and how each one ends."""

import asyncio
import collections
from collections.abc import Callable, Iterable

from beam_vllm._client.call import Call, HttpRequest, Options, Suspicion
from beam_vllm._client.clock import Clock
from beam_vllm._server import Server
from beam_vllm._types import EngineError, RowFault


class Backlog:
    """Requests wait here, in a queue or on a timer, until a dispatcher takes them."""

    def __init__(self, server: Server, clock: Clock, on_ready: Callable[[], None]) -> None:
        self.calls = 0  # Unfinished ones, wherever they are.
        self._server, self._clock, self._on_ready = server, clock, on_ready
        self._suspects: collections.deque[HttpRequest] = collections.deque()
        self._urgent: collections.deque[HttpRequest] = collections.deque()
        self._fresh: collections.deque[HttpRequest] = collections.deque()
        self._timers: dict[HttpRequest, asyncio.TimerHandle] = {}
        self._mergeable: dict[tuple[bytes, Options], HttpRequest] = {}
        self._screening_seconds = 0.0  # While any are left, new requests are screened too.

    def add(self, call: Call) -> None:
        self.calls += 1
        request = HttpRequest(call)
        if call.mergeable:
            equal = self._mergeable.setdefault((call.payload, call.options), request)
            if equal is not request:
                return equal.followers.append(call)
        if self._screening_seconds > 0:
            request.screen()
            return self._suspects.append(request)
        (self._urgent if call.urgent else self._fresh).append(request)

    def peek(self) -> HttpRequest | None:
        queue = self._suspects or self._urgent or self._fresh
        return queue[0] if queue else None

    def pop(self) -> HttpRequest:
        return (self._suspects or self._urgent or self._fresh).popleft()

    def put_back(self, requests: Iterable[HttpRequest]) -> None:
        """Ahead of those that were never sent. Suspects go first, the smallest groups leading."""
        returning = list(requests)
        self._urgent.extendleft(r for r in reversed(returning) if r.group_size is None)
        if suspects := [r for r in returning if r.group_size is not None]:
            ordered = sorted([*suspects, *self._suspects], key=lambda r: r.group_size or 0)
            self._suspects = collections.deque(ordered)
        self._on_ready()

    def take_suspects(self) -> list[HttpRequest]:
        suspects, self._suspects = list(self._suspects), collections.deque()
        return suspects

    def screen_all(self, seconds: float) -> None:
        """Those that wait, and those that come until screening has taken this long."""
        self._screening_seconds = seconds
        waiting = [*self._urgent, *self._fresh]
        self._urgent.clear()
        self._fresh.clear()
        for request in waiting:
            request.screen()
        self.put_back(waiting)

    def note_screened(self, request: HttpRequest) -> None:
        self._screening_seconds -= self._clock.now() - request.sent_at
        request.suspicion = Suspicion(screened=True)
        self.put_back([request])

    def retry_later(self, request: HttpRequest, seconds: float) -> None:
        def retry() -> None:
            del self._timers[request]
            self.put_back([request])

        self._timers[request] = asyncio.get_running_loop().call_later(seconds, retry)

    def finish(self, request: HttpRequest, outcome: bytes | RowFault | EngineError) -> None:
        lead, request.task = request.lead, None
        if lead.mergeable:
            del self._mergeable[lead.payload, lead.options]
        lead.restarts = self._server.take_restarts()
        seconds = self._clock.now() - request.sent_at if request.attempts else 0.0
        for call in (lead, *request.followers):
            call.outcome, call.attempts, call.seconds = outcome, request.attempts, seconds
            call.merged = call is not lead
            self.calls -= 1
            call.on_done(call)

    def fail_all(self, error: EngineError) -> None:
        while self._timers:
            request, timer = self._timers.popitem()
            timer.cancel()
            self.finish(request, error)
        while self.peek():
            self.finish(self.pop(), error)
