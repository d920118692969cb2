import pytest


@pytest.fixture(autouse=True)
def release_servers():
    """Unlike other tests, these share each engine's server, which takes minutes to start."""
