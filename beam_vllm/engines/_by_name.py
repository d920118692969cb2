"""Builds an engine from its name and arguments, for front ends that cannot hold objects."""

import inspect
import os
import pkgutil
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from beam_vllm._core import ConfigError, describe, did_you_mean, set_to, setting
from beam_vllm.engines._base import Engine
from beam_vllm.engines._lightllm import LightLLM
from beam_vllm.engines._llama_cpp import LlamaCpp
from beam_vllm.engines._other_servers import Command, Endpoint
from beam_vllm.engines._sglang import SGLang
from beam_vllm.engines._spyre import Spyre
from beam_vllm.engines._vllm import VLLM, Aphrodite

_RECIPES = (VLLM, Aphrodite, Command, Endpoint, LightLLM, LlamaCpp, SGLang, Spyre)


def engine_by_name(name: str | None, arguments: Mapping[str, Any]) -> Engine:
    """`name` is a recipe's, a running server's URL, or module:name."""
    name = name or "vllm"
    if "://" in name:
        return _build(Endpoint, {"base_url": name, **arguments})
    if re.fullmatch(r"[\w.]+:[A-Za-z_][\w.]*", name):
        return _import(name, arguments)
    return _build(_recipe(name), arguments)


def _recipe(name: str) -> type[Engine]:
    recipes = {recipe.__name__.lower(): recipe for recipe in _RECIPES}
    plain = re.sub(r"[-_.]", "", name.lower())
    if plain not in recipes:
        raise ConfigError(
            f"{set_to('engine', name)} names no engine.{did_you_mean(plain, recipes)} Give one of "
            f"{', '.join(recipes)}, a URL such as http://localhost:8000/v1, or module:name."
        )
    return recipes[plain]


def _build(recipe: Any, arguments: Mapping[str, Any]) -> Engine:
    parameters = inspect.signature(recipe).parameters
    for name in arguments.keys() - parameters.keys():
        raise ConfigError(
            f"The {recipe.__name__} engine has no argument {name!r}."
            f"{did_you_mean(name, parameters)} It takes {', '.join(parameters)}."
        )
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ConfigError(f"The {recipe.__name__} engine needs {setting('engine_args', name)}.")
    if isinstance(arguments.get("dialect"), str):
        arguments = {**arguments, "dialect": _build(_recipe(arguments["dialect"]), {})}
    try:
        if isinstance(arguments.get("argv"), str):
            arguments = {**arguments, "argv": shlex.split(arguments["argv"])}
        engine: Engine = recipe(**arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{setting('engine')}: {describe(error)}") from error
    return engine


def _import(name: str, arguments: Mapping[str, Any]) -> Engine:
    given = set_to("engine", name)
    # `python -m` looks in the working folder, and the installed command should do the same.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise ConfigError(f"Cannot import {given}: {describe(error)}") from error
    if isinstance(found, type) and issubclass(found, Engine):
        return _build(found, arguments)
    if not isinstance(found, Engine):
        raise ConfigError(f"{given} is a {type(found).__name__}, and not an engine.")
    if arguments:
        raise ConfigError(f"{given} is already built, so it takes no {setting('engine_args')}.")
    return found
