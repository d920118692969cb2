"""Which rows of several tables, and of a table of gold, are about the same input."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from beam_vllm._core import ConfigError, brief, cell_text, setting
from beam_vllm._evaluate.answered import EMPTY, AnsweredTable
from beam_vllm._tables.values.given_tables import shared_columns

_MOST_NAMED = 5


def pair(tables: Sequence[AnsweredTable], columns: Sequence[str]) -> list[np.ndarray]:
    """Each table's places of the rows that all have. Equal rows are paired in their order."""
    if len(tables) == 1:
        return [np.arange(tables[0].size)]
    keys = [_told_apart(table.keys(columns)) for table in tables]
    shared = functools.reduce(np.intersect1d, keys)
    if not (columns and len(shared)):
        raise ConfigError(
            "The tables have no rows in common, going by the input columns that they share "
            f"({', '.join(columns) or 'none'}). Answer the same rows in each, and keep their "
            f"columns. If one of those is the model's, remove it or add it to {setting('answer')}."
        )
    places = [np.intersect1d(key, shared, return_indices=True)[1] for key in keys]
    return [some[np.argsort(places[0])] for some in places]


def gold_columns(table: AnsweredTable, gold_table: AnsweredTable) -> list[str]:
    """Returns the columns that are named as the model's, or else the only other one."""
    fields, theirs = table.fields(), gold_table.columns
    with contextlib.suppress(ConfigError):  # With no record, the model's column may be unclear.
        fields = fields or {"answer": table.answer_column(None, None, [])}
    inputs = table.record.input_columns or set(table.columns) - {*fields.values()}
    inputs = [*shared_columns(inputs, theirs).values()]
    mark = gold_table.given.mark_column([*inputs, *fields.values()])
    others = [name for name in theirs if name not in (*inputs, mark)]
    short = {field: name for name, field in table.item_fields().items() if name not in fields}
    named = [
        shared_columns([name, field, short.get(field, field)], others)
        for field, name in fields.items()
    ]
    golds = [next(iter(found.values())) for found in named if found]
    if not golds and len(others) != 1:
        raise ConfigError(
            f"Say with {setting('gold')} which column of {gold_table.name} is gold. If it is a "
            f"marked copy of an output, name the model's columns with {setting('answer')} instead."
        )
    return golds or others


def match_gold(
    table: AnsweredTable, gold: AnsweredTable, columns: Mapping[str, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place in the gold table, or -1, and the places of the gold rows that match none.

    `columns` gives the gold table's name for each column that is matched.
    """
    has_gold = np.any([one.at(np.arange(gold.size)) != EMPTY for one in gold.values.values()], 0)
    has_gold |= gold.has_mark
    theirs, ours, names = (
        gold.keys([*columns.values()]),
        table.keys([*columns]),
        [*columns.values()],
    )
    unmatched = np.flatnonzero(has_gold & ~np.isin(theirs, ours))
    if len(unmatched) == has_gold.sum():
        raise ConfigError(
            f"No row of {gold.name} matches one of {table.name}. It has "
            f"{name_rows(gold, unmatched[:1], names)}, and the other has "
            f"{name_rows(table, np.arange(1), [*columns])}."
        )
    if gold.is_marked:
        # In a copy of the output, equal rows stand in the output's order.
        counts = [
            dict(zip(*np.unique(keys, return_counts=True), strict=True)) for keys in (theirs, ours)
        ]
        whole = [key for key, count in counts[0].items() if counts[1].get(key) == count]
        theirs, ours = (np.where(np.isin(k, whole), _told_apart(k), k) for k in (theirs, ours))
    places = np.flatnonzero(has_gold)
    known, first, group = np.unique(theirs[places], return_index=True, return_inverse=True)
    for values in gold.values.values():
        differs = values.at(places) != values.at(places[first[group]])
        if differs.any():
            raise ConfigError(
                f"{gold.name} has different gold for one row of {table.name}: "
                f"{name_rows(gold, places[differs], names)}. Correct it, or give both tables a "
                "column that tells those rows apart."
            )
    found = np.minimum(np.searchsorted(known, ours), len(known) - 1)
    return np.where(known[found] == ours, places[first[found]], -1), unmatched


def _told_apart(keys: np.ndarray) -> np.ndarray:
    """Adds to each key the number of equal ones before it."""
    order, keys = np.argsort(keys, kind="stable"), keys.copy()
    keys[order] += np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys


def name_rows(table: AnsweredTable, places: np.ndarray, columns: Sequence[str]) -> str:
    """The first few, by their lines and their cells."""
    named = []
    for row in table.rows_at(places[:_MOST_NAMED]):
        cells = ", ".join(f"{name} {brief(cell_text(row.get(name)))}" for name in columns[:3])
        named.append(f"{'line' if row.file else 'row'} {row.line} ({cells})")
    more = len(places) - len(named)
    return ", ".join(named) + (f" and {more:,} more" if more else "")
