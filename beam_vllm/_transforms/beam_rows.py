"""The answer columns as fields of a Beam schema."""

import functools
import json
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Optional

import apache_beam as beam
import pyarrow as pa
from apache_beam.typehints import schemas
from apache_beam.typehints.row_type import RowTypeConstraint

from beam_vllm._tables import AnswerColumns, fitted, unused_name
from beam_vllm._types import Json

_ATOMS = {pa.string(): str, pa.int64(): int, pa.float64(): float, pa.bool_(): bool}


def schema_fields(rows: beam.PCollection) -> list[tuple[str, Any]] | None:
    try:
        return list(schemas.named_fields_from_element_type(rows.element_type))
    except (TypeError, ValueError, AttributeError):
        return None


class BeamRows:
    """Call it with an element and its inference, for a row of `row_type`."""

    def __init__(self, fields: list[tuple[str, Any]], columns: AnswerColumns) -> None:
        schema, flatten = columns.schema, columns.flatten
        self._given, self._columns = [name for name, _ in fields], columns
        self._types = dict(columns.types)
        self._answer_as_json = schema is not None and not flatten and not _has_one_type(schema)
        if schema is not None and not flatten:
            self._types = {
                "answer": pa.string() if self._answer_as_json else columns.answer_type
            } | self._types
        if flatten and columns.task == "chat":
            self._types["reasoning"] = pa.string()
        self._names = dict(zip(self._types, _field_names(self._types, self._given), strict=True))
        never_null = ("scores",) if flatten and schema else ("answer", "scores")
        added = [
            (
                self._names[name],
                _python_type(type_, name not in never_null, flatten and bool(schema)),
            )
            for name, type_ in self._types.items()
        ]
        self.row_type = RowTypeConstraint.from_fields([*fields, *added])

    def __call__(self, element: Any, inference: Any) -> Any:
        columns = self._columns.of(inference)
        if self._answer_as_json:
            columns["answer"] = json.dumps(columns["answer"], ensure_ascii=False)
        fields = {name: getattr(element, name) for name in self._given}
        for name, type_ in self._types.items():
            value = columns.get(name)
            fields[self._names[name]] = _beam_value(fitted(value, type_, value), type_)
        return beam.Row(**fields)


def _has_one_type(schema: Json) -> bool:
    """Whether Beam YAML itself would give this JSON Schema a type."""
    from apache_beam.yaml import json_utils  # It loads all of Beam YAML.

    try:
        schemas.typing_from_runner_api(json_utils.json_type_to_beam_type(schema))
    except (ValueError, TypeError, KeyError):
        return False
    return True


def _field_names(names: Iterable[str], taken: Sequence[str] = ()) -> list[str]:
    """A field's name must be an identifier, so `place.city` becomes `place_city`."""
    chosen = list(taken)
    for name in names:
        name = re.sub(r"\W", "_", name).lstrip("_")
        name = name if name.isidentifier() else f"field_{name}"
        chosen.append(unused_name(name + "_" * keyword.iskeyword(name), chosen))
    return chosen[len(taken) :]


def _python_type(type_: pa.DataType, nullable: bool, null_items: bool) -> Any:
    python: Any
    if pa.types.is_struct(type_):
        python = _row_class(type_, null_items)
    elif pa.types.is_map(type_):
        python = Mapping[str, _python_type(type_.item_type, null_items, null_items)]  # type: ignore[misc]
    elif pa.types.is_list(type_):
        python = Sequence[_python_type(type_.value_type, null_items, null_items)]  # type: ignore[misc]
    else:
        python = _ATOMS[type_]
    # Beam reads `X | None` as a field of any type, which Parquet refuses.
    return Optional[python] if nullable else python  # noqa: UP045


@functools.cache
def _row_class(type_: pa.DataType, null_items: bool = False) -> Any:
    """A named tuple, since Beam's Parquet sink takes no other nested row."""
    names = _field_names(field.name for field in type_)
    types = [_python_type(field.type, field.nullable or null_items, null_items) for field in type_]
    return schemas.named_tuple_from_schema(
        schemas.named_fields_to_schema(list(zip(names, types, strict=True)))
    )


def _beam_value(value: Any, type_: pa.DataType) -> Any:
    if value is None or type_.num_fields == 0:
        return value
    if pa.types.is_struct(type_):
        return _row_class(type_)(*(_beam_value(value[field.name], field.type) for field in type_))
    if pa.types.is_map(type_):
        return {key: _beam_value(item, type_.item_type) for key, item in value.items()}
    is_flat = type_.value_type.num_fields == 0
    return value if is_flat else [_beam_value(item, type_.value_type) for item in value]
