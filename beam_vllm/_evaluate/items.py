"""Pairs the items of an output that has a row for each with the items of its gold."""

import collections
import difflib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from beam_vllm._core import ConfigError, Row, unused_name
from beam_vllm._evaluate.answered import AnsweredTable
from beam_vllm._evaluate.equality import Equality
from beam_vllm._tables.values.given_tables import comparable
from beam_vllm._tables.values.items import each_answers_rows, rows_by_cells, tokens_column
from beam_vllm._tables.values.typed_values import ColumnSurvey, ValueType, is_blank

_COMPARED_CHARACTERS = 100
_Key = tuple[tuple[str, ...], int]  # An input row's cells, and how many equal rows came before it.


class _Side:
    """One table's answers, each with all its rows.

    Args:
        by: The columns in which the rows of one answer are equal.
        items: Its columns of the items' fields.
        equal_rows: For gold, how many of the output's answers have each set of cells.
    """

    def __init__(
        self,
        table: AnsweredTable,
        by: Sequence[str],
        items: Sequence[str],
        equal_rows: Mapping[tuple[str, ...], int] | None = None,
    ) -> None:
        self.table, self.items, self.paired = table, items, list[Row]()
        self.answers: dict[_Key, list[Row]] = {}
        tokens = table.record.columns.get("prompt_tokens") or tokens_column(table.columns)
        for cells, rows in rows_by_cells(table.rows(), by).items():
            answers = each_answers_rows(rows, tokens)
            # In gold, a second token count may be that of a row that a person copied.
            is_one = equal_rows is not None and equal_rows[cells] != len(answers)
            for number, own in enumerate([rows] if is_one else answers):
                self.answers[cells, number] = own

    def items_of(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if not all(is_blank(row.get(name)) for name in self.items)]

    def add(self, rows: list[Row], item: Row | None, cells: Mapping[str, object]) -> None:
        """Adds a row for one pair, with the item's fields empty if this side has no item for it."""
        # A person may have typed what the items share only once.
        shared = {
            name: cell for row in rows[::-1] for name, cell in row.items() if not is_blank(cell)
        }
        own = {name: item.get(name) if item else None for name in self.items}
        self.paired.append((item or rows[0]).with_cells(rows[0] | shared | own | dict(cells)))


def with_paired_items(
    tables: Sequence[AnsweredTable],
    answers: Sequence[Sequence[str]],
    gold_table: AnsweredTable,
    golds: Sequence[str],
    matched: Mapping[str, str],
) -> tuple[list[AnsweredTable], AnsweredTable, float]:
    """Returns the tables and the gold with a row for each pair of items, and the pairs per answer.

    Within one answer, items are paired so that as many fields agree as can. An item that is left
    over on either side is paired with an empty one.

    Args:
        answers: Each table's column for each of `golds`.
        matched: The gold table's name for each of the input's columns that it has.
    """
    first = tables[0]
    fields = [place for place, name in enumerate(answers[0]) if name in first.item_columns()]
    rules = [
        Equality(first.type_for(answers[0][n]) or ValueType(), ColumnSurvey(), is_loose=True)
        for n in fields
    ]
    by = [name for name in first.inputs(answers[0]) if all(name in t.columns for t in tables)]
    by += filter(None, [first.record.columns.get("sample")])
    sides = [_Side(t, by, [own[n] for n in fields]) for t, own in zip(tables, answers, strict=True)]
    counts = collections.Counter(_cells(rows[0], matched) for rows in sides[0].answers.values())
    gold = _Side(gold_table, [*matched.values()], [golds[n] for n in fields], counts)
    key = unused_name("item", [name for table in [*tables, gold_table] for name in table.columns])
    unused, scored, pairs = dict(gold.answers), 0, 0
    for number, (place, rows) in enumerate(sides[0].answers.items()):
        cells = _cells(rows[0], matched)
        own_place = (cells, place[1]) if (cells, place[1]) in gold.answers else (cells, 0)
        unused.pop(own_place, None)
        wanted = _settled(gold_table, gold.answers.get(own_place, []), golds)
        present = [side for side in sides if place in side.answers]
        if not wanted:
            for side in present:
                side.add(side.answers[place], None, {key: f"answer {number}"})
            continue
        items = gold.items_of(wanted)
        found = [_in_order_of(items, gold, side, side.answers[place], rules) for side in present]
        count = max(1, *map(len, found))
        for line in range(count):
            name = {key: f"answer {number}, item {line}"}
            gold.add(wanted, _at(items, line), name)
            for side, own in zip(present, found, strict=True):
                side.add(side.answers[place], _at(own, line), name)
        scored, pairs = scored + 1, pairs + count
    for number, rows in enumerate(unused.values()):  # They are reported as matching no row.
        if wanted := _settled(gold_table, rows, golds):
            gold.add(wanted, wanted[0], {key: f"gold {number}"})
    paired = [side.table.with_rows(side.paired, key) for side in sides]
    return paired, gold_table.with_rows(gold.paired, key), pairs / scored if scored else 1


def _cells(row: Row, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(comparable(row.get(name)) for name in names)


def _at(items: Sequence[Row | None], place: int) -> Row | None:
    return items[place] if place < len(items) else None


def _settled(gold_table: AnsweredTable, rows: list[Row], golds: Sequence[str]) -> list[Row]:
    """Returns an answer's rows if they are gold, and raises if only some of them are marked."""
    settled = list(filter(gold_table.is_settled, rows))
    if settled and len(settled) < len(rows):
        raise ConfigError(
            f"{gold_table.given.place_of(settled[0])} is marked, but not all the {len(rows)} rows "
            "of its answer. Mark them alike, and delete the row of an item that is not there."
        )
    is_filled = any(not is_blank(row.get(name)) for row in settled for name in golds)
    return settled if is_filled or gold_table.is_marked else []


def _in_order_of(
    wanted: list[Row], gold: _Side, side: _Side, rows: list[Row], rules: Sequence[Equality]
) -> list[Row | None]:
    """Returns the model's item for each of the gold's, or None, and then its other items."""
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    def texts(item: Row, names: Sequence[str]) -> list[str]:
        pairs = zip(rules, names, strict=True)
        return [rule.text(rule.value(item.get(name))) for rule, name in pairs]

    said = side.items_of(rows)
    ours = [texts(item, side.items) for item in said]
    theirs = [texts(item, gold.items) for item in wanted]
    likeness = [[sum(map(_likeness, one, other)) for other in ours] for one in theirs]
    table = np.reshape(likeness, (len(wanted), len(said)))
    partners = dict(zip(*linear_sum_assignment(table, maximize=True), strict=True))
    others = [item for place, item in enumerate(said) if place not in partners.values()]
    return [*(said[partners[n]] if n in partners else None for n in range(len(wanted))), *others]


def _likeness(one: str, other: str) -> float:
    """Equal values count most. A misread text still shows which item it is."""
    if one == other:
        return 1
    start = slice(_COMPARED_CHARACTERS)
    return difflib.SequenceMatcher(None, one[start], other[start]).ratio() / 2
