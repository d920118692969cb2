"""The table job from files to a file: its rows, and what becomes of an earlier output."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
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
from beam_vllm._io import Input, Stats, Writer, check_xlsx_size, column_types_of
from beam_vllm._steps import FirstPaths, differing
from beam_vllm._tables.corrections import Corrections, Items, Settled, read_corrections
from beam_vllm._tables.ends.scan import Scan
from beam_vllm._tables.job import TableJob, with_samples
from beam_vllm._tables.memory.job_record import JobRecord
from beam_vllm._tables.memory.old_formats import OldCorrections, OldOutput, is_old_corrections
from beam_vllm._tables.memory.records import (
    KeptAnswers,
    Records,
    RowKeys,
    Run,
    Tally,
    header_line,
    record_line,
)
from beam_vllm._tables.memory.rerun import Earlier, Present, decide
from beam_vllm._tables.memory.spelled_folders import SpelledFolders
from beam_vllm._tables.memory.workspace import Workspace
from beam_vllm._tables.question.columns import CORRECTIONS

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
    drawn_from: int = 0  # How many rows the sample was drawn from.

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
    corrections: Sequence[str] = ()  # The paths of tables.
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
        self._earlier_runs = {
            name: run
            for name, run in (earlier.runs if earlier else {}).items()
            if not is_old_corrections(run)
        }
        kept, counts = self._kept_answers(earlier)
        old = earlier and OldCorrections(earlier, job, workspace.old, self.items, scan.first_paths)
        corrections = self._corrections(old.settled if old else ())
        self._new_corrections = corrections.new if corrections is not None else []
        if not kept and earlier and corrections and not options.fresh:
            kept = self._answers_of_corrected_rows(earlier, corrections)
        is_mixed = not all(map(self._is_this_job, counts))
        self.chain = job.chain(
            [kept] if kept else [],
            corrections,
            note=self._note(counts),
            is_mixed=is_mixed,
            has_answers=bool(counts) and not options.retry_failed,
        )
        readable = job.rows_for(scan.total - scan.unreadable) if scan.is_whole else 0
        settled = max(sum(counts.values()), len(corrections.whole) if corrections else 0)
        self.to_ask = max(0, readable - settled)

        self._replaced_parts = self._parts_that_fresh_replaces()
        # If only the records have some of the answers, later runs must go on from them too.
        is_in_checkpoint = not counts or (
            not workspace.old.is_repaired and workspace.has_old_answers_saved()
        )
        runs = {
            name: run
            for name, run in self._earlier_runs.items()
            if name in counts or self._is_this_job(name)
        }
        records_file = _RecordsFile(
            workspace,
            self._job_record(is_repaired=is_mixed or not is_in_checkpoint),
            self._run,
            runs | (old.runs if old else {}),
            old.other_lines if old else [],
            least_answers=0 if options.retry_failed else self._least_answers(),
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
            job.form.labels_by_key(),
        )

    def run(self, in_pipeline: Callable[["FileJob"], Json] | None = None) -> Json:
        """Gives the summary. `in_pipeline` takes the place of the loop on this thread."""
        self._workspace.add_corrections(self._new_corrections)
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
        if CORRECTIONS in summary["sources"]:
            summary["corrections_file"] = self._workspace.corrections_path
        return summary

    def _check_options(self) -> None:
        destination = self._workspace.destination
        if destination.format == "xlsx":
            check_xlsx_size(self._rows)
        for path in filter(self._workspace.would_replace, self._options.corrections):
            raise ConfigError(
                f"--corrections {path} is the output, which this run would replace. Save "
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

    def _is_this_job(self, run_id: str) -> bool:
        run = self._earlier_runs[run_id]
        return not (run.is_several or differing(run.settings, self._run.settings))

    def _kept_answers(self, earlier: Records | None) -> tuple[KeptAnswers | None, dict[str, int]]:
        """Returns the link that keeps earlier answers, if any, and how many of each run's it keeps.

        Raises if the run is refused.
        """
        workspace, old, options = self._workspace, self._workspace.old, self._options
        kept, tally = None, Tally(0, 0, {}, [])
        if earlier and (options.retry_failed or old.is_repaired):
            kept = KeptAnswers(
                earlier,
                self._earlier_runs,
                self._job.columns,
                self.items,
                old.input_columns,
                self._source.scan.first_paths,
                asks_unsure=options.retry_failed,
            )
            tally = kept.tally()
        runs = [self._earlier_runs[name] for name in tally.runs if old.is_repaired]
        has_output = bool(workspace.old_outputs())
        is_other_input = not (self._checksums or {*old.inputs} <= {*self._inputs})
        rerun = decide(
            Earlier(
                exists=has_output,
                settings=old.settings,
                rows=old.rows,
                is_repaired=old.is_repaired,
                is_saved=has_output and workspace.has_old_answers_saved(),
                has_records=earlier is not None,
                # Nothing says with what settings an earlier release repaired its output.
                repaired_with=[{} if run.is_several else run.settings for run in runs],
            ),
            Present(
                settings=self._run.settings,
                rows=self._rows,
                has_other_prompts=self._share_gone > 0.5 or is_other_input,
                lacks_answered_rows=tally.gone > tally.answers / 2,
                retry_failed=options.retry_failed,
                fresh=options.fresh,
                overwrite=workspace.overwrite,
            ),
        )
        if rerun.action == "refuse":
            workspace.refuse(rerun.reason, advice=rerun.advice)
        return (kept, tally.kept) if rerun.action == "keep" else (None, {})

    def _answers_of_corrected_rows(self, earlier: Records, corrections: Corrections) -> KeptAnswers:
        """A corrected row is not asked, but `evaluate` needs the answer that the model gave it."""
        return KeptAnswers(
            earlier,
            filter(self._is_this_job, self._earlier_runs),
            self._job.columns,
            self.items,
            self._workspace.old.input_columns,
            self._source.scan.first_paths,
            only=corrections.whole,
        )

    def _corrections(self, migrated: Sequence[Settled]) -> Corrections | None:
        stored = read_corrections(self._workspace.corrections_path)
        given = self._options.corrections
        if not (stored or given or migrated):
            return None
        return Corrections(
            given or None,
            self._job,
            self._source.scan,
            self.items,
            is_whole=not self._source.is_part,
            stored=stored,
            migrated=migrated,
        )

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
        old = self._workspace.old  # A correction may have been taken back, so those do not count.
        return int((old.answers - old.corrected) * (1 - self._share_gone))

    def _note(self, kept_runs: Container[str]) -> str:
        """What tells this run's answers from those that the same model gave with other settings."""
        runs = (run for name, run in self._earlier_runs.items() if name in kept_runs)
        first = next((run for run in runs if run.model == self._run.model), None)
        names = differing(first.settings, self._run.settings) if first else ()
        given = self._job.settings.request_fields
        changes = [
            f"{name}={given[name]}"
            if isinstance(given.get(name), int | float)
            else f"other {name.removeprefix('the ')}"
            for name in names
        ]
        return f" ({', '.join(changes)})" if changes else ""

    def _job_record(self, *, is_repaired: bool) -> JobRecord:
        source = self._source
        input_rows = (
            source.drawn_from if source.is_part else source.scan.total * source.scan.is_whole
        )
        return JobRecord(
            version=2,
            inputs=self._inputs,
            settings=self._run.settings,
            model=self._run.model,
            is_repaired=is_repaired,
            prompts=np.unique(self._checksums)[:_SKETCH_SIZE].tolist(),
            folders=self._source.folders.for_record,
            input_rows=self._job.rows_for(input_rows),
            **self._job.about_answers(),
        )

    def _parts_that_fresh_replaces(self) -> list[str]:
        """A run over some of the rows replaces only some of the answers, so then all stay."""
        if not self._options.fresh or self._options.retry_failed or self._source.is_part:
            return []
        runs = [
            self._workspace.old.settings,
            *(run.settings for run in self._earlier_runs.values()),
        ]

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
    run: Run
    earlier_runs: dict[str, Run]  # Those that some lines still come from, by their ids.
    carried_lines: list[bytes]
    least_answers: int  # With fewer, the old output is better than the new one.
    replaced_parts: list[str]
    first_paths: FirstPaths

    def __post_init__(self) -> None:
        self.path, self._id = self.workspace.records_path, self.run.id
        self._runs = self.earlier_runs | {self._id: self.run}
        self._keys = {
            name: RowKeys(run.fields, run.images, self.first_paths)
            for name, run in self._runs.items()
        }

    def line(self, record: Record) -> bytes:
        own = record.replaced if record.answered_by == CORRECTIONS else record
        if own is None or own.answer is None:
            return b""
        name = own.origin or self._id
        return record_line(record, self._keys[name].of(record.element), name)

    def first_lines(self) -> list[bytes]:
        return [header_line(self._runs), *self.carried_lines]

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
            corrected=stats.sources[CORRECTIONS],
            parts=workspace.sample_of_parts(self.replaced_parts),
        )
        workspace.save_record(record, checksums)

    def after_commit(self) -> None:
        self.workspace.record_tags()
