"""Large language models in Apache Beam pipelines, on one shared vLLM server for each machine."""

import importlib
from typing import TYPE_CHECKING, Any

from beam_vllm._core import (
    BeamVLLMError,
    ConfigError,
    EngineError,
    Failure,
    OpenAIChatMessage,
    Request,
    RowError,
)

if TYPE_CHECKING:
    from beam_vllm import programs
    from beam_vllm._beam.add_answers import AddAnswers
    from beam_vllm._beam.generate import Generate
    from beam_vllm._beam.handlers import (
        VLLMChatModelHandler,
        VLLMClassifyModelHandler,
        VLLMCompletionsModelHandler,
        VLLMEmbeddingsModelHandler,
        VLLMRerankModelHandler,
        VLLMSelectModelHandler,
    )
    from beam_vllm._beam.post_processor import PostProcessor
    from beam_vllm._evaluate.evaluate import evaluate
    from beam_vllm._jobs.run_job import run_job
    from beam_vllm._tables.run import run

__all__ = [
    "AddAnswers",
    "BeamVLLMError",
    "ConfigError",
    "EngineError",
    "Failure",
    "Generate",
    "OpenAIChatMessage",
    "PostProcessor",
    "Request",
    "RowError",
    "VLLMChatModelHandler",
    "VLLMClassifyModelHandler",
    "VLLMCompletionsModelHandler",
    "VLLMEmbeddingsModelHandler",
    "VLLMRerankModelHandler",
    "VLLMSelectModelHandler",
    "evaluate",
    "programs",
    "run",
    "run_job",
]

_MODULES = {
    "AddAnswers": "_beam.add_answers",
    "Generate": "_beam.generate",
    "PostProcessor": "_beam.post_processor",
    "evaluate": "_evaluate.evaluate",
    "run": "_tables.run",
    "run_job": "_jobs.run_job",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Loads on first use, so that the supervisor process starts without importing Beam."""
        if name in ("engines", "io", "programs", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in __all__:
            module = _MODULES.get(name, "_beam.handlers")
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
