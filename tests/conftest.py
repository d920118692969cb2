import os
import shutil
import tempfile

import pytest

from beam_vllm._pump import registry

# A home of their own keeps the tests away from any real job's servers.
_HOME = tempfile.mkdtemp(prefix="bv-", dir="/tmp")
os.environ["BEAM_VLLM_HOME"] = _HOME


def pytest_unconfigure():
    registry.shut_down()
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def release_servers():
    """A process keeps its leases for good, so each test's servers would otherwise pile up."""
    yield
    registry.shut_down(wait=False)
