"""Try, look, estimate, and only then pay."""

import json
import os
import pathlib
import random
import re
import shlex
import threading
import time

import pytest

from tests.support import main, read_jsonl, wait_until, write_jsonl


@pytest.fixture
def tryout(cli, server):
    return lambda flags: cli(f"--model m --engine {server.url} --engine_arg dialect=vllm {flags}")


def test_with_no_output_answers_go_into_a_pipe_as_json_lines(tryout):
    write_jsonl("in.jsonl", ["a", "too long", "b", "unused"])
    status, out, err = tryout("--input in.jsonl --limit 3")
    rows = list(map(json.loads, out.splitlines()))
    assert [row.get("answer", row.get("error_kind")) for row in rows] == [
        "A",
        "invalid_request",
        "B",
    ]
    assert "--too_long truncate or --too_long split" in rows[1]["error"]
    assert (status, "2 answered, 1 failed" in err, len(os.listdir())) == (3, True, 2)


def test_a_terminal_gets_a_table(tryout, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    out = tryout("--input reviews.csv --prompt 'Please rate this review: {review}' --limit 1").out
    assert out.splitlines() == [
        "id   Review      answer",
        "---  ----------  ----------------------",
        "007  très {bon}  PLEASE RATE THIS",
        "                 REVIEW: TRÈS {BON}",
        "---  ----------  ----------------------",
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--input in.jsonl",
        "--input in.jsonl --group_by_prefix --no_chat",
        "--input in.jsonl --reask 1 --choices 'ROW 1,ROW 2'",
        "--input in.jsonl --task embed",
    ],
)
def test_a_try_gives_the_rows_of_a_job_and_each_resumes_the_other(tryout, server, flags):
    write_jsonl("in.jsonl", ["too long", *(f"row {n % 4}" for n in range(6))])
    flags += " --limit 7 --checkpoint_dir"
    tried = tryout(f"{flags} a").out
    tryout(f"{flags} b --output out.jsonl")
    server.requests.clear()
    assert tryout(f"{flags} b").out == tried
    tryout(f"{flags} a --output again.jsonl")
    rows, written = list(map(json.loads, tried.splitlines())), read_jsonl("out.jsonl")
    assert [row for row in rows if "error" not in row] == written == read_jsonl("again.jsonl")
    assert len(rows) == 7 and len(written) >= 3
    assert not {row["prompt"] for row in written} & {r.prompt for r in server.requests}


def test_an_estimate_samples_the_whole_input_and_saves_its_answers(cli):
    draw = random.Random(0)
    lengths = sorted(round(draw.lognormvariate(2.5, 1)) + 1 for _ in range(1500))
    write_jsonl(
        "in.jsonl", [f"{n:04}" + " word" * (length - 1) for n, length in enumerate(lengths)]
    )
    flags = "--model m --engine tests.cli.recipes:echo --input in.jsonl --output out.jsonl"
    flags += " --max_tokens 30 --max_in_flight 16"
    status, out, _ = cli(f"{flags} --estimate 300 --price_per_hour 2")

    def figure(name):
        return float(re.search(rf"{name}: +([\d,.]+)%? \(", out)[1].replace(",", ""))

    assert figure("Prompt tokens") == pytest.approx(sum(lengths), rel=0.02)
    assert figure("Answer tokens") == pytest.approx(sum(min(n, 30) for n in lengths), rel=0.1)
    assert figure("Cut off") == pytest.approx(sum(n > 30 for n in lengths) / 15, abs=1)
    assert (status, figure("Too long"), "Cost:" in out, os.path.exists("out.jsonl")) == (
        0,
        0,
        True,
        False,
    )
    assert "1,500 answered (300 from the checkpoint)" in cli(flags).err


@pytest.mark.parametrize(("rows", "advice"), [(120, []), (2000, ["192"])])
def test_a_sample_that_is_answered_in_one_batch_gives_a_range(run, server, rows, advice):
    batch = threading.Barrier(9, action=lambda: time.sleep(0.5))

    def respond(prompt):
        if len(server.requests) > 1:  # The first row goes alone.
            batch.wait(60)
        return prompt

    server.respond = respond
    write_jsonl("in.jsonl", [f"row {number}" for number in range(rows)])
    out = run("--input in.jsonl --max_in_flight 64 --estimate 10 --price_per_hour 0.8").out
    low, high = (
        sum(int(part) * 60**power for power, part in enumerate(reversed(end.split(":"))))
        for end in re.search(r"Time: +([\d:]+) to ([\d:]+)", out).groups()
    )
    # A batch takes at least half a second, whether it holds the sample's 9 rows or all 64.
    assert 0.25 * rows / 64 <= low < high >= 0.5 * rows / 9
    assert min(map(float, re.search(r"Cost: +([\d.]+) to ([\d.]+)", out).groups())) > 0
    assert re.findall(r"--estimate (\d+)", out) == advice
    assert "19 times in 20" not in out


