"""Asks a plan's models from one thread, and counts what each of them does."""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self

from beam_vllm._core import JobRow
from beam_vllm._steps import FailureLimit, LocalPass, Step
from beam_vllm._tasks import Outcome

Counts = collections.Counter[str]


class Passes:
    """One pass for each step, which begins with the first row that the step is given.

    Leaving it as a context saves the answers of any pass that an error has cut short.

    Args:
        limit_of: Gives a step's limit on failures, at the moment that its pass begins.
        is_timed: Whether the pace of the answers is measured. Rows then go in their own order, and
            one at a time until the engine has started.

    Attributes:
        counts: What each step has done, by its id. `count_outcome` says what they hold.
        seconds: How long each step's lots of rows took, by its id.
    """

    def __init__(
        self,
        limit_of: Callable[[Step], FailureLimit] = lambda _: FailureLimit(),
        *,
        is_timed: bool = False,
    ) -> None:
        self._limit_of, self._is_timed = limit_of, is_timed
        self._passes: dict[str, LocalPass] = {}
        self._lots = contextlib.ExitStack()
        self.counts: dict[str, Counts] = collections.defaultdict(Counts)
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._lots.close()

    def outcomes(
        self, step: Step, rows: Iterable[Any], beside: Sequence[Step] = ()
    ) -> Iterator[Outcome]:
        """Gives each row's outcome, in any order. It has `parts` if other steps ask `beside`."""
        outcomes = self._outcomes(step, iter(rows), beside)
        return self._lots.enter_context(contextlib.closing(outcomes))

    def outputs(self, step: Step, rows: Sequence[Any]) -> list[Any]:
        """Returns each row's output, in the order of the rows."""
        began = time.monotonic()
        outcomes = sorted(self._pass_of(step).outcomes(rows), key=lambda outcome: outcome.tag)
        self.seconds[step.id] += time.monotonic() - began
        return [outcome.output for outcome in outcomes]

    def has_saved(self, step: Step, row: JobRow) -> bool:
        """Whether an earlier run has paid for this row.

        A pass that has begun knows that. In a pipeline, the row itself has been told.
        """
        if step.id in self._passes:
            return self._passes[step.id].has_saved(row)
        return row.state(step.question).saved is not None

    def _pass_of(self, step: Step) -> LocalPass:
        if step.id not in self._passes:
            limit, counts = self._limit_of(step), self.counts[step.id]
            self._passes[step.id] = LocalPass(step, limit, counts, may_group=not self._is_timed)
        return self._passes[step.id]

    def _outcomes(
        self, step: Step, rows: Iterator[Any], beside: Sequence[Step]
    ) -> Generator[Outcome, None, None]:
        is_starting = self._is_timed
        # After the start, one turn of this loop takes all the rest. With no row, no pass begins.
        for first in rows:
            local, began = self._pass_of(step), time.monotonic()
            others = list(map(self._pass_of, beside))
            if is_starting:
                (outcome,) = local.outcomes([first], others)
                is_starting = not any(one and one.attempts for one in outcome.parts or [outcome])
                yield outcome
            else:
                yield from local.outcomes(itertools.chain([first], rows), others)
            self.seconds[step.id] += time.monotonic() - began
