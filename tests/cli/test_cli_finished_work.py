"""Nothing that was paid for is destroyed, and no saved answer is stale."""

import fcntl
import os
import stat
from pathlib import Path

import pytest

from tests.http_server import Server, error
from tests.support import read_jsonl, write_jsonl

JOB = "--input in.jsonl --prompt {text}"


def write_rows(count, name="in.jsonl", **changes):
    Path(name).parent.mkdir(exist_ok=True)
    write_jsonl(name, [{"id": n, "text": changes.get(f"r{n}", f"row {n}")} for n in range(count)])


def test_a_rerun_pays_only_for_new_and_corrected_rows(asked, run, server):
    server.respond = lambda _: os.urandom(4).hex()
    write_rows(20)
    assert len(asked(JOB)) == 20
    first = Path("out.jsonl").read_bytes()
    assert (asked(JOB), Path("out.jsonl").read_bytes()) == ([], first)
    write_rows(21, r3="corrected")
    assert asked(JOB) == ["corrected", "row 20"]
    assert "21 answers reused" in run(JOB).err


def test_fresh_asks_again_and_later_runs_get_the_new_answers(asked, server):
    write_rows(3)
    asked(JOB)
    server.respond = lambda _: "new"
    assert (len(asked(f"{JOB} --fresh")), asked(JOB)) == (3, [])
    assert {row["answer"] for row in read_jsonl("out.jsonl")} == {"new"}
    assert len(asked(f"{JOB} --fresh")) == 3


def test_an_interrupted_fresh_run_resumes(asked, server):
    write_rows(3)
    asked(JOB)
    server.intercept = lambda request: error(401) if request.prompt == "row 2" else None
    asked(f"{JOB} --fresh --max_in_flight 1", status=1)
    server.intercept = lambda _: None
    assert asked(f"{JOB} --fresh") == ["row 2"]


def test_the_checkpoint_is_smaller_than_the_output(asked):
    write_rows(500)
    asked(JOB)
    size = sum(part.stat().st_size for part in Path("out.jsonl.checkpoint").iterdir())
    assert size < Path("out.jsonl").stat().st_size


@pytest.mark.parametrize(
    "flags",
    [
        f"{JOB} --limit 3",
        f"{JOB} --sample 3",
        f"{JOB} --model other",
        f"{JOB} --limit 3 --retry_failed",
        "--input in.jsonl --prompt 'Say {text}'",
        "--input other.jsonl --prompt {text}",
        "--input corrected.jsonl --prompt {text}",
    ],
)
def test_a_run_that_would_lose_answers_is_refused(asked, refused, run, flags):
    write_rows(10, r4="too long")
    write_jsonl("other.jsonl", [{"text": f"other {n}"} for n in range(12)])
    write_jsonl("corrected.jsonl", [{"id": 4, "text": "short"}])
    asked(JOB, status=3)
    refused(flags)
    assert run(f"{flags} --overwrite").status in (0, 3)


def test_a_file_that_no_job_made_or_that_was_edited_is_kept(asked, refused):
    write_rows(2)
    Path("p.txt").write_text("Say {text}")
    refused("--input in.jsonl --prompt @p.txt --output p.txt")
    asked(JOB)
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace("ROW 1", "Checked"))
    assert "edited" in refused(JOB)


def test_an_output_is_the_only_copy_once_its_checkpoint_is_gone(asked, refused):
    write_rows(2)
    asked(JOB)
    for part in Path("out.jsonl.checkpoint").iterdir():
        part.unlink()
    refused(JOB)


def test_a_run_in_which_every_row_fails_leaves_the_output(asked, server):
    write_rows(5)
    asked(JOB)
    before = Path("out.jsonl").read_bytes()
    server.intercept = lambda request: None if request.is_probe else error(400)
    asked(f"{JOB} --fresh", status=1)
    assert Path("out.jsonl").read_bytes() == before


