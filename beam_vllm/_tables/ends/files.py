"""The sink that writes an output, and keeps the job's records beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from beam_vllm._core import (
    BeamVLLMError,
    ConfigError,
    Json,
    Readers,
    Record,
    exists,
    remove_file,
    set_to,
    setting,
)
from beam_vllm._io import Stats, Writer, check_xlsx_size
from beam_vllm._steps import FirstPaths
from beam_vllm._tables.corrections import Correction
from beam_vllm._tables.ends.sink import KnownAnswers, QuestionFacts, Sink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.memory.history import History, ThisRun, histories_of
from beam_vllm._tables.memory.job_record import RECORD_VERSION, JobRecord
from beam_vllm._tables.memory.records import RowKeys, Run, header_line, record_line
from beam_vllm._tables.memory.workspace import Workspace
from beam_vllm._tables.question.columns import CORRECTIONS
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.values.given_tables import tables_in

_SKETCH_SIZE, _INPUTS_RECORDED = 256, 1000


class FileSink(Sink):
    """Writes a job's records to its output. Opening it raises if the run would lose anything.

    Attributes:
        writer: Once the sink is open, this takes the records, in a pipeline too.
    """

    def __init__(
        self,
        source: Source,
        workspace: Workspace,
        readers: Readers,
        *,
        fresh: bool,
        retry_failed: bool,
        all_rows: bool,
        guard_formulas: bool,
    ) -> None:
        super().__init__(source, workspace, readers, fresh=fresh)
        self.workspace, self._retry_failed = workspace, retry_failed
        self._all_rows, self._guard_formulas = all_rows, guard_formulas
        self._new_corrections: list[Correction] = []

    def _known_answers(self) -> dict[str, KnownAnswers]:
        runs = list(map(self._this_run, self._job.questions))
        self._check(runs[0])
        histories = histories_of(self.workspace, runs)
        known = {
            now.question.name: self._known_of(now.question, history)
            for now, history in zip(runs, histories, strict=True)
        }
        self.writer = self._writer(runs, histories)
        return known

    def _known_of(self, question: Question, history: History) -> KnownAnswers:
        earlier, kept = history.answers_of(None), history.kept
        corrections = self._corrections(
            question,
            migrated=history.migrated,
            adopts=history.was_alone,
            earlier=earlier and earlier.line_of,
        )
        if corrections:
            self._new_corrections += corrections.new
            # A corrected row is not asked, but `evaluate` needs the answer that the model gave it.
            kept = kept or history.answers_of(corrections.whole)
        return KnownAnswers(
            corrections,
            kept,
            asks_unsure=self._retry_failed,
            shows_job_works=history.has_answers and not self._retry_failed,
            is_mixed=history.is_mixed,
            note=history.note(),
        )

    def _this_run(self, facts: QuestionFacts) -> ThisRun:
        job, source, question = self._job, self._source, facts.question
        fields = question.fields(job.input_rows.columns)
        images = question.builder.template_texts["image"]
        name = question.name if question.is_one_of_several else ""
        paths = source.files.files[:_INPUTS_RECORDED] if source.files else []
        return ThisRun(
            Run(facts.digests(), facts.model, fields, images, question=name),
            question,
            job.input_rows,
            rows=source.size * job.input_rows.rows_for_each,
            inputs=list(map(self.workspace.relative, paths)),
            checksums=source.scan.profile.checksums if source.scan.is_whole else (),
            retry_failed=self._retry_failed,
            fresh=self._fresh,
            has_corrections=job.corrections is not None,
        )

    def _check(self, now: ThisRun) -> None:
        workspace, path = self.workspace, self.workspace.destination.path
        if self.format == "xlsx":
            check_xlsx_size(now.rows)
        given = self._job.corrections
        for table, _ in () if given is None else tables_in(given, setting("corrections")):
            if isinstance(table, str) and workspace.would_replace(table):
                raise ConfigError(
                    f"{set_to('corrections', table)} is the output, which this run would replace. "
                    "Save your corrections under another name."
                )
        if self._retry_failed and not workspace.old.files:
            there_is = "no record of what made" if exists(path) else "no"
            raise ConfigError(
                f"{set_to('retry_failed', True)} repairs an earlier output, and there is "
                f"{there_is} {path}. Leave it out."
            )

    def _writer(self, runs: Sequence[ThisRun], histories: Sequence[History]) -> Writer:
        source, now = self._source, runs[0]
        job_record = JobRecord(
            version=RECORD_VERSION,
            inputs=list(now.inputs),
            model=now.run.model,
            prompts=np.unique(now.checksums)[:_SKETCH_SIZE].tolist(),
            folders=source.folders.for_record if source.folders else None,
            input_rows=source.whole_size * now.input_rows.rows_for_each,
            **self._job.columns.about_answers(),
        )
        replaced = {path for one in histories for path in one.replaced_parts(self.saved_since)}
        records_file = _RecordsFile(
            self.workspace,
            job_record,
            [
                _QuestionMemory(own.run, one.is_repair(), one.least_answers())
                for own, one in zip(runs, histories, strict=True)
            ],
            {name: run for one in histories for name, run in one.runs.items()},
            [line for one in histories for line in one.carried_lines],
            sorted(replaced),
            source.scan.first_paths,
        )
        return Writer(
            self.workspace.destination,
            source.column_types() if self.format == "parquet" else {},
            self._guard_formulas,
            self._all_rows and self.format not in ("text", "batch"),
            now.rows if source.scan.is_whole else None,
            records_file,
            self._job.columns.labels,
        )

    def begin(self) -> None:
        self.workspace.add_corrections(self._new_corrections)
        super().begin()
        self._spool = self.writer.spool()

    def add(self, record: Record) -> None:
        self._spool.add(record)

    def finish(self) -> Json:
        return self.in_full(self.writer.details(self.writer.finish(self._spool)))

    def in_full(self, details: Json) -> Json:
        """Returns the writer's `details`, with what only the sink knows."""
        if any(CORRECTIONS in one["sources"] for one in [details, *details["questions"].values()]):
            return details | {"corrections_file": self.workspace.corrections_path}
        return details


