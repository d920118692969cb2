import os
import pickle
import zlib

import docx
import pytest

from beam_vllm._core import find_files
from beam_vllm._io import Input, ReadSettings
from tests.io.documents import pdf, picture, text_at, word
from tests.io.test_read_rows import read
from tests.io.test_read_sources import claiming, save, zipped

TABLE = [["Item", "Price"], ["Crème", "4.50"]]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(name, content):
    (row,), failures = read(save({name: content}))
    assert (row["path"], failures) == (name, [])
    return row["text"]


@pytest.mark.parametrize("is_local", [True, False])
def test_a_folder_of_documents_needs_no_setting(monkeypatch, is_local):
    monkeypatch.setattr("beam_vllm._beam.files.is_local_runner", lambda pipeline: is_local)
    cells = "".join(f"<tr><td>{a}<td><b>{b}</b>" for a, b in TABLE)
    save(
        {
            "in/a.PDF": pdf(["Order 7", *TABLE], ["Thanks"]),
            "in/b.docx": word("Order 7", TABLE, "Thanks"),
            "in/c.html": f"<h1>Order\n 7</h1><table>{cells}</table>Thanks<script>x()</script>",
            "in/d.txt": "Order 7\n\nThanks",
            "in/~$b.docx": "Word's lock",
        }
    )
    rows, failures = read("in")
    with_table = "Order 7\nItem | Price\nCrème | 4.50\nThanks"
    assert failures == []
    assert [row["text"] for row in rows] == [
        f"{with_table[:-7]}\n\nThanks",
        with_table,
        with_table,
        "Order 7\n\nThanks",
    ]


def test_word_gives_the_text_that_its_reader_sees():
    changed = (
        "<w:p><w:del><w:r><w:delText>Friday</w:delText></w:r></w:del>"
        "<w:ins><w:r><w:t>Monday</w:t></w:r></w:ins></w:p>"
    )
    field = "<w:sdt><w:sdtContent><w:p><w:r><w:t>Typed in</w:t></w:r></w:p></w:sdtContent></w:sdt>"
    content = word(changed, field, "a\tb\nc", header="Acme Ltd")
    assert text_of("a.docx", content) == "Acme Ltd\nMonday\nTyped in\na\tb\nc"


def test_html_gives_the_text_that_a_browser_shows():
    page = (
        '<meta charset="iso-8859-1"><style>p {}</style><p>5 € &amp; <i>more</i><!-- no -->!<br> Two'
        "<ul><li>a<li>b</ul><p hidden>no</p><pre>if x:\n  y</pre></body></html><p>Late"
    )
    assert text_of("a.htm", page.encode("cp1252")) == "5 € & more!\nTwo\n- a\n- b\nif x:\n  y\nLate"


def test_what_was_typed_into_a_pdf_form_is_read():
    field = "<< /Subtype /Widget /FT /Tx /T (n) /V (Ann Lee) /F 4 /Rect [99 700 300 720] >>"
    form = "/AcroForm << /Fields [] /DA (/F 10 Tf) /DR << /Font << /F 3 0 R >> >> >>"
    content = pdf(["Name:"], catalog=form, page_entries=f"/Annots [{field}]")
    assert text_of("a.pdf", content).split() == ["Name:", "Ann", "Lee"]


def run(text, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def field(data):
    begin = f'<w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar>'
    return f'<w:r>{begin}</w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'


RAISED = '<w:vertAlign w:val="superscript"/>'
CHOICES = '<w:result w:val="1"/><w:listEntry w:val="Low"/><w:listEntry w:val="High"/>'
PLACEHOLDER = f"<w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('Click')}</w:sdtContent>"


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (run("is ") + run("not ", "<w:strike/>") + run("due"), "is ~~not~~ due"),
        (run("10") + run("-", RAISED) + run("6", RAISED) + run(" m"), "10^-6 m"),
        (run("1") + run("st", RAISED), "1st"),
        (run("5 ") + '<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>' + run("g"), "5 µg"),
        (run("5 ") + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("g"), "5 µg"),
        (run("Pay.") + run(" Never.", "<w:vanish/>") + run("!", '<w:vanish w:val="0"/>'), "Pay.!"),
        (run("Name:") + f"<w:sdt>{PLACEHOLDER}</w:sdt>", "Name:"),
        (field("<w:checkBox><w:checked/></w:checkBox>") + run(" No"), "[x] No"),
        (run("Risk: ") + field(f"<w:ddList>{CHOICES}</w:ddList>"), "Risk: High"),
    ],
)
def test_words_marks_keep_their_meaning(runs, text):
    assert text_of("a.docx", word(f"<w:p>{runs}</w:p>")) == text


