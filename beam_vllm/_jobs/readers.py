"""Reads the value of a job's key, which may be text from a flag or a file, or a Python value.

Each reader returns the value as the job needs it, or raises ValueError with the reason.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from beam_vllm._core import brief, did_you_mean

Reader = Callable[[Any], Any]
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """Text that was typed without quotes, and so may stand for a number, true, false or null."""


def typed(value: Any) -> Any:
    """Returns a value in which each unquoted text that is JSON has become what it spells."""
    if isinstance(value, Unquoted):
        try:
            text = value.lower() if value in ("True", "False") else value
            text = re.sub(r"^(-?)(?=\.\d+$)", r"\g<1>0", text)  # JSON wants a digit before a point.
            return json.loads(text, parse_constant=str)
        except (ValueError, RecursionError):
            return str(value)
    if isinstance(value, dict):
        return {as_text(name): typed(item) for name, item in value.items()}
    return list(map(typed, value)) if isinstance(value, list) else value


def as_text(value: Any) -> Any:
    """Returns a value in which each unquoted text is plain text."""
    if isinstance(value, dict):
        return {as_text(name): as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(as_text, value))
    return str(value) if isinstance(value, Unquoted) else value


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        advice = " Put quotes around a text that starts with a brace or has a colon."
        raise ValueError(f"{brief(as_text(value))} is not text." + advice * isinstance(value, dict))
    return str(value)


def texts(value: Any) -> list[str]:
    return list(map(text, value if isinstance(value, list | tuple) else [value]))


def tables(value: Any) -> Any:
    """Returns a list of paths, or else a table in memory or a list of tables as it is."""
    value = list(value) if isinstance(value, Iterator) else value
    paths = value if isinstance(value, list | tuple) else [value]
    return texts(paths) if all(isinstance(one, str | os.PathLike) for one in paths) else value


def choices(value: Any) -> Any:
    """Returns labels as they are, or else the one text that lists them or names their file."""
    is_one = isinstance(value, list) and len(value) == 1 and str(value[0]).startswith("@")
    return as_text(value[0] if is_one else value)


def switch(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if not (isinstance(value, str) and value.lower() in _SWITCHES):
        raise ValueError(f"{brief(as_text(value))} is not true or false")
    return _SWITCHES[value.lower()]


def switch_or(read: Reader, bare: Any) -> Reader:
    """Returns a reader that takes true for `bare`, false for nothing, and else is `read`."""

    def either(value: Any) -> Any:
        if isinstance(value, bool) or (isinstance(value, str) and value.lower() in _SWITCHES):
            return bare if switch(value) else None
        return read(value)

    return either


def integer(value: Any) -> int:
    if not re.fullmatch(r"[-+]?\d+(_\d+)*", str(value)):
        raise ValueError(f"{brief(as_text(value))} is not a whole number")
    return int(value)


def count(value: Any) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", str(value)) or int(value) < 1:
        raise ValueError(f"{brief(as_text(value))} is not a whole number of 1 or more")
    return int(value)


def number(is_allowed: Callable[[float], bool], allowed: str) -> Reader:
    def read(value: Any) -> float:
        try:
            found = math.nan if isinstance(value, bool) else float(value)
        except (ValueError, TypeError):
            found = math.nan
        if not (math.isfinite(found) and is_allowed(found)):
            raise ValueError(f"{brief(as_text(value))} is not a number {allowed}")
        return found

    return read


share = number(lambda x: 0 <= x <= 1, "from 0 to 1")
fraction = number(lambda x: 0 < x <= 1, "above 0 and at most 1")
amount = number(lambda x: x >= 0, "0 or more")
seconds = number(lambda x: x > 0, "above 0")


def one_of(*names: str) -> Reader:
    def read(value: Any) -> str:
        if (name := text(value)) not in names:
            raise ValueError(
                f"{name!r} is not one of {', '.join(names)}.{did_you_mean(name, names)}"
            )
        return name

    return read


def json_or_text(value: Any) -> Any:
    return typed(Unquoted(value) if isinstance(value, str) else value)


def pairs(value: Any) -> dict[str, Any]:
    """Returns values by their names, from a mapping or from texts such as NAME=VALUE."""
    return dict(_named_values(value))


def unique_pairs(value: Any) -> dict[str, Any]:
    """Is like `pairs`, but refuses a name that is given twice."""
    found: dict[str, Any] = {}
    for name, item in _named_values(value):
        if name in found:
            raise ValueError(f"{name} is set twice. Keep one.")
        found[name] = item
    return found


def flags(value: Any) -> dict[str, Any]:
    """Is like `pairs`, but a name stays as it is, and stands for true if it has no value."""
    return dict(_pairs(value, r"[\w.-]+(=.*)?", "NAME or NAME=VALUE"))


def _named_values(value: Any) -> Iterator[tuple[str, Any]]:
    for name, item in _pairs(value, r"[^=]+=.*", "NAME=VALUE"):
        yield name.lstrip("-").replace("-", "_"), item


def _pairs(value: Any, pattern: str, form: str) -> Iterator[tuple[str, Any]]:
    for one in value if isinstance(value, list | tuple) else [value]:
        if isinstance(one, Mapping):
            _check_values(one)
            yield from ((str(name), typed(item)) for name, item in one.items())
        elif re.fullmatch(pattern, text(one), re.DOTALL):
            name, equals, item = text(one).partition("=")
            yield name, json_or_text(item) if equals else True
        else:
            raise ValueError(f"{str(one)!r} is not of the form {form}")


def _check_values(values: Mapping[str, Any]) -> None:
    """Refuses a value that could be text or a switch, as nothing here knows which is wanted."""
    for name, item in values.items():
        if isinstance(item, Mapping):
            _check_values(item)
        elif isinstance(item, Unquoted) and item.lower() in ("", "yes", "no", "on", "off"):
            raise ValueError(f"give {name} true or false for a switch, or quotes for a text.")
