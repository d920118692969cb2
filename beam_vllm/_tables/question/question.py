"""One question, checked and ready to be put to a model."""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from beam_vllm._core import JobRow, Json, RowFault, Spelling, is_too_long, set_to, to_json
from beam_vllm._io import ReadSettings
from beam_vllm._steps import READ_BESIDE_PACKAGE, READ_BY_PROGRAM, Step, make_step
from beam_vllm._tables.question.batch import BatchRequestBuilder
from beam_vllm._tables.question.checks import (
    check_can_think,
    check_examples,
    check_student,
    labels_named,
    table_options,
)
from beam_vllm._tables.question.columns import AnswerColumns, ModelRecorder
from beam_vllm._tables.question.examples import Examples
from beam_vllm._tables.question.needs import Needs
from beam_vllm._tables.question.program_inputs import values_read_by
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.row_programs import TableProgram, UserProgram
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.question.several import GivenQuestion
from beam_vllm._tables.values.answer_form import AnswerForm
from beam_vllm._tables.values.items import ExplodedList
from beam_vllm._tasks import ModelSpec, Task, read_choices


class Question:
    """What each row is asked, and the columns that its answer becomes. Building it checks both.

    Args:
        model: The first one that is asked, whose task says what the answers are.
        needs: What a row must have to be asked, which a job's only question leaves empty.
        builder: Makes a row's request, without examples.
        input_columns: Those of the job's input, if they are known.
        read_settings: Those of the input's files, which may serve the examples too.
        batch: Makes the requests of a batch file, whose lines go as they are.
        output_format: That of the output, if there is one.

    Attributes:
        name: What a row's records for this question are kept by.
        is_one_of_several: Whether it is among a job's `questions`.
        exploded: The list in its answer that has a row for each item, if any.
        builder: Makes a row's request, with its examples.
        plain_builder: Makes it without them.
        options: What is added to a request that has a form. A batch file's get nothing.
    """

    def __init__(
        self,
        model: ModelSpec,
        given: GivenQuestion,
        needs: Needs,
        builder: RequestBuilder,
        spelling: Spelling,
        *,
        input_columns: Sequence[str] = (),
        read_settings: ReadSettings | None = None,
        batch: BatchRequestBuilder | None = None,
        output_format: str = "",
    ) -> None:
        settings, self.needs, self.is_one_of_several = given.settings, needs, given.own is not None
        self.name, self.settings, self.is_batch = settings.name, settings, batch is not None
        options = table_options(model.task_class.name, settings)
        has_question = (given.own or {}).get("prompt") is not None
        options = options._replace(shares_text=self.is_one_of_several, has_question=has_question)
        task = model.task(settings.request_fields)
        self.options = None if batch else options
        self.form, self.builder, self.plain_builder = _form_of(task, settings), builder, builder
        self.examples: Examples | None = None
        if settings.student:
            check_student(task.name, settings)
        if settings.examples is not None:
            check_examples(task.name, settings)
            are_shared = given.own is not None and "examples" not in given.own
            examples = Examples(
                *(settings, builder, self.form, input_columns, read_settings),
                are_shared=are_shared and settings.example_answer is None,
            )
            if examples.items:
                self.examples, self.builder = examples, builder.with_examples(examples.shown_to)

        kind, schema = task.name, task.answer_schema()
        types: Json = {"sample": pa.int64()} if settings.answers_per_row else {}
        self._step_fields: Json
        if batch:
            needs_usage = batch.task == "embed" and output_format == "batch"
            kind, schema = "batch", None
            self._step_fields = {
                "request_fn": batch,
                "program": batch.embed if needs_usage else None,
            }
        elif settings.program:
            program = UserProgram(settings.program)
            kind, schema = "program", program.schema
            is_open = schema is None and settings.flatten
            self.form = AnswerForm(schema, (), None, settings.answer_column or "", is_open=is_open)
            # Only a result can prove that the program gives a confidence.
            needs_trial = settings.min_confidence is not None
            self._step_fields = {"program": program, "needs_trial": needs_trial}
        else:
            calls = TableProgram(task.name, settings, self.builder, schema, self.examples)
            types |= calls.column_types
            types |= {"confidence": pa.float64()} if options.confidence else {}
            way = {"program": calls} if calls.is_needed else {"key_fn": self.builder.as_stored}
            self._step_fields = {"request_fn": self.builder, "explain": _suggest_too_long, **way}
        if not batch:
            notes = {"show_form": not settings.show_form, "confidence": options.confidence}
            self._step_fields["notes"] = self.builder.template_texts | notes
        types |= {"answered_by": pa.string()} if settings.student else {}
        self.columns = AnswerColumns(kind, schema, settings, types, spelling)
        self._keeps_arrays = output_format == "parquet" and not batch
        explode = settings.explode if settings.flatten else None
        self.exploded = ExplodedList.named(explode, self.form) if explode else None

    @property
    def has_form(self) -> bool:
        return not self.settings.request_fields.keys().isdisjoint(("schema", "regex", "choices"))

    @property
    def labels_to_miss(self) -> list[str]:
        """The labels that its student need not protect."""
        if not self.settings.student:
            return []
        labels = read_choices(self.settings.request_fields["choices"]).labels
        return labels_named(self.settings.student_may_miss, labels)

    def step_for(self, model: ModelSpec, answered_by: str, **fields: Any) -> Step:
        """Returns the step that puts this question to a model. `fields` are more of the step's."""
        check_can_think(model, self.settings)
        return make_step(
            replace(model, table=self.options),
            inference_args=self.settings.request_fields,
            gather_seconds=self.settings.gather_seconds,
            recorder=ModelRecorder(self.columns, answered_by, self._keeps_arrays),
            question=self.name,
            **self._step_fields,
            **fields,
        )

    def fields(self, input_columns: Sequence[str]) -> list[str]:
        """Returns the cells that a row's request is made from, in an input with these columns."""
        return ["url", "body"] if self.is_batch else self.builder.question_fields(input_columns)

    def deciding_settings(self) -> Json:
        """Returns what decides the answers, beside the settings that a step knows of."""
        settings, examples = self.settings, self.examples
        own = {name: getattr(settings, name) for name in ("vote", "vote_on", "combine_prompt")}
        own["examples"] = examples and [examples.count, *map(list, examples.items)]
        own["student"], own["student_may_miss"] = settings.student_share, self.labels_to_miss
        if settings.program:
            values = values_read_by(settings.program)
            # A stored digest may include this package's own names, so none is compared with it.
            names_package = b'"beam_vllm"' in to_json(values)
            own[READ_BESIDE_PACKAGE if names_package else READ_BY_PROGRAM] = ["program", values]
            with contextlib.suppress(TypeError, OSError):
                own["program"] = inspect.getsource(settings.program)
        return own

    def checked_correction(self, values: Json) -> Json:
        """Returns a person's values as a model's would be. Raises ValueError or RowFault."""
        if "answer" in values:
            values = values | {"answer": self.form.checked_part(values["answer"])}
        self.columns.corrected(JobRow.of({}), dict(values))
        return values

    def labels_by_key(self) -> dict[str, list[Any]]:
        """Returns what each of its columns may hold, for those that have labels."""
        return self.form.labels_by_key() | (self.exploded.labels_by_key() if self.exploded else {})


def _form_of(task: Task, settings: TableSettings) -> AnswerForm:
    form, choices = task.default_form(), settings.request_fields.get("choices")
    labels = form.labels if form else () if choices is None else read_choices(choices).labels
    return AnswerForm(task.answer_schema(), labels, form, settings.answer_column or "")


def _suggest_too_long(fault: RowFault) -> RowFault:
    advice = (
        f" For such rows, set {set_to('too_long', 'truncate')} or {set_to('too_long', 'split')}."
    )
    return fault.reworded(fault.message + advice) if is_too_long(fault) else fault
