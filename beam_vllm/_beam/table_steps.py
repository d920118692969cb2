"""A table job's steps in a pipeline: the embedder, the student, and then the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import apache_beam as beam

from beam_vllm._beam.generate import RunStep
from beam_vllm._beam.student import AnswerWithStudent
from beam_vllm._beam.upstream import is_bounded
from beam_vllm._core import ConfigError, Record, Row, setting
from beam_vllm._steps import Step
from beam_vllm._tables.job import TableJob
from beam_vllm._tables.stages.embedder import Embedder
from beam_vllm._tables.student import Correction
from beam_vllm.engines import Endpoint


class Answers(NamedTuple):
    records: beam.PCollection  # One for each row.
    findings: beam.PCollection | None  # Its one element says what came of the student's training.


def answer_rows(
    rows: beam.PCollection,
    job: TableJob,
    step: Step,
    label: str,
    corrections: Sequence[Correction] = (),
) -> Answers:
    """`step` is the job's own, or one with another failure limit."""
    if job.embedder:
        rows = rows | "Embedder" >> _Embed(job.embedder)
    if job.student:
        records, findings = rows | label >> AnswerWithStudent(job.student, step, corrections)
    else:
        records, findings = rows | label >> RunStep(step), None
    if job.embedder:
        records = records | "DropVectors" >> beam.Map(_without_vector).with_output_types(Any)
    return Answers(records, findings)


class _Embed(beam.PTransform):
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        embedder = self._embedder
        is_local = not isinstance(embedder.step.model.engine, Endpoint)
        if is_local and not is_bounded(rows):
            raise ConfigError(
                f"A stream would keep {setting('embedder')} and the model loaded at once, each on "
                "the whole GPU. Leave it out, or give it an Endpoint."
            )
        vectors = beam.Map(lambda _: embedder.example_vectors()).with_output_types(Any)
        of_examples = rows.pipeline | beam.Impulse() | "EmbedExamples" >> vectors
        rows = rows | "EmbedRows" >> RunStep(embedder.step)
        rows = rows | "Vectors" >> beam.Map(embedder.with_vector).with_output_types(Any)
        if is_local:  # The shuffle ends the embedder's work before the model's begins.
            rows = rows | "Wait" >> beam.Reshuffle()
        choose = beam.Map(embedder.with_examples, beam.pvalue.AsSingleton(of_examples))
        return rows | "Examples" >> choose.with_output_types(Any)


def _without_vector(record: Record) -> Record:
    """A failed row may go on to another job, which has examples of its own."""
    row = record.element
    return record._replace(element=row.with_cells(row)) if isinstance(row, Row) else record
