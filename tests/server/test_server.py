"""One server for each machine: how it is launched, shared and cleared away."""

import dataclasses
import logging
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import apache_beam as beam
import psutil
import pytest
from apache_beam.ml.inference.base import RunInference

from beam_vllm import EngineError, Generate, VLLMChatModelHandler, VLLMCompletionsModelHandler
from beam_vllm.engines import VLLM
from beam_vllm.testing import FakeEngine
from tests.stand_in_vllm import StandInVLLM
from tests.support import Sink, generate, group_members, infer, pipeline, program, wait_until


def handler(vllm, flags=None, **keywords):
    return VLLMCompletionsModelHandler("m", flags, engine=VLLM(python=vllm.python), **keywords)


def test_three_processes_and_two_steps_share_one_server(vllm):
    chat = VLLMChatModelHandler("m", None, {"max_model_len": 9}, engine=VLLM(python=vllm.python))
    with pipeline(3, "multi_processing") as p:
        first = (
            p
            | beam.Create(map(str, range(90)))
            | RunInference(handler(vllm, {"max-model-len": "9"}))
        )
        second, _ = first | beam.Reshuffle() | Generate(chat, request_fn=lambda r: r.inference.text)
        sink = Sink(second | beam.Map(lambda _: os.getpid()))
    pids = sink.read()
    assert (len(pids), len(set(pids)), len(vllm.starts())) == (90, 3, 1)


def test_it_stays_between_pipelines_and_other_flags_get_their_own(vllm):
    for flags in (None, None, {"seed": 1}):
        infer(["a"], handler(vllm, flags))
    assert len(vllm.starts()) == 2


def test_flags_of_every_type(vllm):
    flags = {
        "dtype": "half",
        "max_model_len": 512,
        "--gpu-memory-utilization": 0.5,
        "enforce-eager": True,
        "enable-prefix-caching": False,
        "disable-log-stats": False,
        "enable-lora": None,
        "served-model-name": ["alias", "other"],
        "limit-mm-per-prompt": {"image": 1},
        "structured-outputs-config.disable_any_whitespace": True,
    }
    assert infer(["a"], handler(vllm, flags))[0].model == "alias"
    for expected in (
        "serve m --uds ",
        "--dtype half ",
        "--max-model-len 512 ",
        "--gpu-memory-utilization 0.5 ",
        "--enable-lora --",
        "--enforce-eager --",
        "--no-enable-prefix-caching ",
        "--served-model-name alias other ",
        '--limit-mm-per-prompt {"image": 1} ',
        "--structured-outputs-config.disable_any_whitespace true ",
    ):
        assert expected in vllm.command()
    assert "log-stats" not in vllm.command()


