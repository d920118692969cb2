"""A local model's server is known by its weights."""

import os
from pathlib import Path

import psutil
import pytest

from beam_vllm import EngineError, Request, VLLMCompletionsModelHandler, run
from beam_vllm.testing import FakeEngine
from tests.support import generate, infer, shut_down, wait_until


class Model:
    """Its engine answers with what the folder held when it started, and with its process id."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.train("first")
        weights = folder / "model.safetensors"

        def respond(prompt, _body=None, _loaded=[]):  # noqa: B006
            _loaded.append(Path(weights).read_text())
            return f"{_loaded[0]} {os.getpid()}"

        self.engine = FakeEngine(respond)

    def train(self, text):
        (self.folder / "model.safetensors").write_text(text)

    def handler(self, **keywords):
        return VLLMCompletionsModelHandler(self.folder, engine=self.engine, **keywords)


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path / "model")


def answer(handler, loaded=None):
    (result,) = handler.run_inference(["a"], loaded or handler.load_model())
    weights, pid = result.inference.text.split()
    return weights, psutil.Process(int(pid))


def test_each_handler_gets_its_own_weights_and_earlier_servers_give_way(model):
    first, first_engine = answer(model.handler(keep_warm="10m"))
    shut_down(wait=False)  # As if that were an earlier script.
    model.train("second")
    second, second_engine = answer(handler := model.handler(keep_warm="10m"))
    model.train("third")
    third = run(["a"], model.handler())[0]["answer"]
    assert (first, second, third.split()[0]) == ("first", "second", "third")
    assert generate(["a"], handler).texts == {"a": third}
    wait_until(lambda: not first_engine.is_running() and not second_engine.is_running())


def test_a_retrained_adapter_gets_a_new_server(model):
    handler = VLLMCompletionsModelHandler("m", engine=model.engine, adapters={"a": model.folder})
    for weights in ("first", "second"):
        model.train(weights)
        assert infer([Request("a", adapter="a")], handler)[0].text.startswith(weights)


def test_a_running_job_never_changes_its_weights(model):
    handler = model.handler()
    loaded = handler.load_model()
    _, engine = answer(handler, loaded)
    model.train("second")
    assert answer(handler, loaded) == ("first", engine)
    engine.kill()
    with pytest.raises(EngineError, match="changed while the job ran"):
        answer(handler, loaded)
