"""A job as a list of stages. This is the one place that knows their order."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from beam_vllm._core import (
    LOG,
    ConfigError,
    JobRow,
    Json,
    Record,
    Spelling,
    as_python,
    setting,
    split_key,
)
from beam_vllm._steps import FailureLimit, Step, checked_ratio
from beam_vllm._tables.ends.scan import choose_grouping
from beam_vllm._tables.ends.sink import JobFacts, KnownAnswers, Sink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.models import QuestionModels, models_of, scans_stage, step_fields
from beam_vllm._tables.order import in_turns
from beam_vllm._tables.question.batch import BatchRequestBuilder
from beam_vllm._tables.question.needs import Needs
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.row_columns import RowColumns
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.question.several import GivenQuestion, errors_naming, given_questions
from beam_vllm._tables.stages.answered_by import AddAnsweredBy
from beam_vllm._tables.stages.base import Stage
from beam_vllm._tables.stages.corrections import ApplyCorrections, SkipCorrected
from beam_vllm._tables.stages.kept import KeepAnswers
from beam_vllm._tables.stages.model import AskModel
from beam_vllm._tables.stages.needs import SkipUnneeded
from beam_vllm._tables.stages.samples import Samples
from beam_vllm._tables.stages.scans import check_documents
from beam_vllm._tables.stages.student import UseStudent
from beam_vllm._tables.values.input_rows import InputRows
from beam_vllm._tasks import ModelSpec


@dataclass(frozen=True)
class Plan:
    """What a job does to its rows. `build_plan` makes one, and a runner runs it.

    Attributes:
        settings: The whole job's. Each of the `questions` has its own too.
        spelling: How the job's messages name its settings.
        has_answers: The questions that some rows have an answer to, which shows that they work.
    """

    stages: tuple[Stage, ...]
    questions: tuple[Question, ...]
    columns: RowColumns
    settings: TableSettings
    spelling: Spelling
    max_failure_ratio: float | None
    has_answers: frozenset[str]

    @property
    def has_several(self) -> bool:
        """Whether the job has `questions`, which is so even if it lists only one."""
        return self.settings.questions is not None

    @property
    def rows_for_each(self) -> int:
        """How many records there are for each row of the input."""
        return math.prod(stage.rows_for_each for stage in self.stages)

    @property
    def added_types(self) -> Json:
        """The Arrow type of each column that a row may gain, by its key."""
        return self.columns.joined({one.name: self._types_of(one) for one in self.questions})

    def _types_of(self, question: Question) -> Json:
        columns, types = question.columns, dict(question.columns.types)
        if columns.schema is not None and not any(key.startswith("answer") for key in types):
            types = {"answer": columns.answer_type} | types
        # By default, a model gives an answer that has a form without thinking.
        may_think = question.settings.thinking or not (self.has_several and question.has_form)
        if columns.task == "chat" and may_think:
            types["reasoning"] = pa.string()
        for stage in self.stages:
            types |= stage.added_types if stage.question == question.name else {}
        return types

    def answering_steps(self, question: str | None = None) -> list[Step]:
        """Returns the steps that put one question, or any, to a model, in their order."""
        members = (one for stage in self.stages for one in stage.members)
        steps = [one.step for one in members if one.step and one.asks and one.answers]
        return [step for step in steps if question in (None, step.question)]

    @property
    def first_step(self) -> Step:
        """The step of the first model that the first question is put to."""
        return self.answering_steps(self.questions[0].name)[0]

    @property
    def checkpoint_dir(self) -> str | None:
        """The folder that holds the answers of all the job's models."""
        return self.first_step.shared_dir or self.first_step.checkpoint_dir

    def limit_of(self, step: Step, *, has_answers: bool, is_bounded: bool = True) -> FailureLimit:
        """Returns the failures that stop a step. `has_answers` says whether earlier ones gave any.

        One model may fail many rows in a row. Only all of them together say that the job is wrong.
        """
        if any(step.id == other.id for other in self.answering_steps(step.question)[:-1]):
            return FailureLimit()
        limit = FailureLimit.of(self.max_failure_ratio, is_bounded=is_bounded)
        is_proven = step.question in self.has_answers if step.question else bool(self.has_answers)
        if has_answers or is_proven:
            return limit._replace(first_rows=False)
        return limit._replace(question=step.question if self.has_several else "")

    def on_a_sample(self) -> "Plan":
        """Returns the plan without the stages that need the whole table."""
        return replace(self, stages=tuple(one for one in self.stages if not one.needs_sample))

    def check_columns(self, columns: Sequence[str] | None) -> None:
        """Raises unless a transform's rows suit the job. Only a Beam schema gives `columns`."""
        for question in self.questions:
            with errors_naming(question.name if self.has_several else None):
                question.needs.check(columns)
                if columns is not None:
                    question.builder.check(columns)
        if self.settings.ocr_model is not None and columns is not None:
            check_documents(columns)

    @property
    def record_of(self) -> Callable[[JobRow], Record]:
        """Gives the record of a row that has been through all the stages."""
        # Few answers come with reasoning, so a row has that column only if it is filled.
        keys = [key for key in self.added_types if split_key(key)[1] != "reasoning"]
        is_typed = all(one.columns.layout.types for one in self.questions)
        keys = keys if is_typed else list(self.columns.layout.types)
        return functools.partial(self.columns.record_of, keys)


