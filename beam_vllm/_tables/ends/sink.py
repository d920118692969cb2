"""Where a job's records go. This sink keeps them in memory, and `FileSink` writes them."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

from beam_vllm._core import (
    LOG,
    ConfigError,
    Json,
    Readers,
    Record,
    RowError,
    is_local,
)
from beam_vllm._io import Stats, row_view
from beam_vllm._tables.corrections import Corrections, Settled, read_corrections
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.memory.kept import KeptAnswers
from beam_vllm._tables.memory.workspace import Workspace, make_private_folder
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.values.frames import is_frame, with_answers
from beam_vllm._tables.values.input_rows import InputRows


class JobFacts(NamedTuple):
    """What a sink is told about the job whose records it will take."""

    question: Question
    input_rows: InputRows
    corrections: Any  # The tables that this run is given, or None.
    model: str  # The name of the first one that is asked.
    checkpoint_dir: str | None
    digests: Callable[[], dict[str, str]]  # Gives one for each setting that decides the answers.


class KnownAnswers(NamedTuple):
    """The answers that a job has before any model is asked."""

    corrections: Corrections | None = None
    kept: KeptAnswers | None = None
    asks_unsure: bool = False  # A kept answer that is unsure stands only if the model fails.
    shows_job_works: bool = False  # Some rows keep an answer, so the others may all fail.
    is_mixed: bool = False  # Some kept answers are from other settings.
    note: str = ""  # Follows the model's name in `answered_by`, to tell its new answers from those.


class Sink:
    """Keeps a job's records in memory. Enter it around all the work on the job.

    `build_plan` calls `open`. A runner then calls `begin`, `add` for each record, and `finish`.

    Args:
        workspace: That of an output, whose checkpoint and corrections the job uses.
        readers: Who may read what the job saves.
        fresh: Whether the answers that were saved before are asked again.

    Attributes:
        format: The output's, if there is one.
        saved_since: Answers that were saved before this time are asked again.
    """

    def __init__(
        self,
        source: Source,
        workspace: Workspace | None = None,
        readers: Readers = Readers(),  # noqa: B008
        *,
        fresh: bool = False,
    ) -> None:
        self._source, self._workspace, self._fresh = source, workspace, fresh
        self.readers, self.saved_since = readers, 0.0
        self.format = workspace.destination.format if workspace else ""
        self.output_id = workspace.output_id if workspace else ""
        if fresh:
            self.saved_since = workspace.fresh_since() if workspace else time.time()
        self._claim = contextlib.ExitStack()
        self.records: list[Record] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._claim:
            is_finished = error is None or (
                isinstance(error, RowError) and error.result is not None
            )
            can_resume = not (is_finished or isinstance(error, ConfigError))
            if can_resume and self._workspace and self._workspace.parts():
                folder = self._workspace.checkpoint
                LOG.warning(f"The answers so far are in {folder}. The same command resumes.")

    def open(self, job: JobFacts) -> KnownAnswers:
        """Claims the output, if there is one, and returns the answers that need no model."""
        self._job = job
        if self._workspace:
            self._claim.enter_context(self._workspace.claimed(self.readers))
        return self._known_answers()

    def _known_answers(self) -> KnownAnswers:
        return KnownAnswers(self._corrections())

    def _corrections(self, migrated: Sequence[Settled] = ()) -> Corrections | None:
        job, workspace = self._job, self._workspace
        stored = read_corrections(workspace.corrections_path) if workspace else []
        if job.corrections is None and not (stored or migrated):
            return None
        return Corrections(
            job.corrections, job.question, job.input_rows, stored=stored, migrated=migrated
        )

    def begin(self) -> None:
        """Gets the checkpoint ready for its first answer."""
        source, folder = self._source, self._job.checkpoint_dir
        if folder and is_local(folder) and not source.files:
            # Nothing says who else may read rows that are in memory, so a new folder is private.
            with contextlib.suppress(OSError):  # It exists, or the first save says what is wrong.
                os.makedirs(folder, 0o700)
        if folder:
            make_private_folder(folder, self.readers)
        if source.folders:
            source.folders.save()
        if self._workspace and self._fresh:
            self._workspace.begin_fresh(self.saved_since)

    def add(self, record: Record) -> None:
        self.records.append(record)

    def finish(self) -> Json:
        """Returns the records' counts, and under "table" the rows with their answers."""
        self.records.sort(key=lambda record: record.position)
        question, table = self._job.question, self._source.table
        stats = Stats.of(self.records, question.columns.layout)
        if self._source.files:
            rows: Any = list(map(row_view(stats), self.records))
        else:
            stats.all_rows = is_frame(table) or bool(stats.first_problems)
            copies = self._job.input_rows.rows_for_each
            rows = with_answers(table, self.records, stats, copies, question.about_answers())
        stats.all_rows = True
        columns = {"input_columns": stats.cell_names(), "added_columns": stats.added_names()}
        return stats.details() | columns | {"table": rows}
