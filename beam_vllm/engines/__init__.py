"""The engines that a handler's `engine=` takes."""

from beam_vllm.engines._endpoint import Endpoint
from beam_vllm.engines._vllm import VLLM

__all__ = ["VLLM", "Endpoint"]
