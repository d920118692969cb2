"""The command's job as a pipeline: Beam's flags, each runner's usual mistakes, and the run."""

import argparse
import collections
import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics.metric import MetricsFilter
from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, StandardOptions
from apache_beam.runners.runner import PipelineState, create_runner

from beam_vllm import engines
from beam_vllm._beam.compat import add_beam_flags, original_error
from beam_vllm._beam.files import ReadRows, write_files
from beam_vllm._beam.metrics import NAMESPACE
from beam_vllm._beam.table_steps import answer_rows
from beam_vllm._cli.flags import Parser, as_flags, build_parser
from beam_vllm._core import (
    FIELDS,
    LOG,
    BeamVLLMError,
    ConfigError,
    Failure,
    Json,
    Record,
    Row,
    did_you_mean,
    is_local,
)
from beam_vllm._io import Input, Stats, Writer
from beam_vllm._tables.chain import Chain, best_of
from beam_vllm._tables.corrections import Items
from beam_vllm._tables.ends.files import FileJob, Source
from beam_vllm._tables.job import TableJob, samples_of
from beam_vllm._tables.memory.workspace import Workspace
from beam_vllm._tables.question.columns import to_record
from beam_vllm._tables.student import Findings
from beam_vllm.engines import Engine

# Beam's default would try to download the Prism runner.
LOCAL_RUNNER = "FnApiRunner"

_RUNNERS = {path.rpartition(".")[2]: path for path in StandardOptions.ALL_KNOWN_RUNNERS} | {
    LOCAL_RUNNER: "apache_beam.runners.portability.fn_api_runner.FnApiRunner",
    "DaskRunner": "apache_beam.runners.dask.dask_runner.DaskRunner",
}
# These learn more flags from their job server, so only it can tell a wrong one.
_RUNNERS_WITH_OWN_FLAGS = ("FlinkRunner", "SparkRunner", "PortableRunner", "PrismRunner")
# Batch bundles are small, and each drains at its end. Other threads keep the engine full meanwhile.
HARNESS_THREADS = 4

_MIN_DISK_GB = 50
_ACCELERATOR_FLAG = (
    '--dataflow_service_options="worker_accelerator=type:nvidia-l4;count:1;'
    'install-nvidia-driver:latest"'
)
_WAYS_TO_INSTALL = ("sdk_container_image", "requirements_file", "extra_packages", "setup_file")
# Flink would end a bundle after 10 s, and each drains the engine at its end.
_FLINK_BUNDLE_MILLISECONDS = 600_000


class _ReadRows(ReadRows):
    spelling = staticmethod(as_flags)


class Launcher:
    def __init__(self, beam_words: Sequence[str]) -> None:
        self._options = _beam_options(beam_words)
        self._runner = _runner_name(self._options)
        self.is_local = self._runner == LOCAL_RUNNER
        # Other flags only say how to reach a bucket.
        self.needs_pipeline = any(word.startswith(("--runner", "--direct")) for word in beam_words)
        FileSystems.set_options(self._options)

    def prepare(self, args: argparse.Namespace, engine: Engine) -> None:
        if self._runner.endswith("DataflowRunner"):
            _prepare_dataflow(args, engine, self._options)
        _prepare_flink_or_spark(self._runner, engine, self._options)

    def run(self, job: TableJob, source: Source, workspace: Workspace, file_job: FileJob) -> Json:
        """Gives the summary, and adds the runner's counters, if it has any, to the job's."""
        pipeline, chain, writer = (
            beam.Pipeline(options=self._options),
            file_job.chain,
            file_job.writer,
        )
        is_converted = source.scan.is_whole and source.files.has_documents  # By the scan.
        if chain.first or source.sample is not None or is_converted:
            rows, settled = _read_on_one_worker(pipeline, file_job)
        else:
            rows, settled = _read(pipeline, source.files, job.settings.answers_per_row)
        # The job checks the share of failures itself, once the output is written.
        may_stop = job.settings.max_failure_ratio is None and not chain.has_answers
        step = job.step if may_stop else replace(job.step, max_failure_ratio=1)
        asked, findings = answer_rows(rows, job, step, "Generate", chain.corrected)
        sides = [] if findings is None else [beam.pvalue.AsSingleton(findings)]
        finish = beam.Map(_finished, chain).with_output_types(Any)
        _ = (
            (asked | "Finish" >> finish, settled | "FinishSettled" >> finish)
            | "Write" >> beam.ptransform_fn(write_files)(writer)
            | "Summary" >> beam.Map(_save_summary, workspace, writer, *sides)
        )
        try:
            job.models[0].counts.update(_run_to_end(pipeline))
        except Exception as error:
            raise original_error(error) from error.__cause__
        summary = workspace.take_summary()
        if found := summary.pop("student"):
            job.models[0].findings = Findings(*found)
        return summary


