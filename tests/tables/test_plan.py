"""Both runners take whatever stages a plan has, and an estimate is the same plan on a sample."""

import dataclasses
import re

import pytest

from beam_vllm import AddAnswers, RowError, run_job
from beam_vllm._jobs import run_job as module
from beam_vllm.io import ReadRows, WriteRows
from beam_vllm.testing import FakeEngine
from tests.cli.models import last_word
from tests.http_server import error
from tests.support import code_blocks, pipeline, read_jsonl, write_jsonl

RUNNERS = [{}, {"runner": "FnApiRunner"}]


@pytest.fixture
def job(server, tmp_path, monkeypatch):
    """Runs a job on some texts, and gives its report."""
    monkeypatch.chdir(tmp_path)
    server.intercept = last_word

    def job(texts, **keys):
        write_jsonl("in.jsonl", [{"id": n, "text": text} for n, text in enumerate(texts)])
        engine = {"model": "m", "engine": server.url, "engine_arg": {"dialect": "vllm"}}
        return run_job(input="in.jsonl", output="out.jsonl", prompt="{text}", **engine, **keys)

    return job


def models_asked(server):
    return [body["model"] for body in server.bodies]


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_manuals_new_stage_needs_only_its_line_in_the_plan(runner, job, server, monkeypatch):
    exec(code_blocks("docs/inside/architecture.md", "python")[0], found := {})
    build_plan = module.build_plan

    def with_the_line(*arguments, **keywords):
        plan = build_plan(*arguments, **keywords)
        place = [stage.name for stage in plan.stages].index("model")
        stages = (*plan.stages[:place], found["SkipShort"](plan.questions[0]), *plan.stages[place:])
        return dataclasses.replace(plan, stages=stages)

    monkeypatch.setattr(module, "build_plan", with_the_line)
    texts = ["please say yes", "hm", "this is hard no", "hm hm"]
    job(texts, fallback_model="large", corrections=[{"id": 3, "answer": "mine"}], **runner)
    assert [(row["answer"], row["answered_by"]) for row in read_jsonl("out.jsonl")] == [
        ("yes", "m"),
        ("too short", "short"),
        ("no", "large"),
        ("mine", "corrections"),
    ]
    assert len(server.requests) == 3


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_model_is_counted_apart(runner, job):
    texts = ["say yes", "unsure no", "hard yes"]
    keys = {"choices": ["yes", "no"], "min_confidence": 0.5, "fallback_model": "large"}
    report = job(texts, **keys, **runner)
    assert (report.answered, report.unsure, report.failed) == (3, 0, 0)
    assert "m: 1 of 3 rows answered" in str(report)
    assert "large: 2 of 2 rows answered" in str(report)


@pytest.mark.parametrize("runner", RUNNERS)
def test_models_on_one_machine_take_turns(runner, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"{n} ONCE E400" if n % 2 else f"row {n}"} for n in range(600)]
    keys = {"model": "m", "fallback_model": "large", "engine": FakeEngine(script)}
    assert run_job(input=rows, output="out.jsonl", **keys, **runner).answered == 600
    asked = [entry["body"]["model"] for entry in script.log() if entry["prompt"] != "Hello"]
    assert asked == ["m"] * 600 + ["large"] * 300


def test_a_job_stops_only_if_its_last_model_fails_the_first_rows_too(job, server):
    texts = [f"hard {n} yes" for n in range(150)]
    assert job(texts, fallback_model="large").answered == 150
    server.intercept = lambda request: None if request.is_probe else error(400)
    with pytest.raises(RowError, match="first 100 rows"):
        job(texts, fallback_model="large", fresh=True)


def test_an_estimate_leaves_out_corrected_rows(job, server):
    texts = [f"row {n} yes" for n in range(40)]
    corrections = [{"id": n, "answer": "no"} for n in range(30)]
    report = job(texts, estimate=40, corrections=corrections)
    assert (round(report.estimate.prompt_tokens.value), len(server.requests)) == (30, 10)

    job(texts, corrections=corrections)
    assert round(job(texts, estimate=40).estimate.prompt_tokens.value) == 30
    assert len(server.requests) == 10


def test_an_estimate_includes_the_fallback_and_the_real_run_reuses_both(job, server):
    texts = [f"{'unsure' if n % 4 == 0 else 'sure'} {n} yes" for n in range(40)]
    keys = {"choices": ["yes", "no"], "min_confidence": 0.5, "fallback_model": "large"}
    report = job(texts, estimate=40, **keys)
    assert models_asked(server) == ["m"] * 40 + ["large"] * 10
    assert round(report.estimate.prompt_tokens.value) == 3 * 50
    assert re.search(r"\n +large: \d", report.text) and "Unsure" not in report.text
    assert job(texts, **keys).answered == 40 and len(server.requests) == 50


def test_a_row_carries_nothing_of_one_job_into_the_next(handler, server, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])
    seeded = {"prompt": "{text}", "inference_args": {"seed": 5}}
    with pipeline() as p:
        rows, _ = p | ReadRows(tmp_path / "in.jsonl")
        rows, _ = rows | "First" >> AddAnswers(handler, answers_per_row=2, **seeded)
        rows, _ = rows | "Second" >> AddAnswers(handler, answer_column="b", system="B", **seeded)
        _ = rows | WriteRows(tmp_path / "out.jsonl")
    assert not any("b_sample" in row for row in read_jsonl(tmp_path / "out.jsonl"))
    assert {body["seed"] for body in server.bodies if len(body["messages"]) == 2} == {5}
