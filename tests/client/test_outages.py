"""A row is blamed only while other rows are being answered."""

import os
import signal
import threading
import time

import pytest

from beam_vllm import (
    BeamVLLMError,
    EngineError,
    Request,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
)
from beam_vllm.engines import Command, Endpoint
from beam_vllm.testing import FakeEngine
from tests import http_server
from tests.http_server import DROP, HANG, Reply, error
from tests.scripted import Script, answer_to
from tests.support import generate, infer, program, saved_text, wait_until

ROWS = [f"row {n}" for n in range(300)]
SPELLS = {
    "404": error(404),
    "400": error(400),
    "503": error(503),
    "html": Reply(200, "<html>Back soon</html>"),
    "truncated": Reply(200, '{"choices": [{"mess'),
    "an error with 200": error(200),
    "dropped": DROP,
}


def hosted(server, **keywords):
    return VLLMChatModelHandler(
        "m", engine=Endpoint(server.url), **{"max_in_flight": 16, **keywords}
    )


def spell(server, reply, probes):
    """From the 50th row on everything fails, until that many probes have been sent."""
    server.intercept = lambda _: (
        reply if len(server.requests) >= 50 and len(server.probes) <= probes else None
    )


@pytest.mark.parametrize("reply", SPELLS.values(), ids=SPELLS)
def test_a_spell_costs_no_rows_and_stops_the_intake(server, reply):
    spell(server, reply, probes=2)
    run = generate(ROWS, hosted(server))
    assert run.texts == {row: row.upper() for row in ROWS}
    assert len(server.requests) < len(ROWS) + 80


def test_a_spell_that_does_not_end_is_the_engines_error(server):
    spell(server, error(404, "Gone fishing."), probes=1000)
    with pytest.raises(EngineError, match=r"startup_timeout.*404: Gone fishing") as caught:
        generate(ROWS, hosted(server, startup_timeout=1))
    assert (caught.value.setting, caught.value.value) == ("startup_timeout", 1)


@pytest.mark.parametrize("refuses_probes", [False, True])
def test_a_long_run_of_bad_rows_fails_one_by_one(server, refuses_probes):
    server.intercept = lambda request: error(400) if refuses_probes and request.is_probe else None
    bad = [f"too long {n}" for n in range(400)]
    run = generate(["a", *bad, "b"], hosted(server, max_in_flight=64))
    assert (set(run.texts), set(run.kinds)) == ({"a", "b"}, set(bad))
    assert {(failure.kind, failure.attempts) for failure in run.failures} == {
        ("invalid_request", 1)
    }


@pytest.mark.parametrize("hung", [1, 2])
def test_a_hung_request_on_an_endpoint_fails_by_itself(server, hung):
    server.intercept = lambda request: HANG if request.prompt.startswith("hang") else None
    run = generate(["a", *(f"hang {n}" for n in range(hung)), "b"], hosted(server, stall_timeout=2))
    assert (set(run.texts), list(run.kinds.values())) == ({"a", "b"}, ["timeout"] * hung)
    assert "stall_timeout" in run.failures[0].message


def test_a_hung_request_on_a_command_fails_by_itself(tmp_path):
    (tmp_path / "serve.py").write_text(
        "import sys\nfrom tests.http_server import HANG, Server\nserver = Server(sys.argv[1])\n"
        "server.intercept = lambda r: HANG if r.prompt == 'hang' else None\nserver.serve_forever()"
    )
    engine = Command(["{python}", tmp_path / "serve.py", "{socket}"])
    run = generate(["a", "hang"], VLLMChatModelHandler("m", engine=engine, stall_timeout=2))
    assert (run.texts, run.kinds, run.counters["restarts"]) == ({"a": "A"}, {"hang": "timeout"}, 0)


def test_an_endpoint_that_hangs_on_everything_blames_no_row(server):
    spell(server, HANG, probes=1)
    assert len(generate(ROWS[:80], hosted(server, stall_timeout=0.6)).results) == 80


_STOPPED = """
import sys
from beam_vllm import VLLMChatModelHandler
from beam_vllm.engines import Endpoint
handler = VLLMChatModelHandler("m", engine=Endpoint(sys.argv[1]), request_timeout=3)
print(handler.run_inference(["a"], handler.load_model())[0].inference.text, flush=True)
"""


def test_time_in_which_the_client_was_stopped_does_not_count(server):
    go = threading.Event()

    def hold_rows(request):
        if not request.is_probe:
            go.wait()

    server.intercept = hold_rows
    with program(_STOPPED, server.url) as job:
        wait_until(lambda: server.requests, 60)
        job.send_signal(signal.SIGSTOP)
        time.sleep(3.5)  # The passing of time is what is tested.
        job.send_signal(signal.SIGCONT)
        threading.Timer(0.6, go.set).start()
        assert job.stdout.readline() == "A\n"


