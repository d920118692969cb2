"""Sends a job to one of Beam's runners: Beam's own flags, and each runner's usual mistakes."""

import argparse
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, StandardOptions
from apache_beam.runners.runner import create_runner

from beam_vllm import engines
from beam_vllm._beam.compat import add_beam_flags
from beam_vllm._beam.file_job import run_in_pipeline
from beam_vllm._core import FIELDS, LOG, ConfigError, did_you_mean, is_local, set_to, setting
from beam_vllm._jobs import readers
from beam_vllm._jobs.job import Job, OtherKey
from beam_vllm._jobs.keys import KEYS, NEGATIONS
from beam_vllm._jobs.parser import Parser
from beam_vllm._jobs.spelling import KEY_NAMES
from beam_vllm._tables.ends.files import FileSink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.report import Report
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


class Launcher:
    """Reads those of a job's keys and flags that are Beam's, and refuses any that nobody has.

    Attributes:
        is_local: Whether the job runs on this machine.
        needs_pipeline: Whether it runs as a pipeline. Other flags only say how to reach a bucket.
    """

    def __init__(self, job: Job) -> None:
        self._options = _beam_options(job.other_keys, job.beam_words)
        self._runner = _runner_name(self._options)
        self.is_local = self._runner == LOCAL_RUNNER
        given = [f"--{name}" for name, key in job.other_keys.items() if key.value is not None]
        words = [*given, *job.beam_words]
        self.needs_pipeline = any(word.startswith(("--runner", "--direct")) for word in words)
        FileSystems.set_options(self._options)

    def prepare(self, job: Job, engine: Engine) -> None:
        """Refuses what would fail on the runner, and sets the options that it needs."""
        if self._runner.endswith("DataflowRunner"):
            _prepare_dataflow(job, engine, self._options)
        _prepare_flink_or_spark(self._runner, engine, self._options)

    def run(self, plan: Plan, source: Source, sink: FileSink, *, began: float) -> Report:
        return run_in_pipeline(plan, source, sink, self._options, began=began)


def _runner_name(options: PipelineOptions) -> str:
    return str(options.view_as(StandardOptions).runner).rpartition(".")[2]


def _beam_options(keys: Mapping[str, OtherKey], words: Sequence[str]) -> PipelineOptions:
    """Returns Beam's options from a job's keys, and from a command's words, which win."""
    given = keys["runner"].value if "runner" in keys else None
    chooser = Parser(add_help=False, allow_abbrev=False)
    chooser.add_argument("--runner", default=str(given or LOCAL_RUNNER))
    chosen, words = chooser.parse_known_args(words)
    runner = _find_runner(chosen.runner)

    parser = Parser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    add_beam_flags(parser)
    spelling = {name[2:].replace("-", "_"): name for name in parser.flag_names}
    may_be_the_runners = runner.endswith(_RUNNERS_WITH_OWN_FLAGS)
    flagged = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
    words = [_as_beam_spells(word, spelling) for word in words]
    if unknown := parser.parse_known_args(words, argparse.Namespace())[1]:
        _refuse_words(unknown, [*spelling], may_be_the_runners)
    for name, (value, place) in keys.items():
        if name not in spelling and (hint := _hint(name, [*spelling], may_be_the_runners, place)):
            raise ConfigError(
                f"{place + ': there' if place else 'There'} is no key {name!r}. {hint}"
            )
        if name not in (*flagged, "runner"):
            words = [*_words_for(spelling.get(name, f"--{name}"), value, parser), *words]
    parser.parse_known_args(words, argparse.Namespace())  # This checks the keys' values.

    # Workers import this package; the launcher's main module holds nothing that they need.
    options = PipelineOptions([*words, f"--runner={runner}"], save_main_session=False)
    if options.view_as(StandardOptions).streaming:
        raise ConfigError("Remove --streaming: this command reads files, as a batch job.")
    return options


