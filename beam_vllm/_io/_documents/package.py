"""Unpacks the zip of markup that an office file or an EPUB book is."""

import io
import posixpath
import zipfile
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from lxml import etree

from beam_vllm._core import InputError
from beam_vllm._io._documents import MAX_DOCUMENT_BYTES, TOO_BIG

_MARKUP = (".xml", ".rels", ".xhtml", ".html", ".htm", ".opf", ".css", "mimetype")


def parts_of(data: bytes, needed: Collection[str] = ()) -> dict[str, bytes]:
    """Each part by its name. Only markup and the `needed` parts are unpacked.

    A checksum stands in for any other, such as a picture, which tells those that are alike.
    """
    archive = zipfile.ZipFile(io.BytesIO(data))
    markup = {name for name in archive.namelist() if name.endswith(_MARKUP)} | set(needed)
    if sum(archive.getinfo(name).file_size for name in markup) > MAX_DOCUMENT_BYTES:
        raise InputError(TOO_BIG)
    return {
        one.filename: archive.read(one.filename) if one.filename in markup else b"%d" % one.CRC
        for one in archive.infolist()
    }


def parse(content: bytes) -> Any:
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False))


def linked_part(part: str, address: str) -> str:
    """The name of the part that an address within `part` points to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(part), unquote(address))).lstrip("/")


def attribute(node: Any, name: str = "val") -> str | None:
    """An attribute's value, whatever its namespace, which differs between Word's two dialects."""
    items = node.attrib.items() if node is not None else ()
    return next((value for key, value in items if key.rpartition("}")[2] == name), None)
