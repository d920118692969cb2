"""`beam-vllm run`: checks all that can be checked, and only then runs the job."""

import argparse
import contextlib
import functools
import gc
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from beam_vllm._cli.console import STATUS, say, showing_progress
from beam_vllm._cli.screen import preview, report, show_estimate, show_rows
from beam_vllm._cli.settings import (
    make_job,
    read_flag_texts,
    read_settings,
    table_settings,
    task_of,
)
from beam_vllm._client import shut_down
from beam_vllm._core import LOG, ConfigError, Failure, Json, Readers, Row, find_files, fold
from beam_vllm._io import Destination, Input, Stats
from beam_vllm._tables.corrections import Corrections
from beam_vllm._tables.ends.files import FileJob, Source, WriteOptions
from beam_vllm._tables.ends.scan import Scan, random_sample
from beam_vllm._tables.estimate import Estimate
from beam_vllm._tables.job import Sink, TableJob
from beam_vllm._tables.memory.spelled_folders import SpelledFolders
from beam_vllm._tables.memory.workspace import Workspace, find_inputs, make_private_folder
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm.engines import engine_by_name

if TYPE_CHECKING:
    from beam_vllm._cli.pipeline import Launcher

_MANY_ROWS = 100_000
# Beam imports these where it finds them, which is slow, for features that we do not use.
_UNUSED_BY_US = ("torch", "pandas", "bson")


def run(args: argparse.Namespace, beam_words: Sequence[str]) -> bool:
    """Returns whether every row was answered."""
    started = time.monotonic()
    launcher = _launcher(beam_words)
    is_local = not launcher or launcher.is_local
    _check_flags(args, is_local, bool(launcher and launcher.needs_pipeline))
    read_flag_texts(args)
    settings, workspace = table_settings(args), None
    if args.output:
        destination = Destination.of(args.output, None, args.num_shards)
        workspace = Workspace(destination, args.checkpoint_dir, args.overwrite)
        settings = replace(settings, checkpoint_dir=workspace.checkpoint)
    engine = engine_by_name(args.engine, dict(args.engine_arg))
    if launcher and not args.preview:
        launcher.prepare(args, engine)
    if args.chat_template and is_local:  # On a cluster, it may be a path in the image.
        args.chat_template = find_files([args.chat_template])[0]

    source = _source(args, RequestBuilder(task_of(args), settings), workspace, is_local)
    if workspace and source.scan.is_batch and workspace.destination.format == "jsonl":
        workspace.destination = replace(workspace.destination, format="batch")
    tables = find_files([*(args.examples or ()), *(args.corrections or ())])
    tables += [workspace.corrections_path] if workspace else []
    readers = Readers.of([*source.files.files, *tables])
    job = make_job(args, settings, engine, source.scan, _sink(args, workspace, readers))
    if args.preview:
        preview(source.items(), job, args.preview)
        return True

    with (
        workspace.claimed(readers) if workspace else contextlib.nullcontext(),
        _engine_stopped_after(workspace),
    ):
        if args.checkpoint_dir and job.step.checkpoint_dir:
            make_private_folder(job.step.checkpoint_dir, readers)
        source.folders.save()
        if args.estimate:
            job.check_failures(_estimate(args, job, source, workspace))
            return True
        if workspace:
            summary = _write(args, job, source, workspace, launcher)
        else:
            summary = _show(args, job, source)
    report(summary, job, time.monotonic() - started)
    job.check_failures(summary)
    return not summary["failed"]


def _launcher(beam_words: Sequence[str]) -> "Launcher | None":
    """Beam takes seconds to import, so only its own flags bring it in."""
    if not beam_words:
        return None
    with _quick_imports():
        from beam_vllm._cli.pipeline import Launcher
    return Launcher(beam_words)


def _check_flags(args: argparse.Namespace, is_local: bool, needs_pipeline: bool) -> None:
    if not args.input:
        raise ConfigError("--input is missing: give the file of prompts or rows. See --help.")
    if args.price_per_hour is not None and not args.estimate:
        raise ConfigError("--price_per_hour needs --estimate.")
    if args.estimate and (args.retry_failed or not is_local):
        raise ConfigError(
            "--estimate asks a sample on this machine. Remove --runner and --retry_failed."
        )
    if args.fallback_model and needs_pipeline:
        raise ConfigError(
            "--fallback_model needs one machine and no runner. On a cluster, run the job, and then "
            "again with --retry_failed and the other --model."
        )
    if args.fallback_model and args.adapter:
        raise ConfigError("An --adapter fits one model. Use --retry_failed for the second model.")
    if args.sample_seed is not None and not args.sample:
        raise ConfigError("--sample_seed needs --sample.")
    if args.all_rows and args.output and Destination.of(args.output).format == "text":
        raise ConfigError("--all_rows needs an output with columns, such as .xlsx or .csv.")
    if args.preview and args.program:
        raise ConfigError("A program makes its prompts as it runs. Try it with --limit.")
    needs_output = args.retry_failed or not (
        args.estimate or ((args.limit or args.sample) and is_local)
    )
    if needs_output and not (args.output or args.preview):
        raise ConfigError(
            "--output is missing: give the file for the answers. To try a few rows on the screen, "
            "give --limit or --sample; to see their prompts, --preview."
        )


