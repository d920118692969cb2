"""Runs a plan on this machine, with no pipeline."""

import array
import collections
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from beam_vllm._core import JobRow
from beam_vllm._steps import UNSURE_ROWS, FailureLimit, Sorter, Step, WorkItem, failed_rows
from beam_vllm._tables.display import Display, Progress
from beam_vllm._tables.ends.sink import Sink
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.report import Report, Work, checked_report, findings_of
from beam_vllm._tables.stages.base import Stage, TableSample
from beam_vllm._tables.student import Census
from beam_vllm._tasks import Outcome

# Is told of each outcome as it comes.
Observer = Callable[[Stage, Outcome], None]


def run_plan(
    plan: Plan,
    rows: Iterable[JobRow],
    count: int,
    sink: Sink,
    display: Display,
    *,
    began: float | None = None,
    timer: Observer | None = None,
) -> Report:
    """Gives the sink a record for each of `count` rows, and returns the report.

    If too many rows failed, it raises a RowError that has the report, once the sink has finished.

    Args:
        began: When the job began, by `time.monotonic`, if that was before now.
        timer: Measures the pace of the answers.
    """
    began = began or time.monotonic()
    sink.begin()
    runner = _LocalRunner(plan, sink, timer)
    with display.progress(runner.progress, count * plan.rows_for_each):
        runner.run(rows)
        details = sink.finish()
    work = Work(runner.passes.counts, runner.passes.seconds, time.monotonic() - began)
    findings = findings_of(runner.prepared, details)
    return checked_report(plan, details | {"findings": findings}, work)


