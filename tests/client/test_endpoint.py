"""A server that is already running. Each test starts its own, on loopback."""

import email.utils
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import cloudpickle
import pytest

import beam_vllm
from beam_vllm import (
    ConfigError,
    EngineError,
    Generate,
    Request,
    VLLMChatModelHandler,
    VLLMClassifyModelHandler,
    VLLMSelectModelHandler,
)
from beam_vllm.engines import VLLM, Endpoint
from tests.http_server import HANG, Reply, error
from tests.support import generate, infer, pipeline, saved_text, shut_down, wait_until
from tests.template_server import TemplateServer

KEY = "sk-test-0123456789"


@pytest.fixture
def api(server, monkeypatch):
    monkeypatch.setenv("TEST_API_KEY", KEY)
    server.respond = str
    return server


def refusal(request, status, headers=None):
    """It repeats the key, as some servers do."""
    return error(status, f"Refused {request.headers['Authorization']}", headers)


def handler(api, dialect=None, **keywords):
    engine = Endpoint(api.url, api_key_env="TEST_API_KEY", dialect=dialect)
    return VLLMChatModelHandler("hosted", engine=engine, **keywords)


def test_speaks_openais_dialect_and_leaves_the_server_running(api):
    request = Request("{}", schema={"type": "object"}, max_tokens=5, extra_headers={"X-Row": "1"})
    assert infer([request], handler(api), extra_query={"v": 2})[0].parsed == {}
    headers, body = api.requests[0].headers, api.bodies[0]
    assert api.requests[0].path == "/v1/chat/completions?v=2"
    assert (headers["Authorization"], headers["X-Row"]) == (f"Bearer {KEY}", "1")
    assert body["max_tokens"] == 5
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}
    shut_down()
    assert infer(["again"], handler(api))[0].text == "again"


def test_what_an_unknown_server_might_ignore_needs_a_dialect(api):
    with pytest.raises(ConfigError, match=r'"top_k".*dialect=VLLM\(\)'):
        Generate(handler(api), inference_args={"top_k": 1})
    with pytest.raises(ConfigError, match='"select"'):
        VLLMSelectModelHandler("m", engine=Endpoint(api.url))
    infer(["a"], handler(api, VLLM()), top_k=1)
    assert api.bodies[-1]["top_k"] == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(api, as_date):
    def refuse(request):
        if len(api.requests + api.probes) == 1:
            date = email.utils.formatdate(time.time() + 2.5, usegmt=True)
            return refusal(request, 429, {"Retry-After": date if as_date else "1.5"})

    api.intercept = refuse
    run = generate(["a", "b"], handler(api, max_in_flight=1))
    assert (run.texts, run.counters["retries"]) == ({"a": "a", "b": "b"}, 1)
    first, second, *_ = sorted(request.time for request in api.requests + api.probes)
    assert second - first >= 1.5


def test_a_rate_limit_costs_no_rows(api):
    slots = threading.Semaphore(4)

    def refuse(request):
        if not slots.acquire(blocking=False):
            return refusal(request, 429)
        time.sleep(0.02)
        slots.release()

    api.intercept = refuse
    assert len(generate(map(str, range(200)), handler(api)).results) == 200


def test_with_no_retry_after_the_pace_is_the_servers(api):
    lock, free_at = threading.Lock(), [0.0]

    def refuse(request):
        with lock:
            if request.time < free_at[0]:
                return refusal(request, 429)
            free_at[0] = request.time + 0.04

    api.intercept = refuse
    assert len(generate(map(str, range(40)), handler(api)).results) == 40
    assert len(api.requests + api.probes) <= 3 * 40


def test_a_quota_that_is_spent_at_first_fails_no_row(api):
    """It lasts until the client has given up waiting its turn, and probes."""
    spent = {"Retry-After": "0"}
    api.intercept = lambda request: refusal(request, 429, spent) if len(api.probes) < 3 else None
    assert len(generate(map(str, range(30)), handler(api)).results) == 30


def test_endless_throttling_ends_the_job_and_blames_no_row(api):
    api.intercept = lambda request: refusal(request, 429, {"Retry-After": "0"})
    with pytest.raises(EngineError, match=r"startup_timeout.*429"):
        generate(["a"], handler(api, startup_timeout=0.5))


def test_a_row_that_is_too_large_for_the_limit_fails_alone(api):
    never = {"Retry-After": "0"}
    api.intercept = lambda r: refusal(r, 429, never) if r.prompt == "large" else None
    run = generate(["large", "a", "b"], handler(api))
    assert (set(run.texts), run.kinds) == ({"a", "b"}, {"large": "server_error"})


@pytest.mark.parametrize("status", [401, 404])
def test_a_wrong_key_or_model_fails_the_job(api, status):
    api.intercept = lambda request: refusal(request, status)
    with pytest.raises(EngineError, match=str(status)) as caught:
        generate(["a"], handler(api))
    assert KEY not in str(caught.value)


