"""The keys that describe a job. A job file, the flags and `run_job` all have these."""

import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from beam_vllm._jobs import readers
from beam_vllm._jobs.readers import Reader
from beam_vllm._tables.question.settings import TableKeywords, TableSettings
from beam_vllm.engines import Engine

_Path = str | os.PathLike[str]
_Pairs = Mapping[str, Any] | Sequence[str]
# How a job file's folder bears on a value: it is a "file", or may be a "model" in a folder, or is a
# "text" that may be @FILE, or is "code" or JSON in a file, or is the template of an "image".
PathKind = Literal["", "file", "model", "text", "code", "image"]


class Key(NamedTuple):
    """How a key's value is read, and how its flag is shown."""

    read: Reader
    metavar: str | None  # Names the flag's value. A switch has "", and a key with no flag has None.
    help: str
    path: PathKind = ""
    many: Literal["", "words", "repeats"] = ""  # The flag takes several words, or only repeats.
    is_optional: bool = False  # The flag may stand without a value, which is then true.


def _switch(help: str) -> Key:
    return Key(readers.switch, "", help)


def _text(metavar: str, help: str, path: PathKind = "") -> Key:
    return Key(readers.text, metavar, help, path)


def _count(help: str, metavar: str = "N") -> Key:
    return Key(readers.count, metavar, help)


def _optional_count(bare: int, help: str) -> Key:
    return Key(readers.switch_or(readers.count, bare), "N", help, is_optional=True)


# fmt: off
class FileKeys(TypedDict, total=False):
    input: Annotated[Any, Key(
        readers.tables, "FILE", "files, folders or globs: text, CSV, TSV, JSON, JSON Lines, "
        "Parquet, workbooks, documents or an OpenAI batch", "file", "words")]
    output: Annotated[_Path | None, _text(
        "FILE", "the file to write: .jsonl, .json, .csv, .tsv, .parquet, .xlsx or .txt", "file")]
    num_shards: Annotated[int | None, _count("write N files, in no order")]
    limit: Annotated[int | None, _count(
        "use only the first N rows; with no --output, print their answers")]
    sample: Annotated[int | None, _count(
        "use N random rows, the same on every run; with no --output, print their answers")]
    sample_seed: Annotated[int | None, Key(readers.integer, "N", "draw another sample")]
    all_rows: Annotated[bool | None, _switch(
        "keep failed and unsure rows in their places, with error_kind and error; the default "
        "with questions")]
    corrections: Annotated[Any, Key(
        readers.tables, "FILE", "tables of answers that you settled, such as a copy of the output "
        "with an x in its column `confirmed`; they add up in NAME.corrections.jsonl", "file",
        "words")]
    overwrite: Annotated[bool | None, _switch("replace an output even if something is lost")]
    input_format: Annotated[str | None, _text(
        "FORMAT", "one of text, csv, tsv, jsonl, json, parquet and workbook; document for a row "
        "for each file; or pages for a row for each page of a PDF or an image")]
    page_size: Annotated[int | None, _count("the longer side of a page's image (1536)", "PIXELS")]
    encoding: Annotated[str | None, _text(
        "NAME", "for text that is not UTF-8; Excel's plain CSV is usually cp1252")]
    delimiter: Annotated[str | None, _text(
        "CHAR", "what separates a table's cells, such as ';' or tab")]
    header_line: Annotated[int | None, Key(
        readers.integer, "N", "the line of a table's header; 0 for none")]
    quoting: Annotated[Literal["standard", "backslash", "none"] | None, _text(
        "HOW", "write standard if quotes enclose cells, backslash if \\ escapes them, or none")]
    sheet: Annotated[str | int | None, Key(
        readers.as_text, "NAME", "a workbook's sheet, by name or by number from 1")]
    formula_guard: Annotated[bool | None, _switch(
        "in CSV and TSV, put a ' before text that a spreadsheet would run (the default)")]


