"""Asks about one thread's rows, saves the replies, and makes each row's output."""

import abc
import collections
import math
import re
import time
import typing
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from beam_vllm._core import (
    LOG,
    BeamVLLMError,
    ConfigError,
    FailureKind,
    JobRow,
    Json,
    Record,
    RowFault,
    describe,
    errors_spelled,
)
from beam_vllm._steps.checkpoint import PartWriter, SavedReply, stamp_of, writer_for
from beam_vllm._steps.failure_limits import Guard
from beam_vllm._steps.programs import Models, ProgramSession
from beam_vllm._steps.step import Step
from beam_vllm._steps.work_item import WorkItem
from beam_vllm._tasks import LoadedModel, Outcome, PreparedRequest, Sender, Session

# Beam's metrics name it so, because a step's `failures` hold the unsure rows.
UNSURE_ROWS = "failures_unsure"
_FAILED_ROWS = [f"failures_{kind}" for kind in typing.get_args(FailureKind) if kind != "unsure"]
_NUMBERS_AND_IDS = re.compile(r"\S*\d\S*")
_steps_that_work: set[str] = set()  # The ids of streams' steps whose settings the server takes.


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


class RowAsker(abc.ABC):
    """Takes rows one at a time, and gives their outcomes as they come."""

    @abc.abstractmethod
    def ask(
        self, item: WorkItem, origin: Any = None, *, patience: float = 0, is_guarded: bool = True
    ) -> Iterator[Outcome]:
        """Gives the rows that have finished, each with its `origin` as the tag.

        It waits until there is room for another row, and for up to `patience` seconds until the
        open ones are done. Unless the row `is_guarded`, it counts toward no limit on failures.
        """

    @abc.abstractmethod
    def drain(self) -> Iterator[Outcome]:
        """Waits for all the open rows, and gives them."""

    @abc.abstractmethod
    def drop_open_rows(self) -> None:
        """Stops the engine from working on the rows that have not been given."""

    @abc.abstractmethod
    def close(self) -> None:
        """Drops the open rows, and saves what has been answered."""

    @abc.abstractmethod
    def give_up(self, error: BaseException) -> None:
        """Saves what has been answered, and raises the error."""

    def ask_all(self, items: Iterable[WorkItem]) -> Generator[Outcome, None, None]:
        """Gives every item's outcome, for a caller that is no DoFn.

        An outcome's tag is its item's `origin`. A caller that stops early must close the generator,
        which saves what has been answered.
        """
        try:
            for item in items:
                yield from self.ask(item, item.origin)
            yield from self.drain()
        except BaseException as error:
            self.give_up(error)
        self.close()


