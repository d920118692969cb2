"""What the whole job would take, from a sample of its rows."""

import math
import random
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from beam_vllm._core import Failure, Record, Row, RowFault, is_too_long
from beam_vllm._io import Stats
from beam_vllm._steps import LocalPass
from beam_vllm._tables.ends.scan import Scan
from beam_vllm._tables.job import TableJob, with_samples
from beam_vllm._tasks import LoadedModel, Outcome

_Z = 2  # Standard errors on each side: right about 19 times in 20.
_FEW_ROWS = 100  # With fewer, skewed lengths make a range miss more often than that.
_LEAST_TIME_ERROR = 0.05  # A machine's speed drifts, whatever the sample.
_LEAST_ERROR_OF_BOUNDS = 0.25  # A batch or two are over soon, so they feel that drift more.


class _Range(NamedTuple):
    value: float
    error: float

    def show(self, form: Any, scale: float = 1) -> str:
        low, high = max(0, self.value - _Z * self.error), self.value + _Z * self.error
        return f"{form(self.value * scale)} ({form(low * scale)} to {form(high * scale)})"


class _Bounds(NamedTuple):
    """For a figure that may lie anywhere between two ends."""

    low: float
    high: float

    def show(self, form: Any, scale: float = 1) -> str:
        return f"{form(self.low * scale)} to {form(self.high * scale)}"


class _Answer(NamedTuple):
    size: int  # The prompt's, in characters.
    prompt_tokens: int
    completion_tokens: int
    problem: str | None
    seconds: float | None  # When it came. None if the engine did not answer it in this run.


class Estimate:
    """Draws `count` rows. Call `ask`, and then `lines`."""

    def __init__(
        self, job: TableJob, items: Iterable[Row | Failure], scan: Scan, count: int
    ) -> None:
        sizes = np.asarray(scan.profile.sizes)
        chosen = _choose(sizes, count)
        self._sample = {
            row.position: (row, int(sizes[place]))
            for place, item in enumerate(items)
            if place in chosen and isinstance(item, Row)
            for row in with_samples([item], job.settings.answers_per_row)
        }
        self._job, self._sizes = job, np.repeat(sizes, job.rows_for(1))
        self._answers: list[_Answer] = []

    def __len__(self) -> int:
        return len(self._sample)

    def ask(self) -> Stats:
        rows, stats = [row for row, _ in self._sample.values()], Stats()
        if self._job.embedder and self._job.examples:
            rows = list(self._job.embedder.prepared(rows))
        random.shuffle(rows)

        def note(outcome: Outcome) -> None:
            stats.count(record := outcome.output)
            prompt = record.added.get("prompt_tokens") or record.paid_tokens[0]
            completion = record.added.get("completion_tokens") or record.paid_tokens[1]
            seconds = time.monotonic() if outcome.attempts else None
            size, problem = self._sample[record.position][1], _problem(record, outcome)
            self._answers.append(_Answer(size, prompt, completion, problem, seconds))

        # Rows are timed in the random order, as a sample shares too few prefixes to be grouped.
        first = self._job.models[0]
        local = LocalPass(replace(first.step, group_by_prefix=False), first.counts)
        # Rows go one at a time until the engine has answered one. It has started by then, and the
        # others are timed from that moment.
        while rows and all(answer.seconds is None for answer in self._answers[-1:]):
            local.answer([rows.pop()], note)
        local.answer(rows, note)
        return stats

    def lines(self, price_per_hour: float | None) -> Iterator[str]:
        answers, sizes = self._answers, self._sizes[self._sizes >= 0]
        ranges = "ranges that hold about 19 times in 20"
        if len(answers) < min(_FEW_ROWS, len(sizes)):
            ranges = "rough ranges, as so few rows may hold none of the long answers"
        yield f"Estimate from {len(answers):,} of {len(self._sizes):,} rows, with {ranges}:"
        yield f"Rows:           {len(self._sizes):,}"
        prompt_tokens = _total(answers, [a.prompt_tokens for a in answers], sizes)
        answer_tokens = _total(answers, [a.completion_tokens for a in answers], sizes)
        yield f"Prompt tokens:  {prompt_tokens.show('{:,.0f}'.format)}"
        yield f"Answer tokens:  {answer_tokens.show('{:,.0f}'.format)}"
        yield from self._time_lines(len(sizes), price_per_hour)
        for problem in ("too long", "cut off", "invalid", "unsure", "failed otherwise"):
            count = sum(answer.problem == problem for answer in answers)
            if count or problem not in ("unsure", "failed otherwise"):
                yield f"{problem.capitalize() + ':':15} {_share(count, len(answers), len(sizes))}"

    def _time_lines(self, rows: int, price: float | None) -> Iterator[str]:
        answers, times = self._answers, [a.seconds for a in self._answers if a.seconds is not None]
        if len(times) < 4:
            yield "Time:           not measured, as too few rows needed the engine"
            return
        window = LoadedModel(self._job.step.model).idle_client().window.full_size
        share = statistics.fmean(a.prompt_tokens > 0 or a.seconds is not None for a in answers)
        is_full = len(times) >= 2 * window
        seconds = (
            _seconds_when_full(times[1:], rows * share, window)
            if is_full
            else _bounds_of_seconds(times, rows * share, window)
        )
        yield f"Time:           {seconds.show(_duration)} on this machine, after the engine's start"
        if not is_full and len(answers) < rows:
            yield "                The sample was too small to keep the engine full."
            yield "                The less it gains from larger batches, the nearer the high end."
            if 2 * (enough := 3 * window) <= rows:
                count = math.ceil(enough / self._job.rows_for(1))
                yield f"                For one figure, try --estimate {count}."
        if price is not None:
            yield f"Cost:           {seconds.show(_money, price / 3600)} at {price:g} an hour"


