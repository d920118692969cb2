"""A repair works from the input and the job's own records."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_vllm._io._input import zstd
from tests.cli.models import last_word
from tests.http_server import answer
from tests.support import read_jsonl, saved_text, write_jsonl

JOB = "--input in.jsonl --prompt {text}"
LABELS = f"{JOB} --choices yes no --min_confidence 0.5"
TEXTS = ["sure yes", "unsure no", "hard no", "sure no", "unsure yes"]


@pytest.fixture(autouse=True)
def job(cli, server):
    server.intercept = last_word
    write_rows()


def write_rows(**more):
    write_jsonl("in.jsonl", [{"id": n, "text": text, **more} for n, text in enumerate(TEXTS)])


def column(name, path="out.jsonl"):
    return [row.get(name) for row in read_jsonl(path)]


@pytest.mark.parametrize("runner", ["", "--runner FnApiRunner"])
def test_a_later_plain_run_keeps_a_repair(asked, runner):
    asked(f"{JOB} {runner}", status=3)
    assert asked(f"{JOB} --retry_failed --model large {runner}") == ["hard no"]
    repaired = Path("out.jsonl").read_bytes()
    assert column("answered_by") == ["m", "m", "large", "m", "m"]
    for model in ("m", "large"):
        assert asked(f"{JOB} --model {model} {runner}") == []
        assert Path("out.jsonl").read_bytes() == repaired


@pytest.mark.parametrize("output", ["out.txt", "out.csv --num_shards 2"])
def test_text_and_sharded_outputs_are_repaired(asked, output):
    asked(f"{JOB} --output {output}", status=3)
    shutil.rmtree(f"{output.split()[0]}.checkpoint")
    assert asked(f"{JOB} --output {output} --retry_failed --model large") == ["hard no"]
    if output == "out.txt":
        assert Path(output).read_text().split() == ["yes", "no", "no", "no", "yes"]
    else:
        assert sum(len(pd.read_csv(path)) for path in Path().glob("out-*")) == 5


def test_a_batch_is_repaired(asked):
    bodies = [{"messages": [{"role": "user", "content": text}]} for text in TEXTS]
    lines = [
        {"custom_id": f"r{n}", "url": "/v1/chat/completions", "body": b}
        for n, b in enumerate(bodies)
    ]
    write_jsonl("in.jsonl", lines)
    asked("--input in.jsonl", status=3)
    assert asked("--input in.jsonl --retry_failed --model large") == ["hard no"]
    models = [response["body"]["model"] for response in column("response")]
    assert models == ["m", "m", "large", "m", "m"]


def test_an_edited_output_is_refused_and_the_message_says_what_to_do(asked, refused):
    asked(f"{JOB} --output out.xlsx", status=3)
    book = openpyxl.load_workbook("out.xlsx")
    book.create_sheet("notes")
    book.save("out.xlsx")
    assert "--corrections" in refused(f"{JOB} --output out.xlsx --retry_failed --model large")


def test_a_column_that_left_the_input_leaves_the_output(asked):
    write_rows(secret="x")
    asked(JOB, status=3)
    write_rows()
    assert asked(f"{JOB} --retry_failed --model large") == ["hard no"]
    assert "secret" not in Path("out.jsonl").read_text()


def test_an_estimate_does_not_pass_for_the_deleted_checkpoint(asked, refused):
    asked(JOB, status=3)
    shutil.rmtree("out.jsonl.checkpoint")
    asked(f"{JOB} --estimate 4")
    refused(JOB)


def test_a_format_that_changes_values_changes_no_repair(asked):
    pq.write_table(pa.table({"text": TEXTS, "x": [1.0, 0.1, 1e22, math.nan, 3.0]}), "in.parquet")
    job = "--input in.parquet --prompt '{x} {text}' --output out.tsv"
    asked(job, status=3)
    assert len(asked(f"{job} --retry_failed --model large")) == 1


def test_a_replaced_image_is_asked_again(asked):
    for n in range(len(TEXTS)):
        Path(f"{n}.png").write_bytes(b"\x89PNG old")
    job = f"{JOB} --image {{id}}.png --model large"
    asked(job)
    Path("3.png").write_bytes(b"\x89PNG new")
    (prompt,) = asked(f"{job} --retry_failed")
    assert "sure no" in prompt


def test_a_higher_threshold_makes_kept_rows_unsure(asked):
    asked(f"{LABELS} --all_rows", status=3)
    asked(f"{LABELS} --all_rows --retry_failed --min_confidence 0.9", status=3)
    assert column("error_kind") == ["unsure", "unsure", "invalid_request", "unsure", "unsure"]
    assert column("answer") == ["yes", "no", None, "no", "yes"]


PROGRAM = """
import helper
WORDS = {"ask": "Say"}
def question(text):
    return f"{WORDS['ask']} {helper.POLITE} {text}"
async def program(row, ask):
    return {"said": (await ask(question(row["text"]))).text}
