"""Reranking and embeddings on the wire, and models that cannot do their handler's task."""

import base64
import json
import struct

import pyarrow.parquet as pq
import pytest

import beam_vllm
from beam_vllm import (
    ConfigError,
    EngineError,
    PostProcessor,
    Request,
    VLLMChatModelHandler,
    VLLMEmbeddingsModelHandler,
    VLLMRerankModelHandler,
)
from beam_vllm.engines import VLLM, Endpoint
from tests.http_server import Received, Reply, error
from tests.stand_in_vllm import StandInVLLM
from tests.support import generate, infer, main, read_jsonl, saved_text, write_jsonl


def score_of(query, passage):
    return len(query) + len(passage) / 1000


@pytest.fixture
def reranker(server, monkeypatch):
    def score(request):
        pairs = list(zip(request.body["queries"], request.body["documents"], strict=True))
        if any("too long" in passage for _, passage in pairs):
            return error(400, "This model's maximum context length is 512 tokens.")
        data = [{"index": n, "score": score_of(*pair)} for n, pair in enumerate(pairs)]
        return Reply(body={"data": data[::-1], "usage": {"prompt_tokens": len(pairs)}})

    monkeypatch.setattr(Received, "is_probe", False)
    server.intercept = score
    return VLLMRerankModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


def test_pairs_share_requests_and_a_bad_one_fails_alone(reranker, server):
    rows = [Request("p" * n, query="q" * (n % 3 + 1)) for n in range(1, 200)]
    bad = [Request("too long", query="q"), "no query", Request([1], query="q")]
    job = generate([*rows, *bad, Request("p", query=7)], reranker)
    assert {result.example.prompt: result.inference.score for result in job.results} == {
        row.prompt: score_of(row.params["query"], row.prompt) for row in rows
    }
    messages = " ".join(failure.message for failure in job.failures)
    assert [failure.kind for failure in job.failures] == ["invalid_request"] * 4
    for cause in ("context length", "no query", "a passage's text", "query must be text"):
        assert cause in messages
    assert len(server.requests) < 60
    assert {request.path for request in server.requests} == {"/v1/score"}


def test_a_saved_score_is_known_by_its_query_too(reranker, server, tmp_path):
    def asked(query):
        server.requests.clear()
        job = generate("ab", reranker, inference_args={"query": query}, checkpoint_dir=tmp_path)
        lines = sorted(line for result in job.results for line in PostProcessor().process(result))
        assert lines == [f"{passage} => {score_of(query, passage)}" for passage in "ab"]
        return sorted(passage for body in server.bodies for passage in body["documents"])

    assert [asked("one"), asked("one"), asked("other")] == [["a", "b"], [], ["a", "b"]]


def test_a_setting_that_scoring_ignores_is_refused(reranker):
    with pytest.raises(ConfigError, match="dimensions"):
        generate(["a"], reranker, inference_args={"query": "q", "dimensions": 2})


def in_base64(request):
    assert request.body["encoding_format"] == "base64"
    packed = (struct.pack("<2f", float(text), 0.25) for text in request.inputs)
    data = [{"index": n, "embedding": base64.b64encode(b).decode()} for n, b in enumerate(packed)]
    return Reply(body={"data": data})


def test_vectors_come_and_are_saved_in_base64(server, tmp_path):
    server.intercept = in_base64
    handler = VLLMEmbeddingsModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))
    for _ in range(2):
        job = generate([*map(str, range(50)), "nan"], handler, checkpoint_dir=tmp_path)
        assert sorted(result.inference for result in job.results) == [[n, 0.25] for n in range(50)]
        assert job.kinds == {"nan": "server_error"}
    assert job.counters["resumed_rows"] >= 50
    assert "0.25" not in saved_text(tmp_path)


def test_a_tables_vectors_are_plain_lists_in_every_output(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.intercept, expected = in_base64, [[1, 0.25], [2, 0.25]]
    handler = VLLMEmbeddingsModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))
    assert [row["answer"] for row in beam_vllm.run(["1", "2"], handler)] == expected
    write_jsonl("in.jsonl", ["1", "2"])
    flags = f"run --task embed --model m --engine {server.url} --engine_arg dialect=vllm"
    for output in ("out.jsonl", "out.parquet"):
        assert main([*flags.split(), "--input", "in.jsonl", "--output", output]) == 0
    assert [row["answer"] for row in read_jsonl("out.jsonl")] == expected
    assert pq.read_table("out.parquet")["answer"].to_pylist() == expected


def test_an_unknown_server_is_asked_for_floats_and_may_leave_out_index_0(server):
    def like_gemini(request):
        data = [{"index": n, "embedding": [float(text)]} for n, text in enumerate(request.inputs)]
        del data[0]["index"]
        return Reply(body={"data": data})

    server.intercept = like_gemini
    handler = VLLMEmbeddingsModelHandler("m", engine=Endpoint(server.url))
    assert infer(map(str, range(100)), handler) == [[n] for n in range(100)]
    assert sum(len(request.inputs) for request in server.requests) == 100 > len(server.requests)
    assert not any("encoding_format" in body for body in server.bodies)


@pytest.mark.parametrize(
    ("architecture", "kind", "advice"),
    [
        ("BertForSequenceClassification", VLLMChatModelHandler, "use VLLMRerankModelHandler"),
        ("BertForSequenceClassification", VLLMEmbeddingsModelHandler, "It can rerank"),
        ("BertModel", VLLMRerankModelHandler, "use VLLMEmbeddingsModelHandler"),
        ("BertModel", VLLMChatModelHandler, "cannot write text. It can embed"),
        ("Qwen3ForCausalLM", VLLMRerankModelHandler, "use VLLMChatModelHandler.*hf-overrides"),
    ],
)
def test_the_wrong_kind_of_model_is_refused_before_it_loads(
    tmp_path, monkeypatch, architecture, kind, advice
):
    vllm, model = StandInVLLM(tmp_path / "vllm", monkeypatch), tmp_path / "model"
    (model / ("1_Pooling" if architecture == "BertModel" else "other")).mkdir(parents=True)
    config = {"architectures": [architecture], "id2label": {"0": "LABEL_0"}}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match=advice):
        infer(["a"], kind(model, engine=VLLM(python=vllm.python)))
    assert not vllm.starts()


def test_a_model_with_no_files_here_is_judged_by_its_routes(tmp_path, monkeypatch):
    engine = VLLM(python=StandInVLLM(tmp_path, monkeypatch).python)
    with pytest.raises(EngineError, match=r"m cannot rerank\. It can write text"):
        infer(["a"], VLLMRerankModelHandler("m", engine=engine), query="q")


def test_a_long_passage_is_cut_to_fit(reranker):
    rows = [{"q": "q", "passage": "p" * 40}, {"q": "q", "passage": "p" * 40 + " too long"}]
    whole, cut = beam_vllm.run(rows, reranker, prompt="{passage}", query="{q}", too_long="truncate")
    assert (whole["score"], whole["truncated"]) == (score_of("q", "p" * 40), False)
    assert (cut["score"] < whole["score"], cut["truncated"]) == (True, True)
