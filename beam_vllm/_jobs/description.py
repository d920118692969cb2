"""Puts a job together from its file and from the keys that are given beside that file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from beam_vllm._core import ConfigError, Json, did_you_mean, setting
from beam_vllm._jobs import readers
from beam_vllm._jobs.job import Job, OtherKey
from beam_vllm._jobs.job_file import read_job_file
from beam_vllm._jobs.keys import ALIASES, KEYS, NEGATIONS, SAMPLING_KEYS, SERVER_KEYS
from beam_vllm._jobs.paths import JobFolder
from beam_vllm._jobs.spelling import KEY_NAMES
from beam_vllm._tables.question.several import QUESTION_KEYS, errors_naming

_MERGED_BY_NAME = ("param", "server_flag", "engine_arg")
_OWN_KEYS = {"param": SAMPLING_KEYS, "server_flag": SERVER_KEYS}
_KEYS_OF_A_QUESTION = [
    *(KEY_NAMES.get(name, name) for name in QUESTION_KEYS if name != "when"),
    *SAMPLING_KEYS,
]


def describe_job(path: str | None, keys: Mapping[str, Any], beam_words: Sequence[str] = ()) -> Job:
    """Returns the job of a file, if there is one, and of `keys`, which win over the file's."""
    others: dict[str, OtherKey] = {}
    path = path and os.path.expanduser(path)
    in_file = {} if path is None else _read(read_job_file(path), others)
    given = _read(((name, value, "") for name, value in keys.items()), others)
    if path is not None:
        is_running = "://" in str((in_file | given).get("engine"))
        folder = JobFolder(path, names_models=not is_running)
        in_file = {name: value and folder.resolved(name, value) for name, value in in_file.items()}
    values = dict.fromkeys(KEYS) | _merged(in_file, given)
    return Job(
        **values,
        path=path,
        from_file=in_file.keys() - given.keys(),
        other_keys=others,
        beam_words=beam_words,
    )


def _merged(in_file: Json, given: Json) -> Json:
    """Returns a file's keys under those that are given beside it.

    A request's field or a server's flag may be a key of its own on one side, and be among the named
    values on the other. The side that is given wins there too.
    """
    merged = in_file | given
    for key in _MERGED_BY_NAME:
        theirs, ours = in_file.get(key) or {}, given.get(key) or {}
        own_keys = [name for name in _OWN_KEYS.get(key, ()) if name in given]
        replaced = {*own_keys, *map(_plain, ours)}
        if theirs and given.get(key, ours) is not None:
            merged[key] = {n: v for n, v in theirs.items() if _plain(n) not in replaced} | ours
        for name in replaced.intersection(_OWN_KEYS.get(key, ())) - given.keys():
            merged[name] = None
    return merged


def _plain(name: str) -> str:
    return name.removeprefix("--").replace("-", "_")


def _read(given: Iterable[tuple[str, Any, str]], others: dict[str, OtherKey]) -> dict[str, Any]:
    """Returns the values of our keys, and adds any other key to `others`."""
    values: dict[str, Any] = {}
    typed_as: dict[str, str] = {}
    for typed, value, place in given:
        spelled = _plain(typed)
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
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            if value is not None and spelled in NEGATIONS:
                value = not readers.switch(value)
            read = _read_questions if name == "questions" else KEYS[name].read
            values[name] = None if value is None else read(value)
        except ValueError as error:
            reason = str(error) + "." * (not str(error).endswith((".", "?")))
            raise ConfigError(f"{where}{typed if place else setting(name)}: {reason}") from None
    return values


def _read_questions(questions: Any) -> Any:
    """Returns each question's keys, read as the job's own are. The plan checks the rest."""
    if not isinstance(questions, Mapping):
        return readers.as_text(questions)
    found = {}
    for name, keys in questions.items():
        with errors_naming(str(name)):
            found[name] = (
                _read_question(keys) if isinstance(keys, Mapping) else readers.as_text(keys)
            )
    return found


def _read_question(keys: Mapping[str, Any]) -> Json:
    others: dict[str, OtherKey] = {}
    # These two may be handlers here, and not only names.
    models = {key: readers.as_text(keys[key]) for key in ("model", "fallback") if key in keys}
    values = _read(((key, one, "") for key, one in keys.items() if key not in models), others)
    for key in values.keys() - _KEYS_OF_A_QUESTION:
        raise ConfigError(f"{key!r} is for the whole job, so give it above the questions.")
    for key in others.keys() - {"when"}:
        raise ConfigError(
            f"there is no key {key!r}.{did_you_mean(key, [*_KEYS_OF_A_QUESTION, 'when'])}"
        )
    if "fallback" in models:
        models["fallback_model"] = models.pop("fallback")
    return values | models | {key: readers.as_text(one.value) for key, one in others.items()}
