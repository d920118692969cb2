"""Handlers and a command that ask the scripted server."""

import pytest

from beam_vllm import VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from tests.support import main, write_jsonl


@pytest.fixture
def handler(server):
    """A model that answers with its prompt."""
    server.respond = lambda prompt: prompt
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


@pytest.fixture
def model(server):
    """Makes handlers, by the name of their model."""
    return lambda name="m", **more: VLLMChatModelHandler(
        name, engine=Endpoint(server.url, dialect=VLLM()), **more
    )


@pytest.fixture
def command(server, handler, tmp_path, monkeypatch, capsys):
    """Runs the command on some rows, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def command(rows, *flags):
        write_jsonl("in.jsonl", rows)
        usual = f"run --model m --engine {server.url} --engine_arg dialect=vllm --input in.jsonl"
        return main([*usual.split(), *flags]), *capsys.readouterr()

    return command
