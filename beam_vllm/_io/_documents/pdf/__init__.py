"""The text of a PDF's pages, which PDFium parses, and the signs that a page is a scan."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_vllm._core import InputError, checksum_of, is_pdf, open_image, open_pdf
from beam_vllm._core import Page as PagePicture
from beam_vllm._io._documents import READ_SCANS, marks
from beam_vllm._io._documents.pdf.annotations import annotations_of
from beam_vllm._io._documents.pdf.characters import characters_of, hide, share_of_garbage
from beam_vllm._io._documents.pdf.drawing import Drawing, drawing_of
from beam_vllm._io._documents.pdf.geometry import Box, Characters
from beam_vllm._io._documents.pdf.graphics import Graphics, Page
from beam_vllm._io._documents.pdf.lines import lines_of
from beam_vllm._io._documents.pdf.order import in_reading_order
from beam_vllm._io._documents.pdf.tables import text_lines

MAX_PAGES = 5000

_MOST_GARBAGE = 0.1
_MARGIN = 0.12  # A scanner puts its stamp within this share of the page from its top or bottom.
_LONGEST_STAMP, _HIGHEST_STAMP = 60, 18  # In characters, and in points.
_PATHS_OF_DRAWN_TEXT = 100
_LEAST_CONTRAST = 48  # Between the greys of ink and paper, out of 255.
# PDFium puts an Arabic vowel sign before its letter, and a space before that.
_EARLY_VOWEL_SIGN = re.compile(r" ([\u064b-\u0652])(\w)")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}


def whole_text(data: bytes) -> str:
    pages = list(_pages(data))
    for problem in ("is a scan", "has text that cannot be decoded"):
        if numbers := [str(n) for n, (_, own) in enumerate(pages, 1) if own == problem]:
            others = f", like {len(numbers) - 1:,} more" if numbers[1:] else ""
            raise InputError(f"page {numbers[0]} {problem}{others}; {READ_SCANS}")
    return "\n\n".join(text for text, _ in pages if text)


def text_with_scans(data: bytes, size: int) -> str:
    """Returns the text of a PDF or an image file, with a mark for each page that must be seen."""
    pages = _pages(data) if is_pdf(data) else [("", "is a picture")] * len(page_texts(data))
    checksum = checksum_of(data)
    texts = (
        PagePicture("", number, size, checksum).mark if problem else text
        for number, (text, problem) in enumerate(pages, 1)
    )
    return "\n\n".join(filter(None, texts))


def page_texts(data: bytes) -> list[str]:
    """For a PDF or an image file, whose pages have no text."""
    if is_pdf(data):
        return [text if marks.has_text(text) else "" for text, _ in _pages(data)]
    try:
        return [""] * _checked(open_image(data)[1])
    except OSError:
        raise InputError(
            "this is no PDF, JPEG, PNG, TIFF, WebP, BMP or GIF; save it as one"
        ) from None


def _checked(pages: int) -> int:
    if pages > MAX_PAGES:
        raise InputError(f"the file has more than the limit of {MAX_PAGES:,} pages")
    return pages


def _pages(data: bytes) -> Iterator[tuple[str, str | None]]:
    """Each page's text, and why that is not what a reader sees, if it is not."""
    pdf, graphics = open_pdf(data), Graphics()
    for number in range(_checked(len(pdf))):
        page = pdf[number]
        characters = characters_of(page, text := page.get_textpage())
        drawing, paper = drawing_of(page, characters.quarters), _Paper(page, characters)
        hide(characters, text, drawing.hidden)
        if share_of_garbage(characters) > _MOST_GARBAGE:
            yield "", "has text that cannot be decoded"
        elif _is_scan(paper, characters, drawing):
            yield "", "is a scan"
        else:
            yield _page_text(pdf, paper, characters, drawing, graphics), None
        page.close()


class _Paper:
    """A page as it looks, turned as its characters are. It is rendered only if that is needed."""

    def __init__(self, page: Any, characters: Characters) -> None:
        self.page, self._characters = page, characters
        self.box = Box(*page.get_bbox()).turned(characters.quarters)

    @functools.cached_property
    def _grey(self) -> np.ndarray:
        """It has a pixel for each point."""
        turn = (90 * self._characters.quarters - self.page.get_rotation()) % 360
        picture = self.page.render(rotation=turn, grayscale=True, may_draw_forms=False).to_numpy()
        return picture.reshape(picture.shape[:2]).astype(np.int16)

    def _pixels(self, box: Box, more: float) -> tuple[slice, slice]:
        """The rows and columns of a box that is grown by `more` on each side."""
        rows = self.box.top - box.top - more, self.box.top - box.bottom + more
        columns = box.left - self.box.left - more, box.right - self.box.left + more
        return slice(*(max(0, round(n)) for n in rows)), slice(*(max(0, round(n)) for n in columns))

    def ink_within(self, box: Box) -> float:
        """The share of a small box's middle that is darker than the paper around the box."""
        middle = self._grey[self._pixels(box, -0.28 * box.height)]
        around = self._grey[self._pixels(box, 3)]
        return float((middle < around.max() - _LEAST_CONTRAST).mean()) if middle.size else 0

    def is_blank(self) -> bool:
        """Whether there is no ink, but for specks and text. A scanner passes blank sheets too."""
        ink = np.abs(self._grey - np.median(self._grey)) > _LEAST_CONTRAST
        is_letter = self._characters.codes > 32
        for box in zip(*(edge[is_letter].tolist() for edge in self._characters.edges), strict=True):
            ink[self._pixels(Box(*box), 2)] = False
        return bool(ink.sum() < 30)


def _is_scan(paper: _Paper, characters: Characters, drawing: Drawing) -> bool:
    """Whether the page shows something, and its text says nothing of that."""
    is_letter = characters.codes > 32
    if not is_letter.any():
        has_content = drawing.image_share > 0.05 or drawing.objects > _PATHS_OF_DRAWN_TEXT
        return has_content and not paper.is_blank()
    if drawing.image_share < 0.5:
        return False
    level = (characters.bottom[is_letter] - paper.box.bottom) / paper.box.height
    is_small = (characters.top - characters.bottom)[is_letter].max() <= _HIGHEST_STAMP
    in_body = int(((level > _MARGIN) & (level < 1 - _MARGIN)).sum())
    is_stamp = not in_body or (is_small and is_letter.sum() <= _LONGEST_STAMP)
    return bool(is_stamp) and not paper.is_blank()


def _page_text(
    pdf: Any, paper: _Paper, characters: Characters, drawing: Drawing, graphics: Graphics
) -> str:
    notes, strikes = annotations_of(pdf, paper.page, characters.quarters)
    levels = [rule for rule in drawing.rules if rule.width > 1.5 * rule.height]
    uprights = [rule for rule in drawing.rules + drawing.sides if rule.height > 1.5 * rule.width]
    lines = lines_of(characters, levels + strikes)
    drawn = graphics.notes(drawing, Page(paper.box, characters, lines, paper.ink_within))
    if drawn and (drawing.image_share >= 0.5 or not lines) and paper.is_blank():
        drawn = []
    # A form's field says for itself what the box beneath it holds.
    fields = [note.box for note in notes if note.is_field]
    notes += [
        note
        for note in drawn
        if not any(note.box.overlaps(box) and note.box.height < 2 * box.height for box in fields)
    ]
    text = "\n".join(text_lines(in_reading_order(lines, notes), uprights))
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if not text.isascii():
        text = _EARLY_VOWEL_SIGN.sub(r"\2\1", text.translate(_LIGATURES))
    return marks.with_shifts(text)
