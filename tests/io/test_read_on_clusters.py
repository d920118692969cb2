"""On a cluster, one file is spread over the workers, and its rows are those of a local run."""

import gzip
import itertools
import json
import uuid

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_vllm import Failure
from beam_vllm._io._input import ReadSettings
from beam_vllm._io._read import split_file
from beam_vllm.io import ReadRows
from tests.io.test_read_rows import read

NOTES = [f"Café {number} " + "x" * 900 for number in range(700)]


def describe(item):
    row = item.example if isinstance(item, Failure) else item
    return json.dumps([row.position, row.line, row, getattr(item, "message", None)])


class NoteBundles(beam.DoFn):
    def __init__(self, folder):
        self._folder = folder

    def start_bundle(self):
        self._lines = []

    def process(self, item):
        self._lines.append(describe(item))

    def finish_bundle(self):
        (self._folder / uuid.uuid4().hex).write_text("\n".join(self._lines))


@pytest.fixture
def files(tmp_path):
    lines = [json.dumps(text, ensure_ascii=False) for text in NOTES]
    lines[5:5], lines[400:400] = ["", "{oops"], [" ", "\ufeff7"]
    contents = {
        "a.jsonl": "\r\n".join(lines).encode("utf-8-sig"),
        "b.txt": "\n\n".join(NOTES).encode(),
        "cr.txt": ("\n".join(NOTES[:400]) + "\r".join(NOTES)).encode(),
        "fenced.txt": "\n".join(["```", *NOTES, "```"]).encode(),
        "packed.txt": gzip.compress("\n".join(NOTES).encode()),
        "wide.txt": "\n".join(NOTES).encode("utf-16"),
        "x.jsonl": json.dumps(NOTES, indent=1).encode(),
        "y.csv": "\n".join(["prompt", *NOTES]).encode(),
    }
    (folder := tmp_path / "in").mkdir()
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    pq.write_table(pa.table({"n": range(6100)}), folder / "z.parquet", row_group_size=6000)
    return folder


def test_only_what_can_be_read_from_its_middle_is_split(files):
    split = [p.name for p in files.iterdir() if len([*split_file(str(p), ReadSettings(), 0)]) > 1]
    assert sorted(split) == ["a.jsonl", "b.txt", "cr.txt", "z.parquet"]


@pytest.mark.parametrize("name", ["a.jsonl", "y.csv", "*"])
def test_two_workers_share_the_rows_of_a_local_run(files, tmp_path, monkeypatch, name):
    rows, failures = read(files / name)
    monkeypatch.setattr("beam_vllm._beam.files.is_local_runner", lambda pipeline: False)
    (seen := tmp_path / "seen").mkdir()
    # Not multi_threading, whose timed flush races with the writer and can drop elements.
    flags = ["--direct_num_workers=2", "--direct_running_mode=in_memory"]
    with beam.Pipeline("FnApiRunner", argv=flags) as pipeline:
        for label, items in enumerate(pipeline | ReadRows(files / name)):
            _ = items | f"Note{label}" >> beam.ParDo(NoteBundles(seen))
    bundles = [path.read_text().splitlines() for path in seen.iterdir()]
    assert sorted(itertools.chain(*bundles)) == sorted(map(describe, [*rows, *failures]))
    assert max(map(len, bundles)) < 0.9 * len(rows)


def test_a_local_runner_shuffles_no_rows(files):
    pipeline = beam.Pipeline("FnApiRunner")
    _ = pipeline | ReadRows(files)
    assert not [label for label in pipeline.applied_labels if "Spread" in label]
