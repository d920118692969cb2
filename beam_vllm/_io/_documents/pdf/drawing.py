"""What a PDF's page draws beside its text, sorted into rules, frames, pictures and other shapes."""

import ctypes
import enum
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium
from pypdfium2 import PdfMatrix

from beam_vllm._io._documents.pdf.geometry import Box

SMALLEST_ICON, LARGEST_ICON = 5.5, 22  # In points. What is smaller is a speck.

_THICKEST_RULE = 2.5
_PALEST_INK = 200  # The mean of red, green and blue. A paler fill is a background.
_MOST_CURVES = 8  # Of a circle, or of a frame's round corners.
_MOST_SIDES = 12  # Of a frame. A line with more steps is a chart's.
_ASKEW = 0.3  # A level or upright line strays by less than this.


class Kind(enum.Enum):
    FRAME = enum.auto()  # It has only level and upright sides, and perhaps round corners.
    ROUND = enum.auto()
    FREE = enum.auto()
    PICTURE = enum.auto()


class Shape(NamedTuple):
    box: Box
    kind: Kind
    content: Hashable  # It is equal for shapes that look alike.
    is_dark: bool = False  # Whether it is filled with more than a tint.

    @property
    def is_tick_box(self) -> bool:
        """Whether it has the form and the size of one."""
        width, height = self.box.width, self.box.height
        is_square = SMALLEST_ICON <= height <= LARGEST_ICON and 0.8 < width / height < 1.25
        return is_square and self.kind in (Kind.FRAME, Kind.ROUND)


@dataclass
class Drawing:
    shapes: list[Shape] = field(default_factory=list)
    rules: list[Box] = field(default_factory=list)  # Thin lines, level or upright.
    sides: list[Box] = field(default_factory=list)  # The lines around frames.
    objects: int = 0  # How many it has that are not text.
    image_share: float = 0.0  # Of the page's area.
    hidden: set[int] = field(default_factory=set)  # The addresses of text that cannot be seen.
    has_ocr: bool = False


def drawing_of(page: Any, quarters: int) -> Drawing:
    """Its places are on the page turned by `quarters`."""
    drawing, boxes, invisible, white = Drawing(), [], [], []
    for thing, kind, matrix in _objects(page, PdfMatrix().rotate(90 * quarters)):
        if kind != pdfium.FPDF_PAGEOBJ_TEXT:
            boxes.append(box := _box(thing, matrix))
            if kind == pdfium.FPDF_PAGEOBJ_IMAGE:
                drawing.image_share += box.width * box.height
            if min(box.width, box.height) <= _THICKEST_RULE:
                drawing.rules.append(box)
            elif kind == pdfium.FPDF_PAGEOBJ_IMAGE:
                drawing.shapes += _picture(thing, box)
            elif kind == pdfium.FPDF_PAGEOBJ_PATH:
                _add_path(drawing, thing, box, matrix)
            continue
        mode = pdfium.FPDFTextObj_GetTextRenderMode(thing)
        if mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE:
            invisible.append(thing)
        elif mode == pdfium.FPDF_TEXTRENDERMODE_FILL and _fill(thing) == (255, 255, 255):
            white.append((thing, _box(thing, matrix)))
    width, height = page.get_size()
    drawing.objects, drawing.image_share = len(boxes), drawing.image_share / max(1, width * height)
    # Invisible text over a picture is what OCR has read there. White text shows on any shape.
    drawing.has_ocr = bool(invisible and drawing.image_share)
    hidden = [] if drawing.has_ocr else invisible
    hidden += [thing for thing, box in white if not any(map(box.overlaps, boxes))]
    drawing.hidden = set(map(address, hidden))
    return drawing


def address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _objects(parent: Any, matrix: Any, is_page: bool = True) -> Iterator[tuple[Any, int, Any]]:
    """Each object with its type and the matrix that places it. A form is a group of objects."""
    count = pdfium.FPDFPage_CountObjects if is_page else pdfium.FPDFFormObj_CountObjects
    get = pdfium.FPDFPage_GetObject if is_page else pdfium.FPDFFormObj_GetObject
    for place in range(count(parent)):
        thing = get(parent, place)
        if (kind := pdfium.FPDFPageObj_GetType(thing)) == pdfium.FPDF_PAGEOBJ_FORM:
            yield from _objects(thing, _own_matrix(thing).multiply(matrix), False)
        else:
            yield thing, kind, matrix


def _own_matrix(thing: Any) -> Any:
    pdfium.FPDFPageObj_GetMatrix(thing, matrix := pdfium.FS_MATRIX())
    return PdfMatrix.from_raw(matrix)


