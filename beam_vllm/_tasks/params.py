"""`inference_args` and a row's own settings, checked and merged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from beam_vllm._client import Options
from beam_vllm._core import ConfigError, Json, did_you_mean, listed, must_be, server_flag
from beam_vllm._tasks import constraints

_CLIENT_ARGUMENTS = frozenset({"extra_body", "extra_headers", "extra_query", "timeout"})
_ALIASES = {"max_completion_tokens": "max_tokens"}
# Other libraries' names, too far from the right one for a spelling guess.
_FOREIGN = {"max_new_tokens": "max_tokens", "max_length": "max_tokens", "num_beams": "n"}
# Beam's handler took these through extra_body only, and today's vLLM drops them there.
_RETIRED = frozenset({"best_of"} | {n for n in constraints.NAMES if n.startswith("guided_")})
_USE_CLIENT = "A pipeline takes whole answers. To stream tokens, use handler.client()."
_REFUSED = {
    "stream": _USE_CLIENT,
    "stream_options": _USE_CLIENT,
    "model": "The handler names the model; choose a LoRA adapter with adapter=.",
    "guided_decoding_backend": (
        "The server chooses this now: pass "
        f"{server_flag('structured-outputs-config', {'backend': 'xgrammar'})}."
    ),
    "guided_whitespace_pattern": "vLLM no longer has it. Leave it out.",
}


@dataclass(frozen=True)
class Params:
    values: Json = field(default_factory=dict)
    extra_body: Json = field(default_factory=dict)
    constraint: constraints.Constraint | None = None
    options: Options = field(default_factory=Options)

    def overridden(self, given: Mapping[str, Any], known: frozenset[str]) -> "Params":
        """These settings under `given`, in which None unsets a name."""
        given = {name: listed(value) for name, value in given.items() if not _is_omitted(value)}
        own_extra = _mapping(given, "extra_body")
        for name in own_extra.keys() & (_RETIRED & known | {"stream"}):
            given[name] = own_extra.pop(name)
        values, extra_body = dict(self.values), dict(self.extra_body)
        asked: dict[str, constraints.Constraint | None] = {}
        for typed, value in given.items():
            name = _ALIASES.get(typed, typed)
            if name in _CLIENT_ARGUMENTS or (name in _REFUSED and not value):
                continue
            _check(typed, name, value, known)
            extra_body.pop(name, None)
            if name in constraints.NAMES and "structured_outputs" in known:
                asked[name] = None if value is None else constraints.read_constraint(name, value)
            elif value is None:
                values.pop(name, None)
            else:
                values[name] = value
        if len(wanted := [name for name in asked if asked[name]]) > 1:
            raise ConfigError(f"An answer can have one constraint only, but got {sorted(wanted)}.")
        constraint = self.constraint
        if asked:
            constraint = asked[wanted[0]] if wanted else None
            for name in constraints.NAMES:
                extra_body.pop(name, None)
        return Params(values, extra_body | own_extra, constraint, _options(self.options, given))


def _is_omitted(value: Any) -> bool:
    """openai's NOT_GIVEN and omit, known by name so that openai need not be imported."""
    return type(value).__name__ in ("NotGiven", "Omit")


def _check(typed: str, name: str, value: Any, known: frozenset[str]) -> None:
    if name in _REFUSED:
        raise ConfigError(f'"{name}" cannot be set here. ' + _REFUSED[name])
    if name not in known:
        nearest = did_you_mean(_FOREIGN.get(name, name), known | _CLIENT_ARGUMENTS)
        raise ConfigError(
            f'"{typed}" is not a setting of this handler.{nearest} '
            "To send a field unchecked, put it in extra_body."
        )
    if isinstance(value, float) and not math.isfinite(value):  # JSON would turn it into null.
        raise must_be(typed, "a finite number", value)


def _mapping(given: Mapping[str, Any], name: str) -> Json:
    value = given.get(name) or {}
    if not isinstance(value, Mapping):
        raise must_be(name, "a dict", value)
    return dict(value)


def _options(options: Options, given: Mapping[str, Any]) -> Options:
    if "timeout" in given:
        timeout = getattr(given["timeout"], "read", given["timeout"])  # As on an httpx Timeout.
        options = replace(options, timeout=seconds("timeout", timeout))
    if headers := _mapping(given, "extra_headers"):
        options = replace(options, headers=_pairs(dict(options.headers) | headers))
    if query := _mapping(given, "extra_query"):
        options = replace(options, query=_pairs(dict(options.query) | query))
    return options


def _pairs(mapping: Json) -> tuple[tuple[str, str], ...]:
    kept = {k: v for k, v in mapping.items() if v is not None and not _is_omitted(v)}
    return tuple((str(name), str(value)) for name, value in kept.items())


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise must_be(name, "a positive number of seconds", value)
    return float(value)


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise must_be(name, "a whole number, 1 or more", value)
    return int(value)