def test_the_summary_shows_labels_lengths_and_cut_off_failures(run, server):
    write_jsonl("in.jsonl", [*"aaab", "ramble"])
    server.respond = lambda prompt: "yes" if prompt == "a" else "no"
    err = run("--input in.jsonl --choices yes no").err
    assert "Labels:   yes 3 (75%), no 1 (25%)" in err
    assert "4 answered, 1 failed, 1 cut off" in err
    server.respond = lambda prompt: os.urandom(4).hex()
    assert "shortest 2, median 2" in run("--input in.jsonl --overwrite").err


def test_flags_take_files_and_a_single_choice_is_warned_of(run, server):
    pathlib.Path("labels.txt").write_text("a, b\r\n\r\nc\r\n", "utf-8-sig")
    pathlib.Path("prompt.txt").write_text("Rate:\n{review}\n")
    flags = "--prompt @prompt.txt --system @{id} --choices @labels.txt --no_show_form"
    run(f"--input reviews.csv --limit 1 {flags}")
    body = server.bodies[0]
    assert [turn["content"] for turn in body["messages"]] == ["@007", "Rate:\ntrès {bon}"]
    assert body["structured_outputs"] == {"choice": ["a, b", "c"]}
    assert (
        "write --choices @labels.txt"
        in run("--input reviews.csv --prompt {id} --choices labels.txt --overwrite").err
    )


def test_a_warm_server_serves_the_next_try_and_can_be_stopped(cli, capsys):
    def command(name):
        assert main([name]) == 0
        return capsys.readouterr().out

    flags = (
        "--model warm --engine tests.cli.recipes:echo --input reviews.csv --prompt {id} --limit 1"
    )
    assert "Starting warm" in cli(f"{flags} --keep_warm 15m").err
    assert "Starting warm" not in cli(flags).err
    assert re.search(r"warm: idle, and stops in 1[45] min [1-5]?\d s", command("status"))
    assert "Stopped warm." in command("stop")
    assert "warm" not in command("status")
    cli(f"{flags} --keep_warm 2.5s")
    wait_until(lambda: "warm" not in command("status"))


def test_stop_ends_only_the_model_that_it_names(cli, capsys):
    def command(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    flags = "--engine tests.cli.recipes:echo --input reviews.csv --prompt {id} --limit 1"
    for model in ("org/first", "org/second"):
        cli(f"--model {model} {flags} --keep_warm 15m")
    assert "org/first" in command("stop", "org/frist")
    assert "org/first: idle" in command("status", "org/first")
    assert command("stop", "org/first") == "Stopped org/first.\n"
    assert re.findall(r"^org/\w+", command("status"), re.MULTILINE) == ["org/second"]
    assert command("stop", "org/second") == "Stopped org/second.\n"


@pytest.mark.parametrize("command", ["run", "evaluate", "status", "stop"])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as ending:
        main([command, "--help"])
    assert ending.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: beam-vllm {command}")


def test_a_warm_server_gives_way_to_another_model(cli, vllm):
    vllm.show_gpus(1)
    flags = f"--engine_arg python={vllm.python} --input reviews.csv --prompt {{id}} --limit 1"
    assert [cli(f"--model {m} {flags}").status for m in ("a --keep_warm 1m", "b")] == [0, 0]
    assert not os.path.exists(f"/proc/{vllm.starts()[0]['pid']}")


def test_a_hint_is_a_flag_that_the_command_takes(cli, vllm):
    said = shlex.quote("say=ValueError: pass trust_remote_code=True")
    flags = (
        f"--model m --engine_arg python={vllm.python} --input reviews.csv --prompt {{id}} --limit 1"
    )
    hint = re.search(r"If you trust it, pass (.*)\.", cli(f"{flags} --server_flag {said}").err)[1]
    assert (cli(f"{flags} {hint}").status, "--trust-remote-code " in vllm.command()) == (0, True)


def test_a_column_is_not_mistaken_for_a_flag(run):
    write_jsonl("in.jsonl", [{"request_timeout": ""}])
    run("--input in.jsonl --prompt {request_timeout}")
    assert "'request_timeout' are empty" in read_jsonl("out.failed.jsonl")[0]["error"]