class Asker(RowAsker):
    """Sends a step's rows to its model, and gives each one's outcome as it comes.

    Args:
        guard: Stops the step if too many rows fail.
        make_result: Makes a row's output of the fields of a `_Result`, if there is no `recorder`.
    """

    def __init__(
        self,
        step: Step,
        guard: Guard,
        make_result: Callable[[Any, Any, str], Any] = _Result,
        model: LoadedModel | None = None,
    ) -> None:
        self.step, self._make_result = step, make_result
        with errors_spelled(step.spelling):
            self._model = model or LoadedModel(step.model)
            self.task = self._model.task(step.inference_args)
            self._models = (
                Models(self._model, step.inference_args, step.built_at, step.id)
                if step.program
                else None
            )
        self.task.is_for_table = step.model.table is not None
        self._caller = self.task.caller(step.built_at)
        self._guard = guard
        self._session: Session | ProgramSession | None = None
        self._is_on_trial = step.needs_trial
        # Bounded input has the limit on its first rows' failures instead.
        self._doubts_settings = step.model.settings.is_stream and step.id not in _steps_that_work
        self._writer: PartWriter | None = None
        if step.checkpoint_dir is not None:
            about: Json = {"settings": step.settings(self.task)}
            about |= {"output": step.output_id} if step.output_id else {}
            self._writer = writer_for(step.id, step.checkpoint_dir, about, step.readers)

    @property
    def gauges(self) -> Mapping[str, int]:
        """The latest figures about the engine's load, if it has started and gives any."""
        return self._model.gauges

    def ask(
        self, item: WorkItem, origin: Any = None, *, patience: float = 0, is_guarded: bool = True
    ) -> Iterator[Outcome]:
        if outcome := self.submit(item, origin, is_guarded=is_guarded):
            yield outcome
        yield from self.collect(patience and time.monotonic() + patience)

    def submit(self, item: WorkItem, origin: Any, *, is_guarded: bool) -> Outcome | None:
        """Sends a row without waiting for room. Returns its outcome if that needs no engine."""
        is_watched = is_guarded and not item.is_repeat and self._guard.admit()
        ticket = _Ticket(item.element, origin, is_watched, item.saved.used)
        outcome = self._submit(ticket, item)
        return outcome and self._finish(outcome)

    def collect(self, wait_until: float) -> Iterator[Outcome]:
        """Gives the rows that have finished, as `Session.collect` does."""
        if self._session:
            for outcome in self._session.collect(math.inf if self._is_on_trial else wait_until):
                yield self._finish(outcome)

    def drain(self) -> Iterator[Outcome]:
        yield from self.collect(math.inf)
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
            with errors_spelled(self.step.spelling):
                self._writer.check()

    def give_up(self, error: BaseException) -> None:
        self._guard.reset()
        try:
            self.close()
        except BeamVLLMError as unsaved:
            LOG.warning(describe(unsaved))
        with errors_spelled(self.step.spelling):
            raise error

    def _submit(self, ticket: _Ticket, item: WorkItem) -> Outcome | None:
        """Gives the outcome if that needs no engine, so that a fully resumed job starts none."""
        step, request, writer = self.step, item.request, self._writer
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
            self._session = Session(self._sender(), self._save if writer else None)
        self._session.submit(ticket, request)
        return None

    def _sender(self) -> Sender:
        step = self.step
        return Sender(self.task, self._model.client(step.built_at), self._caller, step.id)

    def _check_settings(self, outcome: Outcome) -> None:
        """Raises ConfigError if a row was refused for the step's settings, and not for itself.

        That is so if the server refuses a harmless prompt with those settings in the same words.
        """
        fault = outcome.result
        if isinstance(fault, RowFault):
            if fault.kind != "invalid_request" or not outcome.attempts:
                return
            if (refusal := self._refusal_of_a_greeting()) is not None:
                words, its_own = (_NUMBERS_AND_IDS.sub("", one) for one in (refusal, fault.message))
                if words in its_own:
                    raise ConfigError(
                        f"{self._model.name} refuses this step's settings, whatever the prompt, so "
                        f"every row of the stream would fail. {refusal}"
                    )
                return
        _steps_that_work.add(self.step.id)
        self._doubts_settings = False

    def _refusal_of_a_greeting(self) -> str | None:
        try:
            request = self.task.prepare("Hello")[0]
        except RowFault:  # The rows bring a setting that each request needs, such as its labels.
            return None
        session = Session(self._sender())
        session.submit(None, request)
        result = next(session.collect(math.inf)).result
        if isinstance(result, RowFault) and result.kind == "invalid_request":
            return result.message
        return None

    def _save(self, request: PreparedRequest, reply: bytes) -> None:
        assert self._writer
        # Not the step's own moment, at which the model may not have been downloaded yet.
        stamp = stamp_of(self.step.model, request, (self.step.id, "started"))
        self._writer.add(
            SavedReply(request.key, reply, request.key, stamp=stamp, owner=request.owner)
        )

    def _finish(self, outcome: Outcome) -> Outcome:
        step, ticket = self.step, outcome.tag
        element, recorder, failure = ticket.element, step.recorder, None
        output: Any = None
        if self._doubts_settings:
            self._check_settings(outcome)
        if not isinstance(outcome.result, RowFault):
            inference = outcome.result.inference
            try:
                if recorder:
                    output = recorder.answered(element, inference)
                else:
                    output = self._make_result(element, inference, self._model.name)
                self._is_on_trial = False
            except RowFault as fault:
                outcome.result = fault
        if isinstance(outcome.result, RowFault):
            explained = step.explain(outcome.result) if step.explain else outcome.result
            given = element.element if isinstance(element, JobRow) else element
            failure = explained.as_failure(given, outcome.attempts, step.spelling)
            output = recorder.failed(element, failure) if recorder else failure
        if ticket.is_watched:
            self._guard.note(failure)
        if self._writer:
            self._writer.check()
        outcome.used_saved += ticket.used_saved
        outcome.tag, outcome.element, outcome.output = ticket.origin, element, output
        return outcome


def count_outcome(counts: collections.Counter[str], outcome: Outcome) -> None:
    """Adds an outcome to the counts behind Beam's metrics, the progress bar and the report."""
    counts["rows"] += 1
    if isinstance(outcome.result, RowFault):
        counts[f"failures_{outcome.result.kind}"] += 1
    elif isinstance(outcome.output, Record) and outcome.output.status == "unsure":
        counts[UNSURE_ROWS] += 1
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


def failed_rows(counts: collections.Counter[str]) -> int:
    """Returns how many rows of such counts got no answer."""
    return sum(counts[name] for name in _FAILED_ROWS)
