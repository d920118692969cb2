"""Reads the words of `beam-vllm run` as a job's keys. It needs no Beam, so `--help` is quick."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

from beam_vllm._core import ConfigError
from beam_vllm._jobs.keys import GROUPS, NEGATIONS, WITH_ESCAPES, Key
from beam_vllm._jobs.parser import Parser

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_OF_ONE_QUESTION = ("TEMPLATE", "JSON", "PATTERN")
_EPILOG = """\
example:
  beam-vllm run --model Qwen/Qwen3-8B --input reviews.csv \\
      --prompt "Rate this: {review}" --output rated.jsonl
  beam-vllm run job.yaml --sample 200 --output sample.xlsx

A job file has the flags' names as its keys, and a flag beside it wins.
--no_NAME turns any switch off.
`beam-vllm evaluate FILE --gold COLUMN` says how good the answers are.
`beam-vllm status` lists your servers on this machine, and `beam-vllm stop [MODEL]` ends idle ones.
A TEMPLATE, --schema or --choices may be @FILE. Choices are yes no, or yes,no, or one on each line.
With descriptions, they are JSON, or a table with the header label,description.
Dashes and underscores both work. Beam's own flags, such as --runner, send the job to a cluster.
With --no_wait_until_finish, the command only submits it.
Exit status: 0 all rows answered, 3 some failed, 2 a usage or input error, 1 anything else."""


def parse(argv: Sequence[str]) -> tuple[str | None, dict[str, Any], list[str]]:
    """Returns the job file, if the first word names one, our flags, and the words for Beam."""
    words = list(argv)
    is_file = bool(words) and re.fullmatch(r"(?i)[^-].*\.ya?ml(\.txt)?", words[0])
    path = words.pop(0) if is_file else None
    args, beam_words = build_parser().parse_known_args(list(map(_with_underscores, words)))
    keys = vars(args)
    keys |= {name: _unescaped(keys[name]) for name in WITH_ESCAPES if name in keys}
    if len(keys.get("choices", ())) == 1:  # One word is a list of labels, or names their file.
        (keys["choices"],) = keys["choices"]
    return path, keys, beam_words


def _with_underscores(word: str) -> str:
    flag = re.match(r"--([A-Za-z][\w-]*)(?==|$)", word)
    return "--" + flag.group(1).replace("-", "_") + word[flag.end() :] if flag else word


def _unescaped(typed: Any) -> Any:
    if isinstance(typed, list):
        return list(map(_unescaped, typed))
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], typed)


def build_parser() -> Parser:
    """Returns a parser that gives only the flags that were typed, with their values as text."""
    parser = Parser(
        prog="beam-vllm run",
        usage="beam-vllm run [JOB.yaml] --model MODEL --input FILE --output FILE [...]",
        description="Asks a model about each row of a file, and writes the answers beside them.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for title, keys in GROUPS.items():
        group = parser.add_argument_group(title)
        for name, key in keys.items():
            _add_flag(group.add_argument, name, key)
    return parser


def _add_flag(add: Callable[..., Any], name: str, key: Key) -> None:
    if key.metavar == "":
        short = ["-v"] * (name == "verbose")
        add(f"--{name}", *short, action="store_const", const=True, help=key.help)
    elif key.metavar:
        options: dict[str, Any] = {}
        if key.many:
            options = (
                {"nargs": "+", "action": "extend"} if key.many == "words" else {"action": "append"}
            )
        elif key.is_optional:
            options = {"nargs": "?", "const": True}
        elif key.metavar in _OF_ONE_QUESTION:
            options = {"action": _Once}
        add(f"--{name}", metavar=key.metavar, help=key.help, **options)
    if f"no_{name}" in NEGATIONS:
        # The help shows the way to turn off only the switches that may be on by default.
        is_shown = name in ("chat", "formula_guard") or name in GROUPS["the table job"]
        help = "Turn that off." if is_shown else argparse.SUPPRESS
        add(f"--no_{name}", action="store_const", const=False, dest=name, help=help)


class _Once(argparse.Action):
    """Refuses a flag that is given twice with different values."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            raise ConfigError(
                f"{flag} is given twice. For several, list them under questions in a job file."
            )
        setattr(namespace, self.dest, value)
