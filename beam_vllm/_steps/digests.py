"""Compares the settings of two runs, each of which is known only by a digest of every setting."""

from collections.abc import Mapping

from beam_vllm._core import set_to

URL_SETTING, WEIGHTS_SETTING = "the server's URL", "the model's content"
READ_BY_PROGRAM = "what the program reads"
READ_BESIDE_PACKAGE = "what the program reads beside beam_vllm"
# A run may have no digest of these, as when its machine lacks the model's files or it read no scan.
_MAY_BE_UNKNOWN = (
    *(URL_SETTING, WEIGHTS_SETTING, "ocr_model"),
    *("the model's vocabulary", "the adapter's content", READ_BY_PROGRAM, READ_BESIDE_PACKAGE),
)


def differing(theirs: Mapping[str, str], ours: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the names of the settings that differ. Some count only if both sides know them."""
    names = {*theirs, *ours} - {
        name for name in _MAY_BE_UNKNOWN if name not in theirs or name not in ours
    }
    return tuple(sorted(name for name in names if theirs.get(name) != ours.get(name)))


def describe_difference(names: tuple[str, ...]) -> str:
    text = f"{' and '.join(names)} {'differs' if len(names) == 1 else 'differ'}."
    if names == (URL_SETTING,):
        text += f" If both serve the same model, say so with {set_to('same_as', 'EARLIER_URL')}."
    return text
