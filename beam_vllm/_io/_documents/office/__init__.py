"""The text of Word, PowerPoint, OpenDocument and RTF files, which anydoc parses.

anydoc drops superscripts, symbols, form fields, comments, headers and footers, and it keeps hidden
text. So each of those first becomes plain text in the file's own markup, or goes.

Only anydoc's `to_document` is called. That works in this process, and sends nothing anywhere.
"""

import io
import itertools
import re
import zipfile
from collections.abc import Iterable
from typing import Any

import anydoc
from lxml import etree

from beam_vllm._core import InputError
from beam_vllm._io._documents import marks
from beam_vllm._io._documents.office import open_document, rtf, slides
from beam_vllm._io._documents.office.word import Word
from beam_vllm._io._documents.package import parse, parts_of

_FIRST_NUMBER = {"decimal": "1", "lower_alpha": "a", "upper_alpha": "A"}
_FIRST_NUMBER |= {"lower_roman": "i", "upper_roman": "I"}
_EMBEDDED = "Embedded object: "  # anydoc describes one so, with the name of its program.
_SIMPLE_FRACTION = re.compile(r"(\d?)\\frac\{(\w+)\}\{(\w+)\}")


def text_of(data: bytes) -> str:
    data = rtf.rewritten(data) if data.startswith(b"{\\rtf") else _rewritten_zip(data)
    if (kind := anydoc.format_from_bytes(data)) in ("xlsx", "ods"):
        raise InputError("this is a workbook, and no document; give it as an input of its own")
    document = anydoc.to_document(data, kind)
    writer = _Writer(document)
    notes = (
        f"\n[{n}] {writer.blocks(note.blocks).strip()}" for n, note in enumerate(document.notes, 1)
    )
    return marks.filled_lines(writer.blocks(document.blocks) + "".join(notes))


def _rewritten_zip(data: bytes) -> bytes:
    parts, file = parts_of(data), io.BytesIO()
    word = Word(parts)
    with zipfile.ZipFile(file, "w") as rewritten:
        for name, content in parts.items():
            if re.fullmatch(r"word/(document|footnotes|endnotes)\d*\.xml", name):
                content = etree.tostring(word.rewritten(parse(content)))
            elif re.fullmatch(r"ppt/slides/[^/]+\.xml", name):
                content = etree.tostring(slides.rewritten(name, parts))
            elif name == "content.xml":
                content = etree.tostring(open_document.rewritten(parts))
            rewritten.writestr(name, content)
    return file.getvalue()


class _Writer:
    """Bold, italics and links' addresses are left out, as each character is paid for."""

    def __init__(self, document: Any) -> None:
        self._notes = {note.id: number for number, note in enumerate(document.notes, 1)}
        self._assets = {asset.id: asset.data for asset in document.assets}
        self._pictures = marks.Pictures()

    def blocks(self, blocks: Iterable[Any]) -> str:
        return "".join(f"\n{self._block(block)}\n" for block in blocks)

    def _block(self, block: Any) -> str:
        if block.kind == "list":
            return self._list(block.list)
        if block.kind == "table":
            cells = ([slot.cell for slot in row if slot.cell] for row in block.table.grid)
            return marks.table(
                [marks.Cell(self.blocks(one.blocks), one.row_span, one.col_span) for one in row]
                for row in cells
            )
        if block.kind == "math":
            return _formula(block.text)
        if block.kind == "code_block":
            return str(block.text).replace(" ", "\0")
        return self._inlines(block.content or ()) + self.blocks(block.blocks or ())

    def _list(self, items: Any) -> str:
        kind, lines = _FIRST_NUMBER.get(items.marker), []
        for number, item in enumerate(items.items, items.start):
            marker = f"{marks.item_number(number, kind)}." if kind else "-"
            lines.append(marks.list_item(item.marker_label or marker, self.blocks(item.blocks)))
        return "".join(lines)

    def _inlines(self, inlines: Iterable[Any]) -> str:
        text = ""
        for is_struck, run in itertools.groupby(
            inlines, lambda one: bool(one.style and one.style.strike)
        ):
            own = marks.with_gaps("".join(map(self._inline, run)))
            text += marks.struck(own) if is_struck else own
        return text

    def _inline(self, inline: Any) -> str:
        match inline.kind:
            case "link":
                return self._inlines(inline.content or ())
            case "image":
                return marks.apart(self._picture(inline))
            case "note_ref":
                return f"[{self._notes.get(inline.note_id, '')}]"
            case "line_break":
                return "\n"
            case "math":
                return _formula(inline.text)
            case "checkbox":
                return marks.tick(inline.checked) + " "
        return inline.text or ""

    def _picture(self, image: Any) -> str:
        if (description := marks.described(image.alt)).startswith(_EMBEDDED):
            return f"[Object: {description.removeprefix(_EMBEDDED)}]"
        content = self._assets.get(image.source.asset_id, image.source.url)
        return description or self._pictures.mark(content)


def _formula(latex: str) -> str:
    """A model reads LaTeX well, but a simple fraction is shorter as 1/2."""
    return _SIMPLE_FRACTION.sub(lambda m: f"{m[1]}{' ' * len(m[1])}{m[2]}/{m[3]}", latex)
