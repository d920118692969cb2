"""The flags of `beam-vllm run`, and how messages name them. No Beam here, so `--help` is quick."""

import argparse
import dataclasses
import json
import math
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from beam_vllm._core import FIELDS, ConfigError, Setting, did_you_mean
from beam_vllm._tables.question.settings import TableSettings

SAMPLING_FLAGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")
SERVER_FLAGS = ("max_model_len", "tensor_parallel_size", "gpu_memory_utilization", "dtype")
HANDLER_FLAGS = (
    "max_in_flight",
    "startup_timeout",
    "stall_timeout",
    "request_timeout",
    "keep_warm",
    "score",
)

_OWN_OPTIONS: dict[str, Any] = {
    "image": {"action": "append"},
    "choices": {"nargs": "+", "action": "extend"},
    "examples": {"nargs": "+", "action": "extend"},
    "example_answer": {"nargs": "+", "action": "extend"},
    "student": {"nargs": "?", "const": True},
}
_EPILOG = """\
example:
  beam-vllm run --model Qwen/Qwen3-8B --input reviews.csv \\
      --prompt "Rate this: {review}" --output rated.jsonl

`beam-vllm evaluate FILE --gold COLUMN` says how good the answers are.
`beam-vllm status` lists your servers on this machine, and `beam-vllm stop [MODEL]` ends idle ones.
A TEMPLATE, --schema or --choices may be @FILE. Choices are yes no, or yes,no, or one on each line.
With descriptions, they are JSON, or a table with the header label,description.
Dashes and underscores both work. Beam's own flags, such as --runner, send the job to a cluster.
Exit status: 0 all rows answered, 3 some failed, 2 a usage or input error, 1 anything else."""
_FLAGS = {
    "vllm_server_kwargs": "server_flag",
    "engine_args": "engine_arg",
    "chat_template_path": "chat_template",
    "model_name": "model",
    "fallback": "fallback_model",
    "adapters": "adapter",
    "embedder": "embedding_model",
}


class Parser(argparse.ArgumentParser):
    """Raises a mistake as a ConfigError, so that it is reported like any other."""

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ")
        raise ConfigError(message if message.endswith((".", "?")) else message + ".")

    @property
    def flag_names(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings]


class _Once(argparse.Action):
    """A second question would silently take the place of the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise ConfigError(f"{flag} is given twice. For several questions, use --program.")
        setattr(namespace, self.dest, value)


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns our flags, and the words that are left for Beam."""
    return build_parser().parse_known_args([_with_underscores(word) for word in argv])


def _with_underscores(word: str) -> str:
    flag = re.match(r"--([A-Za-z][\w-]*)(?==|$)", word)
    return "--" + flag.group(1).replace("-", "_") + word[flag.end() :] if flag else word


def build_parser() -> Parser:
    parser = Parser(
        prog="beam-vllm run",
        usage="beam-vllm run --model MODEL --input FILE --output FILE [--prompt TEMPLATE] [...]",
        description="Asks a model about each row of a file, and writes the answers beside them.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for title, add_flags in (
        ("input and output", _add_files),
        ("the table job", _add_table_settings),
        ("the task", _add_task),
        ("sampling", _add_sampling),
        ("the engine", _add_engine),
        ("the run", _add_run),
    ):
        add_flags(parser.add_argument_group(title).add_argument)
    return parser


def _add_table_settings(add: Callable[..., Any]) -> None:
    """A flag that is not given is None, and so leaves its setting at the one default."""
    for one in dataclasses.fields(TableSettings):
        name, metavar, text = one.name, one.metadata["metavar"], one.metadata["help"]
        once = {"action": _Once} if metavar in ("TEMPLATE", "JSON", "PATTERN") else {}
        if metavar:
            kind = {"N": _count, "X": _share, "SHARE": _share}.get(metavar, str)
            add(f"--{name}", metavar=metavar, type=kind, help=text, **_OWN_OPTIONS.get(name, once))
        elif metavar is not None:
            add(f"--{name}", action="store_const", const=True, help=text)
            add(f"--no_{name}", action="store_const", const=False, dest=name, help="Turn that off.")


