"""Rows that a model fails or is unsure of: the fallback, and the limits on failures."""

import json

import pytest

import beam_vllm
from beam_vllm import RowError, VLLMChatModelHandler
from beam_vllm.testing import FakeEngine
from tests.support import main, read_jsonl
from tests.tables.shared import sure_unless_hard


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


def test_too_many_failures_raise(handler):
    with pytest.raises(beam_vllm.RowError, match="1 of 2 rows failed"):
        beam_vllm.run(["a", None], handler, max_failure_ratio=0.4)
    assert len(beam_vllm.run(["a", None], handler, max_failure_ratio=0.5)) == 2
    with pytest.raises(beam_vllm.RowError, match="first 100 rows all failed"):
        beam_vllm.run([None] * 100, handler)


def test_runs_failure_limit_keeps_the_answers(handler):
    with pytest.raises(RowError) as caught:
        beam_vllm.run(["a", ""], handler, max_failure_ratio=0.4)
    assert [row["answer"] for row in caught.value.result] == ["a", None]


@pytest.mark.parametrize("way", ["--output=out.jsonl", "--limit=2"])
def test_the_command_delivers_its_answers_before_the_failure_limit_fails_it(command, way):
    status, out, err = command([{"prompt": "a"}, {"prompt": ""}], way, "--max_failure_ratio=0.4")
    first = json.loads(out.splitlines()[0]) if out else read_jsonl("out.jsonl")[0]
    assert (status, first["answer"], "1 of 2 rows failed" in err) == (1, "a", True)
