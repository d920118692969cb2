"""A web page's text, as a browser shows it. Nothing that the page links to is fetched."""

import io
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import webencodings
from lxml import etree

from beam_vllm._io._documents import marks
from beam_vllm._io._input import whole_text

_UNSEEN = ("script", "style", "template", "datalist", "rp")
_BLOCKS = re.compile(
    "address|article|aside|blockquote|br|(fig)?caption|d[dlt]|details|div|fieldset|footer|form"
    "|h[1-6r]|header|legend|li|main|nav|[ou]l|p|pre|section|summary|t[dhr]|title"
)
_HIDDEN = re.compile(
    r"display\s*:\s*none|visibility\s*:\s*hidden|font-size\s*:\s*0(px|pt)?\s*(;|$)"
)
_LIST_STYLES = {"lower-alpha": "a", "upper-alpha": "A", "lower-roman": "i", "upper-roman": "I"}
_LIST_STYLES |= {"lower-latin": "a", "upper-latin": "A", "decimal": "1"}
_MOST_SPANNED = 1000
_PICTURES = ("img", "svg", "canvas")
_PLAYERS = ("audio", "iframe", "video")  # What they hold is shown only if they cannot play.
_WIDEST_SPACER = 3  # In pixels. Such pictures space a page out, or count its readers.
# A book's writer may shift small text by its position, with no `vertical-align`.
_RAISED = re.compile(r"(?s)vertical-align\s*:\s*super|font-size.*relative;\s*top:\s*-0?\.\d+em")
_LOWERED = re.compile(r"(?s)vertical-align\s*:\s*sub|font-size.*relative;\s*top:\s*0?\.\d+em")
_LATEX_OF_MATHML = {  # By an element's name and its number of parts.
    ("msup", 2): "%s^{%s}",
    ("msub", 2): "%s_{%s}",
    ("msubsup", 3): "%s_{%s}^{%s}",
    ("mfrac", 2): r"\frac{%s}{%s}",
    ("mroot", 2): "(%s)^{1/%s}",
}


def text_of(data: bytes, path: str, encoding: str | None) -> str:
    html = whole_text(path, io.BytesIO(data), encoding or _charset(data))
    return shown_text(html, marks.Pictures())


def shown_text(
    html: str, pictures: marks.Pictures, linked_sheet: Callable[[str], str] = lambda address: ""
) -> str:
    """The text of a page, a mail's body or a book's chapter.

    `linked_sheet` gives the style sheet at an address, for a book that holds its own.
    """
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True)
    # A browser shows what follows these tags, and lxml would drop it.
    root = etree.fromstring(re.sub(r"(?i)</(body|html)\s*>", "", html).encode(), parser)
    if fatal := parser.error_log.filter_from_fatals():
        raise SyntaxError(fatal[0].message)
    if root is None:
        return ""
    sheets = [
        linked_sheet(sheet.get("href", "")) if sheet.tag == "link" else sheet.text or ""
        for sheet in root.xpath("//style | //link[@rel='stylesheet']")
        if sheet.get("media") != "print"
    ]
    return marks.filled_lines(_Page(sheets, pictures).text(root))


def _charset(html: bytes) -> str | None:
    """What the page declares, as a browser takes that name. UTF-16 needs a byte-order mark."""
    found = re.search(rb"""(?i)<meta[^>]*charset=["']?(?!utf-16)([\w-]+)""", html[:4096])
    encoding = webencodings.lookup(found[1].decode()) if found else None
    return encoding.codec_info.name if encoding and encoding.name != "replacement" else None


