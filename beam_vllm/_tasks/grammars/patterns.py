"""A JSON Schema's `pattern`, read into a tree that a grammar can be written from.

The tree matches every text that the pattern does. It may match more, as look-arounds are ignored.
"""

import importlib
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

Ranges = tuple[tuple[int, int], ...]  # Of code points, with both ends included.


class Characters(NamedTuple):
    """One character from these ranges."""

    ranges: Ranges


class Repeat(NamedTuple):
    body: "Nodes"
    least: int
    most: int | None


class Either(NamedTuple):
    branches: tuple["Nodes", ...]


class Assertion(NamedTuple):
    """Takes no character. The kind is "start", "end" or "other"."""

    kind: str


Nodes = tuple[Characters | Repeat | Either | Assertion, ...]

ANY = Characters(((0, sys.maxunicode),))
# JSON writes these with a backslash.
ESCAPED: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))

_TIME = r"([01]\d|2[0-3]):[0-5]\d(:([0-5]\d|60)(\.\d+)?)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)?"
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_AMOUNT = r"\d+(\.\d+)?"
# A time may be local. If it needed an offset, the model would have to invent one.
FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "duration": f"^-?P({_AMOUNT}[YMWD])*(T({_AMOUNT}[HMS])+)?$",
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "email": r'^("[^"]*"|[^\s@]+)@[^\s@]+$',
    "uri": r"^[A-Za-z][A-Za-z0-9+.-]*:\S*$",
    "ipv4": rf"^{_BYTE}(\.{_BYTE}){{3}}$",
}

_ASCII_CLASSES: dict[str, Ranges] = {
    "DIGIT": ((0x30, 0x39),),
    "SPACE": ((0x09, 0x0D), (0x20, 0x20)),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
}
# What else a class may hold, depending on who validates. \d is 0 to 9, as JSON Schema defines it.
_BEYOND_ASCII: dict[str, Ranges] = {
    "DIGIT": (),
    "SPACE": (
        *((code, code) for code in (0x85, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF)),
        *((0x1C, 0x1F), (0x2000, 0x200A), (0x2028, 0x2029)),
    ),
    "WORD": ((0x80, sys.maxunicode),),
}
_ANCHORS = {
    "AT_BEGINNING": "start",
    "AT_BEGINNING_STRING": "start",
    "AT_END": "end",
    "AT_END_STRING": "end",
}
# Pydantic reads these as nested classes and operations on classes, and Python does not.
_SET_SYNTAX = re.compile(r"\[\[|\[:|&&|--|~~|\|\|")
# Python reads these, and xgrammar does not.
_PYTHON_SYNTAX = re.compile(r"\(\?[^:]|\{,|\\[AZNU0-9]")


class _Unreadable(Exception):
    pass


def read(pattern: str) -> Nodes | None:
    """None for a pattern with flags, back references or syntax that Python does not have."""
    if _SET_SYNTAX.search(pattern):
        return None
    try:
        # Python's own parser has no public name.
        parsed = importlib.import_module("re._parser").parse(pattern)
        return None if parsed.state.flags & ~re.UNICODE else _nodes(parsed)
    except (re.error, OverflowError, _Unreadable):
        return None


def is_anchored(nodes: Nodes) -> bool:
    """Whether every match begins where the text does."""
    node = nodes[0] if nodes else None
    if isinstance(node, Either):
        return all(map(is_anchored, node.branches))
    return node == Assertion("start")


def is_plain(pattern: str) -> bool:
    """Whether xgrammar gets it right.

    It matches a pattern against a whole string as JSON spells it. So the pattern must be anchored,
    and match only ASCII that needs no backslash.
    """
    nodes = read(pattern)
    if not nodes or _PYTHON_SYNTAX.search(pattern):
        return False
    return (nodes[0], nodes[-1]) == (Assertion("start"), Assertion("end")) and _is_plain(
        nodes[1:-1]
    )


def _is_plain(nodes: Nodes) -> bool:
    for node in nodes:
        match node:
            case Characters(ranges) if (
                without(ranges, (*ESCAPED, (0x7F, sys.maxunicode))) == ranges
            ):
                pass
            case Repeat(body) if _is_plain(body):
                pass
            case Either(branches) if all(map(_is_plain, branches)):
                pass
            case _:
                return False
    return True


def without(ranges: Iterable[tuple[int, int]], removed: Iterable[tuple[int, int]]) -> Ranges:
    """The first ranges less the second, sorted and merged."""
    return _complement((*_complement(ranges), *removed))


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in (*sorted(ranges), (sys.maxunicode + 1, 0)):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def _nodes(parsed: Any) -> Nodes:
    return tuple(_node(operation.name, value) for operation, value in parsed)


def _node(operation: str, value: Any) -> Characters | Repeat | Either | Assertion:
    match operation:
        case "LITERAL":
            return Characters(((value, value),))
        case "NOT_LITERAL":
            return Characters(_complement([(value, value)]))
        case "ANY":
            return Characters(_complement([(0x0A, 0x0A)]))
        case "IN":
            return Characters(_class(value))
        case "BRANCH":
            return Either(tuple(map(_nodes, value[1])))
        case "SUBPATTERN" if not (value[1] or value[2]):  # These two are the group's own flags.
            return Either((_nodes(value[3]),))
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, body = value
            is_endless = str(most) == "MAXREPEAT"
            # To repeat what may be empty would make a rule that begins with itself.
            if most == 1 or body.getwidth()[0]:
                return Repeat(_nodes(body), least, None if is_endless else most)
        case "AT":
            return Assertion(_ANCHORS.get(value.name, "other"))
        case "ASSERT" | "ASSERT_NOT":
            return Assertion("other")
    raise _Unreadable


def _class(items: Any) -> Ranges:
    is_negated = items[0][0].name == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for operation, value in items[is_negated:]:
        if operation.name == "CATEGORY":
            name, is_not = value.name.rpartition("_")[2], "_NOT_" in value.name
            # Take whichever reading of the class lets more characters through in the end.
            members = _ASCII_CLASSES[name] + (_BEYOND_ASCII[name] if is_not == is_negated else ())
            ranges += _complement(members) if is_not else members
        else:
            ranges.append(value if operation.name == "RANGE" else (value, value))
    return _complement(ranges) if is_negated else without(ranges, ())
