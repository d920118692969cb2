"""What a whole job would take, from its plan run on a sample of its rows."""

import collections
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from beam_vllm._core import JobRow, Record, RowError, is_too_long, set_to, setting, spell
from beam_vllm._tables.display import Display
from beam_vllm._tables.ends.scan import PromptProfile
from beam_vllm._tables.ends.sink import Sink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.local import run_plan
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.report import Estimate, Range, Report, model_name, spread_lines
from beam_vllm._tables.stages.base import Stage
from beam_vllm._tasks import LoadedModel, Outcome

_Z = 2  # Standard errors on each side: right about 19 times in 20.
_FEW_ROWS = 100  # With fewer, skewed lengths make a range miss more often than that.
_FEWEST_TIMES = 4
_LEAST_TIME_ERROR = 0.05  # A machine's speed drifts, whatever the sample.
_LEAST_ERROR_OF_BOUNDS = 0.25  # A batch or two are over soon, so they feel that drift more.
_STUDENT_TRIAL = 3_000  # On fewer rows, a student's sample and check are most of the table.
_INDENT = 16


def estimate(
    plan: Plan, source: Source, sink: Sink, display: Display, count: int, price: float | None
) -> Report:
    """Asks about `count` rows, and returns a report with what all the rows would take.

    `price` is that of an hour on this machine.
    """
    sizes = np.asarray(source.scan.profile.sizes)
    chosen = _choose(sizes, count)
    with display.activity(lambda: "Reading the sample"):
        drawn = [
            (item, sizes[place]) for place, item in enumerate(source.read()) if place in chosen
        ]
    random.shuffle(drawn)
    measured = _Measurements(plan, drawn, source.scan.profile, sink, price)
    rows = [item for item, _ in drawn]
    try:
        report = run_plan(plan.on_a_sample(), rows, len(rows), sink, display, timer=measured.note)
    except RowError as error:
        error.result = error.result and measured.added_to(error.result)
        raise
    return measured.added_to(report)


