"""A JSON Schema without the rules that xgrammar refuses, or enforces too strictly.

A rule that is too strict is worse than none: the model writes some other value, and that passes as
an answer. `Constraint.parse` checks the answer against the whole schema.
"""

import json
import math
from typing import Any

from beam_vllm._core import Json
from beam_vllm._tasks.constraints import resolve
from beam_vllm._tasks.grammars import patterns

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
LENGTHS = ("minLength", "maxLength")
# The formats that xgrammar gets right.
ENGINE_FORMATS = frozenset(
    {"date", "uuid", "email", "ipv4", "ipv6", "hostname", "uri", "uri-reference", "uri-template"}
    | {"json-pointer", "relative-json-pointer"}
)
_NEVER_SENT = frozenset(
    {"uniqueItems", "contains", "minContains", "maxContains", "multipleOf", "patternProperties"}
    | {"not", "if", "then", "else", "dependentRequired", "dependentSchemas", "dependencies"}
)
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "unevaluatedProperties")
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_LARGEST_BOUND = 2**53  # xgrammar refuses a bound beyond 64 bits, and may read one as a float.


def relaxed(schema: Json, *, keeps_scalars: bool = False) -> Json:
    """With `keeps_scalars`, the rules for strings and numbers stay, for our own grammar."""
    return dict(_Relaxer(schema, keeps_scalars).relax(schema))


def whole_bounds(schema: Json) -> tuple[int | None, int | None]:
    """The least and the greatest integer that the schema's bounds allow."""
    lows, highs = [], []
    for name in BOUNDS:
        value = schema.get(name, math.inf)
        # In draft 4, the exclusive keywords are booleans. To ignore those only allows more.
        if isinstance(value, bool) or abs(value) == math.inf:
            continue
        if name in ("minimum", "exclusiveMinimum"):
            lows.append(math.ceil(value) if name == "minimum" else math.floor(value) + 1)
        else:
            highs.append(math.floor(value) if name == "maximum" else math.ceil(value) - 1)
    return max(lows, default=None), min(highs, default=None)


class _Relaxer:
    def __init__(self, root: Json, keeps_scalars: bool) -> None:
        self._root = root
        self._keeps_scalars = keeps_scalars
        self._merging: list[Json] = []  # The schemas whose parts are being merged.

    def relax(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if "allOf" in schema or {"$ref", "properties"} <= schema.keys():
            if schema in self._merging:  # It holds itself, so merging would never end.
                return {}
            self._merging.append(schema)
            merged = self.relax(self._merged(schema, ()))
            self._merging.pop()
            return merged
        sent = {key: value for key, value in schema.items() if key not in _NEVER_SENT}
        _open_up(sent, schema)
        if not self._keeps_scalars:
            _relax_string(sent)
            _relax_number(sent)
        # A hosted model reads the schema, so it is still told the rules that are not enforced.
        if left_out := {key: schema[key] for key in schema if key not in sent}:
            note = f"Must also meet: {json.dumps(left_out, ensure_ascii=False)}"
            sent["description"] = f"{sent.get('description', '')} {note}".lstrip()
        for key, value in sent.items():
            if key in _ONE_SCHEMA:
                sent[key] = self.relax(value)
            elif key in _LISTS_OF_SCHEMAS:
                sent[key] = [self.relax(one) for one in value]
            elif key in _NAMED_SCHEMAS:
                sent[key] = {name: self.relax(one) for name, one in value.items()}
        return sent

    def _merged(self, schema: Any, refs: tuple[str, ...]) -> Json:
        """One schema for all of its parts. Where they share a keyword, the first one's is kept."""
        if not isinstance(schema, dict):
            return {}
        merged = {key: value for key, value in schema.items() if key not in ("allOf", "$ref")}
        parts = [self._merged(part, refs) for part in schema.get("allOf", ())]
        if (ref := schema.get("$ref")) and ref not in refs:
            parts.append(self._merged(resolve(ref, self._root), (*refs, ref)))
        for part in parts:
            fields = dict(merged.get("properties", {}))
            for name, field in part.get("properties", {}).items():
                fields[name] = {"allOf": [fields[name], field]} if name in fields else field
            required = list(dict.fromkeys([*merged.get("required", ()), *part.get("required", ())]))
            both = {"properties": fields, "required": required}
            merged = part | merged | {key: value for key, value in both.items() if value}
        return merged


def _open_up(sent: Json, schema: Json) -> None:
    """xgrammar allows only the fields and items that are listed, so list all that are meant."""
    if "patternProperties" in schema:
        others = schema.get("additionalProperties", True)
        allowed = [*schema["patternProperties"].values(), *([] if others is False else [others])]
        is_known = allowed and all(isinstance(one, dict) for one in allowed)
        sent["additionalProperties"] = {"anyOf": allowed} if is_known else True
    if fields := schema.get("properties"):
        others = sent.get("additionalProperties") or True
        unlisted = {name: others for name in schema.get("required", ()) if name not in fields}
        sent["properties"] = {n: one for n, one in (fields | unlisted).items() if one is not False}
        # xgrammar would follow one of the branches, and forget these fields.
        for key in ("anyOf", "oneOf"):
            for branch in sent.pop(key, ()):
                if isinstance(branch, dict) and "$ref" in branch:
                    sent.setdefault("additionalProperties", True)
                elif isinstance(branch, dict):
                    for name in branch.get("properties", ()):
                        sent["properties"].setdefault(name, True)
    if sent.keys() & {"properties", "unevaluatedProperties"}:
        sent.pop("propertyNames", None)
    if isinstance(names := sent.get("propertyNames"), dict) and not names.keys() & {"enum", "$ref"}:
        del sent["propertyNames"]
    if "prefixItems" in sent and sent.get("maxItems", math.inf) > len(sent["prefixItems"]):
        sent.setdefault("items", True)


def _relax_string(sent: Json) -> None:
    # With a bound on its length, xgrammar allows a string no quote, backslash or line break.
    for key in LENGTHS:
        sent.pop(key, None)
    if "pattern" in sent and not patterns.is_plain(sent["pattern"]):
        del sent["pattern"]
    if "format" in sent and sent["format"] not in ENGINE_FORMATS:
        pattern = patterns.FORMATS.get(sent.pop("format"))
        if pattern:
            sent.setdefault("pattern", pattern)


def _relax_number(sent: Json) -> None:
    kind = sent.get("type")
    kinds = kind if isinstance(kind, list) else [kind]
    is_whole = "integer" in kinds and "number" not in kinds
    # With a bound, xgrammar allows a float no exponent and only six decimals.
    for key in BOUNDS:
        if not (is_whole and type(sent.get(key)) is int and abs(sent[key]) <= _LARGEST_BOUND):
            sent.pop(key, None)
