"""The transform for jobs that must not lose a row or pay twice."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.ml.inference.base import PredictionResult
from apache_beam.typehints.decorators import IOTypeHints
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._beam.compat import check_image, patch_dask_runner
from beam_vllm._beam.display_data import display_data
from beam_vllm._beam.handlers import Handler
from beam_vllm._beam.metrics import StepMetrics
from beam_vllm._beam.regroup import regroup
from beam_vllm._beam.shuffling import Origin
from beam_vllm._beam.streams import Pauses, on_stream
from beam_vllm._beam.upstream import is_bounded, limit_failures
from beam_vllm._core import ConfigError, Failure, setting
from beam_vllm._steps import (
    Asker,
    FailureLimit,
    JointAsker,
    Program,
    RowAsker,
    Step,
    checked_ratio,
    make_step,
    with_saved_noted,
)
from beam_vllm._tasks import Outcome, model_of


class GenerateOutput(NamedTuple):
    results: beam.PCollection
    failures: beam.PCollection


def run_step(
    elements: beam.PCollection,
    step: Step,
    limit: FailureLimit,
    finish: Callable[[Any, Any], Any] | None = None,
    beside: Sequence[tuple[Step, FailureLimit]] = (),
    **sides: Any,
) -> beam.PCollection:
    """Asks a step's model about each element, and gives all the outputs, failed or not.

    `finish` takes an element and its output, and gives what is emitted in place of the output.
    With steps `beside` it, all ask about a row together, and its output is a list of theirs.
    `sides` are side inputs of `AskFn.process`.
    """
    steps, ends = [(one.anew(), own) for one, own in [(step, limit), *beside]], is_bounded(elements)
    if not ends:
        model = functools.partial(on_stream, pipeline=elements.pipeline)
        steps = [(replace(one, model=model(one.model)), own) for one, own in steps]
    step = steps[0][0]
    if step.checkpoint_dir is not None and not ends:
        raise ConfigError(
            f"{setting('checkpoint_dir')} needs bounded input: a stream has no end at which "
            "rows could be joined with saved answers. Leave it out; a streaming runner keeps "
            "its own place."
        )
    check_image(elements.pipeline)
    patch_dask_runner(elements.pipeline.runner)
    for other in (one for one, _ in steps[1:] if one.checkpoint_dir):
        elements = elements | f"Saved({other.question})" >> NoteSaved(other)
    items = regroup(elements, step, is_bounded=ends)
    ask = beam.ParDo(AskFn(steps, finish, prepared=items is not None), **sides)
    return (items or elements) | "Ask" >> ask.with_output_types(Any)


class NoteSaved(beam.PTransform):
    """Gives each row of a table job what the checkpoint has for a step."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = replace(step, group_by_prefix=False, gather_seconds=None)

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        if (items := regroup(rows, self._step, is_bounded=True)) is None:
            return rows
        return items | beam.Map(with_saved_noted, self._step.question).with_output_types(Any)


