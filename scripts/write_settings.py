"""Writes docs/reference/settings.md from the settings' own help. `make docs` runs it."""

import dataclasses
import re
from pathlib import Path

from beam_vllm._cli import evaluate
from beam_vllm._jobs.keys import ALIASES, GROUPS, Key
from beam_vllm._tables.question.settings import TableSettings

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "settings.md"

INTRODUCTION = """\
<!-- `make docs` writes this page. Edit the help in the source, or scripts/write_settings.py. -->

# Settings and flags

Each name here is a key of a [job file](../guides/jobs.md), a keyword of
[`run_job`](../guides/python.md#whole-jobs-run_job) and, unless its row says otherwise, a flag of
[`beam-vllm run`](../guides/command-line.md). So `--max_tokens 50` is also `max_tokens: 50` and
`max_tokens=50`. Dashes and underscores both work in a flag, and `--no_NAME` turns a switch off.
"""
OF_TABLE_JOB = """\
These *table settings* are also keywords of [`run`](../guides/python.md) and
[`AddAnswers`](../guides/pipelines.md#rows-with-columns-addanswers), and keys in
[Beam YAML](../guides/yaml.md), with the same defaults. In those three, `fallback_model` is called
`fallback`, and sampling goes in `inference_args`.
"""
# The place in the manual that says more, and the settings that it is about.
EXPLAINED_IN = {
    "files.md#reading": "input input_format encoding delimiter header_line quoting sheet",
    "files.md#writing": "output num_shards formula_guard",
    "templates.md": "prompt system image query",
    "columns.md": "answer_column answers_per_row flatten",
    "requests.md#sampling": "inference_args param",
    "requests.md#structured-answers": "regex",
    "requests.md#what-a-table-job-adds": "show_form",
    "requests.md#reasoning-models": "thinking",
    "requests.md#select": "score space_before_choice",
    "requests.md#lora": "adapter",
    "handlers.md": "task chat_template",
    "handlers.md#server-flags": "server_flag",
    "handlers.md#keywords-of-every-handler": (
        "max_in_flight startup_timeout stall_timeout request_timeout"
    ),
    "failures.md#the-jobs-faults": "max_failure_ratio",
    "../guides/command-line.md#trying-it-first": (
        "limit sample sample_seed preview estimate price_per_hour keep_warm"
    ),
    "../guides/command-line.md#engines": "engine engine_arg",
    "../guides/answers.md#labels": "choices multi_label",
    "../guides/answers.md#fields": "schema",
    "../guides/answers.md#a-row-for-each-item": "explode",
    "../guides/answers.md#confidence-and-a-second-model": (
        "confidence min_confidence fallback_model"
    ),
    "../guides/questions.md": "questions",
    "../guides/programs.md": "program",
    "../guides/programs.md#ready-made-steps": "reask vote vote_on too_long combine_prompt",
    "../guides/documents.md#scans-and-photos": "ocr_model",
    "../guides/documents.md#a-row-for-each-page": "page_size",
    "../guides/reviewing.md": "all_rows corrections",
    "../guides/examples.md": "examples example_answer examples_per_row",
    "../guides/examples.md#an-embedder": "embedder embedding_model",
    "../guides/student.md": "student student_may_miss",
    "../guides/resume.md": "checkpoint_dir",
    "../guides/resume.md#running-it-again": "overwrite fresh",
    "../guides/resume.md#asking-the-failed-rows-again": "retry_failed",
    "../guides/speed.md#shared-prefixes": "group_by_prefix",
    "../guides/streams.md#keeping-the-gpu-full": "gather_seconds",
}
_PLACES = {name: place for place, names in EXPLAINED_IN.items() for name in names.split()}
_TABLE_SETTINGS = {one.name: one for one in dataclasses.fields(TableSettings)}
# These are the words of a help text that are code: flags, names, templates and assignments.
_CODE = re.compile(r'"[^"]+"|(?<![\w`])(?:--\w+|\{\w+\}|[\w.]*[_=][\w=]*(?:\.\d+)?|\w+\.py:\w+|\\)')


def _sentence(text: str) -> str:
    text = _CODE.sub(lambda found: "`{}`".format(found[0].strip('"')), text)
    return text[0].upper() + text[1:].removesuffix(".") + "."


def _value(key: Key) -> str:
    """Returns what the flag takes."""
    if not key.metavar:
        return "A switch" if key.metavar == "" else "It has no flag."
    if key.is_optional:
        return f"`[{key.metavar}]`"
    return f"`{key.metavar} ...`" if key.many == "words" else f"`{key.metavar}`"


def _row(name: str, value: str, text: str) -> str:
    shown = f"[`{name}`]({_PLACES[name]})" if name in _PLACES else f"`{name}`"
    is_on = name in _TABLE_SETTINGS and _TABLE_SETTINGS[name].default is True
    return f"| {shown} | {value} | {_sentence(text)}{' On by default.' * is_on} |"


def _section(title: str, rows: list[str], introduction: str = "") -> str:
    table = "\n".join(["| Name | The flag takes | Meaning |", "|---|---|---|", *rows]) + "\n"
    return "\n".join(filter(None, [f"## {title}\n", introduction, table]))


def page() -> str:
    sections = [INTRODUCTION]
    for title, keys in GROUPS.items():
        rows = [_row(name, _value(key), key.help) for name, key in keys.items()]
        is_table_job = "prompt" in keys
        if is_table_job:
            rows += [
                _row(name, f"Its flag is `--{flag}`.", _TABLE_SETTINGS[name].metadata["help"])
                for name, flag in ALIASES.items()
            ]
        sections.append(_section(title.capitalize(), rows, OF_TABLE_JOB * is_table_job))

    parser = evaluate.build_parser()
    flags = [one for one in parser._actions if one.option_strings and one.dest != "help"]  # noqa: SLF001
    rows = [
        _row(one.dest, f"`{one.metavar}`" if one.metavar else "A switch", one.help or "")
        for one in flags
    ]
    usage = (
        f"`{parser.usage}` has flags of its own. [Evaluate](../guides/evaluate.md) explains them.\n"
    )
    return "\n".join([*sections, _section("`beam-vllm evaluate`", rows, usage)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
