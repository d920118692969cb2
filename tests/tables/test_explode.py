"""A row for each item of a list, in every view, and such rows as corrections, examples and gold."""

import json
import random
from pathlib import Path

import apache_beam as beam
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pydantic
import pytest

import beam_vllm
from beam_vllm import AddAnswers, ConfigError, evaluate
from tests.support import finish, pipeline, read_csv, read_jsonl, write_jsonl
from tests.tables.several.conftest import RUNNERS, cells, write_csv


class Line(pydantic.BaseModel):
    name: str
    price: float


class Receipt(pydantic.BaseModel):
    shop: str
    lines: list[Line]
    tags: list[str] = []


TEXTS = ["Ann tea:2 jam:3.5 bun:1", "Bob", "too long", "Cy egg:4"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
COLUMNS = ("id", "shop", "lines.name", "lines.price")
EXPECTED = [
    *[(0, "Ann", "tea", 2), (0, "Ann", "jam", 3.5), (0, "Ann", "bun", 1)],
    *[(1, "Bob", None, None), (2, None, None, None), (3, "Cy", "egg", 4)],
]
SETTINGS = {"prompt": "{text}", "schema": Receipt, "explode": "lines"}


def receipt_in(prompt):
    shop, *words = prompt.split()
    lines = [{"name": name, "price": float(price)} for name, price in (w.split(":") for w in words)]
    return json.dumps({"shop": shop, "lines": lines, "tags": [one["name"] or "-" for one in lines]})


@pytest.fixture
def job(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.respond = receipt_in
    write_jsonl("in.jsonl", ROWS)
    keys = {"model": "m", "engine": server.url, "engine_arg": {"dialect": "vllm"}, "all_rows": True}
    keys |= {"input": "in.jsonl", "output": "out.csv"} | SETTINGS

    def job(**more):
        server.requests.clear()
        return beam_vllm.run_job(**keys | more)

    return job


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_output_has_a_row_for_each_item_and_its_tokens_add_up(job, runner):
    report = job(output="out.parquet", **runner)
    table = pq.read_table("out.parquet")
    assert cells(table.to_pylist(), *COLUMNS) == EXPECTED and "lines" not in table.column_names
    assert sum(filter(None, table["prompt_tokens"].to_pylist())) == report.prompt_tokens == 9
    assert (report.answered, report.failed, len(read_jsonl(report.failed_file))) == (3, 1, 1)


def test_it_is_only_a_view_and_so_asks_nothing_and_needs_no_overwrite(job, server):
    write_jsonl("in.jsonl", ROWS[:2])
    for explode, rows in ((None, 2), ("lines", 4), ("tags", 4), (None, 2)):
        job(explode=explode)
        assert len(read_csv()) == rows
        assert explode != "tags" or [row["tags"] for row in read_csv()] == ["tea", "jam", "bun", ""]
        assert not (explode and server.requests)


@pytest.mark.parametrize("kind", [list, pd.DataFrame, pl.DataFrame])
def test_run_repeats_a_tables_rows(job, model, kind):
    table = beam_vllm.run(kind(ROWS), model(), **SETTINGS)
    rows = (
        table
        if kind is list
        else json.loads(
            table.write_json() if kind is pl.DataFrame else table.to_json(orient="records")
        )
    )
    assert cells(rows, *COLUMNS) == EXPECTED


@pytest.mark.parametrize("has_schema", [False, True])
def test_a_transform_gives_a_row_for_each_item(job, model, has_schema):
    p = pipeline()
    rows = p | beam.Create(ROWS)
    if has_schema:
        rows |= beam.Map(lambda row: beam.Row(id=int(row["id"]), text=str(row["text"])))
    answered, failures = rows | AddAnswers(model(), **SETTINGS)
    prices = beam.Map(lambda row: row.lines_price if has_schema else row["lines.price"])
    outputs = finish(p, answered | prices, failures)
    assert sorted(outputs.results, key=str) == [1, 2, 3.5, 4, None] and len(outputs.failures) == 1


@pytest.mark.parametrize("name", ["lines", "receipt.lines", "receipt_lines"])
def test_it_finds_the_list_among_several_questions(job, name):
    questions = {"receipt": {"schema": Receipt}, "whole": {"when": {"receipt.tags": "egg"}}}
    job(schema=None, questions=questions, explode=name, output="out.jsonl")
    rows = read_jsonl("out.jsonl")
    assert [row["receipt_lines.price"] for row in rows] == [one[3] for one in EXPECTED]
    assert [bool(row["whole"]) for row in rows] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"explode": "line"}, "lines"),
        ({"explode": "shop"}, "lines, tags"),
        ({"schema": None}, "schema"),
        ({"flatten": False}, "flatten"),
        (
            {"schema": None, "questions": {n: {"schema": Receipt} for n in "ab"}},
            "a_lines or b_lines",
        ),
    ],
)
def test_a_name_that_is_no_list_is_refused(job, server, more, named):
    with pytest.raises(ConfigError, match=f"explode.*{named}"):
        job(**more)
    assert not server.requests


