"""The model by whose vectors rows are compared, for their examples and for the student."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._core import ConfigError, Failure, Json, Row, as_row, setting
from beam_vllm._steps import LocalPass, Sorter, WorkItem, make_step
from beam_vllm._tables.question.examples import Examples
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tasks import ModelSpec, Outcome, TableOptions

_LONGEST_TEXT = 8000  # In characters. The start of a long text says what it is about.
_MOST_KEPT_NUMBERS = 512  # The student holds tens of thousands of vectors in memory.


class Embedder:
    """Gives each row its examples, and its vector if `keeps_vectors`.

    `options` are further fields of the `step` that asks for the vectors.
    """

    def __init__(
        self,
        model: ModelSpec,
        builder: RequestBuilder,
        examples: Examples | None,
        *,
        keeps_vectors: bool,
        **options: Any,
    ) -> None:
        if model.task_class.name != "embeddings":
            raise ConfigError(f"{setting('embedder')} must be a handler for embeddings.")
        self._builder, self._examples, self._keeps_vectors = builder, examples, keeps_vectors
        self._known: dict[str, np.ndarray] = {}  # The examples and the student need the same texts.
        model = model.identified()
        can_truncate = model.engine.takes("embeddings", "truncate_prompt_tokens")
        self.step = make_step(
            replace(model, table=TableOptions(add_prefix=True)),
            request_fn=functools.partial(_text_to_embed, builder),
            inference_args={"truncate_prompt_tokens": -1} if can_truncate else None,
            **options,
        )

    def __getstate__(self) -> Json:
        return {name: value for name, value in vars(self).items() if name != "_local"}

    @functools.cached_property
    def _local(self) -> LocalPass:
        """One for the rows and the other texts, so that the checkpoint is read once."""
        return LocalPass(self.step, collections.Counter())

    def prepared(self, rows: Iterable[Row]) -> Iterator[Row]:
        """All are embedded before any is given on, so that the two models can share one GPU."""
        waiting = Sorter()
        self._local.answer(
            rows, lambda one: waiting.add(WorkItem(self.with_vector(one.output), None))
        )
        vectors = self.example_vectors() if len(waiting) else None
        return (self.with_examples(item.element, vectors) for item in waiting.in_order())

    def with_vector(self, result: Any) -> Row:
        """A row that could not be embedded has none. Its n-grams then choose its examples."""
        row = as_row(result.example).copy_with_state()
        row.vector = None if isinstance(result, Failure) else _unit(result.inference)
        return row

    def with_examples(self, given: Row, example_vectors: np.ndarray | None) -> Row:
        row, vector = given.copy_with_state(), given.vector
        if self._examples and example_vectors is not None and vector is not None:
            text = self._builder.likeness_text(row)
            row.examples = self._examples.places_for(text, lambda: example_vectors @ vector)
        row.vector = shortened(vector) if self._keeps_vectors and vector is not None else None
        return row

    def example_vectors(self) -> np.ndarray | None:
        examples = self._examples
        return self.vectors_of([one.text for one in examples.items]) if examples else None

    def vectors_of(self, texts: Sequence[str]) -> np.ndarray:
        def take(outcome: Outcome) -> None:
            if isinstance(result := outcome.output, Failure):
                raise ConfigError(f"{setting('embedder')} fails on a text: {result.message}")
            self._known[result.example.text] = _unit(result.inference)

        self._local.answer(
            [_Text(one) for one in dict.fromkeys(texts) if one not in self._known], take
        )
        return np.array([self._known[text] for text in texts])


def shortened(vectors: np.ndarray) -> np.ndarray:
    """A random projection keeps long vectors' angles nearly as they are."""
    size = vectors.shape[-1]
    return vectors if size <= _MOST_KEPT_NUMBERS else vectors @ _projection(size)


@functools.cache
def _projection(size: int) -> np.ndarray:
    matrix = np.random.RandomState(0).standard_normal((size, _MOST_KEPT_NUMBERS))
    return np.asarray(matrix / np.sqrt(_MOST_KEPT_NUMBERS), np.float32)


class _Text(NamedTuple):
    """A text to embed that is no row of the table."""

    text: str


def _text_to_embed(builder: RequestBuilder, element: Any) -> str:
    text = element.text if isinstance(element, _Text) else builder.likeness_text(as_row(element))
    return text.replace(RequestBuilder.BETWEEN_CELLS, "\n")[:_LONGEST_TEXT]


def _unit(vector: Any) -> np.ndarray:
    vector = np.asarray(vector, np.float32)
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))
