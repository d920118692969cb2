"""How plain text shows what a reader sees: struck and raised text, ticks, pictures and tables."""

import re
import string
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

# The letters and signs of the Symbol font, from its code 0x20 and from its code 0xA0.
_SYMBOL = dict(
    enumerate(
        " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_"
        "‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼",
        0x20,
    )
) | dict(
    enumerate(
        "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…|—↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊〈®©™∑",
        0xA0,
    )
)
_WINGDINGS = {
    0xFC: "✓",
    0xFB: "✗",
    0xFE: "☑",
    0xFD: "☒",
    0x78: "☒",
    0xE0: "→",
    0xE8: "→",
    0x20: " ",
}
_WINGDINGS |= dict.fromkeys((0xA8, 0x6F, 0x70, 0x71, 0x72), "☐")
_WINGDINGS_2 = {
    0x50: "✓",
    0x4F: "✗",
    0x52: "☑",
    0x53: "☒",
    0x54: "☒",
    0xA3: "☐",
    0x2A: "☐",
    0x20: " ",
}
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_NEEDS_NO_MARK = re.compile(r"st|nd|rd|th|[®™©*†‡°]+|\[\w+\]")
_LONGEST_REPEATED_CELL = 100
_FILE_NAME = re.compile(r"(?i)(?:^|[/\\])([^/\\\][]{1,60}\.(?:png|jpe?g|gif|svg|webp|bmp|tiff?))$")
_UNREAD = re.compile(r"\[(Picture|Drawing|Object)( \d+|: [^]\n]*)?\]")
PICTURE, DRAWING = "[Picture]", "[Drawing]"
OBJECT = "[Object]"  # Something embedded that is no picture, such as a video or a workbook.
# These stand around raised and lowered text until the text beside it is known.
RAISED, LOWERED, LEVEL = "\uf8f0", "\uf8f1", "\uf8f2"
TAB = "\uf8f3"  # anydoc would turn a real one into a space.
_GAP = "\uf8f4"  # It becomes a space, unless there is one beside it already.
_SHIFTED = re.compile(f"([{RAISED}{LOWERED}])([^{RAISED}-{LEVEL}]*){LEVEL}(?=(\\w?))")
_SEAM = re.compile(f"([{RAISED}{LOWERED}])([^{RAISED}-{LEVEL}]*){LEVEL}\\1")


def struck(text: str) -> str:
    """Spaces stay outside the marks, and each line has its own."""
    return re.sub(r"\S(?:[^\n]*\S)?", lambda found: f"~~{found[0]}~~", text.replace("~~", ""))


def shifted(text: str, shift: str) -> str:
    """`shift` is RAISED or LOWERED."""
    return f"{shift}{text}{LEVEL}"


def with_shifts(text: str) -> str:
    """Writes raised text as `10^6` or `e^(n+1)`, and lowered text as `x_1`."""

    def written(found: re.Match[str]) -> str:
        inner = found[2].strip()
        if not inner or _NEEDS_NO_MARK.fullmatch(inner):
            return found[2]
        # Brackets are needed where the reader could not tell where the shifted text ends.
        is_plain = re.fullmatch(r"[-−]?\d+" if found[3].isalpha() else r"[-−]?\w+", inner)
        inner = inner if is_plain and not found[3].isdigit() else f"({inner})"
        return "^_"[found[1] == LOWERED] + inner + found[2][len(found[2].rstrip()) :]

    while (joined := _SEAM.sub(r"\1\2", text)) != text:
        text = joined
    return re.sub(f"[{RAISED}-{LEVEL}]", "", _SHIFTED.sub(written, text))


def tick(is_checked: bool) -> str:
    return "[x]" if is_checked else "[ ]"


def apart(text: str) -> str:
    """Keeps added text from running into its neighbours, once `with_gaps` has joined them."""
    return f"{_GAP}{text}{_GAP}"


def with_gaps(text: str) -> str:
    return re.sub(f" ?{_GAP}[ {_GAP}]*", " ", text)


def comment(text: str) -> str:
    """Writes a comment on one line. An empty one gives nothing."""
    return f"[Comment: {' '.join(text.split())}]" if text.strip() else ""


