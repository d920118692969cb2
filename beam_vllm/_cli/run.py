"""`beam-vllm run`: checks all that can be checked, and only then runs the job."""

import argparse
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from beam_vllm._answering import choose_grouping
from beam_vllm._cli.batch import BatchRequestBuilder, is_batch
from beam_vllm._cli.console import say
from beam_vllm._cli.estimate import estimate
from beam_vllm._cli.imports import quick_imports
from beam_vllm._cli.preview import preview
from beam_vllm._cli.scan import Checked, Input, check_columns, scan
from beam_vllm._cli.screen import answer_on_screen
from beam_vllm._cli.step import build_step, read_flag_files, request_builder
from beam_vllm._cli.workspace import Workspace
from beam_vllm._client import shut_down
from beam_vllm._filesystems import use_default_options
from beam_vllm._types import ConfigError
from beam_vllm.engines import engine_by_name
from beam_vllm.io import Destination, ReadSettings, find_files

if TYPE_CHECKING:
    from beam_vllm._cli.job import Job


def run(args: argparse.Namespace, beam_words: Sequence[str]) -> bool:
    """Returns whether every row was answered."""
    started = time.monotonic()
    job = _job(args, beam_words)
    is_local = not job or job.is_local
    _check_flags(args, is_local)
    read_flag_files(args)
    workspace = None
    if args.output:
        workspace = Workspace(
            Destination.of(args.output, None, args.num_shards), args.checkpoint_dir
        )
    if args.preview:
        checked = _check_input(args, workspace, glance=True)
        preview(checked.source, checked.builder, args.preview)
        return True

    engine = engine_by_name(args.engine, dict(args.engine_arg))
    if job:
        job.prepare_runner(engine)
    if args.chat_template and is_local:  # On a cluster, it may be a path in the image.
        args.chat_template = find_files([args.chat_template])[0]
    checked = _check_input(args, workspace, glance=not is_local and not args.retry_failed)
    step = build_step(
        args, checked.builder, engine, workspace.checkpoint if workspace else args.checkpoint_dir
    )
    may_choose = is_local and not args.no_group_by_prefix
    if args.group_by_prefix or (may_choose and choose_grouping(step, checked.scan.profile)):
        step = dataclasses.replace(step, group_by_prefix=True)
    with (
        workspace.claimed() if workspace else contextlib.nullcontext(),
        _engine_stopped_after(workspace),
    ):
        if args.estimate:
            return estimate(checked.source, checked.scan, step, args.estimate, args.price_per_hour)
        if job and workspace:
            return job.write_output(checked, step, workspace, started)
        return answer_on_screen(checked.source, step, started)


def _job(args: argparse.Namespace, beam_words: Sequence[str]) -> "Job | None":
    """A try, an estimate and a preview need no pipeline, and so need not wait for Beam's import."""
    if not beam_words and (args.estimate or args.preview or not args.output):
        use_default_options()
        return None
    with quick_imports():
        from beam_vllm._cli.job import Job
    return Job(args, beam_words)


def _check_flags(args: argparse.Namespace, is_local: bool) -> None:
    if not args.input:
        raise ConfigError("--input is missing: give the file of prompts or rows. See --help.")
    if args.price_per_hour is not None and not args.estimate:
        raise ConfigError("--price_per_hour needs --estimate.")
    if args.estimate and (args.retry_failed or not is_local):
        raise ConfigError(
            "--estimate asks a sample on this machine. Remove --runner and --retry_failed."
        )
    needs_output = args.retry_failed or not (args.estimate or (args.limit and is_local))
    if needs_output and not (args.output or args.preview):
        raise ConfigError(
            "--output is missing: give the file for the answers. To try a few rows on the screen, "
            "give --limit; to see their prompts, --preview."
        )
    if args.flatten and (
        args.schema is None or (args.output and Destination.of(args.output).format == "text")
    ):
        raise ConfigError("--flatten needs --schema, and an output that has columns.")


def _check_input(args: argparse.Namespace, workspace: Workspace | None, *, glance: bool) -> Checked:
    builder = request_builder(args)
    given: dict[str, Any] = {
        field.name: getattr(args, field.name, None) for field in dataclasses.fields(ReadSettings)
    }
    settings = ReadSettings(**{**given, "columns": tuple(builder.fields)})
    files = workspace.find_inputs(args.input) if workspace else find_files(args.input)
    source = Input(files, settings, args.limit)
    found = scan(source, builder, glance=glance)
    if args.prompt is None and is_batch(found.first_row):
        return Checked(source, found, BatchRequestBuilder(args, found.first_row))
    check_columns(found, builder)
    return Checked(source, found, builder)


@contextlib.contextmanager
def _engine_stopped_after(workspace: Workspace | None) -> Iterator[None]:
    try:
        try:
            yield
        finally:
            shut_down()
    except BaseException:
        if workspace and workspace.has_saved_answers():
            say(f"The answers so far are in {workspace.checkpoint}. The same command resumes.")
        raise
