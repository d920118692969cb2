"""Runs a plan from its source to its output as a pipeline, or only submits that pipeline."""

import collections
import contextlib
import dataclasses
import logging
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
from beam_vllm._core import LOG, BeamVLLMError, JobRow, Spelling, pickling, spell
from beam_vllm._io import Stats, Writer
from beam_vllm._tables.ends.files import FileSink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.memory.workspace import Workspace
from beam_vllm._tables.passes import Counts
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.report import (
    Report,
    Work,
    check_failures,
    checked_report,
    findings_of,
    outcome_lines,
)
from beam_vllm._tables.stages.base import Stage


def run_in_pipeline(
    plan: Plan, source: Source, sink: FileSink, options: PipelineOptions, *, began: float
) -> Report:
    """Does what `run_plan` does, on the runner that the options name, and waits for the end."""
    pipeline = _pipeline(plan, source, sink, options, _save_details, sink.workspace)
    try:
        result = _run_to_end(pipeline)
    except Exception as error:
        raise original_error(error) from error.__cause__
    work = Work(_counts_of(result, plan), {}, time.monotonic() - began)
    return checked_report(plan, sink.in_full(sink.workspace.take_summary()), work)


def submit(plan: Plan, source: Source, sink: FileSink, options: PipelineOptions) -> Report:
    """Starts the job and returns at once. A worker logs its counts, and checks its failures."""
    limit = (plan.max_failure_ratio, plan.spelling)
    pipeline = _pipeline(plan, source, sink, options, _log_details, *limit)
    try:
        result = pipeline.run()
    except Exception as error:
        raise original_error(error) from error.__cause__
    sink.workspace.is_handed_over = True
    job_id = result.job_id() if getattr(result, "has_job", False) else None
    destination = sink.workspace.destination
    summary = [
        f"The job{f' {job_id}' if job_id else ''} is submitted. Its runner shows how it goes.",
        f"Answers:  {destination.path}, once it is done",
        f"Failures: {destination.failed_path}, if there are any",
    ]
    return Report(is_submitted=True, job_id=job_id, summary=summary)


def _pipeline(
    plan: Plan,
    source: Source,
    sink: FileSink,
    options: PipelineOptions,
    at_the_end: Callable[..., None],
    *arguments: Any,
) -> beam.Pipeline:
    """Returns the job's pipeline. `at_the_end` gets the output's details, and then `arguments`."""
    sink.begin()
    pipeline, writer = beam.Pipeline(options=options), sink.writer
    rows, unreadable = _read(pipeline, plan, source)
    records, learned = apply_plan(plan, rows, [unreadable])
    stages = [stage for stage in plan.stages if stage.id in learned]
    sides = [beam.pvalue.AsSingleton(learned[stage.id]) for stage in stages]
    _ = (
        tuple(records)
        | "Write" >> beam.ptransform_fn(write_files)(writer)
        | "Summary" >> beam.Map(_details, writer, stages, *sides)
        | "Finish" >> beam.Map(at_the_end, *arguments)
    )
    return pipeline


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


def _details(stats: Stats, writer: Writer, stages: list[Stage], *learned: Any) -> Any:
    details = writer.details(stats)
    prepared = dict(zip(stages, map(pickling.loads, learned), strict=True))
    return details | {"findings": findings_of(prepared, details)}


def _save_details(details: Any, workspace: Workspace) -> None:
    workspace.save_summary(details)


def _log_details(details: Any, max_failure_ratio: float | None, spelling: Spelling) -> None:
    level = logging.WARNING if details["failures"] else logging.INFO
    LOG.log(level, spell("\n".join(outcome_lines(details)), spelling))
    check_failures(details, max_failure_ratio, spelling)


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
