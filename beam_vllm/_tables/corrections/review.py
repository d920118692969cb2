"""Reads a table of corrections, and finds the input's rows that its settled rows are about."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from beam_vllm._core import (
    LOG,
    ConfigError,
    JobRow,
    Json,
    Row,
    RowFault,
    brief,
    cell_text,
    free_names,
    setting,
)
from beam_vllm._tables.corrections.search import RowSearch, why_unmatched
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.values.answer_form import AnswerForm, AnswerReader, Path, key_of
from beam_vllm._tables.values.given_tables import (
    GivenTable,
    comparable,
    is_output_column,
    numbered,
    refuse_rows,
    shared_columns,
)
from beam_vllm._tables.values.input_rows import InputRows
from beam_vllm._tables.values.items import GatheredTable, with_lists_gathered
from beam_vllm._tables.values.typed_values import is_blank

Position = tuple[int, int]


class Settled(NamedTuple):
    """An input row, and the answer that a person gave it."""

    item: JobRow
    values: Json  # As a `Correction` has them.
    columns: Sequence[str]  # Those by which the person named the row.
    by_sample: bool
    is_for_equal_rows: bool  # Otherwise it is for this one of the rows that have those cells.
    place: str
    about: Json | None = None  # As a `Correction` has it.


class _Line(NamedTuple):
    """One row of the table."""

    place: str
    values: Json | None  # None if they cannot be read.
    cells: Json | None  # Those that it shares with the input. None unless it is settled.


class Review:
    """One table. Building it checks its answers, and matches its rows with the input's.

    Args:
        source: The table, and what messages call it.
        input_rows: If they are the whole input, every settled row must match one of them.

    Attributes:
        settled: The rows that the table settles.
        unmarked: What it has for its other rows, if it has marks. It is None where unreadable.
        has_marks: Whether it has a column of marks.
        has_answers: Whether it has this question's columns, as it need not for one of several.
    """

    def __init__(self, source: tuple[Any, str], question: Question, input_rows: InputRows) -> None:
        columns, form = input_rows.columns, question.form
        self._question, self._columns = question, columns
        header_has = [*form.names(columns).values(), "vote"]
        # The table may have only other questions' columns, or only those of a list's items.
        if form.is_open or question.is_one_of_several or question.exploded:
            header_has = [*columns]
        self._table = GivenTable(*source, one_of=header_has, flags=input_rows.read_settings)
        matched = [name for name in columns if name not in input_rows.changed_columns]
        self._shared = shared_columns(matched, self._table.columns)
        self._table = with_lists_gathered(self._table, form, question.settings.explode, columns)
        self._rows_for_each = input_rows.rows_for_each
        self.has_marks, self.has_answers = False, True
        self.settled: list[Settled] = []
        self.unmarked: dict[Position, Json | None] = {}
        if not self._table.columns:
            LOG.warning(f"{self._table.name} has no rows.")
            return
        if not self._shared:
            raise ConfigError(
                f"{self._table.name} has none of the input's columns, by which the rows of "
                f"{setting('corrections')} are matched. Keep at least one of {brief(matched)}."
            )
        self._find_columns(form)
        if not self.has_answers:
            return
        problems: list[str] = []
        search, groups = RowSearch(), dict[int, tuple[list[_Line], list[JobRow]]]()
        for line, rows in self._lines(search, problems):
            groups.setdefault(id(rows), ([], rows))[0].append(line)
        search.run(input_rows)
        for lines, rows in groups.values():
            problems += self._pair(lines, rows) if rows else ()
        lost = [one for lines, rows in groups.values() for one in lines if one.cells and not rows]
        if lost and input_rows.is_whole:
            reasons = why_unmatched([line.cells or {} for line in lost], input_rows)
            for line, reason in zip(lost, reasons, strict=True):
                problems.append(f"{line.place} matches no row of the input: {reason}")
        refuse_rows(self._table.name, problems)
        if lost:
            LOG.warning(
                f"{len(lost):,} settled rows of {self._table.name} match none of the rows that "
                "this run takes, so they are neither used nor kept."
            )
        elif not (self.settled or question.is_one_of_several):
            LOG.warning(f"No row of {self._table.name} has an answer.")

    def _find_columns(self, form: AnswerForm) -> None:
        table = self._table
        shared = [*shared_columns(self._columns, table.columns).values()]
        others = [name for name in table.columns if name not in shared]
        names = form.names(self._columns)
        self.has_marks = table.mark_column([*shared, *names.values()]) is not None
        found = {} if form.is_open else form.columns_in(others, names)
        self._is_settled = table.settled([*shared, *found.values()])

        def column_for(key: str) -> str | None:
            taken = [*self._columns, *names.values()]
            is_of_the_row = key == "sample" and self._question.is_one_of_several
            name = free_names([key], taken, "" if is_of_the_row else form.answer_column)[key]
            return (
                shared_columns([name], others).get(name)
                if key in self._question.columns.types
                else None
            )

        self._sample, self._vote = column_for("sample"), column_for("vote")
        if form.is_open:
            found = self._fields_of_a_program(others)
        self.has_answers = bool(found or self._vote)
        if not (self.has_answers or self._question.is_one_of_several):
            exploded = self._question.exploded
            keys = dict.fromkeys(map(key_of, form.paths))
            keys = exploded.types(keys) if exploded else keys
            needed = ", ".join(free_names(keys, self._columns, form.answer_column).values())
            raise ConfigError(
                f"{table.name} needs the answers in columns named as in the output: {needed}. "
                f"Beside the input's, its columns are {brief(others)}."
            )
        self._reader = AnswerReader(form, table, found, is_exact=self.has_marks)

    def _fields_of_a_program(self, others: Sequence[str]) -> dict[Path, str]:
        """Returns each column that is not otherwise ours as a field, as no schema names them."""
        prefix = self._question.form.answer_column
        ours = [self._sample, self._table.mark_column(self._shared.values())]
        if self._question.is_one_of_several:
            others = [name for name in others if name.startswith(f"{prefix}_")]
        fields = {name.removeprefix(f"{prefix}_" if prefix else ""): name for name in others}
        return {
            (field,): name
            for field, name in fields.items()
            if not (name in ours or is_output_column(name) or numbered("error", [field]))
        }

    def _lines(
        self, search: RowSearch, problems: list[str]
    ) -> Iterator[tuple[_Line, list[JobRow]]]:
        """Gives each row that says something, and the list that its input rows will be in."""
        for row in self._table.rows():
            is_filled = self._reader.has_answer(row) or not is_blank(row.get(self._vote or ""))
            if not (is_filled or self.has_marks):
                continue
            is_settled, place = self._is_settled(row), self._table.place_of(row)
            is_settled &= is_filled or not self._may_be_unanswered(row)
            cells = {name: row.get(theirs) for name, theirs in self._shared.items()}
            values: Json | None = {}
            try:
                values = self._values(row) if is_filled or is_settled else {}
                if is_settled:
                    self._question.checked_correction(values)
            except (ValueError, RowFault) as error:
                values = None
                problems += [f"{place}: {getattr(error, 'message', error)}"] * is_settled
            number = comparable(row.get(self._sample or ""))
            rows = search.rows_with(
                cells, int(number) if number.isdecimal() else None, with_cells=is_settled
            )
            yield _Line(place, values, cells if is_settled else None), rows

    def _may_be_unanswered(self, row: Row) -> bool:
        """Whether the question's empty cells may only show that it was skipped, or that it failed.

        A person who marks the row for its other answers then says nothing about this one.
        """
        kinds = (cell_text(row[name]) for name in numbered("error_kind", row))
        has_failed = any(kind not in ("", "unsure") for kind in kinds)
        return self._question.is_one_of_several and (has_failed or bool(self._question.needs))

    def _values(self, row: Row) -> Json:
        values = {"answer": self._reader.read(row)} if self._reader.columns else {}
        return values | ({"vote": cell_text(row.get(self._vote)) or None} if self._vote else {})

    def _spelling(self, cells: Json) -> tuple[str, ...]:
        return tuple(cell_text(cells.get(name)).strip() for name in self._shared)

    def _pair(self, lines: list[_Line], rows: list[JobRow]) -> Iterator[str]:
        """Settles the rows that share their cells with these lines, and gives any problems."""
        settled = [line for line in lines if line.cells and line.values is not None]
        places = (one.row.position for one in rows)
        count = len({(file, place // self._rows_for_each) for file, place in places})
        if settled and count > 1 and isinstance(self._table, GatheredTable):
            yield (
                f"{settled[0].place} could have the items of any of {count:,} rows of the input, "
                f"which have the same {', '.join(self._shared)}. Give both tables a column that "
                "tells them apart."
            )
            return
        differing = [
            one for one in settled if comparable(one.values) != comparable(settled[0].values)
        ]
        if settled and not differing and (len(rows) == 1 or all(line.cells for line in lines)):
            # The ids 1.1 and 1.10 compare equal, so a row that is spelled as in the table wins.
            spellings = {self._spelling(line.cells or {}) for line in settled}
            exact = [one for one in rows if self._spelling(one.row) in spellings] or rows
            line, is_for_all = settled[0], len(exact) == len(rows)
            by_sample = self._sample is not None or not is_for_all
            for item in exact:
                values, columns = line.values or {}, [*self._shared]
                self.settled.append(
                    Settled(item, values, columns, by_sample, is_for_all, line.place)
                )
        elif not settled or (self.has_marks and len(lines) == len(rows)):
            # In a copy of the output, equal rows stand in the input's order.
            for line, item in zip(lines, rows, strict=False):
                if line.cells:
                    one = Settled(item, line.values or {}, self._columns, True, False, line.place)
                    self.settled.append(one)
                elif line.values != {}:
                    self.unmarked[item.row.position] = line.values
        elif differing:
            yield from (f"{line.place} contradicts {settled[0].place}." for line in differing)
        else:
            yield (
                f"{settled[0].place} is marked, but not all the rows with the same "
                f"{', '.join(self._shared)}, and the input has {len(rows):,} of those. Mark them "
                "alike, or give both tables a column that tells them apart."
            )