def marked_copy():
    """A person mends a price, deletes an item, adds one, and sorts the rows."""
    rows = [row | {"confirmed": "x" * (row["id"] != "2")} for row in read_csv()]
    rows[1]["lines.price"] = "9.25"
    rows[2] = rows[5] | {"lines.name": "ham", "prompt_tokens": "", "completion_tokens": ""}
    return sorted(rows, key=lambda row: row["lines.name"], reverse=True)


def test_a_marked_copy_corrects_the_whole_list(job):
    job()
    write_csv("checked.csv", marked_copy())
    for _ in range(2):
        job(corrections="checked.csv")
        assert cells(read_csv(), "id", "lines.name", "lines.price") == [
            *[("0", "tea", "2.0"), ("0", "jam", "9.25"), ("1", "", ""), ("2", "", "")],
            *[("3", "ham", "4.0"), ("3", "egg", "4.0")],
        ]
    assert len(read_jsonl("out.corrections.jsonl")) == 3


@pytest.mark.parametrize("change", [{"confirmed": ""}, {"shop": "Eve"}, {"lines.price": "dear"}])
def test_rows_of_one_answer_that_disagree_are_refused(job, change):
    job()
    copy = [row | {"confirmed": "x" * (row["id"] == "0")} for row in read_csv()]
    copy[1] |= change
    write_csv("checked.csv", copy)
    with pytest.raises(ConfigError, match=r"checked.csv, line [23]"):
        job(corrections="checked.csv")


def test_a_marked_copy_serves_as_examples(job, server):
    job()
    write_csv("checked.csv", marked_copy())
    job(examples="checked.csv", output="again.csv")
    shown = {turn["content"] for body in server.bodies for turn in body["messages"][1::2]}
    lists = sorted([line["name"] for line in json.loads(one)["lines"]] for one in shown)
    assert lists == [[], ["ham", "egg"], ["tea", "jam"]]


GOLD = [(0, "Bun", "1"), (0, "tea", "2.00"), (0, "jam", "3.75"), (0, "oil", "8"), (2, "fig", "5")]


@pytest.mark.parametrize("all_rows", [True, False])
@pytest.mark.parametrize("header", ["id,lines.name,lines.price", "id,name,price"])
def test_evaluate_pairs_the_items_in_any_order_and_scores_each_field(job, header, all_rows):
    job(all_rows=all_rows)
    gold = [*GOLD, (3, "egg", "4")]
    random.Random(1).shuffle(gold)
    Path("gold.csv").write_text("\n".join([header, *(",".join(map(str, one)) for one in gold)]))
    (score,) = evaluate("out.csv", gold_table="gold.csv").scores
    right = {name: round(one.accuracy * one.rows) for name, one in score.fields.items()}
    assert (score.rows, score.failed, right) == (6, 1, {"lines.name": 4, "lines.price": 3})
    assert (score.precision, score.recall) == (3 / 4, 3 / 6)


def test_an_item_that_the_gold_lacks_counts_as_invented(job, model):
    table = beam_vllm.run(pd.DataFrame(ROWS), model(), **SETTINGS)
    gold = [{"id": 0, "shop": "Ann", "name": "jam"}, {"id": 1, "shop": "Bo", "name": None}]
    (score,) = evaluate(table, gold_table=gold).scores
    assert (score.rows, score.fields["lines.name"].invented, score.recall) == (4, 2, 1)
    assert score.fields["shop"].accuracy == 3 / 4


def test_evaluate_takes_a_marked_copy_and_compares_two_outputs(job, server):
    job()
    write_csv("checked.csv", marked_copy())
    server.respond = lambda prompt: receipt_in(prompt.replace("3.5 bun:1", "9.25"))
    job(output="better.csv")
    first, second = evaluate("out.csv", "better.csv", gold_table="checked.csv").scores
    assert (first.recall, second.recall, second.precision) == (2 / 4, 3 / 4, 1)


def test_a_copy_with_items_corrects_a_run_without_explode_too(job):
    job()
    write_csv("checked.csv", marked_copy())
    job(explode=None, corrections="checked.csv")
    assert [line["price"] for line in json.loads(read_csv()[0]["lines"])] == [2, 9.25]


@pytest.mark.parametrize("setting", ["corrections", "examples"])
def test_the_items_of_equal_rows_are_never_taken_for_one_answers(job, setting):
    write_jsonl("in.jsonl", [{"text": "Ann tea:2 jam:3"}] * 2)
    job()
    write_csv("checked.csv", [row | {"confirmed": "x"} for row in read_csv()])
    with pytest.raises(ConfigError, match=r"checked.csv, line 2"):
        job(**{setting: "checked.csv"})
    (score,) = evaluate("out.csv", gold_table="checked.csv").scores
    assert (score.rows, score.accuracy) == (4, 1)


@pytest.mark.parametrize("explode", ["lines", "tags"])
def test_a_copy_that_is_only_marked_changes_nothing(job, explode):
    write_jsonl(
        "in.jsonl", [{"text": "Ann [1]:2"}, {"text": "Bob :3 jam:4"}][: 1 + (explode == "lines")]
    )
    job(explode=explode)
    before = read_csv()
    write_csv("checked.csv", [row | {"confirmed": "x"} for row in before])
    job(explode=explode, corrections="checked.csv")
    names = [name for name in before[0] if name.startswith(explode)]
    assert cells(read_csv(), *names) == cells(before, *names)
