"""Documents, folders, workbooks, archives, and files whose rows could be lost or invented."""

import datetime
import io
import json
import pathlib
import struct
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_vllm import ConfigError
from beam_vllm._core import find_files
from beam_vllm._io import read_text
from beam_vllm.io import ReadRows
from tests.io.test_read_rows import read

CSV = b"sku,note\nA1,Rattles\nB2,Sturdy\n"
ROWS = [{"sku": "A1", "note": "Rattles"}, {"sku": "B2", "note": "Sturdy"}]
TABLE = [["sku", "note"], ["A1", "Rattles"], ["B2", "Sturdy"]]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(files):
    for name, content in files.items():
        path = pathlib.Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(files)


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def claiming(size, archive):
    """The same zip, whose directory says that its first file unpacks to `size` bytes."""
    at = archive.index(b"PK\x01\x02") + 24
    return archive[:at] + struct.pack("<I", size) + archive[at + 4 :]


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def xlsx(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def ods(rows):
    cell = '<table:table-cell office:value-type="string" office:string-value="{}"/>'
    body = "".join(
        f"<table:table-row>{''.join(map(cell.format, r))}</table:table-row>" for r in rows
    )
    return ods_of(body)


def ods_of(body):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("table", "office", "text", "calcext")
    )
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f'<table:table {spaces} table:name="S">{body}</table:table>',
        }
    )


def by_file(names, **settings):
    rows, failures = read(names, **settings)
    assert failures == []
    return {name: [row for row in rows if row.file == name] for name in names}


def test_the_same_table_in_every_container():
    frame = pd.DataFrame(ROWS)
    files = {
        "a.csv.zst": zstd(CSV[:14]) + zstd(CSV[14:]),
        "mac.zip": zipped({"in/": "", "in/a.csv": CSV, "__MACOSX/in/._a.csv": "x"}),
        "a.xlsx": xlsx(Data=TABLE),
        "misnamed.csv": xlsx(Data=TABLE),
        "title.xlsx": xlsx(Data=[["Stock in May"], [], *TABLE[:2], [], TABLE[2]]),
        "offset.xlsx": xlsx(Data=[[], *([None, *row] for row in TABLE)]),
        "notes.xlsx": xlsx(About=[["Exported today"]], Empty=[], Data=TABLE),
        "book.zip": zipped({"a.xlsx": xlsx(Data=TABLE)}),
        "a.ods": ods(TABLE),
        "columns.json": frame.to_json(),
        "indented.json": frame.to_json(indent=2),
        "index.json": frame.to_json(orient="index"),
        "split.json": frame.to_json(orient="split"),
        "table.json": frame.to_json(orient="table", index=False),
    }
    assert by_file(save(files), columns=["note"]) == dict.fromkeys(files, ROWS)


def test_a_table_keeps_each_row_and_column():
    cases = {
        "a.tsv": ("Town, Land\tnote\nGraz, AT\tdry\n", [{"Town, Land": "Graz, AT", "note": "dry"}]),
        "nameless.csv": (
            "prompt,\nred,x\nblue,y\n",
            [{"prompt": "red", "column_2": "x"}, {"prompt": "blue", "column_2": "y"}],
        ),
        "letter.csv": (
            'id,text\n1,"Dear Ann\nThanks, truly\nYours, Bo"\n',
            [{"id": "1", "text": "Dear Ann\nThanks, truly\nYours, Bo"}],
        ),
        "code.tsv": ('id\ttext\n1\t"if x:\n\tgo()"\n', [{"id": "1", "text": "if x:\n\tgo()"}]),
        "one.json": ('{"prompt": "Hi", "by": {"0": 1}}', [{"prompt": "Hi", "by": {"0": 1}}]),
        "one.jsonl": ('{"by": {"0": 1, "1": 2}}', [{"by": {"0": 1, "1": 2}}]),
    }
    names = save({name: content for name, (content, _) in cases.items()})
    assert by_file(names) == {name: rows for name, (_, rows) in cases.items()}


@pytest.mark.parametrize("name, delimiter", [("a.tsv", "\t"), ("a.csv", ",")])
def test_quotes_that_would_swallow_rows_are_asked_about(name, delimiter):
    notes = ['"Superb', *["Fine"] * 5000, 'It is 9"', "Good"]
    save({name: "".join(f"{n}{delimiter}{note}\n" for n, note in [("n", "x"), *enumerate(notes)])})
    with pytest.raises(Exception, match=rf"{name}, line 2: .* 5003 .*--quoting"):
        read(name)
    assert [row["x"] for row in read(name, quoting="none")[0]] == notes
    assert len(read(name, quoting="standard")[0]) == 2


def test_a_cell_of_several_lines_with_a_stray_quote_fails_whole():
    bad = ['1,"A so-called "deal" here\nand then, more\nthe end"', '3,"A 9" pan\nhot, too\nend"']
    rows, failures = read(save({"a.csv": f'id,note\n{bad[0]}\n2,"Ok"\n{bad[1]}\n4,Ok\n'}))
    assert [(row["id"], row.line) for row in rows] == [("2", 5), ("4", 9)]
    assert [failure.raw for failure in failures] == bad