# A worker reads one page at a time, so all calls can write their results to the same places.
_EDGES, _COLOUR = [ctypes.c_float() for _ in range(4)], [ctypes.c_uint() for _ in range(4)]


def _box(thing: Any, matrix: Any) -> Box:
    pdfium.FPDFPageObj_GetBounds(thing, *_EDGES)
    return Box(*matrix.on_rect(*(edge.value for edge in _EDGES)))


def _fill(thing: Any) -> tuple[int, int, int] | None:
    is_known = pdfium.FPDFPageObj_GetFillColor(thing, *_COLOUR)
    return (_COLOUR[0].value, _COLOUR[1].value, _COLOUR[2].value) if is_known else None


def _picture(image: Any, box: Box) -> list[Shape]:
    """A picture that is one pixel wide or high only shades an area, and gives no shape."""
    pdfium.FPDFImageObj_GetImagePixelSize(image, across := ctypes.c_uint(), up := ctypes.c_uint())
    if min(across.value, up.value) <= 1:
        return []
    data = ctypes.create_string_buffer(pdfium.FPDFImageObj_GetImageDataRaw(image, None, 0))
    pdfium.FPDFImageObj_GetImageDataRaw(image, data, len(data))
    return [Shape(box, Kind.PICTURE, zlib.crc32(data))]


class _Stroke(NamedTuple):
    """A part of a path that is drawn without lifting the pen."""

    points: list[tuple[float, float]]
    lines: list[Box]
    curves: list[tuple[float, float]]  # Each curve has three points.


def _add_path(drawing: Drawing, path: Any, box: Box, matrix: Any) -> None:
    pdfium.FPDFPath_GetDrawMode(path, is_filled := ctypes.c_int(), is_stroked := ctypes.c_int())
    colour = _fill(path) if is_filled.value else None
    is_dark = colour is not None and sum(colour) < 3 * _PALEST_INK
    content = (pdfium.FPDFPath_CountSegments(path), colour)
    strokes = _regular_strokes(path, _own_matrix(path).multiply(matrix))
    if strokes is None:
        if is_dark or is_stroked.value:
            drawing.shapes.append(Shape(box, Kind.FREE, content, is_dark))
        return
    boxes = [Box.of_points(*zip(*stroke.points, strict=True)) for stroke in strokes]
    has_outline = bool(is_stroked.value)
    if len(boxes) == 2 and all(abs(a - b) <= _THICKEST_RULE for a, b in zip(*boxes, strict=True)):
        # Browsers draw an outline by filling the space between two shapes.
        strokes, is_dark, has_outline = strokes[:1], False, True
    for stroke, own in zip(strokes, boxes, strict=False):
        if min(own.width, own.height) <= _THICKEST_RULE:
            drawing.rules.append(own)
            continue
        shape = Shape(own, Kind.FRAME if stroke.lines else Kind.ROUND, content, is_dark)
        if has_outline and not shape.is_tick_box:
            drawing.sides += stroke.lines
        if is_dark or has_outline:
            drawing.shapes.append(shape)


def _regular_strokes(path: Any, matrix: Any) -> list[_Stroke] | None:
    """The path's strokes, or None if any has a slanting line, or many curves or sides."""
    strokes: list[_Stroke] = []
    x, y = _EDGES[:2]
    for place in range(pdfium.FPDFPath_CountSegments(path)):
        segment = pdfium.FPDFPath_GetPathSegment(path, place)
        pdfium.FPDFPathSegment_GetPoint(segment, x, y)
        point, step = matrix.on_point(x.value, y.value), pdfium.FPDFPathSegment_GetType(segment)
        if step == pdfium.FPDF_SEGMENT_MOVETO or not strokes:
            strokes.append(_Stroke([], [], []))
        elif step == pdfium.FPDF_SEGMENT_BEZIERTO:
            strokes[-1].curves.append(point)
            if len(strokes[-1].curves) > 3 * _MOST_CURVES:
                return None
        else:
            line = Box.of_points(*zip(strokes[-1].points[-1], point, strict=True))
            if min(line.width, line.height) > _ASKEW:
                return None
            if max(line.width, line.height) > _ASKEW:
                strokes[-1].lines.append(line)
            if len(strokes[-1].lines) > _MOST_SIDES:
                return None
        strokes[-1].points.append(point)
    is_open_curve = (
        one.curves and not one.lines and _is_apart(one.points[0], one.points[-1]) for one in strokes
    )
    return None if any(is_open_curve) else strokes


def _is_apart(first: tuple[float, float], second: tuple[float, float]) -> bool:
    return abs(first[0] - second[0]) + abs(first[1] - second[1]) > _ASKEW