def test_it_is_private_whatever_the_environment_says(vllm, tmp_path, monkeypatch):
    long_tmpdir = tmp_path / ("x" * 120)
    long_tmpdir.mkdir()
    monkeypatch.setenv("TMPDIR", str(long_tmpdir))
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    assert infer(["a"], handler(vllm, {"host": "0.0.0.0"}))[0].text == "a"
    assert "--host" not in vllm.command()
    (start,) = vllm.starts()
    socket = Path(start["argv"][start["argv"].index("--uds") + 1])
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    assert not psutil.Process(start["pid"]).net_connections("inet")
    assert (start["env"]["VLLM_NO_USAGE_STATS"], start["env"]["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert len(start["env"]["TMPDIR"]) < 60
    assert "--allowed-media-domains none.invalid" in vllm.command()
    assert "trust-remote-code" not in vllm.command()


def test_a_home_that_others_can_write_to_is_refused(vllm, monkeypatch):
    home = Path(os.environ["BEAM_VLLM_HOME"], "open")
    home.mkdir()
    home.chmod(0o777)
    monkeypatch.setenv("BEAM_VLLM_HOME", str(home))
    with pytest.raises(EngineError, match="BEAM_VLLM_HOME"):
        infer(["a"], handler(vllm))


_USER = """
import sys
from beam_vllm import VLLMCompletionsModelHandler
from beam_vllm.engines import VLLM

flags = {"stubborn": True, "slow": sys.argv[2] == "True" or []}
handler = VLLMCompletionsModelHandler("m", flags, engine=VLLM(python=sys.argv[1]))
with handler.client():
    print("ready", flush=True)
sys.stdin.read()
"""


def end_and_watch_the_group_go(vllm, ending):
    starting = ending == "kill while starting"
    with program(_USER, vllm.python, starting) as user:
        assert starting or user.stdout.readline() == "ready\n"
        engine = psutil.Process(wait_until(vllm.starts, 60)[0]["pid"])
        group, supervisor = os.getpgid(engine.pid), engine.parent()
        assert len(group_members(group)) == 3
        if ending == "exit":
            user.stdin.close()
            assert user.wait() == 0
        else:
            (supervisor if ending == "kill the supervisor" else user).kill()
        wait_until(lambda: not group_members(group) and not group_members(supervisor.pid), 15)


def test_the_whole_group_goes(tmp_path, monkeypatch):
    """Side by side, as each ending waits out the engine's time of grace."""
    endings = ["exit", "kill", "kill while starting", "kill the supervisor"]
    engines = [StandInVLLM(tmp_path / str(number), monkeypatch) for number in range(len(endings))]
    with ThreadPoolExecutor(len(endings)) as pool:
        list(pool.map(end_and_watch_the_group_go, engines, endings))


def test_a_killed_supervisor_costs_no_rows_and_leaves_one_engine(vllm):
    infer(["a"], handler(vllm))
    first = psutil.Process(vllm.starts()[0]["pid"])
    group = os.getpgid(first.pid)
    first.parent().kill()
    wait_until(lambda: first not in group_members(group))
    assert infer(["b"], handler(vllm))[0].text == "b"
    assert len(vllm.starts()) == 2
    assert not group_members(group)


@pytest.mark.parametrize(
    ("said", "hint"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "lower max-model-len"),
        ("ValueError: Cannot auto-fit max_model_len: not enough GPU memory", "ran out of memory"),
        ("RuntimeError: Could not find nvcc and default cuda_home", "vllm download-kernels"),
        ("OSError: m is not a local folder and is not a valid model identifier", "was not found"),
        ("OSError: You are trying to access a gated repo.", "HF_TOKEN"),
        ("main.py: error: unrecognized arguments: --dtyp", "refused a flag"),
        ("ModuleNotFoundError: No module named 'vllm'", "pip install"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12020).", "580"),
        ("RuntimeError: Insufficient space in /dev/shm for a buffer", "--shm-size"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC", "build-essential"),
        ("main.c:5:10: fatal error: Python.h: No such file or directory", "python3-dev"),
    ],
)
def test_a_failed_start_is_tried_once_and_explained(vllm, said, hint):
    output = f"(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1] {said}\nRuntimeError: See above."
    doomed = handler(vllm, {"say": output, "hf-token": "hf_secret"})
    for _ in range(2):
        with pytest.raises(EngineError) as caught:
            infer(["a"], doomed)
    message = str(caught.value)
    assert f"\n  {said}\n" in message
    assert hint in message
    assert "-m vllm.entrypoints.cli.main serve m" in message
    assert "hf_secret" not in message
    assert len(vllm.starts()) == 1


def test_a_new_handler_tries_a_failed_start_again(vllm):
    for _ in range(2):
        with pytest.raises(EngineError):
            infer(["a"], handler(vllm, {"say": "no"}))
    assert len(vllm.starts()) == 2


def test_the_engine_finds_its_own_environments_programs(vllm, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    infer(["a"], handler(vllm))
    assert vllm.starts()[0]["env"]["PATH"].startswith(os.path.dirname(vllm.python) + os.pathsep)


def test_an_interpreter_without_vllm(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    with pytest.raises(EngineError, match=r"not installed.*pip install"):
        infer(["a"], VLLMCompletionsModelHandler("m", engine=VLLM(python=tmp_path / "bin/python")))


def test_start_up_shows_progress_and_has_a_deadline(vllm, caplog):
    caplog.set_level(logging.DEBUG, logger="beam_vllm")
    with pytest.raises(EngineError, match=r"not ready after 3 s.*startup_timeout"):
        infer(["a"], handler(vllm, {"slow": True}, startup_timeout=3))
    assert "Starting m" in caplog.text
    assert "Loading weights" in caplog.text


class EngineOfUnknownSize(FakeEngine):
    def launch(self, settings):
        return dataclasses.replace(super().launch(settings), running_metric="unreported")


def test_the_window_grows_to_fill_a_large_engine(script):
    def release_when_full():
        try:
            return wait_until(lambda: len(script.asked()) == 400, seconds=120)
        finally:
            script.release_waiting()

    engine = EngineOfUnknownSize(script)
    handler = VLLMCompletionsModelHandler("m", {"max-num-seqs": 512}, engine=engine)
    with ThreadPoolExecutor() as pool:
        was_full = pool.submit(release_when_full)
        run = generate([f"WAIT {n}" for n in range(400)], handler)
    assert (was_full.result(), len(run.results)) == (True, 400)


def test_a_forked_process_and_its_parent_both_get_answers():
    code = """if True:
        import os
        from beam_vllm import VLLMCompletionsModelHandler
        from beam_vllm.testing import FakeEngine

        handler = VLLMCompletionsModelHandler("m", engine=FakeEngine())
        model = handler.load_model()

        def say(text):
            print(list(handler.run_inference([text], model))[0].inference.text, flush=True)

        say("before")
        if not os.fork():
            say("child")
            os._exit(0)
        os.wait()
        say("after")
    """
    with program(code) as process:
        assert process.communicate(timeout=60)[0].split() == ["before", "child", "after"]
