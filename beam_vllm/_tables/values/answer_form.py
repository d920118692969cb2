"""The form of a job's answers, and how an answer that a person gave is read and checked."""

import contextlib
import datetime
import decimal
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from beam_vllm._core import (
    FIELD,
    Json,
    Row,
    brief,
    cell_text,
    columns_like,
    describe,
    free_names,
    jsonable,
    to_text,
)
from beam_vllm._tables.values.given_tables import GivenTable, comparable, shared_columns
from beam_vllm._tables.values.schema_types import allows_null, field_paths, schema_at, without_null
from beam_vllm._tables.values.typed_values import (
    ColumnSurvey,
    Kind,
    ValueType,
    is_blank,
    read_value,
)
from beam_vllm._tasks import Constraint, as_the_model_writes, misfit

# The names that lead to a field. The path of the whole answer is empty.
Path = tuple[str, ...]
_DEFINITIONS = ("$defs", "definitions")
_WITHOUT_ZONE = re.compile(r"[\d-]+T[\d:.]+")


class AnswerForm:
    """What a job's answers must be like.

    Args:
        schema: That of the answers as they are written, if they have one.
        labels: The answers allowed, if there is such a list.
        constraint: What a model's answer must fit.
        answer_column: The user's name for the answer, which starts its fields' columns too.
        is_open: Whether they come from a program, with fields that are not known beforehand.

    Attributes:
        paths: Those of the values that get a column each.
    """

    def __init__(
        self,
        schema: Json | None,
        labels: Sequence[str],
        constraint: Constraint | None,
        answer_column: str,
        *,
        is_open: bool = False,
    ) -> None:
        self.is_open = is_open
        self.schema, self._labels, self._constraint = schema, labels, constraint
        self.paths: list[Path] = field_paths(schema) or [()]
        self.answer_column = answer_column
        # Following a schema's references is too slow to do again for every cell.
        paths = [(), *self.paths]
        self._parts = {path: schema_at(schema, path) if schema else {} for path in paths}
        self._types = {
            path: ValueType.of_schema(part, schema) if schema else ValueType("text", labels)
            for path, part in self._parts.items()
        }

    def labels_by_key(self) -> dict[str, list[Any]]:
        """Returns the labels of each answer column that has any, by the column's key."""
        types = ((path, self._types[path]) for path in self.paths)
        return {key_of(path): list(type_.labels) for path, type_ in types if type_.labels}

    def names(self, taken: Iterable[str] = (), *, is_prefixed: bool = True) -> dict[Path, str]:
        """Returns the output's column for each field and for the whole answer."""
        keys = {path: key_of(path) for path in self._types}
        free = free_names(keys.values(), taken, self.answer_column if is_prefixed else "")
        return {path: free[key] for path, key in keys.items()}

    @staticmethod
    def columns_in(columns: Iterable[str], names: Mapping[Path, str]) -> dict[Path, str]:
        """Returns a table's columns that have the fields' `names`, or else the answer's."""
        shared = shared_columns(names.values(), columns)
        found = {path: shared[name] for path, name in names.items() if name in shared}
        return {path: name for path, name in found.items() if path} or found

    def values_of(self, answer: Any) -> dict[Path, Any]:
        """Returns the values that an answer has, by their paths.

        Raises ValueError if it has a field that the schema lacks.
        """
        return self._values_below((), answer)

    def is_whole(self, answer: Any) -> bool:
        """Whether an answer leaves no field to the model."""
        try:
            return not self.is_open and len(self.values_of(answer)) == len(self.paths)
        except ValueError:
            return False

    def merged(self, earlier: Any, later: Any, path: Path = ()) -> Any:
        """Returns the later answer, with the earlier one's values in the fields that it lacks."""
        if self.is_open and isinstance(later, dict):
            return _with_a_programs_fields(earlier, later)
        if path in self.paths or not (isinstance(earlier, dict) and isinstance(later, dict)):
            return later
        return earlier | {
            name: self.merged(earlier.get(name), item, (*path, name))
            for name, item in later.items()
        }

    def completed(self, answer: Any, paths: Iterable[Path] | None = None) -> Any:
        """Sets to None the fields that a record lacks: all of them, or only those at `paths`."""
        if () in self.paths or not isinstance(answer, dict):
            return answer
        return self.merged(nested(dict.fromkeys(self.paths if paths is None else paths)), answer)

    def _values_below(self, path: Path, value: Any) -> dict[Path, Any]:
        below = [one for one in self.paths if one[: len(path)] == path]
        if not below:
            raise ValueError(f"the schema has no field {'.'.join(path)!r}.")
        if value is None or below == [path]:
            return dict.fromkeys(below, value)
        if not isinstance(value, dict):
            raise ValueError(f"{brief(value)} does not fit the schema, which asks for fields.")
        parts = (self._values_below((*path, name), item) for name, item in value.items())
        return {path: item for part in parts for path, item in part.items()}

    def checked(self, answer: Any) -> Any:
        """Returns a whole answer as the model would have had to give it, or raises ValueError."""
        if self._labels and not self.schema:
            return read_value(to_text(answer), self._types[()], ColumnSurvey())
        if self.schema:
            answer = _without_blanks(answer, self.schema, self.schema)
        if self._constraint is None:
            return answer
        reason = ""
        # A workbook holds a moment in UTC with no zone, and the schema may need one or forbid one.
        for one in (answer, self._with_other_zones(answer)):
            try:
                return jsonable(self._constraint.parse(json.dumps(one) if self.schema else one))
            except Exception as error:  # A model's own validators may raise anything.
                reason = reason or " ".join(describe(error).split())[:300]
        raise ValueError(f"the answer does not fit its form: {reason}")

    def _with_other_zones(self, value: Any, path: Path = ()) -> Any:
        """Gives UTC to each moment that has no zone, and takes it from each that has it."""
        if isinstance(value, dict) and path not in self.paths:
            return {name: self._with_other_zones(one, (*path, name)) for name, one in value.items()}
        if not (
            path in self._types and self._types[path].kind == "moment" and isinstance(value, str)
        ):
            return value
        return f"{value}Z" if _WITHOUT_ZONE.fullmatch(value) else value.removesuffix("Z")

    def checked_part(self, answer: Any) -> Any:
        """Like `checked`, but the answer may lack fields, and any field may have no value."""
        values, schema = self.values_of(answer), self.schema
        if not (schema or self.is_open or isinstance(answer, str | None)):
            raise ValueError(f"{brief(answer)} is not text, as this job's answers are.")
        if self.is_whole(answer) and not self.has_gaps(answer) and (self._constraint or not schema):
            return self.checked(answer)
        for path, value in values.items():
            if schema and value is not None and (why := misfit(value, self._parts[path], schema)):
                raise ValueError(f"the answer does not fit its form: {'.'.join(path)}: {why}")
        return answer

    def has_gaps(self, answer: Any, path: Path = ()) -> bool:
        """Whether it has no value in a place where the model must give one."""
        if _is_empty(answer) and self._allows_null(path):
            return False
        if isinstance(answer, dict) and path not in self.paths:
            return any(self.has_gaps(item, (*path, name)) for name, item in answer.items())
        return answer is None

    def _allows_null(self, path: Path) -> bool:
        return bool(self.schema and allows_null(self.schema, path))

    def written(self, answer: Any) -> str:
        """Returns a checked answer as the model should write it."""
        if self._constraint and self._constraint.kind == "json":
            return as_the_model_writes(answer, self._constraint.value)
        return to_text(answer)

    def item_at(self, path: Path, value: Any) -> Any:
        """Reads what a person typed as a field's value, or as one item if that is a list.

        Raises ValueError if no answer could have it there.
        """
        type_ = self._types.get(path, ValueType())._replace(is_list=False)
        if self.schema and path in self._types and path not in self.paths:
            raise ValueError(f"it has fields. Name one, as in {self.names()[self.paths[0]]}.")
        if is_blank(value) and type_.labels and not self.schema:
            raise ValueError("its answer is always one of the labels.")
        return read_value(value, type_, ColumnSurvey())

    def item_form(self, path: Path) -> "AnswerForm | None":
        """Returns the form of the items of a field, or None unless that field is a list."""
        if not (self.schema and self._parts[path].get("type") == "array"):
            return None
        shared = {name: self.schema[name] for name in _DEFINITIONS if name in self.schema}
        schema = without_null(self._parts[path].get("items"), self.schema) | shared
        return AnswerForm(schema or {"description": "Any value."}, (), None, "")

    def value_at(self, path: Path, cell: Any, column: ColumnSurvey, *, is_exact: bool) -> Any:
        """Reads one field's cell. Unless `is_exact`, a line of text loses its stray spaces."""
        if (type_ := self._types.get(path)) is None:  # A program's field has no known type.
            return None if is_blank(cell) else jsonable(cell)
        value = read_value(cell, type_, column)
        if value is None:
            return [] if type_.is_list and not self._allows_null(path) else None
        if is_exact and type_.kind == "moment" and isinstance(cell, datetime.date):
            # Only a workbook has such cells, and ours holds a moment in UTC, with no zone.
            value = f"{value}Z" if _WITHOUT_ZONE.fullmatch(str(value)) else value
        if self.schema and isinstance(value, str) and not (is_exact or "\n" in value):
            value = value if type_.labels else value.strip()
        return _as_json(value, self._parts[path], self.schema) if self.schema else value


