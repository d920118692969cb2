"""Rows, the names of their columns, and their cells as JSON or text."""

import base64
import dataclasses
import datetime
import enum
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import orjson

from beam_vllm._core.requests import Request

# The key of a schema's field starts with this, so that it is never taken for a column of ours.
FIELD = "answer."
_AFTER_QUESTION = "::"  # In a job with several questions, a key starts with the name of its own.
CONFIRMED = "confirmed"  # The column in which a person marks the rows that they have settled.
DECODE_ADVICE = (
    "Decode them first: with beam.Map(bytes.decode) for text, or beam.Map(json.loads) for JSON."
)
# These keys come last, in this order, so that a reader meets the answer and its confidence first.
_LAST_KEYS = (
    *(CONFIRMED, "finish_reason", "prompt_tokens", "completion_tokens"),
    *("answered_by", "error_kind", "error"),
)


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Drops what people vary in a column's name: case, spaces, dashes and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def columns_like(name: str, columns: Iterable[str]) -> list[str]:
    """Returns the column with exactly this name, or else all whose names fold to the same."""
    similar = [column for column in columns if fold(column) == fold(name)]
    return [name] if name in similar else similar


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Returns `name`, or the first of `name_2`, `name_3`, ... that no taken name resembles."""
    folded = {fold(other) for other in taken}
    candidate, number = name, 1
    while fold(candidate) in folded:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def question_key(question: str, key: str) -> str:
    """Returns the key of one question's column among those of all a job's questions."""
    return f"{question}{_AFTER_QUESTION}{key}"


def split_key(key: str) -> tuple[str, str]:
    """Returns the question that a key names, or "" if it names none, and the rest of the key."""
    question, found, rest = key.partition(_AFTER_QUESTION)
    return (question, rest) if found and "." not in question else ("", key)


def is_answer_key(key: str) -> bool:
    """Whether a key is that of an answer or of its field, and not of a column beside those."""
    own = split_key(key)[1]
    return own == "answer" or own.startswith(FIELD)


def free_names(
    keys: Iterable[str], taken: Iterable[str], answer_column: str = ""
) -> dict[str, str]:
    """Returns a name for each added column. A schema's fields choose before our own columns do."""
    free, taken = dict.fromkeys(keys, ""), list(taken)
    for key in sorted(free, key=lambda key: not split_key(key)[1].startswith(FIELD)):
        question, own = split_key(key)
        name, prefix = own.removeprefix(FIELD), question or answer_column
        if prefix and key != CONFIRMED:  # A mark is for the row, and not for one answer.
            name = prefix if own == "answer" else f"{prefix}_{name}"
        free[key] = unused_name(name, taken)
        taken.append(free[key])
    return free


def in_column_order(keys: Iterable[str]) -> list[str]:
    """Sorts the keys of added columns as every output shows them."""
    return sorted(keys, key=lambda key: _LAST_KEYS.index(key) if key in _LAST_KEYS else -1)


