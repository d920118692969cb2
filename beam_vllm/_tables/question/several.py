"""Divides the settings of a job with `questions` into those of each question."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from beam_vllm._core import (
    FIELDS,
    ConfigError,
    Json,
    describe,
    did_you_mean,
    fold,
    listed,
    must_be,
    set_to,
    setting,
)
from beam_vllm._tables.question.checks import NOT_FOR_A_STUDENT, labels_named
from beam_vllm._tables.question.settings import NEEDS, NOT_BESIDE_A_PROGRAM, TableSettings
from beam_vllm._tables.question.templates import Template
from beam_vllm._tasks import ModelSpec, read_choices

_SETTINGS = [one.name for one in dataclasses.fields(TableSettings)]
_FOR_THE_WHOLE_JOB = (
    *("questions", "answer_column", "answers_per_row", "explode", "ocr_model", "checkpoint_dir"),
    *("group_by_prefix", "max_failure_ratio", "gather_seconds"),
)
QUESTION_KEYS = (
    *(name for name in _SETTINGS if name not in _FOR_THE_WHOLE_JOB),
    *("when", "model", "fallback"),
)
_FORMS = ("schema", "regex", "choices")
# Templates and the keys of columns give these signs a meaning, and a name is a folder's too.
_NAME = re.compile(r"\w([\w -]{0,62}\w)?")
_COLUMNS_OF_THE_ROW = (
    *("confirmed", "sample", "finish_reason", "prompt_tokens", "completion_tokens"),
    *("error_kind", "error"),
)


class GivenQuestion(NamedTuple):
    """A question as the user gave it, with the job's defaults filled in.

    Attributes:
        task: The name of its handler's task.
        words: The question's own prompt, which follows the `prompt` of its settings.
        own: What the question itself has, by its keys. It is None for a job's only question.
    """

    settings: TableSettings
    task: str
    words: str | None = None
    own: Json | None = None


@contextlib.contextmanager
def errors_naming(question: str | None) -> Iterator[None]:
    """Says in any ConfigError which question it is about, if that is one of several."""
    try:
        yield
    except ConfigError as error:
        if question is not None:
            error.args = (f"In the question {question!r}: {describe(error)}",)
        raise


def given_questions(task: str, settings: TableSettings) -> list[GivenQuestion]:
    """Returns a job's questions in their order. `task` is that of the job's own model."""
    if (questions := settings.questions) is None:
        return [GivenQuestion(settings, task)]
    if not (isinstance(questions, Mapping) and questions):
        raise must_be("questions", "a mapping of each question's name to its settings", questions)
    if settings.answer_column is not None:
        raise ConfigError(
            f"With {setting('questions')}, each one's name is that of its column. Remove "
            f"{setting('answer_column')}."
        )
    _check_names(list(questions))
    defaults = {name: getattr(settings, name) for name in _SETTINGS if settings.is_given(name)}
    del defaults["questions"]
    found, unused = [], set(defaults)
    for name, own in questions.items():
        with errors_naming(name):
            found.append(_given_question(name, _checked_keys(own), defaults, task))
        unused = {one for one in unused if not (one in own or found[-1].settings.is_given(one))}
    for name in sorted(unused):
        raise ConfigError(f"None of the {setting('questions')} can use {setting(name)}. Remove it.")
    return found


def _check_names(names: list[Any]) -> None:
    taken = {fold(name): name for name in _COLUMNS_OF_THE_ROW}
    for name in names:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ConfigError(
                f"{setting('questions')} has the name {name!r}. A name is that of a column: up to "
                "64 letters, digits, spaces, dashes and underscores, such as topic."
            )
        if fold(name) in taken:
            raise ConfigError(
                f"{setting('questions')} has the name {name!r}, but the output has the column "
                f"{taken[fold(name)]!r} already. Rename the question."
            )
        taken[fold(name)] = name


def _checked_keys(own: Any) -> Json:
    if not isinstance(own, Mapping):
        raise ConfigError(f"give its settings as a mapping, such as {{prompt: {own!r}}}.")
    for name in (name for name in own if name not in QUESTION_KEYS):
        if name in _FOR_THE_WHOLE_JOB:
            raise ConfigError(f"{name!r} is for the whole job, so give it above the questions.")
        advice = did_you_mean(name, QUESTION_KEYS)
        if any(name in fields for fields in FIELDS.values()):
            advice = f" Give it as {set_to('inference_args', own[name], name)}."
        raise ConfigError(f"there is no setting {name!r}.{advice}")
    if not isinstance(own.get("inference_args"), Mapping | None):
        raise must_be("inference_args", "a dict", own["inference_args"])
    return dict(own)


def _given_question(name: str, own: Json, defaults: Json, task: str) -> GivenQuestion:
    if isinstance(spec := getattr(own.get("model"), "model_spec", None), ModelSpec):
        task = spec.task_class.name
    inherited = {key: value for key, value in defaults.items() if key not in own}
    if any(own.get(form) is not None for form in _FORMS):
        inherited = {key: value for key, value in inherited.items() if key not in _FORMS}
    values = inherited | {key: own[key] for key in own if key in _SETTINGS}
    fields = {**defaults.get("inference_args", {}), **(own.get("inference_args") or {})}
    if own.get("model") is not None and "adapter" not in (own.get("inference_args") or {}):
        fields.pop("adapter", None)  # An adapter fits only the job's own model.
    values["inference_args"] = {key: one for key, one in fields.items() if one is not None}
    # Taking one default away can leave another with nothing to do.
    while idle := [key for key in inherited if key in values and not _can_use(key, values, task)]:
        del values[idle[0]]
    words = None
    if values.get("program") is None and ("prompt" in defaults or not _has_fields(values)):
        words, values["prompt"] = own.get("prompt"), defaults.get("prompt")
    settings = TableSettings.of("A question", values | {"answer_column": name})
    return GivenQuestion(settings, task, words, own)


def _can_use(name: str, values: Json, task: str) -> bool:
    """Whether a question with these settings has any use for one of the job's defaults."""

    def has(*names: str) -> bool:
        return any(values.get(one) is not None and values[one] is not False for one in names)

    if has("program"):
        return name not in (*NOT_BESIDE_A_PROGRAM, "min_confidence", "embedder", *NEEDS)
    if name in ("confidence", "min_confidence"):
        return has(*_FORMS, "vote") or task in ("classify", "select")
    if name == "student":
        return has("choices") and not has(*NOT_FOR_A_STUDENT)
    if name == "student_may_miss" and has("student") and has("choices"):
        labels = read_choices(listed(values["choices"])).labels
        return any(one in labels for one in labels_named(values[name], labels))
    if name == "embedder":
        return has("examples", "student")
    if name == "combine_prompt":
        return values.get("too_long") == "split"
    return name not in NEEDS or has(NEEDS[name])


def _has_fields(values: Json) -> bool:
    """Whether a question's templates name anything. The plan sees if that is only answers."""
    texts = [(name, values.get(name)) for name in ("prompt", "system")]
    has_fields = any(Template(name, text).fields for name, text in texts if text is not None)
    return values.get("prompt") is not None and (has_fields or bool(values.get("image")))
