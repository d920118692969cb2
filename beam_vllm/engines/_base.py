"""What every recipe provides, and its flags. Recipes are data: they start and stop nothing."""

import json
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import yaml

from beam_vllm._core import FIELDS, PROMPT_FIELD, ConfigError, Json, Route, must_be, setting

# The supervisor fills these in, wherever they stand in a launch's argv or environment.
SOCKET = "{socket}"  # The path of a Unix socket, ending in ".sock".
PORT = "{port}"  # A free loopback port, for engines that cannot use a socket.
SPARE_PORT = "{spare_port}"  # Another, for an engine's own use.
API_KEY = "{api_key}"  # A random key, which every request then carries.
FOLDER = "{folder}"  # The server's private folder, which holds the launch's files.

FEATURES = frozenset(
    {"completions", "chat", "embeddings", "select", "classify", "token_ids", "images", "adapters"}
    | {"chat_template", "schema", "json_object", "regex", "choices", "grammar", "structural_tag"}
    | {"rerank"}
)
_CONSTRAINT_FEATURES = {
    "json": "schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
    "structural_tag": "structural_tag",
}
# Left out of checkpoint keys: see docs/inside/checkpoints.md before changing this.
_CAPACITY_FLAGS = frozenset(
    {"max-model-len", "max-num-seqs", "gpu-memory-utilization"}
    | {"tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"}
)


class Gpu(NamedTuple):
    uuid: str = ""
    name: str = ""
    gibibytes: float = 0


@dataclass(frozen=True)
class Settings:
    """What a handler asks of its server."""

    model: str
    flags: Mapping[str, Any] = field(default_factory=dict)  # Names have dashes inside, none before.
    purpose: Literal["generate", "embed", "rerank"] = "generate"
    chat_template: str | None = None  # The template's text.
    adapters: Mapping[str, str] = field(default_factory=dict)
    media_domains: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()  # Those visible on this machine.
    gpu_details: Mapping[str, Gpu] = field(default_factory=dict)  # Where the driver gives them.
    startup_timeout: float | None = None
    is_stream: bool = False  # The rows are known to be a stream's, so latency matters.


class LoadMetrics(NamedTuple):
    """The names under which an engine's /metrics says how busy it is, if it does."""

    running: str | None = None  # The requests in its slots.
    cache_use: str | None = None  # The share of its cache that those hold.
    cache_hits: str | None = None  # The prompt tokens that it has found in its cache...
    cache_lookups: str | None = None  # ...and all that it has looked for.


@dataclass(frozen=True)
class Launch:
    """How to start a server. Equal launches share one server."""

    argv: tuple[str, ...]
    # Follows `argv`, but makes no other server: whoever starts the shared one decides.
    tuning_argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    default_env: Mapping[str, str] = field(default_factory=dict)  # The user's own values win.
    files: Mapping[str, bytes] = field(default_factory=dict)  # Written into FOLDER.
    health_path: str = "/health"  # Answers 200 once the server is ready.
    slots: int = 1024  # How many requests the engine works on at once, at most.
    gpus: tuple[str, ...] = ()  # Those that it takes.
    gpu_fraction: float | None = None  # Its share of their memory; None means all of it.
    memory_flag: str | None = None  # Takes such a share, if the engine can be given one.
    progress_metrics: tuple[str, ...] = ()  # Counters in /metrics that move while it works.
    waiting_metric: str | None = None  # The gauge in /metrics of queued requests.
    running_metric: str | None = None  # That of running ones, if `slots` is only an upper bound.
    load_metrics: LoadMetrics = LoadMetrics()
    install_hint: str = ""
    # Lowers each replica's slots if the engine says that fewer fit. None if the user chose them.
    slots_flag: str | None = None
    replicas: int = 1  # Those among which `slots` are divided.
    cuda_python: str | None = None  # The interpreter whose torch the NVIDIA driver must suit.