class _Page:
    def __init__(self, sheets: list[str], pictures: marks.Pictures) -> None:
        """Of the page's style sheets, it knows the rules for one class or one id."""
        self._pictures = pictures
        self._rules: dict[str, str] = {}
        for sheet in sheets:
            css = re.sub(r"(?s)/\*.*?\*/", "", sheet)
            css = re.sub(r"@media[^{]*\{(?:[^{}]*\{[^{}]*\})*[^{}]*\}", "", css)
            for selectors, body in re.findall(r"([^{}]+)\{([^{}]*)\}", css):
                for selector in map(str.strip, selectors.split(",")):
                    self._rules[selector] = f"{self._rules.get(selector, '')};{body}"

    def _style(self, node: Any) -> str:
        names = [f".{name}" for name in node.get("class", "").split()] + [f"#{node.get('id')}"]
        rules = (self._rules.get(start + name, "") for name in names for start in ("", node.tag))
        return ";".join([*filter(None, rules), node.get("style", "")]).lower()

    def _is_seen(self, node: Any) -> bool:
        if not isinstance(node.tag, str) or node.tag in _UNSEEN or "hidden" in node.attrib:
            return False
        style = self._style(node)
        shown_last = re.findall(r"display\s*:\s*([\w-]+)", style)[-1:] not in ([], ["none"])
        is_spacer = len(node) and "font-size" in style  # Its children may have sizes of their own.
        return (
            shown_last
            or not (found := _HIDDEN.search(style))
            or bool(is_spacer and "size" in found[0])
        )

    def text(self, node: Any, is_preformatted: bool = False) -> str:
        """The spaces that must be kept are NULs."""
        if not self._is_seen(node):
            return ""
        if node.tag in _PICTURES or (node.tag == "input" and node.get("type") == "image"):
            return " " if _is_decoration(node) else f" {self._picture(node)} "
        if node.tag in _PLAYERS:
            return " " if _is_spacer(node) else f" {marks.OBJECT} "
        if node.tag in ("input", "select"):
            return f" {_value(node)} "
        if node.tag == "math":
            return f" {node.get('alttext') or _formula(node)} "
        if node.tag == "table":
            return self._table(node)
        style, is_preformatted = (
            self._style(node),
            is_preformatted or node.tag in ("pre", "textarea"),
        )
        font = re.search(r"font-family\s*:\s*([^;,]+)", style)
        font_name = font[1] if font else node.get("face", "")
        spaces = (" ", "\0") if is_preformatted else (r"\s+", " ")
        markers = self._markers(node, style)
        text = marks.in_font(re.sub(*spaces, node.text or ""), font_name)
        if node.tag in ("embed", "object"):
            text = f" {marks.OBJECT} {text}"
        for child in node:
            own = self.text(child, is_preformatted)
            text += (
                marks.list_item(markers.get(child, "-"), own) if own and child.tag == "li" else own
            )
            text += marks.in_font(re.sub(*spaces, child.tail or ""), font_name)
        text = re.sub("  +", " ", text)
        if node.tag in ("s", "del", "strike") or "line-through" in style:
            text = marks.struck(text)
        if node.tag == "sup" or _RAISED.search(style):
            text = marks.shifted(text, marks.RAISED)
        elif node.tag == "sub" or _LOWERED.search(style):
            text = marks.shifted(text, marks.LOWERED)
        return f"\n{text}\n" if _BLOCKS.fullmatch(node.tag) else text

    def _picture(self, node: Any) -> str:
        """What the page says that a picture or an icon shows, or else a mark that names it."""
        labels = (
            node.get("alt"),
            node.get("aria-label"),
            node.get("title"),
            node.findtext("title"),
        )
        address = node.get("data-src") or node.get("src", "")
        file = unquote(re.split("[?#]", address)[0])
        if text := marks.described(next(filter(None, labels), "")) or marks.named_picture(file):
            return text
        if node.tag not in _PICTURES and node.get("class"):  # An icon font draws it by its class.
            return f"[Picture: {' '.join(node.get('class').split())}]"
        mark = self._pictures.mark(address or etree.tostring(node, with_tail=False))
        texts = (" ".join(part.itertext()) for part in node.iter("text", "foreignobject"))
        return " ".join([mark, *" ".join(texts).split()])

    def _cell_text(self, cell: Any) -> str:
        """A cell's text. An icon that is all that a cell holds is its value, and no decoration."""
        if (text := self.text(cell)).strip():
            return text
        return " ".join(self._icons(cell)) or text

    def _icons(self, node: Any) -> list[str]:
        if not self._is_seen(node) or _is_spacer(node):
            return []
        classes = node.get("class", "")
        is_icon = "icon" in classes or (node.tag == "i" and classes) or node.get("aria-label")
        if node.tag in _PICTURES or (is_icon and not len(node)):
            return [self._picture(node)]
        return [icon for child in node for icon in self._icons(child)]

    def _markers(self, node: Any, style: str) -> dict[Any, str]:
        """The number of each item, if this is a numbered list."""
        if node.tag != "ol":
            return {}
        items = [item for item in node.iterchildren("li") if self._is_seen(item)]
        kind = next((kind for name, kind in _LIST_STYLES.items() if name in style), None)
        kind, step = kind or node.get("type") or "1", -1 if "reversed" in node.attrib else 1
        number, markers = _number(node, "start", len(items) if step < 0 else 1), {}
        for item in items:
            number = _number(item, "value", number)
            markers[item] = f"{marks.item_number(number, item.get('type') or kind)}."
            number += step
        return markers

    def _table(self, table: Any) -> str:
        """Whatever else a table holds, such as its caption, comes before its rows."""
        rows: list[list[marks.Cell]] = []
        others = [table.text or ""]

        def cell(node: Any) -> marks.Cell:
            down, across = (min(_number(node, n, 1), _MOST_SPANNED) for n in ("rowspan", "colspan"))
            down = down if down > 0 else _MOST_SPANNED
            return marks.Cell(self._cell_text(node), down, max(1, across))

        def walk(parent: Any) -> None:
            for node in filter(self._is_seen, parent):
                if node.tag == "tr":
                    rows.append([cell(one) for one in node if self._is_seen(one)])
                elif node.tag in ("thead", "tbody", "tfoot", "form"):
                    walk(node)
                else:
                    others.append(self.text(node))

        walk(table)
        return "\n" + "\n".join(others) + marks.table(rows)


