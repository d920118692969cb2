"""A JSON Schema as a grammar for JSON on one line, which admits every value that the schema does.

vLLM has a flag for compact JSON, but it fixes the back end, and each back end refuses some schemas.

The grammar is in EBNF. vLLM 0.36 keeps special tokens out of an EBNF grammar's strings, as it does
for a JSON Schema, but not out of a Lark grammar's.

A space may follow each comma and colon. Examples are shown without it, but it cannot be forbidden:
SmolLM2-1.7B then wrote escaped HTML for its strings.
"""

import functools
import json
from typing import Any

from beam_vllm._core import Json
from beam_vllm._tasks.constraints import resolve
from beam_vllm._tasks.grammars import patterns
from beam_vllm._tasks.grammars.patterns import Assertion, Characters, Either, Nodes, Ranges, Repeat
from beam_vllm._tasks.grammars.relax import ENGINE_FORMATS, relaxed, whole_bounds

_LEFT_TO_THE_ENGINE = frozenset(
    {"minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"}
    | {"unevaluatedItems", "additionalItems", "$dynamicRef", "$recursiveRef"}
)
_KINDS = ("object", "array", "string", "number", "boolean", "null")
_QUOTE = r'"\""'
_COMMA, _COLON = '"," " "?', '":" " "?'
_UNESCAPED = r'[^"\\\x00-\x1f]'
_HEX = "[0-9a-fA-F]"
# What follows a backslash. A surrogate comes only in a pair, which counts as one character.
_ESCAPE = (
    rf'["\\/bfnrt] | "u" ([0-9a-cA-Ce-fE-F] {_HEX} | [dD] [0-7]) {_HEX} {_HEX}'
    rf' | "u" [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F] {_HEX} {_HEX}'
)
_FRACTION_AND_EXPONENT = '("." [0-9]+)? ([eE] [+-]? [0-9]+)?'
# Characters are counted with a rule for each, and xgrammar takes 35 ms to compile one for a large
# vocabulary. Its own `{0,n}` on a character that may be escaped takes up to a second a token.
_MOST_COUNTED = 128
_MOST_RULES_FOR_A_PATTERN = 400


class _Unsupported(Exception):
    pass


@functools.lru_cache(maxsize=256)
def compact_grammar(schema_text: str) -> str | None:
    """None for a schema that only the engine can be trusted with."""
    schema = relaxed(json.loads(schema_text), keeps_scalars=True)
    rules = _Rules()
    try:
        root = _Values(schema, rules).rule(schema)
    except _Unsupported:
        return None
    return "\n".join([f"root ::= {root}", *(f"{n} ::= {b}" for n, b in rules.bodies.items())])