# fmt: off
def _add_files(add: Callable[..., Any]) -> None:
    add("--input", nargs="+", action="extend", metavar="FILE",
        help="files, folders or globs: text, CSV, TSV, JSON, JSON Lines, Parquet, workbooks, "
        "documents or an OpenAI batch")
    add("--output", metavar="FILE",
        help="ends in .jsonl, .json, .csv, .tsv, .parquet, .xlsx or .txt")
    add("--num_shards", type=_count, default=1, metavar="N", help="write N files, in no order")
    add("--limit", type=_count, metavar="N",
        help="use only the first N rows; with no --output, print their answers")
    add("--sample", type=_count, metavar="N",
        help="use N random rows, the same on every run; with no --output, print their answers")
    add("--sample_seed", type=int, metavar="N", help="draw another sample")
    add("--all_rows", action="store_true",
        help="keep failed and unsure rows in their places, with error_kind and error")
    add("--corrections", nargs="+", action="extend", metavar="FILE",
        help="tables of answers that you settled, such as a copy of the output with an x in its "
        "column `confirmed`; they add up in NAME.corrections.jsonl")
    add("--overwrite", action="store_true", help="replace an output even if something is lost")
    add("--input_format", metavar="FORMAT",
        help="text, csv, tsv, jsonl, json, parquet, workbook, document for a row for each file, "
        "or pages for a row for each page of a PDF or an image")
    add("--page_size", type=_count, metavar="PIXELS",
        help="the longer side of a page's image (1536)")
    add("--encoding", metavar="NAME",
        help="for text that is not UTF-8; Excel's plain CSV is usually cp1252")
    add("--delimiter", metavar="CHAR", help="what separates a table's cells, such as ';' or tab")
    add("--header_line", type=int, metavar="N", help="the line of a table's header; 0 for none")
    add("--quoting", metavar="HOW",
        help="standard if quotes enclose cells, backslash if \\ escapes them, or none")
    add("--sheet", metavar="NAME", help="a workbook's sheet, by name or by number from 1")
    add("--no_formula_guard", action="store_true",
        help="in CSV and TSV, put no ' before text that a spreadsheet would run")


def _add_task(add: Callable[..., Any]) -> None:
    add("--task", type=_one_of("generate", "classify", "select", "embed", "rerank"),
        metavar="TASK",
        help="generate (the default), classify (one of --choices, with a confidence), select (the "
        "likeliest of --choices after a plain prompt), embed or rerank")
    add("--no_chat", action="store_true", help="send prompts as they are, with no chat template")
    add("--chat", action="store_false", dest="no_chat", help="use the chat template (the default)")
    add("--chat_template", metavar="FILE", help="a Jinja chat template to replace the model's")
    add("--score", type=_one_of("sum", "mean"), metavar="HOW",
        help="for select: the sum (the default) or mean of a choice's token logprobs")


def _add_sampling(add: Callable[..., Any]) -> None:
    add("--max_tokens", type=_count, metavar="N", help="the longest answer, in tokens")
    add("--temperature", type=_number(lambda x: x >= 0, "0 or more"), metavar="X",
        help="0 always takes the likeliest token")
    add("--top_p", type=_number(lambda x: 0 < x <= 1, "above 0 and at most 1"), metavar="X")
    add("--top_k", type=int, metavar="N")
    add("--seed", type=int, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="text that ends an answer; repeatable")
    add("--param", action="append", type=_pair, default=[], metavar="NAME=VALUE",
        help="any other request field, such as min_p=0.1; repeatable")