def _is_spacer(node: Any) -> bool:
    sizes = (node.get("width", ""), node.get("height", ""))
    return any(size.isdecimal() and float(size) <= _WIDEST_SPACER for size in sizes)


def _is_decoration(picture: Any) -> bool:
    """Whether the page says so. An empty `alt` does not, as many writers give all pictures one."""
    is_declared = picture.get("aria-hidden") == "true" or picture.get("role") == "presentation"
    return not picture.get("alt") and (is_declared or _is_spacer(picture))


def _formula(node: Any) -> str:
    """Writes MathML as LaTeX, as far as powers, indices, fractions and roots go."""
    if node.tag in ("annotation", "annotation-xml"):
        return ""
    parts = [_formula(child) for child in node.iterchildren("*")]
    if form := _LATEX_OF_MATHML.get((node.tag, len(parts))):
        return form % tuple(parts)
    text = (node.text or "").strip() + "".join(parts)
    return f"\\sqrt{{{text}}}" if node.tag == "msqrt" else text


def _value(node: Any) -> str:
    """What a form's control holds. A placeholder is no value."""
    kind = node.get("type", "").lower()
    if node.tag == "select":
        options = list(node.iter("option"))
        chosen = [option for option in options if "selected" in option.attrib]
        chosen = chosen if "multiple" in node.attrib else chosen[-1:] or options[:1]
        real = (one for one in chosen if "disabled" not in one.attrib and one.get("value") != "")
        return ", ".join(" ".join("".join(option.itertext()).split()) for option in real)
    if kind in ("checkbox", "radio"):
        return marks.tick("checked" in node.attrib)
    return "" if kind in ("hidden", "password") else str(node.get("value", ""))


def _number(node: Any, name: str, default: int) -> int:
    found = re.match(r"\s*(-?\d{1,9})", node.get(name, ""))
    return int(found[1]) if found else default
