"""The handlers are a drop-in for Beam's own, so they take its keywords."""

import pytest
from apache_beam.ml.inference.base import ModelHandler

import beam_vllm
from beam_vllm.testing import FakeEngine

HANDLER_KEYWORDS = {
    "engine": FakeEngine(),
    "on_error": "return",
    "max_in_flight": 4,
    "startup_timeout": 9,
    "stall_timeout": 9,
    "request_timeout": 9,
    "adapters": {"sql": "/adapters/sql"},
    "use_dynamo": False,
    "dynamo_frontend_kwargs": {},
    "min_batch_size": 2,
    "max_batch_size": 8,
    "max_batch_duration_secs": 1,
    "max_batch_weight": 100,
    "element_size_fn": len,
}
# Beam refuses these beside a weight.
LENGTH_KEYWORDS = {"batch_length_fn": len, "batch_bucket_boundaries": [8, 64]}


@pytest.mark.parametrize("task", ["Chat", "Completions", "Embeddings", "Select"])
def test_a_handler_keeps_its_keywords(task):
    handler = getattr(beam_vllm, f"VLLM{task}ModelHandler")
    assert isinstance(handler("m", **HANDLER_KEYWORDS), ModelHandler)
    handler("m", **LENGTH_KEYWORDS)
    handler("m", **dict.fromkeys({*HANDLER_KEYWORDS, *LENGTH_KEYWORDS} - {"on_error"}))
