"""`run`: a table in memory gains its answers."""

import itertools
import json
import signal
import threading
import time

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

import beam_vllm
from beam_vllm import ConfigError, EngineError, VLLMChatModelHandler, VLLMEmbeddingsModelHandler
from beam_vllm.engines import Endpoint
from beam_vllm.testing import FakeEngine
from tests.http_server import HANG, answer, error
from tests.support import main, saved_answers, wait_until

STARS = {"type": "object", "properties": {"stars": {"type": "integer"}}}
COLUMNS = {"review": ['{"stars": 4}', None, '{"stars": 1}'], "n": [7, None, 9]}


@pytest.fixture
def handler(server):
    """A model that answers with its prompt, at an endpoint with no dialect given."""
    server.respond = lambda prompt: prompt
    return VLLMChatModelHandler("m", engine=Endpoint(server.url))


def test_a_pandas_frame_keeps_its_index_and_types(handler):
    frame = pd.DataFrame(COLUMNS, index=["b", "a", "b"]).astype({"n": "Int32"})
    frame[5] = pd.Categorical(["x", "y", "x"])
    before = frame.copy()
    rated = beam_vllm.run(frame, handler, prompt="{review}", schema=STARS)
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(rated[list(frame)], frame)
    assert list(rated)[3:] == [
        "stars",
        "finish_reason",
        "prompt_tokens",
        "completion_tokens",
        "error_kind",
        "error",
    ]
    assert (rated["stars"].dtype, rated["stars"].tolist()) == ("Int64", [4, pd.NA, 1])
    assert rated["error_kind"].tolist() == [None, "invalid_request", None]


def test_a_polars_frame_stays_one(handler):
    frame = pl.DataFrame(COLUMNS, schema_overrides={"n": pl.UInt8})
    rated = beam_vllm.run(frame, handler, prompt="{review}", schema=STARS)
    assert rated.select(frame.columns).equals(frame)
    assert (rated["stars"].dtype, rated["stars"].to_list()) == (pl.Int64, [4, None, 1])


def test_a_frame_always_has_the_error_columns(handler):
    assert beam_vllm.run(pd.DataFrame({"a": ["x"]}), handler)["error"].tolist() == [None]


def test_other_tables_give_dicts(handler):
    import datasets

    table = pa.table(COLUMNS)
    for rows in (table, table.to_pylist(), iter(table.to_pylist()), datasets.Dataset(table)):
        rated = beam_vllm.run(rows, handler, prompt="{review}", schema=STARS)
        assert [(row["n"], row["stars"]) for row in rated] == [(7, 4), (None, None), (9, 1)]


def test_texts_vectors_and_no_rows(handler, server):
    embed = VLLMEmbeddingsModelHandler("m", engine=Endpoint(server.url))
    assert [(r["prompt"], r["answer"]) for r in beam_vllm.run(["ab", "c"], embed)] == [
        ("ab", [2, 0.5]),
        ("c", [1, 0.5]),
    ]
    assert list(beam_vllm.run(pd.DataFrame({"review": []}), handler))[:2] == ["review", "answer"]
    assert beam_vllm.run([], handler) == []


def test_any_cell_passes_through(handler):
    lock = threading.Lock()
    rows = [{"text": "a", "note": pd.NA, "at": pd.NaT, "lock": lock}]
    (row,) = beam_vllm.run(rows, handler, prompt="{text}{note}{at}", group_by_prefix=True)
    assert (row["answer"], row["lock"]) == ("a", lock)


def test_mistakes_are_refused_before_a_row_is_asked(handler, server):
    with pytest.raises(ConfigError, match="must be a list of texts"):
        beam_vllm.run("one text", handler)
    with pytest.raises(ConfigError, match=r"Did you mean \{review\}"):
        beam_vllm.run([{"review": "a", "id": 1}], handler, prompt="{id} {reveiw}")
    assert server.bodies == []


def test_an_unknown_keyword_is_runs_own_error(handler):
    with pytest.raises(TypeError, match=r"^run .*inference_args=.*max_tokens"):
        beam_vllm.run(["a"], handler, max_tokens=5)
    with pytest.raises(TypeError, match=r"Did you mean .*schema"):
        beam_vllm.run(["a"], handler, shema={})


def test_two_columns_of_one_name_are_refused(handler):
    with pytest.raises(ConfigError, match="two columns named 'a'"):
        beam_vllm.run(pa.table([["x"], ["y"]], names=["a", "a"]), handler)


def test_run_leaves_the_users_filesystem_options_alone(handler, monkeypatch, tmp_path):
    options = PipelineOptions([])
    monkeypatch.setattr(FileSystems, "_pipeline_options", options)
    beam_vllm.run(["a"], handler, checkpoint_dir=tmp_path)
    assert FileSystems._pipeline_options is options


