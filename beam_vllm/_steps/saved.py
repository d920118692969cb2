"""Finds a row's saved answers. They are indexed in a temporary file, so memory stays level."""

import collections
import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping

from beam_vllm._core import LOG, BeamVLLMError, RowFault
from beam_vllm._steps.checkpoint import (
    Part,
    SavedReply,
    read_part,
    stamp_of,
    stamps_fit,
)
from beam_vllm._steps.digests import describe_difference, differing
from beam_vllm._steps.step import Step
from beam_vllm._steps.work_item import Saved, WorkItem
from beam_vllm._tasks import PreparedRequest, Task


@contextlib.contextmanager
def temporary_file_errors(purpose: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        folder = os.environ.get("TMPDIR", "/var/tmp")  # Where SQLite puts such files.
        raise BeamVLLMError(
            f"Cannot {purpose} in {folder} ({error}). Set TMPDIR to a folder with more room."
        ) from None


class Index:
    """A greedy answer serves every equal row. A sampled one is given out once, to its own row."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # With no name, the file is private, and is gone when the process is.
        self._db = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._db.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE answers (key, reply, row, copy, repeat, retry, stamp, owner, at, given);
            CREATE INDEX by_key ON answers (row, key, at DESC);
            CREATE INDEX by_copy ON answers (row, copy) WHERE copy != '';
            CREATE INDEX by_owner ON answers (row, owner) WHERE owner != '';
            BEGIN;
        """)

    def add(self, records: Iterable[SavedReply]) -> None:
        insert = "INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0)"
        with temporary_file_errors("index the checkpoint"):
            self._db.executemany(insert, records)

    def clear(self) -> None:
        self._db.execute("DELETE FROM answers")

    def has(self, row: str) -> bool:
        with self._lock:
            return bool(self._db.execute("SELECT 1 FROM answers WHERE row = ?", [row]).fetchone())

    def has_only_others(self, row: str, owner: str) -> bool:
        """Whether sampled replies are saved under this key, but none for a row with these cells."""
        select = "SELECT 1 FROM answers WHERE row = ? AND owner != '' LIMIT 1"
        with self._lock:
            return not self._own(row, owner) and bool(self._db.execute(select, [row]).fetchone())

    def _own(self, row: str, owner: str) -> str | None:
        """Returns the owner whose replies a row takes: itself, or else one with its cells."""
        cells = owner.partition("-")[0]
        select = "SELECT owner FROM answers WHERE row = ? AND owner != '' AND owner BETWEEN ? AND ?"
        for low, high in ((owner, owner), (f"{cells}-", f"{cells}.")) if owner else ():
            if found := self._db.execute(f"{select} LIMIT 1", [row, low, high]).fetchone():
                return str(found[0])
        return None

    def take_answer(self, owner: str, task: Task, request: PreparedRequest, stamp: str) -> Saved:
        """Returns the saved reply of a row of one request. An invalid one is dropped."""
        with self._lock:
            valid, _, used = self._take(owner, task, request, stamp)
        return Saved([valid] if valid else [], used)

    def take_calls(
        self, row: str, owner: str, task: Task, request: PreparedRequest | None, stamp: str
    ) -> Saved:
        """Returns a program's saved replies, and any that a run without it saved for `request`."""
        with self._lock:
            select = "SELECT copy FROM answers WHERE row = ? AND copy != ''"
            found = None
            if own := self._own(row, owner):
                by_owner = f"{select} AND owner != '' AND owner = ? ORDER BY at DESC LIMIT 1"
                found = self._db.execute(by_owner, [row, own]).fetchone()
            found = (
                found or self._db.execute(f"{select} ORDER BY at DESC LIMIT 1", [row]).fetchone()
            )
            copy, records, used = found[0] if found else "", [], 0
            if found:
                where = "FROM answers WHERE row = ? AND copy = ? AND copy != ''"
                select = f"SELECT key, reply, row, copy, repeat, retry, stamp, owner, at {where}"
                records = [SavedReply(*fields) for fields in self._db.execute(select, [row, copy])]
                self._db.execute(f"DELETE {where}", [row, copy])
            if request and not any(r.key == row and r.repeat == 0 for r in records):
                valid, invalid, used = self._take(owner, task, request, stamp, "AND copy = ''")
                records += filter(None, [valid or invalid])
        return Saved(records, used, copy)

    def _take(
        self, owner: str, task: Task, request: PreparedRequest, stamp: str, only: str = ""
    ) -> tuple[SavedReply | None, SavedReply | None, int]:
        """Returns a valid reply, an invalid one, and how many replies are now accounted for."""
        key, valid, invalid, spent, used = request.key, None, None, [], 0
        columns, shared = "rowid, reply, stamp, given, owner", None
        select = f"SELECT {columns} FROM answers WHERE row = ? AND key = ? {only}"
        if own := self._own(key, owner):
            # The plus keeps SQLite from going through all equal rows' replies in order of time.
            by_owner = f"{select} AND owner != '' AND owner = ? ORDER BY +at DESC"
            found = self._db.execute(by_owner, [key, key, own])
        else:
            found = self._db.execute(f"{select} ORDER BY at DESC", [key, key])
        for rowid, reply, saved_stamp, given, saved_for in found:
            is_sample = not request.deterministic or (request.may_have_samples and saved_for)
            if not stamps_fit(saved_stamp, stamp):
                spent.append([rowid])
                continue
            if given:
                return SavedReply(key, reply, key), None, 0
            if isinstance(task.read(request, reply), RowFault):
                invalid = SavedReply(key, reply, key)
            elif valid is None:
                valid, shared = SavedReply(key, reply, key), None if is_sample else rowid
            elif is_sample:
                break
            spent.append([rowid])
            used += 1
        if shared is not None:
            spent.remove([shared])
            self._db.execute("UPDATE answers SET given = 1 WHERE rowid = ?", [shared])
        if spent:
            self._db.executemany("DELETE FROM answers WHERE rowid = ?", spent)
        return valid, invalid, used


