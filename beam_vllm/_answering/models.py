"""Checks a handler's arguments, and makes a `ModelSpec` of them."""

import logging
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from beam_vllm._client import Limits
from beam_vllm._filesystems import FILES
from beam_vllm._tasks import (
    ChatTask,
    ClassifyTask,
    CompletionsTask,
    EmbeddingsTask,
    ModelSpec,
    SelectTask,
    Task,
    positive_int,
    seconds,
)
from beam_vllm._types import ConfigError, Json, brief, must_be, server_flag
from beam_vllm.engines import VLLM, Engine, Settings, normalize_flags

_LOG = logging.getLogger("beam_vllm")

_TASK_CLASSES: dict[str, type[Task]] = {
    "chat": ChatTask,
    "completions": CompletionsTask,
    "classify": ClassifyTask,
    "select": SelectTask,
    "embed": EmbeddingsTask,
}


def make_model(
    task: str, model_name: Any, server_flags: Any, given: Mapping[str, Any]
) -> ModelSpec:
    """`given` holds the handler's other arguments, by name."""
    task_class, engine = _TASK_CLASSES[task], _engine(given.get("engine"))
    settings = _settings(engine, task, model_name, server_flags, given.get("adapters"))
    request_timeout, limits = (
        seconds("request_timeout", given.get("request_timeout")),
        _limits(given),
    )
    engine.require(task_class.name)
    engine.check_settings(settings)
    template = _template_path(engine, given.get("chat_template_path"))
    options = _task_options(task, given)
    return ModelSpec(
        task_class, engine, settings, limits, request_timeout, FILES.read, template, options
    )


def _template_path(engine: Engine, path: Any) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(
            f"chat_template_path must be a path, not {brief(path)}. "
            "Pass the server's flags by name: vllm_server_kwargs={...}."
        )
    engine.require("chat_template")
    return str(path)


def _task_options(task: str, given: Mapping[str, Any]) -> Json:
    if task in ("chat", "classify"):
        if not isinstance(system_prompt := given.get("system_prompt"), str | None):
            raise must_be("system_prompt", "text", system_prompt)
        return {"system_prompt": system_prompt, "read_file": FILES.read}
    if task == "select":
        if (score := given.get("score", "sum")) not in ("sum", "mean"):
            raise must_be("score", '"sum" or "mean"', score)
        return {"score": score}
    return {}


def _settings(engine: Engine, task: str, model: Any, flags: Any, adapters: Any) -> Settings:
    if not isinstance(model, str) and hasattr(model, "__fspath__"):
        model = str(model)
    if not isinstance(model, str) or not model.strip() or model.startswith("-"):
        raise must_be("model_name", "a model's name or path", model)
    if not isinstance(adapters, Mapping | None):
        raise must_be("adapters", "a dict of names and paths", adapters)
    if adapters:
        engine.require("adapters")
    flags = normalize_flags(flags)
    if flags.pop("host", None):  # Works with Beam's handler, so it cannot be refused.
        _LOG.warning("Ignoring " + server_flag("host") + ": the server is always private.")
    domains = flags.pop("allowed-media-domains", None) or ()
    return Settings(
        model,
        flags,
        "embed" if task == "embed" else "generate",
        adapters={str(name): str(path) for name, path in (adapters or {}).items()},
        media_domains=(domains,) if isinstance(domains, str) else tuple(domains),
    )


def _engine(engine: Any) -> Engine:
    if not isinstance(engine, Engine | None):
        raise must_be("engine", "an instance from beam_vllm.engines, such as VLLM()", engine)
    return engine or VLLM()


def _limits(given: Mapping[str, Any]) -> Limits:
    def limit(name: str, default: float) -> float:
        return seconds(name, given.get(name)) or default

    most = given.get("max_in_flight")
    return Limits(
        max_in_flight=None if most is None else positive_int("max_in_flight", most),
        startup_timeout=limit("startup_timeout", 1800),
        stall_timeout=limit("stall_timeout", 300),
        keep_warm=_duration("keep_warm", given.get("keep_warm")),
    )


def _duration(name: str, value: Any) -> float | None:
    if isinstance(value, str):
        if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h|)", value.strip())):
            raise must_be(name, "a time such as 90s, 15m or 2h", value)
        value = float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)
    if value == math.inf:
        raise must_be(name, "a time that ends", value)
    return seconds(name, value or None)
