import pytest

from tests.cli.models import last_word


@pytest.fixture
def engine(server, tmp_path, monkeypatch):
    """The keys of a job on the scripted model, which runs in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    server.intercept = lambda request: None if "input" in request.body else last_word(request)
    return {"model": "m", "engine": server.url, "engine_arg": {"dialect": "vllm"}}
