"""The stage that asks each row several times."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from beam_vllm._core import JobRow, Row
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.stages.base import Stage


class Samples(Stage):
    """Gives `count` numbered copies of each row, which from then on are rows of their own."""

    name, may_settle = "samples", False

    def __init__(self, question: str, count: int) -> None:
        super().__init__(question)
        self.rows_for_each = count

    def takes(self, item: JobRow) -> bool:
        return True

    def process(self, items: Sequence[JobRow], prepared: Any, passes: Passes) -> Iterator[JobRow]:
        return self.copies_of(items)

    def copies_of(self, items: Iterable[JobRow]) -> Iterator[JobRow]:
        count = self.rows_for_each
        for item in items:
            file, place = item.row.position
            for number in range(count):
                row = item.row.with_cells(item.row)
                row.position = (file, place * count + number)
                yield item._replace(
                    element=row if isinstance(item.element, Row) else item.element,
                    row=row,
                    sample=number,
                    unreadable=item.unreadable and replace(item.unreadable, example=row),
                )
