"""Reads the parts of a checkpoint that earlier releases wrote as if they had today's format.

docs/inside/checkpoints.md describes each format, and tests/data holds a sample of each.
"""

from collections.abc import Iterable

from beam_vllm._core import Json

OLD_VERSIONS = (1,)


def is_uncompressed(path: str) -> bool:
    """Whether a part is plain JSON Lines, as the first ones were."""
    return not path.endswith(".gz")


def upgraded(header: Json, lines: Iterable[Json], key_suffix: str) -> tuple[Json, Iterable[Json]]:
    """Returns a part's header and lines with the fields that today's parts always have.

    A part with no settings was written before keys had suffixes. Its keys get this run's, so that
    they still resume. A line with no stamp gets an empty one, since nothing says what it is from.
    """
    if "settings" not in header:
        lines = (line | {"key": line["key"] + key_suffix} for line in lines)
    lines = (line if "stamp" in line else line | {"stamp": ""} for line in lines)
    return {"settings": None, "saved_at": 0} | header, lines
