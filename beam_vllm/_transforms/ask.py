"""The DoFn that asks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.ml.inference.base import PredictionResult
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._checkpoint import PartWriter, Record, writer_for
from beam_vllm._tasks import LoadedModel, Outcome, PreparedRequest, Sender, Session
from beam_vllm._transforms import failure_limits
from beam_vllm._transforms.files import FILES
from beam_vllm._transforms.metrics import Counters
from beam_vllm._transforms.work_item import Origin, Step, WorkItem
from beam_vllm._types import RowFault, errors_spelled
from beam_vllm.programs import Models, ProgramSession

_REPORT_ROWS = 256


class _Ticket(NamedTuple):
    element: Any
    origin: Origin
    is_watched: bool  # Whether it counts toward the limit on failures.
    used_saved: int


class Ask(beam.DoFn):
    """Submits in `process`, emits what has finished, and drains in `finish_bundle`.

    Results and failures leave by one output, as some runners ignore tags.
    """

    def __init__(self, step: Step, *, prepared: bool) -> None:
        self._step, self._prepared = step, prepared
        self._session: Session | ProgramSession | None = None
        self._writer: PartWriter | None = None

    def setup(self) -> None:
        step = self._step
        with errors_spelled(step.spelling):
            self._model = LoadedModel(step.model)
            self._task = self._model.spec.task(step.inference_args)
            self._models = (
                Models(step.model, step.inference_args, step.built_at) if step.program else None
            )
        self._task.is_for_table = step.finish is not None
        self._job = self._task.job(step.built_at)
        self._guard = failure_limits.guard_of(step.id, step.max_failure_ratio, step.is_bounded)
        if step.checkpoint_dir is not None:
            self._writer = writer_for(
                step.id, FILES, step.checkpoint_dir, step.settings(self._task)
            )

    def start_bundle(self) -> None:
        self._end_session()
        self._counters, self._emitted = Counters(), 0

    # Asking for the window makes Beam call this once for each; it would otherwise multiply the
    # windows of what is emitted by those of the current element.
    def process(
        self,
        element: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> Iterable[Any]:
        try:
            item = element if self._prepared else self._step.prepare(self._task, element)[0]
            is_watched = not item.is_repeat and self._guard.admit()
            ticket = _Ticket(
                item.element, Origin(timestamp, window, pane), is_watched, item.saved.used
            )
            if outcome := self._submit(ticket, item):
                yield self._emit(outcome)
            if self._session:
                for outcome in self._session.collect():
                    yield self._emit(outcome)
        except BaseException as error:
            self._give_up(error)

    def finish_bundle(self) -> Iterable[Any]:
        try:
            if self._session:
                for outcome in self._session.collect(drain=True):
                    yield self._emit(outcome)
            self._end_session()
            if self._writer:
                self._writer.save_if_due()
                self._writer.check()
        except BaseException as error:
            self._give_up(error)
        self._counters.report()

    def teardown(self) -> None:
        self._end_session()
        if self._writer:
            self._writer.save()

    def _end_session(self) -> None:
        if self._session:
            self._session.abandon()
        self._session = None

    def _give_up(self, error: BaseException) -> None:
        self._guard.reset()
        self.teardown()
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
            self._session.submit(ticket, item.element, item.key, item.saved)
            return None
        assert request
        if item.saved.records:
            return Outcome(
                ticket, self._task.read(request, item.saved.records[0].reply), resumed=True
            )
        if not isinstance(self._session, Session):
            sender = Sender(self._task, self._model.client(step.built_at), self._job)
            self._session = Session(sender, self._save if writer else None)
        self._session.submit(ticket, request)
        return None

    def _save(self, request: PreparedRequest, reply: bytes) -> None:
        assert self._writer
        self._writer.add(Record(request.key, reply, request.key))

    def _emit(self, outcome: Outcome) -> WindowedValue:
        step, ticket = self._step, outcome.tag
        output = failure = None
        if not isinstance(outcome.result, RowFault):
            try:
                output = (step.finish or PredictionResult)(ticket.element, outcome.result.inference)
            except RowFault as fault:
                outcome.result = fault
        if isinstance(outcome.result, RowFault):
            explained = step.explain(outcome.result) if step.explain else outcome.result
            output = failure = explained.as_failure(ticket.element, outcome.attempts, step.spelling)
        if ticket.is_watched:
            self._guard.note(failure)
        if self._writer:
            self._writer.check()
        outcome.used_saved += ticket.used_saved
        self._counters.count(outcome)
        if step.observe:
            step.observe(output, outcome)
        self._emitted += 1
        if self._emitted % _REPORT_ROWS == 0:
            self._counters.report()
        return ticket.origin.place(output)
