"""Publishes a step's counts as Beam metrics. docs/reference/metrics.md lists them."""

import collections

from apache_beam.metrics import Metrics

from beam_vllm._steps import Asker, count_outcome
from beam_vllm._tasks import Outcome

NAMESPACE = "beam_vllm"
_LATENCY = Metrics.distribution(NAMESPACE, "latency_ms")
_REPORT_ROWS = 256


class StepMetrics:
    """Adds up counts, and reports them now and then, with the gauges of an `asker`'s engine.

    Beam drops updates that are made off the bundle's thread, so each outcome carries its counts.
    """

    def __init__(self, asker: Asker | None = None) -> None:
        self._asker = asker
        self.counts: collections.Counter[str] = collections.Counter()

    def count(self, outcome: Outcome) -> None:
        count_outcome(self.counts, outcome)
        if outcome.seconds is not None:
            _LATENCY.update(round(outcome.seconds * 1000))
        if self.counts["rows"] >= _REPORT_ROWS:
            self.report()

    def report(self) -> None:
        for name, count in (+self.counts).items():
            Metrics.counter(NAMESPACE, name).inc(count)
        self.counts.clear()
        for name, value in self._asker.gauges.items() if self._asker else ():
            Metrics.gauge(NAMESPACE, name).set(value)
