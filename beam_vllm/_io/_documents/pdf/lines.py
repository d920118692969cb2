"""From a page's characters and their places to its words and lines, in their stored order.

Distances are measured in the height of a character's line, which is a little over its font's size.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from beam_vllm._io._documents import marks
from beam_vllm._io._documents.pdf.geometry import Box, Characters, Line, Span

_WORD_GAP = 0.4  # PDFium sometimes sees no space in a gap, even in a wide one.
_RIGHT_TO_LEFT = (0x0590, 0x08FF)
_WIDEST_UNDERSCORE = 15  # In points.


def lines_of(characters: Characters, rules: Sequence[Box]) -> list[Line]:
    """`rules` are the level ones, which may strike text out or be underscores."""
    all_codes = characters.codes
    places = np.flatnonzero((all_codes > 32) & (all_codes != 0xA0))
    if not len(places):
        return []
    codes = all_codes[places]
    left, bottom, right, top = (edge[places] for edge in characters.edges)
    height = np.maximum(top - bottom, 1)
    _mend_ligatures(codes, left, bottom)

    # Each of these says something of a character and the next one.
    size, gap = (
        np.maximum(height[1:], height[:-1]),
        np.maximum(left[1:] - right[:-1], left[:-1] - right[1:]),
    )
    shared = np.minimum(top[1:], top[:-1]) - np.maximum(bottom[1:], bottom[:-1])
    is_level = shared > 0.4 * np.minimum(height[1:], height[:-1])
    was_broken = np.diff(np.cumsum(all_codes == 10)[places]) > 0
    # PDFium also breaks a line where a character is raised.
    is_break = (was_broken & ~(is_level & (left[1:] > left[:-1]))) | (
        codes[:-1] == Characters.HYPHEN
    )
    is_break |= (shared < -0.5 * size) | (~is_level & (gap > 0.5 * size))
    was_spaced = np.diff(np.cumsum((all_codes == 32) | (all_codes == 0xA0))[places]) > 0
    is_word_end = is_break | was_spaced | (gap > np.where(was_broken, 0.15, _WORD_GAP) * size)

    codes[codes == Characters.HYPHEN] = ord("-")
    letters = list(codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass"))
    is_raised = (height[1:] < 0.85 * height[:-1]) & (bottom[1:] > bottom[:-1] + 0.25 * height[:-1])
    for start in (
        np.flatnonzero(is_raised & is_level & ~is_break & (gap < 0.2 * size)) + 1
    ).tolist():
        # A box may start higher only because its font is another, so the baselines decide.
        rise = characters.baseline(places[start]) - characters.baseline(places[start - 1])
        if rise < 0.1 * height[start]:
            continue
        end = start
        while (
            end < len(is_word_end)
            and not is_word_end[end]
            and abs(bottom[end + 1] - bottom[start]) < 0.5
        ):
            end += 1
        is_word_end[start - 1] = False
        letters[start] = marks.RAISED + letters[start]
        letters[end] += marks.LEVEL
    _add_underscores(letters, is_word_end, rules, (left, bottom, right, top))
    _mark_struck(letters, rules, left, bottom, right, height)
    is_word_end |= is_break

    starts = np.concatenate([[0], np.flatnonzero(is_word_end) + 1])
    texts = ("".join(letters[a:b]) for a, b in itertools.pairwise([*starts.tolist(), len(letters)]))
    edges = np.minimum.reduceat(left, starts).tolist(), np.maximum.reduceat(right, starts).tolist()
    words = list(map(Span, texts, *edges))
    firsts = np.concatenate([[0], np.flatnonzero(is_break) + 1])
    ends = itertools.pairwise([*np.searchsorted(starts, firsts).tolist(), len(words)])
    levels = np.minimum.reduceat(bottom, firsts).tolist(), np.maximum.reduceat(top, firsts).tolist()
    return list(map(Line, (words[a:b] for a, b in ends), *levels))


def _mend_ligatures(codes: np.ndarray, left: np.ndarray, bottom: np.ndarray) -> None:
    """PDFium reverses right-to-left text, and with it the two letters that share one glyph."""
    is_own = (codes >= _RIGHT_TO_LEFT[0]) & (codes <= _RIGHT_TO_LEFT[1])
    is_pair = is_own[1:] & is_own[:-1] & (left[1:] == left[:-1]) & (bottom[1:] == bottom[:-1])
    edges = np.flatnonzero(np.diff(np.concatenate([[0], is_pair, [0]])))
    for start, end in edges.reshape(-1, 2).tolist():
        codes[start : end + 1] = codes[start : end + 1][::-1].copy()


def _mark_struck(
    letters: list[str],
    rules: Sequence[Box],
    left: np.ndarray,
    bottom: np.ndarray,
    right: np.ndarray,
    height: np.ndarray,
) -> None:
    """A rule strikes text out if it runs through its middle, and ends about where the text does."""
    is_struck, centre = np.zeros(len(letters), bool), (left + right) / 2
    low, high = bottom + 0.3 * height, bottom + 0.62 * height
    order = np.argsort(low)
    in_order, deepest = low[order], float((high - low).max())
    for rule in rules:
        near = order[slice(*np.searchsorted(in_order, [rule.middle - deepest, rule.middle]))]
        hit = near[
            (high[near] > rule.middle) & (centre[near] > rule.left) & (centre[near] < rule.right)
        ]
        if len(hit):
            overhang = max(left[hit].min() - rule.left, rule.right - right[hit].max())
            is_struck[hit] |= overhang < height[hit].max()
    for start, end in np.flatnonzero(np.diff(np.concatenate([[0], is_struck, [0]]))).reshape(-1, 2):
        letters[start] = "~~" + letters[start]
        letters[end - 1] += "~~"


def _add_underscores(
    letters: list[str], is_word_end: np.ndarray, rules: Sequence[Box], boxes: Sequence[np.ndarray]
) -> None:
    """TeX draws an underscore as a short rule on the baseline, in a gap beside a letter.

    That letter gains the underscore, and its box grows by it.
    """
    left, bottom, right, top = boxes
    height = top - bottom
    short = sorted(rule for rule in rules if rule.width < _WIDEST_UNDERSCORE)
    # Those that follow a letter are found from the left, and those that lead from the right.
    for rule, is_leading in [*((r, False) for r in short), *((r, True) for r in short[::-1])]:
        is_low = (bottom < rule.middle) & (rule.middle < bottom + 0.33 * height)
        is_low &= (rule.width > 0.2 * height) & (rule.width < 0.7 * height)
        centre = (rule.left + rule.right) / 2
        if (is_low & (left < centre) & (centre < right)).any():
            continue  # It underlines a letter, or has been added already.
        before = np.flatnonzero(is_low & (np.abs(rule.left - right) < 0.15 * height))
        after = np.flatnonzero(is_low & (np.abs(left - rule.right) < 0.15 * height))
        if is_leading and len(after):
            letters[after[0]] = "_" + letters[after[0]]
            left[after[0]] = rule.left
        elif len(before):
            letters[place := before[-1]] += "_"
            right[place] = rule.right
            if place + 1 in after:
                is_word_end[place] = False
