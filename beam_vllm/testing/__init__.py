"""For testing your own pipelines without a model."""

from beam_vllm.testing._fake_engine import FakeEngine

__all__ = ["FakeEngine"]