class TaskKeys(TypedDict, total=False):
    task: Annotated[Literal["generate", "classify", "select", "embed", "rerank"] | None, Key(
        readers.one_of("generate", "classify", "select", "embed", "rerank"), "TASK",
        "what the model does: generate (the default), classify (one of --choices, with a "
        "confidence), select (the likeliest of --choices after a plain prompt), embed or rerank")]
    chat: Annotated[bool | None, _switch(
        "use the chat template (the default); --no_chat sends prompts as they are")]
    chat_template: Annotated[_Path | None, _text(
        "FILE", "a Jinja chat template to replace the model's", "file")]
    score: Annotated[Literal["sum", "mean"] | None, Key(
        readers.one_of("sum", "mean"), "HOW",
        "for select: the sum (the default) or mean of a choice's token logprobs")]


class SamplingKeys(TypedDict, total=False):
    max_tokens: Annotated[int | None, _count("the longest answer, in tokens")]
    temperature: Annotated[float | None, Key(
        readers.amount, "X", "how freely to sample; 0 always takes the likeliest token")]
    top_p: Annotated[float | None, Key(
        readers.fraction, "X", "sample only among the likeliest tokens that add up to this share")]
    top_k: Annotated[int | None, Key(
        readers.integer, "N", "sample only among this many of the likeliest tokens")]
    seed: Annotated[int | None, Key(readers.integer, "N", "the seed of each row's sampling")]
    stop: Annotated[str | Sequence[str] | None, Key(
        readers.texts, "TEXT", "text that ends an answer; repeatable", many="repeats")]
    param: Annotated[_Pairs | None, Key(
        readers.unique_pairs, "NAME=VALUE", "any other request field, such as min_p=0.1; "
        "repeatable", many="repeats")]


class EngineKeys(TypedDict, total=False):
    model: Annotated[_Path | None, _text("MODEL", "a Hugging Face name or a folder", "model")]
    embedding_model: Annotated[_Path | None, Key(
        readers.as_text, "MODEL", "a model by whose vectors --examples and --student compare rows",
        "model")]
    adapter: Annotated[_Path | None, _text("PATH", "a LoRA adapter to answer with", "model")]
    max_model_len: Annotated[int | str | None, Key(
        readers.json_or_text, "N", "the context length, in tokens")]
    tensor_parallel_size: Annotated[int | None, _count("GPUs for one copy of the model")]
    gpu_memory_utilization: Annotated[float | None, Key(
        readers.fraction, "X", "the share of GPU memory to take")]
    dtype: Annotated[str | None, _text("DTYPE", "the weights' number type, such as bfloat16")]
    server_flag: Annotated[_Pairs | None, Key(
        readers.flags, "NAME[=VALUE]",
        "any other flag of the server, such as quantization=fp8; repeatable", many="repeats")]
    keep_warm: Annotated[str | float | None, Key(
        readers.as_text, "TIME", "keep the server up this long afterwards, such as 15m")]
    engine: Annotated[str | Engine | None, Key(
        readers.as_text, "NAME", "what runs the model: vllm (the default), sglang, llama_cpp, "
        "spyre, aphrodite, lightllm, command, a running server's URL, or module:name of an engine "
        "object")]
    engine_arg: Annotated[_Pairs | None, Key(
        readers.pairs, "NAME=VALUE",
        "an argument of the engine, such as python=PATH or api_key_env=NAME; repeatable",
        many="repeats")]


class RunKeys(TypedDict, total=False):
    preview: Annotated[bool | int | None, _optional_count(
        3, "print the first N prompts (3) and stop; no engine starts")]
    estimate: Annotated[bool | int | None, _optional_count(
        1000, "ask a random sample of N rows (1000), print what the whole job would take, and "
        "stop")]
    price_per_hour: Annotated[float | None, Key(
        readers.amount, "X", "for --estimate: what this machine costs")]
    retry_failed: Annotated[bool | None, _switch(
        "keep the output's answers, and ask the failed, changed and new rows")]
    fresh: Annotated[bool | None, _switch("ask every row again, whatever is saved")]
    fallback_model: Annotated[_Path | None, _text(
        "MODEL", "a second model, for the failed and unsure rows", "model")]
    max_in_flight: Annotated[int | None, _count("the most requests sent at once")]
    startup_timeout: Annotated[float | None, Key(
        readers.seconds, "SECONDS", "time for the engine to start")]
    stall_timeout: Annotated[float | None, Key(
        readers.seconds, "SECONDS", "restart an engine that makes no progress for this long")]
    request_timeout: Annotated[float | None, Key(
        readers.seconds, "SECONDS", "fail a row that takes longer")]
    verbose: Annotated[bool | None, _switch("show Beam's and the engine's own output")]
