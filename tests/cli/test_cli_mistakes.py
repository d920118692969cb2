import os
import pathlib

import pytest

from tests.support import main, write_jsonl

REVIEWS = "--input reviews.csv --prompt '{review}'"


@pytest.mark.parametrize(
    "flags, expected",
    [
        (f"{REVIEWS} --temprature 0", "Did you mean --temperature?"),
        (f"{REVIEWS} --min-p 0.1", "Did you mean --param min_p=VALUE?"),
        (f"{REVIEWS} --enforce-eager", "--server_flag enforce_eager"),
        (f"{REVIEWS} --direct-num-worker 2", "Did you mean --direct_num_workers?"),
        (f"{REVIEWS} --runner DataflwRunner", 'Did you mean "DataflowRunner"?'),
        (f"{REVIEWS} --param max_token=5", 'Did you mean "max_tokens"?'),
        (f"{REVIEWS} --task embedd", 'Did you mean "embed"?'),
        (f"{REVIEWS} --engine sglnag", 'Did you mean "sglang"?'),
        (f"{REVIEWS} --engine_arg api_key=X", 'Did you mean "api_key_env"?'),
        (f"{REVIEWS} --engine json:dumps", "not an engine"),
        (f"{REVIEWS} --limit 0", "--limit: '0' is not a whole number"),
        (f"{REVIEWS} --dtype half", "--server_flag"),
        (f"{REVIEWS} --no-chat --system hi", "--system has no effect with --no_chat"),
        (f"{REVIEWS} --regex a --choices a b", "--regex and --choices"),
        (f"{REVIEWS} --regex '(a'", "regex"),
        (f"{REVIEWS} --task select", "needs --choices"),
        (f"""{REVIEWS} --schema '{{"type": "obj"}}'""", "--schema is not a valid JSON Schema"),
        (f"{REVIEWS} --chat_template none.jinja", "No file matches none.jinja"),
        (f"{REVIEWS} --encoding latin99", "no text encoding 'latin99'"),
        (f"{REVIEWS} --output out.docx", "End it with one of .jsonl"),
        (f"{REVIEWS} --output ./reviews.csv", "would replace it"),
        (f"{REVIEWS} --output reviews.csv/out.csv", "Cannot write --output"),
        (f"{REVIEWS} --checkpoint_dir reviews.csv", "is a file"),
        (f"{REVIEWS} --output nowhere://out.csv", "nowhere://"),
        (f"{REVIEWS} --output .", "is a folder"),
        (f"{REVIEWS} --output out.parquet.gz", "only text formats are compressed"),
        (f"{REVIEWS} --streaming", "Remove --streaming"),
        (f"{REVIEWS} --temperature warm", "'warm' is not a number"),
        (f"{REVIEWS} --param seed", "NAME=VALUE"),
        (f"{REVIEWS} --temperature 0 --param temperature=1", "temperature is set twice"),
        (f"{REVIEWS} --price_per_hour 2", "needs --estimate"),
        (f"{REVIEWS} --estimate --retry_failed", "Remove --runner and --retry_failed"),
        (f"{REVIEWS} --retry_failed", "out.jsonl"),
        (f"{REVIEWS} --schema '{{oops}}'", "--schema is not JSON"),
        (f"{REVIEWS} --score mean", "--score needs --task select"),
        (f"{REVIEWS} --combine_prompt '{{answers}}'", "--too_long"),
        (f"{REVIEWS} --keep_warm long", "such as 90s"),
        (f"{REVIEWS} --delimiter ab", "--delimiter"),
        (f"{REVIEWS} --engine no_such_module:Engine", "Cannot import"),
        ("--input review.csv", "Did you mean reviews.csv?"),
        ("--input reviews.csv", "Its columns are 'id', 'Review'."),
        ("--input reviews.csv --prompt '{reveiw}'", "Did you mean {Review}?"),
        ("--input reviews.csv --prompt '{review.__class__}'", "has no such column"),
        ("""--input reviews.csv --prompt '{review} as {"a": 1}'""", "double it"),
        ("--input reviews.csv --prompt 'Rate it'", "--prompt names no column"),
        ("--input reviews.csv --prompt Rate {review}", "Put quotes around"),
        ("", "--input is missing"),
    ],
)
def test_a_mistake_is_explained_before_anything_starts(run, server, flags, expected):
    status, _, err = run(flags)
    assert expected in err
    assert (status, err.count("\n"), server.bodies) == (2, 1, [])
    assert os.listdir() == ["reviews.csv"]


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("in.csv", "prompt\n", "There are no rows in in.csv"),
        ("in.jsonl", "oops\n", "in.jsonl, line 1: not valid JSON"),
        ("in.json", "[" + '"fine",\n' * 2000 + "oops]", "in.json, line 2001"),
        ("in.jsonl", '{"prompt": "a", "messages": [1]}', "both a prompt and a messages column"),
    ],
    ids=range(4),
)
def test_a_bad_file_is_explained_before_anything_starts(run, server, name, content, expected):
    pathlib.Path(name).write_text(content)
    status, _, err = run(f"--input {name}")
    assert expected in err
    assert (status, server.bodies) == (2, [])


def test_a_program_is_refused_for_a_batch_file(run, server):
    line = {"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a"}}
    write_jsonl("batch.jsonl", [line])
    pathlib.Path("steps.py").write_text("async def main(row, ask): ...")
    status, _, err = run("--input batch.jsonl --program steps.py:main")
    assert (status, "--program" in err, server.bodies) == (2, True, [])


def test_a_job_that_fails_keeps_the_old_output(run):
    pathlib.Path("in.txt").write_text("too long\n" * 150)
    pathlib.Path("out.jsonl").write_text("old")
    status, _, err = run("--input in.txt --overwrite")
    assert (status, pathlib.Path("out.jsonl").read_text()) == (1, "old")
    assert "too long" in err
    assert "Traceback" not in err


def test_a_mistyped_command_gets_a_suggestion(capsys):
    assert main(["rnu"]) == 2
    assert 'Did you mean "run"?' in capsys.readouterr().err
