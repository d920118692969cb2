"""Texts as counts of their runs of characters, by which they are compared in any language."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

FEATURES = 1 << 18
_LONGEST_TEXT = 1500  # In characters. The start of a long text says what it is about.
_BATCH_CHARACTERS = 200_000
_LENGTHS = range(2, 6)
_PRIME, _MIXER = np.uint32(1_000_003), np.uint32(2_654_435_761)
_ONE_CHARACTER_WORDS = 0x2E80  # From here on come the scripts in which a character is a word.


def plain_text(text: str) -> str:
    """Without the differences of case and spacing, which change no meaning."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def ngram_counts(texts: Sequence[str]) -> Any:
    """A sparse matrix with a row for each text. N-grams are hashed, so it needs no vocabulary.

    All the texts are hashed at once, which is several times as fast as scikit-learn's loop.
    """
    from scipy import sparse

    padded = [f" {plain_text(text[:_LONGEST_TEXT])} " for text in texts]
    codes = np.frombuffer("".join(padded).encode("utf-32-le", "replace"), np.uint32)
    sizes = np.fromiter(map(len, padded), np.int64, len(padded))
    ends = sizes.cumsum()
    room = np.repeat(ends, sizes) - np.arange(len(codes))  # To the end of each character's text.
    hashes = np.zeros((len(codes), 1 + len(_LENGTHS)), np.uint32)
    hashes[:, 0] = codes
    for length in _LENGTHS:
        count = max(0, len(codes) - length + 1)
        hashes[:count, length - 1] = hashes[:count, length - 2] * _PRIME + codes[length - 1 :]
    is_used = room[:, None] >= np.arange(1, hashes.shape[1] + 1)
    is_used[:, 0] = codes >= _ONE_CHARACTER_WORDS
    columns = (hashes[is_used] * _MIXER) >> np.uint32(32 - FEATURES.bit_length() + 1)
    starts = np.concatenate([[0], is_used.sum(axis=1).cumsum()[ends - 1]])
    parts = (np.ones(len(columns), np.float32), columns.astype(np.int32), starts.astype(np.int32))
    counts = sparse.csr_matrix(parts, shape=(len(texts), FEATURES))
    counts.sum_duplicates()
    return counts


def counts_in_batches(texts: Sequence[str]) -> Iterator[tuple[slice, Any]]:
    """Yields each batch's place among the texts, and its `ngram_counts`."""
    for batch in batches([min(len(text), _LONGEST_TEXT) for text in texts]):
        yield batch, ngram_counts(texts[batch])


def batches(lengths: Sequence[int]) -> Iterator[slice]:
    """Divides texts of these lengths into batches that are small enough to count at once.

    Counting briefly needs many times the memory of its result.
    """
    start = characters = 0
    for end, length in enumerate(lengths, 1):
        characters += length
        if characters >= _BATCH_CHARACTERS or end == len(lengths):
            yield slice(start, end)
            start, characters = end, 0


def texts_with(counts: Any) -> np.ndarray:
    """How many of the texts have each n-gram."""
    return np.bincount(counts.indices, minlength=FEATURES)


def rarity(texts_with: Any, texts: int) -> np.ndarray:
    """Each n-gram's inverse document frequency."""
    return np.asarray(np.log((1 + texts) / (1 + texts_with)) + 1, np.float32)


def weights(counts: np.ndarray, rarities: np.ndarray) -> np.ndarray:
    """The TF-IDF weights of n-grams that have these counts and these rarities."""
    return np.asarray((1 + np.log(counts)) * rarities)


def normalize(counts: Any, rarities: np.ndarray) -> np.ndarray:
    """Turns the counts into TF-IDF weights, in rows of length 1. Returns each row's divisor."""
    counts.data = weights(counts.data, rarities[counts.indices])
    sizes = np.diff(counts.indptr)
    squares = np.bincount(np.repeat(np.arange(len(sizes)), sizes), counts.data**2, len(sizes))
    lengths = np.asarray(np.sqrt(squares), np.float32)
    counts.data /= np.repeat(lengths, sizes)
    return lengths