class Generate(beam.PTransform):
    """Answers every element once, as a `PredictionResult` or a `Failure`.

    The output unpacks to `results, failures`. Each keeps its element's timestamp, window and pane.

    Example:
        results, failures = prompts | Generate(handler, checkpoint_dir="gs://bucket/saved")

    Args:
        handler: One of this library's model handlers.
        request_fn: Makes a prompt or a `Request` from an element. By default the element is one.
        inference_args: Settings for every row, such as `{"max_tokens": 200}`.
        checkpoint_dir: A folder on any Beam filesystem. Answers are saved there as they arrive,
            and a rerun asks only for what is missing.
        group_by_prefix: Send rows that share a long prefix together, for the prefix cache.
        max_failure_ratio: Fail the job if more than this share of its rows fail. By default a
            batch job fails if a worker's first 100 rows all do, and a stream goes on.
        program: An `async def program(element, ask)` that makes several calls for each element.
            What it returns is the result's `inference`. With it, `request_fn` gives the request
            that the element begins with, by which it is then grouped and found in a checkpoint.
        gather_seconds: On a stream, let a row wait up to this long for others to share its bundle,
            so that few threads can fill the engine. Bounded input has no need of it.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        request_fn: Callable[[Any], Any] | None = None,
        inference_args: Mapping[str, Any] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        group_by_prefix: bool = False,
        max_failure_ratio: float | None = None,
        program: Program | None = None,
        gather_seconds: float | None = None,
    ) -> None:
        super().__init__()
        self._step = make_step(
            model_of(handler, "Generate"),
            request_fn=request_fn,
            inference_args=inference_args,
            checkpoint_dir=checkpoint_dir,
            group_by_prefix=group_by_prefix,
            program=program,
            gather_seconds=gather_seconds,
        )
        self._most = checked_ratio(max_failure_ratio)

    def default_type_hints(self) -> IOTypeHints:
        return IOTypeHints.empty()  # Beam would read them from `expand`, and warn.

    def display_data(self) -> dict[str, Any]:
        return _display_data(self._step, max_failure_ratio=self._most)

    def expand(self, elements: beam.PCollection) -> Any:
        limit = FailureLimit.of(self._most, is_bounded=is_bounded(elements))
        outputs = run_step(elements, self._step, limit)
        limit_failures(outputs, self._most, self._step.spelling)
        return GenerateOutput(
            outputs | "Results" >> beam.FlatMap(unless_failure).with_output_types(Any),
            outputs | "Failures" >> beam.FlatMap(if_failure),
        )


def _display_data(step: Step, **more: Any) -> dict[str, Any]:
    names = ("inference_args", "program", "checkpoint_dir", "group_by_prefix", "gather_seconds")
    return display_data(step.model, {name: getattr(step, name) for name in names} | more)


def unless_failure(output: Any) -> Any:
    return None if isinstance(output, Failure) else (output,)


def if_failure(output: Any) -> Any:
    return (output,) if isinstance(output, Failure) else None


class AskFn(beam.DoFn):
    """Submits in `process`, emits what has finished, and drains in `finish_bundle`.

    Results and failures leave by one output, as some runners ignore tags.
    """

    def __init__(
        self,
        steps: Sequence[tuple[Step, FailureLimit]],
        finish: Callable[[Any, Any], Any] | None = None,
        *,
        prepared: bool,
    ) -> None:
        self._steps, self._step = steps, steps[0][0]
        self._finish, self._prepared = finish, prepared

    def display_data(self) -> dict[str, Any]:
        return _display_data(self._step)

    def setup(self) -> None:
        askers = [
            Asker(step, limit.shared_guard(step.id), PredictionResult)
            for step, limit in self._steps
        ]
        self._first = askers[0]
        self._asker: RowAsker = JointAsker(askers) if askers[1:] else self._first

    def start_bundle(self) -> None:
        self._asker.drop_open_rows()
        self._metrics = StepMetrics(self._first)
        self._pauses = Pauses(self._step.id) if self._step.model.settings.is_stream else None

    # Asking for the window makes Beam call this once for each; it would otherwise multiply the
    # windows of what is emitted by those of the current element.
    def process(
        self,
        element: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
        has_answers: bool = False,  # An earlier model gave some, so these rows may all fail.
    ) -> Iterable[Any]:
        patience = self._pauses.end() if self._pauses else 0
        item = element if self._prepared else self._step.prepare(self._first.task, element)[0]
        origin = Origin(timestamp, window, pane)
        outcomes = self._asker.ask(item, origin, patience=patience, is_guarded=not has_answers)
        yield from self._emit(outcomes)
        if self._pauses:
            self._pauses.begin()

    def finish_bundle(self) -> Iterable[Any]:
        yield from self._emit(self._asker.drain())
        self._metrics.report()

    def teardown(self) -> None:
        if hasattr(self, "_asker"):  # A runner may tear down a DoFn whose setup failed.
            self._asker.close()

    def _emit(self, outcomes: Iterator[Outcome]) -> Iterator[WindowedValue]:
        finish = self._finish
        try:
            for outcome in outcomes:
                for part in filter(None, outcome.parts or [outcome]):
                    self._metrics.count(part)
                output = outcome.output
                yield outcome.tag.place(finish(outcome.element, output) if finish else output)
        except BaseException as error:
            self._asker.give_up(error)