class _LocalRunner:
    """Takes rows through the stages.

    A row goes straight through the stages that need no model. For any other stage it joins a queue.
    The models take turns, since each may need the whole GPU: where the model changes, the queue is
    a temporary file, and the next model starts only once all the rows are in it.
    """

    def __init__(self, plan: Plan, sink: Sink, timer: Observer | None) -> None:
        self._plan, self._stages, self._timer = plan, plan.stages, timer
        self._record_of, self._deliver = plan.record_of, sink.add
        self._done = self._failed = 0
        self._step_ids = {
            one.name: [step.id for step in plan.answering_steps(one.name)] for one in plan.questions
        }
        self.passes = Passes(self._limit_of, is_timed=timer is not None)
        self.prepared: dict[Stage, Any] = {}  # What each stage's `prepare` gave.
        self._queues: dict[int, collections.deque[JobRow] | _RowFile] = {}
        turn = ""
        for place, stage in enumerate(plan.stages):
            if stage.needs_sample:
                self._queues[place] = _SampledRowFile(stage)
            elif stage.step:
                is_new_turn = turn not in ("", stage.turn)
                self._queues[place] = _RowFile() if is_new_turn else collections.deque()
            turn = stage.turn or turn

    def run(self, rows: Iterable[JobRow]) -> None:
        start = 0
        with self.passes:
            for place in self._queues:
                rows, start = self._through(place, rows, start), place + 1
            for item in rows:
                self._send(item, start)

    def progress(self) -> Progress:
        """Counts a row that has one of its several answers as that share of a row."""
        questions = [[self.passes.counts[one] for one in ids] for ids in self._step_ids.values()]
        counts = [own for steps in questions for own in steps]
        asked = sum(own["rows"] - own["resumed_rows"] for own in counts)
        tokens = sum(own["completion_tokens"] for own in counts)
        # The rows that a student learns from are done only once it has learned, but they count.
        sure = sum(own["rows"] - failed_rows(own) - own[UNSURE_ROWS] for own, *_ in questions)
        rows = max(self._done, sure // len(questions))
        return Progress(rows, self._failed, math.ceil(asked / len(questions)), tokens)

    def _limit_of(self, step: Step) -> FailureLimit:
        counts = [self.passes.counts[one] for one in self._step_ids.get(step.question, ())]
        has_answers = any(own["rows"] > failed_rows(own) for own in counts)
        return self._plan.limit_of(step, has_answers=has_answers)

    def _send(self, item: JobRow, start: int) -> None:
        """Takes a row from the stage at `start` to the next queue that wants it, or to the sink."""
        for place in range(start, len(self._stages)):
            if not (stage := self._stages[place]).takes(item):
                continue
            if place in self._queues:
                return self._queues[place].append(item)
            for given in stage.process([item], self._prepared_by(stage), self.passes):
                self._send(given, place + 1)
            return
        self._deliver(record := self._record_of(item))
        self._done += 1
        self._failed += record.status == "failed"

    def _through(self, place: int, rows: Iterable[JobRow], start: int) -> Iterator[JobRow]:
        """Sends rows on from `start`, and gives what the stage at `place` makes of its share."""
        stage, queue = self._stages[place], self._queues[place]
        if isinstance(queue, _RowFile):
            for item in rows:
                self._send(item, start)
            if isinstance(queue, _SampledRowFile) and len(queue):
                self._prepared_by(stage, queue.sample())
            taken = queue.rows()
        else:
            taken = self._as_they_come(queue, rows, start)
        # This loop has one turn at most, so that a stage with no row starts no engine to prepare.
        for first in taken:
            prepared, items = self._prepared_by(stage), itertools.chain([first], taken)
            given = self._answered(stage, items) if stage.asks else items
            if not stage.has("process"):
                yield from given
                continue
            while batch := list(itertools.islice(given, stage.batch_size)):
                yield from stage.process(batch, prepared, self.passes)

    def _as_they_come(
        self, queue: collections.deque[JobRow], rows: Iterable[JobRow], start: int
    ) -> Iterator[JobRow]:
        for item in rows:
            self._send(item, start)
            while queue:
                yield queue.popleft()
        yield from queue

    def _answered(self, stage: Stage, items: Iterable[JobRow]) -> Iterator[JobRow]:
        assert stage.step
        for outcome in self.passes.outcomes(stage.step, items, stage.beside):
            if self._timer:
                for member, part in zip(stage.members, outcome.parts or [outcome], strict=True):
                    if part:
                        self._timer(member, part)
            yield stage.answered(outcome.element, outcome.output)

    def _prepared_by(self, stage: Stage, sample: TableSample = TableSample()) -> Any:  # noqa: B008
        if stage not in self.prepared:
            self.prepared[stage] = stage.prepare(self.passes, sample)
        return self.prepared[stage]


class _RowFile:
    """Rows that wait in a temporary file, so that memory stays level."""

    def __init__(self) -> None:
        self._file = Sorter()

    def append(self, item: JobRow) -> None:
        self._file.add(WorkItem(item, None))

    def __len__(self) -> int:
        return len(self._file)

    def __getitem__(self, place: int) -> JobRow:
        item: JobRow = self._file[place].element
        return item

    def rows(self) -> Iterator[JobRow]:
        """Gives the rows for the last time, and then deletes the file."""
        return (item.element for item in self._file.in_order())


class _SampledRowFile(_RowFile):
    """Also draws a stage's sample of the rows' distinct texts, with only their keys in memory."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage, self._size = stage, 0
        self._keys, self._places = array.array("Q"), array.array("q")

    def append(self, item: JobRow) -> None:
        if text := self._stage.text_of(item):
            self._keys.append(text.key)
            self._places.append(len(self))
            self._size += text.size
        super().append(item)

    def sample(self) -> TableSample:
        if not self._keys:
            return TableSample()
        keys, first, counts = np.unique(self._keys, return_index=True, return_counts=True)
        census = Census(len(self._keys), len(keys), self._size)
        is_drawn = self._stage.is_drawn(census, keys, counts)
        places = np.asarray(self._places)[first][is_drawn].tolist()
        texts = (self._stage.text_of(self[place]) for place in places)
        drawn = zip(texts, counts[is_drawn].tolist(), strict=True)
        return TableSample([text._replace(rows=count) for text, count in drawn if text], census)
