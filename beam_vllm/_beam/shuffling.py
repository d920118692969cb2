"""Moves `WorkItem`s between workers and back to their windows: in batches, or sorted by prefix.

The sort is cut into ranges of equal size, chosen from a sample, so a hot prefix spreads over many
ranges and workers.
"""

import bisect
import heapq
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows, NonMergingWindowFn, TimestampCombiner
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._beam.compat import drops_late_rows, set_windowing
from beam_vllm._core import ConfigError, pickling, setting
from beam_vllm._steps import Sorter, WorkItem

# Enough for a worker's threads to fill its engine. More would only wait in the engine's queue.
GATHERED_ROWS = 16
_SAMPLE_SIZE = 10_000
_RANGE_ROWS, _RANGE_BYTES = 1000, 16 << 20
_SORT_ROWS, _SORT_BYTES = 20_000, 64 << 20

_Keyed = tuple[bytes, bytes]
_Sample = tuple[int, int, list[tuple[float, bytes]]]


class Origin(NamedTuple):
    timestamp: Any
    window: Any
    pane: Any

    def place(self, value: Any) -> WindowedValue:
        return WindowedValue(value, self.timestamp, (self.window,), self.pane)


def encode_item(item: WorkItem) -> bytes:
    # The request repeats the element's text, which even light compression removes.
    return zlib.compress(pickling.dumps(item), 1)


def decode_item(encoded: bytes) -> WorkItem:
    item: WorkItem = pickling.loads(zlib.decompress(encoded))
    return item


def forget_windows(items: beam.PCollection, label: str = "ForgetWindows") -> beam.PCollection:
    """Items of all windows may then meet; each carries its own origin."""
    if drops_late_rows(items.pipeline):
        # A shuffle would otherwise let the watermark pass the times that its rows return to.
        earliest = TimestampCombiner.OUTPUT_AT_EARLIEST
        return items | label >> beam.WindowInto(GlobalWindows(), timestamp_combiner=earliest)
    if items.windowing.is_default():
        return items
    return items | label >> beam.WindowInto(GlobalWindows())


def restore_windows(encoded: beam.PCollection, windowing: beam.Windowing) -> beam.PCollection:
    items = encoded | "Decode" >> beam.Map(decode_item)
    if not windowing.is_default():
        window_fn = _OriginalWindow(windowing.windowfn.get_window_coder())
        items = items | "RestoreWindows" >> beam.WindowInto(window_fn)
    items = items | "RestoreTimes" >> beam.FlatMap(at_origin).with_output_types(Any)
    set_windowing(items, windowing)
    return items


def at_origin(item: WorkItem) -> Iterable[Any]:
    assert item.origin
    yield item.origin.place(item)


class _OriginalWindow(NonMergingWindowFn):
    def __init__(self, window_coder: Any) -> None:
        self._window_coder = window_coder

    def assign(self, context: Any) -> list[Any]:
        return [context.element.origin.window]

    def get_window_coder(self) -> Any:
        return self._window_coder


class Gather(beam.PTransform):
    """Gathers a stream's `WorkItem`s across bundles, as a thread has only its bundle in flight.

    They stay in their windows, whose timers hold the watermark.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def expand(self, items: beam.PCollection) -> beam.PCollection:
        if items.windowing.windowfn.is_merging():
            raise ConfigError(
                f"{setting('gather_seconds')} keeps rows in Beam's state, which windows that "
                "merge, such as sessions, cannot have. Apply those windows after this step."
            )
        return (
            items
            | "Encode" >> beam.Map(_keyed).with_output_types(tuple[int, bytes])
            | beam.GroupIntoBatches.WithShardedKey(GATHERED_ROWS, self._seconds)
            | "Decode" >> beam.FlatMap(_decoded).with_output_types(Any)
        )


def _keyed(item: WorkItem) -> tuple[int, bytes]:
    return 0, encode_item(item)


def _decoded(batch: tuple[Any, Iterable[bytes]]) -> Iterable[Any]:
    for encoded in batch[1]:
        yield from at_origin(decode_item(encoded))


class SortByPrefix(beam.PTransform):
    """For bounded input. Takes (sort key, encoded item), and gives the encoded items."""

    def expand(self, keyed: beam.PCollection) -> beam.PCollection:
        borders = keyed | "ChooseRanges" >> beam.CombineGlobally(_ChooseBorders())
        return (
            keyed
            | "AssignRanges" >> beam.Map(_assign_range, beam.pvalue.AsSingleton(borders))
            | beam.GroupByKey()
            | "Sort" >> beam.FlatMap(_sort_range)
        )


class _ChooseBorders(beam.CombineFn):
    """Counts rows and bytes, and keeps the keys with the highest hashes."""

    def create_accumulator(self) -> _Sample:
        return 0, 0, []

    def add_input(self, sample: _Sample, keyed: _Keyed) -> _Sample:
        count, size, drawn = sample
        push = heapq.heappush if len(drawn) < _SAMPLE_SIZE else heapq.heappushpop
        push(drawn, (zlib.crc32(keyed[0]), keyed[0]))
        return count + 1, size + len(keyed[1]), drawn

    def merge_accumulators(self, samples: Iterable[_Sample]) -> _Sample:
        count, size, drawn = self.create_accumulator()
        for more_count, more_size, more_drawn in samples:
            count, size = count + more_count, size + more_size
            drawn = sorted([*drawn, *more_drawn])[-_SAMPLE_SIZE:]
        return count, size, drawn

    def extract_output(self, sample: _Sample) -> list[bytes]:
        count, size, drawn = sample
        keys = sorted(key for _, key in drawn)
        ranges = min(len(keys), math.ceil(max(count / _RANGE_ROWS, size / _RANGE_BYTES)))
        return [keys[len(keys) * i // ranges] for i in range(1, ranges)]


def _assign_range(keyed: _Keyed, borders: list[bytes]) -> tuple[int, _Keyed]:
    return bisect.bisect(borders, keyed[0]), keyed


def _sort_range(group: tuple[int, Iterable[_Keyed]]) -> Iterable[bytes]:
    for chunk in _chunks(group[1]):
        chunk.sort()
        # Two from elsewhere go first, as in `Sorter.in_order`.
        for place in (-1, len(chunk) // 2):
            if len(chunk) > 100:
                yield chunk.pop(place)[1]
        for _, encoded in chunk:
            yield encoded


def _chunks(keyed_rows: Iterable[_Keyed]) -> Iterator[list[_Keyed]]:
    """A range is as a rule one chunk; this bounds the memory when it is not."""
    chunk, size = [], 0
    for keyed in keyed_rows:
        chunk.append(keyed)
        size += len(keyed[1])
        if len(chunk) >= _SORT_ROWS or size >= _SORT_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk


class SortWithinBundles(beam.DoFn):
    """For a stream, whose rows are never held beyond their bundle, and for a lone local worker."""

    def start_bundle(self) -> None:
        self._sorter = Sorter()

    # Asking for the window makes Beam call this once for each.
    def process(self, item: WorkItem, _window: Any = beam.DoFn.WindowParam) -> None:
        self._sorter.add(item)

    def finish_bundle(self) -> Iterable[Any]:
        for item in self._sorter.in_order():
            yield from at_origin(item)
