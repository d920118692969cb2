"""Decides which of a page's shapes a reader would miss, and gives each a tick or a mark.

Rules, frames, tints and bullets only lay the text out, so they get none.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_vllm._io._documents import marks
from beam_vllm._io._documents.pdf.drawing import LARGEST_ICON, SMALLEST_ICON, Drawing, Kind, Shape
from beam_vllm._io._documents.pdf.geometry import Box, Characters, Line, Note

_LARGEST_BULLET = 0.4  # Of its line's height.
_TOUCHING, _WITHIN_A_WORD, _WITHIN_A_FIGURE = 1, 4, 24  # The widest gaps between their shapes.
_TEXT_ON_A_BACKGROUND = 0.1  # Text covers this share of a shape that is only there to back it.
_MARGIN = 0.15  # Of the page's height, at its top and at its bottom.


class Page(NamedTuple):
    box: Box
    characters: Characters
    lines: Sequence[Line]
    ink: Callable[[Box], float]  # The share of a box that differs from the paper around it.


class _Group(NamedTuple):
    box: Box
    shapes: list[Shape]


class Graphics:
    """Marks the pages of one document, and remembers what the earlier ones showed."""

    def __init__(self) -> None:
        self._pictures = marks.Pictures()
        self._seen: set[Hashable] = set()

    def notes(self, drawing: Drawing, page: Page) -> list[Note]:
        shapes = [one for one in drawing.shapes if one.box.overlaps(page.box)]
        pictures = [
            group
            for group in _groups([one for one in shapes if one.kind is Kind.PICTURE], _TOUCHING)
            if not _is_background(group.box, page.characters, drawing.has_ocr)
        ]
        paths = [one for one in shapes if one.kind is not Kind.PICTURE]
        ticks, drawings = _ticks_and_drawings(paths + list(_boxes_of_rules(drawing.rules)), page)
        return ticks + [
            Note(self._pictures.mark(_content(group), kind), group.box, is_graphic=True)
            for kind, groups in (("Picture", pictures), ("Drawing", drawings))
            for group in groups
            if max(group.box.width, group.box.height) >= SMALLEST_ICON
            and not self._is_letterhead(group, page.box)
        ]

    def _is_letterhead(self, group: _Group, page: Box) -> bool:
        """Whether it reaches a margin, and an earlier page had it at the same place."""
        margin = _MARGIN * page.height
        if page.bottom + margin < group.box.bottom and group.box.top < page.top - margin:
            return False
        key = (_content(group), tuple(map(round, group.box)))
        was_seen = key in self._seen
        self._seen.add(key)
        return was_seen


def _content(group: _Group) -> Hashable:
    return frozenset(collections.Counter(shape.content for shape in group.shapes).items())


def _groups(shapes: Sequence[Shape], gap: float) -> list[_Group]:
    """Gathers the shapes that are no further than `gap` from one another, from the top down."""
    edges = np.empty((4, len(shapes)))  # Those of the groups so far.
    groups: list[_Group] = []
    for shape in shapes:
        box, members = shape.box, [shape]
        while True:
            left, bottom, right, top = edges[:, : len(groups)]
            is_near = (left - gap <= box.right) & (box.left <= right + gap)
            is_near &= (bottom - gap <= box.top) & (box.bottom <= top + gap)
            if not is_near.any():
                break
            for place in np.flatnonzero(is_near)[::-1].tolist():
                # The last group fills the place of the one that is taken in.
                near, groups[place] = groups[place], groups[-1]
                edges[:, place] = groups.pop().box
                fewer, members = sorted((members, near.shapes), key=len)
                members += fewer
                box = Box.around((box, near.box))
        edges[:, len(groups)] = box
        groups.append(_Group(box, members))
    return sorted(groups, key=lambda group: (-round(group.box.top), group.box.left))


def _is_background(box: Box, characters: Characters, has_ocr: bool = False) -> bool:
    is_on_it = characters.within(box)
    areas = (characters.right - characters.left) * (characters.top - characters.bottom)
    is_covered = areas[is_on_it].sum() > _TEXT_ON_A_BACKGROUND * box.width * box.height
    return bool(is_covered or (has_ocr and is_on_it.any()))


def _boxes_of_rules(rules: Sequence[Box]) -> Iterator[Shape]:
    """The tick boxes that are drawn as four separate lines."""
    short = [
        rule for rule in rules if SMALLEST_ICON <= max(rule.width, rule.height) <= LARGEST_ICON
    ]
    levels = collections.defaultdict(list)
    for rule in short:
        if rule.width > rule.height:
            levels[round(rule.left), round(rule.right)].append(rule)
    uprights = [rule for rule in short if rule.width < rule.height]
    left, bottom, right, top = np.array(uprights).reshape(-1, 4).T
    for stack in levels.values():
        stack.sort(key=lambda rule: rule.bottom)
        for pair in itertools.pairwise(stack):
            shape = Shape(box := Box.around(pair), Kind.FRAME, "rules")
            is_side = (left < box.right) & (box.left < right)
            is_side &= (bottom < box.middle) & (box.middle < top)
            if shape.is_tick_box and is_side.sum() == 2:
                yield shape


def _ticks_and_drawings(paths: list[Shape], page: Page) -> tuple[list[Note], list[_Group]]:
    """What is small and level with a line stands in it. The rest is gathered into figures."""
    icons, others = [], []
    for group in _groups(_in_the_foreground(paths, page.characters), _TOUCHING):
        beside = [line.height for line in page.lines if group.box.is_level_with(line.box)]
        if group.box.height > LARGEST_ICON or not beside:
            others += group.shapes
        elif max(group.box.width, group.box.height) > _LARGEST_BULLET * min(beside):
            icons.append(group)
    figures = _groups(others, _WITHIN_A_FIGURE)
    icons = [one for one in icons if not any(one.box.overlaps(figure.box) for figure in figures)]
    ticks, unknown = _ticks(icons, page)
    return ticks, _groups(unknown, _WITHIN_A_WORD) + figures


def _in_the_foreground(paths: list[Shape], characters: Characters) -> list[Shape]:
    """Leaves out frames, the fills behind text, and the boxes or rings around single letters."""
    kept, fills = [], []
    for shape in paths:
        if shape.is_tick_box:
            if characters.within(shape.box).sum() != 1:
                kept.append(shape)
        elif shape.is_dark and (shape.kind is Kind.FRAME or shape.box.height > LARGEST_ICON):
            fills.append(shape)
        elif shape.kind is not Kind.FRAME:
            kept.append(shape)
    # A shaded cell may be filled in several strips, of which only one has text on it.
    for group in _groups(fills, _TOUCHING):
        is_bar = min(group.box.width, group.box.height) < SMALLEST_ICON
        is_plain = all(shape.kind is Kind.FRAME for shape in group.shapes)
        has_text = characters.within(group.box).any()
        if not (is_bar or (is_plain and has_text) or _is_background(group.box, characters)):
            kept += group.shapes
    return kept


def _ticks(icons: list[_Group], page: Page) -> tuple[list[Note], list[Shape]]:
    """The ticks among these icons, and the shapes of the others."""
    boxes, unknown = [], []
    for icon in icons:
        squares = (shape for shape in icon.shapes if shape.is_tick_box)
        box = max(squares, key=lambda shape: shape.box.height, default=None)
        if box and not page.characters.within(box.box).any():
            boxes.append((icon, box, page.ink(box.box) > 0.05))
        else:
            unknown += icon.shapes
    empty_sizes = {round(box.box.height) for _, box, has_ink in boxes if not has_ink}
    ticks = []
    for icon, box, has_ink in boxes:
        # A dot or a solid square may be a bullet or a chart's key, unless it has an empty twin.
        has_twin = any(abs(size - box.box.height) < 1.5 for size in empty_sizes)
        if has_twin or (box.kind is Kind.FRAME and not box.is_dark):
            ticks.append(Note(marks.tick(has_ink), box.box, is_graphic=True))
        else:
            unknown += icon.shapes
    return ticks, unknown