class Pictures:
    """Marks one document's pictures. Those that are alike get the same number.

    A table whose cells hold pictures of ticks and crosses so still shows which cells differ.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, dict[Hashable, int]] = {}

    def mark(self, content: Hashable, kind: str = "Picture") -> str:
        numbers = self._numbers.setdefault(kind, {})
        return f"[{kind} {numbers.setdefault(content, len(numbers) + 1)}]"


def described(description: str | None) -> str:
    """What stands for a picture with this description. Many writers give it the file's name."""
    text = " ".join((description or "").split())
    return named_picture(text) or text


def named_picture(address: str) -> str:
    """The mark of the picture in that file, or nothing if this is no picture's file name."""
    return f"[Picture: {found[1]}]" if (found := _FILE_NAME.search(address)) else ""


def has_text(text: str) -> bool:
    """Whether there is more than the marks of what could not be read, and the signs around them."""
    return bool(_UNREAD.sub("", text).strip(string.whitespace + "|;-\xa0"))


def in_font(text: str, font: str) -> str:
    """Symbol and Wingdings draw other signs than their letters. Word stores those from U+F000."""
    name = font.strip("'\" ").lower()
    table = {"symbol": _SYMBOL, "wingdings": _WINGDINGS, "wingdings 2": _WINGDINGS_2}.get(name)
    if table is None:
        return text
    codes = (ord(c) - 0xF000 if 0xF020 <= ord(c) <= 0xF0FF else ord(c) for c in text)
    return "".join(table.get(code, "•" if 0x20 < code <= 0xFF else chr(code)) for code in codes)


def item_number(number: int, kind: str) -> str:
    """`kind` is how the first item would be numbered: 1, a, A, i or I."""
    text = str(number)
    if kind in "aA" and number > 0:
        text = string.ascii_lowercase[(number - 1) % 26] * min(9, (number - 1) // 26 + 1)
    elif kind in "iI" and 0 < number < 4000:
        text = ""
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            text += letters * count
    return text.upper() if kind.isupper() else text


def list_item(marker: str, text: str) -> str:
    """The later lines are indented, with NULs that `filled_lines` turns into spaces."""
    return f"\n{marker} " + "\n\0\0".join(line for line in _lines(text)) + "\n"


class Cell(NamedTuple):
    text: str
    rows: int = 1
    columns: int = 1


def table(rows: Iterable[Sequence[Cell]]) -> str:
    """A line for each row. A merged cell is in each of its rows, in its first column."""
    grid: list[dict[int, str]] = []
    own_cells = []
    for top, cells in enumerate(rows := list(rows)):
        grid += [{} for _ in range(top + 1 - len(grid))]
        own_cells.append(len(cells))
        column = 0
        for cell in cells:
            while column in grid[top]:
                column += 1
            bottom = min(top + cell.rows, len(rows))
            grid += [{} for _ in range(bottom - len(grid))]
            for row in range(top, bottom):
                grid[row].update(dict.fromkeys(range(column, column + cell.columns), ""))
                if row == top or len(cell.text) <= _LONGEST_REPEATED_CELL:
                    grid[row][column] = cell.text
            column += cell.columns
    # A column that is empty in every row is only there for spacing.
    used = sorted({column for row in grid for column, text in row.items() if text.strip()})
    lines = []
    for by_column, count in zip(grid, own_cells, strict=True):
        texts = [by_column.get(column, "") for column in used]
        if len(used) == 1 or (count == 1 and not any(map(str.strip, texts[1:]))):
            lines.append("".join(texts))  # It is page layout or a heading, and keeps its lines.
        elif any(map(str.strip, texts)):
            lines.append(" | ".join(map(_on_one_line, texts)))
    return "\n" + "\n".join(lines) + "\n"


def _on_one_line(text: str) -> str:
    """Semicolons part a cell's lines, and slashes the cells of a table within it."""
    lines = [" ".join(line.replace("\0", " ").replace(TAB, " ").split()) for line in _lines(text)]
    ends = [line if line[-1] in ".,;:!?" else f"{line};" for line in lines[:-1] if line]
    return " ".join([*ends, *lines[-1:]]).replace("|", "/")


def _lines(text: str) -> list[str]:
    return [line.strip(" ") for line in text.split("\n") if line.strip()]


def filled_lines(text: str) -> str:
    """The finished text: no empty lines, and no outer spaces but those that NULs stand for."""
    return "\n".join(_lines(with_shifts(text.replace(TAB, "\t")))).replace("\0", " ")