class SavedCounts(collections.Counter[tuple[str, ...]]):
    """Counts answers by the names of the settings in which they differ from this run."""

    @classmethod
    def of(cls, part: Part, settings: Mapping[str, str]) -> "SavedCounts":
        theirs = settings if part.settings is None else part.settings
        return cls({differing(theirs, settings): len(part.records)})

    @classmethod
    def total_of(cls, parts: Iterable["SavedCounts"]) -> "SavedCounts":
        total = cls()
        for counts in parts:
            total.update(counts)
        return total

    def describe(self, folder: str) -> str:
        message = (
            f"Resuming from {folder}: {self[()]:,} of {self.total():,} saved answers "
            f"fit these settings."
        )
        for names, count in self.most_common():
            if names and count:
                message += f" For {count:,}, {describe_difference(names)}"
        return message


def read_saved(step: Step, task: Task, path: str) -> tuple[list[SavedReply], SavedCounts]:
    part = read_part(path, task.key_suffix)
    if part.saved_at < step.saved_since:
        return [], SavedCounts()
    counts = SavedCounts.of(part, step.settings(task))
    if step.shared_dir and not (counts[()] or path.startswith(step.checkpoint_dir or "")):
        return [], SavedCounts()  # These are the answers to another question.
    return part.records, counts if step.reports_saved else SavedCounts()


def index_saved(step: Step, task: Task) -> tuple[Index, SavedCounts]:
    """Returns an index of the whole checkpoint, and the counts of its answers."""
    index, counts, folder = Index(), SavedCounts(), step.checkpoint_dir
    assert folder
    for path in step.parts():
        records, of_part = read_saved(step, task, path)
        index.add(records)
        counts.update(of_part)
    report_saved(counts, folder)
    return index, counts


def attach_saved(index: Index, step: Step, task: Task, item: WorkItem) -> None:
    if isinstance(item.request, RowFault):
        return
    stamp = stamp_of(step.model, item.request, step.id) if item.request else ""
    if step.program:
        item.saved = index.take_calls(item.key, item.owner, task, item.request, stamp)
    elif item.request:
        item.saved = index.take_answer(item.owner, task, item.request, stamp)


def report_saved(counts: SavedCounts, folder: str) -> None:
    if counts.total():
        LOG.log(
            logging.INFO if counts[()] == counts.total() else logging.WARNING,
            counts.describe(folder),
        )
