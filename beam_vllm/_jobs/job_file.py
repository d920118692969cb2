"""Reads a job file's keys with their lines, and refuses what YAML would silently read otherwise."""

import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from beam_vllm._core import InputError, exists
from beam_vllm._io import read_lines
from beam_vllm._jobs.keys import WITH_ESCAPES
from beam_vllm._jobs.readers import Unquoted

_NO_VALUE = ("", "~", "null")
_MOST_NODES, _DEEPEST = 100_000, 64  # Aliases can make a small file stand for a huge value.
# A # may well be a part of these keys' texts. In the others' it may if no space follows it.
_FREE_TEXTS = (*WITH_ESCAPES, "regex", "vote_on", "image")
_HOLD_TEXTS = ("choices", "schema")
_IN_CURLY_QUOTES = re.compile("[“„‘].*[”“’]|[“„‘][^”“’]*")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


def read_job_file(path: str) -> Iterator[tuple[str, Any, str]]:
    """Gives each key with its value and its place.

    No value is taken for a number or a truth here. Each key reads its own, so `no` can be a label.
    """
    if not exists(path) or os.path.isdir(path):
        raise InputError(f"There is no job file {path}.")
    file = _JobFile(path)
    for name, node in file.entries(file.root()):
        yield name.value, file.value_of_key(name.value, node), file.place(name)


class _JobFile:
    """Turns a file's nodes into lists, dicts and text."""

    def __init__(self, path: str) -> None:
        self._path, self._text, self._count = path, "".join(read_lines(path, None)), 0

    def root(self) -> yaml.Node:
        try:
            root = yaml.compose(self._text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
            raise InputError(
                f"{self._path}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: "
                f"{problem or error}. On that line and the one before, put a plain space after "
                "each key's colon, and indent with spaces. Put single quotes around a text that "
                "has a colon or a backslash, or that starts with a brace or an @."
            ) from None
        if not isinstance(root, yaml.MappingNode):
            raise InputError(
                f"{self._path} must hold a key and its value on each line, such as: model: NAME"
            )
        self._check_marks()
        return root

    def _check_marks(self) -> None:
        """Refuses a tag or an unused anchor, either of which would take a text's first word."""
        tokens = list(yaml.scan(self._text))
        used = {token.value for token in tokens if isinstance(token, yaml.AliasToken)}
        for token in tokens:
            is_unused = isinstance(token, yaml.AnchorToken) and token.value not in used
            if is_unused or isinstance(token, yaml.TagToken):
                self._refuse(token, "put quotes around a text that starts with ! or &.")

    def value_of_key(self, key: str, node: yaml.Node, depth: int = 0) -> Any:
        """Returns the value of a key of the job or of a question, or None if it has none."""
        is_mapping = isinstance(node, yaml.MappingNode)
        # Below `questions` come their names, then each one's keys, and below `when` its columns.
        if is_mapping and ((key, depth) in (("questions", 0), ("when", 2)) or depth == 1):
            pairs = self.entries(node)
            return {
                name.value: self.value_of_key(name.value, one, depth + 1) for name, one in pairs
            }
        value = self.value_of(node, "choices" if depth == 3 else key.replace("-", "_"))
        if depth == 3 and isinstance(value, list):
            return list(map(_or_none, value))
        return _or_none(value)

    def value_of(self, node: yaml.Node, key: str, depth: int = 0) -> Any:
        """Returns what a node holds, which is all or a part of the value of `key`."""
        self._count += 1
        if self._count > _MOST_NODES or depth > _DEEPEST:
            self._refuse(node, "this value holds too much, or holds itself.")
        if isinstance(node, yaml.ScalarNode):
            self._check_text(node, key)
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.value_of(item, key, depth + 1) for item in node.value]
        return {
            name.value: self.value_of(item, key, depth + 1) for name, item in self.entries(node)
        }

    def _check_text(self, node: yaml.ScalarNode, key: str) -> None:
        text, after = node.value, self._text[node.end_mark.index : node.end_mark.index + 200]
        comment = None if node.style else re.match(r"[ \t]+#(\S?)", after)
        if comment and (key in _FREE_TEXTS or (key in _HOLD_TEXTS and comment[1])):
            self._refuse(node, f"YAML ends this {key} at its #. Put quotes around the whole text.")
        if not node.style and _IN_CURLY_QUOTES.fullmatch(text):
            self._refuse(node, "curly quotes would be a part of the text. Use straight quotes.")
        if node.style == '"' and key != "delimiter" and _CONTROL.search(text):
            self._refuse(node, "a backslash has a meaning in double quotes. Use single quotes.")
        if node.style in (None, "'") and key in WITH_ESCAPES and re.search(r"\\[nt]", text):
            self._refuse(
                node,
                r"write this text in double quotes, where \n is a line break and \\ a backslash.",
            )

    def entries(self, node: yaml.Node) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        """Gives the nodes of a mapping's names, each with that of its value."""
        seen = set()
        for name, item in node.value:
            has_colon = self._text[name.end_mark.index :].lstrip().startswith(":")
            if not (isinstance(name, yaml.ScalarNode) and has_colon):
                advice = "put quotes around a text that starts with a brace, or that has a comma."
                self._refuse(name, advice)
            if name.value == "<<":
                self._refuse(name, "a job file does not merge with <<. Write the keys out.")
            if name.value in seen:
                self._refuse(name, f"{name.value!r} is given twice. Keep one.")
            seen.add(name.value)
            yield name, item

    def place(self, node: Any) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def _refuse(self, node: Any, reason: str) -> NoReturn:
        raise InputError(f"{self.place(node)}: {reason}")


def _or_none(value: Any) -> Any:
    return None if isinstance(value, Unquoted) and value in _NO_VALUE else value
