"""Before they are asked, rows may be gathered, get their saved answers and be sorted."""

from collections.abc import Iterable
from typing import Any

import apache_beam as beam

from beam_vllm._answering import Step, WorkItem, sort_key
from beam_vllm._filesystems import is_local, list_parts
from beam_vllm._transforms import prefix, resume
from beam_vllm._transforms.beam_compat import (
    is_local_runner,
    runs_in_one_process,
    runs_on_one_worker,
)
from beam_vllm._transforms.gather import Gather
from beam_vllm._transforms.shuffling import Origin, forget_windows, freeze, restore_windows


def regroup(elements: beam.PCollection, step: Step) -> beam.PCollection | None:
    """Gives `WorkItem`s, or None if the elements can be asked as they come."""
    pipeline, folder, by_prefix = elements.pipeline, step.checkpoint_dir, step.group_by_prefix
    in_one_process = runs_in_one_process(pipeline)
    can_list = folder and (in_one_process or (is_local_runner(pipeline) and is_local(folder)))
    resumes = bool(list_parts(folder)) if folder and can_list else bool(folder)
    wait = None if step.is_bounded else step.gather_seconds
    if not (resumes or by_prefix or wait):
        return None
    items = elements | "Prepare" >> beam.ParDo(_Prepare(step)).with_output_types(Any)
    if wait:
        items = items | Gather(wait)
    if resumes and in_one_process:
        items = items | "LookUp" >> beam.ParDo(resume.LookUp(step)).with_output_types(Any)
        resumes = False
    if by_prefix and not resumes and (runs_on_one_worker(pipeline) or not step.is_bounded):
        return items | "Sort" >> beam.ParDo(prefix.SortWithinBundles()).with_output_types(Any)
    if not resumes and not by_prefix:
        return items

    items = forget_windows(items)
    if resumes:
        keyed = items | "Freeze" >> beam.Map(_with_keys) | resume.AttachSaved(step)
    else:
        keyed = items | "Freeze" >> beam.Map(_with_sort_key)
    if by_prefix:
        frozen = keyed | prefix.SortByPrefix()
    elif is_local_runner(pipeline):
        frozen = keyed | beam.Values()
    else:  # The join brought equal rows, however many, to one worker.
        frozen = keyed | "Spread" >> beam.GroupByKey() | "Ungroup" >> beam.FlatMap(_values)
    return restore_windows(frozen, elements.windowing)


class _Prepare(beam.DoFn):
    def __init__(self, step: Step) -> None:
        self._step = step

    def setup(self) -> None:
        self._task = self._step.task()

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
    return item.key, item.sort_key, freeze(item)


def _with_sort_key(item: WorkItem) -> tuple[bytes, bytes]:
    return item.sort_key, freeze(item)


def _values(group: tuple[bytes, Iterable[bytes]]) -> Iterable[bytes]:
    return group[1]
