"""The command asks what its user meant."""

import json
from pathlib import Path

import pytest

from tests.support import read_jsonl, write_jsonl

REVIEWS = "--input reviews.csv --prompt {review}"
PROGRAM = """
import asyncio
from typing import TypedDict

import pydantic

from beam_vllm import Request


class Invoice(pydantic.BaseModel):
    total: float
    currency: str = "EUR"


class Both(TypedDict):
    loud: bool
    echo: str


async def both(row, ask) -> Both:
    loud, echo = await asyncio.gather(ask("Loud? " + row["review"]), ask(row["review"]))
    return {"loud": "LOUD? LOUD" in loud.text, "echo": echo.text}
"""


def test_choices_may_be_a_json_array(run, server):
    Path("labels.json").write_text('[\n  "leak",\n  "noise, loud"\n]\n')
    run(f"{REVIEWS} --choices @labels.json")
    assert server.bodies[0]["structured_outputs"] == {"choice": ["leak", "noise, loud"]}


def test_a_typed_backslash_n_is_a_line_break_but_a_files_is_not(run, server):
    Path("system.txt").write_text(r"As\nit is")
    run(
        r"--input reviews.csv --limit 1 --prompt '{id}\nA: \\n \d' --stop '\n' --system @system.txt"
    )
    (body,) = server.bodies
    assert [turn["content"] for turn in body["messages"]] == [r"As\nit is", "007\nA: \\n \\d"]
    assert body["stop"] == ["\n"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--system @sytem.txt", "sytem.txt"),
        ("--prompt 'B {id}'", "twice"),
        ("--param n=3 --output out.txt", "--answers_per_row"),
        ("--vote 3 --top_k 1", "--top_k"),
        ("--answers_per_row 3 --temperature 0", "--temperature"),
        ("--task rerank", "--query"),
    ],
)
def test_a_question_that_cannot_be_meant_is_refused(run, server, flags, named):
    status, _, err = run(f"{REVIEWS} {flags}")
    assert (status, named in err, server.requests) == (2, True, [])


def test_a_conversations_own_answer_is_left_out(run, server):
    turns = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
    write_jsonl("in.jsonl", [{"messages": turns}])
    assert "left out" in run("--input in.jsonl").err
    assert (server.bodies[0]["messages"], read_jsonl("out.jsonl")[0]["messages"]) == (
        turns[:1],
        turns,
    )


def test_a_preview_shows_the_form(cli):
    assert "noise" in cli(f"{REVIEWS} --choices leak noise --preview").out
    assert "noise" not in cli(f"{REVIEWS} --choices leak noise --preview --no_show_form").out


def test_a_sample_is_random_in_order_and_the_same_every_time(run, cli, server):
    write_jsonl("in.jsonl", [{"prompt": str(n)} for n in range(1000)])
    assert run("--input in.jsonl --sample 50").status == 0
    taken = [int(row["prompt"]) for row in read_jsonl("out.jsonl")]
    assert (len(taken), taken == sorted(taken), 350 < sum(taken) / 50 < 650) == (50, True, True)
    out = cli(f"--input in.jsonl --sample 50 --model m --engine {server.url}").out
    assert [int(json.loads(line)["prompt"]) for line in out.splitlines()] == taken


def test_an_estimate_shows_its_samples_labels(run, server):
    write_jsonl("in.jsonl", [{"prompt": str(n)} for n in range(20)])
    server.respond = lambda _: "yes"
    assert "yes 20 (100%)" in run("--input in.jsonl --choices yes no --estimate").out


@pytest.mark.parametrize("way", ["", "--runner FnApiRunner"])
def test_a_program_in_a_file(run, server, way):
    Path("mine.py").write_text(PROGRAM)
    flags = f"--input reviews.csv --program mine.py:both {way}"
    assert "Prompt tokens" in run("--input reviews.csv --program mine.py:both --estimate 1").out
    assert (run(flags).status, len(server.requests)) == (0, 4)
    assert [(row["loud"], row["echo"]) for row in read_jsonl("out.jsonl")] == [
        (False, "TRÈS {BON}"),
        (True, "LOUD"),
    ]
    with open("reviews.csv", "a") as file:
        file.write("9,new\n")
    assert (run(f"{flags} --retry_failed").status, len(server.requests)) == (0, 6)
    assert len(read_jsonl("out.jsonl")) == 3


def test_a_pydantic_model_in_a_file(run, server):
    Path("mine.py").write_text(PROGRAM)
    server.respond = lambda _: '{"total": 3}'
    assert run(f"{REVIEWS} --schema mine.py:Invoice --answer_column bill").status == 0
    assert {"bill_total": 3.0, "bill_currency": "EUR"}.items() <= read_jsonl("out.jsonl")[0].items()
    assert 'Did you mean "Invoice"' in run(f"{REVIEWS} --schema mine.py:Invoic").err


@pytest.mark.parametrize("way", ["", "--runner FnApiRunner"])
def test_more_answers_per_row_pay_only_for_the_new_ones(run, server, way):
    server.respond = lambda _: str(len(server.requests))
    run(f"{REVIEWS} --answers_per_row 2 --max_in_flight 1 {way}")
    first = read_jsonl("out.jsonl")
    assert run(f"{REVIEWS} --answers_per_row 3 {way}").status == 0
    rows = read_jsonl("out.jsonl")
    assert [(row["id"], row["sample"]) for row in rows] == [
        (id_, n) for id_ in ("007", "NA") for n in range(3)
    ]
    assert ([row for row in rows if row["sample"] < 2], len(server.requests)) == (first, 6)


def test_the_summary_says_when_a_vote_means_little(run, server):
    server.respond = lambda _: f"Try {len(server.requests)} gives 7"
    flags = f"{REVIEWS} --vote 3 --max_in_flight 1"
    assert "--vote_on" in run(flags).err
    assert "--vote_on" not in run(rf"{flags} --vote_on '\d+' --overwrite").err
    assert {row["confidence"] for row in read_jsonl("out.jsonl")} == {1}


def test_a_program_that_names_the_package_is_one_job_whatever_is_imported(asked, monkeypatch):
    source = "import beam_vllm\nasync def f(row, ask):\n"
    source += "    return (await ask(beam_vllm.Request(row['Review'] + END))).text\n"
    Path("steps.py").write_text(f"{source}END = '!'")
    assert len(asked("--input reviews.csv --program steps.py:f")) == 2
    monkeypatch.setattr("beam_vllm.new_name", 1, raising=False)
    assert asked("--input reviews.csv --program steps.py:f") == []
    Path("steps.py").write_text(f"{source}END = '?'")
    assert asked("--input reviews.csv --program steps.py:f", status=2) == []
