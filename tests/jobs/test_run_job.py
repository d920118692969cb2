"""`run_job`: the command as a function, which also takes a table in memory."""

import datetime
import os
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_vllm import ConfigError, EngineError, RowError, run_job
from beam_vllm.testing import FakeEngine
from tests.cli.models import last_word
from tests.http_server import error
from tests.support import read_jsonl, write_jsonl

TEXTS = ["say yes", "unsure no", "hard yes", "say no"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LABELS = {"prompt": "{text}", "choices": ["yes", "no"]}


def many(count):
    return pd.DataFrame({"text": [f"row {n} yes" for n in range(count)]}, index=range(7, count + 7))


def test_the_report_has_the_counts_and_prints_as_the_summary(engine, capsys):
    write_jsonl("in.jsonl", ROWS)
    report = run_job(input="in.jsonl", output="out.jsonl", min_confidence=0.5, **engine, **LABELS)
    assert (report.answered, report.unsure, report.failed) == (2, 1, 1)
    assert (report.failures, report.labels) == (
        {"invalid_request": 1},
        {"answer": {"yes": 1, "no": 1}},
    )
    assert (report.files, report.failed_file) == (["out.jsonl"], "out.failed.jsonl")
    assert (report.prompt_tokens, report.completion_tokens, report.table) == (9, 6, None)
    assert "2 answered, 1 unsure, 1 failed" in str(report)
    assert "retry_failed=True" in str(report) and "--" not in str(report)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_dataframe_comes_back_with_its_answers(frame, engine):
    table = run_job(input=frame(ROWS), fallback_model="large", **engine, **LABELS).table
    assert isinstance(table, frame)
    assert list(table["answer"]) == ["yes", "no", "yes", "no"]
    assert list(table["answered_by"]) == ["m", "m", "large", "m"]
    assert os.listdir() == []


def test_a_dataframes_sample_keeps_its_index_and_is_a_files_sample(engine):
    frame, keys = many(50), engine | {"sample": 5, "sample_seed": 1, "prompt": "{text}"}
    table = run_job(input=frame, answers_per_row=2, **keys).table
    assert len(table) == 10 and table["text"].tolist() == frame["text"][table.index].tolist()
    frame.to_csv("in.csv", index=False)
    from_file = run_job(input="in.csv", **keys).table
    assert [row["text"] for row in from_file] == table["text"].tolist()[::2]
    assert run_job(input=frame, limit=2, **engine).table.index.tolist() == [7, 8]


def test_a_dataframe_has_a_preview_and_an_estimate(engine, server):
    shown = run_job(input=many(9), prompt="Say {text}", preview=2)
    assert str(shown) == "--- row 1\n[user] Say row 0 yes\n--- row 2\n[user] Say row 1 yes"
    report = run_job(input=many(200), estimate=20, price_per_hour=2, **engine)
    rows, read, written, seconds, cost = report.estimate
    assert (rows, round(read.value), round(written.value), len(server.requests)) == (
        200,
        600,
        400,
        20,
    )
    assert cost.high == pytest.approx(seconds.high * 2 / 3600)
    assert "Prompt tokens:  600" in str(report)


@pytest.mark.parametrize("beam", [{}, {"runner": "FnApiRunner"}])
def test_a_dataframe_goes_to_an_output_that_resumes_and_keeps_corrections(beam, engine, server):
    keys = engine | LABELS | beam | {"input": pd.DataFrame(ROWS), "output": "out.jsonl"}
    run_job(corrections=pd.DataFrame([{"id": 2, "answer": "no"}]), **keys)
    assert run_job(**keys).answered == 4
    assert [row["answer"] for row in read_jsonl("out.jsonl")] == ["yes", "no", "no", "no"]
    assert len(server.requests) == 3
    with pytest.raises(ConfigError, match="overwrite=True"):
        run_job(**keys | {"input": pd.DataFrame(ROWS).assign(text="other yes")})


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow"])
def test_an_output_has_a_tables_types_and_its_named_index(kind, engine):
    columns = {"id": pa.array([5], pa.int32()), "text": ["say yes"], "scores": [[1.5, 2.0]]}
    table = pa.table(columns | {"at": [datetime.datetime(2026, 1, 2, 3, 4)]})
    given = {"pandas": table.to_pandas().set_index("id"), "polars": pl.from_arrow(table)}
    run_job(input=given.get(kind, table), output="out.parquet", prompt="{text}", **engine)
    written = pq.read_table("out.parquet")
    assert written.select(table.column_names).to_pylist() == table.to_pylist()
    assert written["id"].type == pa.int32()


def test_paths_may_be_objects(engine):
    write_jsonl("in.jsonl", [{"text": "say 7"}])
    Path("schema.json").write_text('{"type": "integer"}')
    keys = {"input": Path().glob("*.jsonl"), "schema": Path("schema.json"), "show_form": False}
    assert run_job(limit=1, **keys, **engine).table[0]["answer"] == 7
    with pytest.raises(ConfigError, match="input="):
        run_job(pd.DataFrame(ROWS), **engine)


def test_an_interrupted_dataframe_resumes(engine, server):
    server.intercept = lambda one: error(401) if "row 30" in one.prompt else last_word(one)
    with pytest.raises(EngineError):
        run_job(input=many(40), max_in_flight=1, **engine)
    server.intercept = last_word
    server.requests.clear()
    assert run_job(input=many(40), max_in_flight=1, **engine).answered == 40
    assert min(int(request.prompt.split()[1]) for request in server.requests) == 30


def test_too_many_failures_raise_with_the_report_once_the_output_is_written(engine):
    with pytest.raises(RowError, match=r"max_failure_ratio=0\.1") as caught:
        run_job(input=ROWS, output="out.jsonl", max_failure_ratio=0.1, **engine, **LABELS)
    assert caught.value.result.answered == len(read_jsonl("out.jsonl")) == 3


def test_an_engine_may_be_an_object():
    assert (
        run_job(input=[{"text": "Hi"}], model="m", engine=FakeEngine()).table[0]["answer"] == "Hi"
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"promt": "{text}"}, "'promt'. Did you mean prompt"),
        ({"vote": "three"}, "vote: 'three' is not a whole number"),
        ({"limit": True}, "limit: True is not a whole number"),
        ({"task": "embed"}, 'choices has no effect with task="embed"'),
        ({"chat": False, "system": "Hi"}, "system has no effect with chat=False"),
        ({"input": "in.txt"}, "output is missing"),
        ({"input": pd.DataFrame()}, "no rows in input"),
        ({"input": 5}, "input must be"),
        ({"engine": 5}, "engine must be"),
        ({"param": {"n": 1}, "inference_args": {"n": 2}}, "same setting"),
    ],
)
def test_a_mistake_is_named_as_its_keyword(keys, message, engine):
    Path("in.txt").write_text("Hi")
    with pytest.raises(ConfigError, match=message):
        run_job(**engine | LABELS | {"input": ROWS} | keys)
