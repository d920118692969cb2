"""Builds and runs the pipeline: read, ask, write."""

import argparse
import collections
import contextlib
import dataclasses
from typing import Any

import apache_beam as beam
from apache_beam.metrics.metric import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineState

from beam_vllm._answering import Step
from beam_vllm._cli.scan import Input
from beam_vllm._cli.spelling import as_flags
from beam_vllm._cli.workspace import Workspace
from beam_vllm._transforms import NAMESPACE, RunStep, original_error
from beam_vllm._types import BeamVLLMError, ConfigError
from beam_vllm.io import ReadRows, Stats, WriteRows, column_types_of


class _ReadRows(ReadRows):
    spelling = staticmethod(as_flags)


class _WriteRows(WriteRows):
    expected_rows: int | None = None

    def _check(self, stats: Stats) -> None:
        rows = stats.totals["answered"] + stats.failures.total()
        if self.expected_rows not in (None, rows):
            raise ConfigError(
                f"The input had {self.expected_rows:,} rows when it was checked, but {rows:,} "
                "when it was read, so it changed during the run. The output is left as it was."
            )

    def _summary(self, stats: Stats) -> dict[str, Any]:
        return super()._summary(stats) | stats.spread()


def reader(source: Input) -> beam.PTransform:
    return _ReadRows(source.files, limit=source.limit, **dataclasses.asdict(source.settings))


def writer(
    args: argparse.Namespace, source: Input, output_format: str, total: int | None
) -> WriteRows:
    write = _WriteRows(
        args.output,
        num_shards=args.num_shards,
        output_format=output_format,
        column_types=column_types_of(source.files, source.settings)
        if output_format == "parquet"
        else None,
        guard_formulas=not args.no_formula_guard,
    )
    write.expected_rows = total
    return write


def run_pipeline(
    read: beam.PTransform,
    step: Step,
    write: WriteRows,
    workspace: Workspace,
    options: PipelineOptions,
) -> dict[str, int] | None:
    """Returns the job's counters, if its runner has them."""
    pipeline = beam.Pipeline(options=options)
    rows, not_to_ask = pipeline | "Read" >> read
    answered, failures = rows | "Generate" >> RunStep(step)
    _ = (
        (answered, failures, not_to_ask)
        | "Write" >> write
        | "Summary" >> beam.Map(workspace.save_summary)
    )
    try:
        return _run_to_end(pipeline)
    except Exception as error:
        raise original_error(error) from error.__cause__


def _run_to_end(pipeline: beam.Pipeline) -> dict[str, int] | None:
    """Returns this library's counters, if the runner has metrics."""
    job = pipeline.run()
    try:
        state = job.wait_until_finish()
    except KeyboardInterrupt:
        with contextlib.suppress(NotImplementedError):
            job.cancel()
        raise
    if state not in (PipelineState.DONE, None):
        raise BeamVLLMError(f"The job ended in the state {state}. See the runner's logs.")
    try:
        found = job.metrics().query(MetricsFilter().with_namespace(NAMESPACE))["counters"]
    except NotImplementedError:
        return None
    counters: collections.Counter[str] = collections.Counter()
    for counter in found:
        counters[counter.key.metric.name] += counter.result
    return counters
