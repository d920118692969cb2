"""What a user's program reads besides its row, so that a changed constant makes another job."""

import contextlib
import functools
import inspect
import re
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEEPEST = 12


def values_read_by(program: Any) -> Any:
    """The constants, functions and classes that it names, and so on down, as plain JSON."""
    return _described(program, set(), _DEEPEST)


def _described(value: Any, seen: set[int], depth: int) -> Any:
    """It must be the same in every process, so it holds no address and no set's order."""
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value)
    if not depth:
        return None

    def each(values: Any) -> list[Any]:
        return [_described(one, seen, depth - 1) for one in values]

    if isinstance(value, Mapping):
        return each(value.items())
    if isinstance(value, list | tuple):
        return each(value)
    if isinstance(value, set | frozenset):
        return sorted(each(value), key=repr)
    if isinstance(value, functools.partial):
        return each([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType | types.ModuleType | type):
        if id(value) in seen or not _is_the_users(value):
            return value.__name__
        seen.add(id(value))
        return [_source(value), each(_named_by(value))]
    if hasattr(value, "model_spec"):  # A handler also holds the time at which it was made.
        return each([value.model_spec.settings.model, value.model_spec.settings.flags])
    if isinstance(value, re.Pattern):
        return each([value.pattern, value.flags])
    if wrapped := getattr(value, "__wrapped__", None):
        return each([wrapped])
    if _is_the_users(type(value)):
        return each([type(value), getattr(value, "__dict__", None)])
    text = repr(value)
    return type(value).__name__ if re.search("0x[0-9a-f]{6}", text) else text


def _named_by(value: Any) -> Iterator[Any]:
    if not isinstance(value, types.FunctionType):
        # A class from a file that is no module has no source to be found, but it has fields.
        if hasattr(value, "model_json_schema"):
            with contextlib.suppress(Exception):
                yield value.model_json_schema()
        members = vars(value).items()
        yield from (one for name, one in members if not name.startswith(("_", "model_")))
        yield vars(value).get("__call__")
        return
    yield value.__defaults__, value.__kwdefaults__
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has not been given a value yet.
            yield cell.cell_contents
    names = _names_in(value.__code__)
    yield from (value.__globals__[name] for name in sorted(names & value.__globals__.keys()))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_the_users(value: Any) -> bool:
    if (getattr(value, "__module__", None) or value.__name__).partition(".")[0] == "beam_vllm":
        return False
    try:
        return not inspect.getfile(value).startswith((*_INSTALLED, "<frozen"))
    except (TypeError, OSError):  # It is built in, or else from a file that is no module.
        return getattr(value, "__module__", "").startswith(("beam_vllm_", "__main__"))


def _source(value: Any) -> str:
    try:
        return "" if isinstance(value, types.ModuleType) else inspect.getsource(value)
    except (TypeError, OSError):
        return ""
