"""The table that comes out, and the work that the engine is spared."""

import base64
import datetime
import itertools
import json
import pathlib
import random
import re
import shlex
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import read_jsonl, write_jsonl


def test_a_schemas_fields_are_typed_columns_unless_flatten_is_off(run, server):
    server.respond = lambda _: '{"tags": ["a"], "place": {"city": "Lima"}}'
    fields = {
        "tags": {"type": "array", "items": {"enum": ["a"]}},
        "year": {"type": ["integer", "null"]},
        "place": {"$ref": "#/$defs/p"},
    }
    schema = {"properties": fields, "$defs": {"p": {"properties": {"city": {"type": "string"}}}}}
    flags = (
        f"--input reviews.csv --prompt {{id}} --output out.parquet --schema "
        f"{shlex.quote(json.dumps(schema))}"
    )
    assert run(f"{flags} --no_flatten").status == 0
    assert pq.read_schema("out.parquet").field("answer").type == pa.string()
    assert run(flags).status == 0
    table = pq.read_table("out.parquet", columns=["tags", "year", "place.city"])
    assert table.schema.types == [pa.list_(pa.string()), pa.int64(), pa.string()]
    assert table.to_pylist()[0] == {"tags": ["a"], "year": None, "place.city": "Lima"}


@pytest.mark.parametrize(
    "ref",
    [
        "#/properties/x/anyOf/0",
        "#/$defs/a~1b",
        "#/$defs/Count%3CT%3E",
        "#count",
        "urn:example:order#/properties/x/anyOf/0",
    ],
)
def test_a_field_has_the_type_that_its_ref_points_at(run, server, ref):
    server.respond = lambda _: '{"x": null, "y": 3}'
    whole = {"type": "integer"}
    schema = {
        "$id": "urn:example:order",
        "properties": {"x": {"anyOf": [whole, {"type": "null"}]}, "y": {"$ref": ref}},
        "$defs": {"a/b": whole, "Count<T>": whole, "named": whole | {"$anchor": "count"}},
    }
    flags = "--input reviews.csv --prompt {id} --output out.parquet --schema"
    assert run(f"{flags} {shlex.quote(json.dumps(schema))}").status == 0
    assert pq.read_table("out.parquet")["y"].equals(pa.chunked_array([[3, 3]]))
    assert "- y (integer)" in server.requests[0].body["messages"][-1]["content"]


def test_shards_that_differ_keep_their_types(run):
    day = datetime.datetime(2024, 2, 1)
    pq.write_table(pa.table({"prompt": ["a"], "tags": [[]], "at": [None]}), "0.parquet")
    pq.write_table(
        pa.table({"prompt": ["b"], "tags": [["x"]], "at": [day], "more": [[1]]}), "1.parquet"
    )
    assert run("--input 0.parquet 1.parquet --output out.parquet").status == 0
    table = pq.read_table("out.parquet", columns=["tags", "at", "more"])
    assert table.to_pydict() == {"tags": [[], ["x"]], "at": [None, day], "more": [None, [1]]}


def test_no_cell_or_header_becomes_a_formula_unless_the_guard_is_off(run):
    write_jsonl("in.jsonl", [{"=h": "=1+1", "prompt": "@SUM(1)", "change": "-5", "small": -1e-9}])
    run("--input in.jsonl --output out.csv")
    header, row = pathlib.Path("out.csv").read_text("utf-8-sig").splitlines()
    assert (header[:4], row) == ("'=h,", "'=1+1,'@SUM(1),-5,-1e-09,'@SUM(1),stop,3,2")
    run("--input in.jsonl --output out.csv --no_formula_guard")
    assert "'" not in pathlib.Path("out.csv").read_text()


def test_nan_beside_a_huge_integer_is_still_json(run):
    write_jsonl("in.jsonl", [{"prompt": "a", "id": 2**70, "score": float("nan")}])
    run("--input in.jsonl")
    assert [(row["id"], row["score"]) for row in read_jsonl("out.jsonl")] == [(2**70, None)]