class _QuestionMemory(NamedTuple):
    run: Run
    is_repair: bool
    least_answers: int  # With fewer, the old output is better than the new one.


@dataclass
class _RecordsFile:
    """What the writer needs to keep the job's memory. It may be sent to a worker."""

    workspace: Workspace
    job_record: JobRecord
    questions: Sequence[_QuestionMemory]
    earlier_runs: dict[str, Run]  # Those that some lines still come from, by their ids.
    carried_lines: list[bytes]
    replaced_parts: list[str]
    first_paths: FirstPaths

    def __post_init__(self) -> None:
        self.path = self.workspace.records_path
        self._ids = {one.run.question: one.run.id for one in self.questions}
        self._runs = self.earlier_runs | {one.run.id: one.run for one in self.questions}
        self._keys = {
            name: RowKeys(run.fields, run.images, self.first_paths)
            for name, run in self._runs.items()
        }

    def line(self, record: Record) -> bytes:
        if not record.parts:
            return self._line_of(record, "")
        return b"".join(
            self._line_of(part._replace(cells=record.cells, element=record.element), name)
            for name, part in record.parts.items()
            if part
        )

    def _line_of(self, record: Record, question: str) -> bytes:
        own = record.replaced if record.answered_by == CORRECTIONS else record
        if own is None or own.answer is None:
            return b""
        name = own.origin or self._ids[question]
        return record_line(record, self._keys[name].of(record.element, record.sample), name)

    def first_lines(self) -> list[bytes]:
        return [header_line(self._runs), *self.carried_lines]

    def before_commit(self, checksums: dict[str, str], stats: Stats) -> None:
        questions: dict[str, Json] = {}
        for run, is_repair, least in self.questions:
            own = stats.questions.get(run.question, Stats()) if run.question else stats
            has_only_failed = stats.failures and not stats.has_answers
            # A question has lost nothing if it only skips more rows than it did.
            only_skips = 0 < own.totals["skipped"] == stats.rows - own.answers
            if has_only_failed or (own.answers < least and not only_skips):
                self._keep_old_output(run.question, own, stats)
            questions[run.question] = {
                "settings": run.settings,
                "model": run.model,
                "is_repaired": is_repair,
                "answers": own.answers,
                "corrected": own.sources[CORRECTIONS],
            }
        record = replace(
            self.job_record,
            **stats.about_columns(stats.added_names()),
            **questions.get("", {}),
            rows=stats.rows,
            parts=self.workspace.sample_of_parts(self.replaced_parts),
        )
        record = record if "" in questions else record.with_questions(questions)
        self.workspace.save_record(record, checksums)

    def _keep_old_output(self, question: str, own: Stats, stats: Stats) -> None:
        """Raises if there is an old output, which has more answers than this run."""
        workspace, old = self.workspace, self.workspace.old
        if workspace.old_outputs():
            count = (old.of_question(question) if question in old.questions else old).answers
            advice = f"Add {set_to('overwrite', True)} to replace it all the same."
            raise BeamVLLMError(
                f"{workspace.destination.path} is left as it was: it has {count:,} answers"
                f"{f' to {question!r}' if question else ''}, and this run has {own.answers:,}. The "
                f"first failure: {stats.first_failure} {advice if stats.has_answers else ''}"
            )

    def after_commit(self) -> None:
        """Deletes what the new output has replaced. A worker does, as no launcher need wait."""
        self.workspace.record_tags()
        for path in self.replaced_parts:
            remove_file(path)
        self.workspace.finish()