class _Rules:
    """The rules of a grammar. Equal bodies share a name."""

    def __init__(self) -> None:
        self.bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def add(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = name = self.reserve()
            self.bodies[name] = body
        return self._names[body]

    def reserve(self) -> str:
        """A name for a rule that refers to itself. Its body is set afterwards."""
        name = f"r{len(self.bodies)}"
        self.bodies[name] = ""
        return name

    def keep_first(self, count: int) -> None:
        self.bodies = dict(list(self.bodies.items())[:count])
        self._names = {body: name for body, name in self._names.items() if name in self.bodies}


class _Values:
    """Writes the rules for a schema's values."""

    def __init__(self, root: Json, rules: _Rules) -> None:
        self._root = root
        self._rules = rules
        self._strings = _Strings(rules)
        self._refs: dict[str | None, str] = {}  # None stands for any value.

    def rule(self, schema: Any) -> str:
        if schema is True:
            return self._ref(None)
        if not isinstance(schema, dict) or schema.keys() & _LEFT_TO_THE_ENGINE:
            raise _Unsupported
        return self._rules.add(self._body(schema))

    def _body(self, schema: Json) -> str:
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return " | ".join(map(_constant, values))
        if "$ref" in schema:
            return self._ref(schema["$ref"])
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            # A branch may leave its type to the schema that holds it.
            shared = {key: schema[key] for key in ("type", "items") if key in schema}
            return " | ".join(self.rule(shared | b if isinstance(b, dict) else b) for b in branches)
        match schema.get("type"):
            case list(kinds):
                return " | ".join(self.rule(schema | {"type": kind}) for kind in kinds)
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return f"{_QUOTE} {self._strings.rule(schema)}"
            case "integer":
                return _integers(*whole_bounds(schema))
            case "number":
                # With an exponent, digits say nothing about a number's size. Only its sign is kept.
                lows = [schema.get(name, -1) for name in ("minimum", "exclusiveMinimum")]
                is_signed = all(isinstance(low, bool) or low < 0 for low in lows)
                sign = '"-"? ' if is_signed else ""
                return f'{sign}("0" | [1-9] [0-9]*) {_FRACTION_AND_EXPONENT}'
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
        if "properties" in schema:
            return self._object(schema)
        return self._array(schema) if "items" in schema else self._ref(None)

    def _ref(self, ref: str | None) -> str:
        if ref not in self._refs:
            self._refs[ref] = name = self._rules.reserve()
            body = self.rule({"type": list(_KINDS)} if ref is None else resolve(ref, self._root))
            self._rules.bodies[name] = body
        return self._refs[ref]

    def _object(self, schema: Json) -> str:
        fields, required = schema.get("properties"), set(schema.get("required", ()))
        others = schema.get("additionalProperties", not fields)
        if not fields and not required and others is not False:
            pair = f"{self.rule({'type': 'string'})} {_COLON} {self.rule(others)}"
            return f'"{{" ({pair} ({_COMMA} {pair})*)? "}}"'
        if not fields or others is not False or required - fields.keys():
            raise _Unsupported
        pairs = [
            (f"{_constant(name)} {_COLON} {self.rule(field)}", name in required)
            for name, field in fields.items()
        ]
        later = [f"({_COMMA} {pair}){'?' * (not is_required)}" for pair, is_required in pairs]
        ways = []  # One for each field that may come first.
        for place, (pair, is_required) in enumerate(pairs, 1):
            ways.append(" ".join([pair, *later[place:]]))
            if is_required:
                break
        return f'"{{" ({" | ".join(ways)}){"?" * (not required)} "}}"'

    def _array(self, schema: Json) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if (first := schema.get("prefixItems")) is not None:
            if not least == most == len(first):
                raise _Unsupported
            items = f" {_COMMA} ".join(map(self.rule, first))
            return f'"[" {items} "]"'
        if most is not None and most < max(least, 1):
            raise _Unsupported
        item = self.rule(schema.get("items", True))
        count = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        later = "" if most == 1 else f" ({_COMMA} {item}){{{count}}}"
        return f'"[" ({item}{later}){"?" * (not least)} "]"'


class _Strings:
    """Writes the rules for strings.

    Each rule matches from some place in a string up to its closing quote, and names the rule that
    follows it. xgrammar can then work out nearly all of the allowed tokens when it compiles.
    """

    def __init__(self, rules: _Rules) -> None:
        self._rules = rules
        self._end = rules.add(_QUOTE)
        self._escape = rules.add(_ESCAPE)
        self._rest = rules.reserve()  # Any text.
        rules.bodies[self._rest] = f"{_QUOTE} | {self._step(patterns.ANY.ranges, self._rest)}"
        self._most_rules = 0

    def rule(self, schema: Json) -> str:
        """Keeps one of the pattern, the format and the length. The others are checked later."""
        name = schema.get("format")
        for pattern in (schema.get("pattern"), patterns.FORMATS.get(name or "")):
            if pattern and (nodes := patterns.read(pattern)) and (rule := self._search(nodes)):
                return rule
        if name in ENGINE_FORMATS:
            raise _Unsupported
        return self._counted(int(schema.get("minLength", 0)), schema.get("maxLength"))

    def _counted(self, least: int, most: int | None) -> str:
        least = min(least, _MOST_COUNTED)
        if most is None:
            rule = self._rest
        elif most - least > _MOST_COUNTED:
            # Long strings are counted only up to their first escape, which xgrammar does quickly.
            escaped = rf'"\\" {self._escape} {self._rest}'
            rule = self._rules.add(f"{_UNESCAPED}{{0,{int(most) - least}}} ({_QUOTE} | {escaped})")
        else:
            rule = self._end
            for _ in range(int(most) - least):
                rule = self._rules.add(f"{_QUOTE} | {self._step(patterns.ANY.ranges, rule)}")
        for _ in range(least):
            rule = self._rules.add(self._step(patterns.ANY.ranges, rule))
        return rule

    def _search(self, nodes: Nodes) -> str | None:
        """The rule for strings that hold a match, or None if it would be too large."""
        if not patterns.is_anchored(nodes):
            nodes = (Repeat((patterns.ANY,), 0, None), *nodes)
        count = len(self._rules.bodies)
        self._most_rules = count + _MOST_RULES_FOR_A_PATTERN
        try:
            return self._sequence(nodes, self._rest)
        except _Unsupported:
            self._rules.keep_first(count)
            return None

    def _sequence(self, nodes: Nodes, then: str) -> str:
        for node in reversed(nodes):
            if len(self._rules.bodies) > self._most_rules:
                raise _Unsupported
            match node:
                case Characters(ranges):
                    then = self._rules.add(self._step(ranges, then))
                case Either(branches):
                    then = self._either(*(self._sequence(branch, then) for branch in branches))
                case Repeat():
                    then = self._repeat(node, then)
                case Assertion("end"):
                    then = self._end
        return then

    def _repeat(self, node: Repeat, then: str) -> str:
        least = min(node.least, _MOST_COUNTED)
        if node.most is None or node.most > _MOST_COUNTED:
            rule = self._rules.reserve()
            body = f"{self._once(node.body, rule)} | {then}"
            self._rules.bodies[rule] = body
        else:
            rule = then
            for _ in range(node.most - least):
                rule = self._rules.add(f"{self._once(node.body, rule)} | {then}")
        return self._sequence(node.body * least, rule)

    def _once(self, body: Nodes, then: str) -> str:
        if len(body) == 1 and isinstance(body[0], Characters):
            return self._step(body[0].ranges, then)
        return self._sequence(body, then)

    def _either(self, *rules: str) -> str:
        return rules[0] if len(rules) == 1 else self._rules.add(" | ".join(rules))

    def _step(self, ranges: Ranges, then: str) -> str:
        """One of those characters as JSON spells it, and then the next rule."""
        if ranges == patterns.ANY.ranges:
            return rf'{_UNESCAPED} {then} | "\\" {self._escape} {then}'
        ways = []
        if plain := patterns.without(ranges, (*patterns.ESCAPED, (0xD800, 0xDFFF))):
            ways.append(f"[{''.join(_range(low, high) for low, high in plain)}]")
        if escaped := patterns.without(ranges, patterns.without(ranges, patterns.ESCAPED)):
            codes = (code for low, high in escaped for code in range(low, high + 1))
            spellings = " | ".join(_literal(json.dumps(chr(code))[2:-1]) for code in codes)
            ways.append(rf'"\\" {self._rules.add(spellings)}')
        if not ways:
            raise _Unsupported
        return " | ".join(f"{way} {then}" for way in ways)


def _range(low: int, high: int) -> str:
    ends = (chr(code) for code in dict.fromkeys((low, high)))
    return "-".join(end if end.isascii() and end.isalnum() else _code(end) for end in ends)


def _code(character: str) -> str:
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _integers(least: int | None, most: int | None) -> str:
    ways = []
    if least is None or least < 0:
        nearest = 1 if most is None else max(-most, 1)
        ways += [f'"-" {way}' for way in _naturals(nearest, None if least is None else -least)]
    ways += _naturals(max(least or 0, 0), most)
    if not ways:
        raise _Unsupported
    return " | ".join(ways)


def _naturals(least: int, most: int | None) -> list[str]:
    """The ways to write the numbers in that range, which does not reach below zero."""
    if most is None:
        digits = len(str(least))
        return [*_naturals(least, 10**digits - 1), f"[1-9] {'[0-9] ' * digits}[0-9]*"]
    ways = []
    while least <= most:
        # Take the longest run of numbers that differ in one digit, and in all those after it.
        free = 0
        while least and least % 10 ** (free + 1) == 0 and least + 10 ** (free + 1) - 1 <= most:
            free += 1
        head, digit = divmod(least // 10**free, 10)
        count = min(10 - digit, (most - least + 1) // 10**free)
        start = f'"{head}" ' if head else ""
        ways.append(f"{start}[{digit}-{digit + count - 1}]{' [0-9]' * free}")
        least += count * 10**free
    return ways


def _constant(value: Any) -> str:
    """The rule for exactly this value, with or without the spaces."""
    spellings = (json.dumps(value, ensure_ascii=False, separators=s) for s in (None, (",", ":")))
    return " | ".join(map(_literal, dict.fromkeys(spellings)))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
