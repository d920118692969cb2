"""What every layer shares: requests, rows, errors, messages, and paths and URLs."""

from beam_vllm._core.checksums import ChecksumWriter, file_checksum
from beam_vllm._core.errors import (
    BeamVLLMError,
    ConfigError,
    EngineError,
    Failure,
    FailureKind,
    InputError,
    RowError,
    RowFault,
    describe,
    errors_spelled,
    is_too_long,
    must_be,
    row_error,
    spelled,
)
from beam_vllm._core.files import (
    beside,
    create_plain,
    exists,
    extension,
    find_files,
    is_local,
    join_path,
    list_files,
    open_plain,
    read_bytes,
    remove_file,
    remove_folder,
    replace_file,
    store_tag,
)
from beam_vllm._core.interrupts import dropped_interrupts_resent
from beam_vllm._core.job_rows import JobRow, QuestionState
from beam_vllm._core.messages import (
    IO_LOG,
    LOG,
    Setting,
    Spelling,
    as_keyword,
    as_python,
    brief,
    did_you_mean,
    server_flag,
    set_to,
    setting,
    spell,
    without_advice,
)
from beam_vllm._core.pages import (
    PAGE_SIZE,
    SCAN_MARK,
    Page,
    checksum_of,
    is_pdf,
    open_image,
    open_pdf,
)
from beam_vllm._core.readers import Readers
from beam_vllm._core.records import TOKEN_KEYS, Layout, Problem, Record
from beam_vllm._core.requests import (
    FIELDS,
    NO_THINKING,
    PROMPT_FIELD,
    Json,
    OpenAIChatMessage,
    Request,
    Route,
    changed,
    listed,
)
from beam_vllm._core.rows import (
    CONFIRMED,
    DECODE_ADVICE,
    FIELD,
    Added,
    AnsweredRow,
    Row,
    as_row,
    cell_text,
    cells_of,
    columns_like,
    fold,
    free_names,
    in_column_order,
    is_answer_key,
    is_keyed,
    jsonable,
    plain,
    question_key,
    split_key,
    to_json,
    to_text,
    unused_name,
)
from beam_vllm._core.signatures import shows_keywords
from beam_vllm._core.weights import (
    hub_commit,
    local_fingerprint,
    model_file,
    model_folder,
    vocabulary_fingerprint,
)
from beam_vllm._core.workers import CORES, in_worker
