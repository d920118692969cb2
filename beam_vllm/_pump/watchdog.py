"""Tells a frozen engine from a slow one, and a hung request from one that waits for a slot."""

import asyncio
import math
import time
from collections.abc import Callable, Collection

from beam_vllm._pump.call import Call, Flight, Job, Options
from beam_vllm._pump.link import Link, Sample
from beam_vllm._server.server import Server

_TICK_SECONDS = 0.1


class Watchdog:
    """Runs while one link has work. `run` returns when the engine has stalled."""

    def __init__(
        self,
        server: Server,
        link: Link,
        flying: Collection[Flight],
        stall_timeout: float,
        expire: Callable[[Flight], None],
    ) -> None:
        self._server, self._link, self._flying = server, link, flying
        self._stall_timeout, self._expire = stall_timeout, expire
        self.shortest_timeout = math.inf
        self._answered = False
        self._newest_answered = -1
        self._progress_at = self._sampled_at = time.monotonic()
        self._counter: float | None = None
        self._probe: asyncio.Task[None] | None = None

    def note_answer(self, flight: Flight) -> None:
        self._answered = True
        if flight.serial > self._newest_answered:
            self._newest_answered = flight.serial

    async def run(self) -> None:
        self._progress_at = self._sampled_at = time.monotonic()
        try:
            while time.monotonic() - self._progress_at <= self._stall_timeout:
                await asyncio.sleep(_TICK_SECONDS)
                await self._look()
        finally:
            if self._probe:
                self._probe.cancel()

    async def _look(self) -> None:
        self._take_answers()
        now = time.monotonic()
        if not self._flying:
            self._progress_at = self._sampled_at = now
            return
        quiet_interval = min(self._stall_timeout / 4, 5)
        is_quiet = min(now - self._progress_at, now - self._sampled_at) >= quiet_interval
        is_timed = self.shortest_timeout < math.inf
        clocks_due = is_timed and now - self._sampled_at >= min(self.shortest_timeout / 8, 1)
        last_chance = now - self._progress_at > self._stall_timeout - 2 * _TICK_SECONDS
        if not (is_quiet or clocks_due or last_chance):
            return
        flights = list(self._flying)
        elapsed, self._sampled_at = now - self._sampled_at, now
        sample = await self._link.sample(timeout=max(self._stall_timeout / 2, 1))
        self._take_sample(sample)
        self._take_answers()
        overdue = is_timed and self._run_clocks(flights, sample, elapsed)
        blind = sample.progress is None and now - self._progress_at > self._stall_timeout / 2
        if (overdue or blind) and self._server.restartable and not self._probe:
            self._probe = asyncio.create_task(self._send_probe(flights[0].lead.job))

    def _take_answers(self) -> None:
        if self._answered:
            self._answered = False
            self._progress_at = time.monotonic()
            if self._counter is None:
                self._server.note_progress()

    def _take_sample(self, sample: Sample) -> None:
        now = time.monotonic()
        if sample.progress is None:
            noted_at = now - (time.time() - self._server.progress_noted_at())
            self._progress_at = max(self._progress_at, noted_at)
        elif sample.progress != self._counter:
            self._progress_at, self._counter = now, sample.progress

    def _run_clocks(self, flights: list[Flight], sample: Sample, elapsed: float) -> bool:
        """Expires hung requests. Returns whether any waits for proof that the engine works."""
        if sample.waiting is None:
            served = self._server.slots or len(flights)
        else:
            served = len(flights) - int(sample.waiting)
        unproven = False
        for place, flight in enumerate(flights):
            timeout = flight.lead.options.timeout
            if timeout is None or flight not in self._flying:
                continue
            # The engine's queue is first in, first out, so those that wait are the newest.
            if place < served or flight.serial < self._newest_answered:
                flight.served_seconds += min(elapsed, self._sampled_at - flight.sent_at)
            if flight.served_seconds < timeout:
                continue
            # If nothing else moves either, the engine is frozen and the row is not to blame.
            flight.overdue_at = flight.overdue_at or time.monotonic()
            if self._progress_at > flight.overdue_at or not self._server.restartable:
                self._expire(flight)
            elif flight.overdue_at < self._sampled_at:
                unproven = True
        return unproven

    async def _send_probe(self, job: Job) -> None:
        try:
            outcome = await self._link.ask(Call(job, job.probe, Options(), lambda _: None))
            self._answered |= isinstance(outcome, bytes)
        finally:
            self._probe = None