def _source(
    args: argparse.Namespace, builder: RequestBuilder, workspace: Workspace | None, is_local: bool
) -> Source:
    settings = replace(read_settings(args), columns=tuple(builder.fields))
    paths = workspace.find_inputs(args.input) if workspace else find_inputs(args.input)
    files, sample, total = Input(paths, settings, args.limit), None, 0
    if args.sample:
        with STATUS.showing(lambda: "Drawing the sample"):
            sample, total = random_sample(files.items(), args.sample, args.sample_seed or 0)
    # A cluster's input may be huge, so it is read here only if earlier answers must be matched.
    has_links = args.retry_failed or args.corrections or (workspace and workspace.has_links)
    is_whole = bool(args.sample or (not args.preview and (is_local or has_links)))
    checkpoint = args.checkpoint_dir and os.path.expanduser(args.checkpoint_dir)
    folders = workspace.spelled_folders(files) if workspace else SpelledFolders(files, checkpoint)
    scan = Scan(builder, is_whole=is_whole, first_paths=folders.first_paths)
    source = Source(files, scan, folders, sample, 0 if args.limit else total)
    _read_into(scan, source.items() if scan.is_whole else files.head(), files.files)
    for path in files.files if scan.is_whole and not source.is_part else ():
        if path not in scan.columns:
            LOG.warning("%s has no rows that can be read.", path)
    return source


def _read_into(scan: Scan, items: Iterable[Row | Failure], files: list[str]) -> None:
    is_announced = STATUS.is_visible

    def describe() -> str:
        nonlocal is_announced
        if scan.total >= _MANY_ROWS and not is_announced:
            is_announced = True
            LOG.info("Checking every row of the input before the engine starts.")
        return f"Checking the input: {scan.total:,} rows"

    with STATUS.showing(describe):
        scan.read(items)
    if (row := scan.first_row) is None:
        if scan.first_problem:
            raise ConfigError(f"No row of the input can be read. {scan.first_problem}.")
        raise ConfigError(f"There are no rows in {', '.join(files[:3])}.")
    if not (scan.builder.prompt or scan.builder.is_for_program):
        _check_default_column(row)


def _check_default_column(row: Row) -> None:
    if row.get("prompt") and row.get("messages"):
        raise ConfigError(
            f"{row.file} has both a prompt and a messages column. Choose with "
            '--prompt "{prompt}" or --prompt "{messages}".'
        )
    if len(row) == 1 and fold(name := next(iter(row))) not in ("prompt", "messages", "column1"):
        LOG.info(
            f"The prompts are the only column of {row.file}. If {name!r} is a row and not that "
            "column's name, set --header_line 0."
        )


def _sink(args: argparse.Namespace, workspace: Workspace | None, readers: Readers) -> Sink:
    if not workspace:
        return Sink(saved_since=time.time() if args.fresh else 0, readers=readers)
    since = workspace.fresh_since() if args.fresh else 0
    return Sink(workspace.destination.format, workspace.output_id, since, readers)


def _estimate(
    args: argparse.Namespace, job: TableJob, source: Source, workspace: Workspace | None
) -> Json:
    if workspace and args.fresh:
        workspace.begin_fresh(job.step.saved_since)
    with STATUS.showing(lambda: "Reading the sample"):
        estimate = Estimate(job, source.items(), source.scan, args.estimate)
    with showing_progress(job.models[0].counts, len(estimate)):
        stats = estimate.ask()
    show_estimate(estimate.lines(args.price_per_hour), stats, job)
    return stats.summary()


def _show(args: argparse.Namespace, job: TableJob, source: Source) -> Json:
    """Prints the rows of a try that has no output."""
    items, chain = source.for_job(job), job.chain()
    if args.corrections:
        settled = Corrections(args.corrections, job, source.scan, items, is_whole=False)
        chain = job.chain(corrections=settled)
    readable = job.rows_for(source.scan.total - source.scan.unreadable)
    with showing_progress(job.models[0].counts, readable):
        records = chain.collect(items())
    stats = Stats.of(records, job.columns.layout)
    show_rows(records, stats)
    return stats.details()


def _write(
    args: argparse.Namespace,
    job: TableJob,
    source: Source,
    workspace: Workspace,
    launcher: "Launcher | None",
) -> Json:
    options = WriteOptions(
        retry_failed=args.retry_failed,
        fresh=args.fresh,
        all_rows=args.all_rows or bool(args.sample),
        guard_formulas=not args.no_formula_guard,
        corrections=find_files(args.corrections or ()),
        is_local=not launcher or launcher.is_local,
    )
    with STATUS.showing(lambda: "Looking for earlier answers"):
        file_job = FileJob(job, source, workspace, options)
    if launcher and launcher.needs_pipeline:
        return file_job.run(functools.partial(launcher.run, job, source, workspace))
    with showing_progress(job.models[0].counts, file_job.to_ask):
        return file_job.run()


@contextlib.contextmanager
def _engine_stopped_after(workspace: Workspace | None) -> Iterator[None]:
    try:
        try:
            yield
        finally:
            shut_down()
    except BaseException as error:
        if workspace and not isinstance(error, ConfigError) and workspace.parts():
            say(f"The answers so far are in {workspace.checkpoint}. The same command resumes.")
        raise


@contextlib.contextmanager
def _quick_imports() -> Iterator[None]:
    hidden = [name for name in _UNUSED_BY_US if name not in sys.modules]
    is_first_import = "apache_beam" not in sys.modules
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # Imported modules are never garbage, and going through them takes seconds.
    try:
        yield
    finally:
        if is_first_import:
            gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