def test_words_lists_keep_their_numbers_and_merged_cells_their_places():
    document = docx.Document()
    for text in ("Unplug it", "Open it"):
        document.add_paragraph(text, "List Number")
    table = document.add_table(2, 3)
    table.cell(1, 0).merge(table.cell(1, 1))
    for place, text in {
        (0, 0): "Item",
        (0, 1): "Q1",
        (0, 2): "Q2",
        (1, 0): "All",
        (1, 2): "9",
    }.items():
        table.cell(*place).text = text
    document.save("a.docx")
    assert read("a.docx")[0][0]["text"] == "1. Unplug it\n2. Open it\nItem | Q1 | Q2\nAll |  | 9"


def test_other_office_formats_are_read():
    names = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "text", "style")
    )
    style = '<style:text-properties style:text-position="super 58%"/>'
    content = (
        f"<office:document-content {names}><office:automatic-styles>"
        f'<style:style style:name="T" style:family="text">{style}</style:style>'
        "</office:automatic-styles><office:body><office:text><text:p>10"
        '<text:span text:style-name="T">'
        "6</text:span> cells</text:p></office:text></office:body></office:document-content>"
    )
    parts = {"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content}
    assert text_of("a.odt", zipped(parts | {"META-INF/manifest.xml": "<a/>"})) == "10^6 cells"
    assert text_of("a.rtf", r"{\rtf1\ansi 10{\super 6} cells\par}") == "10^6 cells"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<del>49</del> <s style='color:red'>40 </s>35", "~~49~~ ~~40~~ 35"),
        ("<style>.old {text-decoration: line-through}</style><b class='a old'>49</b>", "~~49~~"),
        ("$19<sup>99</sup>, H<sub>2</sub>O, e<sup>n+1</sup>", "$19^99, H_2O, e^(n+1)"),
        ("<style>.x {display:none}</style>a<i class=x>b</i><i style='display: none'>c</i>", "a"),
        (
            "<ol start=4><li>a<ol type=i><li>b<li value=4>c</ol><li>d</ol>",
            "4. a\n  i. b\n  iv. c\n5. d",
        ),
        ("<table><tr><td rowspan=2>x<td>1<td>2<tr><td><td>4</table>", "x | 1 | 2\nx | | 4"),
        (
            "<table><tr><td>7<td><table><tr><td>a<td>2<tr><td>b<td>5</table></table>",
            "7 | a / 2; b / 5",
        ),
        ("Backups: <img src='http://127.0.0.1:9/y.png' alt=Yes>", "Backups: Yes"),
        ("<input value=Ada> <input placeholder=Name> <input type=hidden value=x>", "Ada"),
        ("<select><option>A<option selected>B</select><input type=radio checked>C", "B [x] C"),
        ("Serial: <img src='a/serial%201.png?v=2' alt=''>", "Serial: [Picture: serial 1.png]"),
        (
            "A <img src=data:,1> <img src=data:,2> <img src=data:,1>",
            "A [Picture 1] [Picture 2] [Picture 1]",
        ),
        ("A<img src=a.gif width=1 height=1><svg aria-hidden=true><path/></svg>", "A"),
        (
            "<table><tr><td>Export<td><img src=cross.png><td><i class='fa fa-check'></i>"
            "<td><svg aria-hidden=true><path/></svg><td><span aria-label=Soon></span></table>",
            "Export | [Picture: cross.png] | [Picture: fa fa-check] | [Picture 1] | Soon",
        ),
        ("Watch: <video src=a.mp4>No video</video>", "Watch: [Object]"),
        ("<embed src=a.pdf>Read it", "[Object] Read it"),
        ("<svg><path/><text>Sales</text></svg>", "[Picture 1] Sales"),
        ("<math><msup><mn>10</mn><mn>6</mn></msup></math> cells", "10^{6} cells"),
        ('<meta charset="gb2312">镕'.encode("gbk"), "镕"),
    ],
)
def test_htmls_marks_keep_their_meaning(page, text):
    assert text_of("a.html", page) == text


JUSTIFIED = "BT /F 10 Tf 12 Tw 50 700 Td (a line of stretched prose) Tj ET"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ([["Site", "Open", "Late"], ["North", "3", "0"]], "Site | Open | Late\nNorth | 3 | 0"),
        (
            [["Day", "Out", "In"], ["2", "30", ""], ["3", "", "30"]],
            "Day | Out | In\n2 | 30 |\n3 |  | 30",
        ),
        (JUSTIFIED, "a line of stretched prose"),
        (
            text_at(50, 700, "10") + text_at(61.2, 704, "6", 6) + text_at(68, 700, "cells"),
            "10^6 cells",
        ),
        (text_at(50, 700, "49 35") + "50 702.5 11 0.5 re f 50 698 25 0.5 re f", "~~49~~ 35"),
        (
            text_at(50, 700, "Seen")
            + text_at(50, 680, "A", before="1 g")
            + text_at(50, 660, "B", before="3 Tr"),
            "Seen",
        ),
        (
            picture("00FFFF00")
            + "".join(
                text_at(50, 500 - 12 * n, "Read by OCR " * 3, before="3 Tr") for n in range(3)
            ),
            "\n".join(["Read by OCR Read by OCR Read by OCR"] * 3),
        ),
    ],
)
def test_a_pdfs_layout_keeps_its_meaning(page, text):
    assert text_of("a.pdf", pdf(page)) == text


