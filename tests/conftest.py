import os
import shutil
import tempfile

import pytest

import beam_vllm
from beam_vllm._pump import registry
from beam_vllm.testing import FakeEngine
from tests.scripted import Script
from tests.stand_in_vllm import StandInVLLM

# A home of their own keeps the tests away from any real job's servers.
_HOME = tempfile.mkdtemp(prefix="bv-", dir="/tmp")
os.environ["BEAM_VLLM_HOME"] = _HOME


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group stays on one worker, so real engines run one at a time, and files share fixtures."""
    for item in items:
        is_real = item.path.parent.name == "real" or item.get_closest_marker("engines")
        item.add_marker(pytest.mark.xdist_group("real" if is_real else item.path.stem))


def pytest_unconfigure():
    registry.shut_down()
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def release_servers():
    """A process keeps its leases for good, so each test's servers would otherwise pile up."""
    yield
    registry.shut_down(wait=False)


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture
def completions(script):
    """Makes completions handlers on the scripted engine."""
    engine = FakeEngine(script)
    return lambda *args, **keywords: beam_vllm.VLLMCompletionsModelHandler(
        "m", *args, engine=engine, **keywords
    )


@pytest.fixture
def chat(script):
    engine = FakeEngine(script)
    return lambda *args, **keywords: beam_vllm.VLLMChatModelHandler(
        "m", *args, engine=engine, **keywords
    )


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    return StandInVLLM(tmp_path / "engine", monkeypatch)
