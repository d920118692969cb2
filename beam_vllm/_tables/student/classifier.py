"""A linear classifier of encoded texts, and how its scores become probabilities."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_REGULARIZATION = 2.0  # Scikit-learn's C.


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
