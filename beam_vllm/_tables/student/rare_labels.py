"""Finds and protects the labels that are too rare for the check to vouch for.

A row has two kinds of sign that it may have such a label. One is its likeness to that label: the
classifier's score, which comes from the label's name, description, examples and known rows. The
other is its novelty: the share of its content that lies in words that the student has not learned.
The rows with the strongest signs go to the model. Unlike the check, this proves nothing.
"""

from typing import NamedTuple

import numpy as np

from beam_vllm._tables.student.classifier import Classifier
from beam_vllm._tables.student.features import Encoded
from beam_vllm._tables.student.pool import Pool
from beam_vllm._tables.student.promise import RECALL, NoStudent

# The shares of the rows that go to the model for their signs, at the least.
_NOVEL, _NOVEL_IF_ANY_IS_RARE = 0.002, 0.01
_LIKE_ONE_LABEL, _LIKE_ALL_LABELS = 0.005, 0.05
_MOST_SEARCHES = 5
_FOLDS = 5
_RISK = 0.05  # The chance that a label which no word shows gets too loose a limit.
_MOST_LEFT = 0.5  # A label that needs a larger share of the rows to go to the model has no signs.


class Learned(NamedTuple):
    """What the student has learned from some texts of the pool."""

    places: np.ndarray
    classifier: Classifier
    is_new_word: np.ndarray

    @classmethod
    def of(cls, pool: Pool, places: np.ndarray) -> "Learned":
        return cls(places, pool.classifier_of(places), pool.new_words_of(places))

    def signs(self, encoded: Encoded) -> np.ndarray:
        """Returns a column for the texts' novelty, and one for their likeness to each label."""
        novelty = encoded.content @ self.is_new_word.astype(np.float32)
        return np.column_stack([novelty, self.classifier.scores(encoded.features)])


def is_usual(signs: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Says for each row whether all its signs are within their limits."""
    return np.asarray((signs <= limits).all(axis=1))


def search(pool: Pool, is_rare: np.ndarray) -> Learned:
    """Asks about the texts with the strongest signs, for as long as that finds rare labels."""
    for _ in range(_MOST_SEARCHES):
        learned, unasked = Learned.of(pool, pool.labelled), pool.unasked
        signs = learned.signs(pool.encoded)[unasked]
        suspects = unasked[~is_usual(signs, _limits(signs, _least_shares(is_rare)))]
        pool.ask_about(suspects)
        if not np.isin(pool.labels[suspects], np.flatnonzero(is_rare)).any():
            break
    return learned


def sign_limits(pool: Pool, learned: Learned, checked: Encoded, is_rare: np.ndarray) -> np.ndarray:
    """Returns the limits on a row's signs. Raises NoStudent if no limit would do for a label.

    A label's limit is low enough to have caught most of its known rows, had they not been known.
    The `checked` texts stand for all the rows that are left.
    """
    shares = _least_shares(is_rare)
    known = np.flatnonzero(np.isin(pool.labels, np.flatnonzero(is_rare)))
    if len(known):
        ranks = _unbiased_ranks(pool, learned, checked, known)
        # A row that its novelty sends to the model needs no likeness.
        needed = np.where(ranks[:, 0] < shares[0], 0, ranks[:, 1])
        for label in np.unique(pool.labels[known]):
            has_it = pool.labels[known] == label
            # Rows that were picked for their signs rank too well, so the random ones count apart.
            groups = (needed[has_it], needed[has_it & pool.is_random[known]])
            shares[1 + label] = max(shares[1 + label], *map(_share_to_catch, groups))
    if (hidden := np.flatnonzero(shares[1:] > _MOST_LEFT)).size:
        raise NoStudent.for_labels(hidden.tolist())
    return _limits(learned.signs(checked), shares)


def _least_shares(is_rare: np.ndarray) -> np.ndarray:
    """Returns, for each sign, the share of the rows that go to the model for it in any case."""
    alike = min(_LIKE_ONE_LABEL, _LIKE_ALL_LABELS / max(1, is_rare.sum()))
    return np.array([_NOVEL_IF_ANY_IS_RARE if is_rare.any() else _NOVEL, *(alike * is_rare)])


def _limits(signs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Returns for each sign the value that this share of the rows exceed."""
    return np.array(
        [
            np.quantile(column, 1 - share, method="lower") if share and len(column) else np.inf
            for column, share in zip(signs.T, shares, strict=True)
        ]
    )


def _unbiased_ranks(
    pool: Pool, learned: Learned, checked: Encoded, known: np.ndarray
) -> np.ndarray:
    """Returns the share of the `checked` texts whose signs are as strong as each `known` one's.

    The columns are for novelty, and for likeness to the text's own label. A student knows the texts
    that it has learned, so each of those is scored by another student that was not shown it.
    """
    encoded = pool.encoder.encode([pool.texts[place] for place in known])
    # The texts of each label are dealt out in turn, so that a fold leaves it most of them.
    turns = np.argsort(np.argsort(pool.labels[known], kind="stable"))
    folds = np.where(np.isin(known, learned.places), turns % _FOLDS, -1)
    ranks = np.zeros((len(known), 2))
    for fold in np.unique(folds):
        hidden = np.flatnonzero(folds == fold)
        shown = np.setdiff1d(learned.places, known[hidden])
        other = learned if fold < 0 else Learned.of(pool, shown)
        own, usual = other.signs(encoded), other.signs(checked)
        for place in hidden:
            columns = [0, 1 + pool.labels[known[place]]]
            ranks[place] = (usual[:, columns] >= own[place, columns]).mean(axis=0)
    return ranks


def _share_to_catch(ranks: np.ndarray) -> float:
    """Returns the share of the rows that must go to the model, for a label with these ranks.

    It starts from the rank that `RECALL` of them lie within. A few rows may rank well by luck, so
    the margin is such that a label with random ranks would still keep `RECALL` of its rows.
    """
    from scipy.stats import beta

    if not len(ranks):
        return 0
    caught = int(np.ceil(RECALL * len(ranks) - 1e-9))
    by_luck = beta.ppf(_RISK, caught, len(ranks) - caught + 1)
    return float(np.sort(ranks)[caught - 1] * RECALL / by_luck)
