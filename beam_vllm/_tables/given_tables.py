"""Small tables that a person gives beside the input, such as corrections, and their answers.

Such a table has often been through a spreadsheet, so cells are compared by what survives that.
"""

import contextlib
import datetime
import decimal
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_vllm._core import (
    ConfigError,
    Failure,
    InputError,
    Json,
    Row,
    brief,
    cell_text,
    columns_like,
    describe,
    did_you_mean,
    find_files,
    fold,
    jsonable,
    plain,
    setting,
    to_text,
)
from beam_vllm._tables.frames import rows_of
from beam_vllm._tables.schema_types import schema_at, without_null
from beam_vllm._tables.templates import as_list
from beam_vllm._tasks import Constraint, as_the_model_writes
from beam_vllm.io import ReadSettings, read_file

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]\d{1,3})?")
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*")
_TIME = re.compile(r"(\d\d:\d\d:\d\d)(\.0+)?(Z|[-+]\d\d:\d\d)?")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_FLOAT_DIGITS = decimal.Context(prec=14)  # A workbook keeps 15, and may round the last.
_MOST_PROBLEMS_SHOWN = 10


def read_table(table: Any, name: str, columns: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of a path, a DataFrame or a list of dicts. Each has a `file` and a `line`.

    `name` is the setting that gave the table, and `columns` help to find a header or a sheet.
    """
    if not isinstance(table, str | os.PathLike):
        for place, row in enumerate(rows_of(table, name), 1):
            row.file, row.line = setting(name), place
            yield row
        return
    for path in find_files([os.fspath(table)]):
        for item in read_file(path, ReadSettings(columns=tuple(columns))):
            if isinstance(item, Failure):
                raise InputError(f"{setting(name)} cannot be read. {item.message}.")
            yield item


def place_of(row: Row) -> str:
    return f"{row.file}, {'row' if row.file.startswith(setting('')[0]) else 'line'} {row.line}"


def refuse_rows(name: str, problems: Sequence[str]) -> None:
    """Raises one error that names all the problems, or the first of many."""
    if problems:
        more = len(problems) - _MOST_PROBLEMS_SHOWN
        lines = [*problems[:_MOST_PROBLEMS_SHOWN], *([f"And {more:,} more."] if more > 0 else [])]
        raise ConfigError(
            "\n  - ".join([f"Correct or remove these rows of {setting(name)}:", *lines])
        )


def shared_columns(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Each of our columns that the other table has too, with its name there."""
    theirs = list(theirs)
    return {name: found[0] for name in ours if len(found := columns_like(name, theirs)) == 1}


def comparable(cell: Any) -> str:
    """One text for a value, whichever format held it. `007` stays apart from `7`."""
    match cell := plain(cell):
        case list():
            return json.dumps(list(map(comparable, cell))) if cell else ""
        case dict():
            items = {str(name): comparable(item) for name, item in cell.items()}
            filled = {name: item for name, item in items.items() if item}
            return json.dumps(filled, sort_keys=True) if filled else ""
    text = cell_text(cell).strip().replace("\r\n", "\n")
    if _NUMBER.fullmatch(text):
        number = decimal.Decimal(text)
        if number == number.to_integral_value() and number.adjusted() < 40:
            return str(int(number))
        return str(number.normalize(_FLOAT_DIGITS))
    with contextlib.suppress(ValueError, OverflowError, RecursionError):
        if text.startswith(("[", "{")):
            return comparable(json.loads(text))
        if _MOMENT.fullmatch(text):
            moment = datetime.datetime.fromisoformat(text)
            moment = moment.astimezone(datetime.UTC) if moment.tzinfo else moment
            return moment.replace(tzinfo=None, microsecond=0).isoformat().removesuffix("T00:00:00")
    if time := _TIME.fullmatch(text):
        return time[1]
    return text.lower() if text in ("TRUE", "FALSE", "True", "False") else text


def is_blank(cell: Any) -> bool:
    return not isinstance(cell, list) and not cell_text(cell).strip()


class AnswerReader:
    """Reads an answer from a row's cells, as the model would have had to give it.

    Args:
        columns: The column of each of the answer's fields, by the field's path. The path of the
            whole answer is empty.
        schema: That of the answers as they are written, if they have one.
        labels: The answers allowed, if there is such a list.
        constraint: What a model's answer must fit.
    """

    def __init__(
        self,
        columns: Mapping[tuple[str, ...], str],
        schema: Json | None,
        labels: Sequence[str] | None,
        constraint: Constraint | None,
    ) -> None:
        self.columns, self._labels, self._constraint = columns, labels, constraint
        self._schema = schema

    def has_answer(self, row: Row) -> bool:
        return not all(is_blank(row.get(name)) for name in self.columns.values())

    def unchecked(self, row: Row) -> Any:
        """Each cell has its field's type, if it can be read as that."""
        answer: Json = {}
        for path, name in self.columns.items():
            cell = plain(row.get(name))
            if self._schema:
                cell = _typed(cell, schema_at(self._schema, path), self._schema)
            elif self._labels:
                cell = _label(cell, self._labels)
            elif not path:
                cell = cell_text(cell)
            if not path:
                return cell
            parent = answer
            for step in path[:-1]:
                parent = parent.setdefault(step, {})
            parent[path[-1]] = jsonable(cell)
        return answer

    def checked(self, row: Row) -> Any:
        """Raises ValueError, which says what is wrong with the answer."""
        answer = self.unchecked(row)
        if self._labels and not self._schema:
            if answer not in self._labels:
                advice = did_you_mean(answer, self._labels)
                raise ValueError(f"{brief(answer)} is none of the labels.{advice}")
            return answer
        if self._schema:
            answer = _without_blanks(answer, self._schema, self._schema)
        if self._constraint is None:
            return answer
        try:
            return jsonable(self._constraint.parse(json.dumps(answer) if self._schema else answer))
        except Exception as error:  # A model's own validators may raise anything.
            reason = " ".join(describe(error).split())[:300]
            raise ValueError(f"the answer does not fit its form: {reason}") from None

    def written(self, answer: Any) -> str:
        """Returns a checked answer as the model should write it."""
        if self._constraint and self._constraint.kind == "json":
            return as_the_model_writes(answer, self._constraint.value)
        return to_text(answer)


def _label(cell: Any, labels: Sequence[Any]) -> Any:
    """The label that a person meant, whatever its case and spacing. Otherwise the cell's text."""
    text = cell_text(cell).strip()
    for same in (cell_text, comparable, lambda value: fold(cell_text(value))):
        if len(found := [label for label in labels if same(label) == same(text)]) == 1:
            return found[0]
    return text


def _typed(cell: Any, schema: Json, root: Json) -> Any:
    if is_blank(cell):
        return None
    kind, text = schema.get("type"), cell_text(cell).strip()
    if "enum" in schema:
        return _label(cell, schema["enum"])
    if kind == "string":
        return comparable(cell) if schema.get("format") == "date" else text
    if kind == "boolean":
        return _BOOLEANS.get(text.lower(), text)
    if kind == "array":
        items, item_schema = as_list(cell), without_null(schema.get("items"), root)
        labels = item_schema.get("enum", ())
        if labels and fold(text) == "none" and _label(text, labels) not in labels:
            return []  # An empty cell would mean that the row has not been labelled.
        if items is None:  # A person separates short items with commas or semicolons.
            is_whole = _label(text, labels) in labels
            items = (
                [text] if is_whole else [one for one in re.split(r"[,;\n]", text) if one.strip()]
            )
        return [_typed(item, item_schema, root) for item in items]
    if not isinstance(cell, str) and kind != "integer":  # A table may hold 2 as 2.0.
        return jsonable(cell)
    try:
        return json.loads(text.replace(",", "") if _GROUPED_NUMBER.fullmatch(text) else text)
    except ValueError:
        return text


def _without_blanks(value: Any, schema: Any, root: Json) -> Any:
    """An empty cell is null where the schema allows that, and else left out, or an empty text."""
    fields = (whole := without_null(schema, root)).get("properties")
    if not (fields and isinstance(value, dict)):
        return value
    filled: Json = {}
    for name, item in value.items():
        field = fields.get(name)
        if isinstance(item, dict) and not comparable(item) and _allows_null(field):
            filled[name] = None
        elif item is not None or _allows_null(field):
            filled[name] = _without_blanks(item, field, root)
        elif name in whole.get("required", ()):
            empty: Json = {"string": "", "array": []}
            filled[name] = empty.get(str(without_null(field, root).get("type")))
    return filled


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return True
    options = schema.get("anyOf") or schema.get("oneOf") or ()
    is_null = "null" in schema.get("type", ()) or None in schema.get("enum", ())
    return is_null or any(map(_allows_null, options))
