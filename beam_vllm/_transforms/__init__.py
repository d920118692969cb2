"""The ways in from Beam: the model handlers, Generate and AddAnswers."""

from beam_vllm._transforms.add_answers import AddAnswers
from beam_vllm._transforms.beam_compat import (
    REPEATABLE,
    add_beam_flags,
    is_local_runner,
    original_error,
)
from beam_vllm._transforms.beam_rows import schema_fields
from beam_vllm._transforms.generate import Generate, RunStep
from beam_vllm._transforms.handlers import (
    VLLMChatModelHandler,
    VLLMClassifyModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
    VLLMSelectModelHandler,
    handler_for,
)
from beam_vllm._transforms.metrics import NAMESPACE
from beam_vllm._transforms.post_processor import PostProcessor

__all__ = [
    "NAMESPACE",
    "REPEATABLE",
    "AddAnswers",
    "Generate",
    "PostProcessor",
    "RunStep",
    "VLLMChatModelHandler",
    "VLLMClassifyModelHandler",
    "VLLMCompletionsModelHandler",
    "VLLMEmbeddingsModelHandler",
    "VLLMSelectModelHandler",
    "add_beam_flags",
    "handler_for",
    "is_local_runner",
    "original_error",
    "schema_fields",
]
