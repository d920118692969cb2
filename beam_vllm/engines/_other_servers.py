"""Servers that the user describes: one that is already running, or any command that starts one."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Self
from urllib.parse import urlsplit

from beam_vllm._core import ConfigError, Json, Route, brief, set_to, setting
from beam_vllm.engines._base import PORT, SOCKET, Engine, Launch, Settings, to_argv
from beam_vllm.engines._translation import OpenAIDialect
from beam_vllm.engines._vllm import VLLM

_SLOTS = 256


class DelegatingEngine(Engine):
    def __init__(self, dialect: Engine | None, *, python: str | None = None) -> None:
        super().__init__(python=python)
        if not isinstance(dialect, Engine | None):
            raise ConfigError("dialect must be an engine, such as beam_vllm.engines.VLLM().")
        self._speak(dialect or _UnknownServer(type(self).__name__))
        self.is_unidentified = dialect is None

    def _speak(self, dialect: Engine) -> None:
        self._dialect = dialect
        self.features = dialect.features - {"chat_template"}
        self.has_tokenizer, self.has_base64 = dialect.has_tokenizer, dialect.has_base64

    def identified(self, *, is_vllm: bool) -> Self:
        """Returns a copy that knows whether its server is a vLLM."""
        known = copy.copy(self)
        known.is_unidentified = False
        if is_vllm:
            known._speak(VLLM())  # noqa: SLF001
        return known

    def reads_from_cache(self, settings: Settings) -> bool:
        return self._dialect.reads_from_cache(settings)

    def fields(self, route: Route) -> frozenset[str]:
        return self._dialect.fields(route)

    def require(self, feature: str) -> None:
        if feature != "chat_template":  # No dialect would help with that one.
            self._dialect.require(feature)
        super().require(feature)

    def translate(self, route: Route, body: Json) -> Json:
        return self._dialect.translate(route, body)

    def normalize_reply(self, route: Route, asked: Json, reply: Json) -> None:
        self._dialect.normalize_reply(route, asked, reply)


class _UnknownServer(OpenAIDialect):
    has_base64 = False  # Some hosted APIs refuse it.

    def __init__(self, owner: str) -> None:
        super().__init__()
        self._owner = owner

    def _refusal(self, name: str) -> ConfigError:
        instead = (
            f"Give a {setting('schema')} with an enum" if name == "choices" else "Leave it out"
        )
        return ConfigError(
            f'The {self._owner} engine does not support "{name}" on a plain OpenAI API. {instead}, '
            f"or name the server's engine, as in {set_to('dialect', 'vllm')}."
        )


class Endpoint(DelegatingEngine):
    """An OpenAI-compatible server that is never started or stopped from here.

    Args:
        base_url: As for openai's client, such as "http://localhost:8000/v1".
        api_key_env: The name of the environment variable that holds the key on the workers.
        dialect: The engine behind the URL, such as `VLLM()`. It decides which fields are
            allowed and what they are called. By default a vLLM is known by its list of models, and
            any other server gets OpenAI's own API.
        same_as: Another URL that served this very model. Answers saved from it are then reused.
    """

    def __init__(
        self,
        base_url: str,
        api_key_env: str | None = None,
        *,
        dialect: Engine | None = None,
        same_as: str | None = None,
    ) -> None:
        super().__init__(dialect)
        url = urlsplit(str(base_url))
        if url.username or url.password or url.query:
            raise ConfigError(
                "base_url must hold no credentials or query, as it enters the job graph. "
                "Put the key in an environment variable, and name that in api_key_env."
            )
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ConfigError(f'base_url must look like "http://host:8000/v1", not {base_url!r}.')
        if api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", api_key_env):
            raise ConfigError(
                'api_key_env takes the name of an environment variable, such as "OPENAI_API_KEY", '
                "and not the key itself."
            )
        self.base_url = str(base_url).rstrip("/") + ("" if url.path.strip("/") else "/v1")
        self.api_key_env = api_key_env
        self.same_as = same_as and Endpoint(same_as).base_url

    def check_settings(self, settings: Settings) -> None:
        if unused := sorted(settings.flags.keys() - {"served-model-name"}):
            raise ConfigError(
                "An Endpoint is already running, so "
                f"{setting('vllm_server_kwargs', given=unused)} {unused} would have no effect. "
                "Remove them, and pass them to that server instead."
            )


class Command(DelegatingEngine):
    """A server that is started with your own command line, and shared and stopped like any other.

    In `argv` and `env`, "{port}" or "{socket}" stands for the address to listen on, "{model}" for
    the handler's model, "{python}" for the interpreter, and "{api_key}" for a random key that
    every request then carries. The handler's `vllm_server_kwargs` are added as flags.

    Args:
        argv: The command, as a list of words. No shell reads it.
        python: The interpreter that "{python}" stands for, if it is not the worker's own.
        env: More environment variables for the server. They enter the job graph.
        health_path: A path that answers 200 once the server is ready.
        dialect: The engine whose fields the server obeys, such as `VLLM()`. The default is
            OpenAI's own API.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        python: str | None = None,
        env: Mapping[str, str] | None = None,
        health_path: str = "/v1/models",
        dialect: Engine | None = None,
    ) -> None:
        super().__init__(dialect, python=python)
        if not (
            isinstance(argv, list | tuple)
            and argv
            and all(isinstance(word, str | os.PathLike) for word in argv)
        ):
            raise ConfigError(
                f'argv must be a list of strings, such as ["my-server", "--port", "{PORT}"], '
                f"not {brief(argv)}."
            )
        if not isinstance(env, Mapping | None):
            raise ConfigError(f"env must be a dict of variables, not {type(env).__name__}.")
        if not str(health_path).startswith("/"):
            raise ConfigError(f'health_path must look like "/health", not {brief(health_path)}.')
        self._argv = tuple(map(str, argv))
        self._env = {str(name): str(value) for name, value in (env or {}).items()}
        self._health_path = health_path
        words = " ".join([*self._argv, *self._env.values()])
        if (PORT in words) == (SOCKET in words):
            raise ConfigError(
                f'Put either "{PORT}" or "{SOCKET}" in the command, where the server takes the '
                "address to listen on."
            )
        if python is not None and "{python}" not in words:
            raise ConfigError('python= has no effect unless the command holds "{python}".')

    def answer_flags(self, settings: Settings) -> Json:
        return {**super().answer_flags(settings), "argv": self._argv}

    def launch(self, settings: Settings) -> Launch:
        def fill(word: str) -> str:
            return word.replace("{python}", self._interpreter).replace("{model}", settings.model)

        return Launch(
            argv=(*map(fill, self._argv), *to_argv(settings.flags)),
            env={name: fill(value) for name, value in self._env.items()},
            default_env={"DO_NOT_TRACK": "1"},
            health_path=self._health_path,
            slots=_SLOTS,
            gpus=settings.gpus,
            install_hint="Check that the worker has the program that Command names.",
        )
