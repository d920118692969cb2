"""The README's commands, the notebook and the recipes, on real vLLM."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager

from tests.support import ROOT, code_blocks, read_csv, read_jsonl, run_program


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Works in a folder that has a copy of the examples, with this environment's commands."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return tmp_path


def test_the_readmes_commands_and_its_pipeline(model, checkout):
    commands = re.sub(r"(?m)^(make|\. \.venv).*", "", "".join(code_blocks("README.md", "sh")))
    subprocess.run(["bash", "-e", "-c", commands], check=True)
    assert re.match(
        r"user: What is the capital of France\? => .*Paris", Path("out.txt").read_text()
    )
    teams = [row["answer"] for row in read_csv("triaged.csv")]
    assert len(teams) == 120 and set(teams) <= {"billing", "delivery", "repairs", "accounts"}

    (pipeline,) = code_blocks("README.md", "python")
    exec(pipeline, {})
    (answers,) = checkout.glob("answers.txt*")
    assert re.match(r"Why is the sky blue\? => \w", answers.read_text())


def test_the_notebook_scores_a_whole_job(model, checkout):
    text = Path("examples/first_job.ipynb").read_text()
    notebook = nbformat.reads(text.replace("HuggingFaceTB/SmolLM3-3B", model), as_version=4)
    nbformat.validate(notebook)
    kernel = AsyncKernelManager(transport="ipc", ip=str(checkout / "k"))
    nbclient.NotebookClient(notebook, km=kernel).execute(cwd="examples", cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert sum("Confusion matrix" in page for page in pages) == 2
    rows = read_csv("examples/labelled.csv")
    accuracy = sum(row["answer"] == row["team"] for row in rows) / 120
    assert "on 120 rows" in outputs[-1]["text"] and f"{accuracy:.1%}" in outputs[-1]["text"]


def test_the_nightly_job_labels_a_new_ticket(model, checkout, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "sqlite:///shop.db")
    with closing(sqlite3.connect("shop.db", isolation_level=None)) as shop:
        shop.execute("CREATE TABLE tickets AS SELECT 7 AS id, 'I was charged twice.' AS ticket")
        assert run_program("nightly_sql", f"--model={model}") == 0
        ((number, team, confidence, error),) = shop.execute("SELECT * FROM ticket_teams")
    assert (number, error) == (7, None)
    assert team in ("billing", "delivery", "repairs", "accounts") and 0 < confidence <= 1


@pytest.mark.engines
@pytest.mark.timeout(3600)
def test_the_recipes_as_their_page_gives_them(checkout):
    """They load SmolLM3-3B, which is too large for `make test`."""
    environment = {name: value for name, value in os.environ.items() if "_CPU_" not in name}
    commands = "".join(code_blocks("docs/guides/recipes.md", "sh"))
    subprocess.run(["bash", "-e", "-c", commands], check=True, env=environment)

    billing = [row["answer"] for row in read_csv("labelled.csv") if row["team"] == "billing"]
    assert sum(bool(re.search("bill|pay", answer)) for answer in billing) >= 20
    matches = {(r["left_id"], r["right_sku"]) for r in read_csv("pairs.csv") if r["same"] == "yes"}
    assert {("004", "B-02"), ("009", "D-72")} <= matches
    assert not [pair for pair in matches if pair[0] == "012"]
    best = [row["passage"] for row in read_jsonl("best.jsonl")]
    assert len(best) == 6 and "five working days" in best[0] and "vinegar" in best[3]
    with closing(sqlite3.connect("shop.db")) as shop:  # Both tables have `id` and `team`.
        (right,) = shop.execute("SELECT COUNT(*) FROM ticket_teams NATURAL JOIN tickets").fetchone()
    assert right >= 80
