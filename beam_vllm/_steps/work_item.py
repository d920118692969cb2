"""One row on its way through a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beam_vllm._core import RowFault, pickling
from beam_vllm._steps.checkpoint import SavedReply
from beam_vllm._steps.first_paths import Respelling
from beam_vllm._tasks import PreparedRequest


class Saved(NamedTuple):
    """What the checkpoint has for one row."""

    records: Sequence[SavedReply] = ()
    used: int = 0  # How many saved answers this accounts for, beside a program's own calls.
    copy: str = ""  # What a program's further calls are saved under.


class NotAsked(RowFault):
    """Stands for the request of a row that only the other steps beside this one ask about."""


@dataclass(slots=True)
class WorkItem:
    """A row with its request, and with what the checkpoint has for it."""

    element: Any
    request: PreparedRequest | RowFault | None  # None for a program with no `request_fn`.
    key: str = ""  # What a checkpoint knows the row by.
    owner: str = ""  # What tells it from other rows with that key, if its answer is sampled.
    saved: Saved = field(default=Saved())
    is_repeat: bool = False  # An equal row goes just before it.
    origin: Any = None  # Where its runner puts it back, after a sort or a shuffle.
    sort_key: bytes = b""
    respelling: Respelling | None = None  # For the keys of a program's calls.

    def __getstate__(self) -> bytes:
        # Beam pickles some elements to measure them, and its pickler fails on a schema's class
        # that the worker cannot import.
        return pickling.dumps([getattr(self, name) for name in self.__slots__])

    def __setstate__(self, state: bytes) -> None:
        for name, value in zip(self.__slots__, pickling.loads(state), strict=True):
            setattr(self, name, value)
