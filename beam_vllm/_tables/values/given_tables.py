"""Tables that a person gives beside the input, and which of their rows the person has settled.

Corrections, examples and gold all follow one rule. If a table has a column of marks, only its
marked rows count. A copy of an output must have such rows, since the rest hold the model's answers.
In any other table, every row counts.
"""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from beam_vllm._core import (
    CONFIRMED,
    IO_LOG,
    ConfigError,
    Failure,
    InputError,
    Row,
    brief,
    cell_text,
    columns_like,
    find_files,
    fold,
    plain,
    setting,
    unused_name,
    without_advice,
)
from beam_vllm._io import ReadSettings, dialect_of, format_of, read_file, unguarded
from beam_vllm._tables.values.frames import is_frame, rows_of

_MARKS = ("x", "yes", "y", "true", "1", "ok", "✓", "✔", "✅", "☑", "☒")
_NO_MARKS = ("", "no", "n", "false", "0", "-", "☐")
_OUTPUT_COLUMN = re.compile(
    r"(?i)(.+_)?(finish_reason|(prompt|completion)_tokens|confidence|answered_by|error_kind)(_\d+)?"
)
# For each setting by which an input is read, the change to a file that makes the setting needless.
_FIXES = {
    "encoding": "Excel's plain CSV is usually cp1252. Save it as UTF-8, or as a workbook.",
    "header_line": "Make the columns' names its first row.",
    "sheet": "Save the sheet that you mean as a file of its own.",
    "delimiter": "Save it as a workbook.",
    "quoting": "Save it as a workbook.",
    "input_format": "Save it as a table, such as .csv, .xlsx or .jsonl.",
}
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]\d{1,3})?")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*")
_TIME = re.compile(r"(\d\d:\d\d:\d\d)(\.0+)?(Z|[-+]\d\d:\d\d)?")
_FLOAT_DIGITS = decimal.Context(prec=14)  # A workbook keeps 15, and may round the last.
_MOST_PROBLEMS_SHOWN = 10
_CHUNK_ROWS = 10_000
_Result = TypeVar("_Result")


@dataclasses.dataclass
class GivenSettings(ReadSettings):
    """For a file that is not the input. Any column of `one_of` shows its header and its sheet."""

    one_of: tuple[str, ...] = ()
    noted: set[str] = dataclasses.field(default_factory=set)

    def note(self, level: int, what: str, name: str) -> None:
        """Logs it once for all passes, and names no setting, since those are the input's."""
        if what not in self.noted:
            self.noted.add(what)
            IO_LOG.log(level, f"{what}.")

    def finds_columns_in(self, names: Iterable[str]) -> bool:
        names = list(names)
        if self.columns or not self.one_of:
            return super().finds_columns_in(names)
        return not set(map(fold, names)).isdisjoint(map(fold, self.one_of))


