"""Translations from vLLM's dialect that several engines share, and the dialect of OpenAI's API."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from beam_vllm._core import ConfigError, Json, Route, must_be, setting
from beam_vllm.engines._base import Engine

_COMPLETION_TOKENS = 16
# These are written here or by the task, or would change how the reply must be read.
_NOT_THE_USERS = frozenset(
    {"model", "prompt", "messages", "input", "stream", "stream_options", "encoding_format"}
    | {"best_of", "max_completion_tokens", "response_format"}
)
_WRAPPER_FIELD = "whole_answer"
_IN_WRAPPER = re.compile(rf'\s*(?:```\w*\s*)?\{{\s*"{_WRAPPER_FIELD}"\s*:(.*)\}}[\s`]*', re.DOTALL)
_FOR_THE_ROOT = ("$schema", "$id", "$defs", "definitions")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def rename_flags(flags: Mapping[str, Any], own_names: Mapping[str, str]) -> dict[str, Any]:
    """The flags under the engine's own names."""
    renamed: dict[str, Any] = {}
    for name, value in flags.items():
        own = own_names.get(name, name)
        if own in renamed:
            both = " and ".join(f'"{n}"' for n in flags if own_names.get(n, n) == own)
            raise ConfigError(
                f"{setting('vllm_server_kwargs')} has {both}, which mean the same. Keep one."
            )
        renamed[own] = value
    return renamed


def limit_completion(route: Route, body: Json) -> None:
    """States vLLM's default length, where another engine would run to the context's end."""
    if route == "completions":
        body.setdefault("max_tokens", _COMPLETION_TOKENS)


def choices_as_regex(choices: Sequence[str]) -> str:
    # re.escape also escapes spaces and dashes, which not every grammar back end accepts.
    escaped = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", choice) for choice in choices)
    return f"({'|'.join(escaped)})"


def choices_as_grammar(choices: Sequence[str]) -> str:
    return "root ::= " + " | ".join(_grammar_literal(choice) for choice in choices)


def _grammar_literal(text: str) -> str:
    escaped = re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", text)
    return f'"{escaped}"'


def as_object(value: str | Json, name: str) -> Json:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise must_be(name, "a JSON object", value)
    return parsed


def name_reasoning_as_vllm(reply: Json) -> None:
    for choice in reply.get("choices", ()):
        message = choice.get("message") or {}
        if reasoning := message.get("reasoning_content"):
            message.setdefault("reasoning", reasoning)


@functools.cache
def _openai_fields() -> dict[Route, frozenset[str]]:
    # Imported late, since the supervisor loads this package and must stay small.
    import openai

    types = openai.types
    params: dict[Route, type] = {
        "completions": types.completion_create_params.CompletionCreateParamsBase,
        "chat/completions": types.chat.completion_create_params.CompletionCreateParamsBase,
        "embeddings": types.embedding_create_params.EmbeddingCreateParams,
    }
    return {route: frozenset(p.__annotations__) - _NOT_THE_USERS for route, p in params.items()}


class OpenAIDialect(Engine):
    """Only what OpenAI's API defines: all that an unknown server can be trusted to obey."""

    features = frozenset(
        {"completions", "chat", "embeddings", "token_ids", "images", "schema", "json_object"}
    )
    _takes_strict = True

    def fields(self, route: Route) -> frozenset[str]:
        return _openai_fields()[route]

    def _rewrite(self, route: Route, body: Json) -> Json:
        limit_completion(route, body)
        if constraint := body.pop("structured_outputs", None):
            if route != "chat/completions":
                raise self._refusal("schema for completions")
            if _needs_wrapper(constraint):
                constraint = constraint | {"json": _wrapped(constraint["json"])}
            body["response_format"] = response_format(constraint)
        return body

    def normalize_reply(self, route: Route, asked: Json, reply: Json) -> None:
        if not _needs_wrapper(asked.get("structured_outputs") or {}):
            return
        # The value keeps its spelling, by which its tokens' logprobs are found. A server that
        # ignores the format gives it with no wrapper.
        for message in (choice.get("message") or {} for choice in reply.get("choices", ())):
            content = message.get("content")
            if isinstance(content, str) and (found := _IN_WRAPPER.fullmatch(content)):
                message["content"] = found[1].strip()


def _needs_wrapper(constraint: Json) -> bool:
    """OpenAI refuses a schema whose root is not an object."""
    schema = constraint.get("json")
    return isinstance(schema, dict) and schema.get("type") != "object"


def _wrapped(schema: Json) -> Json:
    """Returns the schema of an object whose one field has this schema."""

    def moved(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(moved, part))
        if not isinstance(part, dict):
            return part
        part = {key: moved(value) for key, value in part.items()}
        ref = part.get("$ref")
        if isinstance(ref, str) and re.match(r"#($|/(?!(\$defs|definitions)/))", ref):
            part["$ref"] = f"#/properties/{_WRAPPER_FIELD}{ref[1:]}"
        return part

    inner = moved(schema)
    outer = {key: inner.pop(key) for key in _FOR_THE_ROOT if key in inner}
    fields = {"properties": {_WRAPPER_FIELD: inner}, "required": [_WRAPPER_FIELD]}
    return {"type": "object", **fields, "additionalProperties": False, **outer}


def response_format(constraint: Json) -> Json:
    """OpenAI's spelling of a `json` or `json_object` constraint."""
    if "json" not in constraint:
        return {"type": "json_object"}
    strict = {"strict": True} if constraint.get("strict") else {}
    named = {"name": "answer", "schema": constraint["json"], **strict}
    return {"type": "json_schema", "json_schema": named}
