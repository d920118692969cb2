"""Killing real vLLM and its users. These tests restart the shared server, so they run last."""

import os
import threading

import httpx2
import psutil
import pytest

from beam_vllm import VLLMCompletionsModelHandler
from tests.real.conftest import MODEL
from tests.support import (
    generate,
    group_members,
    pipeline,
    program,
    saved_answers,
    wait_until,
)

SETTINGS = {"temperature": 0, "max_tokens": 6}
ROWS = [f"The number after {number} is" for number in range(48)]
_FINISHED = "vllm:request_success_total"


def api_process(model):
    home = os.environ["BEAM_VLLM_HOME"]
    (process,) = [
        process
        for process in psutil.process_iter(["cmdline"])
        if {model, "--uds"} <= set(words := process.info["cmdline"] or ())
        and any(word.startswith(home) for word in words)
    ]
    return process


def requests_finished(process):
    words = process.cmdline()
    transport = httpx2.HTTPTransport(uds=words[words.index("--uds") + 1])
    with httpx2.Client(transport=transport, trust_env=False, timeout=60) as http:
        lines = http.get("http://localhost/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(_FINISHED))


_KILLED = """
import sys, time
from beam_vllm import VLLMCompletionsModelHandler
from tests.real.test_kills import ROWS, SETTINGS
from tests.support import generate

stop_half_way = lambda row: time.sleep(600) if row == ROWS[24] else row
handler = VLLMCompletionsModelHandler(sys.argv[1])
keywords = {"inference_args": SETTINGS, "checkpoint_dir": sys.argv[2]}
generate(ROWS, handler, request_fn=stop_half_way, **keywords)
"""


def test_a_killed_pipeline_resumes(model, tmp_path):
    with program(_KILLED, model, tmp_path):
        wait_until(lambda: saved_answers(tmp_path) == 24, 90)
    handler = VLLMCompletionsModelHandler(model)
    run = generate(ROWS, handler, inference_args=SETTINGS, checkpoint_dir=tmp_path)
    assert (sorted(run.texts), run.counters["resumed_rows"]) == (sorted(ROWS), 24)


@pytest.fixture(scope="module")
def expected(holder):
    handler = VLLMCompletionsModelHandler(MODEL, max_in_flight=16)
    return generate(ROWS, handler, inference_args=SETTINGS).texts


@pytest.mark.parametrize(
    ("victim", "processes"),
    [("API process", 4), pytest.param("EngineCore", 1, marks=pytest.mark.engines)],
)
def test_a_sigkill_in_mid_run_loses_no_row(model, expected, tmp_path, victim, processes):
    handler = VLLMCompletionsModelHandler(model, max_in_flight=16 // processes)
    api = process = api_process(model)
    group, before, killed = os.getpgid(api.pid), requests_finished(api), tmp_path / "killed"
    if victim == "EngineCore":
        (process,) = [child for child in api.children() if "EngineCor" in child.name()]

    def kill():
        # By the engine's count: a worker may emit its first row only when all are answered.
        wait_until(lambda: requests_finished(api) > before, 120)
        process.kill()
        killed.touch()

    def hold_back_the_last(row):
        if row == last:
            wait_until(killed.exists, 120)
        return row

    last, killer = ROWS[-1], threading.Thread(target=kill)
    killer.start()
    p = pipeline(processes, "multi_processing")
    run = generate(ROWS, handler, p=p, request_fn=hold_back_the_last, inference_args=SETTINGS)
    killer.join()
    assert (run.texts, len(run.results), run.counters["restarts"]) == (expected, len(ROWS), 1)
    assert not group_members(group)


def test_no_process_is_left_once_the_last_user_is_killed(model, holder):
    group = os.getpgid(api_process(model).pid)
    assert len(group_members(group)) >= 3
    holder.kill()
    wait_until(lambda: not group_members(group), 15)
