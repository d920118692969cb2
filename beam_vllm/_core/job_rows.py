"""A row on its way through a table job, with all that the job has found out about it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from beam_vllm._core.errors import Failure
from beam_vllm._core.records import Record
from beam_vllm._core.requests import Request
from beam_vllm._core.rows import Row, as_row


class QuestionState(NamedTuple):
    """How far one row has come with one question."""

    record: Record | None = None  # The best one so far.
    is_settled: bool = False  # No model is to be asked any more.
    asked_by: str = ""  # The name of the stage that last asked a model about it.
    examples: tuple[int, ...] | None = None  # Their places, once they have been chosen.
    vector: Any = None  # What an embedder made of its text.
    is_skipped: bool = False  # The question is not for this row, so its cells stay empty.
    has_unused_correction: bool = False  # It is skipped, although a person has answered it.
    saved: Any = None  # What the checkpoint has for it, while it waits for the row's others.


_UNTOUCHED = QuestionState()


class JobRow(NamedTuple):
    """One row of a job. A stage never changes it, but gives on a changed copy."""

    element: Any  # The row as it was given, which is what a failure hands back.
    row: Row  # Its cells, and its place in the input.
    request: Request | None = None  # The one that it was made from, whose settings apply to it.
    sample: int | None = None  # Its number, if the row is asked several times.
    unreadable: Failure | None = None  # Set for a line or a document that gave no row.
    key: tuple[Any, ...] = ()  # If it came as a pair, this holds the pair's key.
    states: Mapping[str, QuestionState] = {}  # By the name of the question.

    @classmethod
    def of(cls, element: Any) -> "JobRow":
        """Returns a new one for a row of any kind: a dict, a Beam row, a text or a `Request`."""
        return cls(element, as_row(element), element if isinstance(element, Request) else None)

    @classmethod
    def read(cls, item: Row | Failure) -> "JobRow":
        """Returns a new one for what a file's reader gave."""
        if isinstance(item, Row):
            return cls(item, item)
        return cls(item.example, item.example, unreadable=item)

    def state(self, question: str) -> QuestionState:
        return self.states.get(question, _UNTOUCHED)

    def is_open(self, question: str) -> bool:
        """Whether a model may still be asked this question about the row."""
        return not (self.unreadable or self.state(question).is_settled)

    def with_state(self, question: str, state: QuestionState) -> "JobRow":
        return JobRow(*self[:-1], {**self.states, question: state})

    def updated(self, question: str, **changes: Any) -> "JobRow":
        """Returns a copy in which these fields of a question's state are changed."""
        return self.with_state(question, self.state(question)._replace(**changes))

    def with_cells(self, cells: Any) -> "JobRow":
        return self._replace(row=self.row.with_cells(cells))
