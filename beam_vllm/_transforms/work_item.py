"""One use of Generate, an element with its request, and how that travels through a shuffle."""

import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows, NonMergingWindowFn, TimestampCombiner
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._checkpoint import Saved, element_key
from beam_vllm._tasks import ModelSpec, Outcome, PreparedRequest, Task, digest
from beam_vllm._transforms.beam_compat import drops_late_rows, set_windowing
from beam_vllm._types import RowFault, Spelling, as_python, describe, errors_spelled, pickling
from beam_vllm.programs import Program


class Origin(NamedTuple):
    timestamp: Any
    window: Any
    pane: Any

    def place(self, value: Any) -> WindowedValue:
        return WindowedValue(value, self.timestamp, (self.window,), self.pane)


@dataclass(slots=True)
class WorkItem:
    element: Any
    request: PreparedRequest | RowFault | None  # None for a program with no `request_fn`.
    key: str = ""  # What a checkpoint knows the row by.
    saved: Saved = field(default=Saved())
    is_repeat: bool = False  # An equal row goes just before it.
    origin: Origin | None = None  # While it is being sorted or shuffled.
    sort_key: bytes = b""


@dataclass(frozen=True)
class Step:
    model: ModelSpec
    request_fn: Callable[[Any], Any] | None = None
    inference_args: Mapping[str, Any] | None = None
    program: Program | None = None
    checkpoint_dir: str | None = None
    max_failure_ratio: float | None = None
    is_bounded: bool = True
    spelling: Spelling = as_python
    finish: Callable[[Any, Any], Any] | None = None  # Makes a table row of element and inference.
    explain: Callable[[RowFault], RowFault] | None = None
    observe: Callable[[Any, Outcome], None] | None = None  # Sees each output, on the worker.
    notes: Mapping[str, Any] = field(default_factory=dict)  # More settings that keys depend on.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    built_at: float = field(default_factory=time.time)

    def task(self) -> Task:
        with errors_spelled(self.spelling):
            return self.model.with_template().task(self.inference_args)

    def settings(self, task: Task) -> dict[str, str]:
        """A digest of each, by which a rerun can say why saved answers do not fit it."""
        return task.default_settings() | {
            name: digest(value)[:8] for name, value in self.notes.items() if value
        }

    def prepare(self, task: Task, element: Any) -> tuple[WorkItem, Any]:
        """Also gives the plain prompt, if there is one."""
        keyed = self.checkpoint_dir is not None
        if self.program and not self.request_fn:
            return WorkItem(element, None, element_key(element) if keyed else ""), None
        try:
            request = self.request_fn(element) if self.request_fn else element
            prepared, prompt = task.prepare(request, keyed=keyed)
        except RowFault as fault:
            return WorkItem(element, fault), None
        except Exception as error:
            message = "request_fn raised " + describe(error)
            return WorkItem(element, RowFault("invalid_request", message)), None
        return WorkItem(element, prepared, prepared.key), prompt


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
