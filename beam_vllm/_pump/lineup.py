"""Which request goes next, and so how a row that kills the engine is found.

Whatever was in flight at a crash is a suspect. Suspects go first, fewer at a time after each
crash that they were in, and each answer clears one at no cost. From 2,048 in flight, the company
shrinks to 256, 16 and 1, so the culprit is known after five crashes where halving would take 13.
"""

import collections
from collections.abc import Iterable

from beam_vllm._pump.call import Flight

_FIRST_CUT, _LATER_CUT = 8, 16
# Once could be bad luck, and a wrong verdict loses a row.
_CRASHES_ALONE_TO_CONVICT = 2


class Lineup:
    def __init__(self) -> None:
        self._fresh: collections.deque[Flight] = collections.deque()
        self._suspects: collections.deque[Flight] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._fresh or self._suspects)

    def add(self, flight: Flight) -> None:
        self._fresh.append(flight)

    def put_back(self, flights: Iterable[Flight]) -> None:
        """Ahead of the others of their kind."""
        returning = list(flights)
        self._fresh.extendleft(f for f in reversed(returning) if f.company is None)
        if suspects := [f for f in returning if f.company is not None]:
            ordered = sorted([*suspects, *self._suspects], key=lambda f: f.company or 0)
            self._suspects = collections.deque(ordered)

    def peek(self) -> Flight | None:
        queue = self._suspects or self._fresh
        return queue[0] if queue else None

    def pop(self) -> Flight:
        return (self._suspects or self._fresh).popleft()

    def drain(self) -> list[Flight]:
        flights = [*self._suspects, *self._fresh]
        self._suspects.clear()
        self._fresh.clear()
        return flights


def accuse(flights: list[Flight]) -> Flight | None:
    """Marks what was in flight at a crash. Returns the culprit, once that is certain."""
    for flight in flights:
        if flight.company == 1:
            flight.crashes_alone += 1
            if flight.crashes_alone >= _CRASHES_ALONE_TO_CONVICT:
                return flight
        flight.company = max(1, len(flights) // (_LATER_CUT if flight.company else _FIRST_CUT))
    return None