class AnswerReader:
    """Reads the answers in one table.

    Args:
        columns: The table's column for each field that it has.
        is_exact: Whether its rows count as they stand, as marked ones do.
    """

    def __init__(
        self, form: AnswerForm, table: GivenTable, columns: Mapping[Path, str], *, is_exact: bool
    ) -> None:
        self._form, self.columns, self._is_exact = form, columns, is_exact
        self._surveys = {
            p: ColumnSurvey(has_semicolons=table.has_semicolons, is_copy=is_exact) for p in columns
        }
        for row in table.rows() if form.schema else ():
            for path, name in columns.items():
                self._surveys[path].add(row.get(name))

    def has_answer(self, row: Row) -> bool:
        return not all(is_blank(row.get(name)) for name in self.columns.values())

    def read(self, row: Row) -> Any:
        """Returns the answer, with the fields that the row has. Raises ValueError."""
        values = {}
        for path, name in self.columns.items():
            # A dict or a line of JSON may leave a field out.
            if path and not (name in row or columns_like(name, row)):
                continue
            try:
                values[path] = self._form.value_at(
                    path, row.get(name), self._surveys[path], is_exact=self._is_exact
                )
            except ValueError as error:
                reason = f"the answer does not fit its form: {name}: {error}" if path else error
                raise ValueError(reason) from None
        if () not in values:
            return nested(values)
        # A marked row counts as it stands, so a field that its JSON leaves out has no value.
        return self._form.completed(values[()]) if self._is_exact else values[()]


