"""What an engine is sent for a constraint: our own grammar, or a schema that it gets right."""

import functools
import json
import re
from typing import Any

from beam_vllm._core import Json
from beam_vllm._tasks.constraints import Constraint, resolve
from beam_vllm._tasks.grammars.grammar import compact_grammar
from beam_vllm._tasks.grammars.relax import BOUNDS, LENGTHS, relaxed
from beam_vllm.engines import VLLM, Aphrodite, Engine, Settings, Spyre

# These parsers wrap a JSON Schema in their model's own marks, and cannot do so with a grammar.
_SCHEMA_ONLY_PARSERS = ("cohere", "mistral")

# The next four decide which saved replies are of the "compact" variant, so they must not change.
_NOTES = frozenset(
    {"title", "description", "default", "examples", "$comment", "$defs", "definitions", "$schema"}
)
_PLAIN_KEYWORDS = (set(BOUNDS), set(LENGTHS), {"pattern"}, {"format"})
_FORMATS = (None, "date", "time", "date-time", "email", "uuid")
# The first grammar writer followed no $ref by name or URL, through a list, or with an escape in it.
_UNFOLLOWED_REF = re.compile(
    r"^(?!#(/|$))|/(anyOf|oneOf|allOf|prefixItems|items)/\d+(/|$)|~[01]|%[0-9a-fA-F]{2}"
)


def enforced(
    constraint: Constraint, engine: Engine, settings: Settings, given: Json, *, is_table: bool
) -> tuple[Json, bool]:
    """The `structured_outputs` to send, and whether a saved reply is of the "compact" variant.

    `given` holds the request's other fields.
    """
    sent = constraint.structured_outputs()
    if constraint.kind != "json":
        return sent, False
    allowed = ((), (("disable_any_whitespace", True),)) if is_table else ((),)
    may_be_compact = (
        _is_own_vllm(engine, settings) and constraint.options in allowed and "tools" not in given
    )
    is_variant = is_table and may_be_compact and _is_compact_variant(constraint.value)
    schema = relaxed(sent["json"])
    # A handler sends the grammar only in place of a schema that would lose a rule.
    wants_grammar = may_be_compact and (is_table or schema != sent["json"])
    is_taken = wants_grammar and _parsers_take_grammar(settings)
    if is_taken and (grammar := compact_grammar(constraint.value)):
        return {"grammar": grammar}, is_variant
    if is_variant:  # A table job allows this option with such a schema, and vLLM would ignore it.
        sent.pop("disable_any_whitespace", None)
    return sent | {"json": schema}, is_variant


def _is_own_vllm(engine: Engine, settings: Settings) -> bool:
    """Whether it is a vLLM that we start, and whose back end is therefore known to be xgrammar."""
    is_other = isinstance(engine, Aphrodite | Spyre) or any(
        name.startswith(("structured-outputs-config", "config")) for name in settings.flags
    )
    return isinstance(engine, VLLM) and not is_other


def _parsers_take_grammar(settings: Settings) -> bool:
    parsers = (str(settings.flags.get(flag)) for flag in ("reasoning-parser", "tool-call-parser"))
    return not any(parser.startswith(_SCHEMA_ONLY_PARSERS) for parser in parsers)


@functools.lru_cache(maxsize=256)
def _is_compact_variant(schema_text: str) -> bool:
    """Whether the first grammar writer took this schema.

    Its replies were stamped "compact" if so. The stamp stays as it was, whatever is sent today, so
    that they still resume.
    """
    root = json.loads(schema_text)

    @functools.cache
    def takes_ref(ref: str) -> bool:
        if ref in entered or _UNFOLLOWED_REF.search(ref):
            return False
        entered.add(ref)
        return takes(resolve(ref, root))

    def takes(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return False
        schema = {key: value for key, value in schema.items() if key not in _NOTES}
        kind, keys = schema.get("type"), schema.keys() - {"type"}
        if keys in ({"enum"}, {"const"}) and (values := schema.get("enum", [schema.get("const")])):
            return "::=" not in json.dumps(values)
        if schema.keys() == {"$ref"}:
            return takes_ref(schema["$ref"])
        if schema.keys() == {"anyOf"}:
            return all(map(takes, schema["anyOf"]))
        if isinstance(kind, list):
            return all(takes(schema | {"type": one}) for one in kind)
        if kind == "object" and keys <= {"properties", "required", "additionalProperties"}:
            fields = schema.get("properties", {})
            is_closed = bool(fields) and schema.get("additionalProperties", False) is False
            is_listed = set(schema.get("required", ())) <= fields.keys()
            is_taken = all("::=" not in name and takes(field) for name, field in fields.items())
            return is_closed and is_listed and is_taken
        if kind == "array" and keys <= {"items", "minItems", "maxItems"}:
            least, most = max(schema.get("minItems", 0), 2), schema.get("maxItems")
            return takes(schema.get("items")) and (most is None or most >= least)
        return (
            kind not in (None, "object", "array")
            and any(keys <= allowed for allowed in _PLAIN_KEYWORDS)
            and schema.get("format") in _FORMATS
            and "::=" not in json.dumps(schema)
        )

    entered: set[str] = set()
    return takes(root)
