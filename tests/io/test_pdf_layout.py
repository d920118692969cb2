"""What a PDF draws beside its text, its ruled tables, and the order of its lines."""

import io

import pypdfium2
import pytest

from tests.io.documents import pdf, picture, text_at
from tests.io.test_documents import _in_own_folder, text_of  # noqa: F401
from tests.io.test_read_rows import read
from tests.io.test_read_sources import save

DARK, OTHER = "00FFFF00", "FF0000FF"
QUESTION = text_at(50, 700, "Insured?") + text_at(164, 700, "Yes") + text_at(224, 700, "No")
EMPTY_BOX = "150 699 9 9 re S "


def circle(x, y, r):
    k = 0.55 * r
    return (
        f"{x + r} {y} m {x + r} {y + k} {x + k} {y + r} {x} {y + r} c "
        f"{x - k} {y + r} {x - r} {y + k} {x - r} {y} c "
        f"{x - r} {y - k} {x - k} {y - r} {x} {y - r} c "
        f"{x + k} {y - r} {x + r} {y - k} {x + r} {y} c "
    )


def four_rules(x):
    sides = (f"{x} 699 9 .4", f"{x} 707.6 9 .4", f"{x} 699 .4 9", f"{x + 8.6} 699 .4 9")
    return "".join(f"{side} re f " for side in sides)


def column(x, top, name, lines=4):
    """The operators for a column of prose, and its text."""
    texts = [f"{name} {n} is a line of prose that runs on" for n in range(lines)]
    return "".join(text_at(x, top - 12 * n, text) for n, text in enumerate(texts)), texts


@pytest.mark.parametrize(
    "boxes",
    [
        EMPTY_BOX + "210 699 9 9 re B",
        EMPTY_BOX + "210 699 9 9 re S 211 704 m 214 700 l 220 710 l S",
        f"{circle(154, 703, 4.5)} S {circle(214, 703, 4.5)} S {circle(214, 703, 2.5)} f",
        four_rules(150) + four_rules(210) + "210 699 m 219 708 l 219 699 m 210 708 l S",
        "150 699 9 9 re 150.7 699.7 7.6 7.6 re f* 210 699 9 9 re f",
    ],
    ids=["filled", "ticked", "round", "four rules", "filled outline"],
)
def test_a_drawn_box_is_a_tick(boxes):
    assert text_of("a.pdf", pdf(QUESTION + boxes)) == "Insured? | [ ] Yes | [x] No"


@pytest.mark.parametrize(
    ("drawn", "text"),
    [
        (picture(DARK, 50, 600, 300, 80), "Claim\n[Picture 1]\nThanks"),
        (
            picture(DARK, 50, 600, 300, 40) + picture(OTHER, 50, 640, 300, 40),
            "Claim\n[Picture 1]\nThanks",
        ),
        (picture(DARK, 80, 698, 40, 12), "Claim [Picture 1]\nThanks"),
        ("50 600 m 90 680 l 130 610 l 200 670 l S", "Claim\n[Drawing 1]\nThanks"),
        ("80 698 60 11 re f", "Claim [Drawing 1]\nThanks"),  # A word was blacked out.
        ("80 699 8 8 re f", "Claim [Drawing 1]\nThanks"),  # With no empty box, this is no tick.
        ("50 690 500 .5 re f 40 540 520 180 re S", "Claim\nThanks"),
        (".9 g 0 0 612 792 re f 0 0 .6 rg 45 695 200 16 re f", "Claim\nThanks"),
        (f"{circle(43, 703, 1.8)} f", "Claim\nThanks"),
        (picture(DARK, 48, 696, 40, 14), "Claim\nThanks"),
    ],
)
def test_what_cannot_be_read_is_marked_and_what_only_lays_text_out_is_not(drawn, text):
    page = f"q {drawn} Q " + text_at(50, 700, "Claim") + text_at(50, 560, "Thanks")
    assert text_of("a.pdf", pdf(page)) == text


def test_a_logo_is_marked_once_and_a_stamp_on_each_page():
    page = (
        picture(DARK, 50, 740, 80, 30) + text_at(50, 600, "Paid:") + picture(OTHER, 50, 500, 80, 80)
    )
    assert text_of("a.pdf", pdf(page, page)) == (
        "[Picture 1]\nPaid:\n[Picture 2]\n\nPaid:\n[Picture 2]"
    )


@pytest.mark.parametrize("size", [60, 500])
def test_a_page_with_only_a_picture_has_no_text(size):
    save({"a.pdf": pdf(picture(DARK, 50, 200, size, size))})
    rows, (failure,) = read("a.pdf")
    assert (rows, '"pages"' in failure.message) == ([], True)
    assert [row["text"] for row in read("a.pdf", input_format="pages")[0]] == [""]


def test_ink_stamps_and_comments_on_highlights_are_marked():
    added = (
        "<< /Subtype /Ink /InkList [[90 748 140 758]] /Rect [90 746 140 760] >>"
        "<< /Subtype /Highlight /Contents (Too late) /Rect [50 733 75 745] >>"
        "<< /Subtype /Stamp /Rect [50 600 200 660] >>"
    )
    content = pdf(["Signed:", "3 May"], page_entries=f"/Annots [{added}]")
    assert text_of("a.pdf", content) == "Signed: [Drawing]\n3 May [Comment: Too late]\n[Picture]"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (
            text_at(50, 700, "max") + "69.5 699.8 3.6 .4 re f " + text_at(73.5, 700, "len"),
            "max_len",
        ),
        ("50 699.8 3.6 .4 re f " + text_at(54, 700, "id"), "_id"),
        (text_at(50, 700, "a b c") + "58.3 698.8 5.6 .4 re f", "a b c"),  # The b is underlined.
        ("BT 50 700 Td /S 10 Tf (-) Tj /F 10 Tf (0.25) Tj ET", "−0.25"),
    ],
)
def test_underscores_and_minus_signs_keep_their_meaning(page, text):
    assert text_of("a.pdf", pdf(page)) == text


