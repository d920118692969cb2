"""Reads one sheet of an Excel or OpenDocument workbook. Cells keep their types."""

import collections
import dataclasses
import datetime
import functools
import io
import itertools
import logging
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from beam_vllm._core import Failure, InputError, Row, columns_like, setting, to_text
from beam_vllm._io._header import SAMPLE_ROWS, TableLine, column_names, find_header, unclear_header
from beam_vllm._io._input import ReadSettings, open_input
from beam_vllm._io._xlsx import continued

# calamine holds a whole sheet in memory, with its empty cells.
MAX_WORKBOOK_BYTES = 250_000_000
MAX_SHEET_CELLS = 20_000_000

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class BadCell(str):
    """The text of an error, or of a formula with no result. No prompt may be made from it."""

    problem: str


@dataclasses.dataclass
class _Survey:
    """What calamine does not say about a sheet. Rows and columns count from 0."""

    rows: int = 0
    columns: int = 0
    bad: dict[int, dict[int, BadCell]] = dataclasses.field(default_factory=dict)
    merged: list[tuple[int, int, int]] = dataclasses.field(
        default_factory=list
    )  # Top, end, column.

    def reach(self, rows: int, columns: int) -> None:
        """A tiny file with one far cell would exhaust memory, and calamine would abort."""
        self.rows, self.columns = max(self.rows, rows), max(self.columns, columns)
        if self.rows * self.columns > MAX_SHEET_CELLS:
            raise OverflowError(f"{self.rows:,} rows and {self.columns:,} columns")

    def add_bad(self, row: int, column: int, text: str, is_error: bool) -> None:
        from xlsxwriter.utility import xl_rowcol_to_cell

        cell = self.bad.setdefault(row, {})[column] = BadCell(text)
        cell.problem = f"cell {xl_rowcol_to_cell(row, column)} " + (
            f"holds the error {text}; correct it"
            if is_error
            else "is a formula with no saved result; open the workbook and save it again"
        )


def read_workbook(path: str, settings: ReadSettings) -> Iterator[Row | Failure]:
    try:
        with open_input(path) as stream:
            surveys = _survey(path, data := stream.read(MAX_WORKBOOK_BYTES + 1))
        sheet = _choose_sheet(path, CalamineWorkbook.from_filelike(io.BytesIO(data)), settings)
    except OverflowError as error:
        raise InputError(
            f"A sheet of {path} reaches {error}, past the limit of {MAX_SHEET_CELLS:,} cells. "
            "Delete its stray cells, or save it as CSV."
        ) from None
    except InputError:
        raise
    except (CalamineError, SyntaxError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV, with "
            "no password."
        ) from error
    if sheet is not None:
        yield from _read_sheet(path, sheet, surveys[sheet.name], settings)


def _survey(path: str, data: bytes) -> dict[str, _Survey]:
    is_zip = data.startswith(b"PK") and len(data) <= MAX_WORKBOOK_BYTES
    archive = zipfile.ZipFile(io.BytesIO(data)) if is_zip else None
    size = sum(part.file_size for part in archive.infolist()) if archive else len(data)
    if size > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{path} unpacks to more than a workbook's limit of {MAX_WORKBOOK_BYTES:,} bytes. "
            "Save the sheet as CSV, which has no limit."
        )
    surveys: dict[str, _Survey] = collections.defaultdict(_Survey)
    if archive and "xl/workbook.xml" in archive.namelist():
        _survey_xlsx(archive, surveys)
    elif archive and "content.xml" in archive.namelist():
        _survey_ods(archive, surveys)
    elif data.startswith(b"\xd0\xcf\x11\xe0"):
        _survey_xls(data, surveys)
    return surveys


def _elements(archive: zipfile.ZipFile, part: str, tag: str) -> Iterator[Any]:
    from lxml import etree

    for _, element in etree.iterparse(archive.open(part), tag=tag, resolve_entities=False):
        yield element
        element.clear()


