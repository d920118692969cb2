"""The table job. `run`, the command and `AddAnswers` differ in where rows come from and go to."""

import contextlib
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from beam_vllm._core import (
    FIELD,
    ConfigError,
    Failure,
    Json,
    Readers,
    Row,
    RowFault,
    Spelling,
    as_python,
    as_row,
    is_too_long,
    join_path,
    set_to,
    setting,
)
from beam_vllm._io import ReadSettings
from beam_vllm._steps import FirstPaths, check_ratio, make_step
from beam_vllm._tables.chain import Chain, Link, ModelLink
from beam_vllm._tables.ends.scan import Scan, choose_grouping
from beam_vllm._tables.question.batch import BatchRequestBuilder
from beam_vllm._tables.question.columns import AnswerColumns, ModelRecorder
from beam_vllm._tables.question.examples import Examples
from beam_vllm._tables.question.program_inputs import values_read_by
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.row_programs import TableProgram, UserProgram
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.stages.embedder import Embedder
from beam_vllm._tables.student import Student
from beam_vllm._tables.values.answer_form import AnswerForm
from beam_vllm._tasks import (
    ModelSpec,
    TableOptions,
    Task,
    digest,
    make_model,
    model_of,
    positive_int,
    read_choices,
)
from beam_vllm.engines import Endpoint

if TYPE_CHECKING:
    from beam_vllm._tables.corrections import Corrections

_FALLBACK_FOLDER, _EMBEDDER_FOLDER = "fallback", "embedder"
OTHER_MODELS_FOLDERS = (_FALLBACK_FOLDER, _EMBEDDER_FOLDER)  # Within the checkpoint.
_GENERATING = ("chat", "completions")
_NOT_FOR_A_STUDENT = ("image", "schema", "regex", "multi_label", "answers_per_row", "vote")


class Sink(NamedTuple):
    """What a job must know of the place that its records go to."""

    format: str = ""  # The output's, if there is one.
    output_id: str = ""  # Marks the saved answers as this output's.
    saved_since: float = 0  # Answers that were saved before this time are asked again.
    readers: Readers = Readers()  # Who may read the saved answers.


