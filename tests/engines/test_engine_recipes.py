"""How each recipe starts its server, seen from a stand-in for that server."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from beam_vllm import (
    ConfigError,
    EngineError,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
    engines,
)
from beam_vllm.engines import VLLM, Aphrodite, Command, LightLLM, LlamaCpp, SGLang, Spyre
from tests import http_server
from tests.stand_in_vllm import StandInVLLM, show_gpus
from tests.support import ROOT

STAND_IN = http_server.__file__
SHAPES = {"batch_sizes": [4, 1], "prompt_lengths": [64, 256], "new_tokens": [20, 100]}
MODULES = [
    "aphrodite/entrypoints/cli/main.py",
    "lightllm/server/api_server.py",
    "sglang/launch_server.py",
    "vllm/entrypoints/cli/main.py",
]


@pytest.fixture
def python(tmp_path):
    """The interpreter of an environment in which every engine is the stand-in."""
    for module in MODULES:
        (tmp_path / module).parent.mkdir(parents=True)
        shutil.copy(STAND_IN, tmp_path / module)
    run = f"PYTHONPATH={shlex.quote(str(tmp_path))} exec {shlex.quote(sys.executable)} -S"
    for name, command in {"python": run, "llama-server": f"{run} {shlex.quote(STAND_IN)}"}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\n{command} "$@"\n')
        (tmp_path / name).chmod(0o755)
    return tmp_path / "python"


@pytest.fixture(autouse=True)
def four_gpus(tmp_path, monkeypatch):
    show_gpus(4, tmp_path, monkeypatch)


class Seen:
    def __init__(self, engine, flags=None, model="org/model", **keywords):
        handler = VLLMChatModelHandler(model, vllm_server_kwargs=flags, engine=engine, **keywords)
        (result,) = handler.run_inference(["Hi"], handler.load_model())
        vars(self).update(json.loads(result.inference.text))

    def __getitem__(self, flag):
        return self.argv[self.argv.index(flag) + 1]


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    return tmp_path / "chat.jinja"


def test_aphrodite(python):
    seen = Seen(Aphrodite(python=python), {"tensor-parallel-size": 2})
    assert seen.argv[:2] == ["serve", "org/model"]
    assert seen["--data-parallel-size"] == "2"
    assert seen.env["APHRODITE_NO_USAGE_STATS"] == "1"
    assert "--trust-remote-code" not in seen.argv


def test_spyre_2_takes_no_gpu(python):
    seen = Seen(Spyre(python=python))
    assert seen.env["VLLM_PLUGINS"] == "sendnn_inference"
    assert seen.env["MASTER_PORT"].isdigit()
    assert "--data-parallel-size" not in seen.argv


def test_spyre_1_warms_up_its_shapes(python, monkeypatch):
    monkeypatch.setenv("VLLM_SPYRE_USE_CB", "1")
    env = Seen(Spyre(python=python, version=1, **SHAPES)).env
    assert env["VLLM_PLUGINS"] == "spyre"
    assert {name: value for name, value in env.items() if name.startswith("VLLM_SPYRE")} == {
        "VLLM_SPYRE_WARMUP_BATCH_SIZES": "4,1",
        "VLLM_SPYRE_WARMUP_PROMPT_LENS": "64,256",
        "VLLM_SPYRE_WARMUP_NEW_TOKENS": "20,100",
        "VLLM_SPYRE_USE_CB": "0",
    }


def test_spyre_2_warms_up_shapes_for_embeddings(python):
    engine = Spyre(python=python, batch_sizes=[8], prompt_lengths=[128])
    with VLLMEmbeddingsModelHandler("org/model", engine=engine).client() as client:
        reply = client.chat.completions.create(model="m", messages=[])
    env = json.loads(reply.choices[0].message.content)["env"]
    assert env["SENDNN_INFERENCE_WARMUP_BATCH_SIZES"] == "8"
    assert env["SENDNN_INFERENCE_WARMUP_PROMPT_LENS"] == "128"


def test_spyre_names_the_version_that_is_installed(python):
    info = python.parent / "vllm_spyre-1.10.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vllm-spyre\nVersion: 1.10.0\n")
    with pytest.raises(ConfigError, match=r"Use Spyre\(version=1\)"):
        Seen(Spyre(python=python))


def test_sglang(python, template):
    flags = {"tensor-parallel-size": 2, "max-model-len": 999, "enable-torch-compile": True}
    seen = Seen(SGLang(python=python), flags, chat_template_path=template)
    assert (seen["--model-path"], seen["--host"]) == ("org/model", "127.0.0.1")
    assert (seen["--tp-size"], seen["--dp-size"], seen["--context-length"]) == ("2", "2", "999")
    assert Path(seen["--chat-template"]).read_text() == "{{ messages }}"
    assert {"--enable-torch-compile", f"--api-key={seen.key}"} <= set(seen.argv)
    command_lines = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
    assert not [line for line in command_lines if seen.key in line]


def test_sglang_says_when_gpus_are_too_few(python):
    with pytest.raises(ConfigError, match="ask for 8 GPUs, but this machine shows 4"):
        Seen(SGLang(python=python), {"tp": 4, "dp": 2})


def test_llama_cpp_is_found_beside_the_interpreter(python, template):
    flags = {"max-num-seqs": 3, "max-model-len": 1000, "ngl": 20}
    seen = Seen(LlamaCpp(python=python), flags, "/m/a.gguf", chat_template_path=template)
    assert seen["--model"] == seen["--alias"] == seen.body["model"] == "/m/a.gguf"
    assert (seen["--parallel"], seen["--ctx-size"], seen["--gpu-layers"]) == ("3", "3000", "20")
    assert seen["--host"].endswith(".sock")
    assert Path(seen["--chat-template-file"]).read_text() == "{{ messages }}"


def test_llama_cpp_takes_a_repository(python):
    seen = Seen(LlamaCpp(binary=python.parent / "llama-server"), {"served-model-name": "short"})
    assert (seen["--hf-repo"], seen["--alias"], seen.body["model"]) == (
        "org/model",
        "short",
        "short",
    )


def test_a_missing_llama_cpp_says_how_to_name_it(tmp_path):
    with pytest.raises(EngineError, match=r"LlamaCpp\(binary="):
        Seen(LlamaCpp(binary=tmp_path / "absent"))


def test_lightllm(python, tmp_path):
    seen = Seen(LightLLM(python=python), {"max-num-seqs": 9, "data_type": "bf16"}, str(tmp_path))
    assert seen["--model_dir"] == seen["--model_name"] == str(tmp_path)
    assert (seen["--running_max_req_size"], seen["--data_type"]) == ("9", "bf16")
    assert (seen["--host"], seen["--output_constraint_mode"]) == ("127.0.0.1", "xgrammar")
    assert seen["--nccl_port"] != seen["--port"]


def test_lightllm_needs_a_folder(python):
    with pytest.raises(ConfigError, match="Download the model"):
        Seen(LightLLM(python=python))


def test_command_on_a_port(python):
    argv = ["{python}", STAND_IN, "{model}", "--host", "127.0.0.1", "--port", "{port}"]
    seen = Seen(Command(argv, python=python, env={"KEY": "{api_key}"}), {"threads": 2})
    assert (seen.argv[0], seen.argv[-2:]) == ("org/model", ["--threads", "2"])
    assert seen.env["PYTHONPATH"] == str(python.parent)
    assert seen.env["KEY"] == seen.key != ""


def test_command_on_a_socket_with_a_dialect():
    engine = Command(["{python}", STAND_IN, "--uds", "{socket}"], dialect=LlamaCpp())
    handler = VLLMCompletionsModelHandler("org/model", engine=engine)
    (result,) = handler.run_inference(["Hi"], handler.load_model(), {"repetition_penalty": 1.5})
    assert json.loads(result.inference.text)["body"]["repeat_penalty"] == 1.5


def test_a_server_on_a_socket_gets_a_requests_own_headers():
    engine = Command(["{python}", STAND_IN, "--uds", "{socket}"])
    handler = VLLMCompletionsModelHandler("org/model", engine=engine)
    own = {"extra_headers": {"Authorization": "Bearer mine"}}
    (result,) = handler.run_inference(["Hi"], handler.load_model(), own)
    assert json.loads(result.inference.text)["key"] == "mine"


def handler(engine, flags=None, **keywords):
    return VLLMChatModelHandler("m", vllm_server_kwargs=flags, engine=engine, **keywords)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Spyre(version=3), "must be 1 or 2"),
        (lambda: Spyre(**SHAPES), "pass version=1"),
        (lambda: Spyre(version=1, **{**SHAPES, "new_tokens": [20]}), "equally long"),
        (lambda: Spyre(batch_sizes=[1], prompt_lengths=[100]), "multiples of 64"),
        (lambda: Spyre(batch_sizes=4, prompt_lengths=[64]), "list of positive integers"),
        (lambda: Spyre(batch_sizes=[4]), "both batch_sizes and prompt_lengths"),
        (lambda: handler(Spyre(batch_sizes=[1], prompt_lengths=[64])), "embeddings only"),
        (lambda: handler(Spyre(version=1, batch_sizes=[1], prompt_lengths=[64])), "new_tokens"),
        (lambda: handler(SGLang(), {"port": 1}), 'Remove "port"'),
        (lambda: handler(SGLang(), {"tp": 1, "tensor-parallel-size": 2}), "Keep one"),
        (lambda: handler(SGLang(), adapters={"a": "b"}), 'not support "adapters"'),
        (lambda: handler(LlamaCpp(), {"c": 1, "max-model-len": 2}), "Keep one"),
        (lambda: handler(LlamaCpp(), {"np": "many"}), "positive number"),
        (lambda: LlamaCpp(python="a", binary="b"), "not both"),
        (lambda: handler(LightLLM(), {"output_constraint_mode": "none"}), "xgrammar"),
        (lambda: VLLMEmbeddingsModelHandler("m", engine=LightLLM()), 'not support "embeddings"'),
        (lambda: Command("serve --port {port}"), "list of strings"),
        (lambda: Command(["serve"]), "either"),
        (lambda: Command(["serve", "{port}"], python="python3"), "no effect"),
        (lambda: Command(["serve", "{port}"], dialect="vllm"), "dialect must be an engine"),
        (
            lambda: handler(Command(["serve", "{port}"], dialect=VLLM()), chat_template_path="t"),
            'not support "chat_template"',
        ),
    ],
)
def test_mistakes_are_refused_at_construction(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_the_table_in_the_docs_shows_the_declared_features():
    page = (ROOT / "docs/reference/engines.md").read_text()
    table = re.search(r"^\| Feature .*?\n\n", page, re.M | re.S)[0].strip().splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    documented = {
        name: {row[0] for row in rows if row[column] == "yes"}
        for column, name in enumerate(header[1:], start=1)
    }
    needs = {"Command": [["serve", "{port}"]], "Endpoint": ["http://localhost/v1"]}
    built = {name: getattr(engines, name)(*needs.get(name, [])) for name in engines.__all__}
    built["Spyre 1.x"] = Spyre(version=1)
    assert documented == {name: engine.features for name, engine in built.items()}


def vllm_of(version, folder, monkeypatch):
    vllm = StandInVLLM(folder, monkeypatch)
    vllm.set_version(version)
    return VLLM(python=vllm.python)


def test_a_vllm_that_is_too_old_is_refused_by_its_version(tmp_path, monkeypatch):
    handler = VLLMChatModelHandler("m", engine=vllm_of("0.22.1", tmp_path, monkeypatch))
    with pytest.raises(ConfigError, match=r"VLLM 0\.22, and the oldest that works is 0\.23"):
        handler.load_model()


@pytest.mark.parametrize(("version", "is_current"), [("0.23.0", False), ("0.1.dev7+g1", True)])
def test_an_older_vllm_is_sent_no_field_that_it_would_ignore(
    tmp_path, monkeypatch, version, is_current
):
    engine = vllm_of(version, tmp_path, monkeypatch)
    assert engine.takes("completions", "logprob_token_ids") is is_current
    assert engine.takes("completions", "top_k")


@pytest.mark.parametrize("engine", [VLLM(), Aphrodite(), LlamaCpp()])
def test_the_hubs_token_stays_off_the_command_line(engine):
    launch = engine.launch(engines.Settings("org/model", {"hf-token": "hf_secret"}))
    assert launch.env["HF_TOKEN"] == "hf_secret"
    assert "hf_secret" not in " ".join(launch.argv)
