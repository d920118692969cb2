"""What a table job knows about one row. Outputs, summaries and DataFrames are views of this."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from beam_vllm._core.errors import Failure
from beam_vllm._core.requests import Json
from beam_vllm._core.rows import Added, AnsweredRow, Row, in_column_order

Status = Literal["answered", "unsure", "failed"]
TOKEN_KEYS = ("prompt_tokens", "completion_tokens")


class Layout(NamedTuple):
    """What is known beforehand about the columns that a job adds, by their keys."""

    types: Mapping[str, Any] = {}  # Arrow types.
    answer_column: str = ""  # The user's name for the answer, which starts the others' names too.
    labels: tuple[str, ...] = ()  # The columns whose values come from a fixed set.
    questions: tuple[str, ...] = ()  # Their names, if the job has several.
    exploded: tuple[str, ...] = ()  # The columns that hold a list with a value for each item.


class Problem(NamedTuple):
    """Why a row failed, or why its answer is unsure."""

    kind: str
    message: str
    raw: str | None = None  # The model's text, or the server's reply.
    file: str = ""
    line: int = 0

    @classmethod
    def of(cls, failure: Failure) -> "Problem":
        row = failure.example
        place = (row.file, row.line) if isinstance(row, Row) else ()
        return cls(failure.kind, failure.message, failure.raw, *place)


class Record(NamedTuple):
    """One row's answer to one question, or the reason that it has none.

    The records of a row's several questions are joined in one more, which has them as its `parts`.
    """

    position: tuple[int, int]
    cells: Json
    added: Json  # The answer's columns by key, as `free_names` takes them.
    status: Status = "answered"
    problem: Problem | None = None  # Set unless the row is answered.
    cut_off: bool = False
    reply: Json | None = None  # The server's whole reply, for a batch file.
    # The fields from here on are needed only until the record has been counted.
    answered_by: str = ""
    answer: Json | None = None  # Like `added`, but with a schema's value whole, under "answer".
    origin: str = ""  # The earlier run that this answer was kept from, if any.
    layout: Layout = Layout()
    element: Any = None  # The row as it was given.
    attempts: int = 0
    replaced: "Record | None" = None  # For a corrected row, the model's own record, if it has one.
    differs_from_copy: bool = False  # A reviewed copy has another answer, but no mark beside it.
    key: tuple[Any, ...] = ()  # If the row came as a pair, this holds the pair's key.
    about: Json | None = None  # The earlier answers that the question's templates named.
    parts: Mapping[str, "Record | None"] = {}  # By question. One that was not asked has None.
    unused_corrections: tuple[str, ...] = ()  # The skipped questions that a person has answered.

    @property
    def sample(self) -> int | None:
        """The row's number among its samples, if it is asked several times."""
        return self.added.get("sample")

    def for_each_item(self, exploded: Sequence[str]) -> Iterator["Record"]:
        """Gives a record for each item in the `exploded` columns, or one if there is no item.

        Only the first has the token counts, so that those add up to what was used.
        """
        lists = {key: self.added[key] or [None] for key in exploded if key in self.added}
        if not lists:
            yield self
        for place, values in enumerate(zip(*lists.values(), strict=True)):
            added = self.added | dict(zip(lists, values, strict=True))
            yield self._replace(added=added | dict.fromkeys(TOKEN_KEYS) if place else added)

    def with_key(self, row: Any) -> Any:
        """Returns a view of this record as the row came: alone, or in a pair with its key."""
        return (*self.key, row) if self.key else row

    def as_failure(self, names: Mapping[str, str] | None = None) -> Failure:
        """Returns a failed or unsure row as a pipeline's `failures` hold it.

        With `names` for the added columns, its `answer` has those, if there are any.
        """
        assert self.problem
        kind: Any = self.problem.kind
        answer = self._with_columns(Row(), names) if names else None
        details = (self.problem.message, self.attempts, self.problem.raw, self.cut_off, answer)
        return Failure(self.with_key(self.element), kind, *details)

    def as_row(self, names: Mapping[str, str]) -> AnsweredRow:
        """Returns the row with its answer's columns, whose `names` are given by key."""
        given = self.element
        row = given.with_cells(self.cells) if isinstance(given, Row) else Row(self.cells)
        return self._with_columns(row, names)

    def _with_columns(self, row: Row, names: Mapping[str, str]) -> AnsweredRow:
        row.update((names[key], self.added[key]) for key in in_column_order(self.added))
        return AnsweredRow(row, Added(names, self.layout.types, self.layout.answer_column))
