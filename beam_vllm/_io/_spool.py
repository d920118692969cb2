"""Sorts rows through files, so that memory stays level, with or without a pipeline.

Rows are written as sorted segments, and only the segments' names go through Beam. A bundle that is
retried leaves a file behind whose name never arrives, so no row is written twice.
"""

import contextlib
import heapq
import operator
import pickle
import random
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from beam_vllm._core import BeamVLLMError, Record, create_plain, join_path, open_plain, pickling
from beam_vllm._io._input import zstd
from beam_vllm._io._stats import Stats

FAILED, STORED = -1, -2
_WRITTEN_FIELDS = Record._fields.index("answered_by")
_BUFFER_BYTES = 16 << 20
_BYTES_OF_BOOKKEEPING = 200
_MAX_OPEN_SEGMENTS = 32
_MAX_SHARDS_PER_FILE = 8


class Segment(NamedTuple):
    """A sorted stretch of a file. `target` is a shard's number, FAILED or STORED."""

    path: str
    offset: int
    rows: int
    target: int


_Pickled = tuple[tuple[int, int], bytes]  # A record, after its position.


class Spool:
    """Takes records in any order. Each file that it fills has an entry in `flushed`.

    With `all_rows`, failed and unsure rows go to the shards as well as to the failed file. `store`
    gives a record's line in the job's own file of records, or nothing.
    """

    def __init__(
        self, folder: str, num_shards: int, all_rows: bool, store: Callable[[Record], bytes] | None
    ) -> None:
        self._folder, self._num_shards = folder, num_shards
        self._all_rows, self._store = all_rows, store
        self._next_shard = random.randrange(num_shards)
        self.flushed: list[tuple[list[Segment], Stats]] = []
        self._clear()

    def _clear(self) -> None:
        self._for_shards: list[_Pickled] = []
        self._failed: list[_Pickled] = []
        self._stored = bytearray()
        self._size, self._stats = 0, Stats()

    def add(self, record: Record) -> None:
        self._stats.count(record)
        data = _pickled(record)
        if record.problem:
            self._failed.append((record.position, data))
        if self._all_rows or not record.problem:
            self._for_shards.append((record.position, data))
        if self._store:
            self._stored += self._store(record)
        self._size += len(data) + _BYTES_OF_BOOKKEEPING
        if self._size + len(self._stored) >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._size:
            return
        path, segments, offset = new_path(self._folder), [], 0
        with writing(path), create_plain(path) as file:
            for target, rows in self._rows_by_target():
                segments.append(Segment(path, offset, len(rows), target))
                for _, data in rows:
                    file.write(data)
                    offset += len(data)
            if self._stored:  # It reaches the file's end.
                segments.append(Segment(path, offset, 0, STORED))
                file.write(zstd.compress(self._stored, 1))
        self.flushed.append((segments, self._stats))
        self._clear()

    def _rows_by_target(self) -> Iterator[tuple[int, list[_Pickled]]]:
        rows = sorted(self._for_shards, key=operator.itemgetter(0))
        count = min(self._num_shards, _MAX_SHARDS_PER_FILE, len(rows))
        for number in range(count):
            start, end = (len(rows) * n // count for n in (number, number + 1))
            self._next_shard = (self._next_shard + 1) % self._num_shards
            yield self._next_shard, rows[start:end]
        if self._failed:
            yield FAILED, sorted(self._failed, key=operator.itemgetter(0))


def _pickled(record: Record) -> bytes:
    """Pickles those of a record's fields that a file's writer needs."""
    return pickling.dumps(record[:_WRITTEN_FIELDS])


def copy_stored(segments: Iterable[Segment], file: IO[bytes]) -> None:
    """Copies the stored lines to a file, in which compressed pieces can follow one another."""
    for segment in segments:
        with open_plain(segment.path) as source:
            source.seek(segment.offset)
            shutil.copyfileobj(source, file, 1 << 20)


def merge_segments(segments: list[Segment], folder: str) -> Iterator[Record]:
    """Yields the segments' records in input order, with few files open at a time."""
    while len(segments) > _MAX_OPEN_SEGMENTS:
        segments = [
            _write_segment(_merge(segments[start : start + _MAX_OPEN_SEGMENTS]), folder)
            for start in range(0, len(segments), _MAX_OPEN_SEGMENTS)
        ]
    return _merge(segments)


def chain_segments(segments: Iterable[Segment]) -> Iterator[Record]:
    for segment in segments:
        with open_plain(segment.path) as file:
            file.seek(segment.offset)
            for _ in range(segment.rows):
                yield Record(*pickle.load(file))


def _merge(segments: list[Segment]) -> Iterator[Record]:
    yield from heapq.merge(
        *(chain_segments([segment]) for segment in segments), key=operator.itemgetter(0)
    )


def _write_segment(records: Iterator[Record], folder: str) -> Segment:
    path, rows = new_path(folder), 0
    with writing(path), create_plain(path) as file:
        for record in records:
            file.write(_pickled(record))
            rows += 1
    return Segment(path, 0, rows, 0)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BeamVLLMError(
            f"Cannot write {path}: {error.strerror or error}. The output's folder needs room for "
            "twice the output."
        ) from error


def new_path(folder: str) -> str:
    return join_path(folder, uuid.uuid4().hex)
