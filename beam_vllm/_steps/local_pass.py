"""Runs a step on this thread, with no pipeline."""

import collections
import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from beam_vllm._steps.asker import Asker, count_outcome
from beam_vllm._steps.failure_limits import FailureLimit
from beam_vllm._steps.joint import JointAsker, with_saved_noted
from beam_vllm._steps.saved import Index, attach_saved, index_saved
from beam_vllm._steps.sorting import Sorter, sort_key
from beam_vllm._steps.step import Step
from beam_vllm._steps.work_item import WorkItem
from beam_vllm._tasks import Outcome, Task


class LocalPass:
    """Runs a step on this thread, with no pipeline. It may be given its rows in several lots.

    Args:
        counts: Gains the counts of each outcome.
        may_group: Whether rows are sorted by their prefixes, if the step asks for that.
    """

    def __init__(
        self,
        step: Step,
        limit: FailureLimit,
        counts: collections.Counter[str],
        *,
        may_group: bool = True,
    ) -> None:
        self._step = step = step.anew()
        self._counts, self._asker = counts, Asker(step, limit.guard())
        self._is_grouped = step.group_by_prefix and may_group
        self._index: Index | None = None
        if step.parts():
            self._index, saved = index_saved(step, self._asker.task)
            counts["saved_answers"] += saved.total()

    def outcomes(
        self, rows: Iterable[Any], others: Sequence["LocalPass"] = ()
    ) -> Generator[Outcome, None, None]:
        """Gives each row's outcome, in any order, with the row's place in `rows` as its tag.

        With `others`, all these passes ask about a row together, and its outcome has `parts`.
        """
        passes = [self, *others]
        for other in others:
            rows = other._with_saved_noted(rows)
        asker = JointAsker([one._asker for one in passes]) if others else self._asker
        with contextlib.closing(asker.ask_all(self._items(rows))) as outcomes:
            for outcome in outcomes:
                for one, part in zip(passes, outcome.parts or [outcome], strict=True):
                    if part:
                        count_outcome(one._counts, part)
                yield outcome

    def _with_saved_noted(self, rows: Iterable[Any]) -> Iterable[Any]:
        if self._index is None:
            return rows
        step, task = self._step, self._asker.task
        items = _with_saved((step.prepare(task, row)[0] for row in rows), step, task, self._index)
        return (with_saved_noted(item, step.question) for item in items)

    def has_saved(self, row: Any) -> bool:
        """Whether an earlier run has paid for this row."""
        if self._index is None:
            return False
        return self._index.has(self._step.prepare(self._asker.task, row)[0].key)

    def _items(self, rows: Iterable[Any]) -> Iterator[WorkItem]:
        items = self._prepared(rows)
        if self._index:
            items = _with_saved(items, self._step, self._asker.task, self._index)
        return _sorted(items) if self._is_grouped else items

    def _prepared(self, rows: Iterable[Any]) -> Iterator[WorkItem]:
        step, task = self._step, self._asker.task
        for place, row in enumerate(rows):
            item, prompt = step.prepare(task, row)
            item.origin = place
            if self._is_grouped:
                item.sort_key = sort_key(step, item, prompt, place + 1)
            yield item


def _with_saved(
    items: Iterator[WorkItem], step: Step, task: Task, index: Index
) -> Iterator[WorkItem]:
    """Gives the items with their saved answers.

    A new row waits until the end for a sampled answer, in case its owner is still to come.
    """
    waiting = Sorter()
    for item in items:
        if item.owner and index.has_only_others(item.key, item.owner):
            waiting.add(item)
        else:
            attach_saved(index, step, task, item)
            yield item
    for item in waiting.in_order():
        attach_saved(index, step, task, item)
        yield item


def _sorted(items: Iterator[WorkItem]) -> Iterator[WorkItem]:
    sorter = Sorter()
    for item in items:
        sorter.add(item)
    yield from sorter.in_order()
