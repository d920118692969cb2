"""The model handlers. docs/reference/handlers.md lists the keywords that they all take."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypedDict, Unpack

from apache_beam.ml.inference.base import ModelHandler, PredictionResult

from beam_vllm._beam.autoscaling import publish_capacity
from beam_vllm._beam.metrics import StepMetrics
from beam_vllm._beam.run_inference import DeadLetter, patch_run_inference
from beam_vllm._client import Hold
from beam_vllm._core import (
    LOG,
    ConfigError,
    Failure,
    OpenAIChatMessage,
    Request,
    did_you_mean,
    must_be,
    row_error,
    setting,
)
from beam_vllm._steps import Asker, Guard, Step, WorkItem
from beam_vllm._tasks import LoadedModel, make_model, open_client
from beam_vllm.engines import Engine

if TYPE_CHECKING:
    import openai


_BATCH_BYTES = 64 << 20
_BATCHING = (
    "min_batch_size",
    "max_batch_size",
    "max_batch_duration_secs",
    "max_batch_weight",
    "element_size_fn",
    "batch_length_fn",
    "batch_bucket_boundaries",
)
# The hold on the model that each handler last ran in this process, by the handler's id. A runner
# drops idle DoFns with their models, and the server must stay loaded for the next ones.
_last_used: dict[str, Hold] = {}


class HandlerKeywords(TypedDict, total=False):
    engine: Engine | None
    on_error: Literal["raise", "return"]
    max_in_flight: int | None
    startup_timeout: float | None
    stall_timeout: float | None
    request_timeout: float | None
    adapters: Mapping[str, str] | None
    keep_warm: float | str | None
    # Those of Beam's own handlers.
    use_dynamo: bool
    dynamo_frontend_kwargs: Mapping[str, Any] | None
    min_batch_size: int | None
    max_batch_size: int | None
    max_batch_duration_secs: int | None
    max_batch_weight: int | None
    element_size_fn: Callable[[Any], int] | None
    batch_length_fn: Callable[[Any], int] | None
    batch_bucket_boundaries: list[int] | None
    prefix_batching_config: Any
    autoscaling_config: Any


class Handler(ModelHandler):
    _task: ClassVar[str]
    _batch_rows: ClassVar[int] = 16384
    _local_model: LoadedModel | None = None  # Stands in for a model in another process.

    def __init__(
        self,
        model_name: str,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        **keywords: Unpack[HandlerKeywords],
    ) -> None:
        self._set_up(model_name, vllm_server_kwargs, keywords)

    def _set_up(
        self, model_name: str, server_flags: Any, given: Mapping[str, Any], **task_arguments: Any
    ) -> None:
        for name in given.keys() - HandlerKeywords.__annotations__:
            nearest = did_you_mean(name, HandlerKeywords.__annotations__)
            raise TypeError(f"{type(self).__name__} has no argument {name!r}.{nearest}")
        if given.get("use_dynamo"):
            raise ConfigError(
                "use_dynamo=True is not supported. Leave it out, or run Dynamo yourself and pass "
                "engine=Endpoint(its_url)."
            )
        # Neither changes an answer, so a job that was written for Beam's handler runs without.
        if given.get("prefix_batching_config") is not None:
            LOG.warning(
                "Ignoring prefix_batching_config. To send rows that share a prefix together, use "
                "beam_vllm.Generate(handler, group_by_prefix=True)."
            )
        self._autoscaling = given.get("autoscaling_config")
        if getattr(self._autoscaling, "load_signal_fn", None):
            LOG.warning("Ignoring load_signal_fn, as the server has no port to give it.")
        super().__init__(**_batching(given, self._batch_rows))
        self._on_error: str = given.get("on_error", "raise")
        if self._on_error not in ("raise", "return"):
            raise must_be("on_error", '"raise" or "return"', self._on_error)
        self.model_spec = make_model(
            self._task, model_name, server_flags, {**given, **task_arguments}
        )
        self._id, self._built_at = uuid.uuid4().hex, time.time()
        patch_run_inference()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_local_model"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        patch_run_inference()  # A handler that was loaded from a pickle may be used in one too.

    def __repr__(self) -> str:
        spec = self.model_spec
        return f"{type(self).__name__}({spec.settings.model!r}, engine={spec.engine!r})"

    @contextlib.contextmanager
    def client(self) -> Iterator["openai.OpenAI"]:
        """An openai client on this machine's shared server, which is started if need be."""
        server = LoadedModel(self.model_spec).client(self._built_at).server
        with open_client(server, self._built_at) as client:
            yield client

    def load_model(self) -> LoadedModel:
        model = LoadedModel(self.model_spec, Hold())
        # Started here, as a failure in run_inference could pass for one batch's dead letter.
        server = model.client(self._built_at).server
        # RunInference names its step from Beam 2.79 on. An Endpoint's capacity is no worker's.
        if (step_id := getattr(self, "_model_identifier", None)) and server.restartable:
            publish_capacity(model, server.connect(self._built_at), step_id, self._autoscaling)
        return model

    def update_model_path(self, model_path: str | None = None) -> None:
        """Makes this the handler of another model, which `load_model` then starts."""
        if model_path and model_path != self.model_spec.settings.model:
            self.model_spec, self._local_model = self.model_spec.for_model(model_path), None

    def update_model_paths(self, model: Any, model_paths: Any = None) -> None:
        """Refuses an update for each key, which Beam's own method would ignore."""
        if model_paths:
            raise ConfigError(
                "model_metadata_pcoll names a model for each key, but this step has one model. "
                "Send a ModelMetadata, or use KeyedModelHandler([KeyModelMapping(...), ...])."
            )

    def run_inference(
        self, batch: Sequence[Any], model: Any, inference_args: dict[str, Any] | None = None
    ) -> Iterable[PredictionResult]:
        if not isinstance(model, LoadedModel):
            # Beam loaded it in another process, and gives us a proxy. That process has started
            # the machine's server, which this one can ask directly.
            model = self._local_model = self._local_model or LoadedModel(self.model_spec, Hold())
        _last_used[self._id] = model.hold
        step = Step(model.spec, inference_args=inference_args, id=model.id, built_at=self._built_at)
        # `on_error` decides about failures here, so no share of them stops the step.
        metrics = StepMetrics(asker := Asker(step, Guard(), PredictionResult, model))
        results: list[Any] = [None] * len(batch)

        def items() -> Iterator[WorkItem]:
            for place, element in enumerate(batch):
                item = step.prepare(asker.task, element)[0]
                item.origin = place
                yield item

        try:
            with contextlib.closing(asker.ask_all(items())) as outcomes:
                for outcome in outcomes:
                    metrics.count(outcome)
                    result = outcome.output
                    if isinstance(result, Failure):
                        result = PredictionResult(result.example, self._failed(result), model.name)
                    results[outcome.tag] = result
        finally:
            metrics.report()
        return results

    def _failed(self, failure: Failure) -> Failure | DeadLetter:
        """Returns what stands for a bad row's inference, or raises, as `on_error` says."""
        if self._on_error == "raise":
            raise row_error(
                failure,
                'To keep the other rows, pass on_error="return" to the handler, or use '
                "with_exception_handling() or beam_vllm.Generate.",
            )
        return failure if self._on_error == "return" else DeadLetter(failure)

    def validate_inference_args(self, inference_args: Mapping[str, Any] | None) -> None:
        self.model_spec = self.model_spec.identified()
        self.model_spec.task(inference_args).check_defaults()

    def get_num_bytes(self, batch: Sequence[Any]) -> int:
        return sum(map(_approximate_size, batch))


