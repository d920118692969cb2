"""Rewrites a PowerPoint slide's markup, so that what anydoc would drop is plain text in it."""

import posixpath
from collections.abc import Iterator
from typing import Any

from lxml import etree

from beam_vllm._io._documents import marks
from beam_vllm._io._documents.package import attribute, linked_part, parse

_DRAWING_ML = "http://schemas.openxmlformats.org/drawingml/2006/main"


def rewritten(name: str, parts: dict[str, bytes]) -> Any:
    slide = parse(parts[name])
    for run in slide.iter("{*}r"):
        _rewrite_run(run)
    if (shapes := slide.find("{*}cSld/{*}spTree")) is not None:
        # One mark stands for them all, as a single icon may be made of dozens.
        if any(map(_is_freehand, shapes.iter("{*}sp", "{*}contentPart"))):
            _add_text_box(shapes, marks.DRAWING)
        for comment in _comments(name, parts):
            _add_text_box(shapes, marks.comment(comment))
    return slide


def _rewrite_run(run: Any) -> None:
    look, text = run.find("{*}rPr"), run.find("{*}t")
    if look is None or text is None:
        return
    # Only the codes from U+F000 are in the run's symbol font.
    font, pieces = attribute(look.find("{*}sym"), "typeface") or "", text.text or ""
    text.text = "".join(marks.in_font(c, font) if "\uf020" <= c <= "\uf0ff" else c for c in pieces)
    if height := float(look.get("baseline", "0").rstrip("%")):
        text.text = marks.shifted(text.text, marks.RAISED if height > 0 else marks.LOWERED)


def _is_freehand(shape: Any) -> bool:
    """Whether it is ink, or an outline of its own that holds no text."""
    has_own_outline = shape.find("{*}spPr/{*}custGeom") is not None
    return shape.tag.endswith("}contentPart") or (has_own_outline and not shape.findtext(".//{*}t"))


def _comments(slide: str, parts: dict[str, bytes]) -> Iterator[str]:
    """The texts of a slide's comments, each before its replies."""
    folder, file = posixpath.split(slide)
    for link in parse(parts.get(f"{folder}/_rels/{file}.rels", b"<none/>")).iter("{*}Relationship"):
        part = parts.get(linked_part(slide, link.get("Target", "")))
        if not (part and link.get("Type", "").endswith("/comments")):
            continue
        for note in parse(part).iter("{*}cm", "{*}reply"):
            # The older format has a plain text, and the newer one has paragraphs.
            pieces = note.findall("{*}text") + note.findall("{*}txBody/{*}p")
            yield " ".join("".join(piece.itertext()) for piece in pieces)


def _add_text_box(shapes: Any, text: str) -> None:
    node = shapes
    for tag in ("sp", "txBody"):
        node = etree.SubElement(node, etree.QName(etree.QName(shapes).namespace, tag))
    for tag in ("p", "r", "t"):
        node = etree.SubElement(node, etree.QName(_DRAWING_ML, tag))
    node.text = text
