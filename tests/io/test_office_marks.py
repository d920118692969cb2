"""Comments, controls and pictures in office files and books, in forms that other writers use."""

import io
import zipfile

import docx
import pytest
from PIL import Image

from tests.io.test_documents import _in_own_folder, text_of  # noqa: F401
from tests.io.test_read_rows import read
from tests.io.test_read_sources import save, zipped
from tests.io.test_real_documents import FOLDER


def parts_of(name):
    with zipfile.ZipFile(FOLDER / name) as archive:
        return {part: archive.read(part) for part in archive.namelist()}


def png(colour):
    Image.new("RGB", (9, 9), colour).save(file := io.BytesIO(), "PNG")
    return io.BytesIO(file.getvalue())


def test_words_pictures_have_one_number_if_they_are_alike():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].add_run().add_picture(png("blue"))
    cells = document.add_table(1, 4).rows[0].cells
    cells[0].text = "Export"
    for cell, colour in zip(cells[1:], ("red", "green", "red"), strict=True):
        cell.paragraphs[0].add_run().add_picture(png(colour))
    document.save("a.docx")
    text = "[Picture]\nExport | [Picture 1] | [Picture 2] | [Picture 1]"
    assert read("a.docx")[0][0]["text"] == text


def test_a_word_file_of_only_pictures_has_no_text():
    document = docx.Document()
    document.add_picture(png("red"))
    document.save("a.docx")
    rows, (failure,) = read("a.docx")
    assert (rows, '"pages"' in failure.message) == ([], True)


def test_a_slides_threaded_comments_and_freehand_shapes_are_kept():
    def body(text):
        return f"<txBody><p><r><t>{text}</t></r></p></txBody>"

    parts = parts_of("talk.pptx")
    reply = f"<replyLst><reply>{body('Yes')}</reply></replyLst>"
    parts["ppt/comments/comment1.xml"] = f"<cmLst><cm>{reply}{body('Is it 90?')}</cm></cmLst>"
    parts["ppt/slides/slide2.xml"] = parts["ppt/slides/slide2.xml"].replace(
        b"</p:spTree>", b"<p:sp><p:spPr><a:custGeom/></p:spPr></p:sp></p:spTree>"
    )
    text = text_of("a.pptx", zipped(parts))
    assert text.endswith("[Comment: Is it 90?]\n[Comment: Yes]\nQuestions\n[Drawing]")


def odt(body, control=""):
    names = {name: name for name in ("office", "text", "form")} | {"draw": "drawing"}
    spaces = " ".join(
        f'xmlns:{short}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for short, name in names.items()
    )
    content = (
        f'<office:document-content {spaces} xmlns:field="urn:field"><office:body><office:text>'
        f"<office:forms><form:form>{control}</form:form></office:forms>{body}"
        "</office:text></office:body></office:document-content>"
    )
    parts = {"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content}
    return zipped(parts | {"META-INF/manifest.xml": "<a/>"})


PLACE = '<draw:control draw:control="c"/>'
OPTIONS = (
    '<form:option form:label="Low" form:selected="true"/>'
    '<form:option form:label="High" form:current-selected="true"/>'
)


@pytest.mark.parametrize(
    ("control", "text"),
    [
        ('<form:text form:id="c" form:value="Old" form:current-value="New"/>', "Risk: New"),
        (
            '<form:radio form:id="c" form:label="Low" form:current-selected="true"/>',
            "Risk: [x] Low",
        ),
        (f'<form:listbox form:id="c">{OPTIONS}</form:listbox>', "Risk: High"),
        ('<form:password form:id="c" form:value="secret"/>', "Risk:"),
    ],
)
def test_an_open_documents_control_gives_its_value(control, text):
    assert text_of("a.odt", odt(f"<text:p>Risk: {PLACE}</text:p>", control)) == text


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (f"{PLACE}<text:p>Thanks</text:p>", "On the page\nThanks"),
        (
            '<text:p><field:fieldmark field:type="vnd.oasis.opendocument.field.FORMCHECKBOX">'
            '<field:param field:name="Checkbox_Checked" field:value="true"/></field:fieldmark>'
            "No</text:p>",
            "[x] No",
        ),
        ("<text:p>Name: <text:placeholder>Click</text:placeholder></text:p>", "Name:"),
        ("<text:p>Signed: <draw:path/><draw:path/></text:p>", "Signed: [Drawing]"),
        (
            "<text:p><draw:custom-shape><text:p>One</text:p><text:p>Two</text:p>"
            "</draw:custom-shape></text:p>",
            "One\nTwo",
        ),
    ],
)
def test_an_open_documents_fields_and_shapes_keep_their_meaning(body, text):
    control = '<form:text form:id="c" form:value="On the page"/>'
    assert text_of("a.odt", odt(body, control)) == text


FONTS = r"{\fonttbl{\f0 Arial;}{\f1\fcharset2{\*\panose 0505}Symbol;}{\f2\fcharset2 Wingdings;}}"
LIST = r"{\*\formfield{\fftype2\ffres25\ffdefres1{\*\ffl Low}{\*\ffl High}}}"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (r"e\super n+1\nosupersub  and H{\sub 2}O", "e^(n+1) and H_2O"),
        (r"Pay {\deleted never}{\revised now}\v  or not\v0 .", "Pay now."),
        (r"5 {\f1 m}g {\f2\u-3844\'fc}", "5 µg ✓"),
        (rf"Risk: {{\field{{\*\fldinst FORMDROPDOWN {LIST}}}{{\fldrslt}}}}", "Risk: High"),
        (r"Due{\*\annotation\pard One\par Two} today", "Due [Comment: One Two] today"),
        (r"Seal: {\pict\pngblip\bin3 }{}} done", "Seal: [Picture 1] done"),
        (
            r"\trowd\cellx90\cellx180\pard\intbl Do\cell{\listtext 3.\tab}\ls1 Wait\cell\row\pard",
            "Do | 3. Wait",
        ),
    ],
)
def test_rtfs_marks_keep_their_meaning(source, text):
    assert text_of("a.rtf", rf"{{\rtf1\ansi{FONTS}{source}\par}}") == text


@pytest.mark.parametrize(
    ("encrypted", "is_read"), [("EPUB/font.otf", True), ("EPUB/text/ch001.xhtml", False)]
)
def test_a_book_fails_only_if_its_chapters_are_encrypted(encrypted, is_read):
    listed = f'<encryption><CipherReference URI="{encrypted}"/></encryption>'
    parts = parts_of("notice.epub") | {"META-INF/encryption.xml": listed}
    rows, failures = read(save({"a.epub": zipped(parts)}))
    assert ["07:40" in row["text"] for row in rows] == [True] * is_read
    assert ["DRM" in failure.message for failure in failures] == [True] * (not is_read)
