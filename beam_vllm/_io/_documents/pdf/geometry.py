"""The things on a PDF's page, and their places. Distances are in points, and y grows upward."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

import numpy as np

WORDS_OF_PROSE = 6  # In a line.
_WIDEST_SPACE_OF_PROSE, _SHORTEST_UNSPACED = 1.5, 10  # In heights of the line.


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @classmethod
    def of_points(cls, xs: Sequence[float], ys: Sequence[float]) -> "Box":
        return cls(min(xs), min(ys), max(xs), max(ys))

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> "Box":
        lefts, bottoms, rights, tops = zip(*boxes, strict=True)
        return cls(min(lefts), min(bottoms), max(rights), max(tops))

    @property
    def middle(self) -> float:
        return (self.bottom + self.top) / 2

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def overlaps(self, other: "Box") -> bool:
        is_level = self.bottom < other.top and other.bottom < self.top
        return is_level and self.shares_column(other)

    def shares_column(self, other: "Box") -> bool:
        """Whether one would hit the other if it moved up or down."""
        return self.left < other.right and other.left < self.right

    def shared_height(self, other: "Box") -> float:
        """Negative by the gap, if one is above the other."""
        return min(self.top, other.top) - max(self.bottom, other.bottom)

    def is_level_with(self, other: "Box") -> bool:
        return self.shared_height(other) > 0.4 * min(self.height, other.height)

    def distance_across(self, other: "Box") -> float:
        return max(0, self.left - other.right, other.left - self.right)

    def turned(self, quarters: int) -> "Box":
        """Its place if the page is turned clockwise. This also works on a box of arrays."""
        left, bottom, right, top = self
        for _ in range(quarters % 4):
            left, bottom, right, top = bottom, -right, top, -left
        return Box(left, bottom, right, top)


class Note(NamedTuple):
    """A form's value, a tick, a comment, or the mark of something that is drawn."""

    text: str
    box: Box
    is_field: bool = False
    is_graphic: bool = False


@dataclass
class Characters:
    """A page's characters as the file stores them, placed as if their text ran from the left."""

    codes: np.ndarray
    left: np.ndarray
    bottom: np.ndarray
    right: np.ndarray
    top: np.ndarray
    _: KW_ONLY
    quarters: int  # How far the page was turned for that.
    baseline: Callable[[int], float]  # Of the character at a place. Few are asked for it.

    HYPHEN: ClassVar[int] = 0xFFFE  # One that ends a line.

    @property
    def edges(self) -> tuple[np.ndarray, ...]:
        return self.left, self.bottom, self.right, self.top

    def within(self, box: Box) -> np.ndarray:
        """For each character, whether it is no space and has its centre in the box."""
        across, up = (self.left + self.right) / 2, (self.bottom + self.top) / 2
        is_inside = (box.left < across) & (across < box.right) & (box.bottom < up) & (up < box.top)
        return is_inside & (self.codes > 32)


class Span(NamedTuple):
    """A word, or a cell."""

    text: str
    left: float
    right: float

    def distance(self, other: "Span") -> float:
        """Negative by as much as they overlap."""
        return max(self.left, other.left) - min(self.right, other.right)


class Line:
    def __init__(self, words: list[Span], bottom: float, top: float) -> None:
        self.words = words
        _, lefts, rights = zip(*words, strict=True)
        self.box = Box(min(lefts), bottom, max(rights), top)
        self.height = height = max(1, top - bottom)
        # The gap after each word, in heights of the line. Words may run to the left as well.
        self.gaps = [
            (b.left - a.right if b.left > a.left else a.left - b.right) / height
            for a, b in itertools.pairwise(words)
        ]

    @functools.cached_property
    def is_prose(self) -> bool:
        """Whether it is long and has no wide gap. Chinese and Japanese have no spaces to count."""
        widths = (word.right - word.left for word in self.words)
        if len(self.words) < WORDS_OF_PROSE and max(widths) < _SHORTEST_UNSPACED * self.height:
            return False
        return max(self.gaps, default=0) < _WIDEST_SPACE_OF_PROSE
