"""Puts a job together from its file and from the keys that are given beside that file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from beam_vllm._core import ConfigError, setting
from beam_vllm._jobs.job import Job, OtherKey
from beam_vllm._jobs.job_file import read_job_file, seen_from_here
from beam_vllm._jobs.keys import ALIASES, KEYS, NEGATIONS

_MERGED_BY_NAME = ("param", "server_flag", "engine_arg")


def describe_job(path: str | None, keys: Mapping[str, Any], beam_words: Sequence[str] = ()) -> Job:
    """Returns the job of a file, if there is one, and of `keys`, which win over the file's."""
    values: dict[str, Any] = dict.fromkeys(KEYS)
    others: dict[str, OtherKey] = {}
    if path is not None:
        path = os.path.expanduser(path)
        for name, value in _read(read_job_file(path), others).items():
            values[name] = value and seen_from_here(name, KEYS[name].path, value, path)
    for name, value in _read(((name, value, "") for name, value in keys.items()), others).items():
        is_merged = name in _MERGED_BY_NAME and value and values[name]
        values[name] = values[name] | value if is_merged else value
    return Job(**values, other_keys=others, beam_words=beam_words)


def _read(given: Iterable[tuple[str, Any, str]], others: dict[str, OtherKey]) -> dict[str, Any]:
    """Returns the values of our keys, and adds any other key to `others`."""
    values: dict[str, Any] = {}
    typed_as: dict[str, str] = {}
    for typed, value, place in given:
        spelled = typed.removeprefix("--").replace("-", "_")
        name = ALIASES.get(spelled) or NEGATIONS.get(spelled) or spelled
        where = f"{place}: " if place else ""
        if name in typed_as:
            raise ConfigError(
                f"{where}{typed} and {typed_as[name]} are the same setting. Keep one."
            )
        typed_as[name] = typed
        if name not in KEYS:
            others[name] = OtherKey(value, place)
            continue
        try:
            value = None if value is None else KEYS[name].read(value)
        except ValueError as error:
            reason = str(error) + "." * (not str(error).endswith((".", "?")))
            raise ConfigError(f"{where}{typed if place else setting(name)}: {reason}") from None
        values[name] = not value if spelled in NEGATIONS and value is not None else value
    return values
