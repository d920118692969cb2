"""Turns a row and templates into the row's request."""

import copy
import difflib
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from beam_vllm._core import (
    DECODE_ADVICE,
    LOG,
    SCAN_MARK,
    ConfigError,
    JobRow,
    Json,
    Request,
    Row,
    RowFault,
    cell_text,
    changed,
    columns_like,
    did_you_mean,
    fold,
    plain,
    set_to,
    setting,
)
from beam_vllm._tables.question.needs import EarlierAnswer
from beam_vllm._tables.question.pictures import images_of, is_picture
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.question.templates import BRACES_ADVICE, Template, row_fault
from beam_vllm._tables.values.cells import (
    as_conversation,
    as_list,
    has_field,
    listing,
    look_up,
    parents_of,
    why_lacking,
    without_nulls,
)
from beam_vllm._tasks import control_tokens, joined

_CHAT_TASKS = ("chat", "classify")
_BETWEEN_EXAMPLES = "\n\n"
_INSTRUCTING_ROLES = ("system", "developer")

# Gives the prompt and the reply of each example that a row is shown.
ExamplesFor = Callable[[JobRow], Sequence[tuple[Any, str]]]


class RequestBuilder:
    """Makes a row's request when it is called.

    Args:
        task: The name of the handler's task.
        words: For one of several questions, a template that follows the prompt.
        answers: The earlier answers that the templates name, by the fields that name them.

    Attributes:
        fields: The input's cells that the templates name.
    """

    BETWEEN_CELLS = "\n\x1f"
    examples_for: ExamplesFor | None = None

    def __init__(
        self,
        task: str,
        settings: TableSettings,
        words: str | None = None,
        answers: Mapping[str, EarlierAnswer] | None = None,
    ) -> None:
        prompt, system, image = settings.prompt, settings.system, settings.image
        images = [image] if isinstance(image, str) else image or ()
        self._task, self._choices = task, settings.request_fields.get("choices")
        marks_tags = task not in ("embeddings", "rerank")
        self.prompt = None if prompt is None else Template("prompt", prompt, marks_tags=marks_tags)
        self._system = None if system is None else Template("system", system, marks_tags=marks_tags)
        self._images = [Template("image", text) for text in images]
        self._query = None if settings.query is None else Template("query", settings.query)
        self._words = None if words is None else Template("prompt", words, marks_tags=marks_tags)
        templates = (self.prompt, self._words, self._system, *self._images, self._query)
        self._templates, self._answers = [one for one in templates if one], answers or {}
        self._text_templates = [t for t in self._templates if t not in self._images]
        self._all_fields = [name for template in self._templates for name in template.fields]
        self.fields = [name for name in self._all_fields if name not in self._answers]
        self._has_scans_read = settings.ocr_model is not None
        self._request_fields, self._seeds_of_a_sample = settings.request_fields, settings.vote or 1
        self.is_for_program = settings.program is not None
        self.takes_bytes = self.is_for_program or bool(images)  # Those may be a picture's.
        self.template_texts: Json = {
            "prompt": prompt if words is None else _after(prompt or "", words),
            "system": system,
            "image": list(images),
            "query": settings.query,
        }
        self._choices_from_rows = task in ("select", "classify") and not self._choices
        self._adds_space = task == "select" and settings.space_before_choice
        self._only_columns: set[str] | None = None  # None until columns have been checked.
        self._checks_each_row = True  # Until something else has ruled out a mistyped name.
        for template in self._templates:
            if template not in (self.prompt, self._words) and task not in (
                ("rerank",) if template is self._query else _CHAT_TASKS
            ):
                raise ConfigError(
                    f"{template.setting} has no effect with {set_to('task', task)}. Remove one of "
                    "them."
                )
        if task == "rerank" and not (
            self._query or "query" in self._request_fields or self.is_for_program
        ):
            raise ConfigError(
                f"{set_to('task', task)} needs a query to score the prompt against, as in "
                f"{set_to('query', '{question}')}."
            )
        if self.prompt and not self._all_fields:
            raise ConfigError(
                f"{self.prompt.setting} names no column, so every row would be asked "
                f"the same. Name one in braces, as in {set_to('prompt', 'Rate this: {review}')}. "
                "A line of text is {prompt}."
            )

    def with_examples(self, examples_for: ExamplesFor) -> Self:
        builder = copy.copy(self)
        builder.examples_for = examples_for
        return builder

    def row_of(self, item: JobRow) -> Row:
        """Returns a row's cells, with the earlier answers that the templates name among them."""
        if not self._answers:
            return item.row
        answers = {field: answer.value_for(item) for field, answer in self._answers.items()}
        return item.row.with_cells(item.row | answers)

    def likeness_text(self, row: Row) -> str:
        """Returns what rows are compared by: the prompt's cells, without the template's words."""
        names = self._fields_of(row)
        return self.BETWEEN_CELLS.join(cell_text(look_up(row, name)) for name in names)

    def as_stored(self, item: JobRow) -> JobRow | None:
        """Returns the row as keys are made from it, or None if that is the row itself.

        A prompt says `2019` for a whole float, and the key of its saved answer says `2019.0`.
        """
        row, whole = item.row, {}
        for name in self._fields_of(row):
            if not isinstance(cell := look_up(row, name), str) and isinstance(cell, numbers.Real):
                number = plain(cell)
                if isinstance(number, float) and number.is_integer():
                    whole[name] = str(number)
        return item.with_cells(row | whole) if whole else None

    def example_cells(self, row: Row, answer_columns: Iterable[str]) -> Row:
        """Returns an example as a row of the input. With no template, its only column is asked."""
        answers = {
            field: row[columns[0]]
            for field, answer in self._answers.items()
            if (columns := columns_like(answer.column, row))
        }
        if self.prompt:
            return row.with_cells(row | answers) if answers else row
        cells = {name: row[name] for name in row.keys() - {*answer_columns}}
        for name in sorted(self._only_columns or ()):
            if found := columns_like(name, cells) or ([*cells] if len(cells) == 1 else None):
                return row.with_cells({name: cells[found[0]]} | answers)
        return row.with_cells(cells | answers)

    def example_prompt(self, row: Row) -> Any:
        """Returns the text or the turns that ask about an example. Raises RowFault."""
        self._check_row(row)
        if (turns := self._conversation_in(row)) is not None:
            turns = [turn for turn in turns if turn.get("role") not in _INSTRUCTING_ROLES]
            if self._words:
                return self._with_words(turns, row)
            return turns[:-1] if turns and turns[-1].get("role") == "assistant" else turns
        if not isinstance(text := self._text_of(row), str):
            raise row_fault(row, "an example must be text, and not token ids")
        text = self._with_words(text, row)
        # A conversation has one system turn, which is the row's own.
        is_in_system = self._system and self._system.fields
        return f"{self._system.render(row)}\n\n{text}" if self._system and is_in_system else text

    def text_fields(self, row: Row) -> list[str]:
        """Returns the fields whose cells become text in this row's prompt."""
        names = self.prompt.fields if self.prompt else [self._default_column(row)]
        names = [] if self._conversation_in(row) else names
        names = [
            *names,
            *(name for one in (self._words, self._system) if one for name in one.fields),
        ]
        return [name for name in names if name not in self._answers]

    def asked_in(self, item: JobRow, text: str) -> str:
        """Returns the text of a row's prompt. `text` stands in for a missing template."""
        row = self.row_of(item)
        return str(self._with_words(self.prompt.render(row) if self.prompt else text, row))

    def question_fields(self, columns: Sequence[str]) -> list[str]:
        """Returns the cells that a request is made from, in an input with these columns."""
        if self.is_for_program:
            return list(columns)
        usual = [name for name in columns if fold(name) in ("prompt", "messages")]
        fields = self.fields if self.prompt else [*self.fields, *(usual or columns)]
        lists = ["tools", "choices"] if self._choices_from_rows else ["tools"]
        return [*fields, *(name for name in columns if fold(name) in lists)]

    def hidden_fields_in(self, item: JobRow, known: Any) -> list[str]:
        """Returns what a row offers beside its columns: nested fields, and a request's choices."""
        nested = (name for name in self.fields if name not in known and parents_of(name))
        own = ["choices"] if item.request and item.request.choices else []
        return [name for name in nested if has_field(item.row, name)] + own

    def check(
        self, columns: Sequence[str], source: str | None = None, *, knows_nested_fields: bool = True
    ) -> None:
        """Raises unless the rows have the columns that are needed.

        `source` names rows that have been read, whose `columns` include the nested fields that were
        found, if it `knows_nested_fields`. Without it, the columns are those of a Beam schema.
        """
        self._only_columns = self._only_columns or set()
        # A schema does not say what a map, a list or JSON text holds.
        is_complete = source is not None and knows_nested_fields
        self._checks_each_row = not is_complete and any(map(parents_of, self.fields))
        if self.is_for_program:
            return
        for template in self._templates:
            for name in (name for name in template.fields if name not in self._answers):
                if is_complete or not any(columns_like(one, columns) for one in parents_of(name)):
                    _check_column(template.setting, name, columns, source)
            _warn_about_doubled_braces(template, columns)
        source = source or "the input"
        if self._choices_from_rows and not columns_like("choices", columns):
            raise ConfigError(
                f"{set_to('task', self._task)} needs {setting('choices')}, or a choices column in "
                f"{source}."
            )
        if self.prompt:
            return
        if columns_like("prompt", columns):
            _check_column(f"The default {setting('prompt')}", "prompt", columns, source)
        elif columns_like("messages", columns):
            if self._task not in _CHAT_TASKS:
                raise ConfigError(
                    f"{source} holds chat messages, which do not suit {set_to('task', self._task)}."
                )
        elif len(columns) == 1:
            self._only_columns.add(columns[0])
        else:
            example = set_to("prompt", f"Summarize: {{{columns[-1] if columns else 'text'}}}")
            raise ConfigError(
                f"{source} has no prompt or messages column. Say what to ask, as in {example}. "
                f"{listing(columns)}"
            )

    def check_blank_row(self, row: Row) -> None:
        """Raises if a template names a field that a Beam schema's nested rows lack."""
        row = row.with_cells(row | dict.fromkeys(self._answers))
        if problem := self._lacking_field(row, "the rows lack"):
            raise ConfigError(problem)

    def check_first_row(self, row: Row) -> None:
        """Raises if the input's first row shows that a picture would be sent as text."""
        if problem := self._picture_as_text(row):
            raise ConfigError(problem)

    def __call__(self, item: JobRow) -> Request:
        if isinstance(item.element, bytes) and not self.takes_bytes:
            raise row_fault(item.row, f"this row is bytes. {DECODE_ADVICE}")
        if self._checks_each_row:
            self._check_row(self.row_of(item))
        return self._request(item)

    def unchecked(self, item: JobRow) -> Request | None:
        """Returns a row's request before the columns are checked, or None if the row would fail."""
        try:
            return Request(dict(item.row)) if self.is_for_program else self._request(item)
        except RowFault:
            return None

    def _request(self, item: JobRow) -> Request:
        row = self.row_of(item)
        for name in self.fields if self.prompt else [*self.fields, self._default_column(row)]:
            cell = row.get(name)  # A workbook's may hold an error.
            if isinstance(cell, str) and (problem := getattr(cell, "problem", None)):
                raise row_fault(row, problem)
        if problem := self._picture_as_text(row) or self._unread_page(row):
            raise row_fault(row, problem)
        params: Json = {}

        if (prompt := self._conversation_in(row)) is None:
            prompt = self._text_of(row)
        elif self._task == "chat" and (tools := as_list(row.get("tools"))):
            params["tools"] = without_nulls(tools, depth=64)
        if self._words:
            prompt = self._with_words(prompt, row)
        if self._query:
            if self._query.is_empty_for(row):
                raise row_fault(row, f"every cell that {self._query.setting} names is empty")
            params["query"] = self._query.render(row)
        if item.sample and isinstance(seed := self._request_fields.get("seed"), int):
            params["seed"] = seed + item.sample * self._seeds_of_a_sample
        if self.examples_for and (examples := self.examples_for(item)):
            prompt = self._after_examples(prompt, examples, row)
            if self._task == "completions" and self._needs_stop(examples):
                params["stop"] = [_BETWEEN_EXAMPLES]
        if self._system or self._images:
            prompt = self._with_system_and_images(prompt, row)
        choices = item.request and item.request.choices
        if choices is None and self._choices_from_rows:
            choices = _list_in(row, "choices")
        if self._adds_space and isinstance(prompt, str):
            # A choice is joined straight on, and no model expects "Sentiment:good".
            spaced = [prompt[-1], *(str(choice)[:1] for choice in choices or self._choices or ())]
            prompt += "" if any(map(str.isspace, spaced)) else " "
        return changed(item.request, prompt=prompt, choices=choices, **params)

    def with_prompt(self, text: str, item: JobRow) -> Request:
        """Returns a request with the row's system prompt and images, but another text."""
        has_more = self._system or self._images
        prompt = self._with_system_and_images(text, self.row_of(item)) if has_more else text
        return changed(item.request, prompt=prompt)

    def _with_words(self, prompt: Any, row: Row) -> Any:
        """Returns a text or a conversation with the question's own words after it."""
        if not self._words:
            return prompt
        words = self._words.render(row)
        if isinstance(prompt, str):
            return _after(prompt, words)
        if not (prompt and isinstance(prompt[-1], dict)):
            raise row_fault(row, "a question can follow only a text or messages")
        if prompt[-1].get("role") == "user":
            return [*prompt[:-1], joined(prompt[-1], prompt[-1].get("content") or "", words)]
        return [*prompt, {"role": "user", "content": words}]

    def _after_examples(self, prompt: Any, examples: Sequence[tuple[Any, str]], row: Row) -> Any:
        """Returns the prompt after its examples, which are earlier turns or paragraphs."""
        if self._task in _CHAT_TASKS and isinstance(_turns(prompt)[0], dict):
            turns = _turns(prompt)
            start = int(turns[0].get("role") in _INSTRUCTING_ROLES)
            shown = (
                turn for asked, reply in examples for turn in (*_turns(asked), _answer_turn(reply))
            )
            return [*turns[:start], *shown, *turns[start:]]
        if not all(isinstance(text, str) for text in (prompt, *(asked for asked, _ in examples))):
            raise row_fault(row, f"{setting('examples')} can be added only to a text")
        replies = [(asked, control_tokens.marked(reply)) for asked, reply in examples]
        texts = (
            asked + reply if asked[-1].isspace() or reply[:1].isspace() else f"{asked} {reply}"
            for asked, reply in replies
        )
        return _BETWEEN_EXAMPLES.join([*texts, prompt])

    def _needs_stop(self, examples: Sequence[tuple[Any, str]]) -> bool:
        """Whether a completion would go on after its answer, and make up more examples."""
        has_own_end = self._request_fields.keys() & {"stop", "schema", "regex", "choices"}
        return not has_own_end and not any(_BETWEEN_EXAMPLES in reply for _, reply in examples)

    def _check_row(self, row: Row) -> None:
        if problem := self._lacking_field(row, "this row lacks"):
            raise row_fault(row, problem)

    def _lacking_field(self, row: Row, lacks: str) -> str | None:
        for template in self._templates:
            for name in template.fields:
                if advice := why_lacking(row, name):
                    return f"{template.setting} names {{{name}}}, which {lacks}.{advice}"
        return None

    def _picture_as_text(self, row: Row) -> str | None:
        """Says so if a text template names a picture, of which the model would see nothing."""
        for template in self._text_templates:
            for name in template.fields:
                if is_picture(cell := look_up(row, name)) and not (
                    self._images and isinstance(cell, str)  # Beside a page, its name does no harm.
                ):
                    return (
                        f"{template.setting} names {{{name}}}, a picture, which it can only send "
                        f"as text. Take it out, and give {set_to('image', f'{{{name}}}')}."
                    )
        return None

    def _unread_page(self, row: Row) -> str | None:
        """Says so if the model would be asked about a scanned page without seeing it."""
        text = dict.get(row, "text")
        if type(text) is str and not self._has_scans_read and SCAN_MARK.search(text):
            return f"this document has scanned pages. To read them, set {setting('ocr_model')}."
        is_unseen = "image" in row and not self._images and is_picture(row["image"])
        if is_unseen and row.get("text") == "" and columns_like("text", self.fields):
            return (
                "this page has no text, as it is a scan or is blank. To show it to a vision model, "
                f"give {set_to('image', '{image}')}."
            )
        return None

    def _fields_of(self, row: Row) -> list[str]:
        """Returns the cells that the templates name, or that stand in for a missing template."""
        fields = self._all_fields
        return fields if self.prompt else [self._default_column(row), *fields]

    def _default_column(self, row: Row) -> str:
        if _is_filled(row.get("messages")) and not _is_filled(row.get("prompt")):
            return "messages"
        only = self._only_columns
        names = row.keys() - self._answers.keys() if self._answers else row.keys()
        is_alone = len(names) == 1 and (only is None or names <= only)
        return next(iter(names)) if is_alone else "prompt"

    def _sole_field(self, row: Row) -> str | None:
        return self.prompt.sole_field if self.prompt else self._default_column(row)

    def _conversation_in(self, row: Row) -> Any:
        if (name := self._sole_field(row)) is None:
            return None
        cell = look_up(row, name)
        if isinstance(cell, str) and self._task not in _CHAT_TASKS:
            return None
        turns = as_conversation(cell)

        if fold(name) == "messages" and (turns or cell_text(cell).lstrip().startswith("[")):
            turns = without_nulls(turns) if turns else _list_in(row, name) or None
        return turns and [control_tokens.marked_turn(turn) for turn in turns]

    def _text_of(self, row: Row) -> Any:
        if (name := self._sole_field(row)) is not None:
            cell = plain(look_up(row, name))
            if isinstance(cell, list) and cell and not self.prompt:
                return cell  # Token ids.
            if isinstance(cell, dict) and not self.prompt:
                raise row_fault(row, f"{name!r} holds an object, and not text or messages")
            if cell == [] or not (text := cell_text(cell)).strip():
                raise row_fault(row, f"the contents of {name!r} are empty")
            # A completion's whole prompt may have been put in the model's chat format on purpose.
            return control_tokens.marked(text) if self._task in _CHAT_TASKS else text
        assert self.prompt
        if any(map(str.strip, texts := self.prompt.texts_in(row))):
            return self.prompt.fill(texts)
        # A fixed prompt asks about whatever the system prompt or the image takes from the row.
        varying = [self.prompt] if self.prompt.fields else self._templates
        if all(template.is_empty_for(row) for template in varying if template.fields):
            names = ", ".join(repr(name) for template in varying for name in template.fields)
            raise row_fault(row, f"every cell that the template names is empty ({names})")
        return self.prompt.render(row)

    def _with_system_and_images(self, prompt: Any, row: Row) -> Any:
        if self._images:
            if not isinstance(prompt, str):
                raise row_fault(
                    row, f"{setting('image')} cannot be added to messages; put it inside them"
                )
            images = [image for template in self._images for image in images_of(template, row)]
            parts = [{"type": "image", "image": image} for image in images]
            prompt = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]
        messages = _turns(prompt)
        system = self._system.render(row) if self._system else ""
        first_role = messages[0].get("role") if isinstance(messages[0], dict) else None
        if first_role in _INSTRUCTING_ROLES or not system.strip():
            return messages
        return [{"role": "system", "content": system}, *messages]


