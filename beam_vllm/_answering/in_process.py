"""Runs a step on this thread, over rows that are in memory. It needs no pipeline."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from beam_vllm._answering.asker import Asker, Finished
from beam_vllm._answering.failure_limits import add_counts, check_ratio, count_of
from beam_vllm._answering.saved import attach_saved, index_saved
from beam_vllm._answering.sorting import Sorter, sort_key
from beam_vllm._answering.step import Step, WorkItem
from beam_vllm._filesystems import list_parts
from beam_vllm._tasks import Outcome, Task


class _Result(NamedTuple):
    """Has the fields of Beam's `PredictionResult`."""

    example: Any
    inference: Any
    model_id: None = None


def answer_in_process(
    rows: Iterable[Any], step: Step, observe: Callable[[Any, Outcome], None]
) -> None:
    """Calls `observe` with each answered row or failure."""
    step = replace(step, id=uuid.uuid4().hex, built_at=time.time())
    asker, count = Asker(step, _Result), add_counts(())
    try:
        for output, outcome, _ in _finished(asker, _items(rows, step, asker.task)):
            observe(output, outcome)
            count = add_counts((count, count_of(output)))
    except BaseException as error:
        asker.give_up(error)
    asker.close()
    if step.max_failure_ratio is not None:
        check_ratio(count, step.max_failure_ratio, step.spelling)


def _items(rows: Iterable[Any], step: Step, task: Task) -> Iterator[WorkItem]:
    folder = step.checkpoint_dir
    index = index_saved(step, task)[0] if folder and list_parts(folder) else None
    sorter = Sorter() if step.group_by_prefix else None
    for place, row in enumerate(rows, 1):
        item, prompt = step.prepare(task, row)
        if index:
            attach_saved(index, step, task, item)
        if sorter:
            item.sort_key = sort_key(step, item, prompt, place)
            sorter.add(item)
        else:
            yield item
    if sorter:
        yield from sorter.in_order()


def _finished(asker: Asker, items: Iterable[WorkItem]) -> Iterator[Finished]:
    for item in items:
        yield from asker.ask(item)
    yield from asker.drain()
