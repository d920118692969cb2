"""A list in an answer that is shown with a row for each item, and such rows as one answer again."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from beam_vllm._core import Json, Row, brief, columns_like, fold, free_names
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
    numbered,
    refuse_rows,
    shared_columns,
)
from beam_vllm._tables.values.schema_types import arrow_type, leaves_of
from beam_vllm._tables.values.typed_values import is_blank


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


def rows_of_each_answer(rows: Iterable[Row], by: Sequence[str], tokens: str) -> list[list[Row]]:
    """Groups the rows that have the same cells in the columns `by`, wherever they stand.

    Equal rows of an input give equal cells too. Only the first row of each has a count in the
    column `tokens`, which tells them apart.
    """
    groups: dict[tuple[str, ...], list[list[Row]]] = collections.defaultdict(lambda: [[]])
    for row in rows:
        own = groups[tuple(comparable(row.get(name)) for name in by)]
        if not is_blank(row.get(tokens)) and any(not is_blank(one.get(tokens)) for one in own[-1]):
            own.append([])
        own[-1].append(row)
    return [group for own in groups.values() for group in own]


class GatheredTable(GivenTable):
    """A table with a row for each item, read as if it had one row for each answer.

    Args:
        inputs: The input's columns, by which the rows of one answer are known.
    """

    def __init__(self, table: GivenTable, exploded: ExplodedList, inputs: Sequence[str]) -> None:
        vars(self).update(vars(table))
        form, self._rows = exploded.form, list[Row]()
        self._by = [*shared_columns([*inputs, "sample"], table.columns).values()]
        others = [name for name in table.columns if name not in self._by]
        names = free_names(exploded.paths, inputs, form.answer_column)
        self._items = form.columns_in(others, {exploded.paths[k]: n for k, n in names.items()})
        self._answers = form.columns_in(others, form.names(inputs)).values()
        self._list, self._table = form.names(inputs)[exploded.path], table
        if not (self._items and self._by):  # It has a row for each answer as it is.
            self._items = {}
            return
        self._mark = table.mark_column(self._by)
        self._is_settled = table.settled([*self._by, *self._answers]) if self._mark else bool
        self._reader = AnswerReader(
            exploded.item_form, table, self._items, is_exact=self._mark is not None
        )
        prefix = f"{form.answer_column}_" if form.answer_column else ""
        tokens = [
            *numbered("prompt_tokens", others),
            *columns_like(f"{prefix}prompt_tokens", others),
        ]
        problems: list[str] = []
        groups = rows_of_each_answer(table.rows(), self._by, tokens[-1] if tokens else "")
        self._rows = [self._gathered(group, problems) for group in groups]
        refuse_rows(self.name, problems)
        self.columns = list(dict.fromkeys(name for row in self._rows for name in row))

    def rows(self) -> Iterator[Row]:
        return (row.with_cells(row) for row in self._rows) if self._items else self._table.rows()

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
                is_whole = () in self._items and as_list(row.get(self._items[()]))
                items += is_whole or [self._reader.read(row)]
            except ValueError as error:
                found.append(f"{self.place_of(row)}: {error}")
        problems += found if settled else ()
        return first.with_cells(cells | {self._list: items or None})