"""


def test_a_constant_that_a_program_reads_makes_another_job(asked, refused, monkeypatch):
    Path("helper.py").write_text("POLITE = 'please'")
    Path("mine.py").write_text(PROGRAM)
    job = "--input in.jsonl --program mine.py:program --model large"
    assert (len(asked(job)), asked(job)) == (5, [])
    Path("mine.py").write_text(PROGRAM + "UNUSED = 1")
    assert asked(job) == []
    Path("mine.py").write_text(PROGRAM.replace("Say", "Shout"))
    refused(job)
    Path("mine.py").write_text(PROGRAM)
    monkeypatch.setattr("helper.POLITE", "now")
    refused(job)


@pytest.mark.parametrize("changed", ["adapter/adapter_model.safetensors", "model/vocab.txt"])
def test_a_models_changed_file_makes_another_job(cli, changed):
    for name in ("model/config.json", "model/vocab.txt", "adapter/adapter_model.safetensors"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("old")
    job = f"{JOB} --model model --adapter adapter --engine tests.cli.recipes:echo --output o.csv"
    assert cli(job).status == 0
    Path(changed).write_text("trained again")
    assert cli(job).status == 2
    assert "from the checkpoint" not in cli(f"{job} --overwrite").err


@pytest.mark.parametrize("flags", ["", "--retry_failed", "--runner FnApiRunner"])
def test_equal_sampled_rows_keep_their_own_answers(asked, server, flags):
    numbers = itertools.count()
    server.intercept = lambda request: answer(request, str(next(numbers)))
    write_jsonl("in.jsonl", [{"id": n // 2, "text": "Tell a joke."} for n in range(20)])
    asked(JOB)
    first = column("answer")
    assert (asked(f"{JOB} {flags}"), column("answer")) == ([], first)


def test_a_failed_file_as_input_loses_its_unsure_answers(asked):
    asked(LABELS, status=3)
    assert column("answer", "out.failed.jsonl") == ["no", None, "yes"]
    asked("--input out.failed.jsonl --prompt {text} --model large --output again.jsonl")
    names = ["id", "text", "answer", "finish_reason", "prompt_tokens", "completion_tokens"]
    assert [list(row) for row in read_jsonl("again.jsonl")] == [names] * 3


def test_what_fresh_replaced_is_gone_and_another_outputs_answers_stay(asked, server):
    server.intercept = lambda _: None
    write_jsonl("other.jsonl", [{"text": "another job"}])
    for folder in ("out.jsonl.checkpoint", "shared"):
        job = f"{JOB} --overwrite" + " --checkpoint_dir shared" * (folder == "shared")
        asked("--input other.jsonl --prompt {text} --output o.jsonl --checkpoint_dir shared")
        write_rows()
        asked(job)
        write_jsonl("in.jsonl", [{"text": "sure yes"}])
        asked(f"{job} --fresh")
        assert ("SURE YES" in saved_text(Path(folder)), "HARD NO" in saved_text(Path(folder))) == (
            True,
            False,
        )
    assert "ANOTHER JOB" in saved_text(Path("shared"))


def test_only_labels_are_counted_as_labels(run, server):
    server.intercept = lambda request: answer(request, '{"n": 4, "note": "x", "mood": "good"}')
    fields = {"n": {"type": "integer"}, "note": {"type": "string"}, "mood": {"enum": ["good"]}}
    err = run(f"{JOB} --schema '{json.dumps({'properties': fields})}'").err
    assert [line.split()[1] for line in err.splitlines() if line.startswith("Labels")] == ["mood:"]


def test_overwrite_ends_a_repair(asked, refused):
    asked(JOB, status=3)
    asked(f"{JOB} --retry_failed --model large")
    refused(f"{JOB} --fresh")
    assert asked(f"{JOB} --overwrite", status=3) == ["hard no"]
    assert column("answered_by") == [None] * 4
    refused(f"{JOB} --model large")


def test_answers_that_only_the_records_have_are_not_paid_for_again(asked):
    job = f"{JOB} --model large"
    asked(job)
    shutil.rmtree("out.jsonl.checkpoint")
    write_jsonl("in.jsonl", [*read_jsonl("in.jsonl"), {"id": 5, "text": "new yes"}])
    assert (asked(f"{job} --retry_failed"), asked(job)) == (["new yes"], [])


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out.xlsx", "out.jsonl"])
def test_a_repair_by_the_previous_release_is_brought_in_once(asked, server, output):
    """That release ran the job, and repaired it with the model "large". Its checkpoint is gone."""
    shutil.copytree(Path(__file__).parents[1] / "data" / "released-repair", ".", dirs_exist_ok=True)
    server.intercept = lambda request: answer(request, '{"n": 2}')
    os.rename(f"{output}.job.json", f".{output}.job.json")
    schema = '{"properties": {"n": {"type": "integer"}, "tags": {"type": "array"}}}'
    job = (
        f"--input in.parquet --prompt {{text}} --schema '{schema}' --model large --output {output}"
    )
    job += " --engine_arg same_as=http://127.0.0.1:18499/v1"
    if output == "out.csv":  # That release could not repair this one, for its whole floats.
        assert asked(f"{job} --retry_failed") == ["hard 2"]
    assert asked(job) == asked(f"{job} --retry_failed") == []
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": pd.read_excel}
    rows = read.get(output[4:], lambda path: pd.read_json(path, lines=True))(output)
    assert (list(rows["n"]), list(rows["answered_by"])) == ([1, 2, 3], ["m", "large", "m"])
    assert list(rows["prompt_tokens"]) == [3, 3, 3]


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out.xlsx", "out.jsonl"])
def test_answers_from_before_the_records_are_brought_in_exactly(asked, output):
    shutil.copytree(Path(__file__).parents[1] / "data" / "released-spaces", ".", dirs_exist_ok=True)
    os.rename(f"{output}.job.json", f".{output}.job.json")
    assert asked(f"{JOB} --schema schema.json --output {output} --retry_failed") == []
    with zstd.open(f".{output}.records.zst") as file:
        answers = [json.loads(line)["answer"]["answer"] for line in list(file)[1:]]
    assert answers == [
        {"code": "", "note": "x", "tags": [" a "]},
        {"code": "    return 1\n", "note": " ", "tags": []},
        {"code": "007", "note": None, "tags": [""]},
    ]
