"""How many requests may be open, and how long a failed one waits."""

import random
import resource
import time

from beam_vllm._pump.call import Flight
from beam_vllm._pump.replies import Setback

_UNKNOWN_SERVER_WINDOW = 256
_MOST_FAULTS = 5
_MOST_THROTTLES = 9  # With the doubling waits, this outlasts a limit that resets each minute.
_FIRST_WAIT_SECONDS = 0.25
_SPARE_FILES = 256


def window_size(slots: int | None, max_in_flight: int | None) -> int:
    """Every slot, and a queue behind them, so that a freed slot never waits for a round trip."""
    default = slots + max(64, slots // 2) if slots else _UNKNOWN_SERVER_WINDOW
    return max(1, min(max_in_flight or default, _raise_open_file_limit() - _SPARE_FILES))


def _raise_open_file_limit() -> int:
    """Each request in flight is a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(65536, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return max(soft, wanted)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (ValueError, OSError):
        return soft
    return wanted


class Pacing:
    """The window halves when the server says 429, and grows back by one with each answer."""

    def __init__(self, full_window: int) -> None:
        self.full_window = self.window = full_window
        self.paused_until = 0.0
        self.answers = 0
        self._halved_at = 0.0

    def note_answer(self) -> None:
        self.answers += 1
        if self.window < self.full_window:
            self.window += 1

    def wait_before_retry(self, flight: Flight, setback: Setback, in_flight: int) -> float | None:
        """None when the flight has had its share of attempts."""
        now = time.monotonic()
        if setback.retry_after:
            self.paused_until = max(self.paused_until, now + setback.retry_after)
        if setback.throttled:
            if now - self._halved_at > 1:
                self._halved_at, self.window = now, max(1, min(self.window, in_flight) // 2)
            # While others get answers, being throttled is only a matter of waiting one's turn.
            starved = flight.answers_at_last_throttle == self.answers
            flight.answers_at_last_throttle = self.answers
            count = flight.throttles = flight.throttles + 1 if starved else 1
            most = _MOST_THROTTLES
        else:
            count = flight.faults = flight.faults + 1
            most = _MOST_FAULTS
        if count >= most:
            return None
        if setback.retry_after is not None:
            return setback.retry_after
        return _FIRST_WAIT_SECONDS * 2 ** (count - 1) * random.uniform(1, 1.25)
