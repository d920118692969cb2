"""The stages that put questions to a model. A fallback is one more of these."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from beam_vllm._core import JobRow, QuestionState, Record
from beam_vllm._steps import Step
from beam_vllm._tables.stages.base import Stage


class AskModel(Stage):
    """Asks a model about each open row, and settles the rows that it is sure of.

    Args:
        note: Follows the model's name in `answered_by`.
        waits: Whether it takes a turn of its own, even after a stage that has the same model.
    """

    step: Step
    asks = answers = True

    def __init__(
        self, question: str, name: str, step: Step, note: str = "", *, waits: bool = False
    ) -> None:
        super().__init__(question)
        self.name, self._note, self._waits = name, note, waits
        self.step = replace(step, takes=functools.partial(_is_open_to, name, question))

    @property
    def turn(self) -> str:
        return super().turn + self.name * self._waits

    def takes(self, item: JobRow) -> bool:
        return _is_open_to(self.name, self.question, item)

    def answered(self, item: JobRow, output: Record) -> JobRow:
        """Returns the row with the model's record, unless that is worse than the one it has."""
        state, record = item.state(self.question), output
        if record.status != "failed" and self._note:
            record = record._replace(answered_by=record.answered_by + self._note)
        if record.status == "failed" and state.record and state.record.status == "unsure":
            record = state.record
        is_sure = record.status == "answered"
        return item.with_state(
            self.question, QuestionState(record, is_sure, self.name, state.examples)
        )


def _is_open_to(stage: str, question: str, item: JobRow) -> bool:
    state = item.state(question)
    return not (item.unreadable or state.is_settled or state.asked_by == stage)


class AskTogether(Stage):
    """Does the work of several stages that have one model, which then reads each row once."""

    step: Step
    asks = answers = True

    def __init__(self, stages: Sequence[AskModel]) -> None:
        # The first one's prompts decide the order of the rows, so it must be one that sorts them.
        stages = sorted(stages, key=lambda stage: not stage.step.group_by_prefix)
        first, self._stages = stages[0], stages
        super().__init__(first.question)
        self.name, self.scope = first.name, f"({','.join(one.question for one in stages)})"
        self.step, self.beside = first.step, [one.step for one in stages[1:]]

    @property
    def turn(self) -> str:
        return self._stages[0].turn

    @property
    def members(self) -> Sequence[Stage]:
        return self._stages

    def takes(self, item: JobRow) -> bool:
        return any(stage.takes(item) for stage in self._stages)

    def answered(self, item: JobRow, output: Sequence[Record | None]) -> JobRow:
        for stage, record in zip(self._stages, output, strict=True):
            item = stage.answered(item, record) if record else item
        return item
