"""Writes an answer as a schema's grammar would have the model write it.

A schema takes a value's fields in any order, takes fields that it does not list, and takes `2.0`
for an integer. A grammar takes none of these, so an example that showed them would teach the model
tokens that it is then forbidden.
"""

import functools
import json
from typing import Any

from beam_vllm._core import Json
from beam_vllm._tasks.constraints import resolve
from beam_vllm._tasks.grammars.relax import relaxed


def as_the_model_writes(value: Any, schema_text: str) -> str:
    """Returns the JSON text of a value that fits the schema."""
    speller = _speller(schema_text)
    return _compact(speller.spelled(value, speller.root))


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class _Speller:
    def __init__(self, schema_text: str) -> None:
        import jsonschema
        import referencing

        self.root = relaxed(json.loads(schema_text), keeps_scalars=True)
        validator = jsonschema.validators.validator_for(self.root)
        # An empty registry, so that a $ref to a URL is never fetched.
        self._validator = validator(self.root, registry=referencing.Registry())

    def spelled(self, value: Any, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return value
        if constants := [schema["const"]] if "const" in schema else schema.get("enum"):
            return next((one for one in constants if self._fits(value, {"const": one})), value)
        if "$ref" in schema:
            return self.spelled(value, resolve(schema["$ref"], self.root))
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            shared = {key: schema[key] for key in ("type", "items") if key in schema}
            whole = (shared | one if isinstance(one, dict) else one for one in branches)
            ways = [self.spelled(value, one) for one in whole if self._fits(value, one)]
            # The longest has lost the fewest fields.
            return max(ways, key=lambda way: len(_compact(way)), default=value)
        match value:
            case dict():
                return self._object(value, schema)
            case list():
                first, rest = schema.get("prefixItems", ()), schema.get("items")
                schemas = [*first, *[rest] * len(value)]
                return list(map(self.spelled, value, schemas))
            case float() if value.is_integer() and "integer" in schema.get("type", ()):
                return int(value)
            case str() if schema.get("format") in ("date-time", "time"):
                return value.upper().replace(" ", "T", 1)
        return value

    def _object(self, value: Json, schema: Json) -> Json:
        fields = schema.get("properties", {})
        others = schema.get("additionalProperties", not fields)
        names = [
            *(name for name in fields if name in value),
            *(value if others is not False else ()),
        ]
        return {name: self.spelled(value[name], fields.get(name, others)) for name in names}

    def _fits(self, value: Any, schema: Any) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(value))


_speller = functools.lru_cache(maxsize=16)(_Speller)
