"""Tests here run on real vLLM, and share one server: the default one for MODEL."""

import contextlib
import subprocess
import sys

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HOLD = f"""
import sys
from beam_vllm import VLLMCompletionsModelHandler
with VLLMCompletionsModelHandler({MODEL!r}).client():
    print("ready", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def held_server():
    argv = [sys.executable, "-c", _HOLD]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield holder


@pytest.fixture(scope="session")
def model():
    """The model's name. Any handler for it with no server flags, in any process, is served."""
    with held_server():
        yield MODEL
