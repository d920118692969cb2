"""Reads `choices` from one text or a file: a list of labels, or labels with descriptions."""

import functools
import json
import re
from dataclasses import replace
from typing import Any

from beam_vllm._core import LOG, ConfigError, Failure, cell_text, extension, fold, set_to, setting
from beam_vllm._io import ReadSettings, read_file, read_lines
from beam_vllm._tables.values.given_tables import GivenSettings, read_as_given

_LABEL_COLUMNS = ("label", "labels", "choice", "choices", "category", "class", "intent", "topic")
_DESCRIPTION_COLUMNS = ("description", "descriptions", "definition", "meaning", "explanation")
_CHOICES = setting("choices")
_MOST_TITLE_ROWS = 3
_TYPED_TABLES = ("xlsx", "xlsm", "xls", "ods", "parquet", "jsonl")
_HEADER = re.compile(rf"(?i)\W*\w+\W*[,;\t|]\W*({'|'.join(_DESCRIPTION_COLUMNS)})\W*$")

Choices = list[str] | dict[str, str]


def choices_in_file(path: str, flags: ReadSettings) -> Choices:
    """Reads a list or a table of labels. `flags` are the input's, which may serve it too."""
    return read_as_given(functools.partial(_in_file, path), GivenSettings(), flags)


def _in_file(path: str, settings: ReadSettings) -> Choices:
    if (kind := extension(path)) in _TYPED_TABLES:
        header_line = None if kind in ("parquet", "jsonl") else 0
        return _in_table(path, replace(settings, header_line=header_line))
    text = "".join(read_lines(path, settings.encoding))
    first_line, *others = text.strip().splitlines() or [""]
    is_header = _HEADER.match(first_line) or fold(first_line) in _LABEL_COLUMNS
    if not first_line or (is_header and not others):
        raise ConfigError(f"{path} has no labels.")
    if kind == "json" and not _is_json(text.strip()):
        raise ConfigError(f'{path} must start with its JSON, such as ["yes", "no"].')
    if (
        not _is_json(text.strip())
        and others
        and (kind in ("csv", "tsv") or _HEADER.match(first_line))
    ):
        # Notes above the header would otherwise hide the table's delimiter.
        header = next((n for n, line in enumerate(text.splitlines(), 1) if _HEADER.match(line)), 0)
        kind = "tsv" if kind == "tsv" else "csv"
        return _in_table(path, replace(settings, input_format=kind, header_line=header))
    return choices_in_text(text, path)


def choices_in_text(text: str, typed: str) -> Choices:
    if _is_json(text := text.strip()):
        try:
            given = json.loads(text)
        except ValueError as error:
            raise ConfigError(
                f'{_CHOICES} looks like JSON, but is no array such as ["yes", "no"]: {error}.'
            ) from None
        if isinstance(given, dict) and not any(isinstance(v, list | dict) for v in given.values()):
            return _described(typed, given.items())
        if isinstance(given, list) and all(isinstance(one, dict) for one in given) and given:
            return _in_rows(
                typed, [[*given[0]], *([one.get(n) for n in given[0]] for one in given)]
            )
        if isinstance(given, list) and not any(isinstance(one, list | dict) for one in given):
            return list(map(cell_text, given))
        raise ConfigError(
            f'{_CHOICES} must be JSON such as ["yes", "no"] or {{"label": "description"}}.'
        )
    lines = [line for line in text.splitlines() if line.strip()]
    choices = [choice.strip() for choice in (lines if len(lines) > 1 else text.split(","))]
    if len(choices) == 1:
        LOG.warning(
            f"{_CHOICES} has only one choice, so every answer will be {choices[0]!r}. For a file "
            f"with a choice on each line, write {set_to('choices', f'@{typed}')}."
        )
    return choices


def _is_json(text: str) -> bool:
    return bool(re.match(r'\[\s*["\d\]{]|\{\s*"', text))


def _in_table(path: str, settings: ReadSettings) -> Choices:
    rows: list[list[Any]] = []
    for row in read_file(path, settings):
        if isinstance(row, Failure):
            raise ConfigError(f"{_CHOICES} cannot be read. {row.message}.")
        rows += [[*row]] if settings.header_line != 0 and not rows else []
        rows.append([*row.values()])
    return _in_rows(path, rows)


def _in_rows(source: str, rows: list[list[Any]]) -> Choices:
    """Returns a table's labels. Its header is the first row with a column of descriptions."""
    for place, row in enumerate(rows):
        names = [fold(cell_text(cell)) for cell in row]
        if len(names) > 1 and (
            described := [n for n, one in enumerate(names) if one in _DESCRIPTION_COLUMNS]
        ):
            named = [n for n, one in enumerate(names) if one in (*_LABEL_COLUMNS, "name")]
            label = (named or [n for n in range(len(names)) if n != described[0]])[0]
            return _described(
                source, ((one[label], one[described[0]]) for one in rows[place + 1 :])
            )
    if any(cell_text(cell).strip() for row in rows for cell in row[1:]):
        raise ConfigError(
            f"{source} has several columns, and none named description. Give it the header "
            "label,description. For labels that hold commas, use a .txt or a .json file."
        )
    labels = [text for row in rows if (text := cell_text(row[0]).strip())]
    for place, name in enumerate(labels):
        if place == 0 and fold(name) in _LABEL_COLUMNS:
            return labels[1:]
        if place <= _MOST_TITLE_ROWS and fold(name) in _LABEL_COLUMNS:
            raise ConfigError(
                f"In {source}, {name!r} could be a label, or the header below a title. Delete the "
                'rows above it, or put the header "label" in the first row.'
            )
    return labels


def _described(source: str, pairs: Any) -> dict[str, str]:
    choices: dict[str, str] = {}
    for label, description in ((cell_text(a).strip(), cell_text(b).strip()) for a, b in pairs):
        if not label or choices.setdefault(label, description) != description:
            problem = f"describes {label!r} twice" if label else "has a description with no label"
            raise ConfigError(f"{source} {problem}. Give each label one row.")
    return choices
