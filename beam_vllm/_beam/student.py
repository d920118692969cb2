"""The student in a pipeline: a sample, training on one worker, and the result as a side input."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsIter, AsSingleton
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.decorators import IOTypeHints
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._beam.generate import RunStep
from beam_vllm._beam.metrics import NAMESPACE, StepMetrics
from beam_vllm._beam.shuffling import Origin
from beam_vllm._beam.upstream import CheckFailureRatio, is_bounded
from beam_vllm._core import LOG, ConfigError, Record, errors_spelled, pickling, setting
from beam_vllm._steps import LocalPass, Step
from beam_vllm._tables.question.columns import STUDENT
from beam_vllm._tables.student import (
    BATCH_ROWS,
    Census,
    Correction,
    Findings,
    Student,
    TrainedStudent,
    train_on,
)

# A text's key, with its number of rows, its length, and its pickled `DistinctText`.
_Counted = tuple[bytes, tuple[int, int, bytes]]


class AnswerWithStudent(beam.PTransform):
    """Gives a record for each row, and the findings of the student's training."""

    def __init__(self, student: Student, step: Step, corrections: Sequence[Correction]) -> None:
        super().__init__()
        self._student, self._step, self._corrections = student, step, corrections

    def default_type_hints(self) -> IOTypeHints:
        return IOTypeHints.empty()

    def expand(self, rows: beam.PCollection) -> Any:
        student, step = self._student, self._step
        if not is_bounded(rows):
            with errors_spelled(step.spelling):
                raise ConfigError(
                    f"{setting('student')} needs bounded input, as its promise is about the whole "
                    "table. Leave it out on a stream."
                )
        texts = (
            rows
            | "Questions" >> beam.FlatMap(_question_of, student)
            | beam.WindowInto(GlobalWindows())
            | "CountEqual" >> beam.CombinePerKey(_merged)
        )
        total = beam.CombineGlobally(Census.total_of).with_output_types(Any)
        census = AsSingleton(texts | beam.Map(_census_of).with_output_types(Any) | total)
        drawn = texts | "Sample" >> beam.Filter(_is_drawn, census, student.share)
        train = beam.Map(_trained, AsIter(drawn), census, student, step, self._corrections)
        trained = rows.pipeline | beam.Impulse() | "Train" >> train

        settle = beam.ParDo(_Settle(), AsSingleton(trained)).with_output_types(Any)
        both = rows | "Settle" >> settle
        # The rows that are left are no fair sample, so their failures say little about the job.
        asked = (
            both
            | "Left" >> beam.Filter(lambda item: not isinstance(item, Record))
            | "Model" >> RunStep(replace(step, max_failure_ratio=1))
        )
        settled = both | "Settled" >> beam.Filter(lambda item: isinstance(item, Record))
        records = (settled, asked) | beam.Flatten()
        if step.max_failure_ratio is not None:
            _ = records | CheckFailureRatio(step.max_failure_ratio, step.spelling)
        taken = (
            records | "IsTaken" >> beam.Map(_is_taken) | "Whole" >> beam.WindowInto(GlobalWindows())
        )
        report = beam.Map(_reported, AsSingleton(trained)).with_output_types(Any)
        return records, taken | "Count" >> beam.CombineGlobally(_sums) | "Findings" >> report


def _question_of(element: Any, student: Student) -> Iterable[_Counted]:
    if question := student.question_of(element):
        yield question.key.to_bytes(8), (1, len(question.text), pickling.dumps(question))


def _merged(equal: Iterable[tuple[int, int, bytes]]) -> tuple[int, int, bytes]:
    merged = (0, 0, b"")
    for rows, length, question in equal:
        merged = (merged[0] + rows, length, question) if rows else merged
    return merged


def _census_of(text: _Counted) -> Census:
    _, (rows, length, _) = text
    return Census(rows, 1, rows * length)


def _is_drawn(text: _Counted, census: Census, share: float) -> bool:
    return bool(census.is_drawn(int.from_bytes(text[0]), text[1][0], share))


def _trained(
    _: Any,
    drawn: Iterable[_Counted],
    census: Census,
    student: Student,
    step: Step,
    corrections: Sequence[Correction],
) -> bytes:
    questions = [pickling.loads(data)._replace(rows=rows) for _, (rows, _, data) in drawn]
    metrics = StepMetrics()
    trained = train_on(questions, census, student, corrections, LocalPass(step, metrics.counts))
    del metrics.counts["saved_answers"]  # The step that asks about the other rows counts them too.
    metrics.report()
    return pickling.dumps(trained)


class _Settle(beam.DoFn):
    """Gives a row's record, or else the row itself, for the model."""

    _trained: TrainedStudent | None = None

    def start_bundle(self) -> None:
        self._waiting: list[tuple[Any, Origin]] = []

    def process(
        self,
        element: Any,
        trained: bytes,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> Iterable[Any]:
        self._trained = self._trained or pickling.loads(trained)
        self._waiting.append((element, Origin(timestamp, window, pane)))
        if len(self._waiting) >= BATCH_ROWS:
            yield from self._settled()

    def finish_bundle(self) -> Iterable[Any]:
        yield from self._settled()

    def _settled(self) -> Iterator[WindowedValue]:
        waiting, self._waiting = self._waiting, []
        if not (waiting and self._trained):
            return
        elements = [element for element, _ in waiting]
        questions = [self._trained.student.question_of(element) for element in elements]
        records = self._trained.settle(elements, questions)
        for (element, origin), record in zip(waiting, records, strict=True):
            yield origin.place(record or element)


def _is_taken(record: Record) -> tuple[int, int]:
    return int(record.answered_by == STUDENT), 1


def _sums(pairs: Iterable[tuple[int, int]]) -> tuple[int, int]:
    taken = rows = 0
    for pair in pairs:
        taken, rows = taken + pair[0], rows + pair[1]
    return taken, rows


def _reported(counts: tuple[int, int], trained: bytes) -> Findings:
    findings: Findings = pickling.loads(trained).findings
    Metrics.counter(NAMESPACE, "student_rows").inc(counts[0])
    LOG.info(" ".join(findings.lines(*counts)))
    return findings
