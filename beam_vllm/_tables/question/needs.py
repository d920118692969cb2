"""What a question needs before it is asked: earlier answers, and the values in its `when`."""

import decimal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from beam_vllm._core import (
    ConfigError,
    JobRow,
    Json,
    brief,
    cell_text,
    columns_like,
    did_you_mean,
    fold,
    listed,
)
from beam_vllm._tables.question.several import GivenQuestion
from beam_vllm._tables.question.templates import Template, row_fault
from beam_vllm._tables.values.answer_form import AnswerForm, Path, value_in
from beam_vllm._tables.values.cells import listing, look_up, parents_of, why_lacking
from beam_vllm._tables.values.given_tables import comparable

_TEMPLATES = ("system", "query", "combine_prompt")


class EarlierAnswer(NamedTuple):
    """An earlier question's answer, or one field of it."""

    question: str
    path: Path
    column: str  # Its name in the output.

    def value_for(self, item: JobRow) -> Any:
        record = item.state(self.question).record
        if record is None or record.answer is None:  # Only a preview gets this far without one.
            return f"(the answer in {self.column})"
        return value_in(record.answer.get("answer"), self.path)


class _Condition(NamedTuple):
    name: str
    values: Sequence[Any]
    answer: EarlierAnswer | None  # None if the name is a column's.
    texts: frozenset[str]  # The values, in the form in which they are compared.

    def holds_for(self, value: Any) -> bool:
        """A list, as of several labels, fits if one of its items does."""
        items = value if isinstance(value := listed(value), list | tuple) and value else [value]
        return not self.texts.isdisjoint(map(comparable, items))


