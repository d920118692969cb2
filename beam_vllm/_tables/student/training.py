"""Trains the student on the model's labels for as long as that pays, and then checks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._tables.student import promise
from beam_vllm._tables.student.classifier import Calibration, Classifier, Features
from beam_vllm._tables.student.sample import Census, DistinctText, ranks, rows_in_check

# Gives the number of the model's label for each text, or -1 where the model failed.
Ask = Callable[[Sequence[DistinctText]], Sequence[int]]

FEWEST_TEXTS = 500
_FIRST_SAMPLE, _FIRST_FOR_A_LABEL, _LARGEST_FIRST_SAMPLE = 200, 15, 4_000
_HELD_OUT = 200
_SMALLEST_ROUND, _GROWTH, _MOST_LEARNED = 100, 0.5, 20_000
_LEAST_CONFIDENCE = 0.6  # The promise would often allow a mere guess, which saves little.
_LEAST_SAVING = 0.05  # Of the requests.
_LEAST_PROGRESS, _PATIENCE = 0.01, 2  # Training stops after so many rounds that save less.
_TRIED_IN_VAIN = 0.02  # The share of a table on which a student may show no saving.


class Lesson(NamedTuple):
    """A text whose label is known without the model."""

    text: str
    label: int
    vector: Any = None


class Goal(NamedTuple):
    label_count: int
    share: float  # Of the table, which must have the model's label.
    min_confidence: float = 0  # The job's.

    @property
    def most_risk(self) -> float:
        """The student takes no row with a larger chance of a wrong label."""
        return 1 - max(self.min_confidence, _LEAST_CONFIDENCE)


class NoStudent(Exception):
    """The message says why the model must answer every row."""


@dataclass(frozen=True)
class Checked:
    """A trained classifier, with its limits and what the check found."""

    features: Features
    classifier: Classifier
    calibration: Calibration
    limits: np.ndarray
    agreement: promise.Agreement
    like_taken: list[int]  # The keys of the check's texts that are within the limits.
    unchecked_labels: list[int]  # Too rare for the check to vouch for their recall.

    def labels_for(self, texts: Sequence[DistinctText]) -> list[np.ndarray | None]:
        """Returns each text's chance of each label, or None if the student does not take it."""
        scores = self.classifier.scores(self.features.of(texts))
        chances = self.calibration.probabilities(scores, self.classifier.log_shares)
        is_taken = promise.is_taken(promise.risks_of(chances), self.limits)
        return [own if taken else None for own, taken in zip(chances, is_taken, strict=True)]


class _Forecast(NamedTuple):
    """What would come of stopping now, if the student's own probabilities are right."""

    requests: float  # For the whole table.
    left_for_model: np.ndarray  # Their places in the pool, the least sure first.
    check_rate: float


def train(
    drawn: Sequence[DistinctText],
    census: Census,
    lessons: Callable[[], Sequence[Lesson]],
    goal: Goal,
    ask: Ask,
) -> Checked:
    """Trains a student and checks it.

    The `lessons` must have every label. Raises NoStudent if one would not pay.
    """
    if census.texts < FEWEST_TEXTS:
        raise NoStudent(
            f"there are {census.texts:,} distinct rows to ask about, and it needs {FEWEST_TEXTS}"
        )
    highest_rate = census.check_rates(goal.share)[-1]
    if promise.allowed_errors(census.rows, goal.share, np.zeros(0), highest_rate) < 0:
        raise NoStudent(f"a check of this table cannot vouch for a share of {goal.share:g}")
    training = _Training(drawn, census, lessons(), goal, ask)
    return training.check(training.learn())


