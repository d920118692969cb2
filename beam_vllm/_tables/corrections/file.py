"""`NAME.corrections.jsonl`, in which an output's corrections add up.

docs/inside/checkpoints.md has the format.
"""

from collections.abc import Iterable
from typing import NamedTuple

from beam_vllm._core import InputError, Json, Row, create_plain, exists, to_json
from beam_vllm._io import read_text
from beam_vllm._tables.values.given_tables import GivenTable

VALUES = ("answer", "vote")  # The keys of the output's columns that a person can correct.


class Correction(NamedTuple):
    """What a person gave as the answer of the rows that have these `cells`."""

    cells: Json
    values: Json  # By the keys in VALUES. A schema's answer may lack fields.
    sample: int | None = None  # With None, it is for each of a row's samples.
    repeat: int | None = None  # Which of several equal rows it is for, from 0. None is for all.
    is_unique: bool = False  # No other row asked the same when it was made.
    place: str = ""  # Its file and line, for messages.
    question: str | None = None  # Which of a job's several it answers.
    # It only confirmed the model's answer, and holds while the earlier answers are still these.
    about: Json | None = None

    def line(self) -> bytes:
        which: Json = {
            "sample": self.sample,
            "repeat": self.repeat,
            "unique": self.is_unique or None,
            "about": self.about or None,
        }
        given = {name: value for name, value in which.items() if value is not None}
        named = {"question": self.question} if self.question else {}
        return to_json({**named, **self.values, "row": self.cells, **given}) + b"\n"


def read_corrections(path: str) -> list[Correction]:
    """Returns a file's corrections, the oldest first. A missing file has none."""
    if not exists(path):
        return []
    table = GivenTable(path, path)
    return [_correction(row, table.place_of(row)) for row in table.rows()]


def _correction(line: Row, place: str) -> Correction:
    cells, numbers = line.get("row"), (line.get("sample"), line.get("repeat"))
    values = {key: line[key] for key in VALUES if key in line}
    are_counts = all(one is None or (type(one) is int and one >= 0) for one in numbers)
    question, about = line.get("question"), line.get("about")
    are_named = isinstance(question, str | None) and isinstance(about, dict | None)
    if not (isinstance(cells, dict) and cells and values and are_counts and are_named):
        raise InputError(
            f"{place} is not a correction such as "
            '{"answer": "yes", "row": {"id": 7}}. Mend the line, or delete it.'
        )
    return Correction(cells, values, *numbers, bool(line.get("unique")), place, question, about)


def write_with(corrections: Iterable[Correction], path: str, draft: str) -> None:
    """Writes a draft with the lines of the file at `path` as they are, and then the new ones."""
    earlier = read_text(path).rstrip() if exists(path) else ""
    with create_plain(draft) as file:
        file.write(f"{earlier}\n".encode() if earlier else b"")
        for correction in corrections:
            file.write(correction.line())