def _survey_xlsx(archive: zipfile.ZipFile, surveys: dict[str, _Survey]) -> None:
    from xlsxwriter.utility import xl_cell_to_rowcol

    column_of = functools.cache(lambda letters: xl_cell_to_rowcol(f"{letters}1")[1])
    links = _elements(archive, "xl/_rels/workbook.xml.rels", "{*}Relationship")
    parts = {link.get("Id"): posixpath.join("/xl", link.get("Target"))[1:] for link in links}
    for sheet in _elements(archive, "xl/workbook.xml", "{*}sheet"):
        survey, row = surveys[sheet.get("name")], -1
        link = next((value for name, value in sheet.items() if name.endswith("}id")), None)
        for cells in _elements(archive, parts[link], "{*}row") if link else ():
            row, column = int(cells.get("r", row + 2)) - 1, -1
            for cell in cells:
                letters = (place := cell.get("r", "")).rstrip("0123456789")
                column = column_of(letters) if place else column + 1
                row = int(place[len(letters) :]) - 1 if place else row
                if not len(cell):
                    continue
                if row >= survey.rows or column >= survey.columns:
                    survey.reach(row + 1, column + 1)
                if (kind := cell.get("t")) == "e":
                    survey.add_bad(row, column, cell.findtext("{*}v") or "#N/A", True)
                elif cell[0].tag.endswith("}f") and not (
                    cell.findtext("{*}v") or (len(cell) > 1 and kind in ("str", "inlineStr"))
                ):
                    survey.add_bad(row, column, f"={cell[0].text or ''}", False)


