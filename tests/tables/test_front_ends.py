"""`run`, the command, `AddAnswers` and YAML take the same settings and give the same rows."""

import inspect
import json
import math
import re
from pathlib import Path

import apache_beam as beam
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from apache_beam.yaml.yaml_transform import YamlTransform

import beam_vllm
import beam_vllm.yaml
from beam_vllm import AddAnswers, RowError, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.io import ReadRows, WriteRows
from beam_vllm.yaml import Generate
from tests.http_server import answer, error
from tests.support import build_parser, main, pipeline, read_jsonl, write_jsonl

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
def last_word(server, tmp_path, monkeypatch):
    """The model answers with its prompt's last word, and files go into a folder of their own."""
    monkeypatch.chdir(tmp_path)
    server.intercept = reply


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


def test_every_front_end_has_the_same_settings_and_defaults():
    def defaults(function):
        return {name: one.default for name, one in inspect.signature(function).parameters.items()}

    settings = defaults(beam_vllm.AddAnswers)
    del settings["handler"]
    assert {"schema", "regex", "choices", "flatten"} <= settings.keys()
    assert settings.items() <= defaults(beam_vllm.yaml.Generate).items()
    assert settings.items() - defaults(beam_vllm.run).items() == {("all_rows", None)}
    assert defaults(beam_vllm.run).keys() - settings.keys() == {"rows", "handler", "corrections"}
    flags = {flag.removeprefix("--") for flag in build_parser().flag_names}
    assert settings.keys() - flags == {
        "inference_args",
        "gather_seconds",
        "embedder",
        "fallback",
        "questions",
    }


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.usefixtures("last_word")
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


@pytest.mark.usefixtures("last_word")
def test_an_unsure_row_does_not_fail_a_yaml_job(handler, server):
    settings = LABELS | {"prompt": "{text}", "min_confidence": 0.5}
    assert outcomes(by_yaml(server, ROWS[:2], settings)) == outcomes(
        beam_vllm.run(ROWS[:2], handler, **settings)
    )


@pytest.mark.usefixtures("last_word")
def test_outputs_are_written_before_too_many_failures_end_a_pipeline(handler):
    with pytest.raises(Exception, match="1 of 6 rows failed"), pipeline() as p:
        step = AddAnswers(handler, prompt="{text}", max_failure_ratio=0.1)
        answered, failures = p | beam.Create(ROWS) | step
        _ = answered | "Answers" >> WriteRows("out.jsonl")
        _ = failures | "Failures" >> WriteRows("bad.csv")
    assert (len(read_jsonl("out.jsonl")), len(read_jsonl("bad.csv.failed.jsonl"))) == (5, 1)
    with pytest.raises(RowError):
        beam_vllm.run(ROWS, handler, prompt="{text}", max_failure_ratio=0.1)


def test_a_float32_is_sent_as_it_was_typed(handler, command):
    table = pa.table({"x": pa.array([4.7], pa.float32())})
    for rows in (table, table.to_pandas(), pl.from_arrow(table), [{"x": np.float32(4.7)}]):
        answered = beam_vllm.run(rows, handler, prompt="{x}!")
        assert (
            answered[0]["answer"] if isinstance(answered, list) else answered["answer"][0]
        ) == "4.7!"
    pq.write_table(table, "in.parquet")
    assert '"4.7!"' in command([], "--input=in.parquet", "--prompt={x}!", "--limit=1")[1]


_TOKEN = {"token": "a", "logprob": -1.0, "top_logprobs": []}
_TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
# Changes to a reply's choice, and to the reply. Each goes with a chat and with a plain completion.
_REPLIES = {
    "usual": ({}, {}),
    "cut off": ({"finish_reason": "length"}, {}),
    "unknown reason": ({"finish_reason": "eos"}, {}),
    "no reason": ({"finish_reason": None}, {}),
    "no usage": ({}, {"usage": None}),
    "half a usage": ({}, {"usage": {"prompt_tokens": 1}}),
    "logprobs": ({"logprobs": {"content": [_TOKEN], "tokens": ["a"]}}, {}),
    "empty": ({"text": None, "message": {"role": "assistant", "content": None}}, {}),
    "thinks": ({"message": {"role": "assistant", "content": "<think>Hm</think>Yes"}}, {}),
    "reasons": ({"message": {"role": "assistant", "content": "Yes", "reasoning": "Hm"}}, {}),
    "only thinks": ({"message": {"role": "assistant", "content": "<think>Hm"}}, {}),
    "calls": ({"message": {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]}}, {}),
}


@pytest.mark.parametrize("is_chat", [True, False])
@pytest.mark.parametrize("samples", [1, 2])
def test_add_answers_and_generate_write_the_same_columns(server, tmp_path, is_chat, samples):
    def reply(request):
        choice, whole = _REPLIES.get(request.prompt, ({}, {}))
        own = {name: value for name, value in choice.items() if is_chat or name != "message"}
        given = answer(request, "Yes", **own)
        given.body |= {"choices": given.body["choices"] * samples, **whole}
        return given

    def written(name, transform):
        with pipeline() as p:
            outputs = p | beam.Create([{"prompt": prompt} for prompt in _REPLIES]) | transform
            _ = tuple(outputs) | WriteRows(tmp_path / name / "out.jsonl")
        return {row["prompt"]: row for f in (tmp_path / name).iterdir() for row in read_jsonl(f)}

    server.intercept = reply
    kind = VLLMChatModelHandler if is_chat else beam_vllm.VLLMCompletionsModelHandler
    handler = kind("m", engine=Endpoint(server.url, dialect=VLLM()))
    table = written("table", AddAnswers(handler))
    assert (table.keys(), table["usual"]["answer"]) == (_REPLIES.keys(), "Yes")
    results = beam_vllm.Generate(handler, request_fn=lambda row: row["prompt"])
    assert table == written("results", results)