class Row(dict[str, Any]):
    """A dict of one row's cells that remembers where it came from.

    `row["review text"]` also finds a column saved as `Review_Text`.

    Attributes:
        file: The path of the file that held the row.
        line: The line on which the row starts; in Parquet, its number. The first is 1.
        position: Sorts rows into input order, across files.
    """

    __slots__ = ("file", "line", "position")

    def __init__(
        self,
        cells: Any = (),
        file: str = "",
        line: int = 0,
        position: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__(cells)
        self.file = file
        self.line = line
        self.position = position

    def __missing__(self, name: str) -> Any:
        matches = columns_like(name, self) if isinstance(name, str) else []
        if len(matches) != 1:
            raise KeyError(name)
        return self[matches[0]]

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def with_cells(self, cells: Any) -> "Row":
        """Returns a row from the same place, with these cells."""
        return Row(cells, self.file, self.line, self.position)

    def __reduce__(self) -> tuple[Any, ...]:
        return Row, (dict(self), self.file, self.line, self.position)


class Added(NamedTuple):
    """Says which of a row's cells hold its answer, so that a writer can name and type them."""

    names: Mapping[str, str]  # Each one's name in the row, by its key.
    types: Mapping[str, Any]  # The Arrow types, where they are known beforehand.
    answer_column: str = ""


class AnsweredRow(Row):
    """A row as `AddAnswers` gives it, with the answer's columns among its cells."""

    __slots__ = ("added",)

    def __init__(self, row: Row, added: Added) -> None:
        super().__init__(row, row.file, row.line, row.position)
        self.added = added

    def __reduce__(self) -> tuple[Any, ...]:
        return AnsweredRow, (self.with_cells(self), self.added)


def cells_of(element: Any) -> dict[str, Any]:
    if isinstance(element, Mapping):
        return {str(name): cell for name, cell in element.items()}
    if hasattr(element, "_asdict"):
        return dict(element._asdict())
    if _is_dataclass(element):
        return {field.name: getattr(element, field.name) for field in dataclasses.fields(element)}
    if hasattr(element, "model_dump"):
        return dict(element.model_dump(mode="json"))
    return {"prompt": element}


def is_keyed(element: Any) -> bool:
    """Whether an element is a `(key, row)`. A named tuple is a row of its own."""
    return type(element) is tuple and len(element) == 2


def as_row(element: Any) -> Row:
    """Returns a row with an element's cells. A `Request` has only its prompt."""
    if isinstance(element, Row):
        return element
    return Row({"prompt": element.prompt} if isinstance(element, Request) else cells_of(element))


def plain(cell: Any) -> Any:
    """Returns a cell with dicts for Beam rows, lists for arrays, and None for pandas' blanks."""
    if isinstance(cell, str):
        return cell
    if type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(cell, "_asdict"):
        cell = cell._asdict()
    elif hasattr(cell, "tolist"):
        is_narrow = str(getattr(cell, "dtype", "")) in ("float16", "float32")
        # By way of its text, or 4.7 would become 4.699999809265137.
        cell = (cell.astype(str).astype(float) if is_narrow else cell).tolist()
    if isinstance(cell, Mapping):
        return {name: plain(item) for name, item in cell.items()}
    return [plain(item) for item in cell] if isinstance(cell, list | tuple) else cell


def jsonable(value: Any) -> Any:
    """Returns any value as JSON holds it. JSON has no NaN, so that becomes None."""
    if isinstance(value, enum.Enum):
        return jsonable(value.value)
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", by_alias=True, warnings=False)
    value = cells_of(value) if _is_dataclass(value) else value
    match value if isinstance(value, dict | list) else plain(value):
        case dict(items):
            return {
                name if isinstance(name, str) else to_text(name): jsonable(item)
                for name, item in items.items()
            }
        case list(items) | set(items) | frozenset(items):
            return list(map(jsonable, items))
        case float(number):
            return number if math.isfinite(number) else None
        case str() | int() | None as atom:
            return atom
        case bytes(data):
            return base64.b64encode(data).decode()
        case datetime.date() | datetime.time() as moment:
            return moment.isoformat()
    return str(value)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def cell_text(cell: Any) -> str:
    """Returns a cell as a prompt shows it.

    A missing value is empty, and an accent is one character however it was saved.
    """
    if type(cell) is str and cell.isascii():
        return cell
    cell = plain(cell)
    # pandas makes floats of a column of whole numbers wherever one cell is blank.
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))
    return "" if cell != cell else unicodedata.normalize("NFC", to_text(cell))  # NaN is missing.


def to_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=jsonable, option=orjson.OPT_NON_STR_KEYS)
    except TypeError:  # orjson refuses integers over 64 bits and lone surrogates.
        return json.dumps(jsonable(value), separators=(",", ":")).encode()


def to_text(value: Any) -> str:
    """Returns a cell as text, with lists and objects as JSON. Checkpoint keys rest on this."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes | datetime.date | datetime.time):
        return str(jsonable(value))
    is_json = isinstance(value, dict | list | tuple | bool)
    if is_json or hasattr(value, "tolist") or hasattr(value, "model_dump"):
        return to_json(value).decode()
    return str(value)