def _words_for(flag: str, value: Any, parser: Parser) -> list[str]:
    """Returns the words that give one of Beam's flags a key's value."""
    if value is None:
        return []
    if parser.is_switch(flag):
        try:
            is_on = readers.switch(value)
        except ValueError as error:
            raise ConfigError(f"{flag[2:]}: {error}.") from None
        off = f"--no_{flag[2:]}"
        return [flag] if is_on else [off] * (off in parser.flag_names)
    values = readers.as_text(list(value) if isinstance(value, list | tuple) else [value])
    return [f"{flag}={json.dumps(one) if isinstance(one, dict | bool) else one}" for one in values]


def _as_beam_spells(word: str, spelling: dict[str, str]) -> str:
    name, equals, value = word.partition("=")
    return spelling.get(name[2:], name) + equals + value if word.startswith("--") else word


def _find_runner(name: str) -> str:
    """Returns a runner's full name, and imports it, which makes its own flags known."""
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


def _refuse_words(unknown: list[str], beam_names: list[str], may_be_the_runners: bool) -> None:
    if not unknown[0].startswith("-"):
        is_job_file = unknown[0].endswith((".yaml", ".yml"))
        raise ConfigError(
            f"{unknown[0]!r} belongs to no flag. "
            + (
                "A job file comes first, as in: beam-vllm run JOB.yaml --limit 3"
                if is_job_file
                else "Put quotes around a value that has spaces, and name files with --input and "
                "--output."
            )
        )
    for flag in (word.partition("=")[0] for word in unknown if word.startswith("-")):
        if hint := _hint(flag.lstrip("-"), beam_names, may_be_the_runners):
            raise ConfigError(f"There is no flag {flag}. {hint}")


def _hint(name: str, beam_names: list[str], may_be_the_runners: bool, file: str = "") -> str | None:
    """Says what an unknown name may have meant, or returns None if only the runner can know it.

    A name from a `file` is answered with a key as that file would have it.
    """
    ours, show = [*KEYS, *NEGATIONS], repr if file else setting

    def nearest(names: list[str]) -> list[str]:
        return difflib.get_close_matches(name, names, n=1, cutoff=0.75)

    if name in KEY_NAMES:
        return f"Did you mean {show(KEY_NAMES[name])}?"
    if any(name in fields for fields in FIELDS.values()):
        pair = f"param: {{{name}: VALUE}}" if file else set_to("param", "VALUE", name)
        return f"Did you mean {pair}?"
    if close := nearest(ours):
        return f"Did you mean {show(close[0])}?"
    if may_be_the_runners:
        return None
    if close := nearest(beam_names):
        return f"Did you mean {show(close[0])}?"
    close = [our for our in ours if our.startswith(name) or name.startswith(our + "_")]
    guess = f"Did you mean {show(close[0])}? " if close else ""
    pair = f"server_flag: {{{name}: VALUE}}" if file else set_to("server_flag", "VALUE", name)
    return f"{guess}For a flag of the server, write {pair}."


def _prepare_dataflow(job: Job, engine: Engine, options: PipelineOptions) -> None:
    """Reports all of a job's mistakes at once, before any file is opened."""
    values = options.get_all_options()
    problems = [*_local_paths(job, values), *_worker_problems(engine, values)]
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


def _local_paths(job: Job, values: dict[str, Any]) -> Iterator[str]:
    inputs = job.input if isinstance(job.input, list) else ()
    shared = [
        *(("input", path) for path in inputs if isinstance(path, str)),
        ("output", job.output),
        # A template that starts with a column may be remote, and an absolute one in the image.
        *(("image", path) for path in job.image or () if not path.startswith(("{", "/"))),
        ("checkpoint_dir", job.checkpoint_dir),
        *((flag, values[flag]) for flag in ("temp_location", "staging_location")),
    ]
    for flag, path in shared:
        if path and is_local(path):
            yield f"--{flag} {path} is on this machine, which workers cannot reach. Use gs://."
    for flag in ("model", "adapter", "chat_template"):
        path = getattr(job, flag)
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
