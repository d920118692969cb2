"""The DoFn that asks."""

from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from apache_beam.ml.inference.base import PredictionResult
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._answering import Asker, Step
from beam_vllm._tasks import Outcome
from beam_vllm._transforms.metrics import Counters
from beam_vllm._transforms.shuffling import Origin

_REPORT_ROWS = 256


class Ask(beam.DoFn):
    """Submits in `process`, emits what has finished, and drains in `finish_bundle`.

    Results and failures leave by one output, as some runners ignore tags.
    """

    def __init__(self, step: Step, *, prepared: bool) -> None:
        self._step, self._prepared = step, prepared

    def setup(self) -> None:
        self._asker = Asker(self._step, PredictionResult)

    def start_bundle(self) -> None:
        self._asker.drop_open_rows()
        self._counters, self._emitted = Counters(), 0

    # Asking for the window makes Beam call this once for each; it would otherwise multiply the
    # windows of what is emitted by those of the current element.
    def process(
        self,
        element: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> Iterable[Any]:
        asker = self._asker
        try:
            item = element if self._prepared else self._step.prepare(asker.task, element)[0]
            for finished in asker.ask(item, Origin(timestamp, window, pane)):
                yield self._emit(*finished)
        except BaseException as error:
            asker.give_up(error)

    def finish_bundle(self) -> Iterable[Any]:
        try:
            for finished in self._asker.drain():
                yield self._emit(*finished)
        except BaseException as error:
            self._asker.give_up(error)
        self._counters.report()

    def teardown(self) -> None:
        if hasattr(self, "_asker"):  # A runner may tear down a DoFn whose setup failed.
            self._asker.close()

    def _emit(self, output: Any, outcome: Outcome, origin: Origin) -> WindowedValue:
        self._counters.count(outcome)
        self._emitted += 1
        if self._emitted % _REPORT_ROWS == 0:
            self._counters.report()
        return origin.place(output)
