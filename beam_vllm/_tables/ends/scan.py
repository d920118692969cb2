"""One pass over the rows before any engine starts: their columns, and what their prompts share."""

import array
import collections
import hashlib
import heapq
import itertools
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from beam_vllm._core import LOG, JobRow, Json, Row, cell_text, set_to, setting, to_json
from beam_vllm._steps import FirstPaths
from beam_vllm._tables.question.batch import RepeatedIds, is_batch
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.values.cells import look_up
from beam_vllm._tasks import Task, control_tokens

_FIRST_BLOCK_BYTES = 128
_BLOCK_GROWTH = 8  # A block is this fraction of what precedes it.
_MOST_TRACKED = 50_000
_WORTH_GROUPING = 0.2


class Scan:
    """Reads the rows once, and notes what a job must know before it starts.

    Attributes:
        columns: Those of each file that has rows. Rows in memory have the file "".
        is_whole: Whether it reads all the job's rows, and not only the input's start.
    """

    def __init__(
        self,
        builder: RequestBuilder,
        *,
        is_whole: bool = True,
        first_paths: FirstPaths | None = None,
    ) -> None:
        self.first_paths = first_paths or FirstPaths()
        self.builder, self.profile = builder, PromptProfile(builder)
        self.is_whole = is_whole
        self.columns: dict[str, dict[str, Any]] = {}
        self.first_row: Row | None = None
        self.first_problem: str | None = None
        self.total = self.unreadable = 0

    def read(self, items: Iterable[JobRow]) -> None:
        """Takes in the rows, and raises unless every file has the columns that are needed."""
        builder, ids = self.builder, RepeatedIds()
        hidden: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for item in items:
            self.total += 1
            if item.unreadable:
                self.unreadable += 1
                self.first_problem = self.first_problem or item.unreadable.message
                self.profile.add_failed()
                continue
            row = item.row
            if self.first_row is None:
                self.first_row = row
                builder.check_first_row(row)
            self.columns.setdefault(row.file, {}).update(dict.fromkeys(row))
            found = hidden[row.file]
            found.update(dict.fromkeys(builder.hidden_fields_in(item, found)))
            if self._is_batch_line(row):
                ids.add(row)
                self.profile.add_body(row["body"])
            else:
                first = self.first_paths.row(row)
                self.profile.add(item if first is row else item._replace(row=first))
        for path, columns in () if self.is_batch else self.columns.items():
            builder.check(list(columns | hidden[path]), path or "the input")

    @property
    def is_batch(self) -> bool:
        return self.first_row is not None and self._is_batch_line(self.first_row)

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.columns.values() for name in names))

    def _is_batch_line(self, row: Row) -> bool:
        return self.builder.prompt is None and bool(row.file) and is_batch(row)


def random_sample(items: Iterable[JobRow], count: int, seed: int) -> tuple[list[JobRow], int]:
    """Returns a sample in input order, and how many rows it was drawn from.

    A row's place decides, so every run with one seed takes the same rows.
    """
    key, places = str(seed).encode() if seed else b"", itertools.count()

    def rank(placed: tuple[Any, int]) -> bytes:
        return hashlib.blake2b(placed[1].to_bytes(8), digest_size=8, key=key).digest()

    drawn = heapq.nsmallest(count, zip(items, places, strict=False), rank)
    return [item for item, _ in sorted(drawn, key=lambda placed: placed[1])], next(places)


class _Repeats:
    """Estimates how many bytes are repeats, from a sample of hashes so that memory stays level."""

    def __init__(self) -> None:
        # A near repeat is of the row before. No more is assumed of the cache, whose size is
        # unknown until the engine starts: sorting for nothing costs far less than a miss.
        self.near = self.far = self._mask = 0
        self._seen_at: dict[int, int] = {}

    def add(self, hash_: int, size: int, row: int) -> None:
        if hash_ & self._mask:
            return
        weight, seen_at = size * (self._mask + 1), self._seen_at.get(hash_)
        if seen_at == row - 1:
            self.near += weight
        elif seen_at is not None:
            self.far += weight
        self._seen_at[hash_] = row
        if len(self._seen_at) > _MOST_TRACKED:
            self._mask = self._mask * 2 + 1
            self._seen_at = {h: at for h, at in self._seen_at.items() if not h & self._mask}


