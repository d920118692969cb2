"""Parts a page's lines into cells, and writes those of a table so that each keeps its column.

Gaps are measured in the height of their line, which is a little over its font's size.
"""

import bisect
import collections
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from beam_vllm._io._documents.pdf.geometry import Box, Line, Span

_CELL_GAP, _WIDEST_SPACE = 0.7, 2.5  # Between these, justified prose may have stretched a space.
_TABLE_ROW_GAP = 3
_LIST_MARKER = re.compile(r"[^\w\s]|\[.\]|\(?(\d+(\.\d+)*|[a-zA-Z]|[ivxIVX]+)[.)]")
_NUMBER = re.compile(r"\W*\d[\W\d]*")
_NARROWEST_CELL_GAP = 0.35  # It is more than the space in a number such as 12 000.
_LOWEST_WALL = 1.8  # A lower line belongs to a frame around some words.


class _Row(NamedTuple):
    line: Line
    cells: list[Span]
    walls: list[float]  # Where upright lines cross it, from the left.


def text_lines(lines: Sequence[Line], uprights: Sequence[Box]) -> Iterator[str]:
    """The text of each line. `uprights` are the upright lines that the page draws."""
    walls, rows = _joined(uprights), []
    lengths: dict[float, float] = collections.defaultdict(float)  # Merged cells interrupt a wall.
    for wall in walls:
        lengths[wall.left] += wall.height
    for line in lines:
        own = [
            wall.left
            for wall in walls
            if wall.bottom < line.box.middle < wall.top
            and wall.height > 0.9 * line.height
            and lengths[wall.left] > _LOWEST_WALL * line.height
        ]
        rows.append(_Row(line, _cells(line, own), own))
    for block in _blocks(rows):
        yield from _table(block) if block[1:] else [" | ".join(c.text for c in block[0].cells)]


def _joined(uprights: Sequence[Box]) -> list[Box]:
    """Joins the pieces of each upright line, as many writers draw one for each cell."""
    walls: list[Box] = []
    for across, bottom, top in sorted(
        (round((one.left + one.right) / 2), one.bottom, one.top) for one in uprights
    ):
        if walls and walls[-1].left == across and bottom <= walls[-1].top + 2:
            walls[-1] = walls[-1]._replace(top=max(top, walls[-1].top))
        else:
            walls.append(Box(across, bottom, across, top))
    return walls


def _has_wall(walls: Sequence[float], first: Span, second: Span) -> bool:
    """Whether one stands in the gap between these two."""
    start, end = min(first.right, second.right), max(first.left, second.left)
    return bisect.bisect_left(walls, start - 1) < bisect.bisect_right(walls, end + 1)


def _cells(line: Line, walls: list[float]) -> list[Span]:
    """Joins the line's words, but not across a wall or a gap that parts two cells."""
    words, gaps = line.words, line.gaps
    cuts = [place for place, gap in enumerate(gaps, 1) if gap > _CELL_GAP]
    if cuts:
        is_prose = sum(word.text[:1].islower() for word in words) >= len(words) / 2
        stretched = min(_WIDEST_SPACE, 2 * statistics.median(gaps)) if is_prose else 0
        cuts = [
            cut
            for cut in cuts
            if gaps[cut - 1] > stretched and not _leads_on(words, cut, gaps[cut - 1])
        ]
    if walls:
        pairs = enumerate(itertools.pairwise(words), 1)
        cuts = [place for place, pair in pairs if place in cuts or _has_wall(walls, *pair)]
    return _cut(words, cuts)


def _cut(words: list[Span], cuts: list[int]) -> list[Span]:
    return [_cell(words[a:b]) for a, b in itertools.pairwise([0, *cuts, len(words)])]


def _cell(words: list[Span]) -> Span:
    first, last = words[0], words[-1]
    text = " ".join([word.text for word in words])
    return Span(text, min(first.left, last.left), max(first.right, last.right))


