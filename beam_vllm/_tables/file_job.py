"""The table job from files to a file: its rows, and what becomes of an earlier output."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_vllm._core import (
    BeamVLLMError,
    ConfigError,
    Failure,
    Json,
    Record,
    Row,
    exists,
    remove_file,
)
from beam_vllm._job import FirstPaths, describe_difference, differing
from beam_vllm._tables.chain import Link
from beam_vllm._tables.columns import CORRECTIONS
from beam_vllm._tables.corrections import Corrections
from beam_vllm._tables.job import TableJob, with_samples
from beam_vllm._tables.job_record import JobRecord
from beam_vllm._tables.kept import KeptAnswers, Records, RowKeys, Run, header_line, record_line
from beam_vllm._tables.migration import OldOutput
from beam_vllm._tables.scan import Scan
from beam_vllm._tables.spelled_folders import SpelledFolders
from beam_vllm._tables.workspace import Workspace
from beam_vllm.io import Input, Stats, Writer, check_xlsx_size, column_types_of

Items = Callable[[], Iterable[Row | Failure]]

_SKETCH_SIZE, _INPUTS_RECORDED = 256, 1000
# A job's record has these settings, and a checkpoint's part does not.
_NOT_IN_A_PART = (
    "vote",
    "vote_on",
    "combine_prompt",
    "fallback",
    "program",
    "student",
    "examples",
    "embedder",
)


@dataclass(frozen=True)
class Source:
    """A job's rows. `sample` holds them if only some were drawn from the files."""

    files: Input
    scan: Scan
    folders: SpelledFolders
    sample: list[Row | Failure] | None = None

    @property
    def is_part(self) -> bool:
        return self.sample is not None or self.files.limit is not None

    def items(self) -> Iterable[Row | Failure]:
        return self.files.items() if self.sample is None else self.sample

    def for_job(self, job: TableJob) -> Items:
        """Gives the rows with one for each of the job's samples. A worker can call it too."""
        read = self.files.items if self.sample is None else self.sample.copy
        return functools.partial(_with_samples, read, job.settings.answers_per_row)


def _with_samples(items: Items, count: int | None) -> Iterable[Row | Failure]:
    return with_samples(items(), count)


@dataclass(frozen=True)
class WriteOptions:
    retry_failed: bool = False
    fresh: bool = False
    all_rows: bool = False
    guard_formulas: bool = True
    corrections: str | None = None
    is_local: bool = True  # Otherwise a cluster runs the job, and has the model's files.


