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
    setting,
)
from beam_vllm._io import Stats, row_view
from beam_vllm._tables.corrections import Corrections, can_be_corrected, read_corrections
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.memory.kept import KeptAnswers
from beam_vllm._tables.memory.workspace import Workspace, make_private_folder
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.question.row_columns import RowColumns
from beam_vllm._tables.question.several import errors_naming
from beam_vllm._tables.values.frames import is_frame, with_answers
from beam_vllm._tables.values.given_tables import tables_in
from beam_vllm._tables.values.input_rows import InputRows


class QuestionFacts(NamedTuple):
    """What a sink is told about one of a job's questions."""

    question: Question
    model: str  # The name of the first one that is asked.
    digests: Callable[[], dict[str, str]]  # Gives one for each setting that decides the answers.


class JobFacts(NamedTuple):
    """What a sink is told about the job whose records it will take."""

    questions: Sequence[QuestionFacts]
    columns: RowColumns
    input_rows: InputRows
    corrections: Any  # The tables that this run is given, or None.
    checkpoint_dir: str | None


class KnownAnswers(NamedTuple):
    """The answers that a question has before any model is asked."""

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

    def open(self, job: JobFacts) -> dict[str, KnownAnswers]:
        """Claims the output, if there is one, and returns each question's known answers."""
        self._job = job
        if workspace := self._workspace:
            workspace.questions = job.columns.layout.questions
            self._claim.enter_context(workspace.claimed(self.readers))
        self._stored = read_corrections(workspace.corrections_path) if workspace else []
        known = self._known_answers()
        self._check_corrections([one.corrections for one in known.values()])
        return known

    def _known_answers(self) -> dict[str, KnownAnswers]:
        questions = [facts.question for facts in self._job.questions]
        return {one.name: KnownAnswers(self._corrections(one)) for one in questions}

    def _corrections(self, question: Question, **more: Any) -> Corrections | None:
        """Returns a question's corrections, if it may have any. `more` are their keywords."""
        job = self._job
        if job.corrections is None and not (self._stored or more.get("migrated")):
            return None
        if question.is_one_of_several and not can_be_corrected(question):
            return None
        with errors_naming(question.name if question.is_one_of_several else None):
            return Corrections(
                job.corrections, question, job.input_rows, stored=self._stored, **more
            )

    def _check_corrections(self, corrections: Sequence[Corrections | None]) -> None:
        """Says so if some corrections are for none of the job's questions."""
        job, names = self._job, [facts.question.name for facts in self._job.questions]
        read = {place for one in corrections if one is not None for place in one.read_tables}
        given = (
            () if job.corrections is None else tables_in(job.corrections, setting("corrections"))
        )
        for place, (table, name) in enumerate(given):
            if place not in read:
                raise ConfigError(
                    f"{table if isinstance(table, str) else name} needs the answers in columns "
                    f"named as in the output, for one of these questions: {', '.join(names)}."
                )
        # When a job gets several questions, its corrections are stored again under their name.
        named = {one.line() for one in self._stored if one.question in names}
        named |= {new.line() for one in corrections if one is not None for new in one.new}
        unused = [
            one.place
            for one in self._stored
            if one.question not in names
            and (one.question or job.columns.layout.questions)
            and named.isdisjoint(one._replace(question=name).line() for name in names)
        ]
        if unused:
            LOG.warning(
                f'{len(unused):,} corrections are not used, as their "question" is none of this '
                f"job's. The first: {unused[0]}."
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
        table, layout = self._source.table, self._job.columns.layout
        stats = Stats.of(self.records, layout)
        records = [one for record in self.records for one in record.for_each_item(layout.exploded)]
        if self._source.files:
            rows: Any = list(map(row_view(stats), records))
        else:
            stats.all_rows = is_frame(table) or bool(stats.first_problems)
            copies = self._job.input_rows.rows_for_each
            rows = with_answers(table, records, stats, copies, self._job.columns.about_answers())
        stats.all_rows = True
        return stats.details() | stats.column_names() | {"table": rows}
