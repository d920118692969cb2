"""Which rows of several tables, and of a table of gold, are about the same input."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from beam_vllm._core import ConfigError, brief, cell_text, setting
from beam_vllm._tables.answered import EMPTY, AnsweredTable
from beam_vllm._tables.given_tables import shared_columns

_MOST_NAMED = 5


def pair(tables: Sequence[AnsweredTable], columns: Sequence[str]) -> list[np.ndarray]:
    """Each table's places of the rows that all have. Equal rows are paired in their order."""
    if len(tables) == 1:
        return [np.arange(tables[0].size)]
    keys = [table.keys(columns) for table in tables]
    for key in keys:
        order = np.argsort(key, kind="stable")
        key[order] += np.arange(len(key)) - np.searchsorted(key[order], key[order])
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
    others = [
        name for name in theirs if name not in (*inputs, gold_table.given.mark_column(inputs))
    ]
    named = [shared_columns(pair[::-1], others) for pair in fields.items()]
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
    places = np.flatnonzero(has_gold | gold.is_marked)
    theirs, ours = gold.keys([*columns.values()])[places], table.keys([*columns])
    known, first, group = np.unique(theirs, return_index=True, return_inverse=True)
    for values in gold.values.values():
        differs = values.at(places) != values.at(places[first[group]])
        if differs.any():
            raise ConfigError(
                f"{gold.name} has different gold for one row of {table.name}: "
                f"{name_rows(gold, places[differs], [*columns.values()])}. Correct it, or give "
                "both tables a column that tells those rows apart."
            )
    found = np.minimum(np.searchsorted(known, ours), len(known) - 1)
    is_matched = known[found] == ours
    if not is_matched.any():
        ours_named = name_rows(table, np.arange(1), [*columns])
        raise ConfigError(
            f"No row of {gold.name} matches one of {table.name}. It has "
            f"{name_rows(gold, places[:1], [*columns.values()])}, and the other has {ours_named}."
        )
    return np.where(is_matched, places[first[found]], -1), places[~np.isin(theirs, ours)]


def name_rows(table: AnsweredTable, places: np.ndarray, columns: Sequence[str]) -> str:
    """The first few, by their lines and their cells."""
    named = []
    for row in table.rows_at(places[:_MOST_NAMED]):
        cells = ", ".join(f"{name} {brief(cell_text(row.get(name)))}" for name in columns[:3])
        named.append(f"{'line' if row.file else 'row'} {row.line} ({cells})")
    more = len(places) - len(named)
    return ", ".join(named) + (f" and {more:,} more" if more else "")