class _Training:
    """The pool is a random sample of the table's texts, or all of them, in a random order."""

    def __init__(
        self,
        drawn: Sequence[DistinctText],
        census: Census,
        lessons: Sequence[Lesson],
        goal: Goal,
        ask: Ask,
    ) -> None:
        self._drawn, self._census, self._goal, self._ask = drawn, census, goal, ask
        self._keys = np.array([one.key for one in drawn], np.uint64)
        self._rows = np.array([one.rows for one in drawn])
        rank = ranks(self._keys, self._rows)
        order = np.lexsort([self._keys, rank])
        self._pool = order[rank[order] < census.rank_limit]  # Places among the drawn texts.
        self._labels = np.full(len(drawn), -1)
        self._is_asked = np.zeros(len(drawn), bool)
        # How many of the table's texts each text of the pool stands for.
        self._stands_for = -1 / np.expm1(-self._rows[self._pool] * census.rank_limit)

        pool = [drawn[place] for place in self._pool]
        if len(pool) < 2 * _HELD_OUT:
            raise NoStudent("nearly all of the table's rows repeat a few texts")
        self._features, self._matrix = Features.fit(pool, goal.label_count)
        self._lessons = self._features.of(lessons)
        self._lesson_labels = np.array([one.label for one in lessons])

    def learn(self) -> float:
        """Gives the rate for the check. Each round asks about the rows that are least sure."""
        census, goal = self._census, self._goal
        # A large table can afford a sample that finds its rare labels.
        first = max(_FIRST_SAMPLE, _FIRST_FOR_A_LABEL * goal.label_count, census.texts // 250)
        first = min(first, _LARGEST_FIRST_SAMPLE, len(self._pool) // 3)
        held_out, learned = np.split(np.arange(_HELD_OUT + first), [_HELD_OUT])
        self._ask_about(self._pool[: _HELD_OUT + first])
        held_out = self._with_labels(held_out)
        if len(held_out) < _HELD_OUT / 4:
            raise NoStudent("the model failed most rows of the first sample")

        least_requests, idle_rounds = np.inf, 0
        while True:
            self._fit(learned)
            scores = self._classifier.scores(self._matrix)
            self._calibration = Calibration.fit(
                scores[held_out], self._classifier.log_shares, self._labels[self._pool[held_out]]
            )
            forecast = self._forecast(scores)
            is_useful = forecast.requests < (1 - _LEAST_SAVING) * census.texts
            has_gained = forecast.requests < (1 - _LEAST_PROGRESS) * least_requests
            is_early = not is_useful and len(learned) < _TRIED_IN_VAIN * census.texts
            idle_rounds = 0 if has_gained or is_early else idle_rounds + 1
            least_requests = min(least_requests, forecast.requests)
            # Only half of those rows, as what they teach may make the other half needless.
            size = max(_SMALLEST_ROUND, int(_GROWTH * len(learned)))
            size = min(size, len(forecast.left_for_model) // 2, _MOST_LEARNED - len(learned))
            if size < _SMALLEST_ROUND / 2 or idle_rounds >= _PATIENCE:
                break
            self._ask_about(self._pool[forecast.left_for_model[:size]])
            learned = np.concatenate([learned, forecast.left_for_model[:size]])
        if not is_useful:
            asked = int(self._is_asked.sum())
            raise NoStudent(f"after {asked:,} of the model's answers it was sure of too few rows")
        self._fit(np.concatenate([learned, held_out]))
        return forecast.check_rate

    def _ask_about(self, places: np.ndarray) -> None:
        self._labels[places] = self._ask([self._drawn[place] for place in places])
        self._is_asked[places] = True

    def _with_labels(self, in_pool: np.ndarray) -> np.ndarray:
        return np.asarray(in_pool[self._labels[self._pool[in_pool]] >= 0])

    def _fit(self, in_pool: np.ndarray) -> None:
        from scipy import sparse

        in_pool = self._with_labels(in_pool)
        features = sparse.vstack([self._matrix[in_pool], self._lessons], "csr")
        labels = np.concatenate([self._labels[self._pool[in_pool]], self._lesson_labels])
        self._classifier = Classifier.fit(features, labels, self._goal.label_count)

    def _rows_by_label(self, rows: np.ndarray) -> np.ndarray:
        """Adds up a count for each drawn text by its label, leaving out those with none yet."""
        return np.bincount(self._labels + 1, rows, self._goal.label_count + 1)[1:]

    def _forecast(self, scores: np.ndarray) -> _Forecast:
        census, goal = self._census, self._goal
        unasked = np.flatnonzero(~self._is_asked[self._pool])
        chances = self._calibration.probabilities(scores[unasked], self._classifier.log_shares)
        risks, own_rows = promise.risks_of(chances), self._rows[self._pool[unasked]]
        texts = self._stands_for[unasked]
        known = self._rows_by_label(self._rows)
        label_rows = known + (texts * own_rows) @ chances
        asked = self._is_asked.sum()

        def at_rate(rate: float) -> _Forecast:
            found = np.round((label_rows - known) * rate)
            least_rows = promise.least_label_rows(known, found, rate)
            allowed = promise.allowed_errors(census.rows, goal.share, least_rows, rate)
            # A limit stands at the first error that is not allowed.
            allowed = promise.guarded(allowed, label_rows, census.rows) + 1
            errors = risks * (texts * own_rows * rate)[:, None]
            limits = promise.limits(risks, errors, allowed, goal.most_risk)
            is_taken = promise.is_taken(risks, limits)
            saved = (texts * (1 - rate) ** own_rows)[is_taken].sum() / texts.sum()
            left = np.flatnonzero(~is_taken)
            left = left[np.argsort(-risks[left, 0], kind="stable")]
            return _Forecast(asked + (census.texts - asked) * (1 - saved), unasked[left], rate)

        rates = census.check_rates(goal.share, label_rows[known > 0].min())
        return min(map(at_rate, rates), key=lambda forecast: forecast.requests)

    def check(self, rate: float) -> Checked:
        """Measures the student against the model on random rows, and sets its limits.

        Nothing is learned from here on, so the check is the only look that the promise needs.
        """
        census, goal, classifier = self._census, self._goal, self._classifier
        known = self._rows_by_label(self._rows)
        in_check = rows_in_check(self._keys, self._rows, rate) * ~self._is_asked
        places = np.flatnonzero(in_check)
        if not len(places):
            raise NoStudent("too few rows were left to check it")
        self._ask_about(places[np.argsort(self._keys[places])])

        features = self._features.of([self._drawn[place] for place in places])
        chances = self._calibration.probabilities(
            classifier.scores(features), classifier.log_shares
        )
        risks = promise.risks_of(chances)
        errors = promise.errors_of(chances, self._labels[places]) * in_check[places, None]
        found = self._rows_by_label(in_check)
        least_rows = promise.least_label_rows(known, found, rate)
        vouched = promise.allowed_errors(census.rows, goal.share, least_rows, rate)
        allowed = promise.guarded(vouched, known + found / rate, census.rows)
        limits = promise.limits(risks, errors, allowed, goal.most_risk)
        is_taken = promise.is_taken(risks, limits)
        is_wrong = is_taken & (errors[:, 0] > 0)
        most_errors = errors[risks[:, 0] < limits[0], 0].sum()
        return Checked(
            self._features,
            classifier,
            self._calibration,
            limits,
            promise.Agreement.of(self._rows[places[is_wrong]], most_errors, rate, census.rows),
            self._keys[places[is_taken]].tolist(),
            np.flatnonzero((vouched[1:] < 0) & (known + found > 0)).tolist(),
        )
