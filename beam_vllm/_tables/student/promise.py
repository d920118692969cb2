"""The limits on the rows that the student takes, which keep its promise.

There are several kinds of error: the first is any wrong label, and each further kind is missing one
particular label. A row has a risk of each kind, and the student takes it if all are under their
limits.

The limits come from one check, made after all training. Each row is in the check with the same
chance, and the model answers those rows. Going through the rows from the least risk up, the number
of unseen errors that come before the check's nth error has a negative binomial distribution. So a
limit just before the right one of the check's errors keeps the unseen ones within their budget.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

RECALL = 0.8  # The least share of each label's rows that get that label.

_SHARE_RISK, _RECALL_RISK = 0.045, 0.05  # The chances that the limits fail.
_RARE_LABEL = 0.01  # The check grows for a label with this share of the table, but no further.
_ROWS_TO_MEET = 1_000  # So many random rows meet a label with 0.3% of the table, 19 times in 20.
_MOST_FOR_A_LABEL, _LARGEST_RATE = 0.25, 0.5  # Shares of the table that the check may grow to.
_LEAST_CONFIDENCE = 0.5  # The promise would often allow a mere guess, which saves little.


class NoStudent(Exception):
    """The message says why the model must answer every row.

    Attributes:
        labels: The numbers of those that the student could not protect, if that is the reason.
    """

    labels: Sequence[int] = ()

    @classmethod
    def for_labels(cls, labels: Sequence[int]) -> "NoStudent":
        error = cls("it could not protect every label")
        error.labels = labels
        return error


class Goal(NamedTuple):
    """What the student must achieve."""

    label_count: int
    share: float  # Of the table, which must have the model's label.
    min_confidence: float = 0  # The job's.
    may_miss: Sequence[int] = ()  # The labels that the user has given up.

    @property
    def most_risk(self) -> float:
        """The student takes no row with a larger chance of a wrong label."""
        return 1 - max(self.min_confidence, _LEAST_CONFIDENCE)

    @property
    def is_protected(self) -> np.ndarray:
        """Says for each label whether it must keep its rows."""
        return np.isin(np.arange(self.label_count), self.may_miss, invert=True)

    def can_be_checked(self, rows: int, rate: float) -> bool:
        """Whether a check that finds no error at all would vouch for the share."""
        return bool(_allowed(_budget(rows, self.share), _SHARE_RISK, rate) >= 0)

    def allowed_errors(
        self, rows: int, label_rows: np.ndarray, rate: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns how many errors of each kind the check may find, and which labels are rare.

        A label is rare if the check cannot vouch for it even by finding no error. It is then
        allowed none. `label_rows` may be estimates from that same check: the errors that it finds
        count toward them, which more than makes up for their noise.
        """
        budgets = np.array([_budget(rows, self.share), *_budget(label_rows, RECALL)])
        allowed = _allowed(
            budgets, np.array([_SHARE_RISK] + [_RECALL_RISK] * len(label_rows)), rate
        )
        allowed[1:][~self.is_protected] = np.inf
        return np.maximum(allowed, 0), allowed[1:] < 0


def check_rates(rows: int, share: float, rarest_label: float, *, has_unmet: bool) -> list[float]:
    """Returns the chances of a row to be in the check that are worth trying, from the lowest.

    A larger check costs requests, but lets the student come closer to its budgets of errors.
    `rarest_label` is the number of rows of the rarest label that has been met, and `has_unmet` says
    whether any has not.
    """
    usual = 0.36 * (rows / math.sqrt(1 - share)) ** (2 / 3) / rows
    for_share = 1.01 * (1 - _SHARE_RISK ** (1 / (_budget(rows, share) + 1)))
    # The label's size is known only roughly, so plan for one that is smaller.
    budget = _budget(0.6 * max(rarest_label, _RARE_LABEL * rows), RECALL)
    for_label = max(1 - _RECALL_RISK ** (1 / (budget + 1)), has_unmet * _ROWS_TO_MEET / rows)
    for_label = min(for_label, _MOST_FOR_A_LABEL)
    rates = np.clip(usual * 1.4 ** np.arange(6), max(for_share, for_label), None)
    return sorted({*np.minimum(rates, _LARGEST_RATE).tolist()})


