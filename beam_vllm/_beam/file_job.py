"""Runs a plan from its source to its output as a pipeline, and returns the report."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
from apache_beam.metrics.metric import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineState

from beam_vllm._beam.compat import original_error
from beam_vllm._beam.files import ReadRows, write_files
from beam_vllm._beam.metrics import NAMESPACE
from beam_vllm._beam.plan import apply_plan, label_of
from beam_vllm._core import BeamVLLMError, JobRow, pickling
from beam_vllm._io import Stats, Writer
from beam_vllm._tables.ends.files import FileSink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.memory.workspace import Workspace
from beam_vllm._tables.passes import Counts
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.report import Report, Work, checked_report, findings_of
from beam_vllm._tables.stages.base import Stage


def run_in_pipeline(
    plan: Plan, source: Source, sink: FileSink, options: PipelineOptions, *, began: float
) -> Report:
    """Does what `run_plan` does, on the runner that the options name, and waits for the end."""
    sink.begin()
    pipeline, writer = beam.Pipeline(options=options), sink.writer
    rows, unreadable = _read(pipeline, plan, source)
    records, learned = apply_plan(plan, rows, [unreadable])
    stages = [stage for stage in plan.stages if stage.name in learned]
    sides = [beam.pvalue.AsSingleton(learned[stage.name]) for stage in stages]
    _ = (
        tuple(records)
        | "Write" >> beam.ptransform_fn(write_files)(writer)
        | "Summary" >> beam.Map(_save_details, sink.workspace, writer, stages, *sides)
    )
    try:
        result = _run_to_end(pipeline)
    except Exception as error:
        raise original_error(error) from error.__cause__
    details = sink.after_writing(sink.workspace.take_summary())
    work = Work(_counts_of(result, plan), {}, time.monotonic() - began)
    return checked_report(plan, details, work)


def _read(pipeline: beam.Pipeline, plan: Plan, source: Source) -> tuple[Any, Any]:
    """Returns the input's rows, and its lines that cannot be read, as `JobRow`s."""
    files = source.files
    is_converted = files and files.has_documents and source.scan.is_whole  # The scan has done that.
    is_in_memory = is_converted or source.selection.sample
    if files and not (is_in_memory or any(stage.reads_input for stage in plan.stages)):
        read = ReadRows(files.files, limit=files.limit, **dataclasses.asdict(files.settings))
        read.spelling = plan.spelling  # type: ignore[assignment, method-assign]
        rows, failures = pipeline | "Read" >> read
        return rows | "Rows" >> beam.Map(_job_row), failures | "Unreadable" >> beam.Map(_job_row)
    read_all = beam.FlatMap(_all_rows, source.read).with_output_types(Any)
    items = pipeline | beam.Impulse() | "Read" >> read_all
    return (
        items | "Rows" >> beam.Filter(lambda item: not item.unreadable),
        items | "Unreadable" >> beam.Filter(lambda item: bool(item.unreadable)),
    )


def _job_row(item: Any) -> Any:
    """Returns a `JobRow` as Any, since Beam would take that named tuple for a schema."""
    return JobRow.read(item)


def _all_rows(_: Any, read: Callable[[], Iterable[JobRow]]) -> Iterable[Any]:
    return read()


def _save_details(
    stats: Stats, workspace: Workspace, writer: Writer, stages: list[Stage], *learned: Any
) -> None:
    details = writer.details(stats)
    prepared = dict(zip(stages, map(pickling.loads, learned), strict=True))
    workspace.save_summary(details | {"findings": findings_of(prepared, details)})


def _run_to_end(pipeline: beam.Pipeline) -> Any:
    result = pipeline.run()
    try:
        state = result.wait_until_finish()
    except KeyboardInterrupt:
        with contextlib.suppress(NotImplementedError):
            result.cancel()
        raise
    if state not in (PipelineState.DONE, None):
        raise BeamVLLMError(f"The job ended in the state {state}. See the runner's logs.")
    return result


def _counts_of(result: Any, plan: Plan) -> dict[str, Counts]:
    """Returns the counters of each of the plan's steps by its id, if the runner keeps any."""
    counts: dict[str, Counts] = collections.defaultdict(Counts)
    step_ids = {f"{label_of(stage)}/": stage.step.id for stage in plan.stages if stage.step}
    with contextlib.suppress(NotImplementedError):
        for one in result.metrics().query(MetricsFilter().with_namespace(NAMESPACE))["counters"]:
            for label in (label for label in step_ids if label in one.key.step):
                counts[step_ids[label]][one.key.metric.name] += one.result
    return counts
