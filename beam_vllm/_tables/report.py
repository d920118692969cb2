"""What a runner returns: a job's counts, and the words that sum them up."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from beam_vllm._core import Json, RowError, Spelling, is_local, set_to, setting, spell
from beam_vllm._steps import UNSURE_ROWS, Step, check_ratio, failed_rows
from beam_vllm._tables.corrections import unmarked_warning
from beam_vllm._tables.passes import Counts
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.stages.base import Stage
from beam_vllm._tables.stages.scans import ReadScans

_MAX_MESSAGE_CHARS = 400
_MOST_LABELS_SHOWN = 8
_INDENT = 10
# The report has these of a sink's details as they are.
_COPIED = (
    *("answered", "unsure", "failures", "first_failure", "cut_off", "prompt_tokens"),
    *("completion_tokens", "files", "failed_file", "table", "input_columns", "added_columns"),
)


class Range(NamedTuple):
    """An estimate of a figure. It has no `value` if it may lie anywhere between its ends."""

    value: float | None
    low: float
    high: float


class Estimate(NamedTuple):
    """What a whole job would take. The time is None if too few rows needed the engine."""

    rows: int
    prompt_tokens: Range
    completion_tokens: Range
    seconds: Range | None
    cost: Range | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """What came of a job. It prints as the command's summary.

    Attributes:
        answered: How many rows have an answer that is not unsure.
        failures: How many rows failed, by the kind of failure.
        first_failure: The message of the first row that failed, or else of the first unsure one.
        labels: How often each label came up, by its column.
        questions: For each of several questions, how many rows it has `answered`, `unsure`,
            `failed` and `skipped`. The counts above are those of whole rows.
        files: The output's files, if it has any.
        failed_file: The file of the failed and unsure rows, if there are any.
        table: With no output, the rows with their answers. A DataFrame gives one of its kind.
        input_columns: Those of the output, or of the `table`, that are the input's.
        added_columns: The names of the others, by what each would be called if no name were taken.
        estimate: For `estimate`, what the whole job would take. The counts are then the sample's.
        text: For `preview` and `estimate`, what they show.
        is_submitted: Whether the job was only submitted, so that nothing is counted here.
        job_id: That of such a job on Dataflow.
        summary: The lines that sum up the run.
        details: All the counts that the summary is made from. Their names may change.
        counters: The models' counts, as Beam's metrics name them.
    """

    answered: int = 0
    unsure: int = 0
    failures: dict[str, int] = field(default_factory=dict)
    first_failure: str | None = None
    cut_off: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    labels: dict[str, dict[str, int]] = field(default_factory=dict)
    questions: dict[str, dict[str, int]] = field(default_factory=dict)
    seconds: float = 0
    files: list[str] = field(default_factory=list)
    failed_file: str | None = None
    table: Any = None
    input_columns: list[str] = field(default_factory=list)
    added_columns: dict[str, str] = field(default_factory=dict)
    estimate: Estimate | None = None
    text: str = ""
    is_submitted: bool = False
    job_id: str | None = None
    summary: list[str] = field(default_factory=list)
    details: Json = field(default_factory=dict)
    counters: Counts = field(default_factory=collections.Counter)

    @property
    def failed(self) -> int:
        """How many rows have no answer."""
        return sum(self.failures.values())

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.text, *self.summary]))


class Work(NamedTuple):
    """What a runner has counted. Each step's figures are under its id."""

    counts: Mapping[str, Counts]
    step_seconds: Mapping[str, float]  # A pipeline measures none.
    seconds: float


def findings_of(prepared: Mapping[Stage, Any], details: Json) -> dict[str, list[str]]:
    """Returns each stage's lines for the report, from what it prepared and the sink's counts."""
    findings: dict[str, list[str]] = {}
    for stage, own in prepared.items():
        counts = details["questions"].get(stage.question, details)
        rows = counts["answered"] + counts["unsure"] + sum(counts["failures"].values())
        lines = list(stage.findings(own, counts["sources"], rows))
        start = f"{stage.question}: " if stage.scope else ""
        findings.setdefault(stage.name, []).extend(start + line for line in lines)
    return findings


def checked_report(plan: Plan, details: Json, work: Work) -> Report:
    """Returns a job's report. If too many rows failed, it raises a RowError that has it."""
    counters = _counts_of(plan.answering_steps(), work)
    report = Report(
        **{name: details[name] for name in _COPIED if name in details},
        labels={column: dict(counts) for column, counts in _labels_in(details).items()},
        questions={name: _statuses(own) for name, own in details["questions"].items()},
        seconds=work.seconds,
        summary=[spell(line, plan.spelling) for line in _summary(plan, details, work, counters)],
        details=details,
        counters=counters,
    )
    try:
        check_failures(details, plan.max_failure_ratio, plan.spelling)
    except RowError as error:
        error.result = report
        raise
    return report


