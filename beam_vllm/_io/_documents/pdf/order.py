"""Puts a page's lines in the order of reading, and its notes among them.

The order in which a file stores its lines keeps columns of prose apart. So it is changed only where
the lines' places leave no doubt.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_vllm._io._documents.pdf.geometry import WORDS_OF_PROSE, Box, Line, Note, Span

# These are in heights of a line.
_WIDEST_LEADING = 1.5  # Lines that are further apart are no running text.
_NARROWEST_GUTTER = 0.8
_HIGHEST_IN_A_LINE, _FURTHEST_IN_A_LINE = 2.2, 2  # For a graphic that is part of a line.


def in_reading_order(lines: list[Line], notes: Sequence[Note]) -> list[Line]:
    lines = _from_the_top(_with_strays_joined(lines))
    for note in sorted(notes, key=lambda note: -note.box.top):
        _place(note, lines)
    # A form's labels are stored in the order in which someone drew them.
    is_form = any(note.is_field for note in notes) and lines
    if is_form and statistics.median(len(line.words) for line in lines) < WORDS_OF_PROSE:
        lines.sort(key=lambda line: -line.box.top)
    return lines


def _with_strays_joined(lines: list[Line]) -> list[Line]:
    """Joins each stray, such as a date, an amount or a bullet, to the lines beside it."""
    flows = list(_flows(lines))
    strays = [line for flow in flows if len(flows) > 1 and _are_strays(flow) for line in flow]
    if not strays:
        return lines
    prose = [line.box for line in lines if line.is_prose]
    kept: list[Line | None] = list(lines)
    middles = np.array([line.box.middle for line in lines])
    for stray in strays:
        near = np.flatnonzero(np.abs(middles - stray.box.middle) < stray.height).tolist()
        row = {
            place: line
            for place in near
            if (line := kept[place]) and (line is stray or _is_beside(stray.box, line.box, prose))
        }
        members = sorted(row.values(), key=lambda line: line.box.left)
        is_stacked = any(a.box.shares_column(b.box) for a, b in itertools.pairwise(members))
        if len(row) < 2 or stray not in members or is_stacked:
            continue
        whole = Box.around(line.box for line in members)
        joined = Line([word for line in members for word in line.words], whole.bottom, whole.top)
        for place, line in row.items():
            kept[place] = joined if line is members[0] else None
    return list(filter(None, kept))


def _flows(lines: list[Line]) -> Iterator[list[Line]]:
    """The runs of lines that are stored one below the other, as a column's are."""
    start, left, right = 0, 0.0, 0.0
    for place, line in enumerate(lines):
        box = line.box
        if place and box.top < lines[place - 1].box.top and box.left < right and left < box.right:
            left, right = min(left, box.left), max(right, box.right)
            continue
        if place:
            yield lines[start:place]
        start, left, right = place, box.left, box.right
    yield lines[start:]


def _are_strays(flow: list[Line]) -> bool:
    """Whether these lines are no running text, as they are far apart or have no words."""
    gaps = (-a.box.shared_height(b.box) / b.height for a, b in itertools.pairwise(flow))
    return all(gap > _WIDEST_LEADING for gap in gaps) or 2 * sum(map(_has_words, flow)) < len(flow)


def _has_words(line: Line) -> bool:
    """An amount, a date or a bullet has no more letters than digits."""
    text = "".join(word.text for word in line.words)
    return sum(map(str.isalpha, text)) > sum(map(str.isdigit, text))


def _is_beside(stray: Box, other: Box, prose: Sequence[Box]) -> bool:
    """Whether they are on one level, with no gutter between them that prose keeps to."""
    if stray.shared_height(other) < 0.6 * max(stray.height, other.height):
        return False
    if stray.shares_column(other):
        return False
    if stray.distance_across(other) < _NARROWEST_GUTTER * min(stray.height, other.height):
        return True
    reached = [line.shares_column(stray) + line.shares_column(other) for line in prose]
    return reached.count(1) <= max(1, reached.count(2))


