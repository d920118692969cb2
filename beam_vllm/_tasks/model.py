"""A handler's model: its checked arguments, and the way to its server on a worker."""

import contextlib
import math
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import httpx2

from beam_vllm._client import UNTIL_EXIT, Client, Hold, Limits, client_for
from beam_vllm._core import (
    LOG,
    ConfigError,
    EngineError,
    Json,
    brief,
    describe,
    must_be,
    read_bytes,
    server_flag,
    setting,
)
from beam_vllm._server import Server, remote_address, visible_gpus
from beam_vllm._tasks import purposes
from beam_vllm._tasks.chat import ChatTask
from beam_vllm._tasks.classify import ClassifyTask
from beam_vllm._tasks.embeddings import EmbeddingsTask
from beam_vllm._tasks.params import positive_int, seconds
from beam_vllm._tasks.rerank import RerankTask
from beam_vllm._tasks.select import SelectTask
from beam_vllm._tasks.task import ServerFacts, TableOptions, Task
from beam_vllm._tasks.text import CompletionsTask
from beam_vllm.engines import VLLM, Endpoint, Engine, Settings, normalize_flags

_TASK_CLASSES: dict[str, type[Task]] = {
    "chat": ChatTask,
    "completions": CompletionsTask,
    "classify": ClassifyTask,
    "select": SelectTask,
    "embed": EmbeddingsTask,
    "rerank": RerankTask,
}
# These name one model, or a commit of its files, and so never suit another.
_FLAGS_OF_ONE_NAME = ("served-model-name", "revision", "code-revision")
# These may suit a newer version of a model, but not a different model.
_FLAGS_OF_ONE_FAMILY = ("tokenizer", "tokenizer-revision", "hf-config-path")

if TYPE_CHECKING:
    import openai


@dataclass(frozen=True, eq=False)
class ModelSpec:
    task_class: type[Task]
    engine: Engine
    settings: Settings
    limits: Limits
    request_timeout: float | None

    template_path: str | None = None
    task_options: Mapping[str, Any] = field(default_factory=dict)
    table: TableOptions | None = None
    # On a stream, these are all its models, which must be loaded together. This one's `place` among
    # them says whose share of the GPU it takes, also if it has been swapped in for that one.
    stream_models: Sequence["ModelSpec"] = ()
    place: int = 0

    def task(self, inference_args: Mapping[str, Any] | None) -> Task:
        shared = (self.engine, self.settings, inference_args, self.request_timeout)
        task = self.task_class(*shared, **self.task_options)
        task.table = self.table
        return task

    @property
    def server(self) -> str:
        """Is the same for two models whose requests one server can take at the same time."""
        url = self.engine.base_url if isinstance(self.engine, Endpoint) else ""
        return ascii((type(self.engine).__name__, url, self.settings, self.template_path))

    def for_model(self, name: Any) -> "ModelSpec":
        """Returns the same handler's settings, for a model that takes this one's place."""
        flags = _without(self.settings.flags, _FLAGS_OF_ONE_NAME)
        return replace(self, settings=replace(self.settings, model=_model_name(name), flags=flags))

    def for_fallback(self, name: Any) -> "ModelSpec":
        """Like `for_model`, for a model that has neither this one's tokenizer nor its adapters."""
        settings = self.for_model(name).settings
        flags = _without(settings.flags, _FLAGS_OF_ONE_FAMILY)
        return replace(self, settings=replace(settings, flags=flags, adapters={}))

    def identified(self) -> "ModelSpec":
        """Returns this model, with vLLM's dialect if its `Endpoint` proves to be one."""
        engine = _identified(self.engine)
        return self if engine is self.engine else replace(self, engine=engine)

    def with_template(self) -> "ModelSpec":
        """For the workers: a launcher may not be able to read the file."""
        if self.template_path is None:
            return self
        try:
            template = read_bytes(self.template_path).decode("utf-8-sig")
            if not template.strip():
                raise ValueError("the file is empty")
        except Exception as error:
            raise ConfigError(
                f"Cannot read {setting('chat_template_path', given=self.template_path)} "
                f"{self.template_path!r} ({describe(error)}). It must be a UTF-8 file that the "
                "workers can reach."
            ) from None
        return replace(self, settings=replace(self.settings, chat_template=template))


class HasModel(Protocol):
    """Any of this library's model handlers."""

    model_spec: ModelSpec


ModelLike = str | os.PathLike[str] | HasModel  # A model's name, its folder, or a handler.


