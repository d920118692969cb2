"""What the model handlers share."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypedDict, Unpack

from apache_beam.ml.inference.base import ModelHandler, PredictionResult

from beam_vllm._answering import make_model
from beam_vllm._tasks import (
    LoadedModel,
    Outcome,
    Sender,
    Session,
    Task,
    open_client,
)
from beam_vllm._transforms import batching
from beam_vllm._transforms.metrics import Counters
from beam_vllm._types import (
    ConfigError,
    RowFault,
    did_you_mean,
    must_be,
    row_error,
)
from beam_vllm.engines import Engine

if TYPE_CHECKING:
    import openai

_LOG = logging.getLogger("beam_vllm")

# Beam 2.79's handlers take these. Neither changes an answer, so a job runs without them.
_IGNORED = {
    "prefix_batching_config": "To send rows that share a prefix together, use "
    "beam_vllm.Generate(handler, group_by_prefix=True).",
    "autoscaling_config": "Set the number of workers with the runner's own flags, such as "
    "Dataflow's --num_workers and --max_num_workers.",
}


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
        for name, advice in _IGNORED.items():
            if given.get(name) is not None:
                _LOG.warning("Ignoring %s. %s", name, advice)
        super().__init__(**batching.arguments(given, self._batch_rows))
        self._on_error = given.get("on_error", "raise")
        if self._on_error not in ("raise", "return"):
            raise must_be("on_error", '"raise" or "return"', self._on_error)
        self.model_spec = make_model(
            self._task, model_name, server_flags, {**given, **task_arguments}
        )
        self._built_at = time.time()

    def __repr__(self) -> str:
        spec = self.model_spec
        return f"{type(self).__name__}({spec.settings.model!r}, engine={spec.engine!r})"

    @contextlib.contextmanager
    def client(self) -> Iterator["openai.OpenAI"]:
        """An openai client on this machine's shared server, which is started if need be."""
        server = self.load_model().client(self._built_at).server
        with open_client(server, self._built_at) as client:
            yield client

    def load_model(self) -> LoadedModel:
        # Started here, as a failure in run_inference could pass for one batch's dead letter.
        model = LoadedModel(self.model_spec)
        model.client(self._built_at)
        return model

    def run_inference(
        self, batch: Sequence[Any], model: LoadedModel, inference_args: dict[str, Any] | None = None
    ) -> Iterable[PredictionResult]:
        task = model.spec.task(inference_args)
        session = Session(Sender(task, model.client(self._built_at), task.job(self._built_at)))
        results: list[Any] = [None] * len(batch)
        counters = Counters()
        try:
            for outcome in _outcomes(batch, task, session):
                counters.count(outcome)
                results[outcome.tag] = self._prediction(batch[outcome.tag], outcome)
        finally:
            session.abandon()
            counters.report()
        return results

    def validate_inference_args(self, inference_args: Mapping[str, Any] | None) -> None:
        self.model_spec.task(inference_args).check_defaults()

    def get_num_bytes(self, batch: Sequence[Any]) -> int:
        return sum(map(batching.approximate_size, batch))

    def _prediction(self, example: Any, outcome: Outcome) -> PredictionResult:
        if not isinstance(outcome.result, RowFault):
            return PredictionResult(example, outcome.result.inference)
        failure = outcome.result.as_failure(example, outcome.attempts)
        if self._on_error == "raise":
            raise row_error(
                failure,
                'To keep the other rows of its batch, pass on_error="return" to the handler, or '
                "use beam_vllm.Generate.",
            )
        return PredictionResult(example, failure)


def _outcomes(batch: Sequence[Any], task: Task, session: Session) -> Iterator[Outcome]:
    for index, request in enumerate(batch):
        try:
            session.submit(index, task.prepare(request)[0])
        except RowFault as fault:
            yield Outcome(index, fault)
        yield from session.collect()
    yield from session.collect(drain=True)
