"""Remembers how a job first spelled its folders of documents. See docs/inside/checkpoints.md."""

import contextlib
import json
import os

from beam_vllm._core import beside, create_plain, exists, is_local, join_path, read_bytes, to_json
from beam_vllm._io import Input
from beam_vllm._steps import FirstPaths, list_parts
from beam_vllm._tables.memory.job_record import JobRecord, for_record
from beam_vllm._tables.memory.old_formats import lacks_spellings

FOLDERS_FILE = ".folders.json"  # Within the checkpoint.


class SpelledFolders:
    """Looks up each folder in the checkpoint, and then in the record of the output, if any.

    Either may outlive the other, so both keep the spellings.

    Attributes:
        first_paths: Gives a document's path its first spelling.
        for_record: The `folders` of the output's next record.
    """

    def __init__(
        self,
        files: Input,
        checkpoint: str | None,
        record: JobRecord | None = None,
        record_path: str = "",
    ) -> None:
        self.first_paths = FirstPaths()
        self.for_record: dict[str, str] | None = None
        self._unsaved: dict[str, str] | None = None
        if not (checkpoint and files.has_documents):
            return
        self._path = join_path(checkpoint, FOLDERS_FILE)
        saved, recorded = _read(self._path), record.folders if record else None
        has_unknown_spelling = record and lacks_spellings(record)
        if saved is None and (has_unknown_spelling or list_parts(checkpoint)):
            # Whatever saved these answers kept no spellings, so only the same command finds them.
            return
        in_checkpoint, in_record, firsts = dict(saved or {}), dict(recorded or {}), {}
        for folder in dict.fromkeys(beside(path, "") for path in files.files if is_local(path)):
            name = for_record(folder or os.curdir, record_path)
            first = in_checkpoint.setdefault(
                for_record(folder or os.curdir, self._path), in_record.get(name, folder)
            )
            firsts[folder] = in_record[name] = first
        self.first_paths = FirstPaths({now: first for now, first in firsts.items() if now != first})
        self.for_record = in_record
        self._unsaved = in_checkpoint if in_checkpoint != saved else None

    def save(self) -> None:
        """Adds new folders to the checkpoint. Call it before any answer is saved there."""
        if self._unsaved:
            with create_plain(self._path) as file:
                file.write(to_json(self._unsaved))


def _read(path: str) -> dict[str, str] | None:
    """Returns None if the file is missing or damaged."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(read_bytes(path))) if exists(path) else None
    return None