def test_an_engine_that_dies_soon_after_each_start_is_itself_blamed():
    def respond(prompt, _armed=[]):  # noqa: B006
        if not _armed:
            _armed.append(threading.Timer(0.3, os._exit, [9]).start())
        time.sleep(0 if prompt in ("Hello", "quick") else 5)
        return prompt

    handler = VLLMCompletionsModelHandler("m", engine=FakeEngine(respond))
    with pytest.raises(EngineError, match="whatever it is sent"):
        infer(["quick", "slow 1", "slow 2"], handler)  # A blamed row would raise RowError.


def test_later_deadly_rows_cost_two_starts_each(script):
    rows = [f"CRASH {n}" if n % 60 == 30 else f"row {n}" for n in range(300)]
    handler = VLLMCompletionsModelHandler("m", engine=FakeEngine(script), max_in_flight=24)
    run = generate(rows, handler)
    assert run.kinds == {row: "engine_crash" for row in rows if "CRASH" in row}
    assert run.texts == {row: answer_to(row) for row in rows if "CRASH" not in row}
    assert len(script.pids()) <= 1 + 4 + 3 + 2 * 3


def test_one_crash_does_not_condemn_a_row_though_a_deadly_row_crashed_alike(script):
    rows = ["a", "CRASH", "CRASH ONCE", "b"]
    handler = VLLMCompletionsModelHandler("m", engine=FakeEngine(script), max_in_flight=1)
    run = generate(rows, handler)
    assert run.kinds == {"CRASH": "engine_crash"}
    assert run.texts == {row: answer_to(row) for row in rows if row != "CRASH"}


def test_an_engine_that_has_worked_gets_more_tries(script, tmp_path):
    class SecondStartFails(Script):
        def __setstate__(self, state):
            vars(self).update(state)
            if "beam_vllm.testing._server" in " ".join(__import__("sys").orig_argv):
                with open(tmp_path / "starts", "a") as starts:
                    starts.write(".")
                if (tmp_path / "starts").read_text() == "..":
                    raise MemoryError("Free memory on device is less than desired")

    handler = VLLMCompletionsModelHandler("m", engine=FakeEngine(SecondStartFails(tmp_path)))
    assert len(generate(["a", "CRASH ONCE"], handler).results) == 2
    assert (tmp_path / "starts").read_text() == "..."


def test_clients_share_one_window_for_the_machine(tmp_path):
    def respond(prompt):
        time.sleep(0.1)
        return prompt

    def most_open():
        """Those in the engine's slots, and those in its queue."""
        with handlers[0].client() as client:
            while any(thread.is_alive() for thread in threads):
                text = client.get("http://localhost/metrics", cast_to=str)
                yield 16 + int(text.split()[-1])

    # Handlers with other limits have clients of their own, as other processes do.
    engine = FakeEngine(respond)
    handlers = [
        VLLMCompletionsModelHandler("m", {"max-num-seqs": 16}, engine=engine, stall_timeout=60 + n)
        for n in range(4)
    ]
    threads = [
        threading.Thread(target=handler.run_inference, args=(ROWS[:80], handler.load_model()))
        for handler in handlers
    ]
    for thread in threads:
        thread.start()
    assert 16 < max(most_open()) <= 32 + len(handlers)


def test_a_key_that_a_reply_echoes_is_hidden(server, tmp_path, monkeypatch):
    key = "sk-test-0123456789"
    monkeypatch.setenv("MY_KEY", key)
    server.intercept = lambda request: http_server.answer(request, request.headers["Authorization"])
    handler = VLLMChatModelHandler("m", engine=Endpoint(server.url, "MY_KEY"))
    run = generate(["a", Request("b", schema={"type": "object"})], handler, checkpoint_dir=tmp_path)
    assert (run.texts, run.failures[0].raw) == ({"a": "Bearer ***"}, "Bearer ***")
    assert key not in saved_text(tmp_path)


def test_a_deleted_state_folder_is_named(completions, monkeypatch, tmp_path):
    import shutil
    import tempfile

    home = tempfile.mkdtemp(prefix="bv-", dir="/tmp")
    monkeypatch.setenv("BEAM_VLLM_HOME", home)
    handler = completions()
    model = handler.load_model()
    shutil.rmtree(home, ignore_errors=True)
    wait_until(lambda: shutil.rmtree(home, ignore_errors=True) or not os.path.exists(home))
    with pytest.raises(BeamVLLMError, match=f"{home}.*must not be cleared"):
        handler.run_inference(["a"], model)
