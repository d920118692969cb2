"""Programs in a table job: the user's own, and the vote."""

import asyncio
import itertools
import json
import sys
from typing import TypedDict

import pandas as pd
import pytest

import beam_vllm
from beam_vllm import AddAnswers, ConfigError, Request, programs
from tests.http_server import answer


def test_a_programs_keys_become_columns(model):
    async def shout(row, ask):
        text = (await ask(row["text"])).text
        return {"loud": text, "length": len(text)}

    frame = beam_vllm.run(pd.DataFrame({"text": ["ab", "too long"]}), model(), program=shout)
    assert (frame["loud"][0], frame["length"].dtype, frame["length"][0]) == ("AB", "Int64", 2)
    assert list(frame["error_kind"]) == [None, "invalid_request"]
    with pytest.raises(ConfigError, match="prompt has no effect"):
        beam_vllm.run(["a"], model(), program=shout, prompt="{prompt}")


@pytest.mark.parametrize("where", ["task", "thread"])
def test_an_exit_in_a_programs_child_fails_that_row_alone(model, where):
    async def leave():
        sys.exit(1)

    async def program(row, ask):
        if row["prompt"] == "exit":
            await asyncio.gather(leave() if where == "task" else asyncio.to_thread(sys.exit, 1))
        return (await ask(row["prompt"])).text

    rows = beam_vllm.run(["a", "exit", "b"], model(), program=program)
    assert [row["answer"] or row["error_kind"] for row in rows] == ["A", "program_error", "B"]


@pytest.mark.parametrize("result", [{"label": "yes"}, {"confidence": None}, "yes"], ids=str)
def test_a_program_that_gives_no_confidence_is_paid_for_one_row(server, model, result):
    async def program(row, ask):
        await ask(row["prompt"])
        return result

    with pytest.raises(ConfigError, match=r"min_confidence.*program"):
        beam_vllm.run([f"row {n}" for n in range(50)], model(), program=program, min_confidence=0.5)
    assert len(server.requests) == 1


def test_a_program_whose_annotation_has_no_confidence_is_refused_at_once(model):
    async def program(row, ask) -> TypedDict("Result", {"label": str}): ...

    with pytest.raises(ConfigError, match=r"min_confidence.*program"):
        AddAnswers(model(), program=program, min_confidence=0.5)


@pytest.mark.parametrize("flatten", [True, False])
def test_a_programs_own_confidence_decides_which_rows_are_unsure(model, flatten):
    async def program(row, ask):
        return {"confidence": float((await ask(row["prompt"])).text)}

    keywords = {"program": program, "min_confidence": 0.5, "flatten": flatten}
    rows = beam_vllm.run(["0.9", "0", "0.6"], model(), **keywords)
    assert [row["error_kind"] for row in rows] == [None, "unsure", None]


def test_a_vote_has_a_confidence_and_reuses_a_plain_runs_answer(handler, server, tmp_path):
    replies = iter("abaa")
    server.respond = lambda _: next(replies)
    beam_vllm.run(["?"], handler, checkpoint_dir=tmp_path)
    for _ in range(2):
        (row,) = beam_vllm.run(["?"], handler, checkpoint_dir=tmp_path, vote=5)
        assert (row["answer"], row["confidence"], row["completion_tokens"]) == ("a", 0.75, 8)
    assert len(server.bodies) == 4


def test_a_vote_counts_every_sample_drawn(server, model):
    server.intercept = lambda request: answer(request, "1" if request.body["seed"] == 2 else "x")
    (row,) = beam_vllm.run(["a"], model(), regex=r"\d", vote=5, inference_args={"seed": 0})
    assert (row["answer"], row["confidence"]) == ("1", 0.2)


def test_a_vote_on_one_field(server, model):
    server.intercept = lambda r: answer(r, json.dumps({"why": str(r.body["seed"]), "n": 7}))
    schema = {"type": "object", "properties": {"why": {"type": "string"}, "n": {"type": "integer"}}}
    (row,) = beam_vllm.run(
        ["a"], model(), schema=schema, vote=5, vote_on="n", inference_args={"seed": 0}
    )
    assert (row["n"], row["confidence"], len(server.requests)) == (7, 1, 3)


def test_a_column_holds_the_part_that_won_a_vote(handler, server):
    numbers = itertools.count()
    server.intercept = lambda request: answer(request, f"Try {next(numbers)} gives 42")
    (row,) = beam_vllm.run(["a"], handler, vote=3, vote_on=r"\d+")
    assert (row["vote"], row["confidence"]) == ("42", 1)


def test_a_vote_in_a_program_makes_sure_that_its_samples_differ(server, model):
    def voting(**params):
        async def program(row, ask):
            return (await programs.vote(lambda r: ask(r), Request("a", **params), 3)).text

        return program

    for params in ({"temperature": 0}, {"top_k": 1}, {"extra_body": {"top_k": 1}}):
        with pytest.raises(ConfigError, match="samples that differ"):
            beam_vllm.run(["a"], model(), program=voting(**params))
    beam_vllm.run(["a"], model(), program=voting(), inference_args={"seed": 4})
    assert sorted(body["seed"] for body in server.bodies) == [4, 5]