class _Band(NamedTuple):
    """A strip across the page, with the places of its first and last lines in the stored order."""

    first: int
    last: int
    bottom: float
    top: float


def _from_the_top(lines: list[Line]) -> list[Line]:
    """Sorts the page's bands from the top down. The lines of each keep their stored order.

    Columns lie in one band, since they overlap in height, and so do bands whose lines are stored
    by turns, as where both columns happen to have a gap.
    """
    if all(a.box.top >= b.box.top for a, b in itertools.pairwise(lines)):
        return lines
    bands = [
        _Band(place, place + _runs_on(line, after), line.box.bottom, line.box.top)
        for place, (line, after) in enumerate(itertools.zip_longest(lines, lines[1:]))
    ]
    while len(merged := _merged(_merged(bands, "first", "last"), "bottom", "top")) < len(bands):
        bands = merged
    return [line for band in reversed(merged) for line in lines[band.first : band.last + 1]]


def _runs_on(line: Line, after: Line | None) -> bool:
    """Whether the line that is stored next is close by, or starts the next column of prose."""
    if after is None:
        return False
    if line.box.shared_height(after.box) > -line.height:
        return True
    is_aside = not line.box.shares_column(after.box)
    return is_aside and (line.is_prose or (after.is_prose and after.box.left > line.box.left))


def _merged(bands: list[_Band], start: str, end: str) -> list[_Band]:
    """Joins the bands that overlap between these two fields, and sorts them by the first."""
    merged: list[_Band] = []
    for band in sorted(bands, key=lambda band: getattr(band, start)):
        if merged and getattr(band, start) <= getattr(merged[-1], end):
            other = merged.pop()
            places = min(band.first, other.first), max(band.last, other.last)
            band = _Band(*places, min(band.bottom, other.bottom), max(band.top, other.top))
        merged.append(band)
    return merged


def _place(note: Note, lines: list[Line]) -> None:
    """Puts it in the nearest line that is level with it, or else on a line of its own."""
    box, own = note.box, Span(note.text, note.box.left, note.box.right)

    def distance(line: Line) -> float:
        return max(0, min(map(own.distance, line.words)))

    level = [line for line in lines if line.box.is_level_with(box)]
    if note.is_graphic:
        level = [line for line in level if _can_hold(line, box, len(level))]
    if not level:
        lines.insert(_place_of_own_line(box, lines), Line([own], box.bottom, box.top))
        return
    line = min(level, key=lambda line: distance(line) - line.box.shared_height(box))
    # The blank that it was written on goes.
    words = [w._replace(text=w.text.rstrip("_")) if own.distance(w) < 0 else w for w in line.words]
    before = [word for word in words if word.left < box.left + 1 and word.text]
    after = [word for word in words if word.left >= box.left + 1 and word.text]
    if line.words[0].left > line.words[-1].left:  # It is read from the right.
        before, after = after, before
    lines[lines.index(line)] = Line([*before, own, *after], line.box.bottom, line.box.top)


def _can_hold(line: Line, graphic: Box, level_lines: int) -> bool:
    """Whether a graphic is part of this line. A figure must not break the prose beside it."""
    is_small = graphic.height < _HIGHEST_IN_A_LINE * line.height
    if line.is_prose:
        return is_small and line.box.distance_across(graphic) < _FURTHEST_IN_A_LINE * line.height
    return is_small or (level_lines == 1 and not line.box.overlaps(graphic))


def _place_of_own_line(box: Box, lines: list[Line]) -> int:
    """After the nearest line above the box, or before the nearest below it if that is nearer."""

    def distance(place: int) -> float:
        other = lines[place].box
        return max(0, -other.shared_height(box)) + 10 * other.distance_across(box)

    apart = [n for n, line in enumerate(lines) if not line.box.is_level_with(box)]
    if (nearest := min(apart or range(len(lines)), key=distance, default=None)) is None:
        return 0
    return nearest + (lines[nearest].box.middle > box.middle)
