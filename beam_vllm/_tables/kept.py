"""The job's own file of records, and the answers that a later run keeps from it.

People edit an output, and formats change its values, so it is never read back. This file holds
each answer as it was, with the run that gave it. docs/checkpoints.md has the format.
"""

import base64
import contextlib
import functools
import hashlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._client import decode
from beam_vllm._core import (
    FIELD,
    ConfigError,
    Failure,
    Json,
    Page,
    Record,
    Row,
    RowFault,
    cell_text,
    describe,
    read_bytes,
    to_json,
)
from beam_vllm._job import FirstPaths, cells_checksum, temporary_file_errors
from beam_vllm._tables.chain import passed_on
from beam_vllm._tables.columns import CORRECTIONS, AnswerColumns
from beam_vllm._tables.corrections import answer_digest
from beam_vllm._tables.pictures import images_in
from beam_vllm._tables.templates import Template, look_up
from beam_vllm._tasks import digest
from beam_vllm.io import open_input

_FORMAT, _VERSION = "beam-vllm-records", 1


class Run(NamedTuple):
    """One run that gave answers, or one table of corrections."""

    settings: dict[str, str]
    model: str
    fields: Sequence[str]  # The cells that a row's question was made from.
    images: Sequence[str]  # The templates of its images.
    corrections: str = ""  # The table's path.
    is_several: bool = False  # It stands for the runs that an earlier release repaired with.

    @property
    def id(self) -> str:
        return digest(list(self))[:8]


class RowKeys:
    """A row's key is a digest of what a run asked about it, so other cells are free to change."""

    def __init__(
        self, fields: Sequence[str], images: Sequence[str], first_paths: FirstPaths | None = None
    ) -> None:
        self._first_paths = first_paths or FirstPaths()
        self._fields, self._images = fields, [Template("image", text) for text in images]
        self._names = to_json([fields, images])

    def of(self, row: Row) -> str:
        texts = [cell_text(look_up(row, name)) for name in self._fields]
        pictures = images_in(row, self._images, texts)
        if respelling := self._first_paths.respelling(row):
            texts, pictures = respelling.of(texts), list(map(respelling.of_image, pictures))
        asked = to_json([row.sample or 0, texts, list(map(_content_of, pictures))])
        return hashlib.blake2b(self._names + asked, digest_size=12).hexdigest()


def _content_of(image: Any) -> str:
    """A file may be replaced under its name, so its bytes count. A page's name has a checksum."""
    image = image.get("bytes") or image.get("path") if isinstance(image, dict) else image
    is_name = isinstance(image, str) and not image.lower().startswith(("http:", "https:", "data:"))
    if is_name and not Page.named(image):
        with contextlib.suppress(Exception):  # The row fails when it is asked, and then says why.
            image = read_bytes(image.removeprefix("file://"))
    return hashlib.sha256(image if isinstance(image, bytes) else to_json(image)).hexdigest()


def header_line(runs: Iterable[Run]) -> bytes:
    listed = {run.id: run._asdict() for run in runs}
    return to_json({"format": _FORMAT, "version": _VERSION, "runs": listed}) + b"\n"


def record_line(record: Record, key: str, run_id: str) -> bytes:
    answer = record.answer
    assert answer is not None
    line = {"key": key, "cells": cells_checksum(record.cells), "run": run_id}
    line.update(at=list(record.position), by=record.answered_by, answer=answer)
    if packed := _packed(answer.get("answer")):
        line.update(answer=answer | {"answer": None}, vector=packed)
    if record.reply:
        line["reply"] = record.reply
    return to_json(line) + b"\n"


def _packed(value: Any) -> str | None:
    """An embedding is much quicker to write as bytes than as JSON's numbers."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype.str} {base64.b64encode(value.tobytes()).decode()}"
    return None


class Records:
    """An earlier run's file of records. `lines` gives its lines, the header first."""

    def __init__(self, path: str, lines: Callable[[], Iterable[bytes]] | None = None) -> None:
        self._path, self._lines = path, lines
        header = next(iter(self._read()), {})
        if header.get("format") != _FORMAT or header.get("version") != _VERSION:
            raise ConfigError(
                f"{path} is not a file of records that this release can read. Upgrade beam-vllm, "
                "or remove that file."
            )
        self.runs = {name: Run(**fields) for name, fields in header["runs"].items()}

    def _read(self) -> Iterator[Json]:
        with contextlib.ExitStack() as stack:
            lines = self._lines() if self._lines else stack.enter_context(open_input(self._path))
            try:
                yield from map(decode, lines)
            except ValueError as error:
                raise ConfigError(
                    f"{self._path} is damaged ({describe(error)}). Remove it."
                ) from None

    def lines(self) -> Iterator[Json]:
        """All but the header."""
        return (line for line in self._read() if "key" in line)

    def history(self, *, with_answers: bool) -> Iterator[bytes]:
        """Lines that remember, as digests, what models have answered before.

        By these, a row in an old copy of the output is known to be unchanged even after the model
        has given another answer. `with_answers` adds the file's present answers.
        """
        with contextlib.closing(sqlite3.connect("")) as db, temporary_file_errors("list answers"):
            db.execute("CREATE TABLE said (key, said, PRIMARY KEY (key, said)) WITHOUT ROWID")
            lines = (line for line in self.lines() if with_answers or "said" in line)
            pairs = ((line["key"], said) for line in lines if (said := _said(line)))
            db.executemany("INSERT OR IGNORE INTO said VALUES (?, ?)", pairs)
            for key, said in db.execute("SELECT key, said FROM said"):
                yield to_json({"key": key, "said": said}) + b"\n"


