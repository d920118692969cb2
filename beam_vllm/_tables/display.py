"""How a job shows what it is doing. The command has a display of its own."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tqdm.auto import tqdm

from beam_vllm._server import starting_activity


class Progress(NamedTuple):
    """How far a run has come."""

    rows: int = 0  # Those that are done.
    failed: int = 0
    asked: int = 0  # The rows that an engine has answered in this run.
    tokens: int = 0  # Those of their answers.


class Display:
    """Shows a progress bar in a terminal or a notebook, and nothing of the other activities."""

    shows_activity = False

    def activity(self, describe: Callable[[], str]) -> contextlib.AbstractContextManager[object]:
        """Shows what `describe` says, for as long as the context lasts."""
        return contextlib.nullcontext()

    def progress(
        self, read: Callable[[], Progress], total: int
    ) -> contextlib.AbstractContextManager[object]:
        """Shows how many of `total` rows are done, for as long as the context lasts."""
        return _progress_bar(read, total)


@contextlib.contextmanager
def _progress_bar(read: Callable[[], Progress], total: int) -> Iterator[None]:
    def refresh() -> None:
        activity = not done.is_set() and starting_activity()
        bar.set_postfix_str(f"the engine is {activity}" if activity else "")
        bar.update(read().rows - bar.n)

    def keep_refreshing() -> None:
        while not done.wait(0.25 if is_watched else 30):  # A log keeps every state of the bar.
            refresh()

    is_watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    done, thread = threading.Event(), threading.Thread(target=keep_refreshing, daemon=True)
    with tqdm(total=total, unit="row") as bar:
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            refresh()
