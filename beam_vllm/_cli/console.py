"""What reaches the terminal: messages, the log and progress. Beam's log only on request."""

import collections
import contextlib
import logging
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from beam_vllm._core import spell
from beam_vllm._jobs.spelling import as_flags
from beam_vllm._server import starting_activity
from beam_vllm._tables.display import Display, Progress

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A cluster's runner is heard too, since it reports the job's link and its errors.
_QUIET_LEVELS = {
    "beam_vllm": logging.INFO,
    "apache_beam.runners.dataflow.internal.apiclient": logging.INFO,
    "apache_beam.runners.dataflow.dataflow_runner": logging.WARNING,
    "apache_beam.runners.portability.portable_runner": logging.WARNING,
}
_REFRESH_SECONDS = 0.25
_LINE_SECONDS = 10.0
_RATE_SECONDS = 60.0


def printable(text: str) -> str:
    """Returns text from a file or a model that can neither drive a terminal nor fail to encode."""
    text = _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    """Prints to standard error, above the progress bar if there is one."""
    tqdm.write(printable(spell(message, as_flags)), file=sys.stderr)


class _Status:
    """The terminal's last line, which says what the command is doing and for how long."""

    def __init__(self) -> None:
        self.is_visible = False
        self._describe: Callable[[], str | tuple[str, float]] = lambda: "Starting"
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.is_visible, done = sys.stderr.isatty(), threading.Event()
        bar = tqdm(
            total=1,
            file=sys.stderr,
            disable=not self.is_visible,
            dynamic_ncols=True,
            leave=False,
            bar_format="Starting",
        )
        thread = threading.Thread(target=self._refresh, args=(bar, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            bar.close()

    @contextlib.contextmanager
    def showing(self, describe: Callable[[], str | tuple[str, float]]) -> Iterator[None]:
        """Shows what `describe` gives: a text, and for a bar also the share that is done."""
        self._describe = describe
        try:
            yield
        finally:
            with self._lock:
                self._describe = lambda: "Working"

    def hidden(self) -> contextlib.AbstractContextManager[Any]:
        return tqdm.external_write_mode()

    def _refresh(self, bar: Any, done: threading.Event) -> None:
        while not done.wait(_REFRESH_SECONDS):
            with self._lock:
                shown = self._describe()
            text, bar.n = (shown, 0) if isinstance(shown, str) else shown
            if self.is_visible:
                bar.bar_format = (
                    "{percentage:3.0f}%|{bar}| " * (text is not shown) + "{desc} [{elapsed}]"
                )
                bar.set_description_str(text)


STATUS = _Status()


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._notes_on_files: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = getattr(record, "marked", None) or self.format(record)
        if record.name == "beam_vllm.io":
            # Each file is read twice: once to check it, and once to answer it.
            if message in self._notes_on_files:
                return
            self._notes_on_files.add(message)
        say(message)


@contextlib.contextmanager
def logging_to_console(*, verbose: bool) -> Iterator[None]:
    """Sends the log to the terminal.

    Enter this before importing Beam, whose first warning would install a handler of its own.
    """
    levels = {"": logging.INFO, "beam_vllm": logging.DEBUG} if verbose else _QUIET_LEVELS
    root, handler = logging.getLogger(), _Handler()
    before = {name: logging.getLogger(name).level for name in levels}
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    if not verbose:
        handler.addFilter(lambda record: record.name.startswith(tuple(_QUIET_LEVELS)))
    root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            if not verbose:
                warnings.simplefilter("ignore")
            yield
    finally:
        root.removeHandler(handler)
        for name, level in before.items():
            logging.getLogger(name).setLevel(level)


class Terminal(Display):
    """Shows a job's activity and a bar on a terminal, and plain lines of progress elsewhere."""

    def __init__(self) -> None:
        self.shows_activity = STATUS.is_visible

    def activity(self, describe: Callable[[], str]) -> contextlib.AbstractContextManager[object]:
        return STATUS.showing(describe)

    def progress(
        self, read: Callable[[], Progress], total: int
    ) -> contextlib.AbstractContextManager[object]:
        return STATUS.showing(_ProgressLine(read, total).describe)


class _ProgressLine:
    def __init__(self, read: Callable[[], Progress], total: int) -> None:
        self._read, self._total = read, total
        self._history: collections.deque[tuple[float, int, int, int]] = collections.deque()
        self._next_line_at = 0.0

    def describe(self) -> tuple[str, float]:
        rows, failed, fresh, tokens = self._read()
        text = f"{rows:,}/{self._total:,} rows" + (f", {failed:,} failed" if failed else "")
        activity = STATUS.is_visible and starting_activity()
        text += f", the engine is {activity}" if activity else self._speed(rows, fresh, tokens)
        if fresh and not STATUS.is_visible and time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + _LINE_SECONDS
            say(text)
        return text, rows / self._total

    def _speed(self, rows: int, fresh: int, tokens: int) -> str:
        """Says the pace since the first answer, so that the engine's start does not count."""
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
