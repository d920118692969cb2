"""What Spark, pandas and spreadsheets export, and our own outputs as the next job's input."""

import csv
import datetime
import decimal
import io
import json
import pathlib
import random

import apache_beam as beam
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlwt

from beam_vllm import ConfigError
from beam_vllm._core import Layout, Record
from beam_vllm._io import ReadSettings, Stats, _formats, _xlsx, read_file
from beam_vllm._tables.values.schema_types import arrow_type, conform
from beam_vllm.io import ReadRows, WriteRows
from tests.io.test_read_rows import read
from tests.io.test_read_sources import ods_of, save
from tests.io.test_write_rows import row, write


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(name, content=None, **settings):
    save({} if content is None else {name: content})
    return list(read_file(name, ReadSettings(**settings)))


def written(name, write_format, rows, *arguments):
    records = [Record((0, n), cells, {}) for n, cells in enumerate(rows)]
    with open(name, "wb") as file:
        write_format(file, records, stats := Stats.of(records, Layout()), *arguments)
    return stats


def test_partitions_are_columns_and_markers_are_skipped():
    frame = pd.DataFrame({"n": [1, 2, 3], "shop": ["007", "a/b c", None], "year": 2024})
    frame.to_parquet("t", partition_cols=["year", "shop"])
    save(dict.fromkeys(["t/_SUCCESS", "t/_common_metadata", "t/_temporary/0/a.parquet"], ""))
    expected = frame.assign(year="2024").to_dict("records")
    for pattern in ("t", "t/**"):
        assert sorted(read(pattern)[0], key=lambda row: row["n"]) == expected