class VLLMCompletionsModelHandler(Handler):
    """Continues each prompt, which is text, token ids or a `Request`.

    Example:
        prompts | RunInference(VLLMCompletionsModelHandler("Qwen/Qwen3-8B-Base"))

    Args:
        model_name: A model on the Hugging Face hub, or a folder on the workers.
        vllm_server_kwargs: The server's flags, such as `{"max-model-len": 8192}`.
    """

    _task = "completions"


class VLLMChatModelHandler(Handler):
    """Answers each conversation, which is a list of messages, text (one turn) or a `Request`.

    Example:
        questions | RunInference(VLLMChatModelHandler("Qwen/Qwen3-8B"))

    Args:
        model_name: A model on the Hugging Face hub, or a folder on the workers.
        chat_template_path: A Jinja template on any Beam filesystem, read on the workers.
        vllm_server_kwargs: The server's flags, such as `{"max-model-len": 8192}`.
        system_prompt: Goes before each conversation that has no system message of its own.
    """

    _task = "chat"

    def __init__(
        self,
        model_name: str,
        chat_template_path: str | os.PathLike[str] | None = None,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        system_prompt: str | None = None,
        **keywords: Unpack[HandlerKeywords],
    ) -> None:
        self._set_up(
            model_name,
            vllm_server_kwargs,
            keywords,
            chat_template_path=chat_template_path,
            system_prompt=system_prompt,
        )