def _save_summary(
    stats: Stats, workspace: Workspace, writer: Writer, findings: Findings | None = None
) -> None:
    workspace.save_summary(writer.details(stats) | {"student": findings})


def _finished(item: Record | Failure, chain: Chain) -> Record:
    return chain.finished(best_of(to_record(item)))


def _read(pipeline: beam.Pipeline, files: Input, samples: int | None) -> Any:
    """Gives the rows to ask, and the lines that cannot be read."""
    settings = dataclasses.asdict(files.settings)
    both = pipeline | "Read" >> _ReadRows(files.files, limit=files.limit, **settings)
    repeat = beam.FlatMap(samples_of, samples).with_output_types(Any)
    return [one | f"Samples{n}" >> repeat for n, one in enumerate(both)] if samples else both


def _read_on_one_worker(pipeline: beam.Pipeline, file_job: FileJob) -> Any:
    """Gives the rows to ask, and the records of those that the chain's first links settle."""
    read = beam.FlatMap(_before_models, file_job.chain, file_job.items).with_output_types(Any)
    items = pipeline | beam.Impulse() | "Read" >> read
    return (
        items | "ToAsk" >> beam.Filter(lambda item: isinstance(item, Row)),
        items | "Settled" >> beam.Filter(lambda item: isinstance(item, Record)),
    )


def _before_models(_: Any, chain: Chain, items: Items) -> Iterator[Row | Record]:
    return chain.unasked(items())


def _run_to_end(pipeline: beam.Pipeline) -> collections.Counter[str]:
    result = pipeline.run()
    try:
        state = result.wait_until_finish()
    except KeyboardInterrupt:
        with contextlib.suppress(NotImplementedError):
            result.cancel()
        raise
    if state not in (PipelineState.DONE, None):
        raise BeamVLLMError(f"The job ended in the state {state}. See the runner's logs.")
    counts: collections.Counter[str] = collections.Counter()
    with contextlib.suppress(NotImplementedError):
        for one in result.metrics().query(MetricsFilter().with_namespace(NAMESPACE))["counters"]:
            counts[one.key.metric.name] += one.result
    return counts


def _runner_name(options: PipelineOptions) -> str:
    return str(options.view_as(StandardOptions).runner).rpartition(".")[2]


def _beam_options(words: Sequence[str]) -> PipelineOptions:
    chooser = Parser(add_help=False, allow_abbrev=False)
    chooser.add_argument("--runner", default=LOCAL_RUNNER)
    chosen, words = chooser.parse_known_args(words)
    runner = _find_runner(chosen.runner)

    parser = Parser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    add_beam_flags(parser)
    spelling = {name[2:].replace("-", "_"): name for name in parser.flag_names}
    words = [_as_beam_spells(word, spelling) for word in words]
    if unknown := parser.parse_known_args(words, argparse.Namespace())[1]:
        _refuse(unknown, parser.flag_names, runner.endswith(_RUNNERS_WITH_OWN_FLAGS))

    # Workers import this package; the launcher's main module holds nothing that they need.
    options = PipelineOptions([*words, f"--runner={runner}"], save_main_session=False)
    if options.view_as(StandardOptions).streaming:
        raise ConfigError("Remove --streaming: this command reads files, as a batch job.")
    return options


def _as_beam_spells(word: str, spelling: dict[str, str]) -> str:
    name, equals, value = word.partition("=")
    return spelling.get(name[2:], name) + equals + value if word.startswith("--") else word


def _find_runner(name: str) -> str:
    """Also imports the runner, which makes its own flags known."""
    for known, path in _RUNNERS.items():
        if known.lower() in (name.lower(), name.lower() + "runner"):
            name = _RUNNERS[LOCAL_RUNNER] if known == "DirectRunner" else path
    if "." not in name:
        raise ConfigError(f"There is no runner {name!r}.{did_you_mean(name, _RUNNERS)}")
    if not name.endswith("DataflowRunner"):
        try:
            create_runner(name)
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"Cannot load the runner {name}: {error}") from error
    return name


def _refuse(unknown: list[str], beam_flags: list[str], may_be_the_runners: bool) -> None:
    ours = build_parser().flag_names
    flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if not unknown[0].startswith("-"):
        raise ConfigError(
            f"{unknown[0]!r} belongs to no flag. Put quotes around a value that has spaces, and "
            "name files with --input and --output."
        )
    for flag in flags:
        name = flag.lstrip("-")
        if any(name in fields for fields in FIELDS.values()) and f"--{name}" not in ours:
            hint = f"Did you mean --param {name}=VALUE?"
        elif close := difflib.get_close_matches(f"--{name}", ours, n=1, cutoff=0.8):
            hint = f"Did you mean {close[0]}?"
        elif may_be_the_runners:
            continue
        elif close := difflib.get_close_matches(f"--{name}", beam_flags, n=1, cutoff=0.8):
            hint = f"Did you mean {close[0]}?"
        else:
            close = [
                our for our in ours if our.startswith(f"--{name}") or name.startswith(our[2:] + "_")
            ]
            guess = f"Did you mean {close[0]}? " if close else ""
            hint = f"{guess}For a flag of the server, write --server_flag {name}[=VALUE]."
        raise ConfigError(f"There is no flag {flag}. {hint}")


