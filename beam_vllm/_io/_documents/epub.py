"""The text of an EPUB book, whose chapters are web pages."""

import io
import re

from beam_vllm._core import InputError
from beam_vllm._io._documents import html, marks
from beam_vllm._io._documents.package import linked_part, parse, parts_of
from beam_vllm._io._input import whole_text


def text_of(data: bytes) -> str:
    chapters = _chapters(parts_of(data))
    parts, pictures = parts_of(data, needed=chapters), marks.Pictures()
    if not _encrypted(parts).isdisjoint(chapters):
        raise InputError("the book is protected against copying; get a copy without DRM")
    return "\n".join(filter(None, (_chapter_text(name, parts, pictures) for name in chapters)))


def _chapters(parts: dict[str, bytes]) -> list[str]:
    """The names of the chapters' parts, in the order of reading."""
    name = parse(parts["META-INF/container.xml"]).find(".//{*}rootfile").get("full-path")
    book = parse(parts[name])
    addresses = {item.get("id"): item.get("href") for item in book.iter("{*}item")}
    return [linked_part(name, addresses[one.get("idref")]) for one in book.iter("{*}itemref")]


def _encrypted(parts: dict[str, bytes]) -> set[str]:
    """The names of the encrypted parts. A book that anyone may read can still encrypt its fonts."""
    listed = parse(parts.get("META-INF/encryption.xml", b"<none/>"))
    return {linked_part("", one.get("URI", "")) for one in listed.iter("{*}CipherReference")}


def _chapter_text(name: str, parts: dict[str, bytes], pictures: marks.Pictures) -> str:
    def sheet(address: str) -> str:
        return parts.get(linked_part(name, address), b"").decode(errors="replace")

    page = whole_text(name, io.BytesIO(parts[name]), None)
    # A chapter's title is often the name of its file, and a book's reader does not see it.
    page = re.sub(r"<title\b[^>]*/>|<title\b[^>]*>[^<]*</title>", "", page, count=1)
    return html.shown_text(page, pictures, sheet)
