"""Turns texts into rows of numbers: their words, their characters and an embedder's vectors."""

import functools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from beam_vllm._tables.question import ngrams

# Runs of characters see through typos and endings, which matters where a text has few words. On a
# longer text they add nothing to the words, and need ten times the memory.
_LONGEST_SHORT_TEXT = 400
_BYTES_FOR_WORDS, _BYTES_FOR_CHARACTERS = 4, 32  # The features' size, for each character.
_WEIGHT_OF_CHARACTERS = 1.5  # Beside 1 for the words.
_TOPICS, _TOPIC_WORDS, _WEIGHT_OF_TOPICS = 100, 50_000, 0.3
_MOST_WEIGHTS = 8_000_000  # With many labels, the rarest features are left out to save memory.

# The first columns are for words without digits. Numbers and pairs of words share the others.
_WORD_COLUMNS, _OTHER_COLUMNS = 1 << 18, 1 << 20
_ALL_WORDS = _WORD_COLUMNS + _OTHER_COLUMNS
_SPACE, _ALONE, _LETTER, _DIGIT = range(4)  # The kinds of characters.
# These scripts have no spaces between their words, so each character stands for one.
_UNSPACED = [slice(0x0E00, 0x10A0), slice(0x1780, 0x1800), slice(0x2E80, None)]
_FACTORS = np.random.RandomState(0).randint(1 << 32, size=32, dtype=np.uint32) | np.uint32(1)


class Text(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def vector(self) -> Any:
        """None if the job has no embedder."""


def size_of(text: str) -> int:
    """Returns about how many bytes a text and its features take."""
    is_short = len(text) <= _LONGEST_SHORT_TEXT
    return len(text) * (_BYTES_FOR_WORDS + is_short * _BYTES_FOR_CHARACTERS)


class Encoded(NamedTuple):
    """Two sparse matrices, each with a row for each of some texts."""

    features: Any  # What the classifier reads.
    content: Any  # The share of a text's content that each word has. Numbers have none.


class _Topics(NamedTuple):
    """Words that go together in the table, by latent semantic analysis.

    They need no labels, and carry what the student learns of one word over to the others.
    """

    columns: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, features: Any, columns: np.ndarray) -> "_Topics":
        from sklearn.utils.extmath import randomized_svd

        words = features[:, columns]
        # The first direction is what all the texts have in common.
        weights = randomized_svd(words, _TOPICS + 1, n_iter=4, random_state=0)[2][1:].T
        usual = np.linalg.norm(words @ weights, axis=1).mean()
        return cls(columns, np.ascontiguousarray(weights * (_WEIGHT_OF_TOPICS / max(usual, 0.01))))

    def added_to(self, features: Any) -> Any:
        from scipy import sparse

        own = sparse.csr_matrix(features[:, self.columns] @ self.weights)
        return sparse.hstack([features, own], "csr")


