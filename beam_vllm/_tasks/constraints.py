"""Structured answers: what the engine is told, and how its answer is checked."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import orjson
import regex

from beam_vllm._core import ConfigError, Json, brief, did_you_mean, listed, must_be, set_to, setting

# jsonschema and pydantic are imported late, so that a run with no schema starts sooner.
if TYPE_CHECKING:
    import pydantic

# Each way to ask for a constraint, and the kind that it asks for.
_KIND_OF_NAME = {
    "schema": "json",
    "regex": "regex",
    "choices": "choice",
    "grammar": "grammar",
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}
NAMES = frozenset({*_KIND_OF_NAME, "structured_outputs", "response_format"})
_KINDS = frozenset({*_KIND_OF_NAME.values(), "json_object"})
OPTIONS = frozenset(
    {"disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"}
)
_MATCH_SECONDS = 5
_FENCE = regex.compile(r"(`{3,}+)(?:json)?(.*)\1", regex.DOTALL | regex.IGNORECASE)
# jsonschema checks times only if another package happens to be installed.
_TIME_FORMATS: dict[str, tuple[str, Any]] = {
    "date": (r"\d{4}-\d\d-\d\d$", datetime.date),
    "time": (r"\d\d:\d\d", datetime.time),
    "date-time": (r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", datetime.datetime),
}


class AnyOf(dict[str, str]):
    """As `choices`: labels with their descriptions, of which an answer lists any number."""


@dataclass(frozen=True)
class Constraint:
    kind: str  # A key of vLLM's `structured_outputs`.
    value: Any  # A JSON Schema is kept as text, which keeps the order of its properties.
    model: Any = None  # The Python type that the schema was made from.
    options: tuple[tuple[str, Any], ...] = ()
    strict: bool = False  # OpenAI enforces a schema only with this. It is not in checkpoint keys.
    # Each label with its description, if any has one, or if the answer is a list of them.
    described: tuple[tuple[str, str], ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        """Those that the answer is one of, or a list of. Other kinds of answer have none."""
        return self.value if self.kind == "choice" else tuple(label for label, _ in self.described)

    def structured_outputs(self) -> Json:
        value = json.loads(self.value) if self.kind == "json" else self.value
        options = dict(self.options) | ({"strict": True} if self.strict else {})
        return {self.kind: list(value) if self.kind == "choice" else value, **options}

    def parse(self, text: str) -> Any:
        """The validated value. Any exception means that the text does not fit."""
        if self.model is not None:
            return _adapter(self.model).validate_json(unfenced(text))
        if self.kind in ("json", "json_object"):
            value = json.loads(unfenced(text), parse_constant=_refuse_constant)
            if self.kind == "json_object" and not isinstance(value, dict):
                raise ValueError("it is not a JSON object")
            if self.kind == "json" and (error := _first_error(self.value, value)):
                raise ValueError(f"{error.json_path}: {error.message}")
            return [label for label in self.labels if label in value] if self.labels else value
        if self.kind == "regex" and not regex.fullmatch(self.value, text, timeout=_MATCH_SECONDS):
            raise ValueError(f"it does not match {self.value!r}")
        if self.kind == "choice" and text not in self.value:
            raise ValueError(f"it is none of {brief(list(self.value))}")
        return text


def unfenced(text: str) -> str:
    """What is inside a code fence that makes up the whole text, or else the text as it is.

    A server that ignores the constraint leaves the model free to put its JSON in one.
    """
    fence = _FENCE.fullmatch(text.strip())
    return fence[2].strip() if fence else text


def misfit(value: Any, part: Json, root: Json) -> str | None:
    """Says why a value does not fit one part of the schema `root`, or returns None if it does."""
    validator = _validator(json.dumps(root)).evolve(schema=part)
    return next((error.message for error in validator.iter_errors(value)), None)


def _first_error(schema_text: str, value: Any) -> Any:
    """Why the value does not fit, or None. Repeats are first taken out of its sets, in place.

    No grammar can forbid a repeat, and it does not change a set. Pydantic drops them too.
    """
    errors = list(_validator(schema_text).iter_errors(value))
    if not errors:
        return None
    while errors:
        error = errors.pop()
        errors += error.context
        if error.validator == "uniqueItems":
            items = {json.dumps(item, sort_keys=True): item for item in error.instance}
            error.instance[:] = items.values()
    return next(_validator(schema_text).iter_errors(value), None)


def read_constraint(name: str, value: Any) -> Constraint | None:
    """`name` is one of NAMES."""
    if name == "response_format":
        return _from_response_format(value)
    if name == "structured_outputs":
        return _from_structured_outputs(value)
    return _build(_KIND_OF_NAME[name], value, name)


def read_choices(value: Any, name: str = "choices") -> Constraint:
    """For a list of labels, or a mapping of labels to their descriptions."""
    value = listed(value)
    is_listed = isinstance(value, Sequence | Mapping) and not isinstance(value, str)
    if not (is_listed and value and all(isinstance(label, str) and label for label in value)):
        raise must_be(name, "a list of texts, none empty", value)
    notes = value if isinstance(value, Mapping) else {}
    if not all(isinstance(note, str | None) for note in notes.values()):
        raise must_be(name, "a list of labels, or a mapping of each to a text about it", value)
    described = tuple((label, " ".join((note or "").split())) for label, note in notes.items())
    if isinstance(value, AnyOf):
        items = {"type": "string", "enum": list(value)}
        schema = {"type": "array", "items": items, "uniqueItems": True, "maxItems": len(value)}
        return Constraint("json", json.dumps(schema), described=described)
    has_notes = any(note for _, note in described)
    return Constraint("choice", tuple(value), described=described if has_notes else ())


def _build(kind: str, value: Any, name: str) -> Constraint:
    if kind == "json":
        if _is_type(value):
            return _from_type(value)
        return Constraint(kind, _schema_text(value, name))
    if kind == "choice":
        return read_choices(value, name)
    if kind == "json_object":
        return Constraint(kind, True)
    if not isinstance(value, str) or not value:
        raise must_be(name, "text", value)
    if kind == "regex":
        try:
            regex.compile(value)
        except regex.error as error:
            raise ConfigError(
                f"{set_to(name, value)} is not a regular expression: {error}."
            ) from None
    return Constraint(kind, value)


def answer_schema(constraint: Constraint | None) -> Json | None:
    """The JSON Schema of parsed answers as they are written out, if they have one."""
    if constraint is None or constraint.kind != "json":
        return None
    if constraint.model is None:
        return dict(json.loads(constraint.value))
    return written_schema(constraint.model)


def written_schema(model: Any) -> Json:
    """The JSON Schema of a Python type's values, as they are written out."""
    from pydantic.json_schema import GenerateJsonSchema

    class WithDecimals(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> Json:
            return {"type": "string", "format": "decimal"}

    return _adapter(model).json_schema(mode="serialization", schema_generator=WithDecimals)


def _is_type(value: Any) -> bool:
    return isinstance(value, type) or type(value).__module__ in (
        "types",
        "typing",
        "typing_extensions",
    )


@functools.lru_cache(maxsize=256)
def _adapter(model: Any) -> "pydantic.TypeAdapter[Any]":
    import pydantic

    return pydantic.TypeAdapter(model)


@functools.lru_cache(maxsize=256)
def _from_type(model: Any) -> Constraint:
    import pydantic

    try:
        # A model may have overridden the method.
        schema = getattr(model, "model_json_schema", _adapter(model).json_schema)()
    except pydantic.PydanticUserError as error:
        name = getattr(model, "__name__", model)
        raise ConfigError(
            f"{setting('schema', given=model)} {name} has no JSON Schema: {error}"
        ) from None
    return Constraint("json", json.dumps(schema), model)


def _schema_text(schema: Any, name: str) -> str:
    import jsonschema

    try:
        loaded = orjson.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(loaded, dict):
            raise TypeError
        text = json.dumps(loaded := _unwrapped(loaded))
    except (TypeError, ValueError):
        raise must_be(name, "a type such as a pydantic model or a JSON Schema", schema) from None
    try:
        _validator(text)
    except jsonschema.SchemaError as error:
        raise ConfigError(
            f"{setting(name, given=schema)} is not a valid JSON Schema: {error.message}"
        ) from None
    keywords = jsonschema.validators.validator_for(loaded).VALIDATORS.keys() - {"format"}
    if not keywords & loaded.keys():
        raise ConfigError(
            f"{setting(name, given=schema)} constrains nothing, so any JSON would pass. It must "
            "be a JSON Schema and not a sample answer, as in "
            '{"type": "object", "properties": {"age": {"type": "number"}}, "required": ["age"]}.'
        )
    return text


def _unwrapped(schema: Json) -> Json:
    """The schema within a response format or a tool, as APIs' manuals print them."""
    if schema.get("type") in (None, "json_schema", "function") and "properties" not in schema:
        for key in ("json_schema", "function", "schema", "parameters", "input_schema"):
            if isinstance(schema.get(key), dict):
                return _unwrapped(schema[key])
    return schema


def resolve(ref: str, root: Any) -> Any:
    """Returns the part of the schema `root` that a $ref points at, or None if there is none."""
    import referencing.exceptions
    import referencing.jsonschema

    resource = referencing.Resource.from_contents(root, referencing.jsonschema.DRAFT202012)
    try:
        return referencing.Registry().resolver_with_root(resource).lookup(ref).contents
    # The last two come from a pointer that names a field of a list, or of a plain value.
    except (referencing.exceptions.Unresolvable, ValueError, TypeError):
        return None


@functools.lru_cache(maxsize=256)
def _validator(schema_text: str) -> Any:
    import jsonschema
    import referencing

    schema = json.loads(schema_text)
    validator = jsonschema.validators.validator_for(schema)
    validator.check_schema(schema)
    formats = jsonschema.FormatChecker(())
    for name in _TIME_FORMATS:
        formats.checks(name, raises=ValueError)(functools.partial(_is_time, name))
    # An empty registry, so that a $ref to a URL is never fetched.
    return validator(schema, registry=referencing.Registry(), format_checker=formats)


def _is_time(format_name: str, value: Any) -> bool:
    pattern, kind = _TIME_FORMATS[format_name]
    if not isinstance(value, str):
        return True
    kind.fromisoformat(value.upper())
    return bool(regex.match(pattern, value.upper()))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _from_structured_outputs(value: Any) -> Constraint:
    given = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    for key in given.keys() - _KINDS - OPTIONS:
        nearest = did_you_mean(key, _KINDS | OPTIONS)
        raise ConfigError(f'structured_outputs has no field "{key}".{nearest}')
    kinds = [kind for kind in given.keys() & _KINDS if given[kind] is not False]
    if len(kinds) != 1:
        raise ConfigError(f"structured_outputs must be a dict with one of {sorted(_KINDS)}.")
    plain = _build(kinds[0], given[kinds[0]], f"structured_outputs.{kinds[0]}")
    options = tuple((key, given[key]) for key in sorted(given.keys() & OPTIONS))
    return replace(plain, options=options)


def _from_response_format(value: Any) -> Constraint | None:
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Constraint("json_object", True)
        case {"type": "json_schema", "json_schema": {"schema": schema} as named}:
            plain = _build("json", schema, "response_format")
            return replace(plain, strict=bool(named.get("strict")))
        case {"type": "structural_tag"}:
            return Constraint("structural_tag", json.dumps(value))
        case type():
            return _build("json", value, "response_format")
    raise ConfigError(f"response_format {brief(value)} is not understood. Use schema= instead.")