def test_outputs_in_the_inputs_folder_are_told_by_the_record(asked, refused):
    Path("data").mkdir()
    Path("data/a.csv").write_text("text\nx\n")
    Path("data/train.csv").write_text("text,response\ny,mine\n")
    job = "--input data --prompt {text} --output data/"
    refused(f"{job}train.csv")
    assert asked(f"{job}v1.csv") == asked(f"{job}v2.csv") == ["x", "y"]
    assert asked("--input 'data/v*.csv' --prompt {answer} --output next.csv") == list("XXYY")


def test_fewer_shards_leave_none_of_the_old_ones(asked, refused):
    write_rows(8)
    asked(f"{JOB} --num_shards 4")
    other = "--input in.jsonl --prompt 'Say {text}' --num_shards 2"
    refused(other)
    asked(f"{other} --overwrite")
    rows = [row for path in Path().glob("out-*") for row in read_jsonl(path)]
    assert [row["answer"][:3] for row in rows] == ["SAY"] * 8


def test_a_link_to_the_output_shares_its_lock(run):
    write_rows(1)
    os.mkdir("out.jsonl.checkpoint")
    os.symlink("out.jsonl", "link.jsonl")
    fcntl.flock(held := os.open("out.jsonl.checkpoint", os.O_RDONLY), fcntl.LOCK_EX)
    assert "Another run" in run(f"{JOB} --output link.jsonl").err
    os.close(held)


def test_another_urls_answers_are_reused_only_if_the_user_says_so(asked, run, server):
    write_rows(3)
    with Server() as first:
        run(f"{JOB} --estimate --engine {first.url}")
    err = run(f"{JOB} --limit 1 --checkpoint_dir out.jsonl.checkpoint --output try.jsonl").err
    assert (len(server.requests), "--engine_arg same_as=" in err) == (1, True)
    assert asked(f"{JOB} --engine_arg same_as={first.url}") == []


def test_nothing_is_more_open_than_the_input(asked):
    write_rows(2, r1="too long")
    os.chmod("in.jsonl", 0o600)
    asked(JOB, status=3)
    made = [Path("out.jsonl"), Path("out.failed.jsonl"), *Path("out.jsonl.checkpoint").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600}


def test_a_last_save_that_fails_is_an_error(run, monkeypatch):
    write_rows(3)
    monkeypatch.setattr(
        "beam_vllm._steps.checkpoint.create_plain",
        lambda _: open("/dev/full", "wb"),  # noqa: SIM115
    )
    status, _, err = run(f"{JOB} --estimate")
    assert (status, "Cannot save" in err, "are saved" in err) == (1, True, False)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet", "out.xlsx"])
def test_retry_takes_a_corrected_and_extended_input(asked, server, output):
    server.respond = lambda prompt: f"+{prompt}\r\nend"
    write_rows(6, r1="too long")
    asked(f"{JOB} --output {output}", status=3)
    write_rows(7, r1="short", r2="row  2")
    flags = f"{JOB} --output {output} --retry_failed --checkpoint_dir elsewhere"
    assert asked(flags) == ["row  2", "row 6", "short"]
    assert asked(flags) == []
    asked(f"--input {output} --prompt '{{text}}|{{answer}}' --output back.jsonl")
    rows = read_jsonl("back.jsonl")
    assert [row["answer"] for row in rows] == [f"+{row['text']}\r\nend" for row in rows]
    assert (len(rows), "answered_by" in rows[0]) == (7, False)


def test_answered_by_names_the_setting_that_differs(asked, server):
    write_rows(2)
    server.intercept = lambda r: (
        error(400) if r.prompt == "row 1" and "max_tokens" not in r.body else None
    )
    asked(JOB, status=3)
    asked(f"{JOB} --retry_failed --max_tokens 9")
    assert [row["answered_by"] for row in read_jsonl("out.jsonl")] == ["m", "m (max_tokens=9)"]