class TableJob:
    """Checks the settings, and sets up each model's pass over the rows. It is not changed later.

    Args:
        scan: What a first pass found out about the rows, where a front end could make one.
        batch: Makes the requests of a batch file, whose lines go as they are.
        fallback: A second model, for the rows that the first fails or is unsure of.
        read_settings: Those of the command's input, which may serve its other tables too.
    """

    def __init__(
        self,
        model: ModelSpec,
        settings: TableSettings,
        spelling: Spelling = as_python,
        *,
        scan: Scan | None = None,
        batch: BatchRequestBuilder | None = None,
        fallback: ModelSpec | None = None,
        sink: Sink = Sink(),  # noqa: B008
        read_settings: ReadSettings | None = None,
    ) -> None:
        self.read_settings = read_settings
        self.settings, self.spelling, self.is_batch = settings, spelling, batch is not None
        if fallback and (batch or fallback.task_class is not model.task_class):
            raise ConfigError(f"{setting('fallback')} must do the same task, on a table's rows.")
        model = model.identified()
        options = _table_options(model.task_class.name, settings)
        task = model.task(settings.request_fields)
        self.builder = scan.builder if scan else RequestBuilder(task.name, settings)
        kind, schema = task.name, task.answer_schema()
        self.form = _form_of(task, settings)
        self.examples: Examples | None = None
        without_examples = self.builder
        if settings.student:
            _check_student(task.name, settings)
        if settings.examples is not None:
            _check_examples(task.name, settings)
            self.examples = Examples(
                settings, self.builder, self.form, scan.column_names if scan else (), read_settings
            )
            self.builder = self.builder.with_examples(self.examples.shown_to)
        types: Json = {"sample": pa.int64()} if settings.answers_per_row else {}
        if batch:
            needs_usage = batch.task == "embed" and sink.format == "batch"
            kind, schema = "batch", None
            how: Json = {"request_fn": batch, "program": batch.embed if needs_usage else None}
        elif settings.program:
            program = UserProgram(settings.program)
            kind, schema, how = "program", program.schema, {"program": program}
            is_open = schema is None and settings.flatten
            self.form = AnswerForm(schema, (), None, settings.answer_column or "", is_open=is_open)
            # Only a result can prove that the program gives a confidence.
            how["needs_trial"] = settings.min_confidence is not None
        else:
            steps = TableProgram(task.name, settings, self.builder, schema, self.examples)
            types |= steps.column_types
            types |= {"confidence": pa.float64()} if options.confidence else {}
            how = {"request_fn": self.builder, "explain": _suggest_too_long}
            how |= {"program": steps} if steps.is_needed else {"key_fn": self.builder.as_stored}
        types |= {"answered_by": pa.string()} if settings.student else {}
        if not batch:
            notes = {"show_form": not settings.show_form, "confidence": options.confidence}
            how["notes"] = self.builder.template_texts | notes
        self.columns = AnswerColumns(kind, schema, settings, types, spelling)

        is_grouped = settings.group_by_prefix
        if is_grouped is None and scan and scan.is_whole and not settings.program:
            task.table = None if batch else options
            is_grouped = choose_grouping(task, scan.profile)

        def link(model: ModelSpec, name: str, folder: Any) -> ModelLink:
            _check_can_think(model, settings)
            step = make_step(
                model if batch else replace(model, table=options),
                inference_args=settings.request_fields,
                checkpoint_dir=folder,
                group_by_prefix=bool(is_grouped),
                max_failure_ratio=settings.max_failure_ratio,
                gather_seconds=settings.gather_seconds,
                spelling=spelling,
                recorder=ModelRecorder(self.columns, name, sink.format == "parquet" and not batch),
                saved_since=sink.saved_since,
                output_id=sink.output_id,
                readers=sink.readers,
                first_paths=scan.first_paths if scan else FirstPaths(),
                **how,
            )
            return ModelLink(step, name)

        self.models = [link(model, model.settings.model, settings.checkpoint_dir)]
        self.step = self.models[0].step  # The first model's, which is all that a pipeline runs.
        if fallback:
            name, folder = fallback.settings.model, self.step.checkpoint_dir
            name += " (fallback)" if name == model.settings.model else ""
            self.models.append(link(fallback, name, folder and join_path(folder, _FALLBACK_FOLDER)))
        self.embedder = self._embedder(model, sink) if settings.embedder is not None else None
        self.student = self.models[0].student = (
            Student(settings, without_examples, self.columns, self.examples, self.embedder)
            if settings.student
            else None
        )

    def _embedder(self, model: ModelSpec, sink: Sink) -> Embedder:
        given, folder = self.settings.embedder, self.step.checkpoint_dir
        if isinstance(given, str | os.PathLike):
            given = make_model("embed", given, None, {"engine": model.engine})
        return Embedder(
            given if isinstance(given, ModelSpec) else model_of(given, setting("embedder")),
            self.builder,
            self.examples,
            keeps_vectors=bool(self.settings.student),
            checkpoint_dir=folder and join_path(folder, _EMBEDDER_FOLDER),
            spelling=self.spelling,
            saved_since=sink.saved_since,
            output_id=sink.output_id,
            readers=sink.readers,
        )

    def chain(
        self, first: Sequence[Link] = (), corrections: "Corrections | None" = None, **fields: Any
    ) -> Chain:
        """Returns the job's chain. `first` are the links before the corrections and the models."""
        if corrections is not None:
            first = [*first, corrections]
            fields.update(correct=corrections.applied, corrected=corrections.lessons)
            fields["is_mixed"] = fields.get("is_mixed") or bool(corrections)
        return Chain(self.models, self.embedder, self.spelling, first, **fields)

    def checked_correction(self, values: Json) -> Json:
        """Returns a person's values as a model's would be. Raises ValueError or RowFault."""
        if "answer" in values:
            values = values | {"answer": self.form.checked_part(values["answer"])}
        self.columns.corrected(Row(), dict(values))
        return values

    def about_answers(self) -> Json:
        """What `evaluate` needs to know of the answers, as the job's record has it."""
        field = FIELD + (self.settings.vote_on or "")
        voted = field if field in self.columns.types else ""
        return {"labels": self.form.labels_by_key(), "voted": voted}

    def check_failures(self, summary: Json) -> None:
        """Call it once the rows are delivered, so that the limit costs no answer."""
        rows = summary["answered"] + sum(summary["failed"].values())
        failed = sum(count for kind, count in summary["failed"].items() if kind != "unsure")
        if (most := self.settings.max_failure_ratio) is not None:
            check_ratio(
                (rows, failed, f"The first: {summary['first_failure']}"), most, self.spelling
            )

    def rows_for(self, input_rows: int) -> int:
        return input_rows * (self.settings.answers_per_row or 1)

    def recorded_settings(self, *, is_local: bool) -> dict[str, str]:
        """A digest of each setting that decides what the answers are."""
        step, settings = self.step, self.settings
        task = step.task() if is_local else step.model.task(step.inference_args)
        own = {name: getattr(settings, name) for name in ("vote", "vote_on", "combine_prompt")}
        own["fallback"] = self.models[1:] and self.models[1].step.model.settings.model
        own["examples"] = self.examples and [self.examples.count, *map(list, self.examples.items)]
        own["embedder"] = self.embedder and self.embedder.step.model.settings.model
        own["student"] = self.student and self.student.share
        if settings.program:
            own["what the program reads"] = ["program", values_read_by(settings.program)]
            with contextlib.suppress(TypeError, OSError):
                own["program"] = inspect.getsource(settings.program)
        return step.settings(task) | {name: digest(one)[:8] for name, one in own.items() if one}


