import csv
import gzip
import json
import random
from types import SimpleNamespace

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.ml.inference.base import PredictionResult
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to

from beam_vllm import ConfigError, Failure
from beam_vllm.io import ReadRows, Row, WriteRows

ADDED = {"finish_reason": "stop", "prompt_tokens": 3, "completion_tokens": 2}


def row(index, **cells):
    return Row(cells, "in.csv", index + 2, (0, index))


def answered(example, text):
    inference = SimpleNamespace(
        text=text,
        parsed=None,
        usage=SimpleNamespace(prompt_tokens=3, completion_tokens=2),
        choices=[SimpleNamespace(text=text, finish_reason="stop", logprobs=None)],
    )
    return PredictionResult(example, inference)


def write(elements, path, workers=1, **settings):
    options = PipelineOptions([], direct_num_workers=workers)
    with beam.Pipeline("FnApiRunner", options) as pipeline:
        _ = pipeline | beam.Create(elements).with_output_types(object) | WriteRows(path, **settings)


def jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_rows_from_many_bundles_come_out_in_input_order(tmp_path):
    results = [answered(row(n, id=n), f"a{n}") for n in range(400)]
    random.Random(0).shuffle(results)
    write(results, tmp_path / "out.jsonl", workers=40)
    assert jsonl(tmp_path / "out.jsonl") == [
        {"id": n, "answer": f"a{n}", **ADDED} for n in range(400)
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]


def test_parquet_of_several_row_groups_holds_every_row_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_vllm._io._parquet._ROW_GROUP_BYTES", 15_000)
    write([answered(row(n, id=n), f"a{n}") for n in range(1024)], tmp_path / "out.parquet")
    file = pq.ParquetFile(tmp_path / "out.parquet")
    assert file.num_row_groups > 1
    assert file.read().to_pylist() == [{"id": n, "answer": f"a{n}", **ADDED} for n in range(1024)]


def test_failures_go_beside_the_output_and_are_summed_up(tmp_path):
    failure = Failure(row(1, error="mine"), "timeout", "too slow", raw="half")
    with beam.Pipeline("FnApiRunner") as pipeline:
        results = pipeline | "Results" >> beam.Create([answered(row(0, error=""), "a")])
        failures = pipeline | "Failures" >> beam.Create([failure])
        summary = (results, failures) | WriteRows(tmp_path / "out.jsonl")
        expected = {
            "files": [str(tmp_path / "out.jsonl")],
            "failed_file": str(tmp_path / "out.failed.jsonl"),
            "answered": 1,
            "failed": {"timeout": 1},
            "first_failure": "in.csv, line 3: too slow",
            "cut_off": 0,
            "prompt_tokens": 3,
            "completion_tokens": 2,
        }
        assert_that(summary, equal_to([expected]))
    assert jsonl(tmp_path / "out.failed.jsonl") == [
        {
            "error": "mine",
            "error_kind": "timeout",
            "error_2": "too slow",
            "source_file": "in.csv",
            "source_line": 3,
            "raw": "half",
        }
    ]
    write([answered(row(0), "a")], tmp_path / "out.jsonl")
    assert not (tmp_path / "out.failed.jsonl").exists()


def test_a_name_clash_in_one_row_moves_the_answer_in_all(tmp_path):
    write([answered(row(0), "a"), answered(row(1, Answer="gold"), "b")], tmp_path / "out.jsonl")
    assert jsonl(tmp_path / "out.jsonl") == [
        {"answer_2": "a", **ADDED},
        {"Answer": "gold", "answer_2": "b", **ADDED},
    ]


def test_csv_answers_cannot_become_formulas(tmp_path):
    texts = ["=1+1", " @x", "- a list", "+1", "-5", 'é, "b"\nc']
    write([answered(row(n, own="=A1"), t) for n, t in enumerate(texts)], tmp_path / "out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [r["answer"] for r in rows] == ["'=1+1", "' @x", "'- a list", "'+1", "-5", texts[-1]]
    assert {r["own"] for r in rows} == {"'=A1"}


def test_text_has_one_line_for_each_row(tmp_path):
    elements = [answered(row(2), "c"), Failure(row(1), "timeout", "x"), answered(row(0), "a\n\\n")]
    write(elements, tmp_path / "out.txt.gz")
    assert gzip.decompress((tmp_path / "out.txt.gz").read_bytes()) == b"a\\n\\\\n\n\nc\n"


def test_parquet_shards_share_one_schema_that_fits_every_row(tmp_path):
    cells = [{"n": 1, "mixed": 1, "small": 1}] * 9 + [{"n": 0.5, "mixed": ["x"], "late": True}]
    results = [answered(row(n, **some), str(n)) for n, some in enumerate(cells)]
    write(results, tmp_path / "out.parquet", num_shards=3, column_types={"small": pa.int8()})
    tables = [pq.read_table(tmp_path / f"out-0000{n}-of-00003.parquet") for n in range(3)]
    assert all(table.num_rows >= 3 for table in tables)
    table = pa.concat_tables(tables).sort_by("answer")
    assert {field.name: str(field.type) for field in table.schema} == {
        "n": "double",
        "mixed": "string",
        "small": "int8",
        "late": "bool",
        "answer": "string",
        "finish_reason": "string",
        "prompt_tokens": "int64",
        "completion_tokens": "int64",
    }
    assert table["mixed"].to_pylist() == ["1"] * 9 + ['["x"]']


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv.gz", "a.parquet"])
def test_what_is_written_reads_back_on_any_filesystem(bucket, name):
    rows = [{"id": "007", "text": 'é,\t"x"\ny'}, {"id": "NA", "text": "z"}]
    write(rows, bucket.url(f"out/{name}"))
    assert bucket.names() == [f"out/{name}"]
    with beam.Pipeline("FnApiRunner") as pipeline:
        read, _ = pipeline | ReadRows(bucket.url(f"out/{name}"))
        assert_that(read, equal_to(rows))


def test_awkward_values_do_not_stop_the_job(tmp_path):
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        write([answered(row(0, id=2**70, text="\ud800"), "a")], tmp_path / name)
    assert jsonl(tmp_path / "out.jsonl")[0] == {
        "id": 2**70,
        "text": "\ud800",
        "answer": "a",
        **ADDED,
    }
    assert pq.read_table(tmp_path / "out.parquet")["id"].to_pylist() == [str(2**70)]


def test_no_rows_give_a_file_with_no_rows(tmp_path):
    write([], tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet")
    assert (table.num_rows, table.column_names[0]) == (0, "answer")


def test_an_old_file_survives_a_job_that_fails(tmp_path):
    path = tmp_path / "out.parquet"
    path.write_text("old")
    with pytest.raises(Exception, match="int8"):
        write([answered(row(0, n="x"), "a")], path, column_types={"n": pa.int8()})
    assert path.read_text() == "old"


def test_an_unknown_extension_is_refused_at_once():
    with pytest.raises(ConfigError, match=r'Did you mean "\.parquet"'):
        WriteRows("out.parqet")


def test_a_failure_that_run_inference_returned_is_a_failure(tmp_path):
    write(
        [PredictionResult(row(0, id=1), Failure(row(0, id=1), "timeout", "x"))],
        tmp_path / "out.jsonl",
    )
    assert jsonl(tmp_path / "out.jsonl") == []
    assert [line["error_kind"] for line in jsonl(tmp_path / "out.failed.jsonl")] == ["timeout"]
