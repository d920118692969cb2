"""The first prompts of a job, as they would be sent. No engine starts."""

import itertools
from collections.abc import Iterable
from typing import Any

from beam_vllm._core import JobRow, RowFault, setting, spell, to_text
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.report import Report
from beam_vllm._tasks import control_tokens


def preview(plan: Plan, rows: Iterable[JobRow], count: int) -> Report:
    """Returns a report whose text is the prompts of the first `count` rows."""
    step, examples = plan.first_step, plan.question.examples
    task, texts = step.model.task(step.inference_args), []
    for item in itertools.islice(rows, count):
        if item.unreadable:
            texts.append(f"--- would fail: {item.unreadable.message}")
            continue
        work, prompt = step.prepare(task, item)
        if isinstance(work.request, RowFault):
            texts.append(f"--- would fail: {work.request.message}")
            continue
        row = item.row
        place = f"{row.file}, line {row.line}" if row.file else f"row {row.position[1] + 1}"
        texts.append(f"--- {place}\n{control_tokens.plain(_show(prompt))}")
    notes = []
    if plan.question.settings.embedder is not None and examples and not examples.are_all_shown:
        note = (
            f"A preview starts no model, so its examples are chosen without {setting('embedder')}."
        )
        notes.append(spell(note, plan.spelling))
    return Report(text=spell("\n".join(texts), plan.spelling), summary=notes)


def _show(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
        return "\n".join(f"[{turn.get('role')}] {_content(turn.get('content'))}" for turn in prompt)
    return to_text(prompt)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return to_text(content)
    return "\n".join(part.get("text") or f"({part.get('type')})" for part in content)
