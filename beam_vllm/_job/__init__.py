"""What a step does to one row: prepare it, look it up, sort it, ask, and save the reply."""

from beam_vllm._job.asker import Asker, LocalPass, count_outcome
from beam_vllm._job.checkpoint import PART_NAME, SavedReply, cells_checksum, list_parts, read_part
from beam_vllm._job.failure_limits import add_counts, check_ratio, count_of
from beam_vllm._job.first_paths import FirstPaths
from beam_vllm._job.programs import MOST_CALLS, SAMPLE, Ask, CallError, Program
from beam_vllm._job.saved import (
    Index,
    Tally,
    attach_saved,
    describe_difference,
    differing,
    index_saved,
    read_saved,
    report_saved,
    temporary_file_errors,
)
from beam_vllm._job.sorting import Sorter, sort_key
from beam_vllm._job.step import Step, WorkItem, check_program, make_step
