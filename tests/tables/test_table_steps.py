"""Whole jobs in `run` and `AddAnswers`: confidence, fallback, samples, programs and resume."""

import asyncio
import json
import math
import sys
from typing import TypedDict

import apache_beam as beam
import pandas as pd
import pytest

import beam_vllm
from beam_vllm import AddAnswers, ConfigError, EngineError, Request, VLLMChatModelHandler, programs
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.testing import FakeEngine
from tests.http_server import answer, error
from tests.support import finish, main, pipeline, read_jsonl


@pytest.fixture
def model(server):
    return lambda name="m", **more: VLLMChatModelHandler(
        name, engine=Endpoint(server.url, dialect=VLLM()), **more
    )


def sure_unless_hard(request):
    """The small model is unsure of a hard row. No model takes a bad one."""
    if "bad" in request.prompt or (request.body["model"] == "large" and "odd" in request.prompt):
        return error(400)
    is_unsure = request.body["model"] == "small" and "hard" in request.prompt
    text, logprob = ("no", math.log(0.6)) if is_unsure else ("yes", math.log(0.99))
    token = {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
    return answer(request, text, logprobs={"content": [token]})


def test_an_unsure_row_keeps_its_answer_and_counts_toward_no_limit(server, model):
    server.intercept = sure_unless_hard
    rows = ["easy", *(f"hard {n}" for n in range(110))]
    easy, hard, *_ = beam_vllm.run(
        rows, model("small"), choices=["yes", "no"], min_confidence=0.8, max_failure_ratio=0
    )
    assert (easy["error_kind"], hard["error_kind"], hard["answer"]) == (None, "unsure", "no")
    assert hard["confidence"] == pytest.approx(0.6)


def test_a_fallback_gets_the_failed_and_unsure_rows(server, model):
    server.intercept = sure_unless_hard
    rows = beam_vllm.run(
        ["easy", "hard", "hard odd", "bad"],
        model("small"),
        choices=["yes", "no"],
        min_confidence=0.8,
        fallback=model("large"),
    )
    assert [(row["answer"], row["answered_by"], row["error_kind"]) for row in rows] == [
        ("yes", "small", None),
        ("yes", "large", None),
        ("no", "small", "unsure"),
        (None, None, "invalid_request"),
    ]
    assert [body["model"] for body in server.bodies] == ["small"] * 4 + ["large"] * 3


def test_the_commands_fallback_resumes_and_sums_up_each_model(
    server, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("easy\nhard\nhard odd\n")
    server.intercept = sure_unless_hard
    flags = f"run --input in.txt --output out.jsonl --engine {server.url} --engine_arg dialect=vllm"
    flags += " --choices yes no --model small --min_confidence 0.8 --fallback_model large"
    assert [main(flags.split()), main(flags.split()), len(server.requests)] == [3, 3, 6]
    assert [row["answered_by"] for row in read_jsonl("out.jsonl")] == ["small", "large"]
    (unsure,) = read_jsonl("out.failed.jsonl")
    assert (unsure["error_kind"], unsure["answer"]) == ("unsure", "no")
    assert "large: 1 of 2 rows answered" in capsys.readouterr().err


def test_answer_column_names_each_pass(server, model):
    server.intercept = sure_unless_hard
    frame = pd.DataFrame({"text": ["easy"]})
    for name in ("topic", "mood"):
        frame = beam_vllm.run(
            frame,
            model(),
            prompt="{text}",
            choices=["yes", "no"],
            confidence=True,
            answer_column=name,
        )
    assert {"topic", "topic_confidence", "mood", "mood_prompt_tokens", "mood_error"} <= {*frame}
    assert not any(name.endswith("_2") for name in frame)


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


def test_a_piece_that_is_cut_off_is_never_joined():
    def respond(prompt):
        return "joined" if "in order" in prompt else "word " * 40

    def ask(**settings):
        handler = VLLMChatModelHandler(
            "m", None, {"max-model-len": 220}, engine=FakeEngine(respond)
        )
        return beam_vllm.run(
            ["Some words. " * 120], handler, too_long="split", inference_args=settings
        )[0]

    cut = ask(max_tokens=10)
    assert (cut["error_kind"], "max_tokens" in cut["error"]) == ("invalid_output", True)
    assert ask(max_tokens=41)["answer"] == "joined"


def test_run_resumes_an_unfinished_call_and_forgets_a_finished_one(server, model):
    rows, handler = list("abc"), model(max_in_flight=1)
    server.intercept = lambda request: error(401) if request.prompt == "c" else None
    with pytest.raises(EngineError):
        beam_vllm.run(rows, handler)
    server.intercept = lambda _: None
    for others, asked in ((["x"], "x"), (rows, "c"), (rows, "abc")):
        server.requests.clear()
        assert [row["answer"] for row in beam_vllm.run(others, handler)] == [
            r.upper() for r in others
        ]
        assert "".join(request.prompt for request in server.requests) == asked


def test_retrained_weights_get_no_saved_answer(tmp_path):
    (weights := tmp_path / "model" / "model.safetensors").parent.mkdir()

    def ask(answer_now):
        handler = VLLMChatModelHandler(weights.parent, engine=FakeEngine(lambda _: answer_now))
        return beam_vllm.run(["a"], handler, checkpoint_dir=tmp_path / "saved")[0]["answer"]

    weights.write_bytes(b"first")
    assert [ask("old"), ask("not asked")] == ["old", "old"]
    weights.write_bytes(b"other")
    assert ask("new") == "new"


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


def test_a_fallback_by_name_has_the_handlers_engine_flags_and_system_prompt():
    def respond(prompt, body):
        if body["model"] == "alias":
            raise ValueError("too hard")
        return f"{body['model']}: {body['messages'][0]['content']} " + "word " * 99

    flags = {"max-model-len": 9, "served-model-name": "alias"}
    small = VLLMChatModelHandler(
        "small", None, flags, engine=FakeEngine(respond), system_prompt="Be brief."
    )
    (row,) = beam_vllm.run(["a"], small, fallback="large")
    assert (row["answer"], row["answered_by"]) == ("large: Be brief. word word word", "large")


@pytest.mark.parametrize("dtype", [object, "category", "string"])
def test_labels_may_be_an_array(dtype):
    labels = pd.Series(["yes", "no", "yes"], dtype=dtype).unique()
    where = {"model_name": "m", "engine": FakeEngine(lambda _: "no")}
    chat, classify = VLLMChatModelHandler(**where), beam_vllm.VLLMClassifyModelHandler(**where)
    for row, handler, keywords in [
        ("a", classify, {"choices": labels}),
        ("a", classify, {"inference_args": {"choices": labels}}),
        ("a", chat, {"choices": labels, "thinking": True}),
        (Request("a", choices=labels), chat, {}),
        (Request("a", choices=labels), classify, {}),
    ]:
        assert beam_vllm.run([row], handler, **keywords)[0]["answer"] == "no"