def test_the_key_stays_out_of_the_graph_logs_failures_and_checkpoint(api, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    api.intercept = lambda request: refusal(request, 400) if request.prompt == "bad" else None
    run = generate(["a", "bad"], handler(api), checkpoint_dir=tmp_path)
    assert "Refused Bearer ***" in run.failures[0].message
    assert KEY not in f"{run.failures} {caplog.text} {saved_text(tmp_path)}"
    # A job graph holds its steps pickled and compressed.
    step = Generate(handler(api))
    _ = pipeline() | beam.Create(["a"]) | step
    assert KEY.encode() not in cloudpickle.dumps(step)


def test_a_missing_key_names_its_variable(api, monkeypatch):
    monkeypatch.delenv("TEST_API_KEY")
    with pytest.raises(EngineError, match="TEST_API_KEY"):
        generate(["a"], handler(api))


def test_a_server_that_goes_away_and_comes_back_costs_no_row(api, caplog):
    def restart():
        wait_until(lambda: api.requests)
        api.stop()
        api.intercept = lambda _: None
        wait_until(lambda: "Waiting for the server" in caplog.text)
        api.start()

    api.intercept = lambda _: HANG
    rows = [f"row {n}" for n in range(20)]
    with ThreadPoolExecutor() as pool:
        restarted = pool.submit(restart)
        run = generate(rows, handler(api, max_in_flight=1))
    restarted.result()
    assert (run.texts, run.failures) == ({row: row for row in rows}, [])


@pytest.mark.parametrize("body", [{"choices": []}, {"choices": [{"message": None}]}])
def test_a_reply_with_no_answer_in_it_fails_only_its_row(api, body):
    api.intercept = lambda request: Reply(body=body) if request.prompt == "odd" else None
    run = generate(["fine", "odd"], handler(api))
    assert (run.texts, run.kinds) == ({"fine": "fine"}, {"odd": "server_error"})


def test_a_header_that_cannot_be_sent_fails_only_its_row(api):
    run = generate(["fine", Request("odd", extra_headers={"X-Row": "two\nlines"})], handler(api))
    assert run.texts == {"fine": "fine"}
    assert [failure.kind for failure in run.failures] == ["invalid_request"]


def test_nothing_listening_fails_the_job(server):
    server.stop()
    engine = Endpoint(server.url.removesuffix("/v1"))
    with pytest.raises(EngineError, match="Check base_url"):
        generate(["a"], VLLMChatModelHandler("m", engine=engine, startup_timeout=0.5))


@pytest.mark.parametrize(
    "arguments", [("localhost:8000",), (f"http://u:{KEY}@localhost",), ("http://localhost", KEY)]
)
def test_bad_arguments_are_refused_without_repeating_a_key(arguments):
    with pytest.raises(ConfigError) as caught:
        Endpoint(*arguments)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("root", ["/team a/v1", "/openai"])
def test_a_plain_request_has_the_urls_path_its_host_and_the_key(api, root):
    api.route = lambda path: True
    host = api.url.split("/")[2]
    engine = Endpoint(f"http://{host}{root}", api_key_env="TEST_API_KEY")
    assert infer(["a"], VLLMChatModelHandler("m", engine=engine))[0].text == "a"
    (request,) = api.requests
    assert request.path == root.replace(" ", "%20") + "/chat/completions"
    assert (request.headers["Host"], request.headers["Authorization"]) == (host, f"Bearer {KEY}")


RECORD = {"type": "object", "properties": {"n": {"type": "integer"}}}


@pytest.fixture
def vllm_server():
    with TemplateServer("qwen3") as server:
        server.write = lambda prompt: ("{}" if prompt.endswith("</think>\n\n") else "Hm", "stop")
        yield server


def test_a_vllm_is_known_by_its_models_and_treated_as_one(vllm_server):
    chat = VLLMChatModelHandler("m", engine=Endpoint(vllm_server.url))
    assert infer(["a"], chat, schema=RECORD, top_k=1)[0].parsed == {}
    assert generate([Request("a", regex="..")], chat).results[0].inference.text == "{}"
    assert beam_vllm.run(["a"], chat, choices=["{}", "[]"])[0]["answer"] == "{}"
    vllm_server.weigh = lambda _: {"yes": 1}
    classify = VLLMClassifyModelHandler("m", engine=Endpoint(vllm_server.url))
    assert beam_vllm.run(["a"], classify, choices=["no", "yes"])[0]["answer"] == "yes"


def test_a_vllm_that_comes_up_late_is_not_left_thinking(vllm_server, caplog):
    vllm_server.stop()
    chat = VLLMChatModelHandler("m", engine=Endpoint(vllm_server.url))
    with ThreadPoolExecutor() as pool:
        job = pool.submit(beam_vllm.run, ["a", "b"], chat, schema=RECORD, flatten=False)
        wait_until(lambda: "Waiting for the server" in caplog.text)
        vllm_server.start()
    assert [row["answer"] for row in job.result()] == [{}, {}]


@pytest.mark.parametrize(("owner", "version"), [("system", "0.36.0"), ("vllm", "0.9.2")])
def test_another_server_or_an_old_vllm_gets_openais_fields(vllm_server, owner, version):
    vllm_server.owner, vllm_server.version = owner, version
    beam_vllm.run(["a"], VLLMChatModelHandler("m", engine=Endpoint(vllm_server.url)), schema=RECORD)
    ((_, body),) = vllm_server.asked
    assert body.keys() == {"model", "messages", "response_format", "temperature"}
