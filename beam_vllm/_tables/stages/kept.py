"""The stage that gives rows the answers that an earlier run gave them."""

from collections.abc import Iterator, Sequence
from typing import Any

from beam_vllm._core import JobRow
from beam_vllm._tables.memory.kept import KeptAnswers
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.stages.base import Stage


class KeepAnswers(Stage):
    """Settles each row that has an earlier answer.

    With `asks_unsure`, a row whose answer is unsure goes on to the model, and that answer stands
    only if the model fails.
    """

    name, reads_input = "kept", True

    def __init__(self, question: str, kept: KeptAnswers, *, asks_unsure: bool) -> None:
        super().__init__(question)
        self._kept, self._asks_unsure = kept, asks_unsure

    def process(self, items: Sequence[JobRow], prepared: Any, passes: Passes) -> Iterator[JobRow]:
        for item in items:
            if record := self._kept.record_of(item):
                is_settled = not (record.status == "unsure" and self._asks_unsure)
                item = item.updated(self.question, record=record, is_settled=is_settled)
            yield item
