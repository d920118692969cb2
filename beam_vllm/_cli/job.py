"""The part of `beam-vllm run` that needs Beam: its options, and the job that writes the output."""

import argparse
import dataclasses
import time
from collections.abc import Sequence

from apache_beam.io.filesystems import FileSystems

from beam_vllm._answering import Step, check_ratio
from beam_vllm._cli import dataflow, flink_spark, pipeline
from beam_vllm._cli.batch import BatchRequestBuilder
from beam_vllm._cli.beam_options import LOCAL_RUNNER, beam_options, runner_name
from beam_vllm._cli.console import say
from beam_vllm._cli.progress import showing_progress
from beam_vllm._cli.report import report
from beam_vllm._cli.retry import ReadForRetry, plan_retry
from beam_vllm._cli.scan import Checked
from beam_vllm._cli.workspace import Workspace
from beam_vllm.engines import Engine

# The same command can cure these, so the checkpoint is kept for it.
_PASSING_FAILURES = {"timeout", "engine_crash", "server_error"}


class Job:
    def __init__(self, args: argparse.Namespace, beam_words: Sequence[str]) -> None:
        self._args, self._options = args, beam_options(beam_words)
        self._runner = runner_name(self._options)
        self.is_local = self._runner == LOCAL_RUNNER
        FileSystems.set_options(self._options)

    def prepare_runner(self, engine: Engine) -> None:
        if self._runner.endswith("DataflowRunner"):
            dataflow.prepare(self._args, engine, self._options)
        flink_spark.prepare(self._runner, engine, self._options)

    def write_output(
        self, checked: Checked, step: Step, workspace: Workspace, started: float
    ) -> bool:
        """Returns whether every row was answered."""
        args, source, found = self._args, checked.source, checked.scan
        output_format = workspace.destination.format
        if isinstance(checked.builder, BatchRequestBuilder) and output_format == "jsonl":
            output_format = "batch"
        read, to_ask = pipeline.reader(source), found.total and found.total - found.unreadable
        if args.retry_failed:
            retry = plan_retry(
                source, found, dataclasses.replace(workspace.destination, format=output_format)
            )
            if not (to_ask := retry.count):
                say(f"No row of {args.output} can be asked again, so it is left as it is.")
                return not found.unreadable
            read = ReadForRetry(retry)
        write = pipeline.writer(args, source, output_format, found.total)
        had_answers = workspace.has_saved_answers()
        with showing_progress(step, to_ask if self.is_local else None) as shown:
            counters = pipeline.run_pipeline(read, shown, write, workspace, self._options)

        summary = workspace.take_summary()
        report(summary, (counters or {}).get("resumed_rows", 0), time.monotonic() - started)
        if args.schema and not args.flatten and output_format in ("csv", "tsv", "parquet"):
            say(
                "Each answer is JSON text in one cell. --flatten gives each of its fields a column."
            )
        if args.max_failure_ratio is not None:
            failed = sum(summary["failed"].values())
            check_ratio((summary["answered"] + failed, failed, ""), args.max_failure_ratio)
        if _PASSING_FAILURES & summary["failed"].keys():
            say(f"{workspace.checkpoint} is kept: the same command asks only for the failed rows.")
        elif reason := had_answers and _why_to_keep(counters):
            say(f"{workspace.checkpoint} is kept: {reason}")
        else:
            workspace.remove_checkpoint()
        return not summary["failed"]


def _why_to_keep(counters: dict[str, int] | None) -> str | None:
    """Only a run that has delivered a saved answer may delete it."""
    if not counters:
        return "this runner does not say whether all its answers were used."
    saved, used = counters.get("saved_answers", 0), counters.get("used_saved_answers", 0)
    if used >= saved:
        return None
    return (
        f"this run used {used:,} of its {saved:,} earlier answers. The others are for "
        f"other rows or settings."
    )
