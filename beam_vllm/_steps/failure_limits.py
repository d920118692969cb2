"""When failed rows add up to a failed job."""

import math
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from beam_vllm._core import (
    LOG,
    Failure,
    Record,
    RowError,
    Spelling,
    as_python,
    brief,
    errors_spelled,
    must_be,
    set_to,
    setting,
    spell,
)

_FIRST_ROWS = 100
_ALARM_ROWS, _ALARM_SECONDS = 20, 60


class Guard:
    """Counts one step's failures in one process, and outlives the DoFns that runners remake.

    Rows are counted as they go in, because failures come out sooner than answers do.
    """

    def admit(self) -> bool:
        """Whether this row's outcome is to be noted."""
        return False

    def note(self, failure: Failure | None) -> None:
        """Raises RowError if the job should stop."""

    def reset(self) -> None:
        """Forgets the counts, because the bundle failed and its rows may come again."""


class _FirstRows(Guard):
    def __init__(self, question: str) -> None:
        self._what = f" the question {question!r}" if question else ""
        self._lock = threading.Lock()
        self._rows = self._failures = 0
        self._cleared = False

    def reset(self) -> None:
        with self._lock:
            self._rows = self._failures = 0

    def admit(self) -> bool:
        if self._cleared:
            return False
        with self._lock:
            self._rows += 1
            return self._rows <= _FIRST_ROWS

    def note(self, failure: Failure | None) -> None:
        with self._lock:
            self._cleared |= failure is None
            self._failures += failure is not None
            if failure and not self._cleared and self._failures >= _FIRST_ROWS:
                raise RowError(
                    f"This worker's first {_FIRST_ROWS} rows all failed{self._what}, so the job "
                    f"is stopped. {_sample(failure)}\nIf that many failures are expected, set "
                    f"{setting('max_failure_ratio')}."
                )


class FailureLimit(NamedTuple):
    """Says which failures stop a step while it is running. By default none do."""

    first_rows: bool = False  # It stops if its first rows all fail.
    question: str = ""  # Which of a job's several questions the step asks.

    @classmethod
    def of(cls, max_failure_ratio: float | None, *, is_bounded: bool) -> "FailureLimit":
        """Returns the limit for that setting. A ratio is checked after the step, on its outputs.

        A stream's first rows stop nothing, as its runner would try them again for ever.
        """
        return cls(first_rows=is_bounded and max_failure_ratio is None)

    def guard(self) -> Guard:
        return _FirstRows(self.question) if self.first_rows else Guard()

    def shared_guard(self, step_id: str) -> Guard:
        """Returns the one guard that all of a step's threads in this process use."""
        return _guards.setdefault(step_id, self.guard())


_guards: dict[str, Guard] = {}


def checked_ratio(ratio: Any) -> float | None:
    """Returns a valid `max_failure_ratio`, and raises for any other."""
    if ratio is not None and not (isinstance(ratio, int | float) and 0 <= ratio <= 1):
        raise must_be("max_failure_ratio", "from 0 to 1", ratio)
    return ratio


_Count = tuple[int, int, str]  # Rows, failures, and one of them in words.


def count_of(output: Any) -> _Count:
    if isinstance(output, Record) and output.status == "failed":
        output = output.as_failure()
    return (1, 1, _sample(output)) if isinstance(output, Failure) else (1, 0, "")


def add_counts(counts: Iterable[_Count]) -> _Count:
    rows, failures, sample = 0, 0, ""
    for count in counts:
        rows, failures, sample = rows + count[0], failures + count[1], sample or count[2]
    return rows, failures, sample


def check_ratio(count: _Count, most: float, spelling: Spelling = as_python) -> None:
    rows, failures, sample = count
    if failures and failures / rows > most:
        with errors_spelled(spelling):
            limit = set_to("max_failure_ratio", most)
            raise RowError(f"{failures} of {rows} rows failed, which is over {limit}. {sample}")


def _sample(failure: Failure) -> str:
    return f"For example {brief(failure.example)} ({failure.kind}): {failure.message}"


class StreamFailures:
    """Follows the failures of a stream's step in one process.

    It takes whole bundles, because within a bundle the failures come out before the answers.
    """

    def __init__(self, max_failure_ratio: float | None, spelling: Spelling) -> None:
        self._most, self._spelling = max_failure_ratio, spelling
        self._lock = threading.Lock()
        self._total: _Count = (0, 0, "")
        self._streak = 0  # The rows that have failed since the last answer.
        self._quiet_until = -math.inf  # No error is logged soon after an answer or another error.

    def add(self, count: _Count) -> None:
        """Logs an error while no row is answered, and raises RowError if too many have failed."""
        rows, failures, sample = count
        with self._lock:
            self._streak, now = self._streak + rows if failures == rows else 0, time.monotonic()
            if failures < rows:
                self._quiet_until = now + _ALARM_SECONDS
            elif failures and self._streak >= _ALARM_ROWS and now >= self._quiet_until:
                self._quiet_until = now + _ALARM_SECONDS
                message = (
                    f"This worker's last {self._streak:,} rows all failed. The stream goes on, and "
                    f"they are among its failures. {sample}"
                )
                LOG.error(spell(message, self._spelling))
            self._total = total = add_counts([count, self._total])
            if self._most is not None and total[0] >= _FIRST_ROWS:
                self._total = (0, 0, "")  # If the check raises, this bundle's rows come again.
                check_ratio(total, self._most, self._spelling)
                self._total = total
