"""Makes the table settings and the models from a job's keys."""

import dataclasses
import json
import os
import re
from typing import Any, NamedTuple

from beam_vllm._core import (
    ConfigError,
    Json,
    exists,
    find_files,
    is_local,
    must_be,
    set_to,
    setting,
)
from beam_vllm._io import Destination, ReadSettings, read_text
from beam_vllm._jobs.choices import choices_in_file, choices_in_text
from beam_vllm._jobs.job import Job
from beam_vllm._jobs.keys import ALIASES, KEYS, SAMPLING_KEYS, SERVER_KEYS
from beam_vllm._tables.ends.scan import Scan
from beam_vllm._tables.question.batch import BatchRequestBuilder
from beam_vllm._tables.question.settings import IN_A_FILE, TableSettings
from beam_vllm._tables.question.several import errors_naming
from beam_vllm._tasks import ModelSpec, make_model
from beam_vllm.engines import Engine, engine_by_name

_KEYS_OF_EVERY_MODEL = ("startup_timeout", "stall_timeout", "keep_warm")
_HANDLER_KEYS = (*_KEYS_OF_EVERY_MODEL, "max_in_flight", "request_timeout", "score")
_TABLE_NAMES = {key: name for name, key in ALIASES.items()} | {"fallback_model": "fallback"}
_ADAPTER_NAME = "adapter"
_NOT_FOR_A_BATCH = (
    *("system", "image", "task", "reask", "vote", "too_long", "confidence", "min_confidence"),
    *("answer_column", "answers_per_row", "corrections", "examples", "student", "program"),
    *("questions", "explode", "ocr_model"),
)
_GENERATING = ("chat", "completions")
_TASKS_OF_KEY = {
    "chat_template": ("chat", "classify"),
    "schema": _GENERATING,
    "regex": _GENERATING,
    "choices": (*_GENERATING, "select", "classify"),
}


class Models(NamedTuple):
    """A job's models. `batch` makes the requests, if the input is a batch file."""

    first: ModelSpec
    fallback: ModelSpec | None
    embedder: Any
    ocr_model: Any
    batch: BatchRequestBuilder | None


def task_of(job: Job) -> str:
    """Returns the name of the handler's task, and raises if a key does not suit that task."""
    generating = "completions" if job.chat is False else "chat"
    task: str = generating if job.task in (None, "generate") else job.task
    if task == "classify" and job.chat is False:
        raise ConfigError(
            f"{set_to('task', task)} needs the chat template. For plain prompts, use "
            f"{set_to('task', 'select')}."
        )
    if job.score and task != "select":
        raise ConfigError(f"{setting('score')} needs {set_to('task', 'select')}.")
    for name in job.given(_TASKS_OF_KEY):
        if task not in _TASKS_OF_KEY[name]:
            raise ConfigError(
                f"{setting(name)} has no effect with {set_to('task', task)}. Remove one of them."
            )
    return task


def read_settings(job: Job) -> ReadSettings:
    names = (one.name for one in dataclasses.fields(ReadSettings) if one.name in KEYS)
    return ReadSettings(**job.given(names), keep_scans=job.ocr_model is not None)


def table_settings(job: Job) -> TableSettings:
    """Returns the job's table settings, and those of its questions within them."""
    given = job.given(ALIASES.get(one.name, one.name) for one in dataclasses.fields(TableSettings))
    given["embedder"] = given.pop("embedding_model", None)
    given["inference_args"] = _inference_args(job, given.pop("param", {}))
    given = _with_files_read(given, job)
    if isinstance(job.questions, dict):
        given["questions"] = {
            name: _question(name, one, job) for name, one in job.questions.items()
        }
    if job.output and Destination.of(job.output).format == "text":
        if job.questions is not None:
            raise ConfigError(
                f"{setting('questions')} need an output with columns, such as .xlsx or .csv."
            )
        given["flatten"] = False  # A line holds the whole answer.
        if given["inference_args"].get("n", 1) != 1:
            raise ConfigError(
                "A line of a .txt file holds one answer, so the others would be paid for and lost. "
                f"Use {setting('answers_per_row')} in place of n, or an output that has columns."
            )
    if job.chat is False:
        given.setdefault("space_before_choice", False)  # The job asks for its prompt as it is.
    return TableSettings.of("A job", given)


def _question(name: str, keys: Any, job: Job) -> Any:
    """Returns a question's keys under the names of the table settings."""
    if not isinstance(keys, dict):
        return keys
    own: Json = {
        _TABLE_NAMES.get(key) or key: one for key, one in keys.items() if key not in SAMPLING_KEYS
    }
    sampling, params = {key: keys[key] for key in SAMPLING_KEYS if key in keys}, keys.get("param")
    with errors_naming(name):
        for key in sampling.keys() & (params or {}).keys():
            raise ConfigError(f"{key} is set twice. Remove {setting('param', key)}.")
        own["inference_args"] = sampling | (params or {})
        if isinstance(own.get("embedder"), str):
            own["embedder"] = _other_model("embed", own["embedder"], job)
        return _with_files_read(own, job)


