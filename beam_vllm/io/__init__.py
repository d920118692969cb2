"""The command line's reader and writer, as PTransforms for your own pipelines.

Only the names in `__all__` are public. The others are for the rest of this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

from beam_vllm._core import Row
from beam_vllm.io._formats import row_view, unguarded
from beam_vllm.io._input import ReadSettings, open_input, read_lines, read_text
from beam_vllm.io._output import CORRECTIONS_SUFFIX, Destination, RecordsFile, Writer
from beam_vllm.io._parquet import widen_floats
from beam_vllm.io._read import (
    Input,
    column_types_of,
    dialect_of,
    format_of,
    read_file,
    read_files,
    read_range,
    settings_for,
    split_file,
    with_rows,
)
from beam_vllm.io._stats import ANSWER_COLUMNS, Stats, with_errors
from beam_vllm.io._xlsx import check_xlsx_size

if TYPE_CHECKING:
    from beam_vllm._beam.files import ReadRows, WriteRows

__all__ = ["ReadRows", "Row", "WriteRows"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Loads on first use, so that the command can read a file without importing Beam."""
        if name in __all__:
            return getattr(importlib.import_module("beam_vllm._beam.files"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
