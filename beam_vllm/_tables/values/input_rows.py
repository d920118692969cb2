"""The input's rows as a job's questions get them, for whatever must be matched with those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from beam_vllm._core import JobRow
from beam_vllm._io import ReadSettings
from beam_vllm._steps import FirstPaths


@dataclass(frozen=True)
class InputRows:
    """Gives the readable rows anew each time that it is iterated, on a worker too.

    Attributes:
        columns: Those that any of the rows has.
        first_paths: How the job first spelled the paths of its documents.
        is_whole: Whether these are all the rows, and not a sample or the first few.
        read_settings: Those of the input's files, which may serve the job's other tables too.
        rows_for_each: How many of these rows each row of the input has become.
        changed_columns: Those whose cells the job changes, so that an output's match no row.
    """

    read: Callable[[], Iterable[JobRow]]
    columns: Sequence[str]
    first_paths: FirstPaths
    is_whole: bool
    read_settings: ReadSettings | None
    rows_for_each: int = 1
    changed_columns: Sequence[str] = ()

    def __iter__(self) -> Iterator[JobRow]:
        return (item for item in self.read() if not item.unreadable)
