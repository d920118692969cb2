"""What is known about all of a job's records together: their columns, counts and labels."""

import bisect
import collections
import dataclasses
import datetime
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Self

from beam_vllm._core import (
    CONFIRMED,
    FIELD,
    Json,
    Layout,
    Record,
    free_names,
    in_column_order,
    split_key,
    to_text,
)

ANSWER_COLUMNS = ("answer", "finish_reason", "prompt_tokens", "completion_tokens")
ERROR_COLUMNS = ("error_kind", "error")
_EXACT_IN_FLOAT = 2**53
_PLAIN_KINDS = (str, int, float, bool, bytes, datetime.date, datetime.datetime, datetime.time)
_MOST_LABELS = 2000
_TOTALS = ("answered", "cut_off", "prompt_tokens", "completion_tokens")
_DETAILED_TOTALS = (
    "unsure",
    "guarded",
    "kept",
    "unmarked_changes",
    "skipped",
    "unused_corrections",
)


class LinePosition(tuple[int, int]):
    """A position that knows the blank lines above it, so that a text output can keep them."""

    blank_lines = 0


@dataclasses.dataclass
class Column:
    """What is known of one column.

    `first_seen` puts columns in the same order however the rows were spread over workers.
    """

    first_seen: tuple[tuple[int, int], int]
    kinds: set[str]


def _counter() -> Any:
    return dataclasses.field(default_factory=collections.Counter)


@dataclasses.dataclass
class Stats:
    cells: dict[str, Column] = dataclasses.field(default_factory=dict)
    added: dict[str, Column] = dataclasses.field(default_factory=dict)
    layout: Layout = Layout()
    totals: collections.Counter[str] = _counter()  # Has the rows of each status, and the tokens.
    failures: collections.Counter[str] = _counter()  # The failed rows, by kind.
    sources: collections.Counter[str] = _counter()  # The rows with an answer, by who gave it.
    lengths: collections.Counter[int] = _counter()
    confidences: collections.Counter[float] = _counter()  # Rounded down to hundredths.
    labels: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)
    questions: dict[str, "Stats"] = dataclasses.field(default_factory=dict)  # If there are several.
    # The position and the message of the first row of each status but "answered".
    first_problems: dict[str, tuple[tuple[int, int], str]] = dataclasses.field(default_factory=dict)
    all_rows: bool = False  # Failed and unsure rows stay in the table, which has columns for why.
    has_marks: bool = False  # The table has an empty column in which a person can mark rows.

    @classmethod
    def of(cls, records: Iterable[Record], layout: Layout) -> Self:
        stats = cls(layout=layout)
        for record in records:
            stats.count(record)
        return stats

    def count(self, record: Record) -> None:
        added, totals = record.added, self.totals
        _note(self.cells, record.cells, record.position)
        if record.layout.types or record.layout.answer_column:
            self.layout = record.layout
        for name, part in record.parts.items():
            own = self.questions.get(name) or self.questions.setdefault(name, Stats())
            own.totals["skipped"] += part is None
            own.totals["unused_corrections"] += name in record.unused_corrections
            if part:
                own.count(part)
        totals[record.status] += 1
        totals["cut_off"] += record.cut_off
        totals["unmarked_changes"] += record.differs_from_copy
        if problem := record.problem:
            where = f"{problem.file}, line {problem.line}: " if problem.file else ""
            message = (
                problem.message if problem.message.startswith(where) else where + problem.message
            )
            self._keep_first(record.status, (record.position, message))
            if record.status == "failed":
                self.failures[problem.kind] += 1
                if added.keys() <= {"sample"}:  # Otherwise its other questions have answers.
                    return
        _note(self.added, added, record.position)
        if not record.parts:
            self.sources[record.answered_by] += 1
        totals["kept"] += bool(record.origin)
        totals["prompt_tokens"] += added.get("prompt_tokens") or 0
        totals["completion_tokens"] += added.get("completion_tokens") or 0
        if (length := added.get("completion_tokens")) is not None:
            self.lengths[length] += 1
        if isinstance(confidence := added.get("confidence"), float) and 0 <= confidence <= 1:
            self.confidences[int(confidence * 100) / 100] += 1
        if isinstance(share := added.get("label_share"), float):
            totals.update(classified=1, label_share_ppm=round(share * 1e6))
        for key in record.layout.labels if record.status == "answered" else ():
            self._count_labels(key, _value_of(record, key))

    def _count_labels(self, key: str, value: Any) -> None:
        counts = self.labels.setdefault(key, collections.Counter())
        if value is not None and len(counts) < _MOST_LABELS:
            counts.update(
                to_text(one).strip() for one in (value if type(value) is list else [value])
            )

    @property
    def rows(self) -> int:
        return self.answers + self.totals["failed"]

    @property
    def answers(self) -> int:
        return self.totals["answered"] + self.totals["unsure"]

    @property
    def has_answers(self) -> bool:
        """Whether any row has an answer, to at least one of its questions."""
        return any(one.answers for one in self.questions.values() or [self])

    @property
    def first_failure(self) -> str | None:
        """The message of the first failed row, or else of the first unsure one."""
        first = self.first_problems.get("failed") or self.first_problems.get("unsure")
        return first[1] if first else None

    def summary(self) -> Json:
        """Returns the counts as `WriteRows` gives them, where "unsure" is a kind of failure."""
        return {
            "failed": dict(self.failures + collections.Counter(unsure=self.totals["unsure"])),
            "first_failure": self.first_failure,
            **{name: self.totals[name] for name in _TOTALS},
        }

    def details(self) -> Json:
        """Returns all that a job's report needs, as plain JSON."""
        lengths, classified = sorted(self.lengths), self.totals["classified"]
        counts = list(itertools.accumulate(self.lengths[length] for length in lengths))
        places = [
            bisect.bisect_left(counts, share * counts[-1]) for share in (0, 0.5, 0.9, 1) if counts
        ]
        share = self.totals["label_share_ppm"] / 1e6 / classified if classified else None
        return {
            **{name: self.totals[name] for name in (*_TOTALS, *_DETAILED_TOTALS)},
            "failures": dict(self.failures),
            "first_failure": self.first_failure,
            "sources": dict(self.sources),
            "confidences": sorted(self.confidences.items()),
            "label_share": share,
            "lengths": [lengths[place] for place in places],
            "labels": {k.removeprefix(FIELD): c.most_common() for k, c in self.labels.items() if c},
            "questions": {name: one.details() for name, one in self.questions.items()},
        }

    def merge(self, other: "Stats") -> None:
        for ours, theirs in ((self.cells, other.cells), (self.added, other.added)):
            for name, column in theirs.items():
                known = ours.setdefault(name, Column(column.first_seen, set()))
                known.first_seen = min(known.first_seen, column.first_seen)
                known.kinds |= column.kinds
        if other.layout.types or other.layout.answer_column:
            self.layout = other.layout
        for name, stats in other.questions.items():
            self.questions.setdefault(name, Stats()).merge(stats)
        for key, counts in other.labels.items():
            self.labels.setdefault(key, collections.Counter()).update(counts)
        for counter in ("lengths", "confidences", "totals", "failures", "sources"):
            getattr(self, counter).update(getattr(other, counter))
        for status, problem in other.first_problems.items():
            self._keep_first(status, problem)

    def _keep_first(self, status: str, problem: tuple[tuple[int, int], str]) -> None:
        self.first_problems[status] = min(problem, self.first_problems.get(status, problem))

    def about_columns(self, names: dict[str, str]) -> Json:
        """Returns what tells the model's columns, which have `names`, from the input's."""
        types = {key: str(type_) for key, type_ in self.layout.types.items()}
        about = {"columns": names, "input_columns": self.cell_names(), "types": types}
        return about | {"exploded": list(self.layout.exploded)}

    def column_names(self) -> Json:
        """Returns the input's columns and the added ones, as a job's report has them."""
        return {"input_columns": self.cell_names(), "added_columns": self.added_names()}

    def cell_names(self) -> list[str]:
        return _in_order(self.cells)

    def added_names(self, also_taken: Iterable[str] = ()) -> dict[str, str]:
        """Returns each added column's name by its key, for every view of the records."""
        keys = _in_order(self.added)
        keys = keys if keys or self.answers else [*(self.layout.types or ANSWER_COLUMNS)]
        order = ["", *self.layout.questions]
        if self.layout.questions:  # A column that only later rows have stays with its question.
            keys.sort(key=lambda key: order.index(split_key(key)[0]))
        keys.extend(ERROR_COLUMNS if self.all_rows else ())
        keys.extend([CONFIRMED] if self.has_marks else ())
        taken = [*self.cells, *also_taken]
        return free_names(in_column_order(keys), taken, self.layout.answer_column)


