"""Reads a document as one row, or as a row for each of its pages."""

import io

from beam_vllm._core import (
    Failure,
    InputError,
    Page,
    Row,
    checksum_of,
    describe,
    extension,
    in_worker,
    is_pdf,
    set_to,
    setting,
)
from beam_vllm._io._documents import marks
from beam_vllm._io._input import MAX_ROW_CHARS, TOO_LONG, open_input, unreadable, whole_text

MAX_DOCUMENT_BYTES = 100_000_000

TOO_BIG = f"the document is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes; split it"
READ_SCANS = (
    f"to have a vision model write it out, set {setting('ocr_model')}, or for a row for each page, "
    f"{set_to('input_format', 'pages')}"
)
_SIGNATURES_OF_IMAGES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"GIF8", b"RIFF")
_SIGNATURES_OF_OTHERS = (b"\xd0\xcf\x11\xe0", b"PAR1\x15")
PICTURES = ("jpg", "jpeg", "png", "tif", "tiff", "webp", "bmp", "gif")
_OFFICE = ("docx", "pptx", "odt", "odp", "rtf")


def read_document(path: str, encoding: str | None, scan_size: int | None) -> Row | Failure:
    """Returns a document's row. A file that cannot be read fails alone, as any other row does.

    With a `scan_size`, a scanned page or a photo is no fault. The text then has a mark in its
    place, which names a picture of that size.
    """
    try:
        text = _text_of(path, _read(path), encoding, scan_size)
    except InputError as error:
        return unreadable(path, 1, describe(error).rstrip("."))
    if len(text) > MAX_ROW_CHARS:
        return unreadable(path, 1, TOO_LONG)
    return Row({"path": path, "text": text}, path, 1)


def read_pages(path: str, size: int) -> list[Row | Failure]:
    """A page whose text cannot be read, as a scan's cannot, has an empty `text`."""
    try:
        data = _read(path)
        texts = in_worker(f"{__name__}.pdf:page_texts", "", lambda: data)
    except InputError as error:
        return [unreadable(path, 1, describe(error).rstrip("."))]
    checksum = checksum_of(data)
    return [
        Row(
            {"path": path, "page": n, "text": text, "image": str(Page(path, n, size, checksum))},
            path,
            n,
        )
        for n, text in enumerate(texts, 1)
    ]


def _read(path: str) -> bytes:
    with open_input(path) as stream:
        data = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(TOO_BIG)
    return data


def _text_of(path: str, data: bytes, encoding: str | None, scan_size: int | None) -> str:
    kind = extension(path)
    if data.startswith(_SIGNATURES_OF_IMAGES) or kind in PICTURES:
        if not scan_size:
            raise InputError(f"this is a picture; {READ_SCANS}")
        return str(in_worker(f"{__name__}.pdf:text_with_scans", "", lambda: data, scan_size))
    if data.startswith(_SIGNATURES_OF_OTHERS):
        raise InputError(
            "this is an old Office file or a table, or it has a password; save it as .docx, .pptx "
            "or PDF"
        )
    if kind == "pdf" or (is_pdf(data) and data.lstrip().startswith(b"%PDF-")):
        reader = "text_with_scans" if scan_size else "whole_text"
        text = in_worker(f"{__name__}.pdf:{reader}", "", lambda: data, *filter(None, [scan_size]))
    elif kind == "epub":
        text = in_worker(f"{__name__}.epub:text_of", "", lambda: data)
    elif kind in _OFFICE or data.startswith((b"PK\x03\x04", b"{\\rtf")):
        text = in_worker(f"{__name__}.office:text_of", "", lambda: data)
    elif kind in ("html", "htm", "xhtml"):
        text = in_worker(f"{__name__}.html:text_of", "", lambda: data, path, encoding)
    elif kind == "eml":
        text = in_worker(f"{__name__}.mail:text_of", "", lambda: data, path, encoding)
    else:
        return whole_text(path, io.BytesIO(data), encoding)
    if not marks.has_text(text):
        raise InputError(
            f"the document has no text; if it is a scan, save it as a PDF, and {READ_SCANS}"
        )
    return str(text)
