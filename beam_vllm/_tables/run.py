"""`run`: the table job over rows in memory."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from tqdm.auto import tqdm

from beam_vllm._core import LOG, RowError, dropped_interrupts_resent, is_local
from beam_vllm._io import Stats
from beam_vllm._server import starting_activity
from beam_vllm._tables.corrections import Corrections, unmarked_warning
from beam_vllm._tables.ends.scan import Scan
from beam_vllm._tables.job import TableJob, with_samples
from beam_vllm._tables.question.columns import STUDENT
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.settings import TableSettings, takes_table_settings
from beam_vllm._tables.values.frames import is_frame, rows_of, with_answers
from beam_vllm._tasks import ModelSpec, digest, model_named


@takes_table_settings
@dropped_interrupts_resent()
def run(
    rows: Any, handler: Any, *, fallback: Any = None, corrections: Any = None, **settings: Any
) -> Any:
    """Asks a model about each row, and returns the rows with their answers, in input order.

    A failed row stays in its place, with `error_kind` and `error`. After an interrupt or an error,
    the same call resumes: in this process, or with a `checkpoint_dir` in any.

    Args:
        rows: Texts, dicts or `Request`s, a pandas or Polars DataFrame, an Arrow table or a Hugging
            Face dataset. A DataFrame gives one of its own kind, and the others a list of dicts.
        handler: A chat model's name or folder, or one of this library's model handlers.
        fallback: A second model or handler, which is asked about the failed and unsure rows.
        corrections: A table of answers that a person settled: a path, a DataFrame or a list of
            dicts. They win over the model's. In a list of such tables, a later one wins.
    """
    model, given = model_named(handler, "run"), TableSettings.of("run", settings)
    table, scan = rows_of(rows), Scan(RequestBuilder(model.task_class.name, given))
    scan.read(table)
    own_folder = None if given.checkpoint_dir is not None else _folder_for(model)
    job = TableJob(
        model,
        replace(given, checkpoint_dir=own_folder) if own_folder else given,
        scan=scan,
        fallback=None if fallback is None else model_named(fallback, "fallback", like=model),
    )
    if (folder := job.step.checkpoint_dir) and is_local(folder):
        # Nothing says who else may read rows that are in memory, so a new folder is private.
        with contextlib.suppress(OSError):  # It exists, or else the first save says what is wrong.
            os.makedirs(folder, 0o700)
    items = list(with_samples(table, given.answers_per_row))
    chain, to_ask = job.chain(), len(items)
    if corrections is not None:
        settled = Corrections(corrections, job, scan, items.copy)
        chain = job.chain(corrections=settled)
        to_ask -= len(settled.whole)
    with _kept_until_finished(own_folder, job) if own_folder else contextlib.nullcontext():
        with _progress_bar(job.models[0].counts, to_ask):
            records = chain.collect(items)
        stats = Stats.of(records, job.columns.layout)
        if findings := job.models[0].findings:
            print(*findings.lines(stats.sources[STUDENT], stats.rows), sep="\n", file=sys.stderr)
        if count := stats.totals["unmarked_changes"]:
            LOG.warning(unmarked_warning(count))
        stats.all_rows = is_frame(rows) or bool(stats.first_problems)
        result = with_answers(rows, records, stats, job.rows_for(1), job.about_answers())
        try:
            job.check_failures(stats.summary())
        except RowError as error:
            error.result = result
            raise
    return result


@functools.cache
def _private_folder(_process: int) -> tempfile.TemporaryDirectory[str]:
    """Only its owner can open it, and it goes when the process does."""
    return tempfile.TemporaryDirectory(prefix="beam-vllm-answers-", ignore_cleanup_errors=True)


def _folder_for(model: ModelSpec) -> str:
    """Where a call with no `checkpoint_dir` saves its answers, in case it is interrupted."""
    recipe = hashlib.sha256(cloudpickle.dumps(model.engine)).hexdigest()
    return os.path.join(_private_folder(os.getpid()).name, digest([recipe, model.settings.model]))


@contextlib.contextmanager
def _kept_until_finished(folder: str, job: TableJob) -> Iterator[None]:
    """A finished call's answers go, so that the next one samples anew. Another call's stay."""
    earlier = {*Path(folder).rglob("answers-*")}
    yield
    passes = [model.counts for model in job.models]
    is_all_used = all(counts["used_saved_answers"] >= counts["saved_answers"] for counts in passes)
    for part in {*Path(folder).rglob("answers-*")} - (set() if is_all_used else earlier):
        part.unlink(missing_ok=True)


@contextlib.contextmanager
def _progress_bar(counts: Mapping[str, int], total: int) -> Iterator[None]:
    def refresh() -> None:
        activity = not done.is_set() and starting_activity()
        bar.set_postfix_str(f"the engine is {activity}" if activity else "")
        bar.update(counts["rows"] + counts["unasked_rows"] - bar.n)

    def keep_refreshing() -> None:
        while not done.wait(0.25 if is_watched else 30):  # A log keeps every state of the bar.
            refresh()

    is_watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    done, thread = threading.Event(), threading.Thread(target=keep_refreshing, daemon=True)
    with tqdm(total=total, unit="row") as bar:
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            refresh()
