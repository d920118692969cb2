"""Templates such as "Rate this: {review}", and the cells that they name. Nothing is evaluated."""

import ast
import contextlib
import dataclasses
import json
import operator
import re
from collections.abc import Sequence
from typing import Any

from beam_vllm._core import (
    ConfigError,
    Json,
    Row,
    RowFault,
    brief,
    cell_text,
    cells_of,
    did_you_mean,
    must_be,
    plain,
    setting,
)
from beam_vllm._tasks import control_tokens

BRACES_ADVICE = "For a brace that is only text, double it: {{ or }}."

_PIECE = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_PATH_STEP = re.compile(r"""(.+)(?:\.([^.\[\]]+)|\[["']?([^\[\]]+?)["']?\])""", re.DOTALL)
_MISSING = object()
_ROLE_OF_SPEAKER = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=[}'"])\s+(?=[{'"])""")


class Template:
    """`marks_tags` is for text that a model continues, in which a cell's tags must stay text."""

    def __init__(self, name: str, text: Any, *, marks_tags: bool = False) -> None:
        self._marks_tags = marks_tags
        if not isinstance(text, str):
            raise must_be(name, "text", text)
        self.setting = setting(name, given=text)
        self.fields: list[str] = []
        self.literals = [""]
        for number, piece in enumerate(_PIECE.split(text)):
            if number % 2 == 0 or piece in ("{{", "}}"):
                self.literals[-1] += piece[0] if number % 2 else piece
            elif piece[1:-1].strip():
                self.fields.append(piece[1:-1].strip())
                self.literals.append("")
            else:
                raise ConfigError(
                    f"{self.setting} has {piece!r} with no column's name, as in {{review}}. "
                    f"{BRACES_ADVICE}"
                )

    @property
    def sole_field(self) -> str | None:
        """The field's name, if the template is that and nothing else."""
        return self.fields[0] if self.literals == ["", ""] else None

    def is_empty_for(self, row: Row) -> bool:
        return bool(self.fields) and not any(map(str.strip, self.texts_in(row)))

    def texts_in(self, row: Row) -> list[str]:
        return [cell_text(look_up(row, name)) for name in self.fields]

    def render(self, row: Row) -> str:
        return self.fill(self.texts_in(row))

    def fill(self, texts: list[str]) -> str:
        texts = list(map(control_tokens.marked, texts)) if self._marks_tags else texts
        return "".join(map(operator.add, self.literals, [*texts, ""]))


def look_up(row: Row, name: str, default: Any = None) -> Any:
    """A column, or else a place within one, as in `book.title`, `book[title]` or `answers[0]`."""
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
    """The columns that could hold a nested field."""
    step = _PATH_STEP.fullmatch(name)
    return [step[1], *parents_of(step[1])] if step else []


def as_list(cell: Any) -> list[Any] | None:
    """A list, an array, JSON text, or the text that pandas' `to_csv` writes for either."""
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
    """Parquet gives every object the fields of all the others, as nulls."""
    if depth and isinstance(value, list):
        return [without_nulls(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {k: without_nulls(v, depth - 1) for k, v in value.items() if v is not None}
    return value


def row_fault(row: Row, reason: str) -> RowFault:
    """Returns the fault of a row whose cells make no request, with its place in its file."""
    return RowFault(
        "invalid_request", f"{row.file}, line {row.line}: {reason}" if row.file else reason
    )
