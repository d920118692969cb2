"""`run_job`: checks all that can be checked of a job, and only then runs it."""

import functools
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from beam_vllm._core import (
    ConfigError,
    Readers,
    Spelling,
    dropped_interrupts_resent,
    errors_spelled,
    find_files,
    set_to,
    setting,
    shows_keywords,
)
from beam_vllm._io import Destination, Input
from beam_vllm._jobs.description import describe_job
from beam_vllm._jobs.job import Job
from beam_vllm._jobs.keys import JobKeys
from beam_vllm._jobs.settings import engine_of, models_of, read_settings, table_settings, task_of
from beam_vllm._jobs.spelling import as_job_keyword
from beam_vllm._tables.display import Display
from beam_vllm._tables.ends.files import FileSink
from beam_vllm._tables.ends.sink import Sink
from beam_vllm._tables.ends.source import Selection, Source
from beam_vllm._tables.estimate import estimate
from beam_vllm._tables.local import run_plan
from beam_vllm._tables.memory.spelled_folders import SpelledFolders
from beam_vllm._tables.memory.workspace import Workspace, find_inputs
from beam_vllm._tables.plan import Plan, build_plan, first_builder
from beam_vllm._tables.preview import preview
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.report import Report
from beam_vllm._tables.run import run_resumably
from beam_vllm._tables.values.frames import with_named_index
from beam_vllm._tables.values.given_tables import tables_in

if TYPE_CHECKING:
    from beam_vllm._jobs.launcher import Launcher


@shows_keywords
@dropped_interrupts_resent()
def run_job(path: str | os.PathLike[str] | None = None, **keys: Unpack[JobKeys]) -> Report:
    """Does what `beam-vllm run` does, and returns the report in place of printing it.

    Example:
        report = run_job("triage.yaml", sample=200, output="sample.xlsx")
        run_job(model="Qwen/Qwen3-8B", input=tickets, prompt="Sum up: {ticket}", estimate=True)

    Args:
        path: A job file, whose keys are the command's flags. Its paths are relative to it.
        **keys: More such keys, which win over the file's. None takes one of the file's away.
            `input` may be a DataFrame. With no `output`, the answers are the report's `table`.
    """
    with errors_spelled(as_job_keyword):
        if not isinstance(path, str | os.PathLike | None):
            raise ConfigError("run_job takes a job file's path first. Give a table as input=.")
        job = describe_job(None if path is None else os.fspath(path), keys)
        return run_described(job, as_job_keyword, Display())


def run_described(job: Job, spelling: Spelling, display: Display) -> Report:
    """Previews, estimates or runs a job, as its keys say."""
    began, launcher = time.monotonic(), _launcher(job)
    is_local = not launcher or launcher.is_local
    _check_keys(job, is_local)
    settings, engine, workspace = table_settings(job), engine_of(job), None
    if job.output:
        destination = Destination.of(job.output, None, job.num_shards or 1)
        workspace = Workspace(destination, job.checkpoint_dir, bool(job.overwrite))
        settings = replace(settings, checkpoint_dir=workspace.checkpoint)
    if launcher and not job.preview:
        launcher.prepare(job, engine)
    if job.chat_template and is_local:  # On a cluster, it may be a path in the image.
        job.chat_template = find_files([job.chat_template])[0]

    source = _source(job, first_builder(task_of(job), settings), workspace, is_local, display)
    if workspace and source.scan.is_batch and workspace.destination.format == "jsonl":
        workspace.destination = replace(workspace.destination, format="batch")
    models = models_of(job, engine, source.scan)
    settings = replace(settings, embedder=models.embedder, ocr_model=models.ocr_model)
    corrections = find_files(job.corrections) if _are_paths(job.corrections) else job.corrections
    build = functools.partial(
        build_plan,
        models.first,
        spelling=spelling,
        source=source,
        fallback=models.fallback,
        corrections=corrections,
        batch=models.batch,
        has_model_files=is_local,
    )
    if job.preview:
        return preview(build(settings), source.read(), job.preview)

    def run_with(settings: TableSettings) -> Report:
        with _sink(job, source, workspace) as sink:
            with display.activity(lambda: "Checking the job"):
                plan: Plan = build(settings, sink=sink)
            if job.estimate:
                return estimate(plan, source, sink, display, job.estimate, job.price_per_hour)
            if isinstance(sink, FileSink) and launcher and launcher.needs_pipeline:
                return launcher.run(plan, source, sink, began=began)
            return run_plan(plan, source.read(), source.size, sink, display, began=began)

    is_in_memory = not (source.files or job.estimate)
    return run_resumably(models.first, settings, run_with) if is_in_memory else run_with(settings)


