"""Beam's own interfaces: MLTransform, its RAG types, and its handlers' newer keywords."""

import apache_beam as beam
import pytest
from apache_beam.ml.rag.types import Chunk, Content
from apache_beam.ml.transforms.base import MLTransform

from beam_vllm import ConfigError, RowError, VLLMChatModelHandler, VLLMEmbeddingsModelHandler
from beam_vllm.engines import Endpoint
from beam_vllm.ml import VLLMTextEmbeddings
from tests.support import Sink, pipeline, source


@pytest.fixture
def embed(server, tmp_path):
    handler = VLLMEmbeddingsModelHandler("m", engine=Endpoint(server.url))
    return lambda *columns, **keywords: MLTransform(
        write_artifact_location=str(tmp_path)
    ).with_transform(VLLMTextEmbeddings(handler, columns or None, **keywords))


def run(rows, transform):
    with pipeline() as p:
        sink = Sink(source(p, rows) | transform)
    return sink.read()


def test_columns_become_vectors_and_the_saved_transform_runs_again(embed, server, tmp_path):
    rows = [{"id": 1, "title": "a", "body": "bcd"}]
    expected = [{"id": 1, "title": [1.0, 0.5], "body": [3.0, 0.5]}]
    assert run(rows, embed("title", "body", inference_args={"dimensions": 2})) == expected
    assert run(rows, MLTransform(read_artifact_location=str(tmp_path))) == expected
    assert {body["dimensions"] for body in server.bodies} == {2}


def test_rag_chunks_get_their_embedding(embed):
    (chunk,) = run([Chunk(content=Content(text="four"), id="c")], embed())
    assert (chunk.id, chunk.embedding.dense_embedding) == ("c", [4.0, 0.5])


def test_only_the_bad_row_is_a_dead_letter(embed):
    rows = [beam.Row(text="ab"), beam.Row(text=None)]
    with pipeline() as p:
        good, bad = map(Sink, source(p, rows) | embed("text").with_exception_handling())
    assert good.read() == [beam.Row(text=[2.0, 0.5])]
    (letter,) = bad.read()
    assert (letter.element, letter.msg.partition(":")[0]) == (rows[1], "invalid_request")


def test_a_bad_row_otherwise_fails_the_job(embed):
    with pytest.raises(RowError, match="with_exception_handling"):
        run([{"other": "a"}], embed("text"))


def test_a_handler_of_another_kind_is_refused():
    with pytest.raises(ConfigError, match="VLLMEmbeddingsModelHandler"):
        VLLMTextEmbeddings(VLLMChatModelHandler("m"), ["text"])


def test_newer_keywords_of_beams_handlers_get_a_note(caplog):
    VLLMChatModelHandler("m", prefix_batching_config=object(), autoscaling_config=object())
    assert "group_by_prefix=True" in caplog.text
