"""What Generate and AddAnswers do to a row, as plain Python. The transforms call these."""

from beam_vllm._answering.asker import Asker
from beam_vllm._answering.failure_limits import add_counts, check_ratio, count_of
from beam_vllm._answering.in_process import answer_in_process
from beam_vllm._answering.models import make_model
from beam_vllm._answering.saved import attach_saved, index_saved, read_saved, report_saved
from beam_vllm._answering.sorting import Sorter, choose_grouping, sort_key
from beam_vllm._answering.step import Step, WorkItem, make_step
from beam_vllm._answering.table_step import make_table_step

__all__ = [
    "Asker",
    "Sorter",
    "Step",
    "WorkItem",
    "add_counts",
    "answer_in_process",
    "attach_saved",
    "check_ratio",
    "choose_grouping",
    "count_of",
    "index_saved",
    "make_model",
    "make_step",
    "make_table_step",
    "read_saved",
    "report_saved",
    "sort_key",
]
