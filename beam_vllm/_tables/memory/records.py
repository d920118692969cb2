"""The job's own file of records, and the answers that a later run keeps from it.

People edit an output, and formats change its values, so it is never read back. This file holds
each answer as it was, with the run that gave it. docs/checkpoints.md has the format.
"""

import base64
import contextlib
import functools
import hashlib
import sqlite3
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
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
from beam_vllm._io import open_input
from beam_vllm._steps import FirstPaths, cells_checksum, temporary_file_errors
from beam_vllm._tables.chain import passed_on
from beam_vllm._tables.question.columns import AnswerColumns
from beam_vllm._tables.question.pictures import images_in
from beam_vllm._tables.question.templates import Template, look_up
from beam_vllm._tables.values.given_tables import comparable
from beam_vllm._tasks import digest

_FORMAT, _VERSION = "beam-vllm-records", 1


class Run(NamedTuple):
    """One run that gave answers."""

    settings: dict[str, str]
    model: str
    fields: Sequence[str]  # The cells that a row's question was made from.
    images: Sequence[str]  # The templates of its images.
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


def row_digest(cells: Json, sample: Any) -> str:
    """Names a row by its input cells and its sample, in whichever format they were written."""
    return digest(ascii([comparable(sample or 0), comparable(cells)]))


def header_line(runs: Mapping[str, Run]) -> bytes:
    listed = {name: run._asdict() for name, run in runs.items()}
    return to_json({"format": _FORMAT, "version": _VERSION, "runs": listed}) + b"\n"


def record_line(record: Record, key: str, run_id: str) -> bytes:
    """Returns the line for the model's own answer, also where a person has replaced that."""
    own = record.replaced or record
    answer = own.answer
    assert answer is not None
    line = {"key": key, "cells": cells_checksum(record.cells), "run": run_id}
    line.update(at=list(record.position), by=own.answered_by, answer=answer)
    if record.replaced:
        line["corrected"] = row_digest(record.cells, record.element.sample)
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
        self.runs = {
            name: Run(**{key: value for key, value in fields.items() if key in Run._fields})
            for name, fields in header["runs"].items()
        }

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
        """Gives the lines that hold an answer."""
        return (line for line in self._read() if "answer" in line)


class Tally(NamedTuple):
    """How the earlier answers fit the input as it is now."""

    answers: int  # All that the file holds.
    gone: int  # Those whose rows the input now lacks.
    kept: dict[str, int]  # Those that fit a row, by their run.
    runs: list[str]  # All that gave any.


class KeptAnswers:
    """A link that gives each row the answer that it had before, if its question is the same.

    Args:
        runs: The ids of those whose answers are kept.
        items: Gives the input's rows, with one for each sample.
        old_columns: The input's columns when the records were written, if they are known.
        first_paths: How the records' keys spell the paths of documents.
        asks_unsure: Whether an unsure answer goes on to the model, and is kept only if that fails.
        only: The positions of the rows that get their answers, or None for all.
    """

    def __init__(
        self,
        records: Records,
        runs: Iterable[str],
        columns: AnswerColumns,
        items: Callable[[], Iterable[Row | Failure]],
        old_columns: Collection[str],
        first_paths: FirstPaths,
        *,
        asks_unsure: bool = False,
        only: Container[tuple[int, int]] | None = None,
    ) -> None:
        self._records, self._runs, self._columns, self._items = records, set(runs), columns, items
        self._old_columns, self._asks_unsure, self._only = set(old_columns), asks_unsure, only
        kept = (records.runs[name] for name in self._runs)
        asked = {(tuple(run.fields), tuple(run.images)) for run in kept}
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
                CREATE INDEX by_cells ON lines (key, file, cells, old_file, old_place);
                CREATE INDEX by_key ON lines (key, file, old_file, old_place);
            """)
            db.executemany(
                "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)",
                (
                    (line["key"], line["cells"], line["run"], to_json(line), *line["at"])
                    for line in self._records.lines()
                    if line["run"] in self._runs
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
                "ORDER BY old_file, old_place LIMIT 1"
            )
            update = f"UPDATE lines SET file = ?, place = ? WHERE rowid = ({free})"
            return bool(db.execute(update, [*position, key, *values]).rowcount)

        with temporary_file_errors("index the earlier answers"):
            db.execute("CREATE TABLE others (keys, cells, file, place)")
            for row in (item for item in self._items() if isinstance(item, Row)):
                # A column that the input has gained since must not make the row another.
                old = {n: cell for n, cell in row.items() if n in (self._old_columns or row)}
                keys, cells = [one.of(row) for one in self._keys], cells_checksum(old)
                if not any(take(key, row.position, "cells = ?", cells) for key in keys):
                    other = [" ".join(keys), cells, *row.position]
                    db.execute("INSERT INTO others VALUES (?, ?, ?, ?)", other)
            for keys, *position in db.execute("SELECT keys, file, place FROM others"):
                any(take(key, position, "TRUE") for key in keys.split())
            db.execute("CREATE INDEX by_position ON lines (file, place)")
        return db

    def tally(self) -> Tally:
        db = self._db_with_rows
        # A row whose image was replaced has not gone, though its answer no longer fits.
        gone = "file IS NULL AND cells NOT IN (SELECT cells FROM others)"
        return Tally(
            db.execute("SELECT count(*) FROM lines").fetchone()[0],
            db.execute(f"SELECT count(*) FROM lines WHERE {gone}").fetchone()[0],
            dict(db.execute("SELECT run, count(*) FROM lines WHERE file IS NOT NULL GROUP BY run")),
            [run for (run,) in db.execute("SELECT DISTINCT run FROM lines")],
        )

    def line_of(self, row: Row) -> Json | None:
        select = "SELECT line FROM lines WHERE file = ? AND place = ?"
        found = self._db_with_rows.execute(select, tuple(row.position)).fetchone()
        return decode(found[0]) if found else None

    def lines_without_rows(self) -> list[bytes]:
        select = "SELECT line FROM lines WHERE file IS NULL"
        return [line + b"\n" for (line,) in self._db_with_rows.execute(select)]

    def settle(self, row: Row) -> Record | Row:
        is_wanted = self._only is None or row.position in self._only
        if not (is_wanted and (line := self.line_of(row)) and (record := self._record(row, line))):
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
