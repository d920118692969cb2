"""Resuming without a shuffle, which a local runner would hold in memory several times over."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from beam_vllm._tasks.task import Question
from beam_vllm._transforms import checkpoint_parts, resume
from beam_vllm._transforms.ask import Step
from beam_vllm._transforms.generate import Generate


class GenerateOnOneThread(Generate):
    """For a runner with one worker thread only: two would give a sampled answer to two rows."""

    def _regroup(self, elements: beam.PCollection, step: Step) -> beam.PCollection:
        if self._group_by_prefix or step.checkpoint_dir is None:
            return super()._regroup(elements, step)
        look_up = _LookUp(step, checkpoint_parts.list_parts(step.checkpoint_dir))
        return elements | "LookUp" >> beam.ParDo(look_up).with_output_types(Any)


class _LookUp(beam.DoFn):
    """Keeps the replies in a file without a name, and only their places in memory."""

    def __init__(self, step: Step, parts: list[str]) -> None:
        self._step, self._parts = step, parts

    def setup(self) -> None:
        self._task = self._step.task()
        self._replies = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, list[int]] = {}
        for part in self._parts:
            for key, reply in checkpoint_parts.read_part(part):
                self._places.setdefault(key, []).append(self._replies.tell())
                self._replies.write(len(reply).to_bytes(4) + reply)

    def process(self, element: Any) -> Iterable[Any]:
        row, _ = self._step.prepare(self._task, element)
        if isinstance(question := row.question, Question):
            places = self._places.get(question.key, [])
            row.saved = resume.first_answer(self._task, question, self._take(places, question))
        yield row

    def _take(self, places: list[int], question: Question) -> Iterator[bytes]:
        """A sampled answer serves one row only."""
        for index in reversed(range(len(places))):
            self._replies.seek(places[index] if question.deterministic else places.pop())
            yield self._replies.read(int.from_bytes(self._replies.read(4)))

    def teardown(self) -> None:
        self._replies.close()
