"""Every command of the tutorial, on real vLLM. Its model needs a server of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import beam_vllm
from tests.support import ROOT, code_blocks


@pytest.mark.engines
def test_the_tutorial(tmp_path):
    shutil.copy(ROOT / "examples/tickets.csv", tmp_path)
    blocks = code_blocks("docs/start/tutorial.md", "sh")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    try:
        shell = subprocess.run(
            ["bash", "-e", "-c", "".join(blocks)],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
    finally:  # After a failure, the server would stay warm under the next test.
        for mark in Path(os.environ["BEAM_VLLM_HOME"]).glob("*/keep-warm"):
            mark.unlink()
    print(shell.stdout, shell.stderr)
    assert shell.returncode == 0
    for text in ("charged twice", "on 40 rows", "from 10 of 120", "Stopped"):
        assert text in shell.stdout
    assert "120 answered" in shell.stderr
    assert "Confusion matrix" in (tmp_path / "report.html").read_text()
    tables = [tmp_path / "sample.xlsx", tmp_path / "taught.xlsx"]
    bare, taught = beam_vllm.evaluate(*tables, gold="team").scores
    assert taught.accuracy > bare.accuracy
    (score,) = beam_vllm.evaluate(tmp_path / "labelled.csv", gold="team").scores
    assert score.rows == 80  # The model has no answer of its own for the corrected rows.
    rows = pd.read_csv(tmp_path / "labelled.csv").query("answered_by == 'corrections'")
    assert (len(rows), list(rows["answer"])) == (40, list(rows["team"]))
    assert score.interval[0] > 0.4  # Guessing gives 0.25.
