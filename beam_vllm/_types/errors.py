"""The exception tree. Each error holds only its message, so that it pickles."""

import difflib
import reprlib
from collections.abc import Iterable


class BeamVLLMError(Exception):
    """The base of every error that this library raises."""


class ConfigError(BeamVLLMError, ValueError):
    """An argument is wrong, or asks for something that the engine cannot do."""


class EngineError(BeamVLLMError):
    """The engine cannot serve this job, whichever row it is sent."""


class RowError(BeamVLLMError):
    """Rows failed, and the job was not set up to go on without them."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence naming the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120


def brief(value: object) -> str:
    """A repr that is short enough for an error message."""
    return _BRIEF.repr(value)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, BeamVLLMError) else f"{type(error).__name__}: {error}"
