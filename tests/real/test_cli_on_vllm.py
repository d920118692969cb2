import collections
import csv
import shlex
import subprocess
import sys

from beam_vllm import run_job
from tests.support import ROOT, main, read_jsonl, saved_answers, wait_until, write_jsonl

EMPTY, OVER_LONG = 30, 60


def test_a_csv_comes_out_whole_after_a_kill_and_grows(model, tmp_path):
    rows = [{"id": f"{n:03}", "avis": f"Crème brûlée n°{n}, très bon"} for n in range(100)]
    rows[EMPTY]["avis"] = ""
    rows[OVER_LONG]["avis"] = "très long " * 9000
    with open(tmp_path / "avis.csv", "w", encoding="cp1252", newline="") as file:
        writer = csv.DictWriter(file, ["id", "avis"], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    argv = [sys.executable, "-m", "beam_vllm", "run", "--model", model, "--input", "avis.csv"]
    argv += ["--prompt", "Repeat: {avis}", "--output", "out.jsonl", "--max_tokens", "4"]
    argv += ["--temperature", "0", "--max_in_flight", "8", "--encoding", "cp1252"]

    checkpoint = tmp_path / "out.jsonl.checkpoint"
    with subprocess.Popen(argv, cwd=tmp_path) as first:
        wait_until(lambda: first.poll() is not None or saved_answers(checkpoint), 120)
        first.kill()
    assert not (tmp_path / "out.jsonl").exists()

    second = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
    assert second.returncode == 3, second.stderr
    assert "from the checkpoint" in second.stderr
    answered = read_jsonl(tmp_path / "out.jsonl")
    expected = [row for n, row in enumerate(rows) if n not in (EMPTY, OVER_LONG)]
    assert [{"id": row["id"], "avis": row["avis"]} for row in answered] == expected
    assert all(row["answer"] and 0 < row["completion_tokens"] <= 4 for row in answered)
    failed = read_jsonl(tmp_path / "out.failed.jsonl")
    assert [(row["id"], row["source_line"]) for row in failed] == [("030", 32), ("060", 62)]
    assert failed[1]["avis"] == rows[OVER_LONG]["avis"]

    with open(tmp_path / "avis.csv", "a", encoding="cp1252") as file:
        file.write("100;Trop sucré\n101;Trop salé\n")
    grown = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
    assert "100 answered (98 from the checkpoint)" in grown.stderr
    assert read_jsonl(tmp_path / "out.jsonl")[:98] == answered


STEPS = """
import asyncio
from typing import Literal, TypedDict

import pydantic

from beam_vllm import Request


class Place(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]


class Facts(TypedDict):
    city: str
    is_capital: bool


async def facts(row, ask) -> Facts:
    city, capital = await asyncio.gather(
        ask(Request(f"{row['text']} Which city?", choices=["Paris", "Rome"])),
        ask(Request(f"{row['text']} Is it a capital?", choices=["yes", "no"])),
    )
    return {"city": city.text, "is_capital": capital.text == "yes"}
"""


def test_whole_jobs_need_no_glue(model, tmp_path, monkeypatch, capsys):
    def run(flags):
        argv = f"run --model {model} --input in.jsonl --output out.jsonl --overwrite {flags}"
        assert main(shlex.split(argv)) == 0
        return read_jsonl("out.jsonl")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps.py").write_text(STEPS)
    write_jsonl("in.jsonl", [{"text": "I live in Paris."}])

    (row,) = run("--program steps.py:facts")
    assert (row["city"] in ("Paris", "Rome"), type(row["is_capital"])) == (True, bool)

    ask = "--prompt '{text} Which city?'"
    (row,) = run(f"{ask} --schema steps.py:Place --confidence --temperature 0 --answer_column at")
    assert row["at_city"] == "Paris"
    assert 0.5 < row["at_city_confidence"] == row["at_confidence"] <= 1

    (row,) = run(f"{ask} --regex '[a-z]{{3}} (Paris|Rome)' --vote 3 --vote_on 'Paris|Rome'")
    assert row["confidence"] > 0.6

    two, three = (run(f"{ask} --max_tokens 3 --answers_per_row {n}") for n in (2, 3))
    assert ([row["sample"] for row in three], three[:2]) == ([0, 1, 2], two)
    assert "3 answered (2 from the checkpoint)" in capsys.readouterr().err


def test_the_examples_job_file_runs_from_another_folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = str(ROOT / "examples" / "triage.yaml")
    assert main(["run", path, "--sample", "8", "--output", "teams.jsonl"]) == 0
    rows = read_jsonl("teams.jsonl")
    assert len(rows) == 8 and all(0 < row["confidence"] <= 1 for row in rows)
    report = run_job(path, sample=8, output="teams.jsonl")
    assert report.labels["answer"] == collections.Counter(row["answer"] for row in rows)
    assert "8 from the checkpoint" in str(report)


def test_the_example_with_several_questions_asks_each_where_it_applies(model, tmp_path):
    path, output = ROOT / "examples" / "questions.yaml", tmp_path / "sorted.jsonl"
    assert run_job(path, sample=6, output=output).answered == 6
    for row in read_jsonl(output):
        assert row["urgent"] in ("yes", "no") and row["reply"] and 0 < row["topic_confidence"] <= 1
        assert (row["refund"] is not None) == (row["topic"] == "billing")
