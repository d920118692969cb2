"""Measures a trained student against the model on random rows, and sets its limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_vllm._tables.student import promise, rare_labels
from beam_vllm._tables.student.classifier import Calibration
from beam_vllm._tables.student.features import Encoded, Encoder
from beam_vllm._tables.student.pool import Pool
from beam_vllm._tables.student.promise import Goal, NoStudent
from beam_vllm._tables.student.rare_labels import Learned
from beam_vllm._tables.student.sample import DistinctText, rows_in_check

# Even a label that no word shows lets the student take a fifth of the table, and by luck somewhat
# more. A label that holds it below this share is taken for such a one.
_TAKEN_BY_CHANCE = 1 / 3


class Labels(NamedTuple):
    """What the check found out about the labels, which it knows by their numbers."""

    unmet: list[int]  # The model gave them to no text that it was asked about.
    unvouched: list[int]  # It gave them to too few for the check to vouch for their recall.
    costly: list[int]  # The limit of each leaves the model most of the rows that are sure.
    most_unmet_rows: int  # The most that each unmet label is likely to have.


@dataclass(frozen=True)
class Checked:
    """A trained student, with its limits and what the check found."""

    encoder: Encoder
    learned: Learned
    calibration: Calibration
    risk_limits: np.ndarray
    sign_limits: np.ndarray
    agreement: promise.Agreement
    labels: Labels
    like_taken: list[int]  # The keys of the check's texts that are within the limits.

    def labels_for(self, texts: Sequence[DistinctText]) -> list[np.ndarray | None]:
        """Returns each text's chance of each label, or None if the student does not take it."""
        chances, signs = _judged(self.learned, self.calibration, self.encoder.encode(texts))
        is_taken = promise.is_taken(promise.risks_of(chances), self.risk_limits)
        is_taken &= rare_labels.is_usual(signs, self.sign_limits)
        return [own if taken else None for own, taken in zip(chances, is_taken, strict=True)]


def _judged(
    learned: Learned, calibration: Calibration, encoded: Encoded
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the texts' chances of each label, and their signs of a rare one."""
    signs = learned.signs(encoded)
    return calibration.probabilities(signs[:, 1:], learned.classifier.log_shares), signs


def check(
    pool: Pool,
    goal: Goal,
    learned: Learned,
    calibration: Calibration,
    rate: float,
) -> Checked:
    """Asks the model about each row with the chance `rate`, and returns the checked student.

    Raises NoStudent if the limits would leave it no rows, or if it cannot protect a label.
    Nothing is learned from here on, so the check is the only look that the promise needs.
    """
    rows, known = pool.census.rows, pool.rows_by_label(pool.rows)
    in_check = rows_in_check(pool.keys, pool.rows, rate) * ~pool.is_asked
    if not (places := np.flatnonzero(in_check)).size:
        raise NoStudent("too few rows were left to check it")
    pool.ask_about(places, is_random=True)
    encoded = pool.encoder.encode([pool.texts[place] for place in places])
    chances, signs = _judged(learned, calibration, encoded)
    risks = promise.risks_of(chances)
    errors = promise.errors_of(chances, pool.labels[places]) * in_check[places, None]

    label_rows = known + pool.rows_by_label(in_check) / rate
    allowed, is_rare = goal.allowed_errors(rows, label_rows, rate)
    risk_limits = promise.limits(risks, errors, allowed, goal.most_risk)
    sign_limits = rare_labels.sign_limits(pool, learned, encoded, is_rare)

    is_sure = risks[:, 0] < risk_limits[0]
    is_taken = promise.is_taken(risks, risk_limits) & rare_labels.is_usual(signs, sign_limits)
    costly = promise.costly_labels(risks, risk_limits)
    if costly and in_check[places[is_taken]].sum() * (1 - rate) / rate < _TAKEN_BY_CHANCE * rows:
        raise NoStudent.for_labels(costly)
    if not is_taken.any():
        raise NoStudent("the check found too many errors")
    wrong = pool.rows[places[is_taken & (errors[:, 0] > 0)]]
    return Checked(
        *(pool.encoder, learned, calibration, risk_limits, sign_limits),
        promise.Agreement.of(wrong, errors[is_sure, 0].sum(), rate, rows),
        Labels(
            unmet=np.flatnonzero(is_rare & (label_rows == 0)).tolist(),
            unvouched=np.flatnonzero(is_rare & (label_rows > 0)).tolist(),
            costly=costly,
            most_unmet_rows=promise.most_unmet_rows(rate),
        ),
        pool.keys[places[is_taken]].tolist(),
    )
