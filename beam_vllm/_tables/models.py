"""Sets up the steps of a job's models, each with its own folder in the checkpoint."""

import functools
import os
from typing import Any

from beam_vllm._core import ConfigError, Json, Spelling, join_path, setting
from beam_vllm._steps import Step, checked_folder
from beam_vllm._tables.ends.sink import QuestionFacts, Sink
from beam_vllm._tables.ends.source import Source
from beam_vllm._tables.memory.workspace import (
    EMBEDDER_FOLDER,
    FALLBACK_FOLDER,
    OCR_FOLDER,
    question_folder,
)
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.question.several import GivenQuestion
from beam_vllm._tables.stages.embedder import Embed
from beam_vllm._tables.stages.scans import ReadScans, check_documents
from beam_vllm._tasks import ModelSpec, digest, make_model, model_named, model_of


def step_fields(spelling: Spelling, sink: Sink | None) -> Json:
    """Returns the fields that all of a job's steps have."""
    fields: Json = {"spelling": spelling}
    if sink:
        fields.update(saved_since=sink.saved_since, output_id=sink.output_id, readers=sink.readers)
    return fields


def models_of(
    given: GivenQuestion, model: ModelSpec, fallback: ModelSpec | None
) -> tuple[ModelSpec, ModelSpec | None]:
    """Returns a question's model and its fallback, which by default are the job's."""
    own = given.own or {}
    first = model if own.get("model") in (None, model.settings.model) else None
    first = first or model_named(own["model"], "model", like=model).identified()
    if "fallback" in own:
        named = own["fallback"]
        fallback = None if named is None else model_named(named, "fallback", like=first)
    elif fallback and first is not model and first.server == fallback.identified().server:
        fallback = None  # The question starts with the job's fallback, so it has none to go to.
    if fallback and fallback.task_class is not first.task_class:
        raise ConfigError(f"{setting('fallback')} must do the same task, on a table's rows.")
    return first, fallback


class QuestionModels:
    """The steps of one question's models.

    Args:
        fields: Those that all the job's steps have.
        asking: More fields, for the steps that ask the question itself.
    """

    def __init__(
        self,
        question: Question,
        model: ModelSpec,
        fallback: ModelSpec | None,
        fields: Json,
        asking: Json,
    ) -> None:
        self._question, settings, name = question, question.settings, model.settings.model
        self._folder, self._shared = _checkpoint_of(settings), None
        if self._folder and question.is_one_of_several:
            self._folder, self._shared = question_folder(self._folder, question.name), self._folder
        self.first = question.step_for(model, name, **self._saved_in(), **fields, **asking)
        self.second: Step | None = None
        self.embedder: Embed | None = None
        if fallback:
            other = fallback.settings.model + " (fallback)" * (fallback.settings.model == name)
            folders = self._saved_in(FALLBACK_FOLDER)
            self.second = question.step_for(fallback, other, **folders, **fields, **asking)
        if settings.embedder is not None and (question.examples or settings.student):
            spec = _other_model("embedder", "embed", settings.embedder, model)
            self.embedder = Embed(question, spec, **self._saved_in(EMBEDDER_FOLDER), **fields)

    def _saved_in(self, *within: str) -> Json:
        folders = {"checkpoint_dir": self._folder, "shared_dir": self._shared}
        return {
            name: one and functools.reduce(join_path, within, one) for name, one in folders.items()
        }

    def facts(self, scans: ReadScans | None, *, has_model_files: bool) -> QuestionFacts:
        digests = functools.partial(self._digests, scans, has_model_files=has_model_files)
        return QuestionFacts(self._question, self.first.model.settings.model, digests)

    def _digests(self, scans: ReadScans | None, *, has_model_files: bool) -> dict[str, str]:
        """Returns a digest of each setting that decides what the answers are."""
        step, own = self.first, self._question.deciding_settings()
        task = step.task() if has_model_files else step.model.task(step.inference_args)
        own["fallback"] = self.second and self.second.model.settings.model
        own["embedder"] = self.embedder and self.embedder.step.model.settings.model
        own["ocr_model"] = scans and scans.step.model.settings.model
        return step.settings(task) | {name: digest(one)[:8] for name, one in own.items() if one}


def scans_stage(
    model: ModelSpec, settings: TableSettings, source: Source | None, fields: Json
) -> ReadScans | None:
    """Returns the stage that reads scanned pages, if the job has an `ocr_model`."""
    if settings.ocr_model is None:
        return None
    if source and source.scan.columns:
        check_documents(source.scan.column_names)
        fields = fields | {"first_paths": source.scan.first_paths}
    is_the_jobs = settings.ocr_model == model.settings.model and model.task_class.name == "chat"
    spec = model if is_the_jobs else _other_model("ocr_model", "chat", settings.ocr_model, model)
    folder = _checkpoint_of(settings)
    return ReadScans(
        spec,
        checkpoint_dir=folder and join_path(folder, OCR_FOLDER),
        gather_seconds=settings.gather_seconds,
        **fields,
    )


def _checkpoint_of(settings: TableSettings) -> str | None:
    return None if settings.checkpoint_dir is None else checked_folder(settings.checkpoint_dir)


def _other_model(name: str, task: str, given: Any, model: ModelSpec) -> ModelSpec:
    """Returns the model of a setting. One that is given by its name runs on the job's engine."""
    if isinstance(given, str | os.PathLike):
        return make_model(task, given, None, {"engine": model.engine})
    return given if isinstance(given, ModelSpec) else model_of(given, setting(name))
