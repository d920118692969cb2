"""Saved answers are the user's money, and every row is accounted for."""

import csv
import os
import pathlib
import stat

import pyarrow.parquet as pq
import pytest

from tests.http_server import error
from tests.support import read_jsonl, write_jsonl


def write_lines(name, lines):
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    pathlib.Path(name).write_text("".join(f"{line}\n" for line in lines))


def test_a_resume_says_which_setting_differs(run):
    write_lines("in.txt", range(20))
    run("--input in.txt --max_tokens 5")
    err = run("--input in.txt --max_tokens 6 --overwrite").err
    assert "0 of 20 saved answers fit these settings. For 20, max_tokens differs." in err
    assert (
        "For 20, prompt differs."
        in run("--input in.txt --max_tokens 5 --prompt 'Q{prompt}' --overwrite").err
    )


def test_an_input_that_shrinks_is_an_error_that_keeps_the_answers(run, server):
    write_lines("in.txt", (f"{n:0999}" for n in range(400)))
    pathlib.Path("out.jsonl").write_text("old")
    server.intercept = lambda _: os.truncate("in.txt", 200_000)
    status, _, err = run("--input in.txt --max_in_flight 4 --overwrite")
    assert (status, "had 400 rows when it was checked, but 200" in err) == (2, True)
    assert pathlib.Path("out.jsonl").read_text() == "old"
    assert os.listdir("out.jsonl.checkpoint")


def test_a_glob_takes_in_none_of_the_jobs_own_files(run):
    pathlib.Path("data").mkdir()
    write_jsonl("data/in.jsonl", ["a", "too long"])
    flags = "--input 'data/**/*.jsonl' --checkpoint_dir data/saved"
    for _ in range(2):
        assert "1 failed" in run(f"{flags} --output data/out.jsonl").err
        assert len(read_jsonl("data/out.jsonl")) == 1
    assert "would replace it" in run(f"{flags} --output data/in.jsonl").err


def test_a_replaced_output_keeps_its_mode_and_its_link(run):
    write_lines("real/answers.jsonl", ["old"])
    os.chmod("real/answers.jsonl", 0o640)
    os.symlink("real/answers.jsonl", "out.jsonl")
    assert run("--input reviews.csv --prompt {review} --overwrite").status == 0
    assert (os.path.islink("out.jsonl"), len(read_jsonl("real/answers.jsonl"))) == (True, 2)
    assert stat.S_IMODE(os.stat("out.jsonl").st_mode) == 0o640


def test_a_full_disk_names_the_file(run, monkeypatch):
    monkeypatch.setattr("beam_vllm._io._output.create_plain", lambda _: open("/dev/full", "wb"))  # noqa: SIM115
    status, _, err = run("--input reviews.csv --prompt {review}")
    assert (status, "Cannot write out.jsonl: No space left" in err) == (1, True)
    assert "The same command resumes" in err


def test_unreadable_lines_count_toward_the_failure_ratio(run):
    write_lines("in.jsonl", ['"fine"', "oops", "oops"])
    status, _, err = run("--input in.jsonl --max_failure_ratio 0.5")
    assert (status, "2 of 3 rows failed, which is over --max_failure_ratio 0.5" in err) == (1, True)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_retry_failed_asks_only_those_and_completes_the_output(run, server, output):
    rows = [
        {"answer": f"={n}", "prompt": text} for n, text in enumerate(["a", "hard", "c", "hard too"])
    ]
    write_jsonl("in.jsonl", rows)
    server.intercept = lambda r: (
        error(400) if "hard" in r.prompt and r.body["model"] == "m" else None
    )
    flags = f"--input in.jsonl --output {output}"
    assert run(flags).status == 3
    before = pathlib.Path(output).read_bytes()

    assert (
        run(f"{flags} --retry_failed --engine command --engine_arg 'argv=none {{port}}'").status
        == 1
    )
    assert pathlib.Path(output).read_bytes() == before

    server.requests.clear()
    assert run(f"{flags} --retry_failed --model larger").status == 0
    assert sorted(request.prompt for request in server.requests) == ["hard", "hard too"]
    if output == "out.csv":
        written = list(csv.DictReader(pathlib.Path(output).read_text("utf-8-sig").splitlines()))
    else:
        written = read_jsonl(output) if output == "out.jsonl" else pq.read_table(output).to_pylist()
    assert [(r["answer"][-2:], r["answer_2"], int(r["prompt_tokens"])) for r in written] == [
        (row["answer"], row["prompt"].upper(), 3) for row in rows
    ]
    assert [row["answered_by"] for row in written] == ["m", "larger", "m", "larger"]
    assert len(written[0]) == 7
    server.requests.clear()
    assert (run(flags).status, server.requests) == (0, [])  # The repair is kept.


def test_a_failed_file_as_input_loses_its_old_errors(run):
    write_jsonl("in.jsonl", [{"error": "mine", "text": "too long"}])
    run("--input in.jsonl --prompt {text}")
    assert run("--input out.failed.jsonl --prompt {error} --output again.jsonl").status == 0
    assert list(read_jsonl("again.jsonl")[0])[:4] == ["error", "text", "answer", "finish_reason"]