def first_builder(task: str, settings: TableSettings) -> RequestBuilder:
    """Returns what makes the requests of a job's first question, by which its input is scanned."""
    given = given_questions(task, settings)[0]
    with errors_naming(None if given.own is None else given.settings.name):
        return RequestBuilder(given.task, given.settings, given.words)


def build_plan(
    model: ModelSpec,
    settings: TableSettings,
    spelling: Spelling = as_python,
    *,
    source: Source | None = None,
    sink: Sink | None = None,
    fallback: ModelSpec | None = None,
    corrections: Any = None,
    batch: BatchRequestBuilder | None = None,
    has_model_files: bool = True,
) -> Plan:
    """Checks a job's settings, its tables and its output, and returns its plan.

    It starts no engine. A transform has neither a source nor a sink, as its rows are not known.

    Args:
        source: Its rows must have been scanned by the `first_builder`.
        fallback: A second model, for the rows that the first fails or is unsure of.
        corrections: One or more tables of answers that a person settled.
        batch: Makes the requests of a batch file, whose lines go as they are.
        has_model_files: Whether this machine can read the model's template, as workers can.
    """
    if fallback and batch:
        raise ConfigError(f"{setting('fallback')} must do the same task, on a table's rows.")
    ratio, model = checked_ratio(settings.max_failure_ratio), model.identified()
    fields, all_given = (
        step_fields(spelling, sink),
        given_questions(model.task_class.name, settings),
    )
    names = [given.settings.name for given in all_given]
    questions: list[Question] = []
    models: dict[str, QuestionModels] = {}
    for place, given in enumerate(all_given):
        with errors_naming(None if given.own is None else names[place]):
            first, second = models_of(given, model, fallback)
            # A job's only question can need no answer, so all that its templates name are cells.
            later = () if given.own is None else names[place:]
            needs = Needs(given, {one.name: one.form for one in questions}, later)
            given = _with_subject(given, needs, questions)
            question = Question(
                *(first, given, needs, _builder(given, needs, source, is_first=not place)),
                spelling,
                input_columns=source.scan.column_names if source else (),
                read_settings=source.read_settings if source else None,
                batch=batch,
                output_format=sink.format if sink else "",
            )
            first_step = models[names[0]].first if place else None
            asking: Json = {"group_by_prefix": _is_grouped(question, first, source, first_step)}
            asking |= {"first_paths": source.scan.first_paths} if source else {}
            models[question.name] = QuestionModels(question, first, second, fields, asking)
            questions.append(question)
    _check_examples(questions)
    columns, scans = RowColumns(questions, spelling), scans_stage(model, settings, source, fields)
    samples = Samples("", settings.answers_per_row) if settings.answers_per_row else None
    known = dict.fromkeys(names, KnownAnswers())
    if source and sink:
        facts = [own.facts(scans, has_model_files=has_model_files) for own in models.values()]
        rows, step = _with_samples(source.input_rows, samples), models[names[0]].first
        rows = replace(rows, changed_columns=("text",) if scans else ())
        folder = step.shared_dir or step.checkpoint_dir
        known = sink.open(JobFacts(facts, columns, rows, corrections, folder))
    own = {
        one.name: _stages_of(one, models[one.name], known[one.name], spelling) for one in questions
    }
    needed = {one.name: one.needs.questions for one in questions}
    stages = [*filter(None, [scans, samples]), *in_turns(own, needed, scans.turn if scans else "")]
    proven = frozenset(name for name in names if known[name].shows_job_works)
    return Plan(tuple(stages), tuple(questions), columns, settings, spelling, ratio, proven)


