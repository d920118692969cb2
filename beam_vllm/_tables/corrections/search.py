"""Finds the input's rows that have certain cells, for many searches in one pass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from beam_vllm._core import JobRow, brief, cell_text
from beam_vllm._steps import FirstPaths
from beam_vllm._tables.values.given_tables import comparable


class RowSearch:
    """Finds rows by their cells. Call `rows_with` for each search, and then `run`.

    Args:
        first_paths: Spells a document's path as the cells that are looked for do.
    """

    def __init__(self, first_paths: FirstPaths | None = None) -> None:
        self._first_paths = first_paths or FirstPaths()
        # The lists, by the columns and by whether a sample is named, and then by a hash of those.
        self._found: dict[tuple[tuple[str, ...], bool], dict[int, list[JobRow]]] = {}
        self._needs_cells: set[int] = set()

    def rows_with(
        self, cells: Mapping[str, Any], sample: int | None = None, *, with_cells: bool = False
    ) -> list[JobRow]:
        """Returns a list that `run` fills with the rows that have these cells.

        Equal searches share one list. Unless `with_cells`, the rows in it are empty but for their
        positions, to spare memory.
        """
        names = tuple(sorted(cells))
        key = hash((sample, *(comparable(cells[name]) for name in names)))
        rows = self._found.setdefault((names, sample is not None), {}).setdefault(key, [])
        self._needs_cells.update([id(rows)] if with_cells else ())
        return rows

    def run(self, items: Iterable[JobRow]) -> None:
        columns = {name for names, _ in self._found for name in names}
        for item in items if columns else ():
            cells = self._first_paths.row(item.row)
            texts = {name: comparable(dict.get(cells, name)) for name in columns}
            for (names, by_sample), found in self._found.items():
                key = hash(((item.sample or 0) if by_sample else None, *map(texts.get, names)))
                if (rows := found.get(key)) is not None:
                    rows.append(item if id(rows) in self._needs_cells else _without_cells(item))


def _without_cells(item: JobRow) -> JobRow:
    return JobRow(None, item.row.with_cells(()), sample=item.sample)


def why_unmatched(searches: Sequence[Mapping[str, Any]], items: Iterable[JobRow]) -> list[str]:
    """Says for each of these sets of cells, which match no row, what the input lacks."""
    search = RowSearch()
    alone = [{n: search.rows_with({n: cell}) for n, cell in cells.items()} for cells in searches]
    search.run(items)
    reasons = []
    for cells, found in zip(searches, alone, strict=True):
        name = next((name for name, rows in found.items() if not rows), None)
        reasons.append(
            f"no row has all of its {', '.join(cells)}."
            if name is None
            else f"none has {brief(cell_text(cells[name]))} in {name!r}. If a spreadsheet has "
            "changed that column, as it does long numbers and dates, delete the column."
        )
    return reasons
