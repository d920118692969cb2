"""Asks about one thread's rows, saves the replies, and makes each row's output."""

import collections
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from beam_vllm._core import LOG, BeamVLLMError, Json, Record, RowFault, describe, errors_spelled
from beam_vllm._steps.checkpoint import PartWriter, SavedReply, list_parts, stamp_of, writer_for
from beam_vllm._steps.failure_limits import guard_of
from beam_vllm._steps.programs import Models, ProgramSession
from beam_vllm._steps.saved import Index, attach_saved, index_saved
from beam_vllm._steps.sorting import Sorter, sort_key
from beam_vllm._steps.step import Step
from beam_vllm._steps.work_item import WorkItem
from beam_vllm._tasks import LoadedModel, Outcome, PreparedRequest, Sender, Session, Task


class _Ticket(NamedTuple):
    element: Any
    origin: Any
    is_watched: bool  # Whether it counts toward the limit on failures.
    used_saved: int


class _Result(NamedTuple):
    """Has the fields of Beam's `PredictionResult`."""

    example: Any
    inference: Any
    model_id: str


class Asker:
    """`make_result` takes the fields of a `_Result`, where the step has no `recorder`."""

    def __init__(
        self,
        step: Step,
        make_result: Callable[[Any, Any, str], Any] = _Result,
        model: LoadedModel | None = None,
    ) -> None:
        self._step, self._make_result = step, make_result
        with errors_spelled(step.spelling):
            self._model = model or LoadedModel(step.model)
            self.task = self._model.task(step.inference_args)
            self._models = (
                Models(step.model, step.inference_args, step.built_at) if step.program else None
            )
        self.task.is_for_table = step.model.table is not None
        self._caller = self.task.caller(step.built_at)
        self._guard = guard_of(step.id, step.max_failure_ratio, step.is_bounded)
        self._session: Session | ProgramSession | None = None
        self._is_on_trial = step.needs_trial
        self._writer: PartWriter | None = None
        if step.checkpoint_dir is not None:
            about: Json = {"settings": step.settings(self.task)}
            about |= {"output": step.output_id} if step.output_id else {}
            self._writer = writer_for(step.id, step.checkpoint_dir, about, step.readers)

    def ask(self, item: WorkItem, origin: Any = None) -> Iterator[Outcome]:
        """Gives the rows that have finished, each with its `origin` as the tag.

        It waits only if there is no room for another.
        """
        is_watched = not item.is_repeat and self._guard.admit()
        ticket = _Ticket(item.element, origin, is_watched, item.saved.used)
        if outcome := self._submit(ticket, item):
            yield self._finish(outcome)
        if self._session:
            for outcome in self._session.collect(drain=self._is_on_trial):
                yield self._finish(outcome)

    def ask_all(self, items: Iterable[WorkItem], deliver: Callable[[Outcome], None]) -> None:
        """For a caller that is no DoFn. An outcome's tag is its item's place."""
        try:
            for place, item in enumerate(items):
                for outcome in self.ask(item, place):
                    deliver(outcome)
            for outcome in self.drain():
                deliver(outcome)
        except BaseException as error:
            self.give_up(error)
        self.close()

    def drain(self) -> Iterator[Outcome]:
        if self._session:
            for outcome in self._session.collect(drain=True):
                yield self._finish(outcome)
        self.drop_open_rows()
        if self._writer:
            self._writer.save_if_due()
            self._writer.check()

    def drop_open_rows(self) -> None:
        if self._session:
            self._session.abandon()
        self._session = None

    def close(self) -> None:
        self.drop_open_rows()
        if self._writer:
            self._writer.save()
            with errors_spelled(self._step.spelling):
                self._writer.check()

    def give_up(self, error: BaseException) -> None:
        """Saves what has been answered, and raises the error."""
        self._guard.reset()
        try:
            self.close()
        except BeamVLLMError as unsaved:
            LOG.warning(describe(unsaved))
        with errors_spelled(self._step.spelling):
            raise error

    def _submit(self, ticket: _Ticket, item: WorkItem) -> Outcome | None:
        """Gives the outcome if that needs no engine, so that a fully resumed job starts none."""
        step, request, writer = self._step, item.request, self._writer
        if isinstance(request, RowFault):
            return Outcome(ticket, request)
        if step.program and self._models:
            if not isinstance(self._session, ProgramSession):
                self._session = ProgramSession(
                    step.program, self._models, writer.add if writer else None
                )
            self._session.submit(ticket, item)
            return None
        assert request
        if item.saved.records:
            return Outcome(
                ticket, self.task.read(request, item.saved.records[0].reply), resumed=True
            )
        if not isinstance(self._session, Session):
            sender = Sender(self.task, self._model.client(step.built_at), self._caller)
            self._session = Session(sender, self._save if writer else None)
        self._session.submit(ticket, request)
        return None

    def _save(self, request: PreparedRequest, reply: bytes) -> None:
        assert self._writer
        # Not the step's own moment, at which the model may not have been downloaded yet.
        stamp = stamp_of(self._step.model, request, (self._step.id, "started"))
        self._writer.add(
            SavedReply(request.key, reply, request.key, stamp=stamp, owner=request.owner)
        )

    def _finish(self, outcome: Outcome) -> Outcome:
        step, ticket = self._step, outcome.tag
        recorder, paid, failure = step.recorder, outcome.paid_tokens, None
        output: Any = None
        if not isinstance(outcome.result, RowFault):
            answer = (ticket.element, outcome.result.inference)
            try:
                if recorder:
                    output = recorder.answered(*answer, paid)
                else:
                    output = self._make_result(*answer, self._model.name)
                self._is_on_trial = False
            except RowFault as fault:
                outcome.result = fault
        if isinstance(outcome.result, RowFault):
            explained = step.explain(outcome.result) if step.explain else outcome.result
            failure = explained.as_failure(ticket.element, outcome.attempts, step.spelling)
            output = recorder.failed(failure, paid) if recorder else failure
        if ticket.is_watched:
            self._guard.note(failure)
        if self._writer:
            self._writer.check()
        outcome.used_saved += ticket.used_saved
        outcome.tag, outcome.output = ticket.origin, output
        return outcome


