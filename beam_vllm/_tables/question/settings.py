"""The table settings. Keywords, YAML keys and flags all come from here."""

import dataclasses
import inspect
import os
import re
import runpy
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, TypeVar

from beam_vllm._core import (
    FIELDS,
    NO_THINKING,
    ConfigError,
    Json,
    describe,
    did_you_mean,
    listed,
    must_be,
    set_to,
    setting,
    spell,
)
from beam_vllm._tasks import AnyOf, ModelLike, positive_int, read_choices

IN_A_FILE = re.compile(r"[^{].*\.py:\w+")
NOT_BESIDE_A_PROGRAM = (
    *("prompt", "system", "image", "query", "schema", "regex", "choices"),
    *("reask", "vote", "too_long", "confidence", "examples", "student"),
)
# A setting, and another without which it has no effect.
NEEDS = {
    "vote_on": "vote",
    "multi_label": "choices",
    "example_answer": "examples",
    "examples_per_row": "examples",
    "student_may_miss": "student",
}
_LISTS = frozenset({"choices", "image", "example_answer", "student_may_miss"})
_DEFAULT_SHARE = 0.95
_TOO_LONG_MODES = ("fail", "truncate", "split")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _setting(default: Any, metavar: str | None, description: str) -> Any:
    """Declares a setting. `metavar` names its flag's value: "" for a switch, None for no flag."""
    return field(default=default, metadata={"metavar": metavar, "help": description})


