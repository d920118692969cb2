"""Asks one model several questions about each row, so that it reads the row's text only once.

The requests of a row go out one right after the other. vLLM puts a prompt into its prefix cache as
soon as it schedules it, so the later ones find the text there even while the first is being read.
Nothing can push the text out in between, as it could if they waited for the first answer. Other
servers may cache only what they have finished reading, so there a long row's requests do wait.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from beam_vllm._core import JobRow
from beam_vllm._steps.asker import Asker, RowAsker
from beam_vllm._steps.work_item import NotAsked, WorkItem
from beam_vllm._tasks import Answer, Outcome, PreparedRequest

_SHORTEST_TO_WAIT_FOR = 4096  # In bytes. Hosted APIs cache no prompt of under 1,024 tokens.


def with_saved_noted(item: WorkItem, question: str) -> Any:
    """Returns an item's row, which now holds what the checkpoint has for this question."""
    row: JobRow = item.element
    return row.updated(question, saved=item.saved) if any(item.saved) else row


@dataclass(slots=True)
class _OpenRow:
    outcome: Outcome  # Its `parts` are filled in as they come.
    parts: list[Outcome | None]
    unsent: list[tuple[int, WorkItem]]  # Each request, after the place of its asker.
    unanswered: int
    is_guarded: bool
    waits: bool  # Whether the others wait for the answer to the first request that is sent.


class JointAsker(RowAsker):
    """Gives one outcome for each row, whose `parts` and `output` have those of each asker.

    It takes the items of the first asker. For the others, rows must have been through
    `with_saved_noted` if there is a checkpoint. The steps must all have the same model.
    """

    def __init__(self, askers: Sequence[Asker]) -> None:
        self._askers = askers
        self._is_vllm = askers[0].step.model.engine.has_tokenizer

    def ask(
        self, item: WorkItem, origin: Any = None, *, patience: float = 0, is_guarded: bool = True
    ) -> Iterator[Outcome]:
        items = [item, *(_item_for(asker, item.element) for asker in self._askers[1:])]
        unsent = [one for one in enumerate(items) if not isinstance(one[1].request, NotAsked)]
        parts: list[Outcome | None] = [None] * len(items)
        outcome = Outcome(origin, Answer(None), element=item.element, parts=parts)
        waits = not self._is_vllm and any(map(_is_long, items))
        row = _OpenRow(outcome, parts, unsent, len(unsent), is_guarded, waits)
        yield from self._go_on(row)
        wait_until = patience and time.monotonic() + patience
        for asker in self._askers:
            yield from self._finished(asker.collect(wait_until))

    def drain(self) -> Iterator[Outcome]:
        # A request that waits is always that of a later asker, so one turn of each is enough.
        for asker in self._askers:
            yield from self._finished(asker.drain())

    def drop_open_rows(self) -> None:
        for asker in self._askers:
            asker.drop_open_rows()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for asker in self._askers:
                stack.callback(asker.close)

    def give_up(self, error: BaseException) -> None:
        with contextlib.ExitStack() as stack:
            for asker in self._askers:
                stack.callback(asker.give_up, error)

    def _finished(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        for outcome in outcomes:
            row, place = outcome.tag
            outcome.tag = None  # The row will hold this outcome, which must not hold the row.
            row.parts[place], row.waits = outcome, False
            row.unanswered -= 1
            yield from self._go_on(row)

    def _go_on(self, row: _OpenRow) -> Iterator[Outcome]:
        """Sends those of a row's requests that need not wait, and gives the row if it is done."""
        while row.unsent:
            place, item = row.unsent.pop(0)
            if outcome := self._askers[place].submit(item, (row, place), is_guarded=row.is_guarded):
                row.parts[place], outcome.tag = outcome, None
                row.unanswered -= 1
            elif row.waits:
                break
        if not row.unanswered:
            row.outcome.output = [part and part.output for part in row.parts]
            yield row.outcome


def _item_for(asker: Asker, row: JobRow) -> WorkItem:
    item = asker.step.prepare(asker.task, row)[0]
    item.saved = row.state(asker.step.question).saved or item.saved
    return item


def _is_long(item: WorkItem) -> bool:
    request = item.request
    return isinstance(request, PreparedRequest) and len(request.payload) >= _SHORTEST_TO_WAIT_FOR
