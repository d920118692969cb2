"""The first prompts of a job, as they would be sent. No engine starts."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from beam_vllm._core import JobRow, RowFault, setting, spell, to_text
from beam_vllm._steps import Step
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.report import Report
from beam_vllm._tasks import Task, control_tokens


def preview(plan: Plan, rows: Iterable[JobRow], count: int) -> Report:
    """Returns a report whose text is the prompts of the first `count` rows."""
    steps = [plan.answering_steps(question.name)[0] for question in plan.questions]
    tasks, texts = [step.model.task(step.inference_args) for step in steps], []
    for item in itertools.islice(rows, count):
        if item.unreadable:
            texts.append(f"--- would fail: {item.unreadable.message}")
            continue
        for question, step, task in zip(plan.questions, steps, tasks, strict=True):
            try:
                texts.append(_prompt_of(item, question, step, task))
            except RowFault as fault:
                name = f"{question.name} " if plan.has_several else ""
                texts.append(f"--- {name}would fail: {fault.message}")
    notes = [spell(note, plan.spelling) for note in _notes(plan)]
    return Report(text=spell("\n".join(texts), plan.spelling), summary=notes)


def _prompt_of(item: JobRow, question: Question, step: Step, task: Task) -> str:
    """Returns a heading and a prompt. Raises RowFault if the row would fail."""
    row = item.row
    heading = f"--- {row.file}, line {row.line}" if row.file else f"--- row {row.position[1] + 1}"
    if question.is_one_of_several:
        heading += f": {question.name}"
        if not question.needs.suit_cells(item):
            return f"{heading} is not asked, as its when does not hold"
        heading += f", if {condition}" if (condition := question.needs.in_words()) else ""
        if question.settings.program:
            return f"{heading}\n(A program makes its prompts as it runs.)"
    work, prompt = step.prepare(task, item)
    if isinstance(work.request, RowFault):
        raise work.request
    return f"{heading}\n{control_tokens.plain(_show(prompt))}"


def _notes(plan: Plan) -> Iterator[str]:
    embedded = (one.examples for one in plan.questions if one.settings.embedder is not None)
    if any(examples and not examples.are_all_shown for examples in embedded):
        embedder = setting("embedder")
        yield f"A preview starts no model, so its examples are chosen without {embedder}."
    if plan.settings.ocr_model is not None:
        yield "A preview starts no model, so a mark stands for the text of each scanned page."


def _show(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
        return "\n".join(f"[{turn.get('role')}] {_content(turn.get('content'))}" for turn in prompt)
    return to_text(prompt)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return to_text(content)
    return "\n".join(part.get("text") or f"({part.get('type')})" for part in content)