class Needs:
    """Says whether a row is asked a question. Building it checks the names and the labels.

    Args:
        earlier: The forms of the earlier questions' answers, by their names.
        later: The names of this question and of those after it.

    Attributes:
        answers: The earlier answers that its templates name, by the fields that name them.
        questions: The names of all the earlier questions that it needs.
    """

    def __init__(
        self, given: GivenQuestion, earlier: Mapping[str, AnswerForm], later: Sequence[str]
    ) -> None:
        self._earlier, self._later, own = earlier, later, given.own or {}
        texts = {"prompt": own.get("prompt")}
        texts |= {name: getattr(given.settings, name) for name in _TEMPLATES}
        templates = [Template(name, text) for name, text in texts.items() if text is not None]
        self._fields = [field for template in templates for field in template.fields]
        named = ((field, self._answer_named(field)) for field in self._fields)
        self.answers = {field: answer for field, answer in named if answer}
        self._check_subject(given)
        self._conditions = list(self._read_conditions(own.get("when")))
        needed = [*self.answers.values(), *(one.answer for one in self._conditions)]
        self.questions = list(dict.fromkeys(one.question for one in needed if one))
        self._checks_each_row = True  # Until something else has ruled out a mistyped name.

    def __bool__(self) -> bool:
        return bool(self.answers or self._conditions)

    @property
    def names_cells(self) -> bool:
        """Whether its own templates name a cell of the input, and not only earlier answers."""
        return any(field not in self.answers for field in self._fields)

    def _answer_named(self, name: str) -> EarlierAnswer | None:
        """Finds an answer by its column, as in `claim_total`, or by its path: `claim.total`."""
        for question, form in self._earlier.items():
            for path, column in form.names().items():
                if fold(name) in (fold(column), fold(".".join([question, *path]))):
                    return EarlierAnswer(question, path, column)
        for question, form in self._earlier.items():
            if (start := name.partition(".")[0]) != name and fold(start) == fold(question):
                if form.is_open:  # A program's fields are not known beforehand.
                    return EarlierAnswer(question, tuple(name.split(".")[1:]), name)
                known = [".".join([question, *path]) for path in form.paths]
                raise ConfigError(
                    f"{name!r} is no part of the answer to {question!r}."
                    f"{did_you_mean(name, known)} {listing(known, 'parts')}"
                )
        return None

    def _check_subject(self, given: GivenQuestion) -> None:
        subject = given.settings.prompt if given.words is not None else None
        for field in Template("prompt", subject).fields if subject else ():
            if found := columns_like(field, self.answers):
                raise ConfigError(
                    f"{{{field}}} is a column in the job's prompt, and an answer here. Rename the "
                    f"question {self.answers[found[0]].question!r}."
                )

    def _read_conditions(self, when: Any) -> Iterator[_Condition]:
        if when is None:
            return
        if not (isinstance(when, Mapping) and when and all(isinstance(one, str) for one in when)):
            raise ConfigError(
                f"when must map a column or an earlier answer to its values, such as "
                f"{{topic: billing}}, and not be {brief(when)}. Nothing in it is evaluated."
            )
        for name, given in when.items():
            is_list = isinstance(given := listed(given), list | tuple | set | frozenset)
            values, answer = list(given) if is_list else [given], self._answer_named(name)
            if not values or any(
                isinstance(one, Mapping | list) or callable(one) for one in values
            ):
                raise ConfigError(
                    f"when must give {name!r} a value or a list of values, not {brief(given)}. "
                    "Nothing in it is evaluated."
                )
            if answer:
                values = [self._as_answer(answer, value) for value in values]
            yield _Condition(name, values, answer, frozenset(map(comparable, values)))

    def _as_answer(self, answer: EarlierAnswer, value: Any) -> Any:
        """Returns a value of `when` as the model would give it, and raises if it never would."""
        try:
            value = self._earlier[answer.question].item_at(answer.path, value)
        except ValueError as error:
            advice = " YAML may need quotes around yes and no." * isinstance(value, bool)
            raise ConfigError(
                f"when can never hold for {answer.column!r}: {error}{advice}"
            ) from None
        return float(value) if isinstance(value, decimal.Decimal) else value

    def check(self, columns: Sequence[str] | None) -> None:
        """Raises unless each name is an earlier answer or a column. Those may not be known."""
        names = [one.name for one in self._conditions if not one.answer]
        for name in [*names, *(field for field in self._fields if field not in self.answers)]:
            whole = [name, *parents_of(name)]
            if any(columns_like(one, columns or ()) for one in whole):
                continue
            if found := columns_like(whole[-1], self._later):
                raise ConfigError(
                    f"it needs {name!r}, but can use only the questions above it. Move "
                    f"{found[0]!r} up."
                    if found[0] != self._later[0]
                    else f"it needs {name!r}, which is its own answer. Rename the question."
                )
            if columns is not None and name in names:
                known = [*(one.names()[()] for one in self._earlier.values()), *columns]
                raise ConfigError(
                    f"when names {name!r}, which is no column and no earlier answer."
                    f"{did_you_mean(name, known)} {listing(known, 'choices')}"
                )
        self._checks_each_row = columns is None

    def are_met(self, item: JobRow) -> bool:
        """Whether the row is to be asked. Raises RowFault if it lacks a column of `when`."""
        records = (item.state(name).record for name in self.questions)
        if not all(record and record.status != "failed" for record in records):
            return False
        on_answers = (
            one.holds_for(one.answer.value_for(item)) for one in self._conditions if one.answer
        )
        return self.suit_cells(item) and all(on_answers)

    def suit_cells(self, item: JobRow) -> bool:
        """Is like `are_met`, but looks only at the input's columns."""
        for one in (one for one in self._conditions if not one.answer):
            if self._checks_each_row and (advice := why_lacking(item.row, one.name)):
                raise row_fault(item.row, f"when names {one.name!r}, which this row lacks.{advice}")
            if not one.holds_for(look_up(item.row, one.name)):
                return False
        return True

    def values_for(self, item: JobRow) -> Json:
        """Returns the earlier answers that the templates name, by the fields that name them."""
        return {field: answer.value_for(item) for field, answer in self.answers.items()}

    def in_words(self) -> str:
        """Says which earlier answers the question waits for, or returns "" if none."""
        return " and ".join(
            f"{one.name} is {' or '.join(cell_text(value) or 'empty' for value in one.values)}"
            for one in self._conditions
            if one.answer
        )
