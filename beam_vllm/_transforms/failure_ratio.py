"""The check of `max_failure_ratio` over all of a pipeline's workers."""

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_vllm._answering import add_counts, check_ratio, count_of
from beam_vllm._types import Spelling


class CheckFailureRatio(beam.PTransform):
    """For bounded input. Takes results and failures, and raises at the end if too many failed."""

    def __init__(self, most: float, spelling: Spelling) -> None:
        self._most, self._spelling = most, spelling

    def expand(self, outputs: beam.PCollection) -> beam.PCollection:
        return (
            outputs
            | "Count" >> beam.Map(count_of)
            | beam.WindowInto(GlobalWindows())
            | beam.CombineGlobally(add_counts)
            | "Check" >> beam.Map(check_ratio, self._most, self._spelling)
        )