def _choose(sizes: Any, count: int) -> set[int]:
    """One row at random from each of `count` equal bands of prompt size, against skew."""
    order = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes < 0) :]
    return {int(random.choice(band)) for band in np.array_split(order, min(count, len(order)))}


def _problem(record: Record, outcome: Outcome) -> str | None:
    fault = outcome.result if isinstance(outcome.result, RowFault) else None
    was_long = record.added.get("truncated") or record.added.get("pieces", 1) > 1
    if was_long or (fault and is_too_long(fault)):
        return "too long"
    if record.cut_off:
        return "cut off"
    if fault:
        return "invalid" if fault.kind == "invalid_output" else "failed otherwise"
    return "unsure" if record.status == "unsure" else None


def _duration(seconds: float) -> str:
    return str(tqdm.format_interval(math.ceil(seconds)))


def _money(amount: float) -> str:
    """Shows cents, or two digits of an amount that is less than ten cents."""
    places = 1 - math.floor(math.log10(amount)) if 0 < amount < 0.1 else 2
    return f"{amount:,.{places}f}"


def _total(answers: list[_Answer], values: Sequence[int], sizes: Any) -> _Range:
    """Every prompt's size is known, so only what does not follow from size is left to chance."""
    own, count = np.array([answer.size for answer in answers], float), len(answers)
    slope, intercept = (
        np.polyfit(own, values, 1) if count > 2 and own.std() else (0, np.mean(values))
    )
    residuals = values - (intercept + slope * own)
    error = residuals.std() / math.sqrt(count) * math.sqrt(1 - count / len(sizes))
    return _Range(max(0.0, intercept + slope * sizes.mean()) * len(sizes), error * len(sizes))


def _seconds_when_full(times: list[float], rows: float, window: int) -> _Range:
    """The time for `rows`, at the pace after the engine has filled and before it runs empty."""
    slots = window * 2 // 3
    steady = times[slots // 2 : len(times) - slots]
    seconds = rows * statistics.linear_regression(range(len(steady)), steady).slope
    return _Range(seconds, seconds * max(1 / math.sqrt(len(steady)), _LEAST_TIME_ERROR))


def _bounds_of_seconds(times: list[float], rows: float, window: int) -> _Bounds:
    """The least and the most time for `rows`, from a sample that did not keep the engine full.

    Such a sample is answered in a batch or two, so the gaps between its answers say nothing. At
    worst, the job goes at the sample's overall pace. At best, each request stays open no longer
    than it did in the sample, with `window` of them open at all times.
    """
    count, elapsed = len(times) - 1, times[-1] - times[0]
    open_requests = np.minimum(np.arange(count, 0, -1), window)
    seconds_open = float(open_requests @ np.diff(times)) / count
    least, most = max(elapsed, seconds_open * rows / window), elapsed * rows / count
    margin = 1 + _Z * max(1 / math.sqrt(count), _LEAST_ERROR_OF_BOUNDS)
    return _Bounds(least / margin, most * margin)


def _share(count: int, sample: int, total: int) -> str:
    """Wilson's interval, which is sound for a count of 0 too."""
    share, spread = count / sample, _Z**2 / sample * (1 - sample / total)
    middle = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return f"{share:.1%} ({max(0, middle - half):.1%} to {middle + half:.1%})"