def _said(line: Json) -> str | None:
    if "said" in line or line["by"] == CORRECTIONS or "vector" in line:
        return line.get("said")
    return answer_digest(line["answer"].get("answer"))


class Tally(NamedTuple):
    """How the earlier answers fit the input as it is now."""

    answers: int  # All that the file holds.
    gone: int  # Those whose rows the input now lacks.
    kept: dict[str, int]  # Those that fit a row, by their run.


class KeptAnswers:
    """A link that gives each row the answer that it had before, if its question is the same.

    Args:
        items: Gives the input's rows, with one for each sample.
        left_out: The ids of runs whose answers are not to be kept.
        first_paths: How the records' keys spell the paths of documents.
        asks_unsure: Whether an unsure answer goes on to the model, and is kept only if that fails.
    """

    def __init__(
        self,
        records: Records,
        columns: AnswerColumns,
        items: Callable[[], Iterable[Row | Failure]],
        left_out: Iterable[str],
        first_paths: FirstPaths,
        *,
        asks_unsure: bool,
    ) -> None:
        self._records, self._columns, self._items = records, columns, items
        self._left_out, self._asks_unsure = set(left_out), asks_unsure
        asked = {(tuple(run.fields), tuple(run.images)) for run in records.runs.values()}
        self._keys = [RowKeys(*one, first_paths) for one in sorted(asked)]

    def __getstate__(self) -> Json:
        """A worker builds an index of its own."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_db")}

    @functools.cached_property
    def _db(self) -> sqlite3.Connection:
        # After an error, any thread's garbage collection may close it.
        db = sqlite3.connect("", check_same_thread=False)
        with temporary_file_errors("index the earlier answers"):
            db.executescript("""
                PRAGMA journal_mode = OFF;
                CREATE TABLE lines (key, cells, run, line, old_file, old_place, file, place);
                CREATE INDEX by_key ON lines (key, file, cells, old_file, old_place);
            """)
            db.executemany(
                "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)",
                (
                    (
                        line["key"],
                        line.get("cells"),
                        line.get("run"),
                        to_json(line),
                        *line.get("at", (0, 0)),
                    )
                    for line in self._records.lines()
                    if line.get("run") not in self._left_out
                ),
            )
        return db

    @functools.cached_property
    def _db_with_rows(self) -> sqlite3.Connection:
        """Each answer has the position of the row that gets it.

        Rows that ask the same each keep their own answer, so those whose other cells are the same
        too choose first.
        """
        db = self._db

        def take(key: str, position: Sequence[int], condition: str, *values: Any) -> bool:
            free = (
                f"SELECT rowid FROM lines WHERE key = ? AND file IS NULL AND {condition} "
                "ORDER BY cells, old_file, old_place LIMIT 1"
            )
            update = f"UPDATE lines SET file = ?, place = ? WHERE rowid = ({free})"
            return bool(db.execute(update, [*position, key, *values]).rowcount)

        with temporary_file_errors("index the earlier answers"):
            db.execute("CREATE TABLE others (keys, cells, file, place)")
            for row in (item for item in self._items() if isinstance(item, Row)):
                keys, cells = [one.of(row) for one in self._keys], cells_checksum(dict(row))
                if not any(take(key, row.position, "cells = ?", cells) for key in keys):
                    other = [" ".join(keys), cells, *row.position]
                    db.execute("INSERT INTO others VALUES (?, ?, ?, ?)", other)
            for keys, *position in db.execute("SELECT keys, file, place FROM others"):
                any(take(key, position, "cells IS NOT NULL") for key in keys.split())
            db.execute("CREATE INDEX by_position ON lines (file, place)")
        return db

    def tally(self) -> Tally:
        db, answers = self._db_with_rows, "FROM lines WHERE run IS NOT NULL"
        # A row whose image was replaced has not gone, though its answer no longer fits.
        gone = f"{answers} AND file IS NULL AND cells NOT IN (SELECT cells FROM others)"
        return Tally(
            db.execute(f"SELECT count(*) {answers}").fetchone()[0],
            db.execute(f"SELECT count(*) {gone}").fetchone()[0],
            dict(db.execute(f"SELECT run, count(*) {answers} AND file IS NOT NULL GROUP BY run")),
        )

    def models_answers(self, row: Row) -> set[str] | None:
        """The digests of what models have answered to this row. None if there is no record."""
        found = [
            decode(line)
            for keys in self._keys
            for (line,) in self._db.execute("SELECT line FROM lines WHERE key = ?", [keys.of(row)])
        ]
        return {said for line in found if (said := _said(line))} if found else None

    def settle(self, row: Row) -> Record | Row:
        select = "SELECT line FROM lines WHERE file = ? AND place = ?"
        found = self._db_with_rows.execute(select, tuple(row.position)).fetchone()
        if not found or not (record := self._record(row, decode(found[0]))):
            return row
        return passed_on(record) if record.status == "unsure" and self._asks_unsure else record

    def _record(self, row: Row, line: Json) -> Record | None:
        """None if the answer does not fit the job's columns as they are now."""
        answer, paths = line["answer"], self._columns.paths
        if "vector" in line:
            dtype, data = line["vector"].split()
            answer["answer"] = np.frombuffer(base64.b64decode(data), dtype).tolist()
        try:
            record = self._columns.record(row, answer, line["by"], reply=line.get("reply"))
        except RowFault:
            return None
        # The schema may have changed since, and what it no longer names must not be lost.
        value, named = answer.get("answer"), {path[0] for path in paths.values() if path}
        if named and isinstance(value, dict):
            record.added.update({FIELD + name: value[name] for name in value if name not in named})
        elif named and value is not None:
            record.added["answer"] = value
        return record._replace(origin=line["run"])
