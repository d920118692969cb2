"""The stage that puts the question to a model. A fallback is a second one of these."""

from beam_vllm._core import JobRow, QuestionState, Record
from beam_vllm._steps import Step
from beam_vllm._tables.stages.base import Stage


class AskModel(Stage):
    """Asks a model about each open row, and settles the rows that it is sure of.

    Args:
        note: Follows the model's name in `answered_by`.
    """

    step: Step
    asks = answers = True

    def __init__(self, question: str, name: str, step: Step, note: str = "") -> None:
        super().__init__(question)
        self.name, self.step, self._note = name, step, note

    def takes(self, item: JobRow) -> bool:
        state = item.state(self.question)
        return not (item.unreadable or state.is_settled or state.asked_by == self.name)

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
