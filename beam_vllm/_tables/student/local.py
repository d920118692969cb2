"""The student and the model together, over rows that are on this machine."""

import array
import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from beam_vllm._core import Record, Row
from beam_vllm._steps import LocalPass, Sorter, WorkItem
from beam_vllm._tables.question.columns import STUDENT
from beam_vllm._tables.student.sample import Census, DistinctText
from beam_vllm._tables.student.student import (
    BATCH_ROWS,
    Correction,
    Findings,
    Student,
    TrainedStudent,
)


def answer_with_student(
    rows: Iterable[Row],
    student: Student,
    corrections: Sequence[Correction],
    model: LocalPass,
    counts: collections.Counter[str],
    deliver: Callable[[Record], None],
) -> Findings | None:
    """Delivers a record for each row. There are no findings if there was no row to learn from."""
    table = _Table(rows, student)
    trained = train_on(table.drawn(), table.census, student, corrections, model)
    # The first row of each text stands for the request that was made in training.
    paid = {key: record.paid_tokens for key, record in trained.answers.items()}

    def left_for_model() -> Iterator[Row]:
        for batch, questions in table.batches():
            settled = zip(batch, questions, trained.settle(batch, questions), strict=True)
            for row, question, record in settled:
                # An answer that an earlier run has paid for is better than the student's.
                if not record or (record.answered_by == STUDENT and model.has_saved(row)):
                    yield row
                elif question and question.key in paid:
                    deliver(record._replace(paid_tokens=paid.pop(question.key)))
                else:
                    counts["unasked_rows"] += 1
                    deliver(record)

    model.answer(left_for_model(), lambda outcome: deliver(outcome.output))
    return trained.findings if table.census.rows else None


def train_on(
    drawn: Sequence[DistinctText],
    census: Census,
    student: Student,
    corrections: Sequence[Correction],
    model: LocalPass,
) -> TrainedStudent:
    def ask(rows: list[Row]) -> list[Record]:
        # Outcomes come in any order, and only a row's position comes back with it.
        numbered = [row.copy_with_state() for row in rows]
        for place, row in enumerate(numbered):
            row.position = (0, place)
        records: list[Record] = []
        model.answer(numbered, lambda outcome: records.append(outcome.output))
        return sorted(records, key=lambda record: record.position)

    return student.trained(drawn, census, corrections, ask)


class _Table:
    """Keeps the rows in a temporary file, and only a key for each in memory."""

    def __init__(self, rows: Iterable[Row], student: Student) -> None:
        self._share, self._file = student.share, Sorter()
        keys, places, characters = array.array("Q"), array.array("q"), 0
        for place, row in enumerate(rows):
            self._file.add(WorkItem((row, question := student.question_of(row)), None))
            if question:
                keys.append(question.key)
                places.append(place)
                characters += len(question.text)
        self._keys, first, self._rows = np.unique(keys, return_index=True, return_counts=True)
        self._places = np.asarray(places)[first]
        self.census = Census(len(keys), len(self._keys), characters)

    def drawn(self) -> list[DistinctText]:
        if not self.census.rows:
            return []
        is_drawn = self.census.is_drawn(self._keys, self._rows, self._share)
        pairs = zip(self._places[is_drawn].tolist(), self._rows[is_drawn].tolist(), strict=True)
        return [self._file[place].element[1]._replace(rows=rows) for place, rows in pairs]

    def batches(self) -> Iterator[tuple[Sequence[Row], Sequence[DistinctText | None]]]:
        """The rows, and their questions."""
        items = self._file.in_order()
        while batch := [item.element for item in itertools.islice(items, BATCH_ROWS)]:
            yield [row for row, _ in batch], [question for _, question in batch]
