"""Finds a cell, or a place within one, and reads the lists and conversations that cells hold."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from beam_vllm._core import Json, Row, brief, cell_text, cells_of, did_you_mean, plain

_PATH_STEP = re.compile(r"""(.+)(?:\.([^.\[\]]+)|\[["']?([^\[\]]+?)["']?\])""", re.DOTALL)
_MISSING = object()
_ROLE_OF_SPEAKER = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=[}'"])\s+(?=[{'"])""")


def look_up(row: Row, name: str, default: Any = None) -> Any:
    """Returns a cell, or a place within one, as in `book.title`, `book[title]` or `answers[0]`."""
    if name in row:  # This is the usual case, and is much quicker than `get`.
        return row[name]
    if (cell := row.get(name, _MISSING)) is not _MISSING:
        return cell
    if not (step := _PATH_STEP.fullmatch(name)):
        return default
    key = step[2] or step[3]
    try:
        parent = _contents(look_up(row, step[1]))
        if isinstance(parent, dict):
            return Row({str(name): item for name, item in parent.items()})[key]
        return parent[int(key)] if isinstance(parent, list) else default
    except (ValueError, LookupError, RecursionError):
        return default


def _contents(cell: Any) -> Any:
    """Returns what a cell holds as a dict or a list, if it is JSON text or an object."""
    if isinstance(cell, str):
        return json.loads(cell)
    if hasattr(cell, "model_dump") or dataclasses.is_dataclass(cell):
        return cells_of(cell)
    return getattr(cell := plain(cell), "__dict__", cell)


def has_field(row: Row, name: str) -> bool:
    return look_up(row, name, _MISSING) is not _MISSING


def why_lacking(row: Row, name: str) -> str | None:
    """Says what a row has in place of a field that it lacks, or returns None if it has the field.

    A field within an empty cell is not lacking. It is empty too.
    """
    if has_field(row, name):
        return None
    parent = next((parent for parent in parents_of(name) if has_field(row, parent)), None)
    if parent is None:
        return f"{did_you_mean(name, row)} {listing(list(row))}"
    if not cell_text(cell := look_up(row, parent)).strip():
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if (fields := _contents(cell)) and isinstance(fields, dict):
            names = [f"{parent}.{field}" for field in fields]
            return f"{did_you_mean(name, names)} {listing(names, 'fields there')}"
    return f" {{{parent}}} is {brief(cell)}."


def listing(names: Sequence[str], what: str = "columns") -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:30])
    return f"Its {what} are {shown}{', ...' if len(names) > 30 else ''}."


def parents_of(name: str) -> list[str]:
    """Returns the columns that could hold a nested field."""
    step = _PATH_STEP.fullmatch(name)
    return [step[1], *parents_of(step[1])] if step else []


def as_list(cell: Any) -> list[Any] | None:
    """Returns the list in an array, in JSON text, or in what pandas' `to_csv` writes for one."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            try:
                cell = json.loads(cell)
            except ValueError:  # Only literals are read. An array's items have no commas.
                cell = ast.literal_eval(
                    _STRING_OR_GAP.sub(lambda match: match[1] or ",", cell.strip())
                )
    cell = plain(cell)
    return cell if isinstance(cell, list) else None


def as_conversation(cell: Any) -> list[Json] | None:
    if isinstance(cell, str) and not _LIST_OF_OBJECTS.match(cell):
        return None
    turns = as_list(cell)
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        return None
    if all("role" in turn for turn in turns):
        # A Beam row has every field of its schema, set or not.
        from_beam_rows = not isinstance(cell, str) and hasattr(next(iter(cell)), "_asdict")
        return without_nulls(turns) if from_beam_rows else turns
    is_share_gpt = all(isinstance(turn.get("from"), str) and "value" in turn for turn in turns)
    if is_share_gpt:
        return [
            {"role": _ROLE_OF_SPEAKER.get(turn["from"], turn["from"]), "content": turn["value"]}
            for turn in turns
        ]
    return None


def without_nulls(value: Any, depth: int = 2) -> Any:
    """Returns a value without the null fields that Parquet gives each object from the others."""
    if depth and isinstance(value, list):
        return [without_nulls(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {k: without_nulls(v, depth - 1) for k, v in value.items() if v is not None}
    return value