def test_a_byte_order_mark_outranks_the_setting():
    files = {f"{name}.txt": "Zoë".encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")}
    assert read(save(files), encoding="cp1252") == ([{"prompt": "Zoë"}] * 3, [])
    assert read_text("utf-16.txt") == "Zoë"


def test_a_subclass_spells_settings_its_own_way(monkeypatch):
    monkeypatch.setattr(ReadRows, "spelling", staticmethod(lambda setting: f"<{setting.name}>"))
    with pytest.raises(Exception, match="Set <input_format> to"):
        read(save({"a.dat": "x"}))


def test_a_folder_of_documents_gives_a_row_for_each_file():
    texts = {"docs/a.txt": "One.\n\nTwo.\n", "docs/empty.txt": "", "docs/sub [1]/b.md": "# Café"}
    save({**texts, "docs/.hidden": "x", "docs/.git/c.txt": "x"})
    save({"docs/scan.pdf": "%PDF-1.4", "docs/z.docx": zipped({"a.xml": "", "b.xml": ""})})
    rows, failures = read("docs", input_format="document")
    assert rows == [{"path": path, "text": text} for path, text in texts.items()]
    assert sorted(f.example.file for f in failures) == ["docs/scan.pdf", "docs/z.docx"]


def test_a_folder_or_glob_leaves_out_what_is_excluded():
    save(dict.fromkeys(["in/a.csv", "in/out.csv", "in/out.csv.old", "in/saved/part"], ""))
    exclude = ["./in/out.csv", "in/saved/"]
    for pattern in ("in", "in/**"):
        assert find_files([pattern], exclude) == ["in/a.csv", "in/out.csv.old"]
    assert find_files(["in/out.csv"], exclude) == ["in/out.csv"]
    with pytest.raises(ConfigError, match="No file matches in/saved"):
        find_files(["in/saved"], exclude)


def test_prose_read_by_lines_points_to_documents_once(caplog):
    read(save({"prompts/a.txt": "Name a fish.\nName a bird.\n"}))
    assert "prose" not in caplog.text
    save(dict.fromkeys(["essays/a.txt", "essays/b.txt"], "It rained.\n\nThen it stopped.\n"))
    assert len(read("essays/*.txt")[0]) == 4
    assert caplog.text.count('input_format="document"') == 1


def test_cells_of_a_sheet_read_as_its_user_sees_them():
    day, noon = datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 12)
    table = [["n", "day", "at", 2024], [3.0, day, noon, "007"], [], [2.5, None, day, "#N/A", True]]
    rows, _ = read(save({"a.xlsx": xlsx(Data=table)}))
    assert rows == [
        {"n": 3, "day": day, "at": noon, "2024": "007", "column_5": None},
        {"n": 2.5, "day": None, "at": noon.replace(hour=0), "2024": "#N/A", "column_5": True},
    ]
    assert (json.dumps(rows[0]["n"]), [row.line for row in rows]) == ("3", [2, 4])


@pytest.mark.parametrize("settings", [{"sheet": "may"}, {"sheet": 2}, {"columns": ["note"]}])
def test_a_sheet_is_chosen_by_name_number_or_columns(settings):
    names = save({"a.xlsx": xlsx(April=[["a", "b"], [1, 2]], May=TABLE)})
    assert read(names, **settings)[0] == ROWS


FAR_CELLS = (
    '<table:table-row table:number-rows-repeated="1000000"><table:table-cell office:value="1" '
    'office:value-type="float" table:number-columns-repeated="16000"/></table:table-row>'
)
REFUSED = [
    ("tables.xlsx", xlsx(April=TABLE, May=TABLE), "--sheet.* 'April', 'May'"),
    ("groups.xlsx", xlsx(S=[["Item", None, "Cost", None], list("abcd"), [1] * 4]), "--header_line"),
    ("far.xlsx", xlsx(S=[["a"], *[[]] * 2000, {"XFD": 1}]), "20,000,000 cells"),
    ("far.ods", ods_of(FAR_CELLS), "20,000,000 cells"),
    ("huge.xlsx", claiming(300_000_000, xlsx(S=TABLE)), "250,000,000 bytes"),
    ("text.xls", "<html></html>", "cannot be read as a workbook"),
    ("huge.zip", claiming(4_100_000_000, zipped({"a.csv": CSV})), "4,000,000,000 bytes"),
    ("two.zip", zipped({"a.csv": CSV, "b.csv": CSV}), "zip of 2 files"),
    ("cut.csv.zst", zstd(CSV * 99)[:-5], "cut short"),
    ("named.json", pd.DataFrame(ROWS, index=["x", "y"]).to_json(), "line 1: .*--input_format"),
    ("comment.json", '// Stock\n[\n{"tags": [\n"a",\n"b"\n]}\n]', "line 1: not valid JSON"),
]


@pytest.mark.parametrize("name, content, message", REFUSED, ids=[case[0] for case in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(name, content, message):
    with pytest.raises(Exception, match=f"{name}.*{message}"):
        read(save({name: content}))


def test_a_time_that_python_cannot_hold_fails_alone():
    times = pa.array([0, 2**60, 0], pa.timestamp("us"))
    pq.write_table(pa.table({"id": [1, 2, 3], "at": times}), "a.parquet")
    rows, failures = read("a.parquet")
    assert rows == [{"id": n, "at": datetime.datetime(1970, 1, 1)} for n in (1, 3)]
    assert [failure.raw for failure in failures] == ["{'id': 2}"]
    assert "a.parquet, line 2: column 'at'" in failures[0].message