def test_rows_that_start_alike_are_sent_together(server):
    handler = VLLMChatModelHandler("m", engine=Endpoint(server.url), max_in_flight=1)
    rows = [f"{letter * 200} {n}" for n in range(3) for letter in "ab"]
    answered = beam_vllm.run(rows, handler, group_by_prefix=True)
    assert [row["answer"] for row in answered] == [row.upper() for row in rows]
    sent = "".join(request.prompt[0] for request in server.requests if not request.is_probe)
    assert sent in ("aaabbb", "bbbaaa")


def test_run_resumes_an_unfinished_call_and_forgets_a_finished_one(server, model):
    rows, handler = list("abc"), model(max_in_flight=1)
    server.intercept = lambda request: error(401) if request.prompt == "c" else None
    with pytest.raises(EngineError):
        beam_vllm.run(rows, handler)
    server.intercept = lambda _: None
    for others, asked in ((["x"], "x"), (rows, "c"), (rows, "abc")):
        server.requests.clear()
        assert [row["answer"] for row in beam_vllm.run(others, handler)] == [
            r.upper() for r in others
        ]
        assert "".join(request.prompt for request in server.requests) == asked


def test_retrained_weights_get_no_saved_answer(tmp_path):
    (weights := tmp_path / "model" / "model.safetensors").parent.mkdir()

    def ask(answer_now):
        handler = VLLMChatModelHandler(weights.parent, engine=FakeEngine(lambda _: answer_now))
        return beam_vllm.run(["a"], handler, checkpoint_dir=tmp_path / "saved")[0]["answer"]

    weights.write_bytes(b"first")
    assert [ask("old"), ask("not asked")] == ["old", "old"]
    weights.write_bytes(b"other")
    assert ask("new") == "new"


def test_equal_sampled_rows_each_get_their_own_saved_answer(model, server, tmp_path):
    handler, numbers = model(), itertools.count()
    server.intercept = lambda request: answer(request, str(next(numbers)))

    def answers(rows, **settings):
        done = beam_vllm.run(rows, handler, prompt="{text}", checkpoint_dir=tmp_path, **settings)
        return [(row["id"], row["answer"]) for row in done]

    for settings in ({}, {"reask": 1, "system": "Again."}):
        rows = [{"id": n // 2, "text": "Tell a joke."} for n in range(12)]
        first = answers(rows, **settings)
        assert answers(rows, **settings) == first
        moved = answers([{"id": 99, "text": "Tell a joke."}, *reversed(rows)], **settings)
        assert sorted(moved[1:]) == sorted(first)


def test_a_notebook_shows_progress_and_resumes_after_an_interrupt(server, tmp_path):
    from jupyter_client.manager import KernelManager

    cell = f"""
import asyncio, json, beam_vllm
asyncio.get_running_loop()
engine = beam_vllm.engines.Endpoint({server.url!r})
handler = beam_vllm.VLLMChatModelHandler("m", engine=engine, max_in_flight=1)
rows = beam_vllm.run(list("abcd"), handler, checkpoint_dir={str(tmp_path / "saved")!r})
print(json.dumps([row["answer"] for row in rows]))
"""
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        server.intercept = lambda request: HANG if request.prompt == "c" else None
        client.execute(cell)
        wait_until(lambda: len(server.requests) == 3, 60)
        wait_until(lambda: saved_answers(tmp_path / "saved") == 2)  # The cell now only waits.
        manager.interrupt_kernel()
        replies = iter(lambda: client.get_shell_msg(timeout=30), None)
        reply = next(reply for reply in replies if reply["msg_type"] == "execute_reply")
        assert reply["content"]["ename"] == "KeyboardInterrupt"

        server.intercept, shown = lambda request: None, []
        client.execute_interactive(
            cell, output_hook=lambda m: shown.append(m["content"].get("text", "")), timeout=60
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert json.dumps(list("ABCD")) in "".join(shown)
    assert "4/4" in "".join(shown)
    assert [request.prompt for request in server.requests] == list("abccd")


class _Interrupting:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


class InterruptedInAFinalizer(FakeEngine):
    """Ctrl-C comes just as Python frees an object."""

    def __init__(self):
        super().__init__(lambda _: time.sleep(20) or "too late")

    def launch(self, settings):
        _Interrupting()
        return super().launch(settings)


@pytest.fixture
def interruptible():
    """A job in a shell's background starts with SIGINT ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_an_interrupt_in_a_finalizer_stops_run_and_the_command(interruptible, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        beam_vllm.run(["a"], beam_vllm.VLLMChatModelHandler("m", engine=InterruptedInAFinalizer()))
    (tmp_path / "in.txt").write_text("a")
    flags = f"--model m --limit 1 --engine {__name__}:InterruptedInAFinalizer".split()
    assert main(["run", f"--input={tmp_path}/in.txt", *flags]) == 1
    assert capsys.readouterr().err.endswith("Interrupted.\n")
