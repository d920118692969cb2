"""Writes records as an Excel workbook, which is where people review them."""

import datetime
import decimal
import itertools
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa

from beam_vllm._core import ConfigError, Record, is_answer_key, to_text
from beam_vllm._io._formats import as_table, encoded
from beam_vllm._io._stats import Stats

_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARS = 1_048_575, 16_384, 32_767
_EXCEL_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
_WIDTH = 20
_LABELS_SHEET = "Labels"


def check_xlsx_size(rows: int, columns: int = 0) -> None:
    if rows > _EXCEL_ROWS or columns > _EXCEL_COLUMNS:
        size = f"{rows:,} rows" if rows > _EXCEL_ROWS else f"{columns:,} columns"
        raise ConfigError(
            f"An Excel sheet holds {_EXCEL_ROWS:,} rows below its header and {_EXCEL_COLUMNS:,} "
            f"columns, and this output has {size}. Write .csv or .parquet instead."
        )


def continued(name: str, part: int) -> str:
    """The column that holds a later part of text that is too long for one Excel cell."""
    return f"{name} (continued {part})" if part > 1 else name


def write_xlsx(
    file: IO[bytes], records: Iterable[Record], stats: Stats, labels: Mapping[str, Sequence[Any]]
) -> None:
    """Writes one sheet. `labels` has what each added column may hold, by the column's key."""
    import xlsxwriter

    names, rows = as_table(records, stats)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as held:
        # The header must be written first, and depends on the longest cells.
        widths, count = [1] * len(names), 0
        for row in rows:
            pickle.dump(cells := list(map(_excel_cells, row)), held)
            widths, count = list(map(max, widths, map(len, cells))), count + 1
        check_xlsx_size(count, sum(widths))
        held.seek(0)
        header = [
            [continued(name, part + 1) for part in range(width)]
            for name, width in zip(names, widths, strict=True)
        ]
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": folder}
        # In a file that cannot seek, a zip gets a rarer layout, which not every program reads.
        book = xlsxwriter.Workbook(
            path := os.path.join(folder, "book.xlsx"), options | {"remove_timezone": True}
        )
        formats = {t: book.add_format({"num_format": form}) for t, form in _EXCEL_FORMATS.items()}
        sheet = book.add_worksheet()
        last = max(sum(widths) - 1, 0)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, count, last)
        sheet.set_column(0, last, _WIDTH)
        places = dict(zip(names, itertools.accumulate([0, *widths]), strict=False))
        columns = {key: places[name] for key, name in stats.added_names().items()}
        _prepare_for_typing(book, sheet, columns, stats.layout.types, labels, count)
        for number in range(count + 1):
            column = 0
            for parts, width in zip(pickle.load(held) if number else header, widths, strict=True):
                for place, value in enumerate(parts, column):
                    write = sheet.write_string if isinstance(value, str) else sheet.write
                    write(number, place, value, formats.get(type(value)))
                column += width
        book.close()
        with open(path, "rb") as written:
            shutil.copyfileobj(written, file)


def _prepare_for_typing(
    book: Any,
    sheet: Any,
    columns: Mapping[str, int],
    types: Mapping[str, pa.DataType],
    labels: Mapping[str, Sequence[Any]],
    rows: int,
) -> None:
    """Offers each answer's labels in its cells, and keeps typed text such as 02134 as text."""
    from xlsxwriter.utility import xl_range_abs

    as_text = book.add_format({"num_format": "@"})
    for key, place in columns.items():
        if is_answer_key(key) and types.get(key) == pa.string():
            sheet.set_column(place, place, _WIDTH, as_text)
    if not (offered := [key for key in labels if key in columns and rows]):
        return
    # A list that is written into the rule itself may have only 255 characters, and no comma.
    lists = book.add_worksheet(_LABELS_SHEET)
    lists.hide()
    start = 0
    for key in offered:
        for row, label in enumerate(labels[key], start):
            lists.write_string(row, 0, encoded(to_text(label)).decode())
        source = f"={_LABELS_SHEET}!{xl_range_abs(start, 0, start + len(labels[key]) - 1, 0)}"
        # A cell for a list takes several labels, so there the spreadsheet must allow other text.
        is_list = key in types and pa.types.is_list(types[key])
        rule = {"validate": "list", "source": source, "show_error": not is_list}
        sheet.data_validation(1, columns[key], rows, columns[key], rule)
        start += len(labels[key])


def _excel_cells(value: Any) -> list[Any]:
    """The value, if Excel can hold it, or else its text in as many cells as that takes."""
    if isinstance(value, float) and value != value:
        return []
    if type(value) in _EXCEL_FORMATS and 1900 < getattr(value, "year", 2000) < 9999:
        is_zoned = isinstance(value, datetime.datetime) and value.tzinfo
        return [value.astimezone(datetime.UTC) if is_zoned else value]
    if type(value) in (bool, int, float, decimal.Decimal) and _is_excel_number(value):
        return [value]
    text = encoded(to_text(value)).decode()
    size = _EXCEL_CHARS // (2 if max(text, default="") > "\uffff" else 1)  # It counts in UTF-16.
    return [text[start : start + size] for start in range(0, len(text), size)]


def _is_excel_number(value: Any) -> bool:
    """Excel keeps 15 digits, which would change a long id or an exact amount."""
    number = decimal.Decimal(value)
    is_exact = isinstance(value, float) or number == decimal.Decimal(f"{number:.15g}")
    return number.is_finite() and is_exact and abs(number) < 1e308
