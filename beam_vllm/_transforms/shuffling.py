"""How a `WorkItem` travels through a shuffle, and returns to its window."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows, NonMergingWindowFn, TimestampCombiner
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._answering import WorkItem
from beam_vllm._transforms.beam_compat import drops_late_rows, set_windowing
from beam_vllm._types import pickling


class Origin(NamedTuple):
    timestamp: Any
    window: Any
    pane: Any

    def place(self, value: Any) -> WindowedValue:
        return WindowedValue(value, self.timestamp, (self.window,), self.pane)


def freeze(item: WorkItem) -> bytes:
    # The request repeats the element's text, which even light compression removes.
    return zlib.compress(pickling.dumps(item), 1)


def thaw(frozen: bytes) -> WorkItem:
    item: WorkItem = pickling.loads(zlib.decompress(frozen))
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


def restore_windows(frozen: beam.PCollection, windowing: beam.Windowing) -> beam.PCollection:
    items = frozen | "Thaw" >> beam.Map(thaw)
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