def value_in(answer: Any, path: Sequence[str]) -> Any:
    """Returns the value at a path within an answer, or None if it has none there."""
    for name in path:
        answer = answer.get(name) if isinstance(answer, dict) else None
    return answer


def nested(values: Mapping[Path, Any]) -> Json:
    """Returns the record that has these values at these paths."""
    answer: Json = {}
    for path, value in values.items():
        parent = answer
        for step in path[:-1]:
            parent = parent.setdefault(step, {})
        parent[path[-1]] = value
    return answer


def _with_a_programs_fields(earlier: Any, later: Json) -> Any:
    """Puts a table's cells into a result whose fields no schema names."""
    if isinstance(earlier, dict):
        return earlier | {
            name: _typed_like(cell, earlier.get(name)) for name, cell in later.items()
        }
    # A result that is no dict has the one column `answer`.
    is_one_value = "answer" in later and (earlier is not None or len(later) == 1)
    return _typed_like(later["answer"], earlier) if is_one_value else later


def _typed_like(cell: Any, own: Any) -> Any:
    """Returns a cell with the type of the program's own value, if it can be read as that."""
    if comparable(cell) == comparable(own):
        return own
    if isinstance(own, str) and cell is not None:
        return cell_text(cell)
    kinds: dict[type, Kind] = {bool: "boolean", int: "integer", float: "number", dict: "json"}
    if isinstance(cell, str) and (type(own) in kinds or isinstance(own, list)):
        type_ = ValueType(kinds.get(type(own), "json"), is_list=isinstance(own, list))
        with contextlib.suppress(ValueError):
            return _as_json(read_value(cell, type_, ColumnSurvey()), {"type": type_.kind}, {})
    return cell


def key_of(path: Path) -> str:
    """Returns the key of the column for the value at a path."""
    return FIELD + ".".join(path) if path else "answer"


def _as_json(value: Any, schema: Json, root: Json) -> Any:
    """Gives a number the JSON type that its schema names. An exact decimal is text there."""
    if isinstance(value, list):
        return [_as_json(item, without_null(schema.get("items"), root), root) for item in value]
    if schema.get("type") == "string" and type(value) in (int, decimal.Decimal):
        return str(value)
    if isinstance(value, decimal.Decimal):
        is_whole = schema.get("type") == "integer" and value == value.to_integral_value()
        return int(value) if is_whole else float(value)
    return value


def _without_blanks(value: Any, schema: Any, root: Json) -> Any:
    """Makes a missing value null where the schema allows that, and else leaves it out or empty."""
    fields = (whole := without_null(schema, root)).get("properties")
    if not (fields and isinstance(value, dict)):
        return value
    filled: Json = {}
    for name, item in value.items():
        field = fields.get(name)
        if isinstance(item, dict) and _is_empty(item) and allows_null(field):
            filled[name] = None
        elif item is not None or allows_null(field):
            filled[name] = _without_blanks(item, field, root)
        elif name in whole.get("required", ()):
            empty: Json = {"string": "", "array": []}
            filled[name] = empty.get(str(without_null(field, root).get("type")))
    return filled


def _is_empty(value: Any) -> bool:
    return all(map(_is_empty, value.values())) if isinstance(value, dict) else value in (None, [])
