"""vLLM's Outlines and Guidance back ends for structured outputs."""

import os
import re
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from beam_vllm import Request
from beam_vllm.engines import VLLM
from tests.engines.real_engines import RealEngine, answered

pytestmark = pytest.mark.engines


class Verdict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    sentiment: Literal["good", "bad"]
    recommend: bool


@pytest.mark.parametrize("backend", ["outlines", "guidance"])
def test_backend(backend):
    real = RealEngine(VLLM(), {"structured-outputs-config": {"backend": backend}})
    prompt = "Judge this review: a wonderful film."
    with real.in_use():
        schema, regex, choice, grammar = real.chat(
            Request(prompt, schema=Verdict),
            Request(prompt, regex=r"[1-5] stars"),
            Request(prompt, choices=["thumbs up", "thumbs down"]),
            Request(prompt, grammar="start: STARS\nSTARS: /[*]{2}/"),
            max_tokens=80,
        )
        logs = [log.read_text() for log in Path(os.environ["BEAM_VLLM_HOME"]).glob("*/engine.log")]
    assert any(f"StructuredOutputsConfig(backend='{backend}'" in log for log in logs)
    answered([schema, regex, choice])
    assert isinstance(schema.parsed, Verdict)
    assert re.fullmatch(r"[1-5] stars", regex.text)
    assert choice.text in ("thumbs up", "thumbs down")
    if backend == "outlines":
        assert grammar.kind == "invalid_request"
        assert "outlines" in grammar.message.lower()
    else:
        assert answered([grammar])[0].text == "**"