class TableKeywords(TypedDict, total=False):
    """The table settings as a caller's keywords, for type checkers and editors.

    Each has the name of a field of `TableSettings`. None stands for the default.
    """

    prompt: str | None
    questions: Mapping[str, Mapping[str, Any]] | None
    system: str | None
    image: str | Sequence[str] | None
    query: str | None
    schema: Any
    regex: str | None
    choices: Iterable[str] | Mapping[str, str] | None
    multi_label: bool | None
    examples: Any
    example_answer: str | Sequence[str] | None
    examples_per_row: int | None
    student: bool | float | None
    student_may_miss: str | Sequence[str] | None
    embedder: ModelLike | None
    show_form: bool | None
    thinking: bool | None
    confidence: bool | None
    min_confidence: float | None
    answer_column: str | None
    answers_per_row: int | None
    flatten: bool | None
    explode: str | None
    ocr_model: ModelLike | None
    space_before_choice: bool | None
    reask: int | None
    vote: int | None
    vote_on: str | None
    too_long: Literal["fail", "truncate", "split"] | None
    combine_prompt: str | None
    program: Callable[[Any, Any], Awaitable[Any]] | str | None
    inference_args: Mapping[str, Any] | None
    checkpoint_dir: str | os.PathLike[str] | None
    group_by_prefix: bool | None
    max_failure_ratio: float | None
    gather_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """The settings of a table job, with their defaults and their help. Building it checks them."""

    # fmt: off
    prompt: str | None = _setting(
        None, "TEMPLATE", 'A template such as "Rate this: {review}". By default, the prompt or '
        "messages column, or the only column.")
    questions: Mapping[str, Mapping[str, Any]] | None = _setting(
        None, None, "Several questions about the prompt, by the names of their columns. Each has "
        "settings of its own, and may have a model, a fallback and a when.")
    system: str | None = _setting(None, "TEMPLATE", "A template for the system prompt.")
    image: str | Sequence[str] | None = _setting(
        None, "TEMPLATE", 'A template for an image, such as "photos/{name}.jpg", or several.')
    query: str | None = _setting(None, "TEMPLATE", "For rerank, a template for the query.")
    schema: Any = _setting(
        None, "JSON", "A JSON Schema or a pydantic model, as in models.py:Invoice, to fit.")
    regex: str | None = _setting(None, "PATTERN", "A pattern that answers must match.")
    choices: Sequence[str] | Mapping[str, str] | None = _setting(
        None, "CHOICE", "The only answers allowed, each with a description if it is a mapping. "
        "Select and classify otherwise read a choices column.")
    multi_label: bool = _setting(False, "", "Answer with a list of any number of the choices.")
    examples: Any = _setting(
        None, "FILE", "One or more tables of rows with right answers. Each prompt shows some "
        "that are like its row.")
    example_answer: str | Sequence[str] | None = _setting(
        None, "COLUMN", "The examples' column of right answers, or one for each of the schema's "
        "fields.")
    examples_per_row: int = _setting(8, "N", "How many examples a prompt shows (8).")
    student: bool | float = _setting(
        False, "SHARE", "Let a small classifier learn from the model's labels, and take the rows "
        "that it is sure of. This share of the table (0.95) still gets the model's label.")
    student_may_miss: str | Sequence[str] | None = _setting(
        None, "LABEL", "Labels whose rows the student need not protect, such as other.")
    embedder: Any = _setting(
        None, None, "An embedding model, by whose vectors the examples and the student compare "
        "rows.")
    show_form: bool = _setting(True, "", "Tell the model the schema or the labels, in the prompt.")
    thinking: bool | None = _setting(
        None, "", "Let a reasoning model think before it answers. By default free text follows "
        "the model, and an answer with a form comes without thinking.")
    confidence: bool = _setting(
        False, "", "Give a constrained answer, and each of its fields, a confidence.")
    min_confidence: float | None = _setting(
        None, "X", "Fail a row whose confidence is lower, as unsure. It keeps its answer.")
    answer_column: str | None = _setting(
        None, "NAME", "Name the answer's column, and start the names of its other columns so.")
    answers_per_row: int | None = _setting(
        None, "N", "Give this many rows for each row, one for each sample.")
    flatten: bool = _setting(True, "", "Give each field of the schema a column of its own.")
    explode: str | None = _setting(
        None, "FIELD", "Give a row for each item of this list, with the item's fields as columns.")
    ocr_model: Any = _setting(
        None, "MODEL", "A vision model that first writes out the scanned pages of documents.")
    space_before_choice: bool = _setting(
        True, "", "For select, put a space between the prompt and a choice that has none.")
    reask: int | None = _setting(
        None, "N", "After an invalid answer, show the model its error and ask again, this often.")
    vote: int | None = _setting(None, "N", "Take the commonest answer of up to this many samples.")
    vote_on: str | None = _setting(
        None, "FIELD", "Vote on this field of the schema, or on the last match of this regex.")
    too_long: Literal["fail", "truncate", "split"] = _setting(
        "fail", "HOW", "For a prompt that does not fit the context: fail (the default), "
        "truncate or split.")
    combine_prompt: str | None = _setting(
        None, "TEMPLATE", "For split, a template that joins the pieces' {answers}.")
    program: Any = _setting(
        None, "FILE.py:NAME", "An async function of a row and ask, in place of the prompt. The "
        "keys of the dict that it returns become columns.")
    inference_args: Mapping[str, Any] | None = _setting(
        None, None, "Request fields for every row, such as max_tokens.")
    checkpoint_dir: str | os.PathLike[str] | None = _setting(
        None, "FOLDER", "Save answers here as they arrive, so that a rerun asks only for the rest.")
    group_by_prefix: bool | None = _setting(
        None, "", "Send rows that start alike together, for the prefix cache. By default, with "
        "examples, and where a scan of the whole input shows that this saves work.")
    max_failure_ratio: float | None = _setting(
        None, "X", "Fail the job if a larger share of its rows fails. By default it fails if the "
        "first 100 all do, unless it is a stream.")
    gather_seconds: float | None = _setting(
        None, None, "On a stream, let a row wait up to this long for others to share its bundle.")
    # fmt: on

    @classmethod
    def of(cls, caller: str, keywords: Mapping[str, Any]) -> Self:
        """Returns the settings for a caller's keywords, in which None stands for the default."""
        known = [one.name for one in dataclasses.fields(cls)]
        for name in keywords.keys() - known:
            advice = did_you_mean(name, known)
            if any(name in fields for fields in FIELDS.values()):
                advice = f" Pass it as {spell(set_to('inference_args', keywords[name], name))}."
            raise TypeError(f"{caller} has no argument {name!r}.{advice}")
        given = {name: value for name, value in keywords.items() if value is not None}
        given |= {name: listed(given[name]) for name in given.keys() & _LISTS}
        for name in ("schema", "program"):
            if isinstance(given.get(name), str) and IN_A_FILE.fullmatch(given[name]):
                given[name] = _load(name, *given[name].rsplit(":", 1))
        return cls(**given)

    def __post_init__(self) -> None:
        if not isinstance(self.inference_args, Mapping | None):
            raise must_be("inference_args", "a dict", self.inference_args)
        if self.explode is not None and not (isinstance(self.explode, str) and self.explode):
            raise must_be("explode", "the name of a list in the schema", self.explode)
        if self.questions is not None:
            return  # The others are only defaults, and are checked in each question.
        if self.too_long not in _TOO_LONG_MODES:
            raise must_be("too_long", f"one of {', '.join(_TOO_LONG_MODES)}", self.too_long)
        if self.combine_prompt is not None and self.too_long != "split":
            raise ConfigError(f"{setting('combine_prompt')} needs {set_to('too_long', 'split')}.")
        for name, needed in NEEDS.items():
            if self.is_given(name) and not self.is_given(needed):
                raise ConfigError(f"{setting(name)} needs {setting(needed)}.")
        if self.vote_on and self.multi_label:
            raise ConfigError(
                f"With {setting('multi_label')}, a vote is on the whole list. Remove "
                f"{setting('vote_on')}."
            )
        if self.is_given("embedder") and not (self.is_given("examples") or self.student):
            raise ConfigError(
                f"{setting('embedder')} needs {setting('examples')} or {setting('student')}."
            )
        positive_int("examples_per_row", self.examples_per_row)
        is_share = isinstance(self.student, float) and 0.5 <= self.student < 1
        if not (is_share or isinstance(self.student, bool)):
            raise must_be("student", "a share from 0.5 to under 1, such as 0.95", self.student)
        is_described = isinstance(self.choices, Mapping) and any(self.choices.values())
        if is_described and not self.show_form:
            raise ConfigError(
                f"{set_to('show_form', False)} would hide the descriptions of "
                f"{setting('choices')}. Remove one of them."
            )
        if self.answer_column is not None and not (
            isinstance(self.answer_column, str) and self.answer_column.strip()
        ):
            raise must_be("answer_column", "a name", self.answer_column)
        least = self.min_confidence
        if least is not None and not (isinstance(least, int | float) and 0 <= least <= 1):
            raise must_be("min_confidence", "from 0 to 1", least)
        for name in NOT_BESIDE_A_PROGRAM if self.program is not None else ():
            if self.is_given(name):
                raise ConfigError(
                    f"{setting(name)} has no effect beside {setting('program')}, which makes its "
                    "own requests. Remove it."
                )
        if len(given := [setting(name) for name in self._constraints]) > 1:
            raise ConfigError(f"{given[0]} and {given[1]} each decide the answer's form. Keep one.")
        for name in self._constraints.keys() & (self.inference_args or {}).keys():
            raise ConfigError(f"{setting(name)} is also in {setting('inference_args')}. Keep one.")

    @property
    def name(self) -> str:
        """The question's name, by which a row's records are kept."""
        return self.answer_column or "answer"

    @property
    def student_share(self) -> float:
        """The share of the table that must get the model's label, or 0 if there is no student."""
        return _DEFAULT_SHARE if self.student is True else self.student or 0

    def is_given(self, name: str) -> bool:
        """Whether it differs from its default. A DataFrame cannot be compared with one."""
        value, default = getattr(self, name), getattr(TableSettings, name)
        return value is not None if default is None else bool(value != default)

    @property
    def _constraints(self) -> Json:
        given = {"schema": self.schema, "regex": self.regex, "choices": self.choices}
        if self.multi_label:
            form = read_choices(self.choices)
            given["choices"] = AnyOf(form.described or dict.fromkeys(form.labels, ""))
        return {name: value for name, value in given.items() if value is not None}

    @property
    def request_fields(self) -> Json:
        """What every row's request has."""
        fields = {name: listed(value) for name, value in (self.inference_args or {}).items()}
        fields |= self._constraints
        if self.thinking is not None:
            switches = dict.fromkeys(NO_THINKING, bool(self.thinking))
            fields["chat_template_kwargs"] = switches | (fields.get("chat_template_kwargs") or {})
        return fields


def _load(name: str, path: str, attribute: str) -> Any:
    """Returns what a Python file defines under a name.

    The file is run as no module, so that what it defines is pickled whole and workers need no copy.
    """
    sys.path.append(os.path.dirname(os.path.abspath(path := os.path.expanduser(path))))
    try:
        found = runpy.run_path(path, run_name=f"beam_vllm_{name}")
    except Exception as error:
        raise ConfigError(f"Cannot load {setting(name)} from {path}: {describe(error)}") from error
    if attribute not in found:
        raise ConfigError(f"{path} defines no {attribute}.{did_you_mean(attribute, found)}")
    return found[attribute]


def takes_table_settings(function: _Function) -> _Function:
    """Shows the settings in place of `**settings`, for `help`, editors and Beam YAML."""
    signature = inspect.signature(function)
    own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    settings = inspect.signature(TableSettings).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *settings])  # type: ignore[attr-defined]
    lines = [f"    {one.name}: {one.metadata['help']}" for one in dataclasses.fields(TableSettings)]
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *lines])
    return function
