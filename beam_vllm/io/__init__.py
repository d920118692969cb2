"""The command line's reader and writer, as PTransforms for your own pipelines.

Only the names in `__all__` are public. The others are for the rest of this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

from beam_vllm._tables import Row
from beam_vllm.io._destination import Destination
from beam_vllm.io._encoding import read_text
from beam_vllm.io._entry import Entry, to_entry
from beam_vllm.io._paths import beside, find_files, remove_file, remove_folder
from beam_vllm.io._read_file import read_file
from beam_vllm.io._settings import ReadSettings
from beam_vllm.io._stats import Stats
from beam_vllm.io._write_parquet import column_types_of

if TYPE_CHECKING:
    from beam_vllm.io._read_rows import ReadRows
    from beam_vllm.io._write_rows import WriteRows

__all__ = ["ReadRows", "Row", "WriteRows"]

_MODULE_OF_TRANSFORM = {"ReadRows": "_read_rows", "WriteRows": "_write_rows"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Loads on first use, so that the command can read a file without importing Beam."""
        if module := _MODULE_OF_TRANSFORM.get(name):
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
