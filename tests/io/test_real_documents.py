"""Each documented format, in a file from a real writer. scripts/write_documents.sh makes them."""

from pathlib import Path

import pytest

from tests.io.test_read_rows import read

FOLDER = Path(__file__).parents[1] / "data" / "documents"

CLAIM = """\
Harbour Pumps
The pump moved 10^6 litres of H_2O.
It cost ~~490~~ 350 €. [Comment: Ask for the receipt]
Serial number: [Picture 1]
Part | Small | Medium | Large
Seal | Free |  |
Valve | 4 |  | 9
Town: Bodø
[x] Repair
[ ] Refund
Form 12"""
CONTROLS = "Bodø\n[x] Repair\n[ ] Refund"
# LibreOffice leaves the header, the footer, the comment and the controls out of a book.
CLAIM_AS_BOOK = """\
The pump moved 10^6 litres of H_2O.
It cost ~~490~~ 350 €.
Serial number: [Picture: image0001.png]
Part | Small | Medium | Large
Seal | Free | |
Valve | 4 | | 9
Town:"""
TALK = "The hall has 90 m^2\n[Picture 1]\n[Comment: It has 120 now]\nQuestions"
NOTICE = """\
Ferry
Timetable
The café opens at 07:40, and costs ~~12~~ 9 €. It has 30 m^2.
Ticket: [Picture 1]
3. Buy a ticket
4. Board
Day | First | Last
Mon | 07:40 | 21:00
Sun |  | 18:00"""
NOTICE_AS_PAGE = "Ferry\n" + NOTICE.replace("|  |", "| |")  # pandoc writes the title twice.
ORDER = """\
From: Café Nord <orders@example.com>
To: sales@example.org
Subject: Größe of order 5512

Please change it to 12 crates, at 9 € each.
[Attachment: serial.png]"""

TEXTS = {
    "claim.odt": CLAIM,
    "claim.docx": CLAIM.replace(CONTROLS, "[Object]\n[Object]\n[Object]"),  # They are ActiveX.
    "claim.rtf": CLAIM.replace(CONTROLS, "Bodø\n[x]\n[ ]"),  # The file has no labels.
    "claim.pdf": CLAIM.replace("H_2O", "H2O").replace(" [Comment: Ask for the receipt]", ""),
    "claim.epub": CLAIM_AS_BOOK,
    "talk.odp": TALK,
    "talk.pptx": TALK,
    "talk.pdf": "The hall has 90 m^2\n[Picture 1]\n\nQuestions",
    "notice.docx": NOTICE,
    "notice.odt": NOTICE,
    "notice.rtf": NOTICE,
    "notice.epub": NOTICE_AS_PAGE.replace("Picture 1", "Picture: file0.png"),
    "notice.html": NOTICE_AS_PAGE.replace("Picture 1", "Picture: serial.png"),
    "notice.md": (FOLDER / "notice.md").read_text("utf-8"),
    "order.eml": ORDER,
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_real_writers_file_gives_what_its_reader_sees(name):
    (row,), failures = read(str(FOLDER / name))
    assert (row["text"], failures) == (TEXTS[name], [])