class FileJob:
    """One run that writes an output. Building it raises if the run would lose anything.

    Attributes:
        chain: Gives the rows' records.
        writer: Takes them.
        to_ask: About how many rows reach a model, or 0 if that is not known.
    """

    def __init__(
        self, job: TableJob, source: Source, workspace: Workspace, options: WriteOptions
    ) -> None:
        self._job, self._source, self._workspace, self._options = job, source, workspace, options
        scan, destination = source.scan, workspace.destination
        self.items = source.for_job(job)
        self._rows = job.rows_for(scan.total if scan.is_whole else source.files.limit or 0)
        self._check_options()
        settings = job.recorded_settings(is_local=options.is_local)
        fields = ["url", "body"] if job.is_batch else job.builder.question_fields(scan.column_names)
        self._run = Run(settings, job.models[0].name, fields, job.builder.template_texts["image"])
        workspace.check_ours()

        earlier = self._earlier_records()
        self._earlier_runs = list(earlier.runs.values()) if earlier else []
        corrections_run = None
        if options.corrections:
            table = workspace.relative(options.corrections)
            corrections_run = self._run._replace(settings={}, model=CORRECTIONS, corrections=table)
        corrections, links, counts = self._first_links(earlier, corrections_run)
        is_repaired = bool(counts.keys() - {self._run.id})
        self.chain = job.chain(
            links,
            corrections,
            note=self._note() if counts else "",
            is_mixed=is_repaired,
            has_answers=bool(counts) and not options.retry_failed,
        )
        readable = job.rows_for(scan.total - scan.unreadable) if scan.is_whole else 0
        self.to_ask = max(0, readable - max(sum(counts.values()), len(corrections or ())))

        self._replaced_parts = self._parts_that_fresh_replaces()
        records_file = _RecordsFile(
            workspace,
            self._job_record(is_repaired or corrections is not None),
            [self._run, *filter(None, [corrections_run])],
            earlier,
            least_answers=0 if options.retry_failed else self._least_answers(),
            may_change=options.fresh or options.retry_failed or self._is_another_job(),
            replaced_parts=self._replaced_parts,
            first_paths=scan.first_paths,
        )
        is_parquet = destination.format == "parquet"
        self.writer = Writer(
            destination,
            column_types_of(source.files.files, source.files.settings) if is_parquet else {},
            options.guard_formulas,
            options.all_rows and destination.format not in ("text", "batch"),
            self._rows if scan.is_whole else None,
            records_file,
        )

    def run(self, in_pipeline: Callable[["FileJob"], Json] | None = None) -> Json:
        """Gives the summary. `in_pipeline` takes the place of the loop on this thread."""
        if self._options.fresh:
            self._workspace.begin_fresh(self._job.step.saved_since)
        if in_pipeline:
            summary = in_pipeline(self)
        else:
            spool = self.writer.spool()
            self.chain.answer(self.items(), spool.add)
            summary = self.writer.details(self.writer.finish(spool))
        for path in self._replaced_parts:
            remove_file(path)
        self._workspace.finish()
        return summary

    def _check_options(self) -> None:
        destination, corrections = self._workspace.destination, self._options.corrections
        if destination.format == "xlsx":
            check_xlsx_size(self._rows)
        if corrections and self._workspace.would_replace(corrections):
            raise ConfigError(
                f"--corrections {corrections} is the output, which this run would replace. Save "
                "your corrections under another name."
            )
        if self._options.retry_failed and not self._workspace.old.files:
            there_is = "no record of what made" if exists(destination.path) else "no"
            raise ConfigError(
                f"--retry_failed repairs an earlier output, and there is {there_is} "
                f"{destination.path}. Leave the flag out."
            )

    def _earlier_records(self) -> Records | None:
        """None if there is nothing to go on from, as after the user has deleted all of a job."""
        workspace, old, options = self._workspace, self._workspace.old, self._options
        outputs = workspace.old_outputs()
        if old.version > 1 and exists(workspace.records_path):
            return Records(workspace.records_path) if outputs or workspace.parts() else None
        is_needed = options.retry_failed or options.corrections or old.is_repaired
        if not (outputs and is_needed) or any(map(workspace.is_edited, outputs)):
            return None
        if workspace.destination.format in ("text", "batch"):
            return None
        columns, schema = self._source.scan.column_names, self._job.columns.schema
        run = self._run._replace(
            settings=old.settings, model=old.model or "an earlier run", is_several=old.is_repaired
        )
        output = OldOutput(workspace.destination, outputs, old, run, columns, self.items, schema)
        return Records(workspace.records_path, output)

    def _is_another_job(self) -> bool:
        """A repaired output is the work of several runs, and any of them may be run again."""
        old = self._workspace.old
        runs = [run.settings for run in self._earlier_runs if old.is_repaired and run.settings]
        return all(differing(one, self._run.settings) for one in [old.settings, *runs])

    def _first_links(
        self, earlier: Records | None, corrections_run: Run | None
    ) -> tuple[Corrections | None, list[Link], dict[str, int]]:
        """The links before the model, and how many answers are kept from each earlier run."""
        job, workspace, options = self._job, self._workspace, self._options
        keeps = options.retry_failed or (
            workspace.old.is_repaired and not (options.fresh or self._is_another_job())
        )
        if not (keeps and earlier):
            self._check_checkpoint_can_replace()
        corrections, kept, links, counts = None, None, list[Link](), dict[str, int]()
        if earlier:
            # A table of corrections that is given again says for itself which rows it settles.
            table = corrections_run and corrections_run.corrections
            left_out = [name for name, run in earlier.runs.items() if run.corrections == table]
            kept = KeptAnswers(
                earlier,
                job.columns,
                self.items,
                left_out,
                self._source.scan.first_paths,
                asks_unsure=options.retry_failed,
            )
        if options.corrections:
            columns, is_whole = self._source.scan.column_names, not self._source.is_part
            known: Json = {"earlier": kept.models_answers} if kept else {}
            corrections = Corrections(
                options.corrections, job, columns, self.items(), is_whole=is_whole, **known
            )
        if keeps and kept and earlier:
            answers, gone, by_run = kept.tally()
            if gone > answers / 2:
                workspace.refuse(f"has {gone:,} answered rows that the input now lacks")
            self._check_rows()
            links.append(kept)
            for name, count in by_run.items():
                run = earlier.runs[name]
                if not (run.is_several or differing(run.settings, self._run.settings)):
                    name = self._run.id
                counts[name] = counts.get(name, 0) + count
        return corrections, links, counts

    def _check_checkpoint_can_replace(self) -> None:
        """Raises unless this run would give again all that the old output holds."""
        workspace, old = self._workspace, self._workspace.old
        if workspace.overwrite or not workspace.old_outputs():
            return
        if self._is_another_job():
            names = describe_difference(differing(old.settings, self._run.settings))[:-1]
            advice = "--retry_failed keeps its answers and asks only for the rest. "
            if self._options.retry_failed:
                advice = "Run its own command once more, and then repair it. "
            workspace.refuse(f"holds the answers of another job: {names}", advice=advice)
        if old.is_repaired:
            workspace.refuse("has repaired or corrected answers, which this run would not give")
        self._check_rows()
        is_other_input = not (self._checksums or {*old.inputs} <= {*self._inputs})
        if self._share_gone > 0.5 or is_other_input:
            workspace.refuse("holds the answers for another input")
        if not (self._options.fresh or workspace.has_old_answers_saved()):
            reason = f"is finished, and {workspace.checkpoint} no longer has its answers"
            workspace.refuse(reason, advice="--retry_failed keeps them. ")

    def _check_rows(self) -> None:
        if 0 < self._rows < (rows := self._workspace.old.rows):
            self._workspace.refuse(f"has {rows:,} rows, and this run has only {self._rows:,}")

    @property
    def _checksums(self) -> Any:
        """Those of all the prompts, or none if only the input's start was read."""
        scan = self._source.scan
        return scan.profile.checksums if scan.is_whole else ()

    @property
    def _inputs(self) -> list[str]:
        return list(map(self._workspace.relative, self._source.files.files[:_INPUTS_RECORDED]))

    @functools.cached_property
    def _share_gone(self) -> float:
        """About what share of the old output's prompts this run lacks."""
        prompts = self._workspace.old.prompts
        if not (prompts and self._checksums):
            return 0.0
        return float(np.mean(np.isin(prompts, self._checksums, invert=True)))

    def _least_answers(self) -> int:
        if self._workspace.overwrite:
            return 0
        return int(self._workspace.old.answers * (1 - self._share_gone))

    def _note(self) -> str:
        """What tells this run's answers from those that the same model gave with other settings."""
        first = next((run for run in self._earlier_runs if run.model == self._run.model), None)
        names = differing(first.settings, self._run.settings) if first else ()
        given = self._job.settings.request_fields
        changes = [
            f"{name}={given[name]}"
            if isinstance(given.get(name), int | float)
            else f"other {name.removeprefix('the ')}"
            for name in names
        ]
        return f" ({', '.join(changes)})" if changes else ""

    def _job_record(self, is_repaired: bool) -> JobRecord:
        return JobRecord(
            version=2,
            inputs=self._inputs,
            settings=self._run.settings,
            model=self._run.model,
            is_repaired=is_repaired,
            prompts=np.unique(self._checksums)[:_SKETCH_SIZE].tolist(),
            folders=self._source.folders.for_record,
        )

    def _parts_that_fresh_replaces(self) -> list[str]:
        """A run over some of the rows replaces only some of the answers, so then all stay."""
        if not self._options.fresh or self._options.retry_failed or self._source.is_part:
            return []
        runs = [self._workspace.old.settings, *(run.settings for run in self._earlier_runs)]

        def is_this_job(settings: dict[str, str] | None) -> bool:
            return settings is None or any(
                set(differing(settings, one)) <= set(_NOT_IN_A_PART)
                for one in [self._run.settings, *runs]
            )

        return self._workspace.replaced_parts(self._job.step.saved_since, is_this_job)


