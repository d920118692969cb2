"""An output in a bucket is as safe as a local one. test_buckets.py has the real clients."""

import json

import pytest

from tests.bucket import Bucket, BucketFileSystem
from tests.support import write_jsonl


@pytest.fixture
def bucket(cli, tmp_path):
    write_jsonl("in.jsonl", ["one", "two", "too long"])
    return Bucket(tmp_path / "bucket")


@pytest.fixture
def job(bucket):
    return f"--input in.jsonl --output {bucket.url('out.jsonl')}"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("", "out.jsonl"),
        ("", "out.failed.jsonl"),
        ("--retry_failed", "out.jsonl"),
        ("--num_shards 2", "out-00001-of-00002.jsonl"),
        ("--runner FnApiRunner", "out.jsonl"),
    ],
)
def test_an_edited_file_is_replaced_only_with_overwrite(asked, refused, bucket, job, flags, name):
    asked(f"{job} {flags.removeprefix('--retry_failed')}", status=3)
    bucket.write(name, edited := bucket.read(name).replace(b"o", b"0"))
    assert "edited" in refused(f"{job} {flags}")
    asked(f"{job} {flags} --overwrite", status=3)
    assert bucket.read(name) != edited


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv.gz", "out.parquet", "out.xlsx"])
def test_an_output_is_downloaded_only_if_it_was_written_again(asked, bucket, monkeypatch, name):
    opened, open_object = [], BucketFileSystem.open

    def noting(self, path, *args, **keywords):
        opened.append(path)
        return open_object(self, path, *args, **keywords)

    monkeypatch.setattr(BucketFileSystem, "open", noting)
    job = f"--input in.jsonl --limit 2 --output {bucket.url(name)}"
    assert (len(asked(job)), asked(job), bucket.url(name) in opened) == (2, [], False)
    bucket.write(name, bucket.read(name))
    assert (asked(job), bucket.url(name) in opened) == ([], True)


@pytest.mark.parametrize(
    "step", ["_io._output.replace_file", "_tables.memory.workspace.Workspace.record_tags"]
)
def test_a_run_that_dies_before_or_after_its_renames_resumes(asked, bucket, job, monkeypatch, step):
    def die(*_):
        raise KeyboardInterrupt

    asked(f"{job} --limit 1")
    with monkeypatch.context() as patch:
        patch.setattr(f"beam_vllm.{step}", die)
        assert asked(f"{job} --limit 2", status=1) == ["two"]
    assert (asked(f"{job} --limit 2"), b"TWO" in bucket.read("out.jsonl")) == ([], True)


def test_a_released_record_with_no_checksums_opens_and_then_protects(asked, refused, bucket, job):
    asked(job, status=3)
    record = json.loads(bucket.read(".out.jsonl.job.json"))
    del record["tags"]
    record["files"] = {name: [""] for name in record["files"]}
    bucket.write(".out.jsonl.job.json", json.dumps(record).encode())
    assert asked(job, status=3) == ["too long"]
    bucket.write("out.jsonl", b"Mine")
    assert "edited" in refused(job)


def test_corrections_add_up_in_a_bucket(asked, bucket, job):
    for number, prompt in enumerate(["too long", "one"]):
        write_jsonl("fixes.jsonl", [{"prompt": prompt, "answer": f"mine {number}"}])
        asked(f"{job} --corrections fixes.jsonl")
    assert asked(f"{job} --fresh") == ["two"]
    answers = [json.loads(line)["answer"] for line in bucket.read("out.jsonl").splitlines()]
    assert answers == ["mine 1", "TWO", "mine 0"]
    assert len(bucket.read("out.corrections.jsonl").splitlines()) == 2