def with_samples(items: Iterable[Any], count: int | None) -> Iterable[Any]:
    """Each row as often as `answers_per_row` says."""
    return (one for item in items for one in samples_of(item, count)) if count else items


def samples_of(element: Any, count: int) -> Iterator[Any]:
    is_failure = isinstance(element, Failure)
    given = as_row(element.example if is_failure else element)
    for number in range(count):
        row, (file, place) = given.with_cells(given), given.position
        row.sample, row.position = number, (file, place * count + number)
        yield replace(element, example=row) if is_failure else row


def _form_of(task: Task, settings: TableSettings) -> AnswerForm:
    form, choices = task.default_form(), settings.request_fields.get("choices")
    labels = form.labels if form else () if choices is None else read_choices(choices).labels
    return AnswerForm(task.answer_schema(), labels, form, settings.answer_column or "")


def _table_options(task: str, settings: TableSettings) -> TableOptions:
    fields = settings.request_fields
    can_switch = ("chat",) if settings.thinking else ("chat", "classify")
    if settings.thinking is not None and task not in can_switch:
        raise ConfigError(
            f"{set_to('thinking', settings.thinking)} has no effect with {set_to('task', task)}. "
            "Remove one of them."
        )
    for name in ("vote", "answers_per_row"):
        if (count := getattr(settings, name)) is None or (name == "vote" and not count):
            continue
        if positive_int(name, count) > 1 and task not in _GENERATING:
            raise ConfigError(
                f"{set_to(name, count)} needs generated answers, which "
                f"{set_to('task', task)} does not give."
            )
        for field, greedy in (("temperature", 0), ("top_k", 1)):
            if count > 1 and fields.get(field) == greedy:
                raise ConfigError(
                    f"{set_to(name, count)} needs samples that differ, so raise "
                    f"{setting(field)} above {greedy}."
                )
    if settings.multi_label and task not in _GENERATING:
        raise ConfigError(
            f"{set_to('task', task)} gives one label. For {set_to('multi_label', True)}, use "
            f"{set_to('task', 'chat')}, which gives a {setting('confidence')} too."
        )
    has_own = bool(settings.vote or settings.program) or task in ("classify", "select")
    wants_confidence = settings.confidence or settings.min_confidence is not None
    if wants_confidence and not has_own and task not in _GENERATING:
        raise ConfigError(f"{set_to('task', task)} gives no {setting('confidence')}.")
    is_sampled = settings.vote or (settings.answers_per_row or 1) > 1
    return TableOptions(settings.show_form, wants_confidence and not has_own, not is_sampled)


def _check_examples(task: str, settings: TableSettings) -> None:
    if task in ("embeddings", "rerank"):
        raise ConfigError(f"{setting('examples')} has no effect with {set_to('task', task)}.")
    if settings.image:
        raise ConfigError(
            f"{setting('examples')} are chosen by their text, so they cannot serve "
            f"{setting('image')}. Remove one of them."
        )


def _check_student(task: str, settings: TableSettings) -> None:
    student, choices = setting("student"), settings.request_fields.get("choices")
    if task not in (*_GENERATING, "classify"):
        raise ConfigError(f"{student} cannot serve {set_to('task', task)}. Remove one of them.")
    for name in _NOT_FOR_A_STUDENT:
        if settings.is_given(name):
            raise ConfigError(
                f"{student} gives a row one label, by its text, so it cannot serve "
                f"{setting(name)}. Remove one of them."
            )
    if choices is None or len(read_choices(choices).labels) < 2:
        raise ConfigError(f"{student} needs two or more {setting('choices')}, for all the rows.")
    if (settings.inference_args or {}).get("n", 1) != 1:
        raise ConfigError(f"{student} gives a row one label. Remove {setting('n')}.")


def _check_can_think(model: ModelSpec, settings: TableSettings) -> None:
    """Only vLLM can be told to go on from a model's thinking. Other servers must see to that."""
    has_form = settings.schema or settings.regex or settings.choices
    is_provided_for = (
        model.engine.has_tokenizer
        or isinstance(model.engine, Endpoint)
        or any(name.startswith("reasoning-") for name in model.settings.flags)
    )
    if settings.thinking and has_form and not is_provided_for:
        raise ConfigError(
            f"On the {model.engine!r} engine, {set_to('thinking', True)} with a form needs the "
            f"server's own reasoning parser. Turn that on in {setting('vllm_server_kwargs')}."
        )


def _suggest_too_long(fault: RowFault) -> RowFault:
    advice = (
        f" For such rows, set {set_to('too_long', 'truncate')} or {set_to('too_long', 'split')}."
    )
    return fault.reworded(fault.message + advice) if is_too_long(fault) else fault
