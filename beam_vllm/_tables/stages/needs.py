"""The stage that spares a row the questions that are not for it."""

from collections.abc import Iterator, Sequence
from typing import Any

from beam_vllm._core import JobRow, RowFault, Spelling
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.question.columns import failed_record
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.stages.base import Stage


class SkipUnneeded(Stage):
    """Settles a row with no record if `when` does not hold, or if a needed answer is missing."""

    name = "when"

    def __init__(self, question: Question, spelling: Spelling) -> None:
        super().__init__(question.name)
        self._needs, self._spelling = question.needs, spelling

    def process(self, items: Sequence[JobRow], prepared: Any, passes: Passes) -> Iterator[JobRow]:
        for item in items:
            try:
                is_asked, record = self._needs.are_met(item), None
            except RowFault as fault:
                failure = fault.as_failure(item.element, 0, self._spelling)
                is_asked, record = False, failed_record(failure, item.sample)
            if not is_asked:
                item = item.updated(self.question, record=record, is_settled=True, is_skipped=True)
            yield item
