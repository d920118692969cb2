"""Makes the table settings and the model from the flags."""

import argparse
import dataclasses
import json
import os
import re
from typing import Any

from beam_vllm._cli.choices import choices_in_file, choices_in_text
from beam_vllm._cli.flags import HANDLER_FLAGS, SAMPLING_FLAGS, SERVER_FLAGS, as_flags
from beam_vllm._core import (
    ConfigError,
    Json,
    Row,
    exists,
    find_files,
    is_local,
    set_to,
)
from beam_vllm._io import Destination, ReadSettings, read_text
from beam_vllm._tables.ends.scan import Scan
from beam_vllm._tables.job import Sink, TableJob
from beam_vllm._tables.question.batch import BatchRequestBuilder
from beam_vllm._tables.question.settings import IN_A_FILE, TableSettings
from beam_vllm._tasks import ModelSpec, make_model
from beam_vllm.engines import Engine

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_ADAPTER_NAME = "adapter"
_NOT_FOR_A_BATCH = (
    *("system", "image", "task", "no_chat", "reask", "vote", "too_long", "confidence"),
    *("min_confidence", "answer_column", "answers_per_row", "corrections", "examples", "student"),
    "program",
)
_GENERATING = ("chat", "completions")
_TASKS_OF_FLAG = {
    "chat_template": ("chat", "classify"),
    "schema": _GENERATING,
    "regex": _GENERATING,
    "choices": (*_GENERATING, "select", "classify"),
    "score": ("select",),
}


def read_flag_texts(args: argparse.Namespace) -> None:
    """Puts a file's text in the place of `@file`, reads escapes, and makes a list of --choices."""
    for flag in ("prompt", "system", "query", "combine_prompt"):
        if (typed := getattr(args, flag)) is not None:
            text = _text_at(flag, typed)
            setattr(args, flag, _unescaped(typed) if text is None else text.removesuffix("\n"))
    args.stop = args.stop and list(map(_unescaped, args.stop))
    if args.choices and len(args.choices) == 1:
        path = _file_at("choices", typed := args.choices[0])
        args.choices = (
            choices_in_file(path, read_settings(args)) if path else choices_in_text(typed, typed)
        )


def _unescaped(typed: str) -> str:
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], typed)


def _text_at(flag: str, value: str) -> str | None:
    return read_text(path) if (path := _file_at(flag, value)) else None


def _file_at(flag: str, value: str) -> str | None:
    """None if the value names no file, as "@{user} wrote" and "@alice,@bob" do not."""
    if not value.startswith("@"):
        return None
    path = os.path.expanduser(value[1:])
    is_path = re.fullmatch(r"[^\s{},]+|[^{}\n,]+\.\w{1,5}", path)
    if os.path.isfile(path) or (is_path and not is_local(path) and exists(path)):
        return path
    if is_path:
        raise ConfigError(f"--{flag} names the file {path}, which does not exist.")
    return None


def task_of(args: argparse.Namespace) -> str:
    generating = "completions" if args.no_chat else "chat"
    task: str = generating if args.task in (None, "generate") else args.task
    if task == "classify" and args.no_chat:
        raise ConfigError(
            "--task classify needs the chat template. For plain prompts, use --task select."
        )
    for flag, tasks in _TASKS_OF_FLAG.items():
        if getattr(args, flag) not in (None, False) and task not in tasks:
            if flag == "score":
                raise ConfigError("--score needs --task select.")
            raise ConfigError(
                f"--{flag} has no effect with {set_to('task', task)}. Remove one of them."
            )
    return task


def read_settings(args: argparse.Namespace) -> ReadSettings:
    names = (one.name for one in dataclasses.fields(ReadSettings) if one.name != "columns")
    return ReadSettings(**{name: getattr(args, name) for name in names})


def table_settings(args: argparse.Namespace) -> TableSettings:
    given: Json = {
        one.name: getattr(args, one.name, None) for one in dataclasses.fields(TableSettings)
    }
    given.update(
        inference_args=_inference_args(args), schema=args.schema and _load_schema(args.schema)
    )
    if args.output and Destination.of(args.output).format == "text":
        given["flatten"] = False  # A line holds the whole answer.
        if given["inference_args"].get("n", 1) != 1:
            raise ConfigError(
                "A line of a .txt file holds one answer, so the others would be paid for and lost. "
                "Use --answers_per_row in place of n, or an output that has columns."
            )
    if args.no_chat and args.space_before_choice is None:
        given["space_before_choice"] = False  # The flag asks for the prompt as it is.
    return TableSettings.of("beam-vllm run", given)


def make_job(
    args: argparse.Namespace, settings: TableSettings, engine: Engine, scan: Scan, sink: Sink
) -> TableJob:
    batch = _batch_builder(args, scan.first_row) if scan.first_row and scan.is_batch else None
    name, task = (batch.model, batch.task) if batch else (args.model, task_of(args))
    model = _model(args, name or (args.preview and "any model"), task, engine)
    fallback = args.fallback_model and model.for_fallback(args.fallback_model)
    if args.embedder:  # The other flags of the server are for the model that answers.
        keywords = _given(args, ("startup_timeout", "stall_timeout", "keep_warm"))
        embedder = make_model("embed", args.embedder, {}, keywords | {"engine": engine})
        settings = dataclasses.replace(settings, embedder=embedder)
    return TableJob(
        model,
        settings,
        as_flags,
        scan=scan,
        batch=batch,
        fallback=fallback,
        sink=sink,
        read_settings=read_settings(args),
    )


def _batch_builder(args: argparse.Namespace, first_row: Row) -> BatchRequestBuilder:
    for flag in _NOT_FOR_A_BATCH:
        if getattr(args, flag):
            raise ConfigError(f"Remove --{flag}: a batch file's own lines say what to ask.")
    return BatchRequestBuilder(first_row, args.model)


def _model(args: argparse.Namespace, model: str | None, task: str, engine: Engine) -> ModelSpec:
    if not model:
        raise ConfigError(
            "--model is missing: give a Hugging Face name or a model's folder. See --help."
        )
    keywords = _given(args, HANDLER_FLAGS)
    if args.chat_template:
        keywords["chat_template_path"] = args.chat_template
    if args.adapter:
        keywords["adapters"] = {_ADAPTER_NAME: args.adapter}
    server_flags = {**_given(args, SERVER_FLAGS), **dict(args.server_flag)}
    return make_model(task, model, server_flags, keywords | {"engine": engine})


def _inference_args(args: argparse.Namespace) -> dict[str, Any]:
    sampling = _given(args, SAMPLING_FLAGS)
    if args.adapter:
        sampling["adapter"] = _ADAPTER_NAME
    for name, value in args.param:
        if name in sampling:
            raise ConfigError(f"{name} is set twice. Remove one --param {name}.")
        sampling[name] = value
    return sampling


def _given(args: argparse.Namespace, flags: tuple[str, ...]) -> dict[str, Any]:
    return {flag: getattr(args, flag) for flag in flags if getattr(args, flag) is not None}


def _load_schema(source: str) -> Any:
    if IN_A_FILE.fullmatch(source):
        return source.removeprefix("@")
    is_inline = source.lstrip().startswith("{")
    try:
        return json.loads(
            source
            if is_inline
            else _text_at("schema", source) or read_text(find_files([source])[0])
        )
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"--schema is not JSON: {error}.") from error