def _prepare_dataflow(args: argparse.Namespace, engine: Engine, options: PipelineOptions) -> None:
    """Opens no file, and reports all mistakes at once."""
    values = options.get_all_options()
    problems = [*_local_paths(args, values), *_worker_problems(engine, values)]
    if problems:
        raise ConfigError("\n  - ".join(["This job would fail on Dataflow:", *problems]))
    if not isinstance(engine, engines.Endpoint) and (values["disk_size_gb"] or 0) < _MIN_DISK_GB:
        LOG.warning(
            "The image and the model may not fit the workers' disks. Set --disk_size_gb to %d or "
            "more.",
            _MIN_DISK_GB,
        )
    debug = options.view_as(DebugOptions)
    if debug.number_of_worker_harness_threads is None:
        debug.number_of_worker_harness_threads = HARNESS_THREADS


def _local_paths(args: argparse.Namespace, values: dict[str, Any]) -> Iterator[str]:
    shared = [
        *(("input", path) for path in args.input),
        ("output", args.output),
        # A template that starts with a column may be remote, and an absolute one in the image.
        *(("image", path) for path in args.image or () if not path.startswith(("{", "/"))),
        ("checkpoint_dir", args.checkpoint_dir),
        *((flag, values[flag]) for flag in ("temp_location", "staging_location")),
    ]
    for flag, path in shared:
        if path and is_local(path):
            yield f"--{flag} {path} is on this machine, which workers cannot reach. Use gs://."
    for flag in ("model", "adapter", "chat_template"):
        path = getattr(args, flag)
        if not path or not os.path.exists(path):
            continue
        if os.path.isabs(path):
            LOG.warning("--%s %s must also exist in the container image.", flag, path)
        else:
            yield (
                f"--{flag} {path} is on this machine, which workers cannot reach. Give a "
                "remote name, or an absolute path in the container image."
            )


def _worker_problems(engine: Engine, values: dict[str, Any]) -> Iterator[str]:
    if isinstance(engine, engines.Endpoint):
        if urlsplit(engine.base_url).hostname in ("localhost", "127.0.0.1", "::1"):
            yield f"--engine {engine.base_url} is on this machine, which workers cannot reach."
        if not any(values[flag] for flag in _WAYS_TO_INSTALL):
            yield "Workers need this package. Set --sdk_container_image or --requirements_file."
        return
    if not values["sdk_container_image"]:
        yield "Beam's default image has no engine. Build one, and set --sdk_container_image."
    requests = [
        *(values["dataflow_service_options"] or ()),
        *(values["experiments"] or ()),
        *(values["resource_hints"] or ()),
    ]
    accelerators = [request for request in requests if "accelerator=" in request]
    may_run_on_cpus = isinstance(engine, engines.LlamaCpp | engines.Command)
    if not accelerators and not may_run_on_cpus:
        yield f"Workers would have no GPU. Add {_ACCELERATOR_FLAG}."
    if any("type:nvidia" in one and "install-nvidia-driver" not in one for one in accelerators):
        yield f"Workers would have no GPU driver. Write {_ACCELERATOR_FLAG}, with its quotes."
    if values["resource_hints"] and any("worker_accelerator=" in one for one in accelerators):
        yield "Resource hints cannot be combined with worker_accelerator. Remove one of them."


class _FlinkBundleOptions(PipelineOptions):
    """The flag is the job server's own. Beam's Python options do not declare it."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--max_bundle_time_mills", type=int)


def _prepare_flink_or_spark(runner: str, engine: Engine, options: PipelineOptions) -> None:
    bundles = options.view_as(_FlinkBundleOptions)
    if runner.endswith("FlinkRunner") and bundles.max_bundle_time_mills is None:
        bundles.max_bundle_time_mills = _FLINK_BUNDLE_MILLISECONDS
    if isinstance(engine, engines.Endpoint) or not runner.endswith(("FlinkRunner", "SparkRunner")):
        return
    values = options.get_all_options()
    master = values["flink_master" if runner.endswith("FlinkRunner") else "spark_master_url"]
    # For a cluster of its own on this machine, Beam runs the work in this process.
    is_embedded = re.fullmatch(r"\[local\]|\[auto\]|local(\[.+\])?", master)
    if values["environment_type"] == "DOCKER":
        LOG.warning("Beam starts its containers without GPUs, unless Docker's default gives them.")
    elif not (values["environment_type"] or is_embedded):
        raise ConfigError(
            f"{runner} would run each worker in a Docker container, with no GPU and no engine. Add "
            "--environment_type PROCESS or EXTERNAL, with its --environment_config."
        )