class VLLMClassifyModelHandler(VLLMChatModelHandler):
    """Labels each conversation with one of its `Request`'s `choices`, and says how sure it is.

    The inference has the `choice` (also as `text`), its `confidence`, the `probabilities` by label,
    and `label_share`: how much of the model's own probability the labels held. It takes the chat
    handler's arguments.

    Example:
        run(texts, VLLMClassifyModelHandler("Qwen/Qwen3-8B"), choices=["spam", "other"])
    """

    _task = "classify"


class VLLMEmbeddingsModelHandler(Handler):
    """Gives each text, or list of token ids, its vector as a list of floats.

    Example:
        texts | RunInference(VLLMEmbeddingsModelHandler("intfloat/e5-small-v2"))

    Args:
        model_name: An embedding model on the Hugging Face hub, or a folder on the workers.
        vllm_server_kwargs: The server's flags.
    """

    _task = "embed"
    _batch_rows = 4096  # A batch's vectors are all held at once.


class VLLMRerankModelHandler(Handler):
    """Scores how well each passage fits a query. The inference has the `score`.

    The prompt is the passage. Give the query as `Request(passage, query=...)`, or for all rows in
    `inference_args`.

    Example:
        handler = VLLMRerankModelHandler("cross-encoder/ms-marco-MiniLM-L6-v2")
        run(pairs, handler, query="{question}", prompt="{passage}")

    Args:
        model_name: A cross-encoder on the Hugging Face hub, or a folder on the workers.
        vllm_server_kwargs: The server's flags.
    """

    _task = "rerank"


class VLLMSelectModelHandler(Handler):
    """Ranks a `Request`'s `choices` by their likelihood after its prompt.

    The inference has the best one's `index` and `choice`, all the `scores`, their
    `probabilities` by choice, and the best one's as `confidence`.

    Example:
        run(["Ice is"], VLLMSelectModelHandler("Qwen/Qwen3-8B-Base"), choices=["cold", "hot"])

    Args:
        model_name: A model on the Hugging Face hub, or a folder on the workers.
        vllm_server_kwargs: The server's flags.
        score: The "sum" of a choice's token logprobs, or their "mean".
    """

    _task = "select"

    def __init__(
        self,
        model_name: str,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        score: Literal["sum", "mean"] = "sum",
        **keywords: Unpack[HandlerKeywords],
    ) -> None:
        self._set_up(model_name, vllm_server_kwargs, keywords, score=score)


_HANDLER_OF_TASK: dict[str, type[Handler]] = {
    "chat": VLLMChatModelHandler,
    "completions": VLLMCompletionsModelHandler,
    "classify": VLLMClassifyModelHandler,
    "select": VLLMSelectModelHandler,
    "embed": VLLMEmbeddingsModelHandler,
    "rerank": VLLMRerankModelHandler,
}


def handler_for(task: str, model_name: str, **keywords: Any) -> Handler:
    """For front ends that cannot hold objects."""
    if task not in _HANDLER_OF_TASK:
        raise ConfigError(
            f"{setting('task', given=task)} must be one of {', '.join(_HANDLER_OF_TASK)}, not "
            f"{task!r}.{did_you_mean(task, _HANDLER_OF_TASK)}"
        )
    return _HANDLER_OF_TASK[task](model_name, **keywords)


def _batching(given: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """The user's batching arguments, and ours. Batches are large, as each is drained in turn."""
    chosen = {name: given[name] for name in _BATCHING if given.get(name) is not None}
    if "element_size_fn" in chosen and "max_batch_weight" not in chosen:
        rows = _BATCH_BYTES  # The sizes are then in the function's unit, and not in rows.
    most = chosen.setdefault("max_batch_size", max(rows, chosen.get("min_batch_size", 0)))
    chosen.setdefault("min_batch_size", most)
    if not chosen.keys() & {"element_size_fn", "batch_length_fn", "batch_bucket_boundaries"}:
        chosen["element_size_fn"] = _approximate_size
        chosen.setdefault("max_batch_weight", _BATCH_BYTES)
    return chosen


def _approximate_size(value: Any, depth: int = 8) -> int:
    """Bytes, roughly, and far more cheaply than by pickling."""
    if isinstance(value, str | bytes | bytearray):
        return len(value) + 1
    parts: Any
    if isinstance(value, list | tuple):
        if value and isinstance(value[-1], int):
            return 8 * len(value)
        parts = value
    elif isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, Request | OpenAIChatMessage):
        parts = vars(value).values()
    elif hasattr(value, "getbands"):  # A PIL image.
        return int(value.width * value.height * 4)
    else:
        return len(content) if isinstance(content := getattr(value, "content", 0), str) else 8
    return 8 + sum(_approximate_size(part, depth - 1) for part in parts if depth)
