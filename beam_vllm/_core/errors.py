"""The exceptions, and what a row that got no answer turns into."""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from beam_vllm._core.messages import Spelling, as_python, brief, first_setting, setting, spell

FailureKind = Literal[
    "invalid_request",
    "invalid_output",
    "timeout",
    "engine_crash",
    "server_error",
    "program_error",
    "unsure",
]


@dataclass(frozen=True)
class Failure:
    """One row's failure.

    Attributes:
        example: The input element, untouched.
        kind: `invalid_request`, `invalid_output`, `timeout`, `engine_crash`, `server_error`,
            `program_error` or `unsure`.
        message: The cause.
        attempts: How many times the row was sent; 0 if it was refused before that.
        raw: The model's text for `invalid_output`, else the server's error reply, if any.
        cut_off: Whether the answer is invalid because it stopped before its end.
        answer: For `unsure`, the answer's columns, with its `confidence`. With `answers_per_row`,
            every failure has its `sample` there.
    """

    example: Any
    kind: FailureKind
    message: str
    attempts: int = 0
    raw: str | None = None
    cut_off: bool = False
    answer: Any = field(default=None, hash=False)


def spelled(item: Any, spelling: Spelling) -> Any:
    """A `Failure` gets its message as one front end spells it. A row stays as it is."""
    if not isinstance(item, Failure):
        return item
    return replace(item, message=spell(item.message, spelling))


# How servers word it: vLLM and OpenAI, SGLang, llama.cpp, and others.
_TOO_LONG = re.compile(
    r"context (length|size|window)|maximum model length|(prompt|input) is too (long|large)"
    r"|too many tokens|longer than the (model|maximum)|max_req_total_len|context_length_exceeded"
    r"|tokens exceed the configured limit|maximum input length|too large to process"
    r"|exceeds the maximum (number of tokens|allowed length)",
    re.IGNORECASE,
)


def is_too_long(fault: Any) -> bool:
    """Whether a fault or a failure is the refusal of a prompt that does not fit the context."""
    return fault.kind in ("invalid_request", "server_error") and bool(
        fault.raw and _TOO_LONG.search(fault.raw)
    )


class RowFault(Exception):
    """Carries one row's failure up to the layer that knows the row. Users never see it."""

    # An invalid answer was paid for all the same.
    prompt_tokens = completion_tokens = 0
    cut_off = False
    max_tokens: int | None = None  # The limit that cut the answer off, if one did.

    def __init__(self, kind: FailureKind, message: str, raw: str | None = None) -> None:
        super().__init__(kind, message, raw)
        self.kind, self.message, self.raw = kind, message, raw

    def as_failure(self, example: Any, attempts: int, spelling: Spelling = as_python) -> Failure:
        raw = None if self.raw is None else _encodable(self.raw)
        message = _encodable(spell(self.message, spelling))
        return Failure(example, self.kind, message, attempts, raw, self.cut_off)

    def reworded(self, message: str) -> "RowFault":
        fault = copy.copy(self)
        fault.message = message
        return fault


def _encodable(text: str) -> str:
    # Beam's coders and sinks raise on a lone surrogate, which would fail the whole bundle.
    return text.encode(errors="backslashreplace").decode()


class BeamVLLMError(Exception):
    """The base of every error that this library raises.

    Attributes:
        setting: The first setting that the message names, by its name in Python, or None.
        value: The value that this setting had or should have, or None.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message)  # With its marks, as Beam makes the error anew from `args`.
        first = first_setting(message)
        self.setting: str | None = first.name if first else None
        self.value: Any = first.value if first else None

    def __str__(self) -> str:
        return spell(self.args[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class ConfigError(BeamVLLMError, ValueError):
    """An argument is wrong, or asks for something that the engine cannot do."""


class InputError(ConfigError):
    """An input file is missing, damaged or ambiguous as a whole."""


class EngineError(BeamVLLMError):
    """The engine cannot serve this job, whichever row it is sent."""


class RowError(BeamVLLMError):
    """Rows failed, and the job was not set up to go on without them.

    Attributes:
        failure: The `Failure`, if the error is about one request. Otherwise None.
        result: What `run` or `run_job` would have returned, had fewer rows failed.
            Otherwise None.
    """

    failure: Failure | None = None
    result: Any = None


def must_be(name: str, expected: str, value: Any, key: str | None = None) -> ConfigError:
    return ConfigError(f"{setting(name, key, given=value)} must be {expected}, not {brief(value)}.")


def row_error(failure: Failure, advice: str) -> RowError:
    """For a failure that ends the job. `advice` says how to go on without the row."""
    error = RowError(
        f"The row {brief(failure.example)} failed ({failure.kind}): {failure.message}\n{advice}"
    )
    error.failure = failure
    return error


@contextlib.contextmanager
def errors_spelled(spelling: Spelling) -> Iterator[None]:
    """Spells an error before it leaves a worker, as a runner may pass on only its text."""
    try:
        yield
    except BeamVLLMError as error:
        if spelling is not as_python:
            error.args = (spell(describe(error), spelling),)
        raise


def describe(error: BaseException) -> str:
    """Our own errors give their message, with its marks; others also give their class."""
    return error.args[0] if isinstance(error, BeamVLLMError) else f"{type(error).__name__}: {error}"
