"""What a step does to one row: prepare it, look it up, sort it, ask, and save the reply."""

from beam_vllm._steps.asker import UNSURE_ROWS, Asker, RowAsker, count_outcome, failed_rows
from beam_vllm._steps.checkpoint import PART_NAME, SavedReply, cells_checksum, list_parts, read_part
from beam_vllm._steps.digests import (
    READ_BESIDE_PACKAGE,
    READ_BY_PROGRAM,
    describe_difference,
    differing,
)
from beam_vllm._steps.failure_limits import (
    FailureLimit,
    Guard,
    StreamFailures,
    add_counts,
    check_ratio,
    checked_ratio,
    count_of,
)
from beam_vllm._steps.first_paths import FirstPaths
from beam_vllm._steps.joint import JointAsker, with_saved_noted
from beam_vllm._steps.local_pass import LocalPass
from beam_vllm._steps.programs import MOST_CALLS, SAMPLE, Ask, CallError, Program
from beam_vllm._steps.saved import (
    Index,
    SavedCounts,
    attach_saved,
    index_saved,
    read_saved,
    report_saved,
    temporary_file_errors,
)
from beam_vllm._steps.sorting import Sorter, sort_key
from beam_vllm._steps.step import Step, check_program, checked_folder, make_step
from beam_vllm._steps.work_item import WorkItem