class Engine:
    """The base of the recipes. Bodies reach it in vLLM's dialect."""

    features: frozenset[str] = FEATURES
    """What this engine can do. Anything else is refused by name."""

    has_tokenizer = False  # Whether it serves vLLM's /tokenize.
    is_unidentified = False  # Whether only the running server can say which engine it is.
    has_base64 = True  # Whether it can be asked for embeddings in base64.

    _fields: Mapping[Route, frozenset[str]] = FIELDS
    _takes_strict = False  # Others enforce every schema, and have no word for that.

    def __init__(self, *, python: str | None = None) -> None:
        self._python = None if python is None else str(python)

    def __repr__(self) -> str:
        return type(self).__name__

    @property
    def _interpreter(self) -> str:
        return self._python or sys.executable

    def launch(self, settings: Settings) -> Launch:
        """Runs on the worker."""
        raise NotImplementedError

    def check_settings(self, settings: Settings) -> None:
        """Runs when the handler is built, so it knows neither the GPUs nor the template."""

    def answer_flags(self, settings: Settings) -> dict[str, Any]:
        """Those that may change an answer, and so keep a checkpoint's answers from being used."""
        return {name: v for name, v in settings.flags.items() if name not in _CAPACITY_FLAGS}

    def added_answer_flags(self, settings: Settings) -> dict[str, Any]:
        """More that may change an answer, which the first checkpoints did not record."""
        in_file = flags_in_config(settings.flags)
        return {name: v for name, v in in_file.items() if name not in _CAPACITY_FLAGS}

    def reads_from_cache(self, settings: Settings) -> bool:
        """Whether it gives chosen tokens' raw logprobs after a prompt that it has cached."""
        return False

    def served_name(self, settings: Settings) -> str:
        """The `model` that requests name."""
        name = settings.flags.get("served-model-name") or settings.model
        return str(name[0] if isinstance(name, list | tuple) else name)

    def _rewrite(self, route: Route, body: Json) -> Json:
        """Rewrites a checked body, which it may change in place, into this engine's dialect."""
        return body

    def normalize_reply(self, route: Route, asked: Json, reply: Json) -> None:
        """Rewrites a reply, in place, as vLLM would have answered the fields in `asked`."""

    def fields(self, route: Route) -> frozenset[str]:
        """Those that a request may set."""
        return self._fields[route]

    def takes(self, route: Route, name: str) -> bool:
        return name in self.fields(route)

    def require(self, feature: str) -> None:
        if feature not in self.features:
            raise self._refusal(feature)

    def _refusal(self, name: str) -> ConfigError:
        return ConfigError(
            f'The {self!r} engine does not support "{name}". Leave it out, or use another engine.'
        )

    def translate(self, route: Route, body: Json) -> Json:
        """The body to send; raises ConfigError for whatever this engine would ignore."""
        for name in body.keys() - self.fields(route):
            if name not in ("model", "structured_outputs", PROMPT_FIELD[route]):
                raise self._refusal(name)
        if (
            "strict" in (constraint := body.get("structured_outputs", {}))
            and not self._takes_strict
        ):
            body["structured_outputs"] = {k: v for k, v in constraint.items() if k != "strict"}
        for kind in constraint:
            if kind in _CONSTRAINT_FEATURES:
                self.require(_CONSTRAINT_FEATURES[kind])
            elif kind != "strict" and not self.takes(route, "structured_outputs"):
                raise self._refusal(f"structured_outputs.{kind}")
        return self._rewrite(route, body)


def normalize_flags(flags: Mapping[str, Any] | None) -> dict[str, Any]:
    """One form and one order, so that equal flags find the same server."""
    if not isinstance(flags, Mapping | None):
        raise must_be("vllm_server_kwargs", 'a dict, such as {"max-model-len": 8192}', flags)
    normal = {}
    for name, value in (flags or {}).items():
        head, dot, path = str(name).lstrip("-").partition(".")
        normal[head.replace("_", "-") + dot + path] = value
    to_argv(normal)
    return dict(sorted(normal.items()))


def flags_in_config(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those in the file that the `config` flag names. The engine reports an unreadable one."""
    try:
        with open(flags["config"], "rb") as file:
            return normalize_flags(yaml.safe_load(file))
    except (KeyError, TypeError, OSError, ValueError, yaml.YAMLError):
        return {}


def to_argv(flags: Mapping[str, Any], *, negatable: bool = False) -> list[str]:
    """None and True give a bare flag. False gives `--no-flag` if `negatable`, else nothing."""
    argv = []
    for name, value in flags.items():
        if "." in name and value is not None:
            argv += [f"--{name}", _word(name, value)]
        elif value is None or value is True:
            argv.append(f"--{name}")
        elif value is False:
            if negatable:
                argv.append(f"--{name[3:]}" if name.startswith("no-") else f"--no-{name}")
        elif isinstance(value, list | tuple):
            if value:
                argv += [f"--{name}", *(_word(name, item) for item in value)]
        else:
            argv += [f"--{name}", _word(name, value)]
    return argv


def _word(name: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return str(value)
    try:
        return json.dumps(value, sort_keys=True)
    except TypeError:
        kinds = "a string, number, bool, list, dict or None"
        raise must_be("vllm_server_kwargs", kinds, value, name) from None


def pop_hub_token(flags: dict[str, Any]) -> dict[str, str]:
    """Moves it to the environment, as any user of the machine can read a command line."""
    return {"HF_TOKEN": flags.pop("hf-token")} if isinstance(flags.get("hf-token"), str) else {}


def refuse_owned(flags: Mapping[str, Any], owned: Collection[str]) -> None:
    for name in flags:
        if name in owned:
            raise ConfigError(
                f'Remove "{name}" from {setting("vllm_server_kwargs", given=flags[name])}: the '
                "model and a private address are chosen for you."
            )


def number(flags: Mapping[str, Any], *names: str) -> float | None:
    """The positive number that the first of these flags holds, if one is set."""
    for name in names:
        if name in flags:
            try:
                if (value := float(flags[name])) > 0:
                    return value
            except (TypeError, ValueError):
                pass
            raise must_be("vllm_server_kwargs", "a positive number", flags[name], name)
    return None


def too_few_gpus(wanted: int, visible: int, sizes: str) -> ConfigError:
    return ConfigError(
        f"The values in {setting('vllm_server_kwargs')} ask for {wanted} GPUs, but this machine "
        f"shows {visible}. Lower {sizes}, or check CUDA_VISIBLE_DEVICES."
    )


def flag_count(flags: Mapping[str, Any], *names: str, default: int) -> int:
    return int(number(flags, *names) or default)