# fmt: on


class _BeamKeys(TypedDict, total=False):
    """The most used of Beam's own flags, for type checkers. A job takes all the others too."""

    runner: str
    direct_num_workers: int
    direct_running_mode: str
    project: str
    region: str
    job_name: str
    no_wait_until_finish: bool
    temp_location: str
    staging_location: str
    sdk_container_image: str
    machine_type: str
    disk_size_gb: int
    max_num_workers: int
    dataflow_service_options: str | Sequence[str]
    experiments: str | Sequence[str]


class JobKeys(
    TableKeywords, FileKeys, TaskKeys, SamplingKeys, EngineKeys, RunKeys, _BeamKeys, total=False
):
    """The keywords of `run_job`."""


# A table setting is read by what its flag takes, unless it is named here.
_OF_METAVAR: dict[str | None, tuple[Reader, PathKind]] = {
    "": (readers.switch, ""),
    "N": (readers.count, ""),
    "X": (readers.share, ""),
    "TEMPLATE": (readers.text, "text"),
    "FOLDER": (readers.text, "file"),
}
_PLAIN_TEXT: tuple[Reader, PathKind] = (readers.text, "")
_OF_SETTING: dict[str, dict[str, Any]] = {
    "image": {"read": readers.texts, "path": "image", "many": "repeats"},
    "schema": {"read": readers.typed, "path": "code"},
    "program": {"read": readers.as_text, "path": "code"},
    "choices": {"read": readers.choices, "path": "text", "many": "words"},
    "examples": {"read": readers.tables, "path": "file", "many": "words"},
    "example_answer": {"read": readers.texts, "many": "words"},
    "student": {"read": readers.switch_or(readers.share, True), "is_optional": True},
    "student_may_miss": {"read": readers.texts, "many": "words"},
    "gather_seconds": {"read": readers.seconds},
    "ocr_model": {"read": readers.as_text, "path": "model"},
    "questions": {"read": lambda value: value},  # `description` reads each one's own keys.
}
# These table settings have flags of other names, under which a job keeps them.
ALIASES = {"embedder": "embedding_model", "inference_args": "param"}


def _keys_of(group: Any) -> dict[str, Key]:
    hints = typing.get_type_hints(group, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def _table_key(setting: dataclasses.Field[Any]) -> Key:
    metavar = setting.metadata["metavar"]
    read, path = _OF_METAVAR.get(metavar, _PLAIN_TEXT)
    key = Key(read, metavar, setting.metadata["help"], path)
    return key._replace(**_OF_SETTING.get(setting.name, {}))


# The keys by their titles in the command's help.
GROUPS = {
    "input and output": _keys_of(FileKeys),
    "the table job": {
        one.name: _table_key(one)
        for one in dataclasses.fields(TableSettings)
        if one.name not in ALIASES
    },
    "the task": _keys_of(TaskKeys),
    "sampling": _keys_of(SamplingKeys),
    "the engine": _keys_of(EngineKeys),
    "the run": _keys_of(RunKeys),
}
KEYS = {name: key for group in GROUPS.values() for name, key in group.items()}
# Each switch has a second name, which turns it off.
NEGATIONS = {
    f"no_{name}": name for name, key in KEYS.items() if key.metavar == "" or key.is_optional
}
SAMPLING_KEYS = tuple(name for name in GROUPS["sampling"] if name != "param")
SERVER_KEYS = ("max_model_len", "tensor_parallel_size", "gpu_memory_utilization", "dtype")
WITH_ESCAPES = ("prompt", "system", "query", "combine_prompt", "stop")  # As flags, these read \n.
