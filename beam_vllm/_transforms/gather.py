"""Gathers a stream's rows across bundles, since a thread has only its bundle's rows in flight."""

from collections.abc import Iterable
from typing import Any

import apache_beam as beam

from beam_vllm._answering import WorkItem
from beam_vllm._transforms.shuffling import at_origin, freeze, thaw
from beam_vllm._types import ConfigError, setting

# Enough for a worker's threads to fill its engine. More would only wait in the engine's queue.
GATHERED_ROWS = 16


class Gather(beam.PTransform):
    """Takes and gives `WorkItem`s. They stay in their windows, whose timers hold the watermark."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def expand(self, items: beam.PCollection) -> beam.PCollection:
        if items.windowing.windowfn.is_merging():
            raise ConfigError(
                setting("gather_seconds") + " keeps rows in Beam's state, which windows that "
                "merge, such as sessions, cannot have. Apply those windows after this step."
            )
        return (
            items
            | "Freeze" >> beam.Map(_keyed).with_output_types(tuple[int, bytes])
            | beam.GroupIntoBatches.WithShardedKey(GATHERED_ROWS, self._seconds)
            | "Thaw" >> beam.FlatMap(_thawed).with_output_types(Any)
        )


def _keyed(item: WorkItem) -> tuple[int, bytes]:
    return 0, freeze(item)


def _thawed(batch: tuple[Any, Iterable[bytes]]) -> Iterable[Any]:
    for frozen in batch[1]:
        yield from at_origin(thaw(frozen))
