"""`run`: the table job over rows in memory."""

import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar, Unpack, overload

import cloudpickle

from beam_vllm._core import LOG, RowError, dropped_interrupts_resent, spell
from beam_vllm._tables.corrections import unmarked_warning
from beam_vllm._tables.display import Display
from beam_vllm._tables.ends.sink import Sink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.local import run_plan
from beam_vllm._tables.plan import build_plan, first_builder
from beam_vllm._tables.question.settings import TableKeywords, TableSettings, takes_table_settings
from beam_vllm._tables.report import Report
from beam_vllm._tasks import ModelLike, ModelSpec, digest, model_named


class DataFrame(Protocol):
    """A DataFrame of pandas or Polars, neither of which this library imports."""

    @property
    def columns(self) -> Any: ...

    @property
    def dtypes(self) -> Any: ...


class ArrowTable(Protocol):
    def to_pylist(self) -> Any: ...


_Frame = TypeVar("_Frame", bound=DataFrame)


@overload
def run(
    rows: _Frame,
    handler: ModelLike,
    *,
    fallback: ModelLike | None = None,
    corrections: Any = None,
    **settings: Unpack[TableKeywords],
) -> _Frame: ...


@overload
def run(
    rows: Iterable[Any] | ArrowTable,
    handler: ModelLike,
    *,
    fallback: ModelLike | None = None,
    corrections: Any = None,
    **settings: Unpack[TableKeywords],
) -> list[dict[str, Any]]: ...


@takes_table_settings
@dropped_interrupts_resent()
def run(
    rows: Any,
    handler: ModelLike,
    *,
    fallback: ModelLike | None = None,
    corrections: Any = None,
    **settings: Unpack[TableKeywords],
) -> Any:
    """Asks a model about each row, and returns the rows with their answers, in input order.

    A failed row stays in its place, with `error_kind` and `error`. After an interrupt or an error,
    the same call resumes: in this process, or with a `checkpoint_dir` in any.

    Example:
        rated = run(reviews, "Qwen/Qwen3-8B", prompt="Praise? {review}", choices=["yes", "no"])

    Args:
        rows: Texts, dicts or `Request`s, a pandas or Polars DataFrame, an Arrow table or a Hugging
            Face dataset. A DataFrame gives one of its own kind, and the others a list of dicts.
        handler: A chat model's name or folder, or one of this library's model handlers.
        fallback: A second model or handler, which is asked about the failed and unsure rows.
        corrections: A table of answers that a person settled: a path, a DataFrame or a list of
            dicts. They win over the model's. In a list of such tables, a later one wins.
    """
    model, given = model_named(handler, "run"), TableSettings.of("run", settings)
    source = Source.of_table(rows, first_builder(model.task_class.name, given))
    second = None if fallback is None else model_named(fallback, "fallback", like=model)

    def run_with(settings: TableSettings) -> Report:
        with Sink(source) as sink:
            plan = build_plan(
                model, settings, source=source, sink=sink, fallback=second, corrections=corrections
            )
            return run_plan(plan, source.read(), source.size, sink, Display())

    try:
        return _table_of(run_resumably(model, given, run_with))
    except RowError as error:
        error.result = error.result and _table_of(error.result)
        raise


def _table_of(report: Report) -> Any:
    """Returns a report's table, and says those things in the report that a caller must not miss."""
    for lines in report.details["findings"].values():
        for line in lines:
            print(spell(line), file=sys.stderr)
    if count := report.details["unmarked_changes"]:
        LOG.warning(unmarked_warning(count))
    return report.table


def run_resumably(
    model: ModelSpec, settings: TableSettings, run_with: Callable[[TableSettings], Report]
) -> Report:
    """Runs a job with a checkpoint, which is one of this process's own if the settings name none.

    It deletes this call's answers from such a checkpoint once the call succeeds, so that the next
    call samples anew. It keeps those of interrupted calls.
    """
    if settings.checkpoint_dir is not None:
        return run_with(settings)
    recipe = hashlib.sha256(cloudpickle.dumps(model.engine)).hexdigest()
    folder = Path(_private_folder(os.getpid()).name, digest([recipe, model.settings.model]))
    earlier = {*folder.rglob("answers-*")}
    report = run_with(replace(settings, checkpoint_dir=folder))
    is_all_used = report.counters["used_saved_answers"] >= report.counters["saved_answers"]
    for part in {*folder.rglob("answers-*")} - (set() if is_all_used else earlier):
        part.unlink(missing_ok=True)
    return report


@functools.cache
def _private_folder(_process: int) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder that only its owner can open, and that goes when the process does."""
    return tempfile.TemporaryDirectory(prefix="beam-vllm-answers-", ignore_cleanup_errors=True)
