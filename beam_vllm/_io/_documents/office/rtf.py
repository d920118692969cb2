"""Rewrites an RTF file, so that what anydoc would drop is plain text in it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from beam_vllm._io._documents import marks

# A group holds control words, pieces of text and further groups.
_Group = list["bytes | _Group"]

_TOKEN = re.compile(rb"\\[a-zA-Z]+(?:-?\d+)? ?|\\'[0-9a-fA-F]{2}|\\.|[{}]|[^\\{}]+", re.DOTALL)
_CONTROL_WORD = re.compile(rb"\\([a-zA-Z]+)(-?\d+)?")
_SHIFTS = {"super": marks.RAISED, "sub": marks.LOWERED, "nosupersub": ""}
_BREAKS = ("par", "line", "cell", "nestcell")
_CHARACTERS = {"", "u", "tab", "emdash", "endash", "bullet"}
_CHARACTERS |= {"lquote", "rquote", "ldblquote", "rdblquote"}
# These groups hold settings or data, and no text of the page.
_SETTINGS = {"fonttbl", "stylesheet", "listtable", "listtext", "pntext", "info", "pgdsctbl"}
_SETTINGS |= {"fldinst", "pict", "objdata"}
_NO_CHOICE = 25  # A form field with this result shows its default.


class _Look(NamedTuple):
    """How text is shown. A group starts with the look around it, and its changes end with it."""

    shift: str = ""
    font: str = ""  # Only the name of a font of symbols is kept.
    is_hidden: bool = False
    is_deleted: bool = False
    is_in_cell: bool = False


def rewritten(data: bytes) -> bytes:
    document = _parsed(data)
    rewriter = _Rewriter(document)
    body = b"".join(rewriter.contents(document, _Look()))
    return b"{%b\\par %b}" % (body, b"".join(rewriter.footers))


def _parsed(data: bytes) -> _Group:
    """The file's outermost group."""
    open_groups: list[_Group] = [[]]
    place = 1
    while found := _TOKEN.match(data, place):
        token, place = found[0], found.end()
        if token == b"{":
            group: _Group = []
            open_groups[-1].append(group)
            open_groups.append(group)
        elif token == b"}":
            if len(open_groups) == 1:
                break
            open_groups.pop()
        elif token.startswith(b"\\bin") and (word := _word(token))[0] == "bin":
            # Raw bytes follow, which may look like braces. A picture takes them in hex as well.
            end = place + max(0, word[1] or 0)
            open_groups[-1].append(b" " + data[place:end].hex().encode())
            place = end
        else:
            open_groups[-1].append(token)
    return open_groups[0]


def _word(token: "bytes | _Group") -> tuple[str, int | None]:
    """A control word's name and number. Anything else has an empty name."""
    found = _CONTROL_WORD.match(token) if isinstance(token, bytes) else None
    return (found[1].decode(), int(found[2]) if found[2] else None) if found else ("", None)


def _name(group: _Group) -> str:
    """The control word that a group starts with, which says what the group is."""
    return next((name for name, _ in map(_word, group[:3]) if name), "")


def _groups(group: _Group, name: str) -> Iterator[_Group]:
    """The groups of that name, at any depth within this one."""
    for inner in group:
        if isinstance(inner, list):
            yield from [inner] if _name(inner) == name else _groups(inner, name)


def _source(group: _Group) -> bytes:
    return b"{%b}" % b"".join(one if isinstance(one, bytes) else _source(one) for one in group)


def _escaped(text: str) -> bytes:
    """A group that shows this text, whatever the file's code page."""
    return b"{\\uc0 %b}" % b"".join(b"\\u%d " % ord(letter) for letter in text)


def _without(group: _Group, *names: str) -> _Group:
    """The group without these control words, and without the star that lets a reader skip it."""
    return [one for one in group if one != b"\\*" and _word(one)[0] not in names]