class GivenTable:
    """A path, a glob, a DataFrame or a list of dicts. Its rows are read anew for each pass.

    Args:
        name: What messages call a table that is not a file.
        all_of: Columns that it must have, by which its header and its sheet are found.
        one_of: Columns of which it has at least one. They serve the same end.
        flags: Those by which the input is read. They serve a file that cannot be read without.

    Attributes:
        shapes: How many rows have each set of columns.
        has_semicolons: Whether those separate its cells, as they do where a comma marks decimals.
    """

    def __init__(
        self,
        source: Any,
        name: str,
        all_of: Sequence[str] = (),
        one_of: Sequence[str] = (),
        flags: ReadSettings | None = None,
    ) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self.name = os.fspath(source) if is_path else name
        self.files = find_files([self.name]) if is_path else []
        self._source = list(source) if isinstance(source, Iterator) else source
        self._settings: ReadSettings = GivenSettings(columns=(*all_of,), one_of=(*one_of,))
        self.shapes = read_as_given(self._count_shapes, self._settings, flags)
        self.columns = list(dict.fromkeys(name for shape in self.shapes for name in shape))
        dialects = (dialect_of(path, self._settings) for path in self.files)
        self.has_semicolons = any(one and one.delimiter == ";" for one in dialects)

    def _count_shapes(self, settings: ReadSettings) -> collections.Counter[tuple[str, ...]]:
        self._settings = settings
        return collections.Counter(map(tuple, self.rows()))

    def rows(self) -> Iterator[Row]:
        """Gives the rows. Those in memory have no `file`, and their number as their `line`."""
        for path in self.files:
            yield from self._rows_of_file(path)
        for number, row in enumerate(() if self.files else self._rows_in_memory(), 1):
            row.line = number
            yield row

    def _rows_in_memory(self) -> Iterator[Row]:
        if not (isinstance(self._source, list) or hasattr(self._source, "columns")):
            yield from (item.row for item in rows_of(self._source, self.name))
            return
        rows = getattr(self._source, "iloc", self._source)
        for start in range(0, len(self._source), _CHUNK_ROWS):
            yield from (item.row for item in rows_of(rows[start : start + _CHUNK_ROWS], self.name))

    def _rows_of_file(self, path: str) -> Iterator[Row]:
        # Once a spreadsheet has saved our CSV, its formula guards look like part of the text.
        dialect = dialect_of(path, self._settings)
        is_workbook = format_of(path, self._settings) == "workbook"
        may_have_guards = is_workbook or (dialect and not dialect.is_ours)
        for item in read_file(path, self._settings):
            if isinstance(item, Failure):
                raise InputError(f"{item.message}.")
            for name, cell in item.items() if may_have_guards else ():
                if isinstance(cell, str) and cell.startswith("'"):
                    item[name] = unguarded(cell)
            yield item

    def place_of(self, row: Row) -> str:
        return f"{row.file}, line {row.line}" if row.file else f"{self.name}, row {row.line}"

    def mark_column(self, others: Iterable[str]) -> str | None:
        """Returns the column of marks, if there is one. `others` are known to be something else."""
        others = list(others)
        found = [one for one in numbered(CONFIRMED, self.columns) if not columns_like(one, others)]
        return found[-1] if found else None

    def has_marks(self, others: Iterable[str]) -> bool:
        column = self.mark_column(others)
        return any(_mark(row, column) in _MARKS for row in (self.rows() if column else ()))

    def settled(self, others: Iterable[str], advice: str = "") -> Callable[[Row], bool]:
        """Returns what tells whether a person has settled a row.

        Raises ConfigError if a mark is unclear, or if a copy of an output has none.

        Args:
            others: The columns of the input and of the answer, which say nothing about that.
            advice: Another way out for a table that is refused.
        """
        others = list(others)
        column = self.mark_column(others)
        is_copy = any(is_output_column(n) and not columns_like(n, others) for n in self.columns)
        if not (column or is_copy):
            return lambda _: True

        problems, count, files_with_marks = [], 0, dict[str, bool]()
        for row in self.rows() if column else ():
            has_column = column in row or bool(columns_like(column or "", row))
            files_with_marks[row.file] = files_with_marks.get(row.file) or has_column
            count += (mark := _mark(row, column)) in _MARKS
            if mark not in (*_MARKS, *_NO_MARKS):
                problems.append(
                    f"{self.place_of(row)}: {brief(mark)} in {column!r} is not a clear mark. "
                    "Write x, or leave the cell empty."
                )
        refuse_rows(self.name, problems)
        for path in (path for path, has_column in files_with_marks.items() if not has_column):
            raise ConfigError(
                f"{path} has no column {column!r}, unlike other files of {self.name}. Give it as a "
                "table of its own."
            )
        if not count:
            name = column or unused_name(CONFIRMED, [*others, *self.columns])
            raise ConfigError(
                f"No row of {self.name} is marked, so its answers may all be the model's. Put an x "
                f"in {'its' if column else 'a new'} column {name!r} beside each row that you "
                f"have checked or changed. {advice}".rstrip()
            )
        return lambda row: _mark(row, column) in _MARKS


def _mark(row: Row, column: str | None) -> str:
    """Returns a row's mark. A person may have added a column `Confirmed` beside ours."""
    cells = (row[name] for name in row if column and fold(name) == fold(column))
    marks = (comparable(cell).casefold().removesuffix("\ufe0f") for cell in cells)
    return next(filter(None, marks), "")