class PromptProfile:
    """The sizes of the prompts, and how much of them repeats."""

    def __init__(self, builder: RequestBuilder) -> None:
        self.sizes = array.array("i")  # Each row's prompt in bytes, or -1 if it cannot be read.
        self._builder, self._hashes, self._bytes = builder, array.array("q"), 0
        self.checksums = array.array("I")  # Unlike a hash, each is the same in every process.
        self._prefixes = _Repeats()
        later_fields = builder.prompt.fields[1:] if builder.prompt else []
        self._cells = {name: _Repeats() for name in later_fields}
        self.has_own_settings = False

    def add(self, item: JobRow) -> None:
        request = self._builder.unchecked(self._builder.as_stored(item) or item)
        if request is None:
            return self.sizes.append(0)
        self._add_prompt(control_tokens.unmarked(to_json([request.prompt, request.choices])))
        for name, repeats in self._cells.items():
            text = cell_text(look_up(item.row, name))
            repeats.add(hash(text), len(text), len(self._hashes))

    def add_body(self, body: Json) -> None:
        """Adds a line of a batch file."""
        self.has_own_settings = True
        self._add_prompt(to_json(body.get("messages") or body.get("prompt") or body.get("input")))

    def add_failed(self) -> None:
        self.sizes.append(-1)

    def _add_prompt(self, prompt: bytes) -> None:
        self.sizes.append(len(prompt))
        self._hashes.append(hash(prompt))
        self.checksums.append(zlib.crc32(prompt))
        self._bytes += len(prompt)
        chain, start = 0, 0
        while (end := start + max(_FIRST_BLOCK_BYTES, start // _BLOCK_GROWTH)) <= len(prompt):
            chain = zlib.crc32(prompt[start:end], chain)
            self._prefixes.add(chain, end - start, len(self._hashes))
            start = end

    def equal_rows(self) -> int:
        return len(self._hashes) - len(np.unique(self._hashes))

    def saving_by_grouping(self) -> float:
        """Returns the most that grouping saves, as a share of what the engine would read."""
        return min(1, self._prefixes.far / max(1, self._bytes - self._prefixes.near))

    def saving_by_reordering(self) -> tuple[float, str]:
        """Returns what moving one field to the template's start would save too, and the field."""
        shared = self._prefixes.near + self._prefixes.far
        gains = [
            ((cells.near + cells.far - shared) / max(1, self._bytes - shared), name)
            for name, cells in self._cells.items()
        ]
        return max(gains, default=(0.0, ""))


def choose_grouping(task: Task, profile: PromptProfile) -> bool:
    """Whether sorting the rows would spare the engine enough work. It says what it found."""
    uses_cache = task.name != "embeddings"
    turn_off = f" {set_to('group_by_prefix', False)} turns that off."
    gain, field = profile.saving_by_reordering()
    if uses_cache and gain >= _WORTH_GROUPING:
        LOG.warning(
            f"Many rows share {{{field}}}. If it came first in {setting('prompt')}, the engine "
            f"would read about {min(gain, 1):.0%} fewer prompt tokens."
        )
    if uses_cache and (saving := profile.saving_by_grouping()) >= _WORTH_GROUPING:
        LOG.info(
            f"Rows that start alike are sent together, which saves up to {saving:.0%} of the "
            f"prompt tokens.{turn_off}"
        )
        return True
    if (task.is_deterministic() or profile.has_own_settings) and (equal := profile.equal_rows()):
        LOG.info(
            f"{equal:,} rows repeat an earlier prompt, so rows are sorted to ask each "
            f"once.{turn_off}"
        )
        return True
    return False
