"""Reads a job file: its keys with their lines, and its paths as seen from here."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import yaml

from beam_vllm._core import InputError, beside, exists, is_local
from beam_vllm._io import read_lines
from beam_vllm._jobs.keys import PathKind
from beam_vllm._jobs.readers import Unquoted
from beam_vllm._jobs.settings import looks_like_a_path

_NO_VALUE = ("", "~", "null")
_MOST_NODES = 100_000  # Aliases can make a small file stand for a huge value.


def read_job_file(path: str) -> Iterator[tuple[str, Any, str]]:
    """Gives each key with its value and its place.

    No value is taken for a number or a truth here. Each key reads its own, so `no` can be a label.
    """
    if not exists(path) or os.path.isdir(path):
        raise InputError(f"There is no job file {path}.")
    try:
        root = yaml.compose("".join(read_lines(path, None)), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(_why_unreadable(path, error)) from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold a key and its value on each line, such as: model: NAME")
    values = _Values(path)
    for name, node, place in values.entries(root):
        value = values.of(node)
        yield name, None if isinstance(value, Unquoted) and value in _NO_VALUE else value, place


def _why_unreadable(path: str, error: yaml.YAMLError) -> str:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
    return (
        f"{path}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: {problem or error}. "
        "Use plain spaces, and no tabs or no-break spaces. Put single quotes around a text that "
        "has a colon or a backslash, or that starts with a brace or an @."
    )


class _Values:
    """Turns a file's nodes into lists, dicts and text."""

    def __init__(self, path: str) -> None:
        self._path, self._count = path, 0

    def of(self, node: yaml.Node, depth: int = 0) -> Any:
        self._count += 1
        if self._count > _MOST_NODES or depth > 64:
            raise InputError(f"{self._place(node)} holds too much, or holds itself.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item, depth + 1) for item in node.value]
        return {name: self.of(item, depth + 1) for name, item, _ in self.entries(node)}

    def entries(self, node: yaml.Node) -> Iterator[tuple[str, yaml.Node, str]]:
        """Gives a mapping's names, each with the node of its value and its place."""
        seen = set()
        for name, item in node.value:
            place = self._place(name)
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{place}: put quotes around a text that starts with a brace.")
            if name.value in seen:
                raise InputError(f"{place}: {name.value!r} is given twice. Keep one.")
            seen.add(name.value)
            yield name.value, item, place

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"


def seen_from_here(name: str, kind: PathKind, value: Any, job_file: str) -> Any:
    """Returns a key's value with its paths, which are relative to the job file, made usable here.

    The path of a model or an image becomes absolute. It decides the answers, so it must be the same
    from whichever folder the job is run.
    """
    if name == "engine" and is_local(job_file) and re.fullmatch(r"[\w.]+:[\w.]+", str(value)):
        sys.path.append(os.path.dirname(os.path.abspath(job_file)))  # Its module may lie there.
    if name in ("engine_arg", "server_flag"):
        return {
            key: _absolute(item, job_file) if str(item).startswith(("./", "../")) else item
            for key, item in value.items()
        }
    if isinstance(value, list) and kind in ("file", "image"):
        return [seen_from_here(name, kind, item, job_file) for item in value]
    if not isinstance(value, str):
        return value
    if kind in ("text", "code") and value.startswith("@"):
        path = _beside(value[1:], job_file)
        return f"@{path}" if looks_like_a_path(value[1:]) or os.path.isfile(path) else value
    if kind == "file" or (kind == "code" and not value.lstrip().startswith("{")):
        return _beside(value, job_file)
    if kind == "model" and (value.startswith(".") or os.path.exists(_beside(value, job_file))):
        return _absolute(value, job_file)
    if kind == "image" and _is_relative(value) and not value.startswith(("{", "data:")):
        folder = os.path.join(_absolute("", job_file), "")
        return folder.replace("{", "{{").replace("}", "}}") + value
    return value


def _is_relative(path: str) -> bool:
    return is_local(path) and not os.path.isabs(os.path.expanduser(path))


def _beside(path: str, job_file: str) -> str:
    return beside(job_file, path) if _is_relative(path) else path


def _absolute(path: str, job_file: str) -> str:
    path = _beside(path, job_file)
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path
