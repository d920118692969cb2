"""Finds the rows that corrections are for, in an input that may have changed since."""

import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from beam_vllm._core import LOG, JobRow, columns_like, jsonable
from beam_vllm._tables.corrections.file import Correction
from beam_vllm._tables.corrections.review import Settled
from beam_vllm._tables.corrections.search import RowSearch
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.values.cells import parents_of
from beam_vllm._tables.values.input_rows import InputRows

Origin = Literal["stored", "migrated", "given"]
Found = tuple[Origin, Correction, list[JobRow]]


class _Search(NamedTuple):
    """One correction, and the lists that the pass over the input fills for it."""

    origin: Origin
    correction: Correction
    rows: list[JobRow]  # Those with its cells, as far as the input still has their columns.
    asking_the_same: list[JobRow]  # Those that share with it the cells that the prompt reads.
    is_intact: bool  # The input still has all its columns.
    settled: Settled | None = None  # What it was made from, if it is new.


class CorrectionFinder:
    """Finds the rows of all the corrections in one pass over the input."""

    def __init__(self, question: Question, input_rows: InputRows, *, with_cells: bool) -> None:
        """Unless `with_cells`, the rows that are found have only their positions."""
        self._input_rows, self._needs_rows = input_rows, with_cells
        self._columns, self._is_whole = input_rows.columns, input_rows.is_whole
        self._first_paths = input_rows.first_paths
        self._search = RowSearch(input_rows.first_paths)
        fields = question.fields(self._columns)
        named = (one for field in fields for one in (field, *parents_of(field)))
        self._asked = {column for name in named for column in columns_like(name, self._columns)}
        self._searches: list[_Search] = []

    def add(self, corrections: Iterable[Correction | Settled], origin: Origin) -> None:
        """Notes what to look for. A row that was just settled is first made a correction."""
        seen = set()
        for one in corrections:
            if isinstance(one, Correction):
                self._searches.append(self._search_for(one, origin))
                continue
            # The cells that the prompt reads are kept too, since the answer is about those.
            cells = self._first_paths.row(one.item.row)
            names = [name for name in self._columns if name in self._asked or name in one.columns]
            correction = Correction(
                {name: jsonable(dict.get(cells, name)) for name in names},
                one.values,
                one.item.sample if one.by_sample else None,
                place=one.place,
                about=one.about,
            )
            search = self._search_for(correction, origin)._replace(settled=one)
            if not (one.is_for_equal_rows and id(search.rows) in seen):
                self._searches.append(search)
            seen.add(id(search.rows))

    def _search_for(self, correction: Correction, origin: Origin) -> _Search:
        def rows_with(names: Collection[str], sample: int | None) -> list[JobRow]:
            cells = {name: correction.cells[name] for name in names}
            return (
                self._search.rows_with(cells, sample, with_cells=self._needs_rows) if names else []
            )

        left = [name for name in correction.cells if name in self._columns]
        has_question = self._asked <= {*left}
        is_intact = len(left) == len(correction.cells)
        return _Search(
            origin,
            correction,
            rows_with(left if is_intact or has_question else (), correction.sample),
            rows_with(self._asked if has_question else (), correction.sample),
            is_intact,
        )

    def found(self) -> Iterator[Found]:
        """Gives each correction that has rows in the input, in the order in which they came."""
        self._search.run(self._input_rows)
        unused = []
        for search in self._searches:
            correction = self._completed(search) if search.settled else search.correction
            if rows := self._rows_of(correction, search):
                yield search.origin, correction, rows
            else:
                unused.append(correction.place)
        if unused and self._is_whole:
            LOG.warning(
                f"{len(unused):,} corrections are not used, as no row of the input has their cells "
                f"now. The first: {unused[0]}."
            )

    def _completed(self, search: _Search) -> Correction:
        """Adds what tells a newly settled row from the others, should the input change."""
        assert search.settled
        correction = search.correction._replace(
            is_unique=self._is_whole and self._is_one_row(search.asking_the_same)
        )
        if search.settled.is_for_equal_rows or len(search.rows) == 1:
            return correction
        at = search.settled.item.row.position
        repeat = bisect.bisect_left(search.rows, at, key=lambda item: item.row.position)
        return correction._replace(repeat=repeat)

    def _rows_of(self, correction: Correction, search: _Search) -> list[JobRow]:
        """Returns the rows with its cells, or else the one row that it must have been for."""
        rows, repeat = search.rows, correction.repeat
        if rows and (search.is_intact or self._is_one_row(rows)):
            return rows if repeat is None else rows[repeat : repeat + 1]
        rows = search.asking_the_same
        return rows if correction.is_unique and self._is_whole and self._is_one_row(rows) else []

    @staticmethod
    def _is_one_row(rows: Sequence[JobRow]) -> bool:
        """Whether these are one row of the input, or the samples of one."""
        return bool(rows) and len(rows) == (rows[-1].sample or 0) - (rows[0].sample or 0) + 1