def read_as_given(
    read: Callable[[ReadSettings], _Result], settings: ReadSettings, flags: ReadSettings | None
) -> _Result:
    """Calls `read` for a file that is not the input, and gives its errors advice that works.

    The input's flags need not suit the file, so each is used only where the file asks for it.
    """
    try:
        return read(settings)
    except InputError as error:
        if (name := error.setting or "") not in _FIXES:
            raise
        if (given := getattr(flags, name, None)) not in (None, getattr(settings, name)):
            return read_as_given(read, dataclasses.replace(settings, **{name: given}), flags)
        message = f"{without_advice(error.args[0])} {_FIXES[name]}"
        if flags and name != "input_format":
            message += f" Or set {setting(name)}, if that suits the input too."
        raise InputError(message) from None


def tables_in(given: Any, name: str) -> list[tuple[Any, str]]:
    """Returns each table that the setting `name` gives, and what to call it if it is no file."""
    if isinstance(given, os.PathLike):
        return [(os.fspath(given), name)]
    if not (isinstance(given, list | tuple) and given and all(map(_is_table, given))):
        return [(given, name)]
    return [table for n, one in enumerate(given, 1) for table in tables_in(one, f"{name} {n}")]


def _is_table(value: Any) -> bool:
    is_in_memory = isinstance(value, list) or is_frame(value) or hasattr(value, "column_names")
    return is_in_memory or isinstance(value, str | os.PathLike)


def refuse_rows(name: str, problems: Sequence[str]) -> None:
    """Raises one error that names all the problems, or the first of many."""
    if problems := list(dict.fromkeys(problems)):
        more = len(problems) - _MOST_PROBLEMS_SHOWN
        lines = [*problems[:_MOST_PROBLEMS_SHOWN], *([f"And {more:,} more."] if more > 0 else [])]
        raise ConfigError("\n  - ".join([f"Correct or remove these rows of {name}:", *lines]))


def is_output_column(name: str) -> bool:
    """Whether a column is one that we add beside an answer, such as its token count."""
    return bool(_OUTPUT_COLUMN.fullmatch(name))


def numbered(name: str, columns: Iterable[str]) -> list[str]:
    """Returns the columns `name`, `name_2` and so on, which ours become where a name is taken."""
    columns = list(columns)
    names = [name, *(f"{name}_{number}" for number in range(2, 10))]
    return [found[0] for one in names if (found := columns_like(one, columns))]


def shared_columns(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Returns each of our columns that the other table has too, with its name there."""
    theirs = list(theirs)
    return {name: found[0] for name in ours if len(found := columns_like(name, theirs)) == 1}


def comparable(cell: Any) -> str:
    """Returns one text for a value, whichever format held it. `007` stays apart from `7`."""
    match cell := plain(cell):
        case list():
            return json.dumps(list(map(comparable, cell))) if cell else ""
        case Mapping():
            items = {str(name): comparable(item) for name, item in cell.items()}
            filled = {name: item for name, item in items.items() if item}
            return json.dumps(filled, sort_keys=True) if filled else ""
    text = without_guards(cell_text(cell)).strip().replace("\r\n", "\n").replace("\xa0", " ")
    if _NUMBER.fullmatch(text):
        number = decimal.Decimal(text)
        if number == number.to_integral_value() and number.adjusted() < 40:
            return str(int(number))
        return str(number.normalize(_FLOAT_DIGITS))
    with contextlib.suppress(ValueError, OverflowError, RecursionError):
        if text.startswith(("[", "{")):
            return comparable(json.loads(text))
        if _MOMENT.fullmatch(text):
            moment = datetime.datetime.fromisoformat(text)
            moment = moment.astimezone(datetime.UTC) if moment.tzinfo else moment
            return moment.replace(tzinfo=None, microsecond=0).isoformat().removesuffix("T00:00:00")
    if time := _TIME.fullmatch(text):
        return time[1]
    return text.lower() if text in ("TRUE", "FALSE", "True", "False") else text


def without_leading_zeros(cell: Any) -> str:
    """Like `comparable`, but as a spreadsheet that opens a CSV leaves `007`."""
    return re.sub(r"^0+(?=\d+$)", "", comparable(cell))


def without_guards(text: str) -> str:
    """Takes off all formula guards, so that a text compares equal with one or without."""
    return text.lstrip("'") if unguarded(text) != text else text
