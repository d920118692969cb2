"""Models for Beam's own ML transforms: `MLTransform`, `apache_beam.ml.rag` and decisions."""

import asyncio
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import apache_beam as beam
import cloudpickle
from apache_beam.ml.inference.base import PredictionResult
from apache_beam.ml.rag.embeddings.base import create_text_adapter
from apache_beam.ml.transforms.base import EmbeddingsManager, EmbeddingTypeAdapter

from beam_vllm._beam.decisions import VLLMDecisionModel
from beam_vllm._beam.generate import Generate
from beam_vllm._beam.handlers import VLLMEmbeddingsModelHandler
from beam_vllm._core import Failure, RowError, must_be, row_error

__all__ = ["VLLMDecisionModel", "VLLMTextEmbeddings"]


class VLLMTextEmbeddings(EmbeddingsManager):
    """Embeds text in `MLTransform`. A row that fails takes no other row with it.

    Example:
        embed = VLLMTextEmbeddings(handler, columns=["text"])
        rows | MLTransform(write_artifact_location=folder).with_transform(embed)

    Args:
        handler: A `VLLMEmbeddingsModelHandler`.
        columns: The fields of each dict or Beam row whose text is replaced by its vector. Without
            them, rows are `apache_beam.ml.rag` chunks, and each gets its `embedding`.
        inference_args: Settings for every row, such as `{"dimensions": 256}`.
    """

    def __init__(
        self,
        handler: VLLMEmbeddingsModelHandler,
        columns: Sequence[str] | None = None,
        *,
        inference_args: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(handler, VLLMEmbeddingsModelHandler):
            raise must_be("handler", "a VLLMEmbeddingsModelHandler", handler)
        handler.validate_inference_args(inference_args)
        if columns is None:
            super().__init__(type_adapter=create_text_adapter(), inference_args=inference_args)
        elif names := [columns] if isinstance(columns, str) else list(dict.fromkeys(columns)):
            super().__init__(columns=names, inference_args=inference_args)
        else:
            raise must_be("columns", "a list of one or more names", columns)
        self._handler = handler

    def get_model_handler(self) -> VLLMEmbeddingsModelHandler:
        return self._handler

    def get_ptransform_for_processing(self, **_: Any) -> beam.PTransform:
        return _Embed(self)


class _Embed(beam.PTransform):
    def __init__(self, embeddings: VLLMTextEmbeddings) -> None:
        super().__init__(f"VLLMTextEmbeddings({', '.join(embeddings.columns or ())})")
        # MLTransform saves its steps with jsonpickle, which would drop a handler's functions.
        self._pickled = cloudpickle.dumps(embeddings)
        self._threshold: float | None = None

    def with_exception_handling(self, *, threshold: float = 1, **_: Any) -> Self:
        self._threshold = threshold
        return self

    def expand(self, rows: beam.PCollection) -> Any:
        embeddings = cloudpickle.loads(self._pickled)
        adapter, has_several = embeddings.type_adapter, len(embeddings.columns or ()) > 1
        results, failures = rows | Generate(
            embeddings.get_model_handler(),
            request_fn=None if has_several else functools.partial(_only_text, adapter),
            program=functools.partial(_embed_each, adapter) if has_several else None,
            inference_args=embeddings.inference_args,
            max_failure_ratio=self._threshold,
        )
        embedded = results | beam.Map(_with_vectors, adapter, has_several)
        if self._threshold is not None:
            return embedded, failures | beam.Map(_as_dead_letter)
        _ = failures | beam.Map(_raise)
        return embedded


def _only_text(adapter: EmbeddingTypeAdapter, row: Any) -> Any:
    return adapter.input_fn([row])[0]


async def _embed_each(adapter: EmbeddingTypeAdapter, row: Any, ask: Any) -> list[Any]:
    return await asyncio.gather(*map(ask, adapter.input_fn([row])))


def _with_vectors(
    result: PredictionResult, adapter: EmbeddingTypeAdapter, has_several: bool
) -> Any:
    vectors = result.inference if has_several else [result.inference]
    # Beam's adapters write into the row, which another step may also be reading.
    return adapter.output_fn([copy.copy(result.example)], vectors)[0]


def _as_dead_letter(failure: Failure) -> tuple[Any, tuple[type, str, str]]:
    return failure.example, (RowError, f"{failure.kind}: {failure.message}", failure.raw or "")


def _raise(failure: Failure) -> None:
    raise row_error(
        failure, "To keep the other rows, use MLTransform(...).with_exception_handling()."
    )
