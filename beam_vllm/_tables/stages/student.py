"""The stage in which a small classifier takes the rows that it is sure of."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_vllm._core import JobRow
from beam_vllm._steps import Step
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.question.columns import STUDENT
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.stages.base import Stage, TableSample
from beam_vllm._tables.stages.embedder import Embed
from beam_vllm._tables.stages.model import AskModel
from beam_vllm._tables.student import Census, DistinctText, LabelledRow, Student, TrainedStudent


class UseStudent(Stage):
    """Trains a student on a model's answers for a sample, and lets it label the easy rows.

    Args:
        teacher: The stage whose model it learns from, and which gets the rows that it leaves.
        embedder: The stage that has given the rows their vectors, if there is one.
        corrected: The rows that a person settled, from which it learns too.
    """

    step: Step
    name = STUDENT
    answers = needs_sample = needs_saved = True
    batch_size = 2_000  # The classifier is far quicker on many rows at once.

    def __init__(
        self,
        question: Question,
        teacher: AskModel,
        embedder: Embed | None,
        corrected: Sequence[LabelledRow],
    ) -> None:
        super().__init__(question.name)
        self.step, self._teacher, self._student = teacher.step, teacher, Student(question)
        self._embedder, self._corrected = embedder, corrected

    def text_of(self, item: JobRow) -> DistinctText | None:
        return self._student.text_of(item)

    def is_drawn(self, census: Census, keys: Any, rows: Any) -> Any:
        return census.is_drawn(keys, rows, self._student.share)

    def least_share_asked(self, rows: int) -> float:
        return self._student.least_share_asked(rows)

    def prepare(self, passes: Passes, sample: TableSample) -> TrainedStudent:
        ask = functools.partial(passes.outputs, self.step)
        embedder = self._embedder
        embed = functools.partial(embedder.short_vectors_of, passes) if embedder else None
        return self._student.trained(*sample, self._corrected, ask, embed)

    def process(
        self, items: Sequence[JobRow], prepared: TrainedStudent, passes: Passes
    ) -> Iterator[JobRow]:
        for item, record in zip(items, self._student.records_of(items, prepared), strict=True):
            if record and record.answered_by != STUDENT:
                yield self._teacher.answered(item, record)
            # An answer that an earlier run has paid for is better than the student's.
            elif record and not passes.has_saved(self.step, item):
                yield item.updated(self.question, record=record, is_settled=True, vector=None)
            else:
                yield item.updated(self.question, vector=None, saved=None)

    def findings(
        self, prepared: TrainedStudent, sources: Mapping[str, int], rows: int
    ) -> Iterable[str]:
        return prepared.findings.lines(
            sources.get(STUDENT, 0), rows, is_one_of_several=bool(self.scope)
        )
