"""Rewrites an OpenDocument file's markup, so that what anydoc would drop is plain text in it."""

from typing import Any

from lxml import etree

from beam_vllm._io._documents import marks
from beam_vllm._io._documents.package import attribute, parse

_TEXT, _DRAW, _FORM = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("text", "drawing", "form")
)
_FREEHAND = (f"{_DRAW}path", f"{_DRAW}polygon", f"{_DRAW}polyline")


def rewritten(parts: dict[str, bytes]) -> Any:
    root, styles = parse(parts["content.xml"]), parse(parts.get("styles.xml", b"<none/>"))
    if (body := root.find("{*}body/{*}text")) is not None:
        body[:0] = _margins(styles, "header")
        body.extend(_margins(styles, "footer"))
        # What is anchored to a page stands outside the paragraphs, where anydoc does not look.
        for shape in body.findall(f"{_DRAW}*"):
            shape.addprevious(paragraph := etree.Element(f"{_TEXT}p"))
            paragraph.append(shape)
    looks = {
        attribute(style, "name"): style.find("{*}text-properties")
        for part in (styles, root)
        for style in part.iter("{*}style")
    }
    for span in list(root.iter("{*}span", "{*}p")):
        _apply(looks.get(attribute(span, "style-name")), span)

    for note in list(root.iter("{*}annotation")):
        texts = map(_plain_text, note.iter(f"{_TEXT}p"))
        _replace(note, marks.comment(" ".join(texts)))
    controls = {attribute(one, "id"): one for one in root.iter(f"{_FORM}*")}
    for place in list(root.iter(f"{_DRAW}control")):
        if (control := controls.get(attribute(place, "control"))) is not None:
            _replace(place, _control_text(control))
    for field in list(root.iter("{*}fieldmark")):
        _replace(field, _field_text(field))
    # A page's number is stored as that of any one page, or as "<number>".
    for field in list(root.iter(f"{_TEXT}placeholder", f"{_TEXT}page-number")):
        _replace(field, "")
    _mark_freehand(root)
    _box_shapes(root)
    return root


def _margins(styles: Any, name: str) -> list[Any]:
    """The blocks of the headers or of the footers. Page styles repeat them, so each comes once."""
    found = styles.iter(*(f"{{*}}{name}{pages}" for pages in ("", "-first", "-left")))
    shown = {"".join(one.itertext()): one for one in found if attribute(one, "display") != "false"}
    return [block for margin in shown.values() for block in margin]


def _apply(look: Any, span: Any) -> None:
    """Hides, raises or lowers the span's text, or gives it its font's symbols, as `look` says."""
    position = (attribute(look, "text-position") or "0").split()[0].rstrip("%")
    if attribute(look, "display") == "none":
        span.text, span[:] = "", []
    elif span.text:
        span.text = marks.in_font(span.text, attribute(look, "font-name") or "")
        if position != "0":
            shift = marks.LOWERED if position.startswith(("sub", "-")) else marks.RAISED
            span.text = marks.shifted(span.text, shift)


def _plain_text(paragraph: Any) -> str:
    for space in paragraph.iter(f"{_TEXT}s", f"{_TEXT}tab", f"{_TEXT}line-break"):
        space.text = " "
    return "".join(paragraph.itertext())


def _control_text(control: Any) -> str:
    """What a form's control shows. It has its default until someone changes it."""

    def current(node: Any, name: str) -> str:
        return str(node.get(f"{_FORM}current-{name}", node.get(f"{_FORM}{name}", "")))

    kind, label = etree.QName(control).localname, control.get(f"{_FORM}label", "")
    if kind in ("checkbox", "radio"):
        is_on = current(control, "state") == "checked" or current(control, "selected") == "true"
        return f"{marks.tick(is_on)} {label}"
    if kind == "listbox":
        options = control.findall(f"{_FORM}option")
        chosen = [one for one in options if one.get(f"{_FORM}current-selected") == "true"]
        chosen = chosen or [one for one in options if one.get(f"{_FORM}selected") == "true"]
        return ", ".join(one.get(f"{_FORM}label", "") for one in chosen)
    if kind in ("password", "hidden") or control.get(f"{_FORM}echo-char"):
        return ""
    paragraphs = " ".join(map(_plain_text, control.iter(f"{_TEXT}p")))
    return label or paragraphs or current(control, "value")


def _field_text(field: Any) -> str:
    """What a tick box or a list shows that came from a Word form."""

    def values(name: str) -> list[str]:
        return [attribute(one, "value") or "" for one in field if attribute(one, "name") == name]

    if (attribute(field, "type") or "").endswith("FORMCHECKBOX"):
        return marks.tick(values("Checkbox_Checked") == ["true"])
    chosen = int("".join(values("Dropdown_Selected")) or 0)
    return "".join(values("Dropdown_ListEntry")[chosen : chosen + 1])


def _mark_freehand(root: Any) -> None:
    """One mark stands for all those of a paragraph or a slide, as an icon may be made of dozens."""
    firsts: dict[Any, Any] = {}
    for shape in root.iter(*_FREEHAND):
        if not "".join(shape.itertext()).strip():
            firsts.setdefault(next(shape.iterancestors(f"{_TEXT}p", f"{_DRAW}page"), root), shape)
    for shape in firsts.values():
        _replace(shape, marks.DRAWING)


def _box_shapes(root: Any) -> None:
    """Makes a text box of each shape with text in a paragraph, whose lines anydoc would join."""
    for shape in root.findall(f".//{_TEXT}p//{_DRAW}*"):
        blocks = shape.findall(f"{_TEXT}*")
        if blocks and etree.QName(shape).localname not in ("text-box", "image"):
            shape.tag = f"{_DRAW}frame"
            etree.SubElement(shape, f"{_DRAW}text-box").extend(blocks)


def _replace(node: Any, text: str) -> None:
    """Puts text in a node's place: within its paragraph, or else in a text box on its slide."""
    is_inline = next(node.iterancestors(f"{_TEXT}p", f"{_TEXT}h"), None) is not None
    node.clear(keep_tail=True)
    node.tag = f"{_TEXT}span" if is_inline else f"{_DRAW}frame"
    if not is_inline:
        node = etree.SubElement(etree.SubElement(node, f"{_DRAW}text-box"), f"{_TEXT}p")
    node.text = marks.apart(text)
