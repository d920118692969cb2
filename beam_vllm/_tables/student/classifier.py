"""A linear classifier of texts, on their character n-grams and an embedder's vectors."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from beam_vllm._tables.question import ngrams

_MOST_WEIGHTS = 8_000_000  # With many labels, the rarest n-grams are left out to save memory.
_REGULARIZATION = 0.5  # Scikit-learn's C.


class Text(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def vector(self) -> Any:
        """None if the job has no embedder."""


@dataclass(frozen=True)
class Features:
    """Turns texts into rows of numbers."""

    rarities: np.ndarray
    columns: np.ndarray  # The n-grams that are used.
    mean_vector: np.ndarray | None

    @classmethod
    def fit(cls, sample: Sequence[Text], label_count: int) -> tuple["Features", Any]:
        """From a sample of the table's texts, whose own rows of numbers it gives too."""
        counted = list(_counted(sample))
        texts_with = np.asarray(sum(ngrams.texts_with(counts) for _, counts in counted))
        rarities, shared = ngrams.rarity(texts_with, len(sample)), np.flatnonzero(texts_with > 1)
        commonest = np.argsort(rarities[shared], kind="stable")[: _MOST_WEIGHTS // label_count]
        has_vectors = sample[0].vector is not None
        mean = np.mean([one.vector for one in sample], axis=0) if has_vectors else None
        features = cls(rarities, np.sort(shared[commonest]), mean)
        # Each batch's counts are let go as soon as they are used.
        return features, features._matrix(counted.pop(0) for _ in range(len(counted)))

    def of(self, texts: Sequence[Text]) -> Any:
        return self._matrix(_counted(texts))

    def _matrix(self, counted: Iterator[tuple[Sequence[Text], Any]]) -> Any:
        from scipy import sparse

        parts = []
        for batch, counts in counted:
            ngrams.normalize(counts, self.rarities)
            part = counts[:, self.columns]
            if self.mean_vector is not None:
                # Some models put all their vectors close together, so the common part is removed.
                own = np.array([one.vector for one in batch], np.float32) - self.mean_vector
                own /= np.linalg.norm(own, axis=1, keepdims=True).clip(1e-9)
                part = sparse.hstack([part, sparse.csr_matrix(own)], "csr")
            parts.append(part)
        return sparse.vstack(parts, "csr")


def _counted(texts: Sequence[Text]) -> Iterator[tuple[Sequence[Text], Any]]:
    """Yields the texts in batches, each with the counts of its n-grams."""
    for batch, counts in ngrams.counts_in_batches([one.text for one in texts]):
        yield texts[batch], counts


@dataclass(frozen=True)
class Classifier:
    """A support vector machine for each label, against all the others."""

    weights: np.ndarray
    biases: np.ndarray
    log_shares: np.ndarray  # Of each label, among the rows that it learned from.

    @classmethod
    def fit(cls, features: Any, labels: np.ndarray, label_count: int) -> "Classifier":
        """Every label must be among `labels`."""
        from sklearn.svm import LinearSVC

        machine = LinearSVC(C=_REGULARIZATION, dual=True, tol=0.03, random_state=0)
        with warnings.catch_warnings():  # A rough fit is no harm, as the check measures it.
            warnings.simplefilter("ignore")
            machine.fit(features, labels)
        weights, biases = machine.coef_, machine.intercept_
        if label_count == 2:  # Scikit-learn then fits only the second label.
            weights, biases = np.vstack([-weights, weights]), np.hstack([-biases, biases])
        log_shares = np.log(np.bincount(labels) / len(labels))
        return cls(np.ascontiguousarray(weights.T, np.float32), biases, log_shares)

    def scores(self, features: Any) -> np.ndarray:
        return np.asarray(features @ self.weights + self.biases)


class Calibration(NamedTuple):
    """Turns scores into the chances that the model gives each label."""

    sharpness: float
    trust_in_shares: float

    @classmethod
    def fit(cls, scores: np.ndarray, log_shares: np.ndarray, labels: np.ndarray) -> "Calibration":
        """From rows that the classifier had not learned from when it scored them."""
        from scipy.optimize import minimize
        from scipy.special import log_softmax

        # Platt's smoothing, without which a sample with no errors would give certainty.
        doubt = 1 / (len(labels) + 2)
        wanted = np.eye(scores.shape[1])[labels] * (1 - doubt) + doubt / scores.shape[1]
        inputs = np.stack([scores, np.broadcast_to(log_shares, scores.shape)])

        def loss(factors: np.ndarray) -> tuple[float, np.ndarray]:
            logs = log_softmax(factors[0] * inputs[0] + factors[1] * inputs[1], axis=1)
            return -(wanted * logs).sum(), ((np.exp(logs) - wanted) * inputs).sum(axis=(1, 2))

        best = minimize(loss, [3.0, 0.0], jac=True, bounds=[(0, 30), (-1, 2)])
        return cls(*best.x)

    def probabilities(self, scores: np.ndarray, log_shares: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        return np.asarray(softmax(self.sharpness * scores + self.trust_in_shares * log_shares, 1))
