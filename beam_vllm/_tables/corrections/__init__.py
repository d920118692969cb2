"""Answers that a person has settled. They belong to rows, and win over any model's."""

from beam_vllm._tables.corrections.corrections import (
    Corrections,
    can_be_corrected,
    unmarked_warning,
)
from beam_vllm._tables.corrections.file import Correction, read_corrections, write_with
from beam_vllm._tables.corrections.review import Settled