@dataclass
class _RecordsFile:
    """What the writer needs to keep the job's memory. It may be sent to a worker."""

    workspace: Workspace
    job_record: JobRecord
    runs: list[Run]  # This run, and then its corrections.
    earlier: Records | None
    least_answers: int  # With fewer, the old output is better than the new one.
    may_change: bool  # Whether rows may get other answers than they had.
    replaced_parts: list[str]
    first_paths: FirstPaths

    def __post_init__(self) -> None:
        self.path = self.workspace.records_path
        self._ids = [run.id for run in self.runs]
        self._all = (self.earlier.runs if self.earlier else {}) | {run.id: run for run in self.runs}
        self._keys = {
            name: RowKeys(run.fields, run.images, self.first_paths)
            for name, run in self._all.items()
        }

    def line(self, record: Record) -> bytes:
        if record.answer is None:
            return b""
        name = record.origin or self._ids[-1 if record.answered_by == CORRECTIONS else 0]
        return record_line(record, self._keys[name].of(record.element), name)

    def first_lines(self) -> Iterator[bytes]:
        remembers = self.may_change or len(self.runs) > 1
        history = self.earlier.history(with_answers=remembers) if self.earlier else ()
        return itertools.chain([header_line(self._all.values())], history)

    def before_commit(self, checksums: dict[str, str], stats: Stats) -> None:
        workspace = self.workspace
        if workspace.old_outputs() and stats.answers < max(1, self.least_answers):
            advice = "Add --overwrite to replace it all the same." if stats.answers else ""
            raise BeamVLLMError(
                f"{workspace.destination.path} is left as it was: it has "
                f"{workspace.old.answers:,} answers, and this run has {stats.answers:,}. The first "
                f"failure: {stats.summary()['first_failure']} {advice}"
            )
        record = replace(
            self.job_record,
            **stats.about_columns(stats.added_names()),
            rows=stats.rows,
            answers=stats.answers,
            parts=workspace.sample_of_parts(self.replaced_parts),
        )
        workspace.save_record(record, checksums)

    def after_commit(self) -> None:
        self.workspace.record_tags()