class _Measurements:
    """Notes the tokens and the time of each answer, and works out the whole job's from them."""

    def __init__(
        self,
        plan: Plan,
        drawn: Sequence[tuple[JobRow, int]],
        profile: PromptProfile,
        sink: Sink,
        price: float | None,
    ) -> None:
        self._plan, self._sink, self._price = plan, sink, price
        self._size_at = {item.row.position: size for item, size in drawn}
        every = np.repeat(profile.sizes, plan.rows_for_each)
        self._rows, self._sizes = len(every), every[every >= 0]
        self._distinct_share = 1 - profile.equal_rows() / max(1, len(self._sizes))
        self._tokens: dict[tuple[int, int], Any] = collections.defaultdict(lambda: np.zeros(2))
        # Stages that share a model's turn run at the same time, so the first stands for them all.
        members = [one for stage in plan.on_a_sample().stages for one in stage.members]
        self._first_of_turn = {stage.turn: stage for stage in reversed(members)}
        self._of_question: dict[str, Any] = collections.defaultdict(lambda: np.zeros(3))
        self._times: dict[Stage, list[float]] = collections.defaultdict(list)
        self._needing_engine = collections.Counter[Stage]()

    def note(self, stage: Stage, outcome: Outcome) -> None:
        first = self._first_of_turn[stage.turn]
        if outcome.attempts:
            self._times[first].append(time.monotonic())
        self._needing_engine[first] += bool(outcome.attempts or outcome.resumed or outcome.merged)
        if stage.answers:
            record, (read, written) = outcome.output, outcome.paid_tokens
            read = record.added.get("prompt_tokens") or read
            written = record.added.get("completion_tokens") or written
            self._tokens[record.position] += (read, written)
            self._of_question[stage.question] += (1, read, written)

    def added_to(self, report: Report) -> Report:
        """Returns the sample's report with the estimate, in figures and in words."""
        records, copies = self._sink.records, self._plan.rows_for_each
        positions = [record.position for record in records]
        own_sizes = [self._size_at[file, place // copies] for file, place in positions]
        read, written = np.array([self._tokens[position] for position in positions]).T
        times = {stage: self._seconds_of(stage) for stage in +self._needing_engine}
        price = self._price
        answering = {stage.turn for stage in self._plan.stages if stage.answers}
        first = next((stage for stage in times if stage.turn in answering), None)
        seconds = _sum([*filter(None, times.values())]) if first and times[first] else None
        tokens = [_total(own_sizes, own, self._sizes) for own in (read, written)]
        least = self._least_share()
        seconds = seconds and _down_to(least, seconds)
        figures = Estimate(
            self._rows,
            _down_to(least, tokens[0]),
            _down_to(least, tokens[1]),
            seconds,
            _scaled(seconds, price / 3600) if seconds and price is not None else None,
        )
        lines = [*self._lines(figures, times), *spread_lines(report.details, _INDENT)]
        text, notes = spell("\n".join(lines), self._plan.spelling), self._notes()
        summary = [spell(note, self._plan.spelling) for note in notes]
        return replace(report, estimate=figures, text=text, summary=summary)

    def _rows_of(self, question: str) -> int:
        """Returns about how many of the table's distinct rows a question is put to."""
        share = min(1, self._of_question[question][0] / len(self._sink.records))
        return round(share * self._distinct_share * len(self._sizes))

    def _least_share(self) -> float:
        """Returns the share of the tokens that is left if every student takes all that it can."""
        tokens = {name: own[1:].sum() for name, own in self._of_question.items()}
        saved = sum(
            tokens.get(one.question, 0) * (1 - one.least_share_asked(self._rows_of(one.question)))
            for one in self._plan.stages
            if one.needs_sample
        )
        return float(1 - saved / max(1, sum(tokens.values())))

    def _seconds_of(self, stage: Stage) -> Range | None:
        """Returns the time that a stage's model would take, or None if too few rows show it."""
        times = self._times[stage]
        if len(times) < _FEWEST_TIMES:
            return None
        rows = len(self._sizes) * self._needing_engine[stage] / len(self._sink.records)
        if len(times) >= 2 * (window := _window_of(stage)):
            return _seconds_when_full(times[1:], rows, window)
        return _bounds_of_seconds(times, rows, window)

    def _lines(self, figures: Estimate, times: dict[Stage, Range | None]) -> Iterator[str]:
        records, readable = self._sink.records, len(self._sizes)
        ranges = "ranges that hold about 19 times in 20"
        if len(records) < min(_FEW_ROWS, readable):
            ranges = "rough ranges, as so few rows may hold none of the long answers"
        yield f"Estimate from {len(records):,} of {figures.rows:,} rows, with {ranges}:"
        yield f"Rows:           {figures.rows:,}"
        yield f"Prompt tokens:  {_show(figures.prompt_tokens, '{:,.0f}'.format)}"
        yield f"Answer tokens:  {_show(figures.completion_tokens, '{:,.0f}'.format)}"
        for question in self._plan.questions if self._plan.has_several else ():
            asked, read, written = self._of_question[question.name] * readable / len(records)
            yield (
                f"{' ' * _INDENT}{question.name}: about {asked:,.0f} requests, {read:,.0f} + "
                f"{written:,.0f} tokens"
            )
        if figures.seconds:
            yield from self._time_lines(figures.seconds, times)
        else:
            yield "Time:           not measured, as too few rows needed the engine"
        if figures.cost:
            yield f"Cost:           {_show(figures.cost, _money)} at {self._price:g} an hour"
        problems = collections.Counter(map(_problem, records))
        for problem in ("too long", "cut off", "invalid", "unsure", "failed otherwise"):
            if (count := problems[problem]) or problem not in ("unsure", "failed otherwise"):
                yield f"{problem.capitalize() + ':':15} {_share(count, len(records), readable)}"

    def _time_lines(self, seconds: Range, times: dict[Stage, Range | None]) -> Iterator[str]:
        indent, sampled, rows = " " * _INDENT, len(self._sink.records), len(self._sizes)
        total = _show(seconds, _duration)
        yield f"Time:           {total} on this machine, after the engine's start"
        for stage, own in times.items() if len(times) > 1 else ():
            assert stage.step
            shown = _show(own, _duration) if own else "left out, as it got too few rows to time"
            yield f"{indent}{model_name(stage.step)}: {shown}"
        not_full = [stage for stage, own in times.items() if own and own.value is None]
        if not_full and sampled < rows:
            yield f"{indent}The sample was too small to keep the engine full."
            yield f"{indent}The less it gains from larger batches, the nearer the high end."
            enough = max(3 * _window_of(s) * sampled / self._needing_engine[s] for s in not_full)
            if 2 * enough <= rows:
                count = math.ceil(enough / self._plan.rows_for_each)
                yield f"{indent}For one figure, try {set_to('estimate', count)}."

    def _student_note(self, stage: Stage) -> str:
        rows, name = self._rows_of(stage.question), setting(stage.name)
        if (share := stage.least_share_asked(rows)) == 1:
            return f"This table is too small for {name} to save anything."
        note = (
            f"With {name}, the model gets from about {share * rows:,.0f} to all of {rows:,} "
            "distinct rows. The figures are for all of them, and the low ends are for the fewest."
        )
        if rows >= 3 * _STUDENT_TRIAL:
            count = round(_STUDENT_TRIAL * len(self._sizes) / rows)
            note += (
                f" To narrow that, run {set_to('sample', count)} and read the student's summary. "
                "The whole table usually saves a larger share, and reuses those answers if both "
                f"runs have one {setting('checkpoint_dir')}."
            )
        return note

    def _notes(self) -> Iterator[str]:
        step = self._plan.first_step
        if step.group_by_prefix:
            yield (
                "The real run groups its rows by prefix, which a sample cannot show. It should be "
                "quicker."
            )
        for stage in (one for one in self._plan.stages if one.needs_sample):
            yield f"{stage.question}: " * bool(stage.scope) + self._student_note(stage)
        if self._plan.has_several:
            yield "Prompt tokens count a text for each question, even where it is read only once."
        if folder := self._plan.checkpoint_dir:
            yield f"The sample's answers are saved in {folder}, for the real run."


def _choose(sizes: Any, count: int) -> set[int]:
    """Returns the place of one random row from each of `count` equal bands of prompt size."""
    order = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes < 0) :]
    return {int(random.choice(band)) for band in np.array_split(order, min(count, len(order)))}


