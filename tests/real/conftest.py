"""Tests here run on real vLLM, and share one server: the default one for MODEL."""

import os

import pytest

from tests.support import program, run_program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The references are in float32. A flag would not reach the examples, which share the server too.
os.environ["BEAM_VLLM_CPU_DTYPE"] = "float32"
# The other tests keep a core busy, and threads on every core would all wait for that one.
os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "1")

_HOLD = f"""
import sys
from beam_vllm import VLLMCompletionsModelHandler
with VLLMCompletionsModelHandler({MODEL!r}).client():
    print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="session")
def holder():
    """The process whose lease keeps the server up between tests."""
    with program(_HOLD) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


@pytest.fixture
def model(holder):
    """The model's name. Any handler for it with no server flags, in any process, is served."""
    assert holder.poll() is None
    return MODEL


@pytest.fixture
def run_example(capsys):
    """Runs a program of examples/ as the main module, and returns what it printed."""

    def run_example(name):
        assert run_program(name) == 0
        return capsys.readouterr().out

    return run_example


def pytest_collection_modifyitems(items):
    """Real engines take longest, so go first. The shared one is gone before the others start."""
    last = ["test_kills.py", "test_own_servers.py"]

    def place(item):
        is_real = item.path.parent.name == "real"
        return not is_real, last.index(item.path.name) if item.path.name in last else -1

    items.sort(key=place)