def test_typed_text_stands_beside_its_label():
    typed = "<< /Subtype /FreeText /Contents (940 EUR) /Rect [80 745 150 760] >>"
    content = pdf(["Rent: ________", "Thanks"], page_entries=f"/Annots [{typed}]")
    assert text_of("a.pdf", content) == "Rent: 940 EUR\nThanks"


def test_a_blank_page_is_no_fault_and_an_unreadable_one_fails_its_document():
    assert text_of("a.pdf", pdf(["One"], [], picture("FFFFFFFF"), ["Four"])) == "One\n\nFour"
    scan = picture("00FFFF00")
    for page in (scan, scan + text_at(400, 20, "Scanned with an app"), [r"\001\004 \005\006\007"]):
        rows, (failure,) = read(save({"b.pdf": pdf(["One"], page)}))
        assert (rows, "page 2" in failure.message, '"pages"' in failure.message) == ([], True, True)


def test_a_document_that_unpacks_to_gigabytes_costs_only_its_own_row():
    packer = zlib.compressobj(9)
    block = packer.compress(bytes(1 << 24)) + packer.flush(zlib.Z_FULL_FLUSH)
    stream = zlib.compress(block + block[2:] * 200).hex()
    bomb = pdf(f"{stream}>").replace(b"<< /Length", b"<< /Filter [/AHx /Fl /Fl] /Length")
    save({"a.pdf": pdf(["A"]), "b.pdf": bomb, "c.pdf": pdf(["C"])})
    rows, (failure,) = read("*.pdf")
    assert ([row["text"] for row in rows], failure.example.file) == (["A", "C"], "b.pdf")


def test_a_document_that_cannot_be_read_fails_alone_and_says_why():
    key = "0" * 64
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{key}> /U <{key}> >> /ID [<00> <00>]"
    office = {"word/document.xml": "<a><b></a>", "[Content_Types].xml": ""}
    cases = {
        "scan.pdf": (pdf([]), "pages"),
        "locked.pdf": (pdf(["Secret"], trailer=lock), "Incorrect password"),
        "cut.pdf": (pdf(["Hello"])[:90], "damaged"),
        "error page.pdf": ("<html>Not found</html>", "damaged"),
        "long.pdf": (pdf(*[[]] * 5001), "5,000 pages"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(99), "password"),
        "cut.docx": (word("Hello")[:999], "cut short"),
        "empty.docx": ("", "damaged"),
        "bad.docx": (zipped(office), "damaged"),
        "bomb.docx": (claiming(200_000_000, zipped(office)), "100,000,000 bytes"),
        "huge.pdf": ("%PDF-", "100,000,000 bytes"),
        "photo.html": ("<ul><li><img src=scan.png></ul>", "has no text"),
        "no chapters.epub": (zipped({"META-INF/container.xml": "<a/>", "b": ""}), "damaged"),
        "slides.pptx": (zipped({"[Content_Types].xml": "", "ppt/a.xml": ""}), "damaged"),
        "deep.html": ("<b>" * 3000 + "x", "damaged"),
        "latin.txt": ("a\nthé".encode("cp1252"), "line 2: byte 0xE9"),
    }
    save({"good.pdf": pdf(["Hello"])} | {name: content for name, (content, _) in cases.items()})
    os.truncate("huge.pdf", 10**9)
    rows, failures = read("*")
    assert [row["text"] for row in rows] == ["Hello"]
    messages = {failure.example.file: failure.message for failure in failures}
    for name, (_, reason) in cases.items():
        assert reason in messages[name], name


def test_text_files_and_a_text_column_name_the_flag():
    save({"in/a.txt": "One\nTwo"})
    with pytest.raises(Exception, match=r"\{text\}.*--input_format"):
        read("in", columns=["text"])


def test_a_job_converts_each_document_once():
    save({"a.pdf": pdf(["A"]), "b.docx": word("B"), "c.pdf": pdf([])})
    source = Input(find_files(["*"]), ReadSettings(), None)
    first = list(source.items())
    for path in source.files:
        os.remove(path)
    assert list(pickle.loads(pickle.dumps(source)).items()) == first  # As on a local runner.
    again = list(source.items())
    assert (again, again[1]["text"], again[1].position) == (first, "B", (1, 0))
