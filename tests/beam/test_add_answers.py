"""`AddAnswers`: the Beam rows and dicts of a pipeline gain their answers."""

import csv
import json
from typing import NamedTuple

import apache_beam as beam
import pyarrow.parquet as pq
import pytest

from beam_vllm import AddAnswers, ConfigError, Request, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.io import WriteRows
from tests.support import Sink, pipeline, read_jsonl
from tests.tables.shared import BOOK, Book, Place


class Review(NamedTuple):
    title: str
    text: str


@pytest.fixture
def handler(server):
    server.respond = lambda prompt: prompt
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


@pytest.mark.parametrize("flatten", [True, False])
def test_beam_rows_go_straight_into_parquet_and_csv(handler, tmp_path, flatten):
    plain = {"type": "object", "properties": {"place": Place.model_json_schema()}}
    rows = [Review("mine", json.dumps(BOOK)), Review("bare", '{"title": "x"}')]
    with pipeline() as p:
        step = AddAnswers(
            handler, prompt="{text}", schema=Book if flatten else plain, flatten=flatten
        )
        answered, _ = p | beam.Create(rows).with_output_types(Review) | step
        answered |= beam.Reshuffle()
        _ = answered | beam.io.WriteToParquet(str(tmp_path / "out"), shard_name_template="")
        _ = answered | beam.io.WriteToCsv(str(tmp_path / "table"))
    table = pq.read_table(tmp_path / "out").sort_by("title")
    (written,) = tmp_path.glob("table*")
    assert next(csv.reader(written.read_text().splitlines())) == table.column_names
    if flatten:
        assert table.select(["title_2", "year", "place_city", "owners"]).to_pylist() == [
            {"title_2": "x", "year": None, "place_city": None, "owners": []},
            {"title_2": "Salt", "year": 1999, "place_city": "Lima", "owners": [{"city": "Rome"}]},
        ]
    else:
        assert table["answer"].to_pylist() == [{"place": None}, {"place": {"city": "Lima"}}]


def test_our_column_has_one_name_though_only_some_dicts_have_it(handler, server, tmp_path):
    server.respond = lambda prompt: prompt.split()[-1]
    rows = [{"text": "sure yes"}, {"text": "sure no", "answer": "mine"}]
    with pipeline() as p:
        answered, _ = p | beam.Create(rows) | AddAnswers(handler, prompt="{text}")
        _ = answered | beam.Map(dict) | WriteRows(tmp_path / "out.jsonl")
    got = {row["answer_2"]: row.get("answer") for row in read_jsonl(tmp_path / "out.jsonl")}
    assert got == {"yes": None, "no": "mine"}


def test_errors_carry_their_setting_and_value(handler):
    for keywords, setting, value in [
        ({"too_long": "cut"}, "too_long", "cut"),
        ({"vote": 3, "inference_args": {"temperature": 0}}, "vote", 3),
        ({"max_failure_ratio": 7}, "max_failure_ratio", 7),
        ({"too_long": "split", "combine_prompt": "Join."}, "combine_prompt", "Join."),
    ]:
        with pytest.raises(ConfigError, match=setting) as caught:
            AddAnswers(handler, **keywords)
        assert (caught.value.setting, caught.value.value) == (setting, value)


def test_requests_are_rows_with_their_own_settings(handler, server):
    with pipeline() as p:
        requests = p | beam.Create([Request("a", max_tokens=3), Request("b")])
        sink = Sink((requests | AddAnswers(handler)).answered)
    assert sorted((row["prompt"], row["answer"].lower()) for row in sink.read()) == [
        ("a", "a"),
        ("b", "b"),
    ]
    assert {body.get("max_tokens") for body in server.bodies} >= {3}
