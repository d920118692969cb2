"""What earlier runs have left of an output, and which of their answers this run keeps."""

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from beam_vllm._core import exists
from beam_vllm._steps import differing
from beam_vllm._tables.corrections import Settled
from beam_vllm._tables.memory.job_record import JobRecord
from beam_vllm._tables.memory.kept import KeptAnswers, MatchCounts
from beam_vllm._tables.memory.old_formats import OldCorrections, has_records_file, lines_from_output
from beam_vllm._tables.memory.records import Records, Run
from beam_vllm._tables.memory.rerun import Earlier, Present, decide
from beam_vllm._tables.memory.workspace import Workspace
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.question.several import errors_naming
from beam_vllm._tables.values.input_rows import InputRows

# A job's record has these settings, and a checkpoint's part does not.
_NOT_IN_A_PART = frozenset(
    {"vote", "vote_on", "combine_prompt", "fallback", "program", "student", "examples", "embedder"}
    | {"ocr_model", "student_may_miss"}
)


@dataclass(frozen=True)
class ThisRun:
    """What the present run is, as far as it is compared with the earlier ones."""

    run: Run
    question: Question
    input_rows: InputRows
    rows: int  # How many it will write, or 0 if that is not known.
    inputs: Sequence[str]  # The input's files, as the job's record names them.
    checksums: Sequence[int]  # Those of all the prompts, or none if they are not all known.
    retry_failed: bool
    fresh: bool
    has_corrections: bool  # It is given tables of them.


class Predecessor(NamedTuple):
    """What the last run had in the place of one question."""

    record: JobRecord  # As if that had been the job's only question.
    name: str = ""  # Its name in the job's records, which is empty if it was the only one.
    may_differ: bool = False  # Other questions are as they were, so this is still the same job.


def histories_of(workspace: Workspace, questions: Sequence[ThisRun]) -> list["History"]:
    """Returns each question's history, and raises if the run would lose anything."""
    workspace.check_ours()
    before = _predecessors(workspace, questions)
    unchanged = {
        now.question.name
        for now in questions
        if (old := before.get(now.question.name))
        and not differing(old.record.settings, now.run.settings)
    }
    first = questions[0].question
    if first.is_one_of_several or workspace.old.questions:
        # The prompts that show another input are the first question's, if that is still the same.
        if first.name not in unchanged or first.name != next(iter(before)):
            questions = [replace(now, checksums=()) for now in questions]
        before = {name: old._replace(may_differ=bool(unchanged)) for name, old in before.items()}
    histories = []
    for now in questions:
        with errors_naming(now.run.question or None):
            histories.append(History(workspace, now, before.get(now.question.name)))
    return histories


def _predecessors(workspace: Workspace, questions: Sequence[ThisRun]) -> dict[str, Predecessor]:
    """Returns the last run's questions by their present names, and refuses to drop any."""
    old, names = workspace.old, [now.question.name for now in questions]
    if old.questions:
        gone = ", ".join(repr(name) for name in old.questions if name not in names)
        if gone and workspace.old_outputs():
            workspace.refuse(f"has the answers to questions that this job lacks: {gone}")
        return {name: Predecessor(old.of_question(name), name) for name in old.questions}
    if not questions[0].question.is_one_of_several:
        return {names[0]: Predecessor(old)}
    same = [now for now in questions if not differing(old.settings, now.run.settings)]
    if not same and workspace.old_outputs():
        workspace.refuse("holds the answers to a question that is none of this job's")
    return {now.question.name: Predecessor(old) for now in same[:1]}


