"""Scores many texts by how much each is like another text."""

from collections.abc import Sequence

import numpy as np

from beam_vllm._tables.question import ngrams

_RAREST_NGRAMS = 64  # The commoner ones are slow to look up, and say little.
_BLOCK_TEXTS = 1 << 16  # So that a text's place in its block takes two bytes.


class NgramIndex:
    """Compares by TF-IDF weights. A change to any score may change prompts, and so cost answers.

    Each character of the texts has about four n-grams. So the index holds only their counts, in as
    few bytes as it can, and works out the weights of those that a search needs.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        parts = [texts[at : at + _BLOCK_TEXTS] for at in range(0, len(texts), _BLOCK_TEXTS)]
        self._blocks = [_Block(part) for part in parts]
        self._texts_with = np.sum([np.diff(block.starts) for block in self._blocks], axis=0)
        self._rarities = ngrams.rarity(self._texts_with, len(texts))
        self._size, self._most_ngrams = len(texts), max(_RAREST_NGRAMS, 1_000_000 // len(texts))
        for block, part in zip(self._blocks, parts, strict=True):
            block.fill(part, self._rarities)

    def likeness(self, text: str) -> np.ndarray:
        """Returns a score for each of the index's texts. The most alike has the highest."""
        counts = ngrams.ngram_counts([text])
        is_known = self._texts_with[counts.indices] > 0
        if not is_known.any():
            return np.zeros(self._size, np.float32)
        columns = counts.indices[is_known]
        rarities = self._rarities[columns]
        weights = ngrams.weights(counts.data[is_known], rarities)
        rarest = np.argsort(-weights, kind="stable")[: self._most_ngrams]
        searched = (columns[rarest], rarities[rarest], weights[rarest])
        return np.concatenate([block.scores(*searched) for block in self._blocks])


class _Block:
    """Lists, for each n-gram, the texts that have it and how often.

    Building it only measures the texts, so that `fill` can write straight into arrays of the right
    size. The entries of n-gram `n` lie from `starts[n]` up to `starts[n + 1]`.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        sizes, most = np.zeros(ngrams.FEATURES, np.int64), 0
        for _, counts in ngrams.counts_in_batches(texts):
            sizes += ngrams.texts_with(counts)
            most = max(most, int(counts.data.max()))
        self.starts = np.concatenate([[0], sizes.cumsum()])
        self._places = np.empty(self.starts[-1], np.uint16)
        self._counts = np.empty(self.starts[-1], np.min_scalar_type(most))
        self._lengths = np.empty(len(texts), np.float32)

    def fill(self, texts: Sequence[str], rarities: np.ndarray) -> None:
        free = self.starts[:-1].copy()  # Where each n-gram's next entry goes.
        for batch, counts in ngrams.counts_in_batches(texts):
            by_ngram = counts.tocsc()
            self._lengths[batch] = ngrams.normalize(counts, rarities)
            sizes = np.diff(by_ngram.indptr)
            entries = np.repeat(free - by_ngram.indptr[:-1], sizes) + np.arange(by_ngram.nnz)
            self._places[entries] = by_ngram.indices + batch.start
            self._counts[entries] = by_ngram.data
            free += sizes

    def scores(self, columns: np.ndarray, rarities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Takes some n-grams of a text, with the rarity and the weight of each."""
        from scipy import sparse

        begins, ends = self.starts[columns], self.starts[columns + 1]
        sizes, spans = ends - begins, list(map(slice, begins.tolist(), ends.tolist()))
        places = np.concatenate([self._places[span] for span in spans], dtype=np.int32)
        counts = np.concatenate([self._counts[span] for span in spans], dtype=np.float32)
        own = ngrams.weights(counts, np.repeat(rarities, sizes))
        own /= self._lengths.take(places)
        starts = np.concatenate([[0], sizes.cumsum()], dtype=np.int32)
        shape = (len(self._lengths), len(columns))
        return np.asarray(sparse.csc_matrix((own, places, starts), shape) @ weights)
