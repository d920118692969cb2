"""The command line's reader and writer, as PTransforms for your own pipelines."""

from beam_vllm._beam.files import ReadRows, WriteRows
from beam_vllm._core import Row

__all__ = ["ReadRows", "Row", "WriteRows"]