def _survey_ods(archive: zipfile.ZipFile, surveys: dict[str, _Survey]) -> None:
    ends: collections.Counter[str] = collections.Counter()
    for cells in _elements(archive, "content.xml", f"{_TABLE}table-row"):
        name = next((t.get(f"{_TABLE}name") for t in cells.iterancestors(f"{_TABLE}table")), "")
        survey, top, end = surveys[name], ends[name], 0
        ends[name] += int(cells.get(f"{_TABLE}number-rows-repeated", 1))
        for cell in cells:
            left, end = end, end + int(cell.get(f"{_TABLE}number-columns-repeated", 1))
            kinds = [kind for key, kind in cell.items() if key.endswith("}value-type")]
            formula = cell.get(f"{_TABLE}formula")
            if not (kinds or formula or len(cell) or any("value" in key for key in cell.attrib)):
                continue
            survey.reach(ends[name], end)
            if (span := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
                survey.merged.append((top, top + span, left))
            if (is_error := "error" in kinds) or (formula and not kinds and not len(cell)):
                text = "".join(cell.itertext()).strip() or formula or "#N/A"
                for row, column in itertools.product(range(top, ends[name]), range(left, end)):
                    survey.add_bad(row, column, text, is_error)


def _survey_xls(data: bytes, surveys: dict[str, _Survey]) -> None:
    import xlrd

    try:
        book = xlrd.open_workbook(file_contents=data, logfile=io.StringIO(), ragged_rows=True)
    except Exception as error:  # A damaged file can raise any kind.
        raise ValueError(error) from error
    for sheet in book:
        for row, cells in enumerate(sheet):
            for column, cell in enumerate(cells):
                if cell.ctype == xlrd.XL_CELL_ERROR:
                    text = xlrd.error_text_from_code.get(cell.value, "#N/A")
                    surveys[sheet.name].add_bad(row, column, text, True)


def _choose_sheet(
    path: str, book: CalamineWorkbook, settings: ReadSettings
) -> CalamineSheet | None:
    """The sheet that was asked for, or else the only one that could be meant."""
    names = book.sheet_names
    if settings.sheet is not None:
        numbered = [name for n, name in enumerate(names, 1) if str(n) == str(settings.sheet)]
        named = columns_like(settings.sheet, names) if isinstance(settings.sheet, str) else []
        if len(found := named or numbered) != 1:
            raise _ask_for_sheet(f"{path} has no sheet {settings.sheet!r}.", names)
        return book.get_sheet_by_name(found[0])

    def has_columns(record: TableLine) -> bool:
        return settings.finds_columns_in(record.cells)

    visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    filled = [sheet for sheet in map(book.get_sheet_by_name, visible) if sheet.height]
    wanted = [s for s in filled if any(map(has_columns, _sample(s, _Survey(), settings)))]
    # Beside a table, a sheet of one column is taken for notes.
    likely = wanted or [sheet for sheet in filled if sheet.width > 1] or filled
    if len(likely) > 1:
        raise _ask_for_sheet(f"{path} has several tables.", [sheet.name for sheet in likely])
    if len(filled) > 1:
        settings.note(logging.WARNING, f"Only sheet {likely[0].name!r} of {path} is read", "sheet")
    return likely[0] if likely else None


def _ask_for_sheet(problem: str, names: list[str]) -> InputError:
    return InputError(f"{problem} Set {setting('sheet')} to one of {', '.join(map(repr, names))}.")


def _rows(sheet: CalamineSheet, survey: _Survey) -> Iterator[tuple[int, list[Any]]]:
    """The rows that are not blank, numbered as in the sheet."""
    # calamine leaves out formulas with no result that lie at the edge of the table.
    start, places = (sheet.start or (0, 0))[1], {n for bad in survey.bad.values() for n in bad}
    left = min([start, *places])
    margin, width = start - left, max([start + sheet.width, *(n + 1 for n in places)]) - left
    tops = collections.defaultdict(list)
    ranges = ((a[0], b[0] + 1, a[1]) for a, b in sheet.merged_cell_ranges or ())
    for top, end, column in (*survey.merged, *ranges):
        tops[top].append((end, column - left))
    merged: list[tuple[int, int, Any]] = []
    every = itertools.zip_longest(sheet.iter_rows(), range(max(survey.bad, default=-1) + 1))
    for row, (found, _) in enumerate(every):
        cells = [*[None] * margin, *map(_plain, found or ())]
        cells += [None] * (width - len(cells))
        for column, cell in survey.bad.get(row, {}).items():
            cells[column - left] = cell
        merged = [one for one in merged if row < one[0]]
        merged += [(end, n, cells[n]) for end, n in tops.get(row, ()) if 0 <= n < width]
        if any(cell is not None and str(cell).strip() for cell in cells):
            for _, n, value in merged:
                cells[n] = value
            yield row + 1, cells


def _plain(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)
    return None if cell == "" else cell


def _to_record(number: int, cells: list[Any]) -> TableLine:
    texts = ["" if cell is None else str(cell) for cell in cells]
    return TableLine(number, texts, ",".join(texts).replace("\n", " ") + "\n")


def _sample(sheet: CalamineSheet, survey: _Survey, settings: ReadSettings) -> list[TableLine]:
    rows = itertools.islice(_rows(sheet, survey), (settings.header_line or 0) + SAMPLE_ROWS)
    return [_to_record(number, cells) for number, cells in rows]


def _read_sheet(
    path: str, sheet: CalamineSheet, survey: _Survey, settings: ReadSettings
) -> Iterator[Row]:
    if not (sample := _sample(sheet, survey, settings)):
        return
    header, is_clear = find_header(sample, settings)
    if not is_clear:
        raise unclear_header(path, header, settings)
    widest, timed = header, set()
    for number, cells in _rows(sheet, survey):
        if number > header.line:
            timed |= {n for n, cell in enumerate(cells) if isinstance(cell, datetime.datetime)}
            if any(cell is not None for cell in cells[widest.width :]):
                widest = _to_record(number, cells)
    names = column_names(path, header, [*sample, widest], settings)
    parts = {
        name: later
        for name in names
        if (later := [*itertools.takewhile(names.__contains__, _later_parts(name))])
    }
    for number, cells in _rows(sheet, survey):
        if number > header.line:
            # calamine gives a date for midnight, also in a column whose other cells have times.
            for n in timed:
                if type(cells[n]) is datetime.date:
                    cells[n] = datetime.datetime.combine(cells[n], datetime.time())
            row = Row(zip(names, cells, strict=False), path, number)
            for name, later in parts.items():
                if rest := "".join(to_text(row.pop(part)) for part in later):
                    row[name] = to_text(row[name]) + rest
            yield row


def _later_parts(name: str) -> Iterator[str]:
    return (continued(name, part) for part in itertools.count(2))