def whole_row(record: Record, names: Mapping[str, str]) -> Json:
    """Returns the cells, and the added columns under their `names`."""
    if "error" in names or "answered_by" in names:  # Such rows differ in the columns they have.
        added = with_errors(record)
        return record.cells | {name: added.get(key) for key, name in names.items()}
    added = record.added
    return record.cells | {name: added[key] for key, name in names.items() if key in added}


def with_errors(record: Record) -> Json:
    """Returns the added columns by key, with those that say why the row failed or is unsure."""
    if not record.problem:
        return record.added
    return record.added | {"error_kind": record.problem.kind, "error": record.problem.message}


def _value_of(record: Record, key: str) -> Any:
    """Returns a field's value, which has no column of its own if the answer is not flattened."""
    if key in record.added:
        return record.added[key]
    value = record.added.get("answer")
    for name in key.removeprefix(FIELD).split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _in_order(columns: dict[str, Column]) -> list[str]:
    return sorted(columns, key=lambda name: columns[name].first_seen)


def _note(columns: dict[str, Column], values: dict[str, Any], position: tuple[int, int]) -> None:
    for place, (name, value) in enumerate(values.items()):
        column = columns.get(name)
        if column is None:
            column = columns[name] = Column((position, place), set())
        elif position < column.first_seen[0]:
            column.first_seen = (position, place)
        if type(value) is str:
            column.kinds.add("str")
        elif value is not None:
            column.kinds.add(_kind(value))


def _kind(value: Any) -> str:
    kind = type(value)
    if kind is int:
        size = abs(value)
        return "int" if size <= _EXACT_IN_FLOAT else "long" if size < 2**63 else "other"
    if kind is list and value and set(map(type, value)) == {float}:
        return "vector"
    if kind is datetime.datetime and value.tzinfo:
        return "instant"
    return kind.__name__ if kind in _PLAIN_KINDS else "other"
