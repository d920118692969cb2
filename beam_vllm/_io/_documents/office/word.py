"""Rewrites a Word file's markup, so that what anydoc would drop is plain text in it."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from lxml import etree

from beam_vllm._io._documents import marks
from beam_vllm._io._documents.package import attribute, parse

_SHIFTS = {"superscript": marks.RAISED, "subscript": marks.LOWERED}
_OFF = ("0", "false", "off")
_DEEPEST_STYLE = 20
_GRAPHICS = ("drawing", "pict", "object", "contentPart", "AlternateContent")


class Word:
    """Knows one file's styles, comments, headers and footers, and rewrites its parts."""

    def __init__(self, parts: dict[str, bytes]) -> None:
        def found(pattern: str, tag: str) -> Iterator[Any]:
            for name in sorted(
                name for name in parts if re.fullmatch(rf"word/{pattern}\.xml", name)
            ):
                yield from parse(parts[name]).iter(f"{{*}}{tag}")

        self._styles = {attribute(one, "styleId"): one for one in found("styles", "style")}
        self._comments = {attribute(one, "id"): one for one in found("comments", "comment")}
        # Sections repeat their headers and footers, so each text is taken once.
        self._headers, self._footers = (
            [*{"".join(one.itertext()): one for one in found(rf"{name}\d*", tag)}.values()]
            for name, tag in (("header", "hdr"), ("footer", "ftr"))
        )

    def rewritten(self, root: Any) -> Any:
        if (body := root.find("{*}body")) is not None:
            for margin in self._headers + self._footers:
                _mark_pictures(margin)
            body[:0] = [block for header in self._headers for block in header]
            body.extend([block for footer in self._footers for block in footer])
        for control in list(root.iter("{*}sdt")):
            if _is_on(control.find("{*}sdtPr/{*}showingPlcHdr")):
                for text in control.iter("{*}t"):
                    text.text = ""
        for paragraph in root.iter("{*}p"):
            self._number_by_style(paragraph)
        for run in list(root.iter(f"{{{etree.QName(root).namespace}}}r")):
            self._rewrite_run(run)
        return root

    def _styled(self, style_reference: Any, path: str) -> Any:
        """The property at `path` in that style, or in one that it is based on."""
        for _ in range(_DEEPEST_STYLE):
            if (
                style_reference is None
                or (style := self._styles.get(attribute(style_reference))) is None
            ):
                break
            if (found := style.find(path)) is not None:
                return found
            style_reference = style.find("{*}basedOn")
        return None

    def _number_by_style(self, paragraph: Any) -> None:
        """anydoc numbers a heading at the right level only if the paragraph itself says so."""
        style = paragraph.find("{*}pPr/{*}pStyle")
        numbering = self._styled(style, "{*}pPr/{*}numPr")
        if numbering is not None and paragraph.find("{*}pPr/{*}numPr") is None:
            style.addnext(copy.deepcopy(numbering))

    def _property(self, run: Any, name: str) -> Any:
        path, paragraph = f"{{*}}rPr/{{*}}{name}", next(run.iterancestors("{*}p"), run)
        styles = (run.find("{*}rPr/{*}rStyle"), paragraph.find("{*}pPr/{*}pStyle"))
        found = (run.find(path), *(self._styled(style, path) for style in styles))
        return next((one for one in found if one is not None), None)

    def _rewrite_run(self, run: Any) -> None:
        if _is_on(self._property(run, "vanish")):
            run[:] = run.findall("{*}fldChar")  # A field must keep its start and its end.
            return
        font = attribute(self._property(run, "rFonts"), "ascii") or ""
        for child in list(run):
            tag = etree.QName(child).localname if isinstance(child.tag, str) else ""
            if tag == "t":
                child.text = marks.in_font(child.text or "", font)
            elif text := self._shown_for(tag, child):
                _add_text_before(child, text)
                if tag != "fldChar":
                    run.remove(child)
        if mark := _SHIFTS.get(attribute(self._property(run, "vertAlign")) or ""):
            for text in run.iterchildren("{*}t"):
                text.text = marks.shifted(text.text or "", mark)

    def _shown_for(self, tag: str, node: Any) -> str:
        if tag == "tab":
            return marks.TAB
        if tag == "sym":
            code = int(attribute(node, "char") or "20", 16)
            return marks.in_font(chr(code), attribute(node, "font") or "")
        if (
            tag == "commentReference"
            and (comment := self._comments.get(attribute(node, "id"))) is not None
        ):
            texts = ("".join(t.text or "" for t in p.iter("{*}t")) for p in comment.iter("{*}p"))
            return marks.apart(marks.comment(" ".join(texts)))
        if tag in _GRAPHICS and (mark := _mark_of(node)):
            return marks.apart(mark)
        if tag != "fldChar":
            return ""
        if (box := node.find("{*}ffData/{*}checkBox")) is not None:
            checked = box.find("{*}checked")
            return marks.tick(_is_on(box.find("{*}default") if checked is None else checked))
        if (choices := node.find("{*}ffData/{*}ddList")) is not None:
            entries = [attribute(entry) or "" for entry in choices.iter("{*}listEntry")]
            chosen = attribute(choices.find("{*}result")) or attribute(choices.find("{*}default"))
            return "".join(entries[int(chosen or 0) :][:1])
        return ""


def _is_on(switch: Any) -> bool:
    return switch is not None and attribute(switch) not in _OFF


def _mark_of(graphic: Any) -> str:
    """The mark of a graphic that anydoc would pass over. Plain lines and boxes have none."""

    def has(*tags: str) -> bool:
        return next(graphic.iter(*(f"{{*}}{tag}" for tag in tags)), None) is not None

    if has("txbxContent"):
        return ""
    if has("control"):  # An ActiveX control keeps its value in a binary part.
        return marks.OBJECT
    is_freehand = has("contentPart", "custGeom") and not has("blip")
    return marks.DRAWING if is_freehand else ""


def _mark_pictures(margin: Any) -> None:
    """Marks a header's or footer's pictures, whose links would lead astray from the body."""
    for run in list(margin.iter("{*}r")):
        for graphic in run.xpath("*[.//*[local-name()='blip' or local-name()='imagedata']]"):
            if graphic.find(".//{*}txbxContent") is None:
                description = marks.described(attribute(graphic.find(".//{*}docPr"), "descr"))
                _add_text_before(graphic, marks.apart(description or marks.PICTURE))
                run.remove(graphic)


def _add_text_before(node: Any, text: str) -> None:
    """`node` is a child of a run."""
    added = etree.Element(etree.QName(etree.QName(node.getparent()).namespace, "t"))
    added.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    added.text = text
    node.addprevious(added)
