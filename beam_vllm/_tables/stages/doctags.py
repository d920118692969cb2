"""Turns DocTags, the markup that Docling's vision models write, into a page's plain text."""

import re
from dataclasses import dataclass

PICTURE = "[Picture]"
_BLOCK = re.compile(r"(?=<(?!loc_)[a-z_0-9]+><loc_\d)")  # A block starts with its kind and its box.
_PLACE = re.compile(r"<loc_(\d+)>")
_LINE_END = re.compile(r"<nl>|</[a-z_0-9]+>")
_CELL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|ched|rhed|srow)>")
_OTHER_TAG = re.compile(r"<[a-z_0-9]+>|<\|end_of_text\|>")
_LONGEST_AMOUNT = 20  # In characters.


@dataclass
class _Block:
    text: str
    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0

    def is_left_of(self, other: "_Block") -> bool:
        """Whether the two are on one line, which holds if each has the other's middle in it."""
        pairs = ((self, other), (other, self))
        is_level = all(a.top < (b.top + b.bottom) / 2 < a.bottom for a, b in pairs)
        is_as_high = self.bottom - self.top < 2 * (other.bottom - other.top)
        return is_level and is_as_high and self.right <= other.left


def plain_text(doctags: str) -> str:
    """Returns a line for each block and for each row of a table, and a mark for each picture.

    The model may give a receipt's prices only after all its items. So a short text with a digit
    joins the line that stands to its left on the page.
    """
    blocks: list[_Block] = []
    for block in filter(lambda one: one.text, map(_block_of, _BLOCK.split(doctags))):
        is_amount = len(block.text) <= _LONGEST_AMOUNT and re.search(r"\d", block.text)
        if beside := [one for one in blocks if is_amount and one.is_left_of(block)]:
            nearest = max(beside, key=lambda one: one.right)
            nearest.text += f" | {block.text}"
        else:
            blocks.append(block)
    return "\n".join(block.text for block in blocks)


def _block_of(tags: str) -> _Block:
    text = _LINE_END.sub("\n", tags.replace("<picture>", f"{PICTURE}\n"))
    lines = _OTHER_TAG.sub("", _CELL.sub(" | ", text)).split("\n")
    text = "\n".join(filter(None, (line.removeprefix(" | ").strip() for line in lines)))
    return _Block(text, *map(int, _PLACE.findall(tags)[:4]))
