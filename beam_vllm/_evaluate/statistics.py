"""Intervals, and the search for a confidence threshold. All hold with 95% assurance.

`repeats` is the number of answers to each input row. Those are not independent, so together they
weigh as much as one row.
"""

import math
from typing import NamedTuple

import numpy as np

Interval = tuple[float, float]

_RISK = 0.05
# A user who finds no threshold labels more rows and looks again, and each look may err. So samples
# fall into three sizes, which share the risk, and the advice always leads to a larger size.
_SIZES = (300, 1500)
_RISK_OF_A_LOOK = _RISK / (len(_SIZES) + 1)
_FEW_ROWS = 20  # So few say nothing about whether more would help.
_MOST_GROWTH = 10


def accuracy_interval(right: np.ndarray, repeats: float) -> Interval:
    """Clopper and Pearson's, which also holds where nearly every row is right."""
    from scipy.stats import binomtest

    test = binomtest(round(right.sum() / repeats), max(1, round(len(right) / repeats)))
    low, high = test.proportion_ci(1 - _RISK)
    return float(low), float(high)


def difference_interval(right: np.ndarray, first: np.ndarray, repeats: float) -> Interval:
    """Bonett and Price's for paired rows: Wald's, with one more win and one more loss."""
    from scipy.stats import norm

    rows = len(right) / repeats + 2
    wins = ((right & ~first).sum() / repeats + 1) / rows
    losses = ((first & ~right).sum() / repeats + 1) / rows
    error = math.sqrt((wins + losses - (wins - losses) ** 2) / rows)
    low, high = np.clip(norm.interval(1 - _RISK, wins - losses, error), -1, 1)
    return float(low), float(high)


class Cuts(NamedTuple):
    """Each distinct confidence, from the highest, with the rows that it keeps and their errors."""

    confidence: np.ndarray
    kept: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, confidence: np.ndarray, right: np.ndarray) -> "Cuts":
        values, group, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
        return cls(-values, counts.cumsum(), np.bincount(group, ~right).cumsum())

    def threshold(self, target: float, repeats: float) -> float | None:
        """The lowest at which the kept rows are right `target` of the time."""
        from scipy.stats import binom, nbinom

        kept = self.kept // repeats
        chance = binom.cdf(np.ceil(self.errors / repeats), kept, 1 - target)
        # The starts are the fewest rows that could pass with 0, 1, 3, 7, ... errors.
        for count in range(max(1, int(kept[-1] * (1 - target)).bit_length()), 0, -1):
            too_many = 2 ** np.arange(count)
            sizes = nbinom.isf(_RISK_OF_A_LOOK / count, too_many, 1 - target) + too_many
            if sizes[-1] <= kept[-1]:
                break
        passed = last_passing(chance, np.searchsorted(kept, sizes), _RISK_OF_A_LOOK)
        return None if passed is None else self.rounded(passed)

    def rounded(self, cut: int) -> float:
        """A number that is short to type, and keeps the same rows."""
        value = float(self.confidence[cut])
        below = self.confidence[cut + 1] if cut + 1 < len(self.kept) else -math.inf
        shorter = (math.floor(value * 10**digits) / 10**digits for digits in range(3, 16))
        return next((number for number in shorter if below < number <= value), value)

    def more_rows_needed(self, target: float, repeats: float, scored: int) -> int | None:
        """About how many would give a threshold. None if more are unlikely to, or may not be tried.

        `scored` also counts the rows that have no confidence.
        """
        from scipy.special import rel_entr

        rate, rows = self.errors / self.kept, scored / repeats
        fewest = math.ceil(math.log(_RISK_OF_A_LOOK) / math.log(target))
        if rows < min(fewest, _FEW_ROWS):
            return math.ceil(fewest - rows)
        # A few right rows at the very top promise nothing.
        enough = min(self.kept[-1], max(20, self.kept[-1] / 10))
        hopeful = (rate < 1 - target - 1e-9) & (self.kept >= enough)
        larger = [size for size in _SIZES if size > rows]
        if not (hopeful.any() and larger):
            return None
        evidence = self.kept * (rel_entr(rate, 1 - target) + rel_entr(1 - rate, target)) / repeats
        growth = math.log(2 / _RISK_OF_A_LOOK) / evidence[hopeful].max()  # By Chernoff's bound.
        more = math.ceil(float(f"{max(growth - 1, 0.25) * rows:.2g}"))
        if rows + more > max(_MOST_GROWTH * rows, _MOST_GROWTH * fewest):
            return None  # The best rows are so near the target that they may well be below it.
        # With fewer rows than could pass, this look has risked nothing.
        return max(more, math.ceil((larger[0] if rows >= fewest else fewest) - rows))


def last_passing(chance: np.ndarray, starts: np.ndarray, risk: float) -> int | None:
    """The last of a row of tests that passes, where `chance` has each one's p-value.

    This is Wiens's fallback procedure. The risk is shared among a few starting tests. One that
    passes hands its share to the next, and one that fails loses it, so the chance that any test
    passes wrongly stays within the risk.
    """
    held, passed = 0.0, None
    for start, end in zip(starts, [*starts[1:], len(chance)], strict=True):
        held += risk / len(starts)
        passing = int(np.logical_and.accumulate(chance[start:end] <= held).sum())
        passed = int(start) + passing - 1 if passing else passed
        held = held if start + passing == end else 0.0
    return passed


def cascade_threshold(
    confidence: np.ndarray, small: np.ndarray, large: np.ndarray, target: float, repeats: float
) -> float | None:
    """The lowest at which all rows together are right `target` of the time.

    The small model keeps the rows at or above it, and the large one gets the rest. `small` and
    `large` say which rows each has right.
    """
    from scipy.stats import binom

    known = np.isfinite(confidence)
    cuts = Cuts.of(confidence[known], small[known])
    spared = Cuts.of(confidence[known], large[known]).errors
    errors = cuts.errors + (~large).sum() - spared
    chance = binom.cdf(np.ceil(errors / repeats), len(small) // repeats, 1 - target)
    # A small model may be better than the large one on its surest rows, so there are two starts.
    starts = np.searchsorted(cuts.kept, [0, cuts.kept[-1] / 3])
    passed = last_passing(chance, starts, _RISK_OF_A_LOOK)
    return None if passed is None else cuts.rounded(passed)