def _counts_of(steps: Iterable[Step], work: Work) -> Counts:
    return sum((work.counts.get(step.id, Counts()) for step in steps), Counts())


def _statuses(own: Json) -> dict[str, int]:
    counts = own | {"failed": sum(own["failures"].values())}
    return {name: counts[name] for name in ("answered", "unsure", "failed", "skipped")}


def _labels_in(details: Json) -> Json:
    """Returns the counts of the labels by their columns, those of several questions too."""
    return dict(details["labels"]) | {
        question if field == "answer" else f"{question}_{field}": counts
        for question, own in details["questions"].items()
        for field, counts in own["labels"].items()
    }


def check_failures(details: Json, max_failure_ratio: float | None, spelling: Spelling) -> None:
    """Raises RowError if a sink's details have too many failed rows."""
    if max_failure_ratio is not None:
        failed = sum(details["failures"].values())
        rows = details["answered"] + details["unsure"] + failed
        count = (rows, failed, f"The first: {details['first_failure']}")
        check_ratio(count, max_failure_ratio, spelling)


def outcome_lines(details: Json) -> Iterator[str]:
    """Gives the part of the summary that a worker can know, which has no time and no metric."""
    yield f"Done: {_counts(details, resumed=0)}."
    yield from spread_lines(details, _INDENT)
    yield from _finding_lines(details)
    yield from _file_lines(None, details, resumed=0)


def _finding_lines(details: Json) -> Iterator[str]:
    for name, lines in details["findings"].items():
        for number, line in enumerate(lines):
            yield ("" if number else f"{name.capitalize()}:").ljust(_INDENT) + line


def _summary(plan: Plan, details: Json, work: Work, counters: Counts) -> Iterator[str]:
    resumed = counters["resumed_rows"]
    yield f"Done in {tqdm.format_interval(work.seconds)}: {_counts(details, resumed)}."
    if details["prompt_tokens"] or details["completion_tokens"]:
        tokens = "Tokens:   {prompt_tokens:,} in prompts, {completion_tokens:,} in answers"
        yield tokens.format_map(details)
    yield from spread_lines(details, _INDENT)
    if (share := details["label_share"]) is not None:
        yield f"          They held {share:.0%} of the model's probability, on average."
    for step in (stage.step for stage in plan.stages if isinstance(stage, ReadScans)):
        own = _counts_of([step], work)
        yield (
            f"Scans:    {model_name(step)} wrote out {own['rows'] - failed_rows(own):,} "
            f"documents, with {own['prompt_tokens']:,} + {own['completion_tokens']:,} new tokens"
        )
    steps = plan.answering_steps()
    if plan.has_several:
        yield from _model_lines(steps, work)
    else:
        yield from (_model_line(step, work) for step in steps if steps[1:])
    yield from _finding_lines(details)
    for question in plan.questions:
        own = details["questions"].get(question.name, details)
        start = f"{question.name}: " if plan.has_several else ""
        if own["sources"].keys() - set(map(model_name, steps)):
            sources = ", ".join(f"{name} {count:,}" for name, count in own["sources"].items())
            yield f"From:     {start}{sources}"
        yield from (start + line for line in _vote_lines(question.settings, own))
    yield from _file_lines(plan.checkpoint_dir, details, resumed)
    if details["cut_off"]:
        yield (
            'An answer that was cut off has the finish_reason "length", or fails if it is then '
            f"invalid. To lengthen answers, raise {setting('max_tokens')}."
        )


def model_name(step: Step) -> str:
    """Returns the name of a step's model, as `answered_by` has it."""
    return step.recorder.name if step.recorder else step.model.settings.model


def _counts(details: Json, resumed: int) -> str:
    # With several questions, the checkpoint gives answers, and these are counts of rows.
    reused = [f"{resumed:,} from the checkpoint"] if resumed and not details["questions"] else []
    reused += [f"{details['kept']:,} kept"] if details["kept"] else []
    counts = [f"{details['answered']:,} answered" + (f" ({', '.join(reused)})" if reused else "")]
    counts += [f"{details['unsure']:,} unsure"] if details["unsure"] else []
    counts += [f"{sum(details['failures'].values()):,} failed", f"{details['cut_off']:,} cut off"]
    return ", ".join(counts)