def _launcher(job: Job) -> "Launcher | None":
    if not job.needs_beam:
        return None
    # Beam takes seconds to import, so only a key that may be Beam's brings it in.
    from beam_vllm._jobs.launcher import Launcher

    return Launcher(job)


def _are_paths(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, str) for one in value)


def _check_keys(job: Job, is_local: bool) -> None:
    """Refuses the keys that are missing, or that make no sense together."""
    if job.input is None or (_are_paths(job.input) and not job.input):
        raise ConfigError(f"{setting('input')} is missing: give the file of prompts or rows.")
    for name, needed in (("price_per_hour", "estimate"), ("sample_seed", "sample")):
        # A job file may hold these for the runs that need them.
        if job.given({name} - job.from_file) and not job.given([needed]):
            raise ConfigError(f"{setting(name)} needs {setting(needed)}.")
    if job.estimate and (job.retry_failed or not is_local):
        raise ConfigError(
            f"{setting('estimate')} asks a sample on this machine. Remove {setting('runner')} and "
            f"{setting('retry_failed')}."
        )
    if job.fallback_model and job.adapter:
        raise ConfigError(
            f"An {setting('adapter')} fits one model. Use {set_to('retry_failed', True)} for the "
            "second model."
        )
    if job.all_rows and job.output and Destination.of(job.output).format == "text":
        raise ConfigError(
            f"{setting('all_rows')} needs an output with columns, such as .xlsx or .csv."
        )
    if job.preview and job.program:
        raise ConfigError(
            f"A program makes its prompts as it runs. Try it with {setting('limit')}."
        )
    is_small = job.limit or job.sample or not _are_paths(job.input)
    needs_output = job.retry_failed or not (job.estimate or (is_small and is_local))
    if needs_output and not (job.output or job.preview):
        raise ConfigError(
            f"{setting('output')} is missing: give the file for the answers. To try a few rows, "
            f"give {setting('limit')} or {setting('sample')}. To see their prompts, give "
            f"{set_to('preview', True)}."
        )


def _source(
    job: Job, builder: RequestBuilder, workspace: Workspace | None, is_local: bool, display: Display
) -> Source:
    selection = Selection(job.limit, job.sample, job.sample_seed or 0)
    if not _are_paths(job.input):
        table = with_named_index(job.input) if workspace else job.input
        source = Source.of_table(table, builder, selection)
        if not source.size:
            raise ConfigError(f"There are no rows in {setting('input')}.")
        return replace(source, read_settings=read_settings(job))
    find = workspace.find_inputs if workspace else find_inputs
    paths = find(job.input, [job.path] if job.path else [])
    files = Input(paths, replace(read_settings(job), columns=tuple(builder.fields)), job.limit)
    checkpoint = job.checkpoint_dir and os.path.expanduser(job.checkpoint_dir)
    folders = workspace.spelled_folders(files) if workspace else SpelledFolders(files, checkpoint)
    # A cluster's input may be huge, so it is read here only if earlier answers must be matched.
    needs_matching = (
        job.retry_failed or job.corrections is not None or (workspace and workspace.needs_matching)
    )
    scans_all = bool(not job.preview and (is_local or needs_matching))
    return Source.of_files(
        files, folders, read_settings(job), builder, selection, display, scans_all=scans_all
    )


def _sink(job: Job, source: Source, workspace: Workspace | None) -> Sink:
    given = [job.examples, job.corrections]
    given += [own.get("examples") for own in (job.questions or {}).values()]
    tables = (table for one in given for table, _ in tables_in(one, ""))
    paths = find_files([os.fspath(one) for one in tables if isinstance(one, str | os.PathLike)])
    paths += [workspace.corrections_path] if workspace else []
    readers = Readers.of([*(source.files.files if source.files else ()), *paths])
    if job.estimate or not workspace:
        return Sink(source, workspace, readers, fresh=bool(job.fresh))
    return FileSink(
        source,
        workspace,
        readers,
        fresh=bool(job.fresh),
        retry_failed=bool(job.retry_failed),
        all_rows=bool(job.sample or (job.questions if job.all_rows is None else job.all_rows)),
        guard_formulas=job.formula_guard is not False,
    )
