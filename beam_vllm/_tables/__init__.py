"""A table's row becomes a request, and an answer becomes named, typed columns."""

from beam_vllm._tables.cells import cells_of, to_json, to_text
from beam_vllm._tables.columns import (
    ANSWER_COLUMNS,
    FAILURE_COLUMNS,
    AnswerColumns,
    answer_columns,
    failure_columns,
    fitted,
    outcome_of,
)
from beam_vllm._tables.prompt_profile import PromptProfile
from beam_vllm._tables.request_builder import RequestBuilder, row_fault
from beam_vllm._tables.row import Added, Row, columns_like, fold, free_names, unused_name
from beam_vllm._tables.steps import Steps, TableProgram

__all__ = [
    "ANSWER_COLUMNS",
    "FAILURE_COLUMNS",
    "Added",
    "AnswerColumns",
    "PromptProfile",
    "RequestBuilder",
    "Row",
    "Steps",
    "TableProgram",
    "answer_columns",
    "cells_of",
    "columns_like",
    "failure_columns",
    "fitted",
    "fold",
    "free_names",
    "outcome_of",
    "row_fault",
    "to_json",
    "to_text",
    "unused_name",
]
