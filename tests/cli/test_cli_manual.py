"""Runs the commands of docs/guides/command-line.md, on the scripted server in place of a model."""

import re
import subprocess
from pathlib import Path

from tests.http_server import answer
from tests.support import ROOT, code_blocks, read_jsonl

PATH = ROOT / "docs/guides/command-line.md"
PAGE = PATH.read_text("utf-8")
COMMANDS = [
    command
    for block in code_blocks(PATH, "sh")
    for command in block.replace("\\\n", "").splitlines()
]


def test_the_local_commands_run(cli, server):
    sure = {"content": [{"token": "yes", "logprob": 0}]}
    server.intercept = lambda request: answer(request, "yes", logprobs=sure)
    for command in COMMANDS:
        if not command.startswith("beam-vllm run "):
            subprocess.run(command, shell=True, check=True)
        elif "--runner" not in command:
            engine = f" --engine {server.url} --engine_arg dialect=vllm"
            assert cli(command.removeprefix("beam-vllm run ") + engine).status == 0, command
    assert [row["id"] for row in read_jsonl("rated.jsonl")] == ["007", "008"]


def test_each_engine_in_the_table_is_accepted(cli):
    for flags in re.findall(r"\| `(--engine[^`]+)`", PAGE):
        flags = flags.replace("my_module:my_engine", "tests.cli.recipes:echo")
        # The engine is built before the input is looked for, and so is never started.
        assert "No file matches none.txt" in cli(f"{flags} --input none.txt --output o.txt").err


def test_each_flag_on_the_page_exists(cli):
    for flag in set(re.findall(r"`(--[a-z_]+)", PAGE)) - {"--help"}:
        assert "There is no flag" not in cli(flag).err


def test_a_hosted_api_labels_with_the_schema_that_its_refusal_of_choices_asks_for(cli, server):
    server.intercept = lambda request: answer(request, '"no"')
    Path("in.txt").write_text("Is fire cold?")
    job = f"--model m --engine {server.url} --input in.txt --output out.jsonl"
    assert "--schema with an enum" in cli(f"{job} --choices yes no").err
    assert cli(f"{job} {re.search(r'`(--schema [^`]+)`', PAGE)[1]}").status == 0
    assert read_jsonl("out.jsonl")[0]["answer"] == "no"