@dataclass(frozen=True)
class Encoder:
    """Gives TF-IDF weights to the hashed words, pairs of words and runs of characters of texts."""

    rarities: tuple[np.ndarray, np.ndarray]  # Of the words, and of the runs of characters.
    columns: np.ndarray  # Those of both that the classifier reads.
    mean_vector: np.ndarray | None
    topics: _Topics | None = None

    @classmethod
    def fit(
        cls, sample: Sequence[Text], lessons: Sequence[Text], label_count: int
    ) -> tuple["Encoder", Encoded]:
        """Returns an encoder for a sample of the table, and that sample encoded.

        It keeps all the features of the `lessons`, by which rows outside the sample may be known.
        """
        counted = list(_counted(sample))
        texts_with, in_lessons = _texts_with(counted), _texts_with(_counted(lessons))
        rarities = ngrams.rarity(texts_with, len(sample))
        useful = np.flatnonzero((texts_with > 1) | (in_lessons > 0))
        order = np.lexsort([rarities[useful], in_lessons[useful] == 0])
        columns = np.sort(useful[order[: _MOST_WEIGHTS // label_count]])
        has_vectors = sample[0].vector is not None
        mean_vector = np.mean([one.vector for one in sample], axis=0) if has_vectors else None
        encoder = cls((rarities[:_ALL_WORDS], rarities[_ALL_WORDS:]), columns, mean_vector)

        # Each batch's counts are let go as soon as they are used.
        features, content = encoder._encoded(counted.pop(0) for _ in range(len(counted)))
        commonest = np.argsort(rarities[columns[columns < _ALL_WORDS]], kind="stable")
        topics = _Topics.fit(features, np.sort(commonest[:_TOPIC_WORDS]))
        return replace(encoder, topics=topics), Encoded(topics.added_to(features), content)

    def encode(self, texts: Sequence[Text]) -> Encoded:
        return self._encoded(_counted(texts))

    def _encoded(self, batches: Iterable["_Counts"]) -> Encoded:
        from scipy import sparse
        from sklearn.preprocessing import normalize

        features, content = [], []
        for texts, words, characters in batches:
            ngrams.normalize(words, self.rarities[0])
            ngrams.normalize(characters, self.rarities[1])
            content.append(normalize(words[:, :_WORD_COLUMNS].power(2), "l1", copy=False))
            both = sparse.hstack([words, characters * np.float32(_WEIGHT_OF_CHARACTERS)], "csr")
            part = normalize(both, copy=False)[:, self.columns]
            if self.mean_vector is not None:
                # Some models put all their vectors close together, so the common part is removed.
                own = np.array([one.vector for one in texts], np.float32) - self.mean_vector
                part = sparse.hstack([part, sparse.csr_matrix(normalize(own))], "csr")
            features.append(self.topics.added_to(part) if self.topics else part)
        return Encoded(sparse.vstack(features, "csr"), sparse.vstack(content, "csr"))


class _Counts(NamedTuple):
    texts: Sequence[Text]
    words: Any
    characters: Any


def _counted(texts: Sequence[Text]) -> Iterator[_Counts]:
    for batch in ngrams.batches([len(one.text) for one in texts]):
        whole = [one.text for one in texts[batch]]
        short = [text if len(text) <= _LONGEST_SHORT_TEXT else "" for text in whole]
        yield _Counts(texts[batch], _word_counts(whole), ngrams.ngram_counts(short))


def _texts_with(batches: Iterable[_Counts]) -> np.ndarray:
    """Returns how many of the texts have each word, and then each run of characters."""
    total = np.zeros(_ALL_WORDS + ngrams.FEATURES, np.int64)
    for _, words, characters in batches:
        np.add.at(total, words.indices, 1)
        np.add.at(total, _ALL_WORDS + characters.indices, 1)
    return total


def _word_counts(texts: Sequence[str]) -> Any:
    """Returns a sparse matrix with the counts of each text's words and pairs of words.

    All the texts are hashed at once, which is several times as fast as scikit-learn's loop.
    """
    from scipy import sparse

    padded = [f" {ngrams.plain_text(text)}" for text in texts]
    codes = np.frombuffer("".join(padded).encode("utf-32-le", "replace"), np.uint32)
    kinds = _kinds().take(codes, mode="clip")
    goes_on = (kinds >= _LETTER) & np.roll(kinds >= _LETTER, 1)
    used = np.flatnonzero(kinds != _SPACE)
    starts = np.flatnonzero(~goes_on[used])
    places = np.arange(len(used)) - np.repeat(starts, np.diff(starts, append=len(used)))
    words = np.add.reduceat(codes[used] * _FACTORS.take(places, mode="wrap"), starts, dtype="u4")
    is_number = np.maximum.reduceat(kinds[used], starts) == _DIGIT

    rows = np.searchsorted(np.cumsum([len(text) for text in padded]), used[starts], "right")
    is_pair = rows[1:] == rows[:-1]
    pairs = (_mixed(words[:-1]) + words[1:])[is_pair]
    hashes = _mixed(np.concatenate([words, pairs]))
    is_other = np.concatenate([is_number, np.ones(len(pairs), bool)])
    columns = np.where(is_other, _WORD_COLUMNS + hashes % _OTHER_COLUMNS, hashes % _WORD_COLUMNS)
    entries = (np.concatenate([rows, rows[1:][is_pair]]), columns)
    return sparse.csr_matrix((np.ones(len(columns), np.float32), entries), (len(texts), _ALL_WORDS))


def _mixed(hashes: np.ndarray) -> np.ndarray:
    product = hashes * _FACTORS[-1]
    return np.asarray(product ^ (product >> np.uint32(15)))


@functools.cache
def _kinds() -> np.ndarray:
    """Returns the kind of each character. The last entry stands for all the later ones too."""
    of_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT, "Z": _SPACE}
    categories = (unicodedata.category(chr(code))[0] for code in range(_UNSPACED[-1].start + 1))
    kinds = np.array([of_category.get(category, _ALONE) for category in categories], np.uint8)
    for script in _UNSPACED:
        kinds[script] = _ALONE
    return kinds