def _budget(rows: Any, share: float) -> Any:
    return np.floor(rows * (1 - share) + 1e-9)


def risks_of(probabilities: np.ndarray) -> np.ndarray:
    """A column for each kind of error. A row cannot miss the label that it is given."""
    others = probabilities.copy()
    others[np.arange(len(others)), probabilities.argmax(axis=1)] = 0
    return np.column_stack([others.sum(axis=1), others])


def errors_of(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """In the columns of `risks_of`. The label -1 is a row that the model failed."""
    is_wrong = probabilities.argmax(axis=1) != labels
    has_label = labels[:, None] == np.arange(probabilities.shape[1])
    return np.column_stack([is_wrong, has_label & is_wrong[:, None]])


def _allowed(budgets: Any, risks: Any, rate: float) -> np.ndarray:
    """Returns how many errors the check may find, or -1 where even none would prove too little."""
    from scipy.stats import binom

    # Over `budget` unseen errors come before the check's error number k + 1 only if the check has
    # at most k of the first `budget + k + 1` errors. Counting just `budget + 1` errs to be safe.
    allowed = binom.ppf(risks, budgets + 1, rate) - 1
    for _ in range(3):  # Each step counts more of those errors, and stays safe.
        allowed = binom.ppf(risks, budgets + 2 + allowed, rate) - 1
    return np.asarray(allowed)


def limits(risks: np.ndarray, errors: np.ndarray, allowed: np.ndarray, most: float) -> np.ndarray:
    """For each kind, the risk at which the errors first come to more than is allowed.

    The first limit is at most `most`. Rows beyond it are never taken, so their errors do not count.
    """
    found, is_within = np.full(len(allowed), most), risks[:, 0] < most
    # Each limit spares the later ones some errors, so the strictest label comes first.
    for kind in [0, *(1 + np.argsort(allowed[1:], kind="stable"))]:
        counted = np.flatnonzero((errors[:, kind] > 0) & is_within)
        if errors[counted, kind].sum() > allowed[kind]:
            order = counted[np.argsort(risks[counted, kind], kind="stable")]
            first = np.searchsorted(errors[order, kind].cumsum(), allowed[kind], "right")
            found[kind] = risks[order[min(first, len(order) - 1)], kind]
            is_within &= risks[:, kind] < found[kind]
    return found


def is_taken(risks: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.asarray((risks < limits).all(axis=1))


def most_unmet_rows(rate: float) -> int:
    """Returns the most rows that a label is likely to have, if the check drew none of them."""
    return math.floor(math.log(_RECALL_RISK) / math.log(1 - rate))


def costly_labels(risks: np.ndarray, limits: np.ndarray) -> list[int]:
    """Returns the labels whose own limit rules out most of the rows within the first limit."""
    is_sure = risks[:, 0] < limits[0]
    ruled_out = (risks[is_sure, 1:] >= limits[1:]).sum(axis=0)
    return np.flatnonzero(ruled_out > is_sure.sum() / 2).tolist()


class Agreement(NamedTuple):
    """The share of the table that has the model's label, with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, wrong: np.ndarray, most_errors: float, rate: float, rows: int) -> "Agreement":
        """From the errors that the check found.

        Args:
            wrong: The number of rows of each wrong text that is within all the limits.
            most_errors: The errors within the first limit alone, on which the promise rests.
        """
        from scipy.stats import nbinom

        # A text with many rows seldom escapes the check, so it stands for few unseen errors.
        escapes = (1 - rate) ** wrong
        unseen = (wrong * escapes / (1 - escapes)).sum()
        seen = unseen * rate / (1 - rate)
        fewest = nbinom.ppf(0.05 - _SHARE_RISK, seen, rate) if seen >= 1 else 0
        most = nbinom.isf(_SHARE_RISK, most_errors + 1, rate)
        return cls(*(float(1 - count / rows) for count in (unseen, most, fewest)))
