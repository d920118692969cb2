"""The progress of a local run: a bar on a terminal, and plain lines elsewhere."""

import collections
import contextlib
import dataclasses
import mmap
import pathlib
import struct
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from beam_vllm._answering import Step
from beam_vllm._cli.console import STATUS, say
from beam_vllm._server import starting_activity
from beam_vllm._tasks import Outcome
from beam_vllm._types import RowFault

# Rows done, rows failed, rows that the engine answered in this run, and their tokens.
_COUNTS = struct.Struct("4q")
_LINE_SECONDS = 10.0
_RATE_SECONDS = 60.0


@contextlib.contextmanager
def showing_progress(step: Step, total: int | None) -> Iterator[Step]:
    """Gives the step that reports its rows."""
    if not total:
        yield step
        return
    with (
        tempfile.TemporaryDirectory(prefix="beam-vllm-progress-") as folder,
        STATUS.showing(_Progress(folder, total).describe),
    ):
        yield dataclasses.replace(step, observe=_CountRows(folder))


class _CountRows:
    """Each copy counts in a mapped file of its own, which works from any thread or process."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._counts: mmap.mmap | None = None

    def __call__(self, _: Any, outcome: Outcome) -> None:
        if self._counts is None:
            with open(pathlib.Path(self._folder, uuid.uuid4().hex), "w+b") as file:
                file.write(bytes(_COUNTS.size))
                file.flush()
                self._counts = mmap.mmap(file.fileno(), _COUNTS.size)
        rows, failed, fresh, tokens = _COUNTS.unpack_from(self._counts)
        failed += isinstance(outcome.result, RowFault)
        fresh += not outcome.resumed  # A saved answer says nothing of speed.
        _COUNTS.pack_into(self._counts, 0, rows + 1, failed, fresh, tokens + outcome.paid_tokens[1])


class _Progress:
    def __init__(self, folder: str, total: int) -> None:
        self._folder, self._total = pathlib.Path(folder), total
        self._history: collections.deque[tuple[float, int, int, int]] = collections.deque()
        self._next_line_at = 0.0

    def describe(self) -> tuple[str, float]:
        files = [path.read_bytes() for path in self._folder.iterdir()]
        counts = [_COUNTS.unpack(data) for data in files if len(data) == _COUNTS.size]
        rows, failed, fresh, tokens = map(sum, zip((0, 0, 0, 0), *counts, strict=True))
        text = f"{rows:,}/{self._total:,} rows" + (f", {failed:,} failed" if failed else "")
        activity = STATUS.is_visible and starting_activity()
        text += f", the engine is {activity}" if activity else self._speed(rows, fresh, tokens)
        if fresh and not STATUS.is_visible and time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + _LINE_SECONDS
            say(text)
        return text, rows / self._total

    def _speed(self, rows: int, fresh: int, tokens: int) -> str:
        """Measured from the first answer, so that the engine's start does not count."""
        rows_left, saved = self._total - rows, rows - fresh
        if not rows_left:
            return ", writing"
        if not fresh:
            return ""
        now, history = time.monotonic(), self._history
        # While most rows come from the checkpoint, the engine waits, and its rate means nothing.
        if history and saved - history[0][3] > fresh - history[0][1]:
            history.clear()
        if not history or history[-1][1] != fresh:
            history.append((now, fresh, tokens, saved))
        while len(history) > 2 and now - history[0][0] > _RATE_SECONDS:
            history.popleft()
        then, fresh_then, tokens_then, _ = history[0]
        if fresh == fresh_then:
            return ""
        rows_per_second = (fresh - fresh_then) / (now - then)
        rate = f"{(tokens - tokens_then) / (now - then):,.0f} tokens/s"
        rate = rate if tokens else f"{rows_per_second:,.1f} rows/s"
        return f", {rate}, {tqdm.format_interval(rows_left / rows_per_second)} left"