@pytest.mark.parametrize(
    "kind, log, data",
    [
        ("Delta", "_delta_log/0.json", "a.parquet"),
        ("Delta", "_delta_log/0.json", "day=1/a.parquet"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=1/a.parquet"),
    ],
)
def test_a_table_with_a_log_is_refused_by_name(bucket, kind, log, data):
    for name in save({f"t/{log}": "{}", f"t/{data}": "x"}):
        bucket.write(name, b"x")
    for pattern in ("t", "t/**/*.parquet", f"t/{data}", bucket.url(f"t/{data}")):
        with pytest.raises(ConfigError, match=f"{kind} table"):
            read(pattern)


@pytest.mark.parametrize("delimiter", ",\t")
def test_backslash_escapes_are_read_by_the_setting_that_the_error_names(delimiter):
    content = 'n;x\n1;C:\\temp\n2;"a 9\\" pan; hot"\n3;"\\"Hi\\"\n\\\\"\n'.replace(";", delimiter)
    with pytest.raises(ConfigError, match=r'line 3: .*quoting="backslash"'):
        rows_of("a.csv", content)
    cells = [row["x"] for row in rows_of("a.csv", quoting="backslash")]
    assert cells == ["C:\\temp", f'a 9" pan{delimiter} hot', '"Hi"\n\\']


def test_stray_quotes_join_no_rows_when_a_space_follows_each_comma():
    with pytest.raises(ConfigError, match=r"line 2: .*quoting"):
        rows_of("a.csv", 'n, x\n1, "Tall\n2, Short\n3, It is 9"\n4, Fine\n')
    assert len(rows_of("a.csv", quoting="none")) == 4


def test_json_rows_are_found_under_the_only_key_that_has_their_columns():
    rows = [{"q": "Why?"}, {"q": "How?"}]
    whole = {"authors": [{"name": "Ann"}], "data": {"items": rows}}
    assert rows_of("a.json", json.dumps(whole, indent=1), columns=("q",)) == rows
    assert rows_of("a.json", columns=("data.items",)) == [whole]
    with pytest.raises(ConfigError, match="train, test"):
        rows_of("a.json", json.dumps({"train": rows, "test": rows}), columns=("q",))


@pytest.mark.parametrize(
    "content, columns, line",
    [
        ("n,x\n1,a\n\nn,x,y\n2,b,c\n", ("x",), 4),
        ("n,x\n1,a\n\nn,x,y\n2,b,c\n", ("y",), 4),
        ("# of items,x\n1,a\nn,y\n2,b\n", ("y",), 3),
        ("Stock in May\nn,x\n1,a\n", (), 2),
        ("1,Good kettle\n2,Bad\n", (), 1),
        ("1,Good kettle\n2,Bad\n", ("x",), 1),
    ],
)
def test_no_line_that_could_be_a_row_is_skipped(content, columns, line):
    with pytest.raises(ConfigError, match=f"line {line} of a.csv.*header_line=0"):
        rows_of("a.csv", content, columns=columns)


@pytest.mark.parametrize("name", ["# of items", "// path", "Number of items that were sold"])
def test_an_unusual_name_is_still_a_header(name):
    assert rows_of("a.csv", f"{name},x\n1,a\n2,b\n") == [
        {name: "1", "x": "a"},
        {name: "2", "x": "b"},
    ]


def _merged_xlsx():
    book = openpyxl.Workbook()
    for cells in [
        ["item", "x"],
        ["Pan", "a"],
        [None, "b"],
        ["#N/A", "c"],
        ["Pot", "=1+1"],
        ["=A2"],
    ]:
        book.active.append(cells)
    book.active.merge_cells("A2:A3")
    book.save(data := io.BytesIO())
    return data.getvalue()


def _merged_ods():
    def cell(text, more=""):
        return (
            f'<table:table-cell office:value-type="string" {more}>'
            f"<text:p>{text}</text:p></table:table-cell>"
        )

    rows = [
        cell("item") + cell("x"),
        cell("Pan", 'table:number-rows-spanned="2"') + cell("a"),
        "<table:covered-table-cell/>" + cell("b"),
        cell("#N/A", 'calcext:value-type="error"') + cell("c"),
        cell("Pot") + '<table:table-cell table:formula="=1+1"/>',
        '<table:table-cell table:formula="=A2"/>',
    ]
    return ods_of("".join(f"<table:table-row>{row}</table:table-row>" for row in rows))


@pytest.mark.parametrize("name, make", [("a.xlsx", _merged_xlsx), ("a.ods", _merged_ods)])
def test_merged_cells_fill_their_rows_and_bad_cells_know_their_place(name, make):
    rows, _ = read(save({name: make()}))
    assert [list(row.values()) for row in rows] == [
        ["Pan", "a"],
        ["Pan", "b"],
        ["#N/A", "c"],
        ["Pot", "=1+1"],
        ["=A2", None],
    ]
    problems = [cell.problem for row in rows for cell in row.values() if hasattr(cell, "problem")]
    assert [problem.split()[1] for problem in problems] == ["A4", "B5", "A6"]


def test_an_old_workbook_has_merged_and_bad_cells_too():
    book = xlwt.Workbook()
    sheet = book.add_sheet("Sheet1")
    for place, cell in enumerate("xabc"):
        sheet.write(place, 1, cell)
    sheet.write(0, 0, "item")
    sheet.write_merge(1, 2, 0, 0, "Pan")
    sheet.row(3).set_cell_error(0, "#DIV/0!")
    book.save(data := io.BytesIO())
    rows, _ = read(save({"a.xls": data.getvalue()}))
    assert [list(row.values()) for row in rows] == [["Pan", "a"], ["Pan", "b"], ["#DIV/0!", "c"]]
    assert "A4" in rows[2]["item"].problem


@pytest.mark.parametrize("name, delimiter", [("a.csv", ","), ("a.tsv", "\t")])
def test_our_own_table_reads_back_as_it_was_written(name, delimiter):
    pieces = [*"'=+-@\",\t\n\r\\ 5é", "\r\n", '\\"', "1,a\n2,b\n3,c\n", "```"]
    pick = random.Random(0).choices
    rows = [
        {"=n": str(n), "x": "".join(pick(pieces, k=n % 5)), "y": "".join(pick(pieces, k=3))}
        for n in range(3000)
    ]
    stats = written(name, _formats.write_csv, rows, delimiter, True)
    assert rows_of(name) == rows
    with open(name, encoding="utf-8-sig", newline="") as file:
        cells = [cell for cells in csv.reader(file, delimiter=delimiter) for cell in cells]
    plain = [*rows[0], *(cell for row in rows for cell in row.values())]
    assert stats.totals["guarded"] == sum(a != b for a, b in zip(cells, plain, strict=True)) > 0

    stats = written(name, _formats.write_csv, rows, delimiter, False)
    assert rows_of(name, header_line=1, quoting="standard") == rows
    assert not stats.totals["guarded"]


@pytest.mark.parametrize("names", [["x"], ["x", "a,b"], ["a,b", "x"], ["x", "y", "a,b"]])
@pytest.mark.parametrize("texts", [["=1"], ["- a,\n- b"], ["a, b" * 500] * 60 + ["'=1", "@a"]])
def test_our_own_table_loses_its_guard_even_if_its_header_is_quoted(names, texts):
    rows = [dict.fromkeys(names, text) for text in texts]
    written("a.csv", _formats.write_csv, rows, ",", True)
    assert rows_of("a.csv") == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("names", [["x"], ["x", "y"], ["x", "a,b"], ["a,b", "x"]])
def test_other_tables_keep_their_apostrophes(quoting, names):
    with open("a.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=quoting).writerows([names, ["'+1"] * len(names)])
    assert rows_of("a.csv", columns=("x",)) == [dict.fromkeys(names, "'+1")]


@pytest.mark.parametrize("is_local", [True, False])
def test_a_text_output_lines_up_with_a_text_input(monkeypatch, is_local):
    monkeypatch.setattr("beam_vllm._beam.files.is_local_runner", lambda pipeline: is_local)
    monkeypatch.setattr("beam_vllm._io._read._RANGE_BYTES", 2)
    save({"in.txt": "\na\n\n\n\n\n\nb\nc\n\nd\n"})
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | ReadRows("in.txt") | WriteRows("out.txt")
    assert pathlib.Path("out.txt").read_text() == pathlib.Path("in.txt").read_text()


def test_a_workbook_has_typed_cells_and_loses_no_text():
    day, noon = datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 12)
    rows = [
        {"x": "=1+1", "n": 3, "at": noon, "day": day, "ok": True},
        {"x": "ab " * 30_000, "n": 2.5, "at": None, "day": None, "ok": False},
        {"x": "😀" * 20_000, "n": None, "at": None, "day": None, "ok": None},
        {"x": "<r>007</r>\r\n", "n": None, "at": None, "day": None, "ok": None},
    ]
    written("a.xlsx", _xlsx.write_xlsx, rows, {})
    assert rows_of("a.xlsx", input_format="xlsx") == rows
    sheet = openpyxl.load_workbook("a.xlsx").active
    assert (sheet.freeze_panes, sheet["A2"].data_type) == ("A2", "s")
    assert max(len(str(cell).encode("utf-16-le")) for row in sheet.values for cell in row) < 2**16

    exact = [2**62, decimal.Decimal("0.1234567890123456"), decimal.Decimal("12.50")]
    written("a.xlsx", _xlsx.write_xlsx, [{"n": n} for n in exact], {})
    assert [row["n"] for row in rows_of("a.xlsx")] == [str(2**62), "0.1234567890123456", 12.5]


def test_more_rows_than_a_sheet_holds_are_refused():
    _xlsx.check_xlsx_size(1_048_575)
    with pytest.raises(ConfigError, match="1,048,576 rows"):
        _xlsx.check_xlsx_size(1_048_576)


def test_dates_times_and_decimals_of_a_schema_are_typed():
    cases = {
        "date": ("2024-02-01", datetime.date(2024, 2, 1)),
        "date-time": (
            "2024-02-01T12:00:00+02:00",
            datetime.datetime(2024, 2, 1, 10, tzinfo=datetime.UTC),
        ),
        "time": ("12:30:00Z", datetime.time(12, 30)),
        "decimal": ("0.10", decimal.Decimal("0.1")),
    }
    types = {name: arrow_type({"type": ["string", "null"], "format": name}) for name in cases}
    cells = {name: conform(text, types[name]) for name, (text, _) in cases.items()}
    write([row(0, **cells)], "a.parquet", column_types=types)
    table = pq.read_table("a.parquet")
    assert table.to_pylist() == [{name: value for name, (_, value) in cases.items()}]
    assert pa.string() not in table.schema.types
    for name, text in [("date", "2024-02-30"), ("decimal", "NaN"), ("decimal", "1e-999999999")]:
        with pytest.raises(ValueError, match="is no"):
            conform(text, types[name])
