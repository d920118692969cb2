"""A server that is already running. Each test starts its own, on loopback."""

import email.utils
import http.server
import json
import logging
import socket
import threading
import time

import apache_beam as beam
import cloudpickle
import pytest

from beam_vllm import (
    ConfigError,
    EngineError,
    Generate,
    Request,
    VLLMChatModelHandler,
    VLLMSelectModelHandler,
)
from beam_vllm._pump import registry
from beam_vllm.engines import VLLM, Endpoint
from tests.support import generate, infer, pipeline

KEY = "sk-test-0123456789"


class Api(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Route)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.seen = []
        self.refuse = lambda prompt: None  # Or (status, headers).


class _Route(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][-1]["content"]
        self.server.seen.append((time.time(), self.path, self.headers, body))
        status, headers = self.server.refuse(prompt) or (200, {})
        choice = {
            "index": 0,
            "finish_reason": "stop",
            "message": {"role": "assistant", "content": prompt},
        }
        error = {"error": {"message": f"Refused {self.headers['Authorization']}"}}
        data = json.dumps({"choices": [choice]} if status == 200 else error).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("TEST_API_KEY", KEY)
    with Api() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def handler(api, dialect=None, **keywords):
    engine = Endpoint(api.url, api_key_env="TEST_API_KEY", dialect=dialect)
    return VLLMChatModelHandler("hosted", engine=engine, **keywords)


def test_speaks_openais_dialect_and_leaves_the_server_running(api):
    request = Request("{}", schema={"type": "object"}, max_tokens=5, extra_headers={"X-Row": "1"})
    assert infer([request], handler(api), extra_query={"v": 2})[0].parsed == {}
    _, path, headers, body = api.seen[0]
    assert path == "/v1/chat/completions?v=2"
    assert (headers["Authorization"], headers["X-Row"]) == (f"Bearer {KEY}", "1")
    assert body["max_completion_tokens"] == 5
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}
    registry.shut_down()
    assert infer(["again"], handler(api))[0].text == "again"


def test_what_an_unknown_server_might_ignore_needs_a_dialect(api):
    with pytest.raises(ConfigError, match=r'"top_k".*dialect=VLLM\(\)'):
        Generate(handler(api), inference_args={"top_k": 1})
    with pytest.raises(ConfigError, match='"select"'):
        VLLMSelectModelHandler("m", engine=Endpoint(api.url))
    infer(["a"], handler(api, VLLM()), top_k=1)
    assert api.seen[-1][3]["top_k"] == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(api, as_date):
    def refuse(prompt):
        if len(api.seen) == 1:
            date = email.utils.formatdate(time.time() + 2.5, usegmt=True)
            return 429, {"Retry-After": date if as_date else "1.5"}

    api.refuse = refuse
    run = generate(["a", "b"], handler(api, max_in_flight=1))
    assert (run.texts, run.counters["retries"]) == ({"a": "a", "b": "b"}, 1)
    assert api.seen[1][0] - api.seen[0][0] >= 1.5


def test_a_rate_limit_costs_no_rows(api):
    slots = threading.Semaphore(4)

    def refuse(prompt):
        if not slots.acquire(blocking=False):
            return 429, {}
        time.sleep(0.02)
        slots.release()

    api.refuse = refuse
    assert len(generate(map(str, range(200)), handler(api)).results) == 200


def test_endless_throttling_is_bounded(api):
    api.refuse = lambda prompt: (429, {"Retry-After": "0"})
    assert generate(["a"], handler(api)).kinds == {"a": "server_error"}


@pytest.mark.parametrize("status", [401, 404])
def test_a_wrong_key_or_model_fails_the_job(api, status):
    api.refuse = lambda prompt: (status, {})
    with pytest.raises(EngineError, match=str(status)) as caught:
        generate(["a"], handler(api))
    assert KEY not in str(caught.value)


def test_the_key_stays_out_of_the_graph_logs_failures_and_checkpoint(api, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    api.refuse = lambda prompt: (400, {}) if prompt == "bad" else None
    run = generate(["a", "bad"], handler(api), checkpoint_dir=tmp_path)
    assert "Refused Bearer ***" in run.failures[0].message
    assert KEY not in f"{run.failures} {caplog.text} {[p.read_text() for p in tmp_path.iterdir()]}"
    # A job graph holds its steps pickled and compressed.
    step = Generate(handler(api))
    _ = pipeline() | beam.Create(["a"]) | step
    assert KEY.encode() not in cloudpickle.dumps(step)


def test_a_missing_key_names_its_variable(api, monkeypatch):
    monkeypatch.delenv("TEST_API_KEY")
    with pytest.raises(EngineError, match="TEST_API_KEY"):
        generate(["a"], handler(api))


def test_nothing_listening_fails_the_job():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        engine = Endpoint(f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(EngineError, match="Check base_url"):
            generate(["a"], VLLMChatModelHandler("m", engine=engine, startup_timeout=0.5))


@pytest.mark.parametrize(
    "arguments", [("localhost:8000",), (f"http://u:{KEY}@localhost",), ("http://localhost", KEY)]
)
def test_bad_arguments_are_refused_without_repeating_a_key(arguments):
    with pytest.raises(ConfigError) as caught:
        Endpoint(*arguments)
    assert KEY not in str(caught.value)
