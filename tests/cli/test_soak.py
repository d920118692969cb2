"""A short soak. `make soak` is the long one."""

import subprocess
import sys

from tests.support import ROOT


def test_a_job_with_a_program_survives_random_faults():
    flags = "--first_seed 1 --seeds 1 --rows 3000 --spell_seconds 0.5"
    soak = subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", *flags.split()],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert soak.stdout.endswith("2 of 2 trials passed.\n"), soak.stdout + soak.stderr
