import apache_beam as beam
from apache_beam.ml.inference.base import RunInference

from beam_vllm import Generate, VLLMChatModelHandler, VLLMCompletionsModelHandler
from tests.clusters.dask_cluster import two_workers
from tests.clusters.ledger import Ledger

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}


def test_two_dask_workers_get_real_answers(model, tmp_path):
    ledger = Ledger(tmp_path)
    settings = {"temperature": 0, "max_tokens": 12}
    questions = [f"What is the capital of {country}?" for country in CAPITALS]
    too_long = "word " * 10_000

    def note(result, page):
        ledger.add([result.example, result.inference.text], page)

    with two_workers() as open_pipeline, open_pipeline() as pipeline:
        _ = (
            pipeline
            | "Openings" >> beam.Create([f"The capital of {country} is" for country in CAPITALS])
            | RunInference(VLLMCompletionsModelHandler(model), inference_args=settings)
            | "Continued" >> beam.Map(note, "continued")
        )
        results, failures = (
            pipeline
            | "Questions" >> beam.Create([*questions, too_long])
            | Generate(VLLMChatModelHandler(model), inference_args=settings)
        )
        _ = results | "Answered" >> beam.Map(note, "answered")
        _ = failures | beam.Map(lambda failure: ledger.add(failure.kind, "failed"))

    for (question, answer), capital in zip(
        ledger.values("answered"), CAPITALS.values(), strict=True
    ):
        assert capital in answer, question
    assert [bool(text.strip()) for _, text in ledger.values("continued")] == [True] * len(CAPITALS)
    assert ledger.values("failed") == ["invalid_request"]
