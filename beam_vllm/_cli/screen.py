"""What the command prints of a job: a preview, a try's rows, and the summary."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from beam_vllm._cli.console import STATUS, printable, say
from beam_vllm._cli.flags import as_flags
from beam_vllm._core import Failure, Record, Row, RowFault, is_local, spell, to_json, to_text
from beam_vllm._io import Stats, row_view, with_errors
from beam_vllm._tables.corrections import unmarked_warning
from beam_vllm._tables.job import TableJob
from beam_vllm._tables.question.columns import STUDENT
from beam_vllm._tasks import control_tokens

_NOT_IN_THE_TABLE = {
    "prompt_tokens",
    "completion_tokens",
    "probabilities",
    "scores",
    "error_kind",
}
_LINES_OF_A_CELL, _LINES_OF_AN_ANSWER = 3, 20
_NARROWEST_COLUMN = 10
_MAX_MESSAGE_CHARS = 400
_MOST_LABELS_SHOWN = 8


def preview(items: Iterable[Row | Failure], job: TableJob, count: int) -> None:
    if job.embedder and job.examples and not job.examples.are_all_shown:
        say("A preview starts no model, so its examples are chosen without --embedding_model.")
    step = job.step
    task = step.model.task(step.inference_args)
    for item in itertools.islice(items, count):
        if isinstance(item, Failure):
            text = f"--- would fail: {item.message}"
        else:
            work, prompt = step.prepare(task, item)
            text = f"--- {item.file}, line {item.line}\n{control_tokens.plain(_show(prompt))}"
            if isinstance(work.request, RowFault):
                text = f"--- would fail: {work.request.message}"
        with STATUS.hidden():
            print(printable(spell(text, as_flags)), flush=True)


def _show(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
        return "\n".join(f"[{turn.get('role')}] {_content(turn.get('content'))}" for turn in prompt)
    return to_text(prompt)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return to_text(content)
    return "\n".join(part.get("text") or f"({part.get('type')})" for part in content)


def show_rows(records: list[Record], stats: Stats) -> None:
    """A table on a terminal, and JSON Lines elsewhere."""
    with STATUS.hidden():
        if sys.stdout.isatty():
            names = replace(stats, all_rows=True).added_names()
            print(printable(_table(records, stats.cell_names(), names)))
        else:
            for row in map(row_view(stats), records):
                print(to_json(row).decode())
        sys.stdout.flush()


def show_estimate(lines: Iterable[str], stats: Stats, job: TableJob) -> None:
    with STATUS.hidden():
        print(*lines, *_spread_lines(stats.details(), indent=16), sep="\n", flush=True)
    if job.step.group_by_prefix:
        say(
            "The real run groups its rows by prefix, which a sample cannot show. It should be "
            "quicker."
        )
    if job.student:
        say("This is for the model on every row. What --student saves shows only in the real run.")
    if job.models[1:]:
        say("This is for the first model alone. The fallback gets its failed and unsure rows.")
    if job.step.checkpoint_dir:
        say(f"The sample's answers are saved in {job.step.checkpoint_dir}, for the real run.")


def _table(records: list[Record], cell_names: list[str], names: dict[str, str]) -> str:
    added = [
        name
        for name in names
        if name not in _NOT_IN_THE_TABLE
        and any(with_errors(record).get(name) not in (None, "stop") for record in records)
    ]
    screen = shutil.get_terminal_size().columns
    cell_names = cell_names[: max(1, screen // (_NARROWEST_COLUMN + 2) - len(added))]
    rows = [[*cell_names, *(names[name] for name in added)]]
    for record in records:
        values = [*map(record.cells.get, cell_names), *map(with_errors(record).get, added)]
        rows.append(
            [
                f"{v:.3g}"
                if isinstance(v, float) and n >= len(cell_names)
                else " ".join(to_text(v)[:4000].split())
                for n, v in enumerate(values)
            ]
        )
    widths = _widths([max(map(len, column)) for column in zip(*rows, strict=True)], screen)
    heights = [_LINES_OF_A_CELL] * len(cell_names) + [_LINES_OF_AN_ANSWER] * len(added)
    lines = []
    for row in rows:
        cells = [
            textwrap.wrap(text, width, max_lines=height, placeholder="…")
            for text, width, height in zip(row, widths, heights, strict=True)
        ]
        for parts in itertools.zip_longest(*cells, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        lines.append("  ".join("-" * width for width in widths))
    return "\n".join(lines)


def _widths(wanted: list[int], screen: int) -> list[int]:
    """Narrow columns keep their width, and the wide ones share the rest equally."""
    limit = screen
    while limit > 4 and sum(min(width, limit) + 2 for width in wanted) > screen + 1:
        limit -= 1
    return [max(1, min(width, limit)) for width in wanted]


def report(summary: dict[str, Any], job: TableJob, seconds: float) -> None:
    resumed = sum(model.counts["resumed_rows"] for model in job.models)
    failed: dict[str, int] = dict(summary["failed"])
    unsure = failed.pop("unsure", 0)
    reused = [f"{resumed:,} from the checkpoint"] if resumed else []
    reused += [f"{summary['kept']:,} kept"] if summary["kept"] else []
    counts = [f"{summary['answered']:,} answered" + (f" ({', '.join(reused)})" if reused else "")]
    counts += [f"{unsure:,} unsure"] if unsure else []
    counts += [f"{sum(failed.values()):,} failed", f"{summary['cut_off']:,} cut off"]
    say(f"Done in {tqdm.format_interval(seconds)}: {', '.join(counts)}.")
    if summary["prompt_tokens"] or summary["completion_tokens"]:
        tokens = "Tokens:   {prompt_tokens:,} in prompts, {completion_tokens:,} in answers"
        say(tokens.format_map(summary))
    for line in _spread_lines(summary, indent=10):
        say(line)
    if (share := summary["label_share"]) is not None:
        say(f"          They held {share:.0%} of the model's probability, on average.")
    for model in job.models if job.models[1:] else ():
        own = model.counts
        rows_of_model = own["answered"] + own["unsure"] + own["failed"]
        say(
            f"Model:    {model.name}: {own['answered']:,} of {rows_of_model:,} rows answered, "
            f"{own['prompt_tokens']:,} + {own['completion_tokens']:,} new tokens, "
            f"{tqdm.format_interval(model.seconds)}"
        )
    if findings := job.models[0].findings:
        rows = summary["answered"] + sum(summary["failed"].values())
        for number, line in enumerate(findings.lines(summary["sources"].get(STUDENT, 0), rows)):
            say(("" if number else "Student:").ljust(10) + line)
    if summary["sources"].keys() - {model.name for model in job.models}:
        say("From:     " + ", ".join(f"{name} {n:,}" for name, n in summary["sources"].items()))
    votes = job.settings.vote or 0
    lone_votes = sum(count for share, count in summary["confidences"] if share * votes <= 1)
    if votes > 2 and lone_votes > (summary["answered"] + unsure) / 2:
        advice = "" if job.settings.vote_on else " Name a part with --vote_on."
        say(f"Samples hardly ever agree, so the vote says little.{advice}")
    if files := summary.get("files"):
        say(f"Answers:  {files[0]}" + (f" to {files[-1]}" if files[1:] else ""))
    if guarded := summary.get("guarded"):
        say(f"          {guarded:,} cells got a ' before them, lest a spreadsheet run them.")
    if path := summary.get("corrections_file"):
        say(f"          Its corrections stay in {path}. Delete a line to take one back.")
    if count := summary["unmarked_changes"]:
        say(f"Unmarked: {unmarked_warning(count)}")
    if (folder := job.step.checkpoint_dir) and (files or resumed):
        parts = Path(folder).rglob("answers-*") if is_local(folder) else ()
        size = tqdm.format_sizeof(sum(part.stat().st_size for part in parts), "B, ")
        say(f"Saved:    {folder} ({size * is_local(folder)}{resumed:,} answers reused)")
    if summary["failed"] and files:
        kinds = ", ".join(f"{n:,} {kind}" for kind, n in sorted(summary["failed"].items()))
        say(f"Failures: {summary['failed_file']} ({kinds})")
        say(f"          The first: {summary['first_failure'][:_MAX_MESSAGE_CHARS]}")
        say("          Add --retry_failed to ask only these again, with other settings if need be.")
    if unsure and files:
        say("          To review the unsure rows, edit a copy of an --all_rows output. Put an x in")
        say("          `confirmed` beside each answer that you settle. Give it to --corrections.")
    if summary["cut_off"]:
        say(
            'An answer that was cut off has the finish_reason "length", or fails if it is then '
            "invalid. To lengthen answers, raise --max_tokens."
        )


def _spread_lines(summary: dict[str, Any], indent: int) -> Iterator[str]:
    """What shows a bad prompt: how often each label came up, or how long the answers are."""
    labels = summary["labels"]
    if "answer" not in labels and summary["lengths"]:
        text = "shortest {:,}, median {:,}, nine in ten up to {:,}, longest {:,} tokens"
        yield "Lengths:".ljust(indent) + text.format(*summary["lengths"])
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
