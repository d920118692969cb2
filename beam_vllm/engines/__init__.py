"""The engines that a handler's `engine=` takes."""

from beam_vllm.engines._aphrodite import Aphrodite
from beam_vllm.engines._command import Command
from beam_vllm.engines._endpoint import Endpoint
from beam_vllm.engines._lightllm import LightLLM
from beam_vllm.engines._llama_cpp import LlamaCpp
from beam_vllm.engines._sglang import SGLang
from beam_vllm.engines._spyre import Spyre
from beam_vllm.engines._vllm import VLLM

__all__ = ["VLLM", "Aphrodite", "Command", "Endpoint", "LightLLM", "LlamaCpp", "SGLang", "Spyre"]