def _with_files_read(given: Json, job: Job) -> Json:
    """Returns table settings with a file's contents in the place of each @FILE."""
    given = dict(given)
    for name in [name for name in given if name in KEYS and KEYS[name].metavar == "TEMPLATE"]:
        if isinstance(given[name], str) and (path := _file_at(name, given[name])):
            given[name] = read_text(path).removesuffix("\n")
    if isinstance(choices := given.get("choices"), str):
        path = _file_at("choices", choices)
        given["choices"] = (
            choices_in_file(path, read_settings(job)) if path else choices_in_text(choices, choices)
        )
    if isinstance(given.get("schema"), str):
        given["schema"] = _schema_in(given["schema"])
    return given


def looks_like_a_path(text: str) -> bool:
    """Whether what follows an @ must be a file's path, as "{user} wrote" and "a,@b" need not."""
    return bool(re.fullmatch(r"[^\s{},]+|[^{}\n,]+\.\w{1,5}", text))


def _file_at(name: str, value: str) -> str | None:
    """Returns the path in a value such as @prompt.txt, or None if the value is plain text."""
    if not value.startswith("@"):
        return None
    path = os.path.expanduser(value[1:])
    if os.path.isfile(path) or (looks_like_a_path(path) and not is_local(path) and exists(path)):
        return path
    if looks_like_a_path(path):
        raise ConfigError(f"{setting(name)} names the file {path}, which does not exist.")
    return None


def _schema_in(given: str) -> Any:
    """Returns the schema that a text holds or names. A pydantic model's name stays as it is."""
    if IN_A_FILE.fullmatch(given):
        return given.removeprefix("@")
    if not given.lstrip().startswith("{"):
        given = read_text(_file_at("schema", given) or find_files([given])[0])
    try:
        return json.loads(given)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{setting('schema')} is not JSON: {error}.") from error


def _inference_args(job: Job, params: Json) -> Json:
    sampling = job.given(SAMPLING_KEYS) | ({"adapter": _ADAPTER_NAME} if job.adapter else {})
    for name in sampling.keys() & params.keys():
        raise ConfigError(f"{name} is set twice. Remove {setting('param', name)}.")
    return sampling | params


def engine_of(job: Job) -> Engine:
    if isinstance(job.engine, str | None):
        return engine_by_name(job.engine, job.engine_arg or {})
    if not isinstance(job.engine, Engine):
        raise must_be("engine", "a name, a URL or an engine from beam_vllm.engines", job.engine)
    if job.engine_arg:
        raise ConfigError(f"An engine that is already built takes no {setting('engine_arg')}.")
    return job.engine


def models_of(job: Job, engine: Engine, scan: Scan) -> Models:
    batch = _batch_builder(job, scan)
    name, task = (batch.model, batch.task) if batch else (job.model, task_of(job))
    if not (name := name or (job.preview and "any model")):
        raise ConfigError(
            f"{setting('model')} is missing: give a Hugging Face name or a model's folder."
        )
    keywords = job.given(_HANDLER_KEYS)
    keywords.update(engine=engine, chat_template_path=job.chat_template)
    keywords["adapters"] = job.adapter and {_ADAPTER_NAME: job.adapter}
    model = make_model(task, name, job.given(SERVER_KEYS) | (job.server_flag or {}), keywords)
    fallback = job.fallback_model and model.for_fallback(job.fallback_model)
    embedder, reader = job.embedding_model, job.ocr_model
    if isinstance(embedder, str):
        embedder = _other_model("embed", embedder, job, engine)
    if isinstance(reader, str) and reader != name:
        reader = _other_model("chat", reader, job, engine)
    return Models(model, fallback, embedder, reader, batch)


def _other_model(task: str, name: str, job: Job, engine: Engine | None = None) -> ModelSpec:
    """The server's flags and the other limits are for the model that answers, and not for this."""
    keywords = job.given(_KEYS_OF_EVERY_MODEL) | {"engine": engine or engine_of(job)}
    return make_model(task, name, {}, keywords)


def _batch_builder(job: Job, scan: Scan) -> BatchRequestBuilder | None:
    if not (scan.first_row and scan.is_batch):
        return None
    given = [setting(name) for name, one in job.given(_NOT_FOR_A_BATCH).items() if one is not False]
    for name in [*given, *[set_to("chat", False)] * (job.chat is False)]:
        raise ConfigError(f"Remove {name}: a batch file's own lines say what to ask.")
    return BatchRequestBuilder(scan.first_row, job.model)
