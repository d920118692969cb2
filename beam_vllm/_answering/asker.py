"""Asks about one thread's rows, saves the replies, and makes each row's output."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam_vllm._answering.failure_limits import guard_of
from beam_vllm._answering.step import Step, WorkItem
from beam_vllm._checkpoint import PartWriter, Record, writer_for
from beam_vllm._filesystems import FILES
from beam_vllm._tasks import LoadedModel, Outcome, PreparedRequest, Sender, Session
from beam_vllm._types import RowFault, errors_spelled
from beam_vllm.programs import Models, ProgramSession

# A result or a `Failure`, how it came about, and the origin that its row was given.
Finished = tuple[Any, Outcome, Any]


class _Ticket(NamedTuple):
    element: Any
    origin: Any
    is_watched: bool  # Whether it counts toward the limit on failures.
    used_saved: int


class Asker:
    """`make_result` takes an element and its inference, where the step has no `finish`."""

    def __init__(self, step: Step, make_result: Callable[[Any, Any], Any]) -> None:
        self._step, self._make_result = step, step.finish or make_result
        with errors_spelled(step.spelling):
            self._model = LoadedModel(step.model)
            self.task = self._model.spec.task(step.inference_args)
            self._models = (
                Models(step.model, step.inference_args, step.built_at) if step.program else None
            )
        self.task.is_for_table = step.finish is not None
        self._job = self.task.job(step.built_at)
        self._guard = guard_of(step.id, step.max_failure_ratio, step.is_bounded)
        self._session: Session | ProgramSession | None = None
        self._writer: PartWriter | None = None
        if step.checkpoint_dir is not None:
            self._writer = writer_for(step.id, FILES, step.checkpoint_dir, step.settings(self.task))

    def ask(self, item: WorkItem, origin: Any = None) -> Iterator[Finished]:
        """Gives the rows that have finished, and waits only if there is no room for another."""
        is_watched = not item.is_repeat and self._guard.admit()
        ticket = _Ticket(item.element, origin, is_watched, item.saved.used)
        if outcome := self._submit(ticket, item):
            yield self._finish(outcome)
        if self._session:
            for outcome in self._session.collect():
                yield self._finish(outcome)

    def drain(self) -> Iterator[Finished]:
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

    def give_up(self, error: BaseException) -> None:
        """Saves what has been answered, and raises the error."""
        self._guard.reset()
        self.close()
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
                ticket, self.task.read(request, item.saved.records[0].reply), resumed=True
            )
        if not isinstance(self._session, Session):
            sender = Sender(self.task, self._model.client(step.built_at), self._job)
            self._session = Session(sender, self._save if writer else None)
        self._session.submit(ticket, request)
        return None

    def _save(self, request: PreparedRequest, reply: bytes) -> None:
        assert self._writer
        self._writer.add(Record(request.key, reply, request.key))

    def _finish(self, outcome: Outcome) -> Finished:
        step, ticket = self._step, outcome.tag
        output = failure = None
        if not isinstance(outcome.result, RowFault):
            try:
                output = self._make_result(ticket.element, outcome.result.inference)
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
        if step.observe:
            step.observe(output, outcome)
        return output, outcome, ticket.origin
