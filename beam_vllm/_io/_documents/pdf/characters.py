"""A page's characters and their places, as PDFium finds them."""

import ctypes
import itertools
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pypdfium2.raw as pdfium

from beam_vllm._io._documents import marks
from beam_vllm._io._documents.pdf.drawing import address
from beam_vllm._io._documents.pdf.geometry import Box, Characters

_UNKNOWN, _HYPHEN_AT_LINE_END = 0xFFFD, 2


def _untyped(function: Any, *arguments: Any) -> Callable[..., int]:
    """These are called for each character, and plain addresses halve the cost of a call."""
    return ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, *arguments)(
        address(function)
    )


_unicode_at = _untyped(pdfium.FPDFText_GetUnicode)
_write_box_at = _untyped(pdfium.FPDFText_GetLooseCharBox, ctypes.c_void_p)


def characters_of(page: Any, text: Any) -> Characters:
    """`text` is the page's text page, which must stay open while they are used."""
    count, handle = max(0, text.count_chars()), itertools.repeat(address(text.raw))
    codes = np.fromiter(map(_unicode_at, handle, range(count)), np.uint32, count)
    edges = np.zeros((count, 4), np.float32)  # Left, top, right and bottom.
    start = edges.ctypes.data
    sum(map(_write_box_at, handle, range(count), range(start, start + 16 * count, 16)))
    is_odd = (codes < 32) | ((codes >= 0x7F) & (codes < 0xA0)) | (codes >= 0xD800)
    # Without a table of its letters, a font of many glyphs gives their numbers, which look foreign.
    foreign = np.flatnonzero(codes > 0xFF)
    if len(foreign) and all(pdfium.FPDFText_HasUnicodeMapError(text, int(n)) for n in foreign[:20]):
        codes[foreign], is_odd[foreign] = _UNKNOWN, True
    is_made_up = edges[:, 0] == edges[:, 2]  # PDFium's own line breaks have no width.
    for place in np.flatnonzero(is_odd & ~(is_made_up & np.isin(codes, (10, 13)))).tolist():
        codes[place] = _letter(text, place, int(codes[place]))
    left, bottom, right, top = page.get_bbox()
    is_off_page = (
        (edges[:, 2] < left) | (edges[:, 0] > right) | (edges[:, 1] < bottom) | (edges[:, 3] > top)
    )
    codes[is_off_page & (codes > 32)] = 32
    quarters = _quarters(text, codes, edges)

    def baseline(place: int) -> float:
        pdfium.FPDFText_GetCharOrigin(text, place, x := ctypes.c_double(), y := ctypes.c_double())
        return Box(x.value, y.value, x.value, y.value).turned(quarters).bottom

    upright: Any = Box(*edges[:, [0, 3, 2, 1]].T).turned(quarters)
    return Characters(codes, *upright, quarters=quarters, baseline=baseline)


def hide(characters: Characters, text: Any, hidden: set[int]) -> None:
    """Makes spaces of the characters whose text objects have these addresses."""
    for place in np.flatnonzero(characters.codes > 32).tolist() if hidden else ():
        if address(pdfium.FPDFText_GetTextObject(text, place)) in hidden:
            characters.codes[place] = 32


def share_of_garbage(characters: Characters) -> float:
    """The share of the characters that stand for no letter. A few odd ones do not count."""
    unknown, letters = (characters.codes == _UNKNOWN).sum(), (characters.codes > 32).sum()
    return float(unknown / letters) if unknown > 3 or unknown == letters > 0 else 0


def _quarters(text: Any, codes: np.ndarray, edges: np.ndarray) -> int:
    """How many quarters the page must be turned clockwise, for most of its text to be upright."""
    places = np.flatnonzero((codes > 32) & (codes != 0xA0))
    if len(places) < 3:
        return 0
    steps = np.diff(edges[places], axis=0)[:: 1 + len(places) // 200]
    across, up = steps[:, 0], steps[:, 3]
    if np.median(np.abs(across)) < np.median(np.abs(up)):
        return 1 if np.median(up) > 0 else 3
    # Text that runs to the left may be Arabic or upside down, so the letters' angles decide.
    some = places[:: 1 + len(places) // 5].tolist()
    return 2 * all(np.cos(pdfium.FPDFText_GetCharAngle(text, place)) < -0.9 for place in some)


def _letter(text: Any, place: int, code: int) -> int:
    """What an odd code stands for."""
    if code == _HYPHEN_AT_LINE_END and pdfium.FPDFText_IsHyphen(text, place):
        return Characters.HYPHEN
    if 0xF020 <= code <= 0xF0FF:
        name = ctypes.create_string_buffer(256)
        pdfium.FPDFText_GetFontInfo(text, place, name, len(name), None)
        font = name.value.lower().replace(b"-", b"")
        known = {b"symbol": "symbol", b"wingdings2": "wingdings 2", b"wingdings": "wingdings"}
        code = ord(marks.in_font(chr(code), next((v for k, v in known.items() if k in font), "")))
    if code == 9:
        return 32
    return _UNKNOWN if code > 0x10FFFF or unicodedata.category(chr(code)) in ("Cc", "Co") else code
