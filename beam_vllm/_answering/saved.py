"""Reads a step's checkpoint, and gives each row its saved answers."""

import logging

from beam_vllm._answering.step import Step, WorkItem
from beam_vllm._checkpoint import Index, Record, Tally, read_part
from beam_vllm._filesystems import FILES, list_parts
from beam_vllm._tasks import Task
from beam_vllm._types import RowFault

_LOG = logging.getLogger("beam_vllm")


def read_saved(step: Step, task: Task, path: str) -> tuple[list[Record], Tally]:
    part = read_part(FILES, path, task.key_suffix)
    return part.records, Tally.of(part, step.settings(task))


def index_saved(step: Step, task: Task) -> tuple[Index, Tally]:
    """The whole checkpoint."""
    index, tally, folder = Index(), Tally(), step.checkpoint_dir
    assert folder
    for path in list_parts(folder):
        records, counts = read_saved(step, task, path)
        index.add(records)
        tally.update(counts)
    report_saved(tally, folder)
    return index, tally


def attach_saved(index: Index, step: Step, task: Task, item: WorkItem) -> None:
    if isinstance(item.request, RowFault):
        return
    if step.program:
        item.saved = index.take_calls(item.key, task, item.request)
    elif item.request:
        item.saved = index.take_answer(task, item.request)


def report_saved(tally: Tally, folder: str) -> None:
    if tally.total():
        _LOG.log(
            logging.INFO if tally[()] == tally.total() else logging.WARNING, tally.describe(folder)
        )