class _Rewriter:
    def __init__(self, document: _Group) -> None:
        self.footers: list[bytes] = []
        self._margins: set[bytes] = set()
        table = b"".join(map(_source, _groups(document, "fonttbl")))
        fonts = re.sub(rb"\{\\\*[^{}]*\}", b" ", table)  # Further names and codes of a font go.
        found = re.findall(rb"\\f(\d+)[^;]* (Symbol|Wingdings(?: 2)?) *;", fonts)
        self._symbol_fonts = {int(number): name.decode() for number, name in found}

    def contents(self, group: _Group, outer: _Look) -> Iterator[bytes]:
        """Yields the group's new source, without its braces."""
        look, is_fallback = outer, False
        for token in group:
            name, number = _word(token)
            if isinstance(token, list):
                yield self._group(token, look)
            elif name in _CHARACTERS and token != b"\\*" and (look.is_hidden or look.is_deleted):
                continue
            elif look.font and name in ("", "u") and token != b"\\*":
                # A character that is given by its number is followed by one for older readers.
                letters = chr((number or 0) % 0x10000) if name else _letters(token)[is_fallback:]
                yield _escaped(marks.in_font(letters, look.font))
                is_fallback = name == "u"
            elif name in _BREAKS:
                yield _shift_marks(look.shift, "") + token + _shift_marks("", look.shift)
            else:
                before, look = look, self._changed(look, name, number)
                yield token + _shift_marks(before.shift, look.shift)
        yield _shift_marks(look.shift, outer.shift)

    def _changed(self, look: _Look, name: str, number: int | None) -> _Look:
        if name in _SHIFTS:
            return look._replace(shift=_SHIFTS[name] if number != 0 else "")
        match name:
            case "plain":
                return _Look(is_in_cell=look.is_in_cell)
            case "intbl" | "pard":
                return look._replace(is_in_cell=name == "intbl")
            case "v":
                return look._replace(is_hidden=number != 0)
            case "deleted":
                return look._replace(is_deleted=number != 0)
            case "f":
                return look._replace(font=self._symbol_fonts.get(number or 0, ""))
        return look

    def _group(self, group: _Group, look: _Look) -> bytes:
        name = _name(group)
        if name == "listtext" and (look.is_in_cell or b"\\intbl" in _source(group)):
            # anydoc numbers no list within a table, so the number that was stored is shown.
            is_number = re.search(rb"[.)]", _source(group))
            return _source(_without(group, name, "pard")) if is_number else b"{- }"
        if name in _SETTINGS:
            return _source(group)
        if name == "annotation":
            return self._comment(group)
        if re.fullmatch("(header|footer)[lrf]?", name):
            return self._margin(group, name)
        if name == "shp" and not any(_groups(group, "shptxt")):
            # anydoc looks for no picture among a shape's properties.
            return b"".join(map(_source, list(_groups(group, "pict"))[:1]))
        if name == "shprslt":  # It repeats its shape for older readers.
            return b""
        if name == "field" and (shown := _form_field(group)):
            return shown
        return b"{%b}" % b"".join(self.contents(group, look))

    def _comment(self, group: _Group) -> bytes:
        words = [b" " if _word(one)[0] == "par" else one for one in _without(group, "annotation")]
        inner = b"".join(self.contents(_without(words, "pard"), _Look()))
        start, _, end = marks.apart(marks.comment("…")).partition("…")
        return _escaped(start) + b"{%b}" % inner + _escaped(end)

    def _margin(self, group: _Group, name: str) -> bytes:
        """A header stays where its section starts, and a footer goes last. Each comes once."""
        source = b"{%b}" % b"".join(self.contents(_without(group, name), _Look()))
        if source in self._margins:
            return b""
        self._margins.add(source)
        if name.startswith("header"):
            return source
        self.footers.append(source)
        return b""


def _shift_marks(before: str, after: str) -> bytes:
    """What stands where raised or lowered text starts or ends."""
    return _escaped(marks.LEVEL * bool(before) + after) if before != after else b""


def _letters(text: bytes) -> str:
    """The codes in a piece of text, as a font of symbols takes them."""
    if text.startswith(b"\\'"):
        return chr(int(text[2:], 16))
    return re.sub(r"[\\\r\n]", "", text.decode("latin-1"))


def _form_field(field: _Group) -> bytes:
    """The source of what a tick box or a list shows. Any other field gives nothing."""
    for form in _groups(field, "formfield"):
        # Word puts a field's settings in a further group.
        source = _source(form)
        settings = {name: int(n) for name, n in re.findall(rb"\\ff(type|res|defres)(\d+)", source)}
        result = settings.get(b"res", _NO_CHOICE)
        result = settings.get(b"defres", 0) if result == _NO_CHOICE else result
        if settings.get(b"type") == 1:
            return _escaped(marks.tick(result == 1))
        if settings.get(b"type") == 2:
            chosen = list(_groups(form, "ffl"))[result : result + 1]
            return b"".join(_source(_without(entry, "ffl")) for entry in chosen)
    return b""