def _leads_on(words: list[Span], cut: int, gap: float) -> bool:
    """Whether the word before a gap belongs with the next: as its label, bullet or sentence."""
    before = words[cut - 1].text
    if before.endswith(":") or (
        cut == 1 and gap < 2 * _WIDEST_SPACE and _LIST_MARKER.fullmatch(before)
    ):
        return True
    if re.search(r"[^\W\d]{3}[.?!]$", before):
        return gap < _WIDEST_SPACE
    return gap < 2 * _CELL_GAP and before.startswith("[")


def _blocks(rows: list[_Row]) -> Iterator[list[_Row]]:
    """A table's rows come together, and any other line alone."""
    block: list[_Row] = []
    columns: list[Span] = []
    for row in rows:
        if block and not (len(columns) > 1 and _follows(block[-1].line, row, columns)):
            yield block
            block, columns = [], []
        block.append(row)
        columns = max(columns, row.cells, key=len)
    if block:
        yield block


def _follows(above: Line, row: _Row, columns: list[Span]) -> bool:
    is_near = -1 < (above.box.bottom - row.line.box.top) / row.line.height < _TABLE_ROW_GAP
    # A line of one cell is a row if it keeps within one column.
    fits = len(row.cells) > 1 or sum(row.cells[0].distance(one) < 0 for one in columns) == 1
    return is_near and fits


def _table(block: list[_Row]) -> Iterator[str]:
    """The fullest rows show where the columns are, so that a blank cell keeps its place."""
    most = max(len(row.cells) for row in block)
    fullest = [row for row in block if len(row.cells) == most]
    columns = [
        Span("", statistics.median(c.left for c in own), statistics.median(c.right for c in own))
        for own in zip(*(row.cells for row in fullest), strict=True)
    ]
    is_walled = [
        any(_has_wall(row.walls, *row.cells[place : place + 2]) for row in fullest)
        for place in range(most - 1)
    ]
    for row in block:
        cells = row.cells if len(row.cells) == most else _parted(row, columns)
        texts = [cell.text for cell in cells]
        if len(texts) < most:
            places = _places(cells, row.walls, columns, is_walled)
            if len(set(places)) == len(places) and places != [0]:
                placed = dict(zip(places, texts, strict=True))
                texts = [placed.get(place, "") for place in range(most)]
        yield " | ".join(texts).strip()


def _parted(row: _Row, columns: list[Span]) -> list[Span]:
    """The row's cells, parted also between two close numbers that line up with two columns."""

    def column_of(word: Span) -> int | None:
        offsets = (min(abs(word.left - one.left), abs(word.right - one.right)) for one in columns)
        return next((place for place, offset in enumerate(offsets) if offset < 1), None)

    words, ends = row.line.words, {cell.right for cell in row.cells}
    cuts, start = [], 0
    for place, (word, after) in enumerate(itertools.pairwise(words), 1):
        if word.right in ends or (
            _NUMBER.fullmatch(word.text)
            and _NUMBER.fullmatch(after.text)
            and row.line.gaps[place - 1] > _NARROWEST_CELL_GAP
            and (own := column_of(_cell(words[start:place]))) is not None
            and column_of(after) == own + 1
        ):
            cuts.append(start := place)
    return _cut(words, cuts) if len(cuts) >= len(row.cells) else row.cells


def _places(
    cells: list[Span], walls: list[float], columns: list[Span], is_walled: list[bool]
) -> list[int]:
    """Each cell's column. That of a merged cell is the first of those that it spans."""
    places: list[int] = []
    for cell in cells:
        place = min(range(len(columns)), key=lambda n: cell.distance(columns[n]))
        while place > 0 and place - 1 not in places:
            before = columns[place - 1]
            # A cell is merged with its neighbour if it lacks the wall that other rows have there.
            has_wall = any(before.left + 1 < wall < cell.right - 1 for wall in walls)
            lacks_wall = walls and is_walled[place - 1] and not has_wall
            if not (lacks_wall or cell.distance(before) < -0.5 * (before.right - before.left)):
                break
            place -= 1
        places.append(place)
    return places
