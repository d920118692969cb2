"""The Arrow type of a JSON Schema, and values made to fit such a type."""

import contextlib
import datetime
import decimal
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from beam_vllm._core import Json, to_json, to_text
from beam_vllm._tasks import resolve

_ATOMS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_FORMATS = {
    "date": pa.date32(),
    "date-time": pa.timestamp("us", "UTC"),
    "time": pa.time64("us"),
    "decimal": pa.decimal128(38, 18),  # Spark's default.
}
TYPES_WRITTEN_AS_TEXT = (pa.string(), *_FORMATS.values())
_MOMENTS: dict[pa.DataType, Any] = {
    _FORMATS["date"]: datetime.date,
    _FORMATS["date-time"]: datetime.datetime,
    _FORMATS["time"]: datetime.time,
}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_MOST_REFERENCES = 20  # One may lead back to itself.
_JSON_TEXT = pa.string()  # For whatever has no one type.


def arrow_type(schema: Any, root: Json | None = None, entered: tuple[str, ...] = ()) -> pa.DataType:
    if not isinstance(schema, dict):
        return _JSON_TEXT
    root = root or schema
    if (reference := schema.get("$ref")) is not None:
        is_recursive = reference in entered or reference == "#"
        return (
            _JSON_TEXT
            if is_recursive
            else arrow_type(resolve(reference, root), root, (*entered, reference))
        )
    if schema.get("type") in ("string", "number") and str(schema.get("format")) in _FORMATS:
        return _FORMATS[schema["format"]]
    if options := _options(schema):
        types = {arrow_type(option, root, entered) for option in options if not _is_null(option)}
        if types == {pa.int64(), pa.float64()}:
            return pa.float64()
        return types.pop() if len(types) == 1 else _JSON_TEXT
    if properties := schema.get("properties"):
        return pa.struct({name: arrow_type(one, root, entered) for name, one in properties.items()})
    if schema.get("type") == "array":
        return pa.list_(arrow_type(schema.get("items"), root, entered))
    if isinstance(values := schema.get("additionalProperties"), dict):
        return pa.map_(pa.string(), arrow_type(values, root, entered))
    return _ATOMS.get(schema.get("type", ""), _JSON_TEXT)


def _options(schema: Json) -> list[Any]:
    """The alternatives, if a value can be one of several things."""
    if isinstance(kinds := schema.get("type"), list):
        return [schema | {"type": kind} if kind != "null" else {"type": kind} for kind in kinds]
    if "type" in schema or "properties" in schema:
        return []
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return [{"type": _JSON_TYPES.get(type(value), "")} for value in values]
    only = schema.get("allOf", ())
    return list(schema.get("anyOf") or schema.get("oneOf") or (only if len(only) == 1 else ()))


def _is_null(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "null"


def schema_at(root: Any, path: Sequence[str]) -> Json:
    """The schema of the field at `path`, past any reference and any "or null"."""
    schema = without_null(root, root)
    for name in path:
        schema = without_null(schema.get("properties", {}).get(name), root)
    return schema


def without_null(schema: Any, root: Json) -> Json:
    """What a schema says of a value that is not null. It is empty if the schema says nothing."""
    for _ in range(_MOST_REFERENCES):
        if not isinstance(schema, dict):
            break
        if "$ref" in schema:
            schema = resolve(schema["$ref"], root)
        elif "enum" in schema or "const" in schema:
            return schema
        elif len(options := [one for one in _options(schema) if not _is_null(one)]) == 1:
            schema = options[0]
        else:
            return schema
    return {}


def allows_null(schema: Any, path: Sequence[str] = ()) -> bool:
    """Whether a schema allows null: for its own value, or for the field at `path`."""
    if path:
        schema = schema_at(schema, path[:-1]).get("properties", {}).get(path[-1])
    if not isinstance(schema, dict):
        return True
    options = schema.get("anyOf") or schema.get("oneOf") or ()
    is_null = "null" in schema.get("type", ()) or None in schema.get("enum", ())
    return is_null or any(map(allows_null, options))


def holds_labels(root: Any, path: Sequence[str]) -> bool:
    """Whether a field's values, or the items of its lists, come from a fixed set."""
    schema = schema_at(root, path)
    if schema.get("type") == "array":
        schema = without_null(schema.get("items"), root)
    return "enum" in schema or schema.get("type") == "boolean"


def with_defaults(value: Any, schema: Any, root: Json, targets: Json) -> Any:
    """Fills in the fields that an answer left out, as a pydantic model does.

    `targets` remembers what each $ref points at, as that is too slow to look up for every row.
    """
    if not (isinstance(value, dict | list) and isinstance(schema, dict)):
        return value
    if "$ref" in schema:
        if (reference := schema["$ref"]) not in targets:
            targets[reference] = resolve(reference, root)
        return with_defaults(value, targets[reference], root, targets)
    if len(options := [one for one in _options(schema) if not _is_null(one)]) == 1:
        return with_defaults(value, options[0], root, targets)
    if isinstance(value, list):
        return [with_defaults(item, schema.get("items"), root, targets) for item in value]
    fields = schema.get("properties", {})
    filled = {
        name: with_defaults(item, fields.get(name), root, targets) for name, item in value.items()
    }
    for name, one in fields.items():
        if isinstance(one, dict) and "default" in one:
            filled.setdefault(name, one["default"])
    return filled


def conform(value: Any, type_: pa.DataType) -> Any:
    """Raises ValueError if the value cannot have the type, as a 30-digit integer cannot."""
    if value is None:
        return None
    if pa.types.is_string(type_):
        text = value if isinstance(value, str) else to_text(value)
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()
    if pa.types.is_struct(type_) and isinstance(value, dict):
        return {field.name: conform(value.get(field.name), field.type) for field in type_}
    if pa.types.is_map(type_) and isinstance(value, dict):
        return {str(key): conform(item, type_.item_type) for key, item in value.items()}
    if pa.types.is_list(type_) and isinstance(value, list):
        is_vector = pa.types.is_floating(type_.value_type) and set(map(type, value)) == {float}
        return value if is_vector else [conform(item, type_.value_type) for item in value]
    if pa.types.is_floating(type_) and isinstance(value, int | float) and abs(value) < 2**1023:
        return float(value)
    if pa.types.is_integer(type_) and isinstance(value, int | float) and abs(value) < 2**63:
        return int(value)
    if pa.types.is_boolean(type_) and isinstance(value, bool):
        return value
    if value == "" and type_ in _FORMATS.values():
        return None
    with contextlib.suppress(ValueError, TypeError, ArithmeticError):
        if type_ in _MOMENTS:
            return _MOMENTS[type_].fromisoformat(to_text(value).upper())
        if pa.types.is_decimal(type_) and (number := decimal.Decimal(to_text(value))).is_finite():
            places, digits = -int(number.as_tuple().exponent), number.adjusted() + 1
            if places <= type_.scale and digits <= type_.precision - type_.scale:
                return number
    raise ValueError(f"{to_json(value).decode()[:100]} is no {type_}")


def field_paths(schema: Json | None) -> list[tuple[str, ...]]:
    """Returns where each value that gets a column is in an answer."""
    return [path for path, _ in leaves_of((), arrow_type(schema))] if schema else []


def leaves_of(
    path: tuple[str, ...], type_: pa.DataType
) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """Gives the path and the type of each value that is no object, at or below `path`."""
    if not pa.types.is_struct(type_):
        yield path, type_
        return
    for field in type_:
        yield from leaves_of((*path, field.name), field.type)
