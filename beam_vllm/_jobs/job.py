"""One description of a job, whether it came from a job file, from flags or from keywords."""

import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class OtherKey(NamedTuple):
    """A key that is none of ours. It may be one of Beam's, which only Beam can say."""

    value: Any
    place: str  # Its file and line, if it is from a job file.


class Job(types.SimpleNamespace):
    """Has an attribute for each of `KEYS`, which is None unless the key was given.

    Attributes:
        path: That of the job file, if there is one.
        from_file: The keys whose values come from that file.
        other_keys: The keys that are none of ours, by their names.
        beam_words: The words of a command that are none of its own flags.
    """

    path: str | None
    from_file: set[str]
    other_keys: dict[str, OtherKey]
    beam_words: Sequence[str]

    @property
    def needs_beam(self) -> bool:
        return bool(self.other_keys or self.beam_words)

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns those of these keys that were given, with their values."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