def count_outcome(counts: collections.Counter[str], outcome: Outcome) -> None:
    """The counts behind Beam's metrics, the progress bar and the summary."""
    counts["rows"] += 1
    if isinstance(outcome.result, RowFault):
        counts[f"failures_{outcome.result.kind}"] += 1
    elif isinstance(outcome.output, Record) and outcome.output.status == "unsure":
        counts["failures_unsure"] += 1  # Beam's metrics show it so, as `failures` holds it.
    elif outcome.result.truncated:
        counts["truncated_answers"] += 1
    if outcome.resumed or outcome.merged:
        counts["resumed_rows" if outcome.resumed else "merged_rows"] += 1
    counts["prompt_tokens"] += outcome.paid_tokens[0]
    counts["completion_tokens"] += outcome.paid_tokens[1]
    if outcome.retries or outcome.restarts or outcome.used_saved:
        counts["retries"] += outcome.retries
        counts["restarts"] += outcome.restarts
        counts["used_saved_answers"] += outcome.used_saved


class LocalPass:
    """Runs a step on this thread, with no pipeline. It may be given its rows in several lots."""

    def __init__(self, step: Step, counts: collections.Counter[str]) -> None:
        self._step = step = replace(step, id=uuid.uuid4().hex, built_at=time.time())
        self._counts, self._asker = counts, Asker(step)
        self._index: Index | None = None
        if step.checkpoint_dir and list_parts(step.checkpoint_dir):
            self._index, saved = index_saved(step, self._asker.task)
            counts["saved_answers"] += saved.total()

    def answer(self, rows: Iterable[Any], deliver: Callable[[Outcome], None]) -> None:
        def count(outcome: Outcome) -> None:
            count_outcome(self._counts, outcome)
            deliver(outcome)

        self._asker.ask_all(_items(rows, self._step, self._asker.task, self._index), count)

    def has_saved(self, row: Any) -> bool:
        """Whether an earlier run has paid for this row."""
        if self._index is None:
            return False
        return self._index.has(self._step.prepare(self._asker.task, row)[0].key)


def _items(rows: Iterable[Any], step: Step, task: Task, index: Index | None) -> Iterator[WorkItem]:
    items = _prepared(rows, step, task)
    if index:
        items = _with_saved(items, step, task, index)
    if not step.group_by_prefix:
        return items
    return _sorted(items)


def _prepared(rows: Iterable[Any], step: Step, task: Task) -> Iterator[WorkItem]:
    for place, row in enumerate(rows, 1):
        item, prompt = step.prepare(task, row)
        if step.group_by_prefix:
            item.sort_key = sort_key(step, item, prompt, place)
        yield item


def _with_saved(
    items: Iterator[WorkItem], step: Step, task: Task, index: Index
) -> Iterator[WorkItem]:
    """A new row waits until the end for a sampled answer, in case its owner is still to come."""
    waiting = Sorter()
    for item in items:
        if item.owner and index.has_only_others(item.key, item.owner):
            waiting.add(item)
        else:
            attach_saved(index, step, task, item)
            yield item
    for item in waiting.in_order():
        attach_saved(index, step, task, item)
        yield item


def _sorted(items: Iterator[WorkItem]) -> Iterator[WorkItem]:
    sorter = Sorter()
    for item in items:
        sorter.add(item)
    yield from sorter.in_order()
