"""The texts that were drawn from a table, and what the model has said about them so far."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._tables.student.classifier import Classifier
from beam_vllm._tables.student.features import Encoder
from beam_vllm._tables.student.sample import Census, DistinctText, ranks

# Gives the number of the model's label for each text, or -1 where the model failed.
Ask = Callable[[Sequence[DistinctText]], Sequence[int]]


class Lesson(NamedTuple):
    """A text whose label is known without the model."""

    text: str
    label: int
    vector: Any = None


class Pool:
    """Knows each drawn text by its place.

    The first `size` of them are the pool itself: a random sample of the table's texts, or all of
    them, in a random order. The student learns only from those. The others may be in the check.

    Attributes:
        rows: How many of the table's rows have each text.
        labels: The model's for each text, or -1 if it has given none.
        is_random: Whether each text was asked about by chance, and not for what it says.
        encoded: The pool's own texts.
        stands_for: How many of the table's texts each of those stands for.
    """

    def __init__(
        self,
        drawn: Sequence[DistinctText],
        census: Census,
        lessons: Sequence[Lesson],
        label_count: int,
        ask: Ask,
    ) -> None:
        keys = np.array([one.key for one in drawn], np.uint64)
        rows = np.array([one.rows for one in drawn])
        order = np.lexsort([keys, rank := ranks(keys, rows)])
        self.census, self.label_count, self._ask = census, label_count, ask
        self.texts = [drawn[place] for place in order]
        self.keys, self.rows = keys[order], rows[order]
        self.size = int(np.count_nonzero(rank < census.rank_limit))
        self.stands_for = -1 / np.expm1(-self.rows[: self.size] * census.rank_limit)
        self.labels, self.is_asked = np.full(len(drawn), -1), np.zeros(len(drawn), bool)
        self.is_random = np.zeros(len(drawn), bool)
        self.encoder, self.encoded = Encoder.fit(self.texts[: self.size], lessons, label_count)
        self._lessons = self.encoder.encode(lessons)
        self._lesson_labels = np.array([one.label for one in lessons])

    def ask_about(self, places: np.ndarray, *, is_random: bool = False) -> None:
        if len(places):
            self.labels[places] = self._ask([self.texts[place] for place in places])
            self.is_asked[places], self.is_random[places] = True, is_random

    @property
    def unasked(self) -> np.ndarray:
        """The places of the pool's texts that the model has not been asked about."""
        return np.flatnonzero(~self.is_asked[: self.size])

    @property
    def labelled(self) -> np.ndarray:
        """The places of the pool's texts that have the model's label."""
        return np.flatnonzero(self.labels[: self.size] >= 0)

    def rows_by_label(self, rows: np.ndarray) -> np.ndarray:
        """Adds up a count for each text by its label, leaving out those with none yet."""
        return np.bincount(self.labels + 1, rows, self.label_count + 1)[1:]

    def classifier_of(self, places: np.ndarray) -> Classifier:
        """Returns a classifier that has learned these labelled texts, and the lessons."""
        from scipy import sparse

        features = sparse.vstack([self.encoded.features[places], self._lessons.features], "csr")
        labels = np.concatenate([self.labels[places], self._lesson_labels])
        return Classifier.fit(features, labels, self.label_count)

    def new_words_of(self, places: np.ndarray) -> np.ndarray:
        """Says for each word whether all of these texts lack it."""
        return np.asarray(self.encoded.content[places].getnnz(axis=0) == 0)