def _stages_of(
    question: Question, models: QuestionModels, known: KnownAnswers, spelling: Spelling
) -> list[Stage]:
    """Returns one question's stages, in their order."""
    name, kept, corrected = question.name, known.kept, known.corrections
    teacher = AskModel(name, "model", models.first, known.note)
    embedder, second = models.embedder, models.second
    lessons = corrected.lessons if corrected else ()
    # A fallback's limit on failures depends on how the first model did, so it waits for that.
    waits = second is not None and second.model.server == models.first.model.server
    stages = [
        SkipUnneeded(question, spelling) if question.needs else None,
        KeepAnswers(name, kept, asks_unsure=known.asks_unsure) if kept else None,
        SkipCorrected(name, corrected) if corrected else None,
        embedder,
        UseStudent(question, teacher, embedder, lessons) if question.settings.student else None,
        teacher,
        AskModel(name, "fallback", second, waits=waits) if second else None,
        ApplyCorrections(name, corrected) if corrected is not None else None,
        AddAnsweredBy(name) if known.is_mixed or corrected or second else None,
    ]
    for stage in filter(None, stages):
        stage.scope = f"({name})" if question.is_one_of_several else ""
    return list(filter(None, stages))


def _with_subject(given: GivenQuestion, needs: Needs, earlier: Sequence[Question]) -> GivenQuestion:
    """Makes a question about the default column if it names only answers that are about that."""
    named = {answer.question for answer in needs.answers.values()}
    follows = any(one.name in named and not one.builder.prompt for one in earlier)
    if not follows or given.words is not None or needs.names_cells or given.settings.image:
        return given
    return given._replace(
        settings=replace(given.settings, prompt=None), words=given.settings.prompt
    )


def _builder(
    given: GivenQuestion, needs: Needs, source: Source | None, *, is_first: bool
) -> RequestBuilder:
    """Returns what makes a question's requests, once it has checked the source's columns."""
    if source and source.scan.columns:
        needs.check(source.scan.column_names)
    if source and is_first:
        return source.scan.builder
    builder = RequestBuilder(given.task, given.settings, given.words, needs.answers)
    for path, columns in source.scan.columns.items() if source else ():
        builder.check(list(columns), path or "the input", knows_nested_fields=False)
    return builder


def _check_examples(questions: Sequence[Question]) -> None:
    """Says so if the job's examples serve none of its questions, or only some."""
    given = [one for one in questions if one.settings.examples is not None]
    lacking = ", ".join(one.name for one in given if not one.examples)
    if lacking and not any(one.examples for one in given):
        raise ConfigError(
            f"{setting('examples')} has no answer for any of the {setting('questions')}. Name its "
            f"columns as the output does: {lacking}."
        )
    if lacking:
        LOG.warning(f"{setting('examples')} has no answer for these, so they get none: {lacking}.")


def _is_grouped(
    question: Question, model: ModelSpec, source: Source | None, first_step: Step | None
) -> bool:
    """Whether rows are sorted by their prefixes: as the user says, or else if that saves work.

    `first_step` is that of the job's first question, if this is a later one.
    """
    settings = question.settings
    if settings.group_by_prefix is not None or settings.program:
        return bool(settings.group_by_prefix)
    if question.examples and not question.examples.are_all_shown:
        return True
    if first_step:  # The scan saw only the first question's prompts, so it decides for all.
        return first_step.group_by_prefix
    if not (source and source.scan.is_whole):
        return False
    task = replace(model, table=question.options).task(settings.request_fields)
    return choose_grouping(task, source.scan.profile)


def _with_samples(rows: InputRows, samples: Samples | None) -> InputRows:
    if not samples:
        return rows
    read = functools.partial(_copies_of, samples, rows.read)
    return replace(rows, read=read, rows_for_each=samples.rows_for_each)


def _copies_of(samples: Samples, read: Callable[[], Iterable[JobRow]]) -> Iterator[JobRow]:
    return samples.copies_of(read())