def ruled(*rows, width=34):
    """A cell is its text, or its text and how many columns it spans. Each text is centred."""
    page = ""
    for number, cells in enumerate(rows):
        x, y = 50, 700 - 16 * number
        for cell in cells:
            text, span = (cell, 1) if isinstance(cell, str) else cell
            page += f"{x} {y} {span * width} 16 re S "
            page += text_at(x + (span * width - 5.2 * len(text)) / 2, y + 4, text)
            x += span * width
    return page


def test_a_tables_lines_part_close_cells_and_show_merged_ones():
    page = ruled(
        ["Run", "A", "B", "C"],
        ["x", "0.1234", "0.5678", "7"],
        ["y", ("All", 3)],
        ["z", "", "", "9"],
    )
    assert text_of("a.pdf", pdf(page)).split("\n") == [
        "Run | A | B | C",
        "x | 0.1234 | 0.5678 | 7",
        "y | All |  |",
        "z |  |  | 9",
    ]


def test_close_numbers_that_line_up_with_columns_are_cells_without_lines():
    rows = [["Run", "A", "B"], ["x", "0.1234", "0.5678"], ["y", "1 200", "3"]]
    page = "".join(
        text_at(x, 700 - 14 * n, cell)
        for n, row in enumerate(rows)
        for x, cell in zip((50, 100, 137), row, strict=True)
    )
    assert text_of("a.pdf", pdf(page)) == "Run | A | B\nx | 0.1234 | 0.5678\ny | 1 200 | 3"


def test_drawn_ticks_and_crosses_in_cells_differ():
    tick, cross = "{0} 692 m {1} 688 l {2} 696 l S ", "{0} 688 m {2} 696 l {2} 688 m {0} 696 l S "
    page = ruled(["Plan", "A", "B", "C"], ["Help", "", "", ""])
    page += tick.format(96, 99, 104) + cross.format(130, 0, 138) + tick.format(164, 167, 172)
    assert text_of("a.pdf", pdf(page)).endswith("Help | [Drawing 1] | [Drawing 2] | [Drawing 1]")


def test_text_that_was_stored_apart_joins_its_line():
    degrees = text_at(400, 640, "Diploma") + text_at(400, 580, "Degree")
    schools = text_at(50, 700, "Schools") + text_at(50, 640, "Hill") + text_at(50, 580, "Dale")
    assert text_of("a.pdf", pdf(degrees + schools)) == "Schools\nHill | Diploma\nDale | Degree"


def test_amounts_that_were_stored_as_a_column_join_their_labels():
    page = "".join(
        text_at(x, 700 - 12 * n, text)
        for x, texts in ((300, ["Net", "Tax", "Total"]), (400, ["10.00", "2.50", "12.50"]))
        for n, text in enumerate(texts)
    )
    assert text_of("a.pdf", pdf(page)) == "Net | 10.00\nTax | 2.50\nTotal | 12.50"


def test_columns_of_prose_stay_apart_and_a_late_title_comes_first():
    """Both columns have a gap at one height, and a figure stands in the second."""
    blocks = [
        column(50, 700, "A"),
        column(50, 560, "B"),
        column(320, 700, "C"),
        column(320, 500, "D"),
    ]
    page = text_at(480, 40, "Page 1") + "".join(operators for operators, _ in blocks)
    page += picture(DARK, 320, 520, 150, 50) + text_at(320, 750, "Title")
    (_, a), (_, b), (_, c), (_, d) = blocks
    lines = ["Title", *a, *b, *c, "[Picture 1]", *d, "Page 1"]
    assert text_of("a.pdf", pdf(page)).split("\n") == lines


def test_a_second_column_that_ends_above_the_first_still_follows_it():
    (left, first), (right, second) = column(50, 300, "A"), column(320, 700, "B", lines=1)
    assert text_of("a.pdf", pdf(left + right)).split("\n") == first + second


@pytest.mark.parametrize(
    ("matrix", "rotation"),
    [("0 1 -1 0 792 0", 90), ("-1 0 0 -1 612 792", 180), ("0 -1 1 0 -200 792", 270)],
)
def test_a_turned_page_reads_as_an_upright_one(matrix, rotation):
    page = QUESTION + EMPTY_BOX + "210 699 9 9 re B " + text_at(50, 600, "Thanks")
    content = pdf(f"{matrix} cm {page}", page_entries=f"/Rotate {rotation}")
    assert text_of("a.pdf", content) == "Insured? | [ ] Yes | [x] No\nThanks"


def test_a_page_that_is_placed_within_another_keeps_its_marks():
    inner = pypdfium2.PdfDocument(pdf(QUESTION + EMPTY_BOX + "210 699 9 9 re B"))
    outer = pypdfium2.PdfDocument.new()
    placed = inner.page_as_xobject(0, outer).as_pageobject()
    placed.transform(pypdfium2.PdfMatrix().scale(0.9, 0.9).translate(30, -200))
    page = outer.new_page(612, 792)
    page.insert_obj(placed)
    page.gen_content()
    outer.save(file := io.BytesIO())
    assert text_of("a.pdf", file.getvalue()) == "Insured? | [ ] Yes | [x] No"
