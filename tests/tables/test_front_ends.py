"""One set of tables and settings goes through every front end, and all give the same rows."""

import itertools
import json
import math
import re
from pathlib import Path

import apache_beam as beam
import pytest
import yaml
from apache_beam.yaml.yaml_transform import YamlTransform

import beam_vllm
from beam_vllm import AddAnswers, RowError, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.io import ReadRows, WriteRows
from beam_vllm.yaml import Generate
from tests.http_server import answer, error
from tests.support import main, pipeline, read_jsonl, write_jsonl

TEXTS = ["sure yes", "unsure no", "too long", "sure no", "invalid", "unsure yes"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
SCHEMA = {
    "type": "object",
    "properties": {"word": {"enum": ["yes", "no"]}, "n": {"type": "integer", "default": 7}},
    "required": ["word"],
}
LABELS = {"choices": ["yes", "no"]}
JOBS = {
    "text": (ROWS, {}),
    "unsure labels": (ROWS, LABELS | {"min_confidence": 0.5}),
    "unsure records": (ROWS, {"schema": SCHEMA, "min_confidence": 0.5}),
    "a name of the user's": (ROWS, LABELS | {"answer_column": "mood", "confidence": True}),
    "an input with our names": ([row | {"answer": "a", "error": "b"} for row in ROWS], LABELS),
    "samples": (ROWS, {"regex": "yes|no", "answers_per_row": 2}),
    "a vote on a part": (ROWS, {"vote": 3, "vote_on": "^."}),
}


def reply(request):
    if "too long" in request.prompt:
        return error(400, "The prompt is too long.")
    word = request.prompt.split()[-1]
    text = json.dumps({"word": word}) if "JSON" in str(request.body["messages"]) else word
    scored = [{"token": text, "logprob": math.log(0.25 if "unsure" in request.prompt else 0.75)}]
    logprobs = {"content": scored} if request.body.get("logprobs") else None
    return answer(request, text, logprobs=logprobs)


@pytest.fixture
def handler(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.intercept = reply
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


def outcomes(rows):
    """Each row's status and its other cells. A front end may leave out the empty ones."""
    found = []
    for row in rows:
        kind = next((cell for name, cell in row.items() if name.endswith("error_kind")), None)
        about_errors = r"(mood_)?error_kind|(mood_)?error(_2)?|source_file|source_line|raw"
        cells = {
            name: cell
            for name, cell in row.items()
            if cell is not None and (cell == "b" or not re.fullmatch(about_errors, name))
        }
        found.append((kind or "answered", cells))
    return sorted(found, key=lambda one: json.dumps(one, sort_keys=True))


def written(name="out"):
    failed = Path(f"{name}.failed.jsonl")
    return read_jsonl(f"{name}.jsonl") + (read_jsonl(failed) if failed.exists() else [])


def by_command(server, settings, *more):
    flags = (
        f"run --model m --engine {server.url} --engine_arg dialect=vllm --input in.jsonl".split()
    )
    for name, value in settings.items():
        words = value if isinstance(value, list) else [value] * (value is not True)
        flags += [f"--{name}", *(w if isinstance(w, str) else json.dumps(w) for w in words)]
    assert main([*flags, "--output", "out.jsonl", "--overwrite", "--fresh", *more]) == 3


def by_yaml(server, rows, settings):
    config = {"model": "m", "engine": server.url, "engine_args": {"dialect": "vllm"}} | settings
    steps = [
        {"type": "Create", "config": {"elements": rows}},
        {"type": "Generate", "input": "Create", "config": config},
    ]
    outputs = {"rows": "Generate"}
    if "error_handling" in settings:
        outputs["errors"] = "Generate.failed"
    spec = yaml.safe_dump(
        {"type": "composite", "transforms": steps, "output": outputs}, sort_keys=False
    )
    with pipeline() as p:
        made = p | YamlTransform(spec, {"Generate": Generate})
        made = made if isinstance(made, dict) else {"rows": made}
        tables = [made["rows"] | "Shuffle" >> beam.Reshuffle() | beam.Map(lambda r: r._asdict())]
        if "errors" in made:
            errors = made["errors"] | "ShuffleErrors" >> beam.Reshuffle()
            tables.append(
                errors
                | beam.Map(lambda e: e.element._asdict() | {"error_kind": e.msg.split(":")[0]})
            )
        _ = tuple(tables) | WriteRows("yaml.jsonl")
    return read_jsonl("yaml.jsonl")


@pytest.mark.parametrize("name", JOBS)
def test_all_front_ends_give_the_same_columns_values_and_statuses(name, handler, server):
    rows, settings = JOBS[name]
    settings = settings | {"prompt": "{text}"}
    write_jsonl("in.jsonl", rows)
    from_run = beam_vllm.run(rows, handler, **settings)
    expected = outcomes(from_run)
    assert {"answered", "invalid_request"} <= {status for status, _ in expected}
    assert ("unsure" in dict(expected)) == ("min_confidence" in settings)

    for runner in ([], ["--runner", "FnApiRunner"]):
        by_command(server, settings, *runner)
        assert outcomes(written()) == expected
        by_command(server, settings, *runner, "--all_rows")
        in_place = read_jsonl("out.jsonl")
        assert [list(row) for row in in_place] == [list(row) for row in from_run]
        assert outcomes(in_place) == expected

    with pipeline() as p:
        read, _ = p | ReadRows("in.jsonl")
        _ = read | AddAnswers(handler, **settings) | WriteRows("beam.jsonl")
    assert outcomes(written("beam")) == expected

    from_yaml = by_yaml(server, rows, settings | {"error_handling": {"output": "failed"}})
    # Beam's form of an error has room only for the input's row, unless rows may be unsure.
    without_sample = [
        (status, {k: v for k, v in cells.items() if k != "sample" or status == "answered"})
        for status, cells in expected
    ]
    assert outcomes(from_yaml) == outcomes({"error_kind": s} | c for s, c in without_sample)


def test_an_unsure_row_does_not_fail_a_yaml_job(handler, server):
    settings = LABELS | {"prompt": "{text}", "min_confidence": 0.5}
    assert outcomes(by_yaml(server, ROWS[:2], settings)) == outcomes(
        beam_vllm.run(ROWS[:2], handler, **settings)
    )


def test_outputs_are_written_before_too_many_failures_end_a_pipeline(handler):
    with pytest.raises(Exception, match="1 of 6 rows failed"), pipeline() as p:
        step = AddAnswers(handler, prompt="{text}", max_failure_ratio=0.1)
        answered, failures = p | beam.Create(ROWS) | step
        _ = answered | "Answers" >> WriteRows("out.jsonl")
        _ = failures | "Failures" >> WriteRows("bad.csv")
    assert (len(read_jsonl("out.jsonl")), len(read_jsonl("bad.csv.failed.jsonl"))) == (5, 1)
    with pytest.raises(RowError):
        beam_vllm.run(ROWS, handler, prompt="{text}", max_failure_ratio=0.1)


def test_our_column_has_one_name_though_only_some_dicts_have_it(handler):
    rows = [{"text": "sure yes"}, {"text": "sure no", "answer": "mine"}]
    with pipeline() as p:
        answered, _ = p | beam.Create(rows) | AddAnswers(handler, prompt="{text}")
        _ = answered | beam.Map(dict) | WriteRows("out.jsonl")
    got = {row["answer_2"]: row.get("answer") for row in read_jsonl("out.jsonl")}
    assert got == {"yes": None, "no": "mine"}


def test_a_programs_samples_have_seeds_of_their_own(handler, server):
    async def program(row, ask):
        return {"said": (await beam_vllm.programs.vote(ask, row["text"], 1)).text}

    beam_vllm.run(ROWS[:1], handler, program=program, answers_per_row=3, inference_args={"seed": 5})
    seeds = sorted(body["seed"] for body in server.bodies)
    assert (seeds[0], len(set(seeds))) == (5, 3)


def test_a_column_holds_the_part_that_won_a_vote(handler, server):
    numbers = itertools.count()
    server.intercept = lambda request: answer(request, f"Try {next(numbers)} gives 42")
    (row,) = beam_vllm.run(["a"], handler, vote=3, vote_on=r"\d+")
    assert (row["vote"], row["confidence"]) == ("42", 1)


def test_equal_sampled_rows_each_get_their_own_saved_answer(handler, server):
    numbers = itertools.count()
    server.intercept = lambda request: answer(request, str(next(numbers)))

    def answers(rows, **settings):
        done = beam_vllm.run(rows, handler, prompt="{text}", checkpoint_dir="saved", **settings)
        return [(row["id"], row["answer"]) for row in done]

    for settings in ({}, {"reask": 1, "system": "Again."}):
        rows = [{"id": n // 2, "text": "Tell a joke."} for n in range(12)]
        first = answers(rows, **settings)
        assert answers(rows, **settings) == first
        moved = answers([{"id": 99, "text": "Tell a joke."}, *reversed(rows)], **settings)
        assert sorted(moved[1:]) == sorted(first)
