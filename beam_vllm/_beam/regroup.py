"""Before they are asked, rows may be gathered, get their saved answers and be sorted.

In one process, one index holds the whole checkpoint, and rows pass it in their own order. Otherwise
rows and answers are first shuffled by key, so that each worker indexes only its own share.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from beam_vllm._beam.compat import is_local_runner, runs_in_one_process, runs_on_one_worker
from beam_vllm._beam.metrics import NAMESPACE
from beam_vllm._beam.shuffling import (
    Gather,
    Origin,
    SortByPrefix,
    SortWithinBundles,
    decode_item,
    encode_item,
    forget_windows,
    restore_windows,
)
from beam_vllm._core import errors_spelled, is_local, pickling
from beam_vllm._steps import (
    Index,
    SavedCounts,
    SavedReply,
    Step,
    WorkItem,
    attach_saved,
    index_saved,
    list_parts,
    read_saved,
    report_saved,
    sort_key,
)

_KEY_DIGITS_OF_A_GROUP = 5
_lock = threading.Lock()
_indexes: weakref.WeakValueDictionary[str, Index] = weakref.WeakValueDictionary()


def regroup(elements: beam.PCollection, step: Step, *, is_bounded: bool) -> beam.PCollection | None:
    """Gives `WorkItem`s, or None if the elements can be asked as they come."""
    pipeline, folder, by_prefix = elements.pipeline, step.checkpoint_dir, step.group_by_prefix
    in_one_process = runs_in_one_process(pipeline)
    can_list = folder and (in_one_process or (is_local_runner(pipeline) and is_local(folder)))
    resumes = bool(step.parts()) if folder and can_list else bool(folder)
    wait = None if is_bounded else step.gather_seconds
    if not (resumes or by_prefix or wait):
        return None
    items = elements | "Prepare" >> beam.ParDo(_Prepare(step)).with_output_types(Any)
    if wait:
        items = items | Gather(wait)
    if resumes and in_one_process:
        items = items | "LookUp" >> beam.ParDo(_LookUp(step)).with_output_types(Any)
        resumes = False
    if by_prefix and not resumes and (runs_on_one_worker(pipeline) or not is_bounded):
        return items | "Sort" >> beam.ParDo(SortWithinBundles()).with_output_types(Any)
    if not resumes and not by_prefix:
        return items

    items = forget_windows(items)
    if resumes:
        keyed = items | "Encode" >> beam.Map(_with_keys) | "AttachSaved" >> _AttachSaved(step)
    else:
        keyed = items | "Encode" >> beam.Map(_with_sort_key)
    if by_prefix:
        encoded = keyed | SortByPrefix()
    elif is_local_runner(pipeline):
        encoded = keyed | beam.Values()
    else:  # The join brought equal rows, however many, to one worker.
        encoded = keyed | "Spread" >> beam.GroupByKey() | "Ungroup" >> beam.FlatMap(_values)
    return restore_windows(encoded, elements.windowing)


class _StepFn(beam.DoFn):
    def __init__(self, step: Step) -> None:
        self._step = step

    def setup(self) -> None:
        self._task = self._step.task()


class _Prepare(_StepFn):
    def start_bundle(self) -> None:
        self._place = 0

    def process(
        self,
        element: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> Iterable[Any]:
        item, prompt = self._step.prepare(self._task, element)
        item.origin = Origin(timestamp, window, pane)
        self._place += 1
        item.sort_key = sort_key(self._step, item, prompt, self._place)
        yield item


def _with_keys(item: WorkItem) -> tuple[str, bytes, bytes]:
    return item.key, item.sort_key, encode_item(item)


def _with_sort_key(item: WorkItem) -> tuple[bytes, bytes]:
    return item.sort_key, encode_item(item)


def _values(group: tuple[bytes, Iterable[bytes]]) -> Iterable[bytes]:
    return group[1]


def _count(counts: SavedCounts) -> None:
    Metrics.counter(NAMESPACE, "saved_answers").inc(counts.total())


class _LookUp(_StepFn):
    """For a pipeline that runs in one process. Its threads share the index."""

    _index: Index | None = None

    def process(self, item: WorkItem) -> Iterable[Any]:
        if self._index is None:
            with _lock, errors_spelled(self._step.spelling):
                self._index = _indexes.get(self._step.id) or self._build_index()
                _indexes[self._step.id] = self._index
        attach_saved(self._index, self._step, self._task, item)
        yield item

    def _build_index(self) -> Index:
        index, counts = index_saved(self._step, self._task)
        _count(counts)
        return index

    def teardown(self) -> None:
        self._index = None


class _AttachSaved(beam.PTransform):
    """Takes (key, sort key, encoded item), and gives (sort key, encoded item)."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def expand(self, keyed: beam.PCollection) -> beam.PCollection:
        folder = self._step.checkpoint_dir
        parts = (
            keyed.pipeline
            | "Folder" >> beam.Create(self._step.saved_in)
            | "ListParts" >> beam.FlatMap(list_parts)
            | "SpreadParts" >> beam.Reshuffle()
            | "ReadParts" >> beam.ParDo(_ReadPart(self._step)).with_output_types(Any)
        )
        _ = (
            parts
            | "SavedCounts" >> beam.Map(lambda part: part[1])
            | beam.CombineGlobally(SavedCounts.total_of)
            | "Report" >> beam.Map(report_saved, folder)
        )
        records = parts | "GroupRecords" >> beam.FlatMap(_records_in_groups)
        return (
            (keyed | "GroupItems" >> beam.Map(_item_in_group), forget_windows(records, "Records"))
            | beam.Flatten()
            | beam.GroupByKey()
            | "Match" >> beam.ParDo(_Match(self._step))
        )


class _ReadPart(_StepFn):
    def process(self, path: str) -> Iterable[Any]:
        records, counts = read_saved(self._step, self._task, path)
        _count(counts)
        yield records, counts


# A value's first byte says which of the two it is.
_ITEM, _RECORD = b"i", b"r"


def _item_in_group(keyed: tuple[str, bytes, bytes]) -> tuple[str, bytes]:
    key, sort_key, encoded = keyed
    group = (key or sort_key[::-1].hex())[:_KEY_DIGITS_OF_A_GROUP]
    return group, _ITEM + pickling.dumps((sort_key, encoded))


def _records_in_groups(part: tuple[list[SavedReply], SavedCounts]) -> Iterator[tuple[str, bytes]]:
    for record in part[0]:
        yield record.row[:_KEY_DIGITS_OF_A_GROUP], _RECORD + pickling.dumps(tuple(record))


class _Match(_StepFn):
    def start_bundle(self) -> None:
        self._index = Index()

    def process(self, group: tuple[str, Iterable[bytes]]) -> Iterable[tuple[bytes, bytes]]:
        # Two passes, as a million equal rows and their answers may not fit in memory.
        values, index, seen = group[1], self._index, set()
        index.clear()
        index.add(pickling.loads(value[1:]) for value in values if value[:1] == _RECORD)
        for value in values:
            if value[:1] == _ITEM:
                sort_key, encoded = pickling.loads(value[1:])
                item = decode_item(encoded)
                attach_saved(index, self._step, self._task, item)
                item.is_repeat = item.key in seen
                seen.add(item.key)
                yield sort_key, encode_item(item)

    def finish_bundle(self) -> None:
        del self._index
