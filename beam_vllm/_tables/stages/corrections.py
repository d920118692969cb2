"""The stages of a person's corrections: one before the models, and one after them."""

from collections.abc import Iterator, Sequence
from typing import Any

from beam_vllm._core import JobRow
from beam_vllm._tables.corrections import Corrections
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.stages.base import Stage


class SkipCorrected(Stage):
    """Settles the rows whose whole answer a person gave, so that no model is asked about them."""

    name, reads_input = "corrected", True

    def __init__(self, question: str, corrections: Corrections) -> None:
        super().__init__(question)
        self._corrections = corrections

    def process(self, items: Sequence[JobRow], prepared: Any, passes: Passes) -> Iterator[JobRow]:
        for item in items:
            is_corrected = self._corrections.settles(item)
            yield item.updated(self.question, is_settled=True) if is_corrected else item


class ApplyCorrections(Stage):
    """Puts a person's values into a row's record, whichever stage gave that record."""

    name, reads_input = "corrections", True

    def __init__(self, question: str, corrections: Corrections) -> None:
        super().__init__(question)
        self._corrections = corrections

    def takes(self, item: JobRow) -> bool:
        return not item.unreadable and self._corrections.is_about(item)

    def process(self, items: Sequence[JobRow], prepared: Any, passes: Passes) -> Iterator[JobRow]:
        for item in items:
            if (state := item.state(self.question)).is_skipped:
                is_unused = self._corrections.has_values_for(item)
                yield item.updated(self.question, has_unused_correction=is_unused)
            else:
                yield item.updated(
                    self.question, record=self._corrections.applied(item, state.record)
                )