def _after(text: str, words: str) -> str:
    return f"{text}\n\n{words}"


def _turns(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _answer_turn(reply: str) -> Any:
    return control_tokens.marked_turn({"role": "assistant", "content": reply})


def _is_filled(cell: Any) -> bool:
    return len(cell) > 0 if hasattr(cell, "__len__") else bool(cell) and cell == cell


def _list_in(row: Row, column: str) -> list[Any]:
    if (items := as_list(look_up(row, column))) is None:
        raise row_fault(row, f"the cell {column!r} must hold a JSON list")
    return list(without_nulls(items))


def _warn_about_doubled_braces(template: Template, columns: Sequence[str]) -> None:
    for name in re.findall(r"\{\s*([^{}]+?)\s*\}", " ".join(template.literals)):
        if columns_like(name, columns):
            LOG.warning(
                f"{template.setting} has {{{{{name}}}}}, which is sent as text. For the cell, "
                f"write {{{name}}}."
            )


def _check_column(template: str, name: str, columns: Sequence[str], source: str | None) -> None:
    matches, names = columns_like(name, columns), f"{template} names {{{name}}}"
    if len(matches) > 1:
        raise ConfigError(
            f"{names}, which in {source or 'the input'} could be "
            f"{' or '.join(map(repr, matches))}. Spell it exactly as one of them."
        )
    if matches:
        return
    if source is None:
        advice = did_you_mean(name, columns) or f" {BRACES_ADVICE}"
        raise ConfigError(f"{names}, but the rows' fields are {', '.join(columns)}.{advice}")
    folded = {fold(column): column for column in columns}
    close = difflib.get_close_matches(fold(name), folded, n=1)
    advice = f" Did you mean {{{folded[close[0]]}}}?" if close else ""
    advice += f" {BRACES_ADVICE}" if set(name) & set("\"':\n") else ""
    raise ConfigError(f"{names}, but {source} has no such column.{advice} {listing(columns)}")