class History:
    """Compares one question with its earlier runs. Building it raises if it would lose anything.

    Args:
        before: It is None for a question that is new to the job.

    Attributes:
        kept: Finds the earlier answers that the run keeps, if it keeps any.
        has_answers: Whether any row is known to keep one.
        is_mixed: Whether some of the kept answers come from other settings.
        migrated: The corrections that an older format had among the records.
        was_alone: Whether it is the question that the job had before it had several.
        runs: The earlier runs that the new file of records must name, by their ids.
        carried_lines: The lines that the new file of records must hold as they are.
    """

    def __init__(self, workspace: Workspace, now: ThisRun, before: Predecessor | None) -> None:
        self._workspace, self._now, self._is_new = workspace, now, before is None
        self._old, name, self._may_differ = before or Predecessor(JobRecord())
        self.was_alone = now.question.is_one_of_several and not (self._is_new or name)
        self._records = records = None if self._is_new else self._earlier_records()
        if records:
            records.runs = {
                run_id: run._replace(question=now.run.question)
                for run_id, run in records.runs.items()
                if run.question == name
            }
        old = records and OldCorrections(records, now.question, self._old, now.input_rows)
        self._runs = old.other_runs if old else {}
        self.kept, self._counts = self._kept_answers()
        self.has_answers = bool(self._counts)
        self.is_mixed = not all(map(self._is_this_job, self._counts))
        self.migrated: Sequence[Settled] = old.settled if old else ()
        self.carried_lines = old.other_lines if old else []
        self.runs = {
            name: run
            for name, run in self._runs.items()
            if name in self._counts or self._is_this_job(name)
        } | (old.runs if old else {})

    def _earlier_records(self) -> Records | None:
        """Returns None if there is nothing to go on from, as after all of a job was deleted."""
        workspace, old, now = self._workspace, self._old, self._now
        outputs = workspace.old_outputs()
        if has_records_file(old) and exists(workspace.records_path):
            return Records(workspace.records_path) if outputs or workspace.parts() else None
        is_needed = now.retry_failed or now.has_corrections or old.is_repaired
        if not (outputs and is_needed) or any(map(workspace.is_edited, outputs)):
            return None
        destination = workspace.destination
        lines = lines_from_output(destination, outputs, old, now.run, now.question, now.input_rows)
        return Records(workspace.records_path, lines) if lines else None

    def _is_this_job(self, run_id: str) -> bool:
        return self._runs[run_id].has_settings(self._now.run.settings)

    def _kept_answers(self) -> tuple[KeptAnswers | None, dict[str, int]]:
        """Returns what finds the kept answers, if any, and how many of each run's are kept."""
        workspace, old, now = self._workspace, self._old, self._now
        kept, counts = None, MatchCounts(0, 0, {}, [])
        if self._records and (now.retry_failed or old.is_repaired):
            kept = KeptAnswers(
                self._records, self._runs, now.question, now.input_rows, old.input_columns
            )
            counts = kept.counts()
        runs = [self._runs[name] for name in counts.runs if old.is_repaired]
        has_output = not self._is_new and bool(workspace.old_outputs())
        is_other_input = not (now.checksums or {*old.inputs} <= {*now.inputs})
        rerun = decide(
            Earlier(
                exists=has_output,
                settings=old.settings,
                rows=old.rows,
                is_repaired=old.is_repaired,
                is_saved=has_output and workspace.has_old_answers_saved(),
                has_records=self._records is not None,
                repaired_with=[{} if run.is_several else run.settings for run in runs],
            ),
            Present(
                settings=now.run.settings,
                rows=now.rows,
                has_other_prompts=self._share_gone > 0.5 or is_other_input,
                lacks_answered_rows=counts.gone > counts.answers / 2,
                retry_failed=now.retry_failed,
                fresh=now.fresh,
                overwrite=workspace.overwrite,
                may_differ=self._may_differ,
            ),
        )
        if rerun.action == "refuse":
            workspace.refuse(rerun.reason, advice=rerun.advice)
        return (kept, counts.kept) if rerun.action == "keep" else (None, {})

    def answers_of(self, positions: Container[tuple[int, int]] | None) -> KeptAnswers | None:
        """Returns what finds the answers that these same settings gave to these rows, or all."""
        now = self._now
        if not self._records or now.fresh:
            return None
        runs, columns = filter(self._is_this_job, self._runs), self._old.input_columns
        return KeptAnswers(
            self._records, runs, now.question, now.input_rows, columns, only=positions
        )

    @functools.cached_property
    def _share_gone(self) -> float:
        """About what share of the old output's prompts this run lacks."""
        prompts, checksums = self._old.prompts, self._now.checksums
        if not (prompts and checksums):
            return 0.0
        return float(np.mean(np.isin(prompts, checksums, invert=True)))

    def least_answers(self) -> int:
        """Returns how many answers the run must have, or else the old output is the better one."""
        is_edited = self._may_differ and bool(differing(self._old.settings, self._now.run.settings))
        # Other earlier answers may lead to other requests, and the checkpoint keeps the old ones.
        is_edited |= bool(self._now.question.needs.questions) and not self._now.fresh
        if self._workspace.overwrite or self._now.retry_failed or is_edited:
            return 0
        old = self._old  # A correction may have been taken back, so those do not count.
        return int((old.answers - old.corrected) * (1 - self._share_gone))

    def is_repair(self) -> bool:
        """Whether the run keeps answers that the checkpoint would not give again."""
        workspace = self._workspace
        is_in_checkpoint = not self.has_answers or (
            not self._old.is_repaired and workspace.has_old_answers_saved()
        )
        return self.is_mixed or not is_in_checkpoint

    def note(self) -> str:
        """Returns what tells this run's answers from kept ones of the same model, if anything."""
        now = self._now.run
        runs = (run for name, run in self._runs.items() if name in self._counts)
        first = next((run for run in runs if run.model == now.model), None)
        names = differing(first.settings, now.settings) if first else ()
        given = self._now.question.settings.request_fields
        changes = [
            f"{name}={given[name]}"
            if isinstance(given.get(name), int | float)
            else f"other {name.removeprefix('the ')}"
            for name in names
        ]
        return f" ({', '.join(changes)})" if changes else ""

    def replaced_parts(self, since: float) -> list[str]:
        """Returns the checkpoint's files that are needless once a `fresh` run has finished.

        A run over some of the rows replaces only some of the answers, so then all stay.
        """
        now = self._now
        if not (now.fresh and now.input_rows.is_whole) or now.retry_failed:
            return []
        earlier = [self._old.settings, *(run.settings for run in self._runs.values())]

        def is_this_job(settings: dict[str, str] | None) -> bool:
            return settings is None or any(
                {*differing(settings, one)} <= _NOT_IN_A_PART
                for one in [now.run.settings, *earlier]
            )

        return self._workspace.replaced_parts(since, is_this_job)
