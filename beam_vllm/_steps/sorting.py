"""Bringing rows that share a prefix together, so that the engine's prefix cache hits.

A row's key is a chain of hashes, one for each block of its prompt. Sorting by it puts rows side
by side for as long as their prompts agree, wherever that ends.
"""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterator
from typing import Any

from beam_vllm._core import pickling
from beam_vllm._steps.saved import temporary_file_errors
from beam_vllm._steps.step import Step
from beam_vllm._steps.work_item import WorkItem
from beam_vllm._tasks import PreparedRequest, encode

_FIRST_BLOCK_BYTES = 64
_BLOCK_GROWTH = 32  # A block is this fraction of what precedes it, so keys stay short.


def sort_key(step: Step, item: WorkItem, prompt: Any, place: int) -> bytes:
    """Returns what an item is sorted by.

    `prompt` is plain: text, token ids or messages. `place` counts the thread's rows.
    """
    request = item.request if isinstance(item.request, PreparedRequest) else None
    payload = request.payload if request else item.key.encode()
    # Not random: Dask and Spark make a lost share of a shuffle again, and keep the others.
    scatter = zlib.crc32(place.to_bytes(8), zlib.crc32(payload)).to_bytes(4)
    if step.group_by_prefix:  # Equal requests lie side by side, yet many can span several ranges.
        return _prefix_hashes(prompt) + zlib.crc32(payload).to_bytes(4) + scatter[1:]
    if request and request.deterministic:  # Equal rows stay together, and are asked once.
        return item.key.encode()
    return scatter


def _prefix_hashes(prompt: Any) -> bytes:
    text = memoryview(b"" if prompt is None else encode(prompt))
    key, start = bytearray(), 0
    while start < len(text):
        end = start + max(_FIRST_BLOCK_BYTES, start // _BLOCK_GROWTH)
        key += zlib.crc32(text[start:end]).to_bytes(4)[1:]
        start = end
    return bytes(key)


class Sorter:
    """Sorts in a temporary file, as it may be given the whole input."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript("PRAGMA journal_mode = OFF; CREATE TABLE items (sort_key, item)")
        self._count = 0
        self._unpicklable: dict[int, WorkItem] = {}

    def add(self, item: WorkItem) -> None:
        self._count += 1
        try:
            data = pickling.dumps(item)
        except Exception:  # A cell of a table in memory can hold anything.
            data, self._unpicklable[self._count] = b"", item
        with temporary_file_errors("sort the rows"):
            self._db.execute("INSERT INTO items VALUES (?, ?)", [item.sort_key, data])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: int) -> WorkItem:
        """Returns an item by the order in which they were added, from 0."""
        select = "SELECT item FROM items WHERE rowid = ?"
        (data,) = self._db.execute(select, [place + 1]).fetchone()
        item: WorkItem = pickling.loads(data) if data else self._unpicklable[place + 1]
        return item

    def in_order(self) -> Iterator[WorkItem]:
        # Sorting also gathers bad rows, such as all the questions on one over-long document.
        # Two from elsewhere go first, lest a worker's first 100 rows all fail by chance.
        leading = [1, self._count // 2] if self._count > 100 else [0, 0]
        order = "SELECT rowid FROM items ORDER BY rowid NOT IN (?, ?), sort_key"
        with contextlib.closing(self._db) as db, temporary_file_errors("sort the rows"):
            for (rowid,) in db.execute(order, leading):
                yield self[rowid - 1]
