"""The stage that gives rows the vectors by which the examples and the student compare them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from beam_vllm._core import ConfigError, Failure, JobRow, setting
from beam_vllm._steps import Step, make_step
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.stages.base import Stage, TableSample
from beam_vllm._tasks import ModelSpec, TableOptions

_LONGEST_TEXT = 8000  # In characters. The start of a long text says what it is about.
_MOST_KEPT_NUMBERS = 512  # The student holds tens of thousands of vectors in memory.


class Embed(Stage):
    """Embeds each open row, chooses its examples by that vector, and keeps it for the student.

    A row that cannot be embedded gets no vector, and its n-grams then choose its examples. `fields`
    are more of the step's.
    """

    step: Step
    name, asks, may_settle = "embedder", True, False

    def __init__(self, question: Question, model: ModelSpec, **fields: Any) -> None:
        super().__init__(question.name)
        if model.task_class.name != "embeddings":
            raise ConfigError(f"{setting('embedder')} must be a handler for embeddings.")
        self._builder, self._examples = question.plain_builder, question.examples
        self._keeps_vectors = bool(question.settings.student)
        self._known: dict[str, np.ndarray] = {}  # The examples and the student need the same texts.
        model = model.identified()
        can_truncate = model.engine.takes("embeddings", "truncate_prompt_tokens")
        self.step = make_step(
            replace(model, table=TableOptions(add_prefix=True)),
            request_fn=functools.partial(_text_to_embed, self._builder),
            inference_args={"truncate_prompt_tokens": -1} if can_truncate else None,
            **fields,
        )

    def prepare(self, passes: Passes, sample: TableSample) -> np.ndarray | None:
        """Returns the vectors of the examples, if there are any."""
        examples = self._examples
        return self._vectors_of(passes, [one.text for one in examples.items]) if examples else None

    def answered(self, item: JobRow, output: Any) -> JobRow:
        vector = None if isinstance(output, Failure) else _unit(output.inference)
        return item.updated(self.question, vector=vector)

    def process(self, items: Sequence[JobRow], prepared: Any, passes: Passes) -> Iterator[JobRow]:
        for item in items:
            vector = item.state(self.question).vector
            yield item if vector is None else self._with_examples(item, vector, prepared)

    def _with_examples(self, item: JobRow, vector: np.ndarray, example_vectors: Any) -> JobRow:
        if examples := self._examples:
            text = self._builder.likeness_text(self._builder.row_of(item))
            places = examples.places_for(
                text,
                lambda: example_vectors @ vector,
                lambda place: examples.most_alike(example_vectors @ example_vectors[place]),
            )
            item = examples.shown_only(item, places)
        return item.updated(
            self.question, vector=_shortened(vector) if self._keeps_vectors else None
        )

    def short_vectors_of(self, passes: Passes, texts: Sequence[str]) -> np.ndarray:
        """Returns the vectors of texts that are no rows, in the form that rows keep theirs in."""
        return _shortened(self._vectors_of(passes, texts))

    def _vectors_of(self, passes: Passes, texts: Sequence[str]) -> np.ndarray:
        new = [text for text in dict.fromkeys(texts) if text not in self._known]
        for outcome in passes.outcomes(self.step, new):
            if isinstance(result := outcome.output, Failure):
                raise ConfigError(f"{setting('embedder')} fails on a text: {result.message}")
            self._known[result.example] = _unit(result.inference)
        return np.array([self._known[text] for text in texts])


def _shortened(vectors: np.ndarray) -> np.ndarray:
    """Returns long vectors in a random projection, which keeps their angles nearly as they are."""
    size = vectors.shape[-1]
    return vectors if size <= _MOST_KEPT_NUMBERS else vectors @ _projection(size)


@functools.cache
def _projection(size: int) -> np.ndarray:
    matrix = np.random.RandomState(0).standard_normal((size, _MOST_KEPT_NUMBERS))
    return np.asarray(matrix / np.sqrt(_MOST_KEPT_NUMBERS), np.float32)


def _text_to_embed(builder: RequestBuilder, given: JobRow | str) -> str:
    text = given if isinstance(given, str) else builder.likeness_text(builder.row_of(given))
    return text.replace(RequestBuilder.BETWEEN_CELLS, "\n")[:_LONGEST_TEXT]


def _unit(vector: Any) -> np.ndarray:
    vector = np.asarray(vector, np.float32)
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))
