"""What all stages have in common, which is all that a runner knows of them."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from beam_vllm._core import JobRow
from beam_vllm._steps import Step
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.student import Census, DistinctText


class TableSample(NamedTuple):
    """Some of a table's distinct texts, and the size of the whole."""

    texts: Sequence[DistinctText] = ()
    census: Census = Census()


class Stage:
    """One thing that a job does to its rows. A stage overrides only the parts that it needs.

    A runner gives a stage the rows that it `takes`, and the others go past it. The runner first
    calls `prepare`, once. If the stage `asks`, the runner asks its model about each row, and calls
    `answered`. Then the rows go through `process`. A stage may run on many workers at once, so it
    keeps nothing from one row to the next.

    Attributes:
        name: Names the stage in messages and in a pipeline. No two of a question have the same.
        scope: Follows the name in a job with several questions, to tell their stages apart.
        question: The name of the question that it works on.
        step: The model that it needs, if any, with what that model is asked.
        beside: More steps with that same model, which ask about each row together with it.
        asks: Whether the model is asked about each row that the stage takes.
        answers: Whether that model answers the question itself.
        may_settle: Whether it may spare later models a row.
        reads_input: Whether it knows rows by their places, so that one worker must read them all.
        needs_sample: Whether `prepare` learns from the whole table, by `text_of` and `is_drawn`.
        needs_saved: Whether `process` asks its passes which rows have a saved answer.
        batch_size: The most rows that `process` is given at once. If that is more than one, it must
            give one row for each, in their order.
        rows_for_each: How many rows it gives for each one.
        added_types: The Arrow types of the columns that it adds to the question's, by their keys.
    """

    name: str
    scope = ""
    step: Step | None = None
    beside: Sequence[Step] = ()
    asks = answers = reads_input = needs_sample = needs_saved = False
    may_settle = True
    batch_size = rows_for_each = 1
    added_types: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, question: str) -> None:
        self.question = question

    @property
    def id(self) -> str:
        """No two stages of a plan have the same."""
        return self.name + self.scope

    @property
    def turn(self) -> str:
        """Is the same for stages that can use their model together, and empty without a model."""
        return self.step.model.server if self.step else ""

    @property
    def members(self) -> Sequence["Stage"]:
        """The stages whose work it does, which for most is only itself."""
        return (self,)

    def takes(self, item: JobRow) -> bool:
        return item.is_open(self.question)

    def prepare(self, passes: Passes, sample: TableSample) -> Any:
        """Returns what `process` needs for all the rows. It is sent to every worker."""

    def answered(self, item: JobRow, output: Any) -> JobRow:
        """Returns a row with the output that the stage's step gave for it."""
        return item

    def process(self, items: Sequence[JobRow], prepared: Any, passes: Passes) -> Iterable[JobRow]:
        """Gives the rows with whatever the stage settles or adds."""
        return items

    def text_of(self, item: JobRow) -> DistinctText | None:
        """Returns the text by which a row may be drawn for the sample, if it may be."""
        return None

    def is_drawn(self, census: Census, keys: Any, rows: Any) -> Any:
        """Says for texts with these keys and numbers of rows whether the sample has each."""
        raise NotImplementedError

    def least_share_asked(self, rows: int) -> float:
        """For a stage with a sample, returns the least share of so many rows that it passes on."""
        raise NotImplementedError

    def findings(self, prepared: Any, sources: Mapping[str, int], rows: int) -> Iterable[str]:
        """Gives lines for the report. `sources` counts the table's `rows` by who answered."""
        return ()

    def has(self, part: str) -> bool:
        """Whether the stage has its own `prepare` or `process`. A runner can skip the others."""
        return getattr(type(self), part) is not getattr(Stage, part)
