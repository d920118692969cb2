"""A list in an answer that is shown with a row for each item, and such rows as one answer again."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_vllm._core import Json, Row, brief, fold, free_names
from beam_vllm._tables.values.answer_form import (
    AnswerForm,
    AnswerReader,
    Path,
    key_of,
    value_in,
)
from beam_vllm._tables.values.cells import as_list
from beam_vllm._tables.values.given_tables import (
    GivenTable,
    comparable,
    refuse_rows,
    shared_columns,
)
from beam_vllm._tables.values.schema_types import arrow_type, leaves_of
from beam_vllm._tables.values.typed_values import is_blank
from beam_vllm._tasks import misfit


class ExplodedList:
    """The list that `explode` names, at `path` in answers of this form.

    Attributes:
        key: That of the column which the list would otherwise have.
        paths: Where each of its columns is within an item, by the column's key.
    """

    def __init__(self, form: AnswerForm, path: Path, item_form: AnswerForm) -> None:
        self.form, self.path, self.item_form, self.key = form, path, item_form, key_of(path)
        self.paths = {key_of((*path, *own)): own for own in item_form.paths}

    @classmethod
    def named(cls, name: str, form: AnswerForm) -> "ExplodedList | None":
        """Finds a list by its column, by its path, or by its path after the answer's name."""
        for path in form.paths:
            names = [form.names()[path], ".".join([form.answer_column, *path]), ".".join(path)]
            if fold(name) in map(fold, names) and (item_form := form.item_form(path)):
                return cls(form, path, item_form)
        return None

    def types(self, types: Json) -> Json:
        """Returns the columns' types, with those of an item's fields in the list's place."""
        leaves = dict(leaves_of((), arrow_type(self.item_form.schema)))
        return self._in_its_place(types, {key: leaves[path] for key, path in self.paths.items()})

    def columns(self, added: Json) -> Json:
        """Returns a record's columns, with a list for each field in the place of the list."""
        items = added.get(self.key) or ()
        fields = {key: [value_in(item, path) for item in items] for key, path in self.paths.items()}
        return self._in_its_place(added, fields)

    def labels_by_key(self) -> dict[str, list[Any]]:
        labels = self.item_form.labels_by_key()
        return {key: labels[key_of(at)] for key, at in self.paths.items() if key_of(at) in labels}

    def _in_its_place(self, columns: Json, own: Json) -> Json:
        parts = (own if key == self.key else {key: value} for key, value in columns.items())
        return {key: value for part in parts for key, value in part.items()}


def rows_by_cells(rows: Iterable[Row], by: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
    """Groups the rows that have the same cells in the columns `by`, wherever they stand."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(comparable(row.get(name)) for name in by)].append(row)
    return groups


def each_answers_rows(rows: Sequence[Row], tokens: str) -> list[list[Row]]:
    """Divides an output's rows for equal rows of the input. Only each one's first has `tokens`."""
    starts = [place for place, row in enumerate(rows) if not is_blank(row.get(tokens))]
    return [list(rows[start:end]) for start, end in itertools.pairwise([0, *starts[1:], len(rows)])]


def tokens_column(columns: Sequence[str]) -> str:
    """Returns an output's column of prompt tokens, or "" if it has none."""
    return next((name for name in reversed(columns) if "prompt_tokens" in name), "")


def with_lists_gathered(
    table: GivenTable, form: AnswerForm, explode: str | None, inputs: Sequence[str]
) -> GivenTable:
    """Returns a table with one row for each answer, even if it has a row for each item of a list.

    Args:
        explode: That setting. Columns such as `lines.price` show a list's items without it too.
        inputs: The input's columns, by which the rows of one answer are known.
    """
    named = ExplodedList.named(explode, form) if explode else None
    prefix = f"{form.answer_column}_" if form.answer_column else ""
    by = [*shared_columns([*inputs, "sample", f"{prefix}sample"], table.columns).values()]
    others = [name for name in table.columns if name not in by]
    for path in form.paths if by else ():
        if not (item_form := form.item_form(path)):
            continue
        own = ExplodedList(form, path, item_form)
        names = free_names(own.paths, inputs, form.answer_column)
        columns = form.columns_in(others, {own.paths[key]: name for key, name in names.items()})
        if columns and (() not in columns or (named and named.path == path)):
            return GatheredTable(table, own, inputs, by, columns)
    return table


class GatheredTable(GivenTable):
    """A table with a row for each item, read as if it had one row for each answer.

    Args:
        by: The columns in which the rows of one answer are equal.
        items: The table's column for each field of an item.

    Attributes:
        doubtful: The places of the settled answers whose rows may be those of several.
    """

    def __init__(
        self,
        table: GivenTable,
        exploded: ExplodedList,
        inputs: Sequence[str],
        by: Sequence[str],
        items: Mapping[Path, str],
    ) -> None:
        vars(self).update(vars(table))
        form, self._item_form, self._items = exploded.form, exploded.item_form, items
        others = [name for name in table.columns if name not in by]
        self._answers = form.columns_in(others, form.names(inputs)).values()
        self._list, mark = form.names(inputs)[exploded.path], table.mark_column(by)
        self._is_settled = table.settled([*by, *self._answers]) if mark else bool
        self._reader = AnswerReader(self._item_form, table, items, is_exact=mark is not None)
        problems: list[str] = []
        groups, tokens = rows_by_cells(table.rows(), by).values(), tokens_column(others)
        self._rows = [self._gathered(group, problems) for group in groups]
        refuse_rows(self.name, problems)
        self.columns = list(dict.fromkeys(name for row in self._rows for name in row))
        self.doubtful = [
            self.place_of(group[0])
            for group in groups
            if self._is_settled(group[0]) and each_answers_rows(group, tokens)[1:]
        ]

    def rows(self) -> Iterator[Row]:
        return (row.with_cells(row) for row in self._rows)

    def _gathered(self, group: list[Row], problems: list[str]) -> Row:
        first, settled = group[0], [row for row in group if self._is_settled(row)]
        found: list[str] = []
        if len(settled) < len(group) and settled:
            found.append(
                f"{self.place_of(settled[0])} is marked, but not all the {len(group)} rows of its "
                "answer. Mark them alike, and delete the row of an item that is not there."
            )
        cells = {name: cell for name, cell in first.items() if name not in self._items.values()}
        for name in (name for name in self._answers if name in cells):
            filled = [row for row in group if not is_blank(row.get(name))]
            cells[name] = filled[0][name] if filled else None
            found += [
                f"{self.place_of(row)} has {brief(row[name])} in {name!r}, and another row of "
                f"the same answer has {brief(cells[name])}. Make them alike."
                for row in filled
                if comparable(row[name]) != comparable(cells[name])
            ]
        items: list[Any] = []
        for row in filter(self._reader.has_answer, group):
            try:
                items += self._items_in(row, is_alone=not group[1:])
            except ValueError as error:
                found.append(f"{self.place_of(row)}: {error}")
        problems += found if settled else ()
        return first.with_cells(cells | {self._list: items or None})

    def _items_in(self, row: Row, *, is_alone: bool) -> list[Any]:
        """Returns a row's item, or all of them if it is from an output that was not exploded."""
        whole = as_list(row.get(self._items[()])) if is_alone and () in self._items else None
        schema = self._item_form.schema or {}
        if whole and not any(misfit(item, schema, schema) for item in whole):
            return whole
        return [self._item_form.checked(self._reader.read(row))]
