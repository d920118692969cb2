"""Plain data and errors that every layer shares."""

from beam_vllm._types import pickling
from beam_vllm._types.errors import (
    BeamVLLMError,
    ConfigError,
    EngineError,
    RowError,
    brief,
    describe,
    did_you_mean,
    errors_spelled,
    must_be,
    row_error,
)
from beam_vllm._types.failure import CUT_OFF, Failure, FailureKind, RowFault, is_too_long, spelled
from beam_vllm._types.fields import FIELDS, NO_THINKING, PROMPT_FIELD, Json, Route
from beam_vllm._types.interrupts import dropped_interrupts_resent
from beam_vllm._types.message import (
    Message,
    Setting,
    Spelling,
    as_python,
    server_flag,
    set_to,
    setting,
    spell,
)
from beam_vllm._types.request import OpenAIChatMessage, Request

__all__ = [
    "CUT_OFF",
    "FIELDS",
    "NO_THINKING",
    "PROMPT_FIELD",
    "BeamVLLMError",
    "ConfigError",
    "EngineError",
    "Failure",
    "FailureKind",
    "Json",
    "Message",
    "OpenAIChatMessage",
    "Request",
    "Route",
    "RowError",
    "RowFault",
    "Setting",
    "Spelling",
    "as_python",
    "brief",
    "describe",
    "did_you_mean",
    "dropped_interrupts_resent",
    "errors_spelled",
    "is_too_long",
    "must_be",
    "pickling",
    "row_error",
    "server_flag",
    "set_to",
    "setting",
    "spell",
    "spelled",
]