class LoadedModel:
    """A model on a worker. Once its server has started, it stays up while `hold` lives."""

    def __init__(self, spec: ModelSpec, hold: Hold = UNTIL_EXIT) -> None:
        self.given_spec, self.spec = spec, spec.identified().with_template()
        self.hold, self.name = hold, spec.settings.model
        self.id = uuid.uuid4().hex  # That of this load. A model that is loaded anew starts afresh.
        self._facts = ServerFacts(self.spec.engine.has_tokenizer)
        self._client: Client | None = None

    def task(self, inference_args: Mapping[str, Any] | None) -> Task:
        """Returns a task that shares what this model's other tasks have found out."""
        task = self.spec.task(inference_args)
        task.facts = self._facts
        return task

    def idle_client(self) -> Client:
        """Starts no server."""
        spec, tenants = self.spec, []
        if len(spec.stream_models) > 1 and visible_gpus():
            models = [spec.stream_models[spec.place], *spec.stream_models]
            local = (model for model in models if not isinstance(model.engine, Endpoint))
            tenants = [(model.engine, model.with_template().settings) for model in local]
        return client_for(spec.engine, spec.settings, spec.limits, self.hold, tenants)

    @property
    def gauges(self) -> Mapping[str, int]:
        return self._client.gauges if self._client else {}

    def client(self, since: float) -> Client:
        """Starts the server on first use."""
        if self._client is None or self._client.closed:
            client, spec = self.idle_client(), self.spec
            spec.engine.require(spec.task_class.name)  # Only a worker knows its engine's version.
            if is_vllm := isinstance(spec.engine, VLLM):
                purposes.check_files(spec.settings)
            with client.server.busy():
                address = client.server.connect(since)
                if is_vllm:
                    purposes.check_routes(spec.settings, address)
                # Requests that are already made keep OpenAI's dialect, which vLLM obeys too.
                if spec.engine.is_unidentified and address.is_vllm():
                    self._facts.has_tokenizer = True
                spec.task_class.check_server(spec.engine, spec.settings, address)
            self._client = client
        return self._client


def make_model(
    task: str, model_name: Any, server_flags: Any, given: Mapping[str, Any]
) -> ModelSpec:
    """`given` holds the handler's other arguments, by name."""
    task_class, engine = _TASK_CLASSES[task], _engine(given.get("engine"))
    if task_class.name not in engine.features or given.get("adapters"):
        engine = _identified(engine)
    settings = _settings(engine, task, model_name, server_flags, given.get("adapters"))
    request_timeout, limits = (
        seconds("request_timeout", given.get("request_timeout")),
        _limits(given),
    )
    engine.require(task_class.name)
    engine.check_settings(settings)
    template = _template_path(engine, given.get("chat_template_path"))
    options = _task_options(task, given)
    return ModelSpec(task_class, engine, settings, limits, request_timeout, template, options)


def model_of(handler: Any, caller: str) -> ModelSpec:
    if not isinstance(spec := getattr(handler, "model_spec", None), ModelSpec):
        raise ConfigError(
            f"{caller} takes one of beam_vllm's model handlers, not {brief(handler)}. It needs no "
            "wrapper: each answer keeps its row, and Generate preprocesses with request_fn."
        )
    return spec


def model_named(given: Any, caller: str, like: ModelSpec | None = None) -> ModelSpec:
    """Returns the model of a handler or of a name. A name has the settings of `like`, or chat's."""
    if not isinstance(given, str | os.PathLike):
        return model_of(given, caller)
    return like.for_fallback(given) if like else make_model("chat", given, None, {})


def _identified(engine: Engine) -> Engine:
    """Asks an `Endpoint` with no dialect what it is. One that does not answer stays as it is."""
    if not (isinstance(engine, Endpoint) and engine.is_unidentified):
        return engine
    try:
        is_vllm = remote_address(engine.base_url, engine.api_key_env).is_vllm()
    except EngineError:  # A launcher need not have the key.
        return engine
    return engine if is_vllm is None else engine.identified(is_vllm=is_vllm)


def _without(flags: Mapping[str, Any], names: tuple[str, ...]) -> Json:
    return {name: value for name, value in flags.items() if name not in names}


def _model_name(given: Any) -> str:
    name = str(given) if isinstance(given, os.PathLike) else given
    if not isinstance(name, str) or not name.strip() or name.startswith("-"):
        raise must_be("model_name", "a model's name or path", name)
    return name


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
        return {"system_prompt": system_prompt}
    if task == "select":
        if (score := given.get("score", "sum")) not in ("sum", "mean"):
            raise must_be("score", '"sum" or "mean"', score)
        return {"score": score}
    return {}


def _settings(engine: Engine, task: str, model: Any, flags: Any, adapters: Any) -> Settings:
    model = _model_name(model)
    if not isinstance(adapters, Mapping | None):
        raise must_be("adapters", "a dict of names and paths", adapters)
    if adapters:
        engine.require("adapters")
    flags = normalize_flags(flags)
    if flags.pop("host", None):  # Works with Beam's handler, so it cannot be refused.
        LOG.warning(f"Ignoring {server_flag('host')}: the server is always private.")
    domains = flags.pop("allowed-media-domains", None) or ()
    return Settings(
        model,
        flags,
        "embed" if task == "embed" else "rerank" if task == "rerank" else "generate",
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


@contextlib.contextmanager
def open_client(server: Server, since: float) -> Iterator["openai.OpenAI"]:
    import openai

    with server.busy(pinned=True):
        address = server.connect(since)

        def aim(request: httpx2.Request) -> None:
            nonlocal address
            if not server.is_current(address):
                address = server.connect(since)
            request.url = request.url.copy_with(port=httpx2.URL(address.base_url).port)
            request.headers.update(address.headers)

        http = httpx2.Client(
            transport=address.transport(), trust_env=False, event_hooks={"request": [aim]}
        )
        # Without a key of its own, openai's client would send the one in OPENAI_API_KEY.
        # Without a timeout, a long answer is not cut off and generated again.
        with openai.OpenAI(
            base_url=address.base_url,
            api_key=address.api_key or "none",
            timeout=None,
            http_client=http,
        ) as client:
            yield client
