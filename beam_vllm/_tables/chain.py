"""Where a job's answers come from: a chain of links, each passing on the rows it does not settle.

The order is answers kept from earlier runs, a person's corrections, the student, the model, and the
fallback. A link takes rows, and gives each one back: as a `Record` if it has settled it, or else as
a `Row`. Whichever link settled a row, a person's values are put into its record at the end.
"""

import collections
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from beam_vllm._core import Failure, Layout, Record, Row, Spelling, spelled
from beam_vllm._steps import LocalPass, Sorter, Step, WorkItem
from beam_vllm._tables.question.columns import STUDENT, failed_record
from beam_vllm._tables.stages.embedder import Embedder
from beam_vllm._tables.student import Correction, Findings, Student, answer_with_student

Deliver = Callable[[Record], None]


def passed_on(record: Record) -> Row:
    """The row for the next link. It carries this record, in case that link does no better."""
    row: Row = record.element.copy_with_state()
    row.earlier = record._replace(element=None, layout=Layout())  # Both are slow to pickle.
    return row


def best_of(record: Record) -> Record:
    """If this link failed the row, an earlier link's unsure answer is kept."""
    earlier = record.element.earlier if isinstance(record.element, Row) else None
    if earlier is None:
        return record
    (read, written), (read_now, written_now) = earlier.paid_tokens, record.paid_tokens
    paid = (read + read_now, written + written_now)
    best = earlier if (record.status, earlier.status) == ("failed", "unsure") else record
    return best._replace(paid_tokens=paid, element=record.element, layout=record.layout)


class Link(Protocol):
    """A link that needs no model."""

    def settle(self, row: Row) -> Record | Row: ...


@dataclass
class ModelLink:
    """One model's pass over the rows, on this machine.

    Attributes:
        student: Takes the rows that it can, and leaves the others to this model.
        findings: What came of the student's training, once it is over.
    """

    step: Step
    name: str
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    student: Student | None = None
    findings: Findings | None = None
    seconds: float = 0

    def answer(
        self,
        rows: Iterable[Row],
        deliver: Deliver,
        corrections: Sequence[Correction] = (),
        *,
        may_stop: bool,
    ) -> None:
        """Delivers the best record that each row now has, whatever its status.

        `may_stop` ends the job if its first rows fail. The student learns from the `corrections`.
        """

        def count(record: Record) -> None:
            self.counts[record.status] += record.answered_by != STUDENT
            deliver(best_of(record))

        began = time.monotonic()
        step = self.step if may_stop else replace(self.step, max_failure_ratio=1)
        model = LocalPass(step, self.counts)
        if self.student:
            self.findings = answer_with_student(
                rows, self.student, corrections, model, self.counts, count
            )
        else:
            model.answer(rows, lambda outcome: count(outcome.output))
        self.seconds += time.monotonic() - began


@dataclass(frozen=True)
class Chain:
    """The links of one run.

    Args:
        first: The links that come before any model.
        correct: Sees each record last, and puts a person's values in it.
        note: Follows a model's name in `answered_by`, where this run's settings need telling apart.
        is_mixed: Whether answers come from more than one source, even with only one model.
        has_answers: Whether some rows are known to have one, which shows that the job can work.
        corrected: The rows that a person settled, with their answers.
    """

    models: Sequence[ModelLink]
    embedder: Embedder | None
    spelling: Spelling
    first: Sequence[Link] = ()
    correct: Callable[[Record], Record] | None = None
    note: str = ""
    is_mixed: bool = False
    has_answers: bool = False
    corrected: Sequence[Correction] = ()

    def answer(self, items: Iterable[Row | Failure], deliver: Deliver) -> None:
        """Delivers one record for each item, in any order."""

        def finish(record: Record) -> None:
            deliver(self.finished(record))

        def to_ask() -> Iterator[Row]:
            for item in self.unasked(items):
                if isinstance(item, Row):
                    yield item
                else:
                    finish(item)

        # Any one model may fail many rows in a row. Only all together say that the job is wrong.
        rows, has_answers = to_ask(), self.has_answers
        rows = self.embedder.prepared(rows) if self.embedder else rows
        for model in self.models[:-1]:
            rows = _unsettled_by(model, rows, finish, self.corrected)
            has_answers = has_answers or bool(model.counts["answered"] or model.counts["unsure"])
        self.models[-1].answer(rows, finish, self.corrected, may_stop=not has_answers)

    def collect(self, items: Iterable[Row | Failure]) -> list[Record]:
        """In input order."""
        records: list[Record] = []
        self.answer(items, records.append)
        return sorted(records, key=lambda record: record.position)

    def unasked(self, items: Iterable[Row | Failure]) -> Iterator[Record | Row]:
        """Each item as the links before the first model leave it."""
        for given in items:
            item = given if isinstance(given, Row) else failed_record(spelled(given, self.spelling))
            for link in self.first:
                if isinstance(item, Row):
                    item = link.settle(item)
            yield item

    def finished(self, record: Record) -> Record:
        """The record as it is written."""
        if self.note and not record.origin and record.answered_by == self.models[0].name:
            record = record._replace(answered_by=record.answered_by + self.note)
        if self.correct:
            record = self.correct(record)
        if (self.is_mixed or len(self.models) > 1) and record.status != "failed":
            record = record._replace(added=record.added | {"answered_by": record.answered_by})
        return record


def _unsettled_by(
    model: ModelLink, rows: Iterable[Row], deliver: Deliver, corrected: Sequence[Correction]
) -> Iterator[Row]:
    """These rows wait in a temporary file, as the next model may need this one's GPU."""
    waiting = Sorter()

    def take(record: Record) -> None:
        if record.status == "answered":
            deliver(record)
        else:
            waiting.add(WorkItem(passed_on(record), None))

    model.answer(rows, take, corrected, may_stop=False)
    return (item.element for item in waiting.in_order())