def test_batch_embeddings_have_their_model_usage_and_encoding(run):
    bodies = [{"input": "abc"}, {"input": "abcd", "encoding_format": "base64"}]
    write_jsonl(
        "in.jsonl", [{"custom_id": "r1", "url": "/v1/embeddings", "body": b} for b in bodies]
    )
    status, _, err = run("--input in.jsonl")
    assert (status, "line 2 has the custom_id 'r1', as line 1 does" in err) == (0, True)
    plain, encoded = (line["response"]["body"] for line in read_jsonl("out.jsonl"))
    assert (plain["model"], encoded["usage"]["prompt_tokens"], plain["data"][0]["embedding"]) == (
        "m",
        1,
        [3, 0.5],
    )
    assert struct.unpack("<2f", base64.b64decode(encoded["data"][0]["embedding"])) == (4, 0.5)


def test_steps_and_no_thinking_reach_the_engine(run, server):
    replies = itertools.chain(["no number"], itertools.repeat("7"))
    server.respond = lambda _: next(replies)
    flags = (
        r"--input reviews.csv --prompt {id} --limit 1 --regex '\d' --vote 3 --reask 1 --no_thinking"
    )
    assert run(flags).status == 0
    (row,) = read_jsonl("out.jsonl")
    assert (row["answer"], row["confidence"], row["completion_tokens"]) == ("7", 1, 6)
    assert server.bodies[0]["chat_template_kwargs"]["enable_thinking"] is False


def test_classify_gives_a_confidence(cli):
    write_jsonl("in.jsonl", ["very good", "bad", "bad", "bad"])
    flags = (
        "--model m --engine tests.cli.recipes:echo --input in.jsonl --system Label. "
        "--output out.parquet"
    )
    status, _, err = cli(f"{flags} --task classify --choices 'very good' 'very bad' bad")
    table = pq.read_table("out.parquet")
    assert (status, table["answer"].to_pylist()[:2]) == (0, ["very good", "bad"])
    assert (
        dict(table["probabilities"][0].as_py())["very good"]
        == table["confidence"][0].as_py()
        > 0.99
    )
    assert "bad 3 (75%)" in err


@pytest.mark.parametrize("size", [1000, 10_000])
def test_shared_documents_are_grouped_with_no_flag(run, server, size):
    draw = random.Random(0)
    documents = [draw.randbytes(size).hex() for _ in range(40)]
    rows = [
        {"text": text, "question": f"{n}-{m}"} for n, text in enumerate(documents) for m in range(2)
    ]
    write_jsonl("in.jsonl", sorted(rows, key=lambda row: row["question"][-1]))

    def stretches(flags):
        server.requests.clear()
        err = run(f"--input in.jsonl --max_in_flight 1 --fresh --overwrite {flags}").err
        return len(list(itertools.groupby(r.prompt[100:-100] for r in server.requests))), err

    count, err = stretches("--prompt '{text} {question}'")
    assert (count, re.search(r"saves up to 4\d%.*--no_group_by_prefix", err) is not None) == (
        40,
        True,
    )
    assert stretches("--prompt '{text} {question}' --no_group_by_prefix")[0] == 80
    count, err = stretches("--prompt '{question} {text}'")
    assert (count, "Many rows share {text}. If it came first in --prompt" in err) == (80, True)
    write_jsonl("in.jsonl", rows)
    count, err = stretches("--prompt '{text} {question}'")
    assert (count, "--no_group_by_prefix" in err) == (40, False)


def test_equal_greedy_rows_are_asked_once_in_the_whole_job(run, server):
    write_jsonl("in.jsonl", [f"row {n % 49}" for n in range(98)])
    assert run("--input in.jsonl --temperature 0 --max_in_flight 1").status == 0
    assert [row["answer"] for row in read_jsonl("out.jsonl")] == [
        f"ROW {n % 49}" for n in range(98)
    ]
    assert len(server.bodies) == 49