def _add_engine(add: Callable[..., Any]) -> None:
    add("--model", help="a Hugging Face name or a folder")
    add("--embedding_model", dest="embedder", metavar="MODEL",
        help="a model by whose vectors --examples and --student compare rows")
    add("--adapter", metavar="PATH", help="a LoRA adapter to answer with")
    add("--max_model_len", metavar="N", type=_value, help="the context length, in tokens")
    add("--tensor_parallel_size", type=_count, metavar="N", help="GPUs for one copy of the model")
    add("--gpu_memory_utilization", type=_number(lambda x: 0 < x <= 1, "above 0 and at most 1"),
        metavar="X", help="the share of GPU memory to take")
    add("--dtype", help="such as bfloat16")
    add("--server_flag", action="append", type=_switch_or_pair, default=[], metavar="NAME[=VALUE]",
        help="any other flag of the server, such as quantization=fp8; repeatable")
    add("--keep_warm", metavar="TIME", help="keep the server up this long afterwards, such as 15m")
    add("--engine", metavar="NAME", help="vllm (the default), sglang, llama_cpp, spyre, aphrodite, "
        "lightllm, command, a running server's URL, or module:name of an engine object")
    add("--engine_arg", action="append", type=_pair, default=[], metavar="NAME=VALUE",
        help="an argument of the engine, such as python=PATH or api_key_env=NAME; repeatable")


def _add_run(add: Callable[..., Any]) -> None:
    seconds = _number(lambda x: x > 0, "above 0")
    add("--preview", nargs="?", const=3, type=_count, metavar="N",
        help="print the first prompts and stop; no engine starts")
    add("--estimate", nargs="?", const=1000, type=_count, metavar="N",
        help="ask a random sample of N rows (1000), print what the whole job would take, and stop")
    add("--price_per_hour", type=_number(lambda x: x >= 0, "0 or more"), metavar="X",
        help="for --estimate: what this machine costs")
    add("--retry_failed", action="store_true",
        help="keep the output's answers, and ask the failed, changed and new rows")
    add("--fresh", action="store_true", help="ask every row again, whatever is saved")
    add("--fallback_model", metavar="MODEL", help="a second model, for the failed and unsure rows")
    add("--max_in_flight", type=_count, metavar="N", help="the most requests sent at once")
    add("--startup_timeout", type=seconds, metavar="SECONDS", help="time for the engine to start")
    add("--stall_timeout", type=seconds, metavar="SECONDS",
        help="restart an engine that makes no progress for this long")
    add("--request_timeout", type=seconds, metavar="SECONDS", help="fail a row that takes longer")
    add("--verbose", "-v", action="store_true", help="show Beam's and the engine's own output")
# fmt: on


def _count(text: str) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _number(is_allowed: Callable[[float], bool], allowed: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_allowed(value)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {allowed}")
        return value

    return convert


_share = _number(lambda x: 0 <= x <= 1, "from 0 to 1")


def _one_of(*names: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not one of {', '.join(names)}.{did_you_mean(text, names)}"
            )
        return text

    return convert


def _value(text: str) -> Any:
    """JSON if it is JSON, else text."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _pair(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.lstrip("-").replace("-", "_"), _value(value)


def _switch_or_pair(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[\w.-]+", name):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME or NAME=VALUE")
    return name, _value(value) if equals else True


def as_flags(setting: Setting) -> str:
    name, value, key, shown = setting
    if name == "inference_args":
        return "the sampling flags"
    if value is False and hasattr(TableSettings, name):
        return f"--no_{name}"
    if name == "task" and shown:
        names = {"chat": "generate", "embeddings": "embed"}
        return "--no_chat" if value == "completions" else f"--task {names.get(value, value)}"
    if name in ("dialect", "api_key_env", "same_as"):
        name, key = "engine_args", name
    elif (
        name not in _FLAGS
        and not hasattr(TableSettings, name)
        and any(name in fields for fields in FIELDS.values())
    ):
        name, key = (name, None) if name in SAMPLING_FLAGS else ("param", name)
    words = [key] if key else []
    if shown and value is not True:
        words.append(value if isinstance(value, str) else json.dumps(value))
    return " ".join(
        [f"--{_FLAGS.get(name, name)}", *([shlex.quote("=".join(words))] if words else [])]
    )
