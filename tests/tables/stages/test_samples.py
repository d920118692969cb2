"""Several answers for each row, with `answers_per_row`."""

import apache_beam as beam
import pandas as pd

import beam_vllm
from beam_vllm import AddAnswers
from tests.http_server import answer
from tests.support import finish, pipeline


def test_a_bad_sample_fails_alone(server, model):
    server.intercept = lambda request: answer(request, "x" if request.body["seed"] == 6 else "1")
    settings = {"regex": r"\d", "answers_per_row": 3, "inference_args": {"seed": 5}}
    frame = beam_vllm.run(pd.DataFrame({"text": ["a"]}, index=["i"]), model(), **settings)
    assert (list(frame.index), list(frame["sample"])) == (["i"] * 3, [0, 1, 2])
    assert list(frame["error_kind"]) == [None, "invalid_output", None]

    p = pipeline()
    run = finish(p, *(p | beam.Create([beam.Row(text="a")]) | AddAnswers(model(), **settings)))
    assert sorted((row.text, row.sample) for row in run.results) == [("a", 0), ("a", 2)]
    assert [failure.example.text for failure in run.failures] == ["a"]


def test_a_programs_samples_have_seeds_of_their_own(handler, server):
    async def program(row, ask):
        return {"said": (await beam_vllm.programs.vote(ask, row["text"], 1)).text}

    rows = [{"id": 0, "text": "sure yes"}]
    beam_vllm.run(rows, handler, program=program, answers_per_row=3, inference_args={"seed": 5})
    seeds = sorted(body["seed"] for body in server.bodies)
    assert (seeds[0], len(set(seeds))) == (5, 3)
