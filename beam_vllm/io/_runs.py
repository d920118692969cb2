"""Sorts rows through files, because a local runner holds a shuffle in memory several times over.

Each bundle writes its rows as sorted runs, and only the runs' names go through Beam. A bundle that
is retried leaves a file behind whose name never arrives, so no row is written twice.
"""

import contextlib
import heapq
import operator
import pickle
import random
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.transforms.window import GlobalWindows

from beam_vllm._filesystems import create_plain, open_plain
from beam_vllm._types import BeamVLLMError, pickling
from beam_vllm.io._entry import Entry, to_entry
from beam_vllm.io._stats import Stats

_BUFFER_BYTES = 16 << 20
_BYTES_OF_BOOKKEEPING = 200
_MAX_OPEN_RUNS = 32
_MAX_SHARDS_PER_FILE = 8


class Run(NamedTuple):
    """A sorted stretch of a file. `shard` is None for failures that go only to their own file."""

    path: str
    offset: int
    rows: int
    shard: int | None


class WriteRuns(beam.DoFn):
    """Emits `(runs, stats)` for each file that it writes."""

    def __init__(self, folder: str, num_shards: int, keep_reply: bool) -> None:
        self._folder = folder
        self._num_shards = num_shards
        self._keep_reply = keep_reply

    def start_bundle(self) -> None:
        self._next_shard = random.randrange(self._num_shards)
        self._clear()

    def _clear(self) -> None:
        self._answered: list[tuple[tuple[int, int], bytes]] = []
        self._failed: list[tuple[tuple[int, int], bytes]] = []
        self._size = 0
        self._stats = Stats()

    def process(self, element: Any) -> Iterator[Any]:
        entry, types = to_entry(element, keep_reply=self._keep_reply)
        self._stats.count(entry, types)
        data = pickling.dumps(tuple(entry))
        (self._failed if entry.failed else self._answered).append((entry.position, data))
        self._size += len(data) + _BYTES_OF_BOOKKEEPING
        if self._size >= _BUFFER_BYTES:
            yield self._flush()

    def finish_bundle(self) -> Iterator[Any]:
        if self._size:
            yield GlobalWindows.windowed_value(self._flush())

    def _flush(self) -> tuple[list[Run], Stats]:
        path, runs, offset = _new_path(self._folder), [], 0
        with writing(path), create_plain(path) as file:
            for shard, rows in self._stretches():
                runs.append(Run(path, offset, len(rows), shard))
                for _, data in rows:
                    file.write(data)
                    offset += len(data)
        stats = self._stats
        self._clear()
        return runs, stats

    def _stretches(self) -> Iterator[tuple[int | None, list[tuple[tuple[int, int], bytes]]]]:
        answered = sorted(self._answered, key=operator.itemgetter(0))
        count = min(self._num_shards, _MAX_SHARDS_PER_FILE, len(answered))
        for number in range(count):
            start, end = (len(answered) * n // count for n in (number, number + 1))
            self._next_shard = (self._next_shard + 1) % self._num_shards
            yield self._next_shard, answered[start:end]
        if self._failed:
            yield None, sorted(self._failed, key=operator.itemgetter(0))


def merge_runs(runs: list[Run], folder: str) -> Iterator[Entry]:
    """Yields the runs' entries in input order, with few files open at a time."""
    while len(runs) > _MAX_OPEN_RUNS:
        runs = [
            _write_run(_merge(runs[start : start + _MAX_OPEN_RUNS]), folder)
            for start in range(0, len(runs), _MAX_OPEN_RUNS)
        ]
    return _merge(runs)


def chain_runs(runs: Iterable[Run]) -> Iterator[Entry]:
    for run in runs:
        with open_plain(run.path) as file:
            file.seek(run.offset)
            for _ in range(run.rows):
                yield Entry(*pickle.load(file))


def _merge(runs: list[Run]) -> Iterator[Entry]:
    yield from heapq.merge(*(chain_runs([run]) for run in runs), key=operator.itemgetter(0))


def _write_run(entries: Iterator[Entry], folder: str) -> Run:
    path, rows = _new_path(folder), 0
    with writing(path), create_plain(path) as file:
        for entry in entries:
            file.write(pickling.dumps(tuple(entry)))
            rows += 1
    return Run(path, 0, rows, None)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BeamVLLMError(
            f"Cannot write {path}: {error.strerror or error}. The output's folder needs room for "
            "twice the output."
        ) from error


def _new_path(folder: str) -> str:
    return str(FileSystems.join(folder, uuid.uuid4().hex))
