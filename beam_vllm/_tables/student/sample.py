"""Which of a table's texts the student learns from, and which may be used to check it.

Equal rows make one text. A hash of it decides whether it is drawn, so every run and every
runner draws the same ones, in whatever order the rows come.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._tables.student import promise
from beam_vllm._tables.student.features import size_of

_POOL_BYTES = 150_000_000
_SMALLEST_POOL, _LARGEST_POOL = 1_000, 40_000
_LARGEST_CHECK = 20_000


class DistinctText(NamedTuple):
    """One distinct text of the table."""

    key: int
    rows: int  # How many rows have it.
    text: str
    row: Any  # One of those rows, for the model to be asked about.
    vector: Any = None

    @property
    def size(self) -> int:
        """About how many bytes it takes in the pool."""
        return size_of(self.text)


def key_of(text: str) -> int:
    encoded = text.encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest())


def ranks(keys: Any, rows: Any) -> Any:
    """Returns ranks that sort the texts as drawing rows at random would find them."""
    return -np.log(_uniform(np.asarray(keys, np.uint64) >> np.uint64(32))) / rows


def rows_in_check(keys: Any, rows: Any, rate: float) -> Any:
    """Returns how many of each text's rows are drawn, if every row is drawn with this chance.

    It uses the other half of the hash, so the check does not depend on what the student learned.
    """
    from scipy.stats import binom

    return binom.ppf(_for_check(keys), rows, rate)


def _for_check(keys: Any) -> Any:
    return _uniform(np.asarray(keys, np.uint64) & np.uint64(0xFFFF_FFFF))


def _uniform(bits: Any) -> Any:
    return (bits + 0.5) / 2**32


class Census(NamedTuple):
    """The size of the table, without the rows that only the model can answer."""

    rows: int = 0
    texts: int = 0
    size: int = 0  # The bytes that all the rows would take in the pool.

    @classmethod
    def total_of(cls, parts: Iterable["Census"]) -> "Census":
        return cls(*map(sum, zip(cls(), *parts, strict=True)))

    @property
    def pool_size(self) -> float:
        """The most texts that the student learns from, which memory limits."""
        fitting = _POOL_BYTES * self.rows / max(1, self.size)
        return min(max(fitting, _SMALLEST_POOL), _LARGEST_POOL)

    @property
    def rank_limit(self) -> float:
        """The texts of a lower rank are the pool, from which the student learns."""
        is_whole = self.texts <= self.pool_size
        return np.inf if is_whole else float(-np.log1p(-self.pool_size / self.rows))

    def check_rates(
        self, share: float, rarest_label: float = 0, *, has_unmet: bool = True
    ) -> list[float]:
        """As `promise.check_rates`, within what memory allows. By default, the highest ones."""
        most = min(self.pool_size, _LARGEST_CHECK) / self.rows
        rates = promise.check_rates(self.rows, share, rarest_label, has_unmet=has_unmet)
        return sorted({min(rate, most) for rate in rates})

    def is_in_pool(self, keys: Any, rows: Any) -> Any:
        return ranks(keys, rows) < self.rank_limit

    def is_drawn(self, keys: Any, rows: Any, share: float) -> Any:
        """Whether each text is in the pool, or may be in the check."""
        in_check = _for_check(keys) >= (1 - self.check_rates(share)[-1]) ** np.asarray(rows)
        return in_check | self.is_in_pool(keys, rows)
