"""What people added to a PDF's page: a form's values, comments, strikes, stamps and ink."""

import ctypes
from typing import Any

import pypdfium2.raw as pdfium

from beam_vllm._io._documents import marks
from beam_vllm._io._documents.pdf.geometry import Box, Note

_HIDDEN_FLAGS = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_MARK_OF_KIND = {
    **dict.fromkeys((pdfium.FPDF_ANNOT_INK, pdfium.FPDF_ANNOT_CIRCLE), marks.DRAWING),
    **dict.fromkeys((pdfium.FPDF_ANNOT_SQUARE, pdfium.FPDF_ANNOT_POLYGON), marks.DRAWING),
    **dict.fromkeys((pdfium.FPDF_ANNOT_LINE, pdfium.FPDF_ANNOT_POLYLINE), marks.DRAWING),
    pdfium.FPDF_ANNOT_STAMP: marks.PICTURE,
    pdfium.FPDF_ANNOT_FILEATTACHMENT: marks.OBJECT,
}
# A link's contents describe it, and a pop-up repeats the comment that it belongs to.
_WITHOUT_COMMENTS = (pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_POPUP)


def annotations_of(pdf: Any, page: Any, quarters: int) -> tuple[list[Note], list[Box]]:
    """The notes, and the lines that strike text out, on the page turned by `quarters`."""
    notes, strikes, rect = [], [], pdfium.FS_RECTF()
    for place in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, place)
        kind = pdfium.FPDFAnnot_GetSubtype(annotation)
        pdfium.FPDFAnnot_GetRect(annotation, rect)
        box = Box.of_points([rect.left, rect.right], [rect.top, rect.bottom])
        if not pdfium.FPDFAnnot_GetFlags(annotation) & _HIDDEN_FLAGS:
            if kind == pdfium.FPDF_ANNOT_STRIKEOUT:
                strikes += _strikes(annotation, box, quarters)
            if text := " ".join(_text(pdf, annotation, kind).split()):
                is_field, is_graphic = kind == pdfium.FPDF_ANNOT_WIDGET, kind in _MARK_OF_KIND
                box = box.turned(quarters)
                if pdfium.FPDFAnnot_HasAttachmentPoints(annotation):
                    box = box._replace(left=box.right - 2)  # It goes after the words that it marks.
                notes.append(Note(text, box, is_field, is_graphic))
        pdfium.FPDFPage_CloseAnnot(annotation)
    return notes, strikes


def _text(pdf: Any, annotation: Any, kind: int) -> str:
    if kind in _WITHOUT_COMMENTS:
        return ""
    if kind == pdfium.FPDF_ANNOT_WIDGET:
        return _field_value(pdf.formenv, annotation)
    contents = _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if kind == pdfium.FPDF_ANNOT_FREETEXT:
        return contents
    return f"{_MARK_OF_KIND.get(kind, '')} {marks.comment(contents)}"


def _strikes(annotation: Any, whole: Box, quarters: int) -> list[Box]:
    boxes, corners = [], pdfium.FS_QUADPOINTSF()
    for place in range(pdfium.FPDFAnnot_CountAttachmentPoints(annotation)):
        pdfium.FPDFAnnot_GetAttachmentPoints(annotation, place, corners)
        xs, ys = ([getattr(corners, f"{axis}{n}") for n in range(1, 5)] for axis in "xy")
        boxes.append(Box.of_points(xs, ys))
    upright = (box.turned(quarters) for box in boxes or [whole])
    return [box._replace(bottom=box.middle, top=box.middle) for box in upright]


def _field_value(form: Any, field: Any) -> str:
    kind = pdfium.FPDFAnnot_GetFormFieldType(form, field) if form else -1
    if kind < 0:  # The file does not list it as a field of its form.
        return _string(pdfium.FPDFAnnot_GetStringValue, field, b"V")
    if kind in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON):
        return marks.tick(bool(pdfium.FPDFAnnot_IsChecked(form, field)))
    if kind == pdfium.FPDF_FORMFIELD_SIGNATURE:
        return "[Signature]" if pdfium.FPDFAnnot_HasKey(field, b"V") else ""
    if pdfium.FPDFAnnot_GetFormFieldFlags(form, field) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    # A list stores a code, and shows that code's label.
    labels = [
        _string(pdfium.FPDFAnnot_GetOptionLabel, form, field, place)
        for place in range(pdfium.FPDFAnnot_GetOptionCount(form, field))
        if pdfium.FPDFAnnot_IsOptionSelected(form, field, place)
    ]
    return ", ".join(labels) or _string(pdfium.FPDFAnnot_GetFormFieldValue, form, field)


def _string(getter: Any, *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    return buffer.raw[: max(0, size - 2)].decode("utf-16-le", "replace")