def _model_line(step: Step, work: Work) -> str:
    own = work.counts.get(step.id, Counts())
    answered = own["rows"] - own[UNSURE_ROWS] - failed_rows(own)
    seconds = work.step_seconds.get(step.id)
    return (
        f"Model:    {model_name(step)}: {answered:,} of {own['rows']:,} rows answered, "
        f"{own['prompt_tokens']:,} + {own['completion_tokens']:,} new tokens"
        + ("" if seconds is None else f", {tqdm.format_interval(seconds)}")
    )


def _model_lines(steps: Sequence[Step], work: Work) -> Iterator[str]:
    """Gives a line for each model of a job with several questions, if it has more than one."""
    names = list(dict.fromkeys(map(model_name, steps)))
    for name in names if names[1:] else ():
        own = _counts_of((step for step in steps if model_name(step) == name), work)
        yield (
            f"Model:    {name}: {own['rows'] - failed_rows(own):,} answers, "
            f"{own['prompt_tokens']:,} + {own['completion_tokens']:,} new tokens"
        )


def _vote_lines(settings: TableSettings, details: Json) -> Iterator[str]:
    votes = settings.vote or 0
    lone_votes = sum(count for share, count in details["confidences"] if share * votes <= 1)
    if votes > 2 and lone_votes > (details["answered"] + details["unsure"]) / 2:
        advice = "" if settings.vote_on else f" Name a part with {setting('vote_on')}."
        yield f"Samples hardly ever agree, so the vote says little.{advice}"


def _file_lines(checkpoint: str | None, details: Json, resumed: int) -> Iterator[str]:
    if files := details.get("files"):
        yield f"Answers:  {files[0]}" + (f" to {files[-1]}" if files[1:] else "")
    if guarded := details["guarded"]:
        yield f"          {guarded:,} cells got a ' before them, lest a spreadsheet run them."
    if path := details.get("corrections_file"):
        yield f"          Its corrections stay in {path}. Delete a line to take one back."
    if count := details["unmarked_changes"]:
        yield f"Unmarked: {unmarked_warning(count)}"
    if checkpoint and (files or resumed):
        parts = Path(checkpoint).rglob("answers-*") if is_local(checkpoint) else ()
        size = tqdm.format_sizeof(sum(part.stat().st_size for part in parts), "B, ")
        yield f"Saved:    {checkpoint} ({size * is_local(checkpoint)}{resumed:,} answers reused)"
    if failed_file := details.get("failed_file"):
        counts = sorted([*details["failures"].items(), ("unsure", details["unsure"])])
        kinds = ", ".join(f"{n:,} {kind}" for kind, n in counts if n)
        retry = set_to("retry_failed", True)
        yield f"Failures: {failed_file} ({kinds})"
        yield f"          The first: {details['first_failure'][:_MAX_MESSAGE_CHARS]}"
        yield f"          Add {retry} to ask only these again, with other settings if need be."
    if details["unsure"] and files:
        all_rows, tables = set_to("all_rows", True), setting("corrections")
        yield f"          To review the unsure rows, edit a copy of an {all_rows} output. Put an x"
        yield f"          in `confirmed` beside each answer that you settle. Give it to {tables}."


def spread_lines(details: Json, indent: int) -> Iterator[str]:
    """Gives what shows a bad prompt: how often each label came up, or how long answers are."""
    for name, own in details["questions"].items():
        counts = _statuses(own) | {"cut off": own["cut_off"], "kept": own["kept"]}
        shown = (f"{n:,} {what}" for what, n in counts.items() if n or what == "answered")
        yield "Question:".ljust(indent) + f"{name}: {', '.join(shown)}"
        if count := own["unused_corrections"]:
            yield (
                " " * indent
                + f"{count:,} of its corrections are not shown, as it skips those rows."
            )
        yield from (" " * indent + line for line in spread_lines(own, 9))
    labels = details["labels"]
    if details["questions"]:
        return
    if "answer" not in labels and details["lengths"]:
        text = "shortest {:,}, median {:,}, nine in ten up to {:,}, longest {:,} tokens"
        yield "Lengths:".ljust(indent) + text.format(*details["lengths"])
    for column, counts in labels.items():
        yield "Labels:".ljust(indent) + f"{column}: " * (column != "answer") + _labels(counts)


def _labels(counts: list[tuple[str, int]]) -> str:
    total, others = sum(count for _, count in counts), counts[_MOST_LABELS_SHOWN:]
    shown = [
        f"{label} {count:,} ({count / total:.0%})" for label, count in counts[:_MOST_LABELS_SHOWN]
    ]
    if others:
        shown.append(f"{len(others):,} others {sum(count for _, count in others):,}")
    return ", ".join(shown)