def _window_of(stage: Stage) -> int:
    assert stage.step
    return LoadedModel(stage.step.model).idle_client().window.full_size


def _problem(record: Record) -> str | None:
    fault = record.problem if record.status == "failed" else None
    answers = [one.added for one in record.parts.values() or [record] if one]
    was_long = any(one.get("truncated") or (one.get("pieces") or 1) > 1 for one in answers)
    if was_long or (fault and is_too_long(fault)):
        return "too long"
    if record.cut_off:
        return "cut off"
    if fault:
        return "invalid" if fault.kind == "invalid_output" else "failed otherwise"
    return "unsure" if record.status == "unsure" else None


def _around(value: float, error: float) -> Range:
    return Range(float(value), max(0.0, float(value - _Z * error)), float(value + _Z * error))


def _sum(parts: Sequence[Range]) -> Range:
    values = [part.value for part in parts if part.value is not None]
    value = sum(values) if len(values) == len(parts) else None
    return Range(value, sum(part.low for part in parts), sum(part.high for part in parts))


def _scaled(figure: Range, factor: float) -> Range:
    value = None if figure.value is None else figure.value * factor
    return Range(value, figure.low * factor, figure.high * factor)


def _down_to(share: float, figure: Range) -> Range:
    return figure._replace(low=figure.low * share)


def _show(figure: Range, form: Callable[[float], str]) -> str:
    ends = f"{form(figure.low)} to {form(figure.high)}"
    return ends if figure.value is None else f"{form(figure.value)} ({ends})"


def _duration(seconds: float) -> str:
    return str(tqdm.format_interval(math.ceil(seconds)))


def _money(amount: float) -> str:
    """Shows cents, or two digits of an amount that is less than ten cents."""
    places = 1 - math.floor(math.log10(amount)) if 0 < amount < 0.1 else 2
    return f"{amount:,.{places}f}"


def _total(own_sizes: Sequence[int], values: Sequence[int], sizes: Any) -> Range:
    """Returns the total of a value over rows of all these `sizes`, from those of the sample.

    Every prompt's size is known, so only what does not follow from size is left to chance.
    """
    own, count = np.array(own_sizes, float), len(values)
    slope, intercept = (
        np.polyfit(own, values, 1) if count > 2 and own.std() else (0, np.mean(values))
    )
    residuals = values - (intercept + slope * own)
    error = residuals.std() / math.sqrt(count) * math.sqrt(1 - count / len(sizes))
    return _around(max(0.0, intercept + slope * sizes.mean()) * len(sizes), error * len(sizes))


def _seconds_when_full(times: list[float], rows: float, window: int) -> Range:
    """Returns the time for `rows`, at the pace of the engine while it was full."""
    slots = window * 2 // 3
    steady = times[slots // 2 : len(times) - slots]
    seconds = rows * statistics.linear_regression(range(len(steady)), steady).slope
    return _around(seconds, seconds * max(1 / math.sqrt(len(steady)), _LEAST_TIME_ERROR))


def _bounds_of_seconds(times: list[float], rows: float, window: int) -> Range:
    """Returns the bounds of the time for `rows`, from a sample that did not fill the engine.

    Such a sample is answered in a batch or two, so the gaps between its answers say nothing. At
    worst, the job goes at the sample's overall pace. At best, each request stays open no longer
    than it did in the sample, with `window` of them open at all times.
    """
    count, elapsed = len(times) - 1, times[-1] - times[0]
    open_requests = np.minimum(np.arange(count, 0, -1), window)
    seconds_open = float(open_requests @ np.diff(times)) / count
    least, most = max(elapsed, seconds_open * rows / window), elapsed * rows / count
    margin = 1 + _Z * max(1 / math.sqrt(count), _LEAST_ERROR_OF_BOUNDS)
    return Range(None, least / margin, most * margin)


def _share(count: int, sample: int, total: int) -> str:
    """Shows a share with Wilson's interval, which is sound for a count of 0 too."""
    share, spread = count / sample, _Z**2 / sample * (1 - sample / total)
    middle = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return f"{share:.1%} ({max(0, middle - half):.1%} to {middle + half:.1%})"
