"""Matches the answers in a job's records with the rows that its input has now."""

import base64
import functools
import sqlite3
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._client import decode
from beam_vllm._core import FIELD, JobRow, Json, Record, Row, RowFault, to_json
from beam_vllm._steps import cells_checksum, temporary_file_errors
from beam_vllm._tables.memory.records import Records, RowKeys
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.values.given_tables import comparable
from beam_vllm._tables.values.input_rows import InputRows


class MatchCounts(NamedTuple):
    """How the earlier answers fit the input as it is now."""

    answers: int  # All that the file holds.
    gone: int  # Those whose rows the input now lacks.
    kept: dict[str, int]  # Those that fit a row, by their run.
    runs: list[str]  # All that gave any.


class KeptAnswers:
    """Finds for each row the answer that it had before, if it is still asked the same.

    Args:
        runs: The ids of those whose answers are kept.
        old_columns: The input's columns when the records were written, if they are known.
        only: The positions of the rows that get their answers, or None for all.
    """

    def __init__(
        self,
        records: Records,
        runs: Iterable[str],
        question: Question,
        input_rows: InputRows,
        old_columns: Collection[str],
        *,
        only: Container[tuple[int, int]] | None = None,
    ) -> None:
        self._records, self._runs = records, set(runs)
        self._columns, self._needs = question.columns, question.needs
        self._input_rows, self._old_columns, self._only = input_rows, set(old_columns), only
        kept = (records.runs[name] for name in self._runs)
        asked = {(tuple(run.fields), tuple(run.images)) for run in kept}
        self._keys = [RowKeys(*one, input_rows.first_paths) for one in sorted(asked)]

    def __getstate__(self) -> Json:
        """Leaves out the index, since a worker builds its own."""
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
        """The index, in which each answer has the position of the row that gets it.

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
            for item in self._input_rows:
                row = item.row
                # A column that the input has gained since must not make the row another.
                old = {n: cell for n, cell in row.items() if n in (self._old_columns or row)}
                keys, cells = [one.of(row, item.sample) for one in self._keys], cells_checksum(old)
                if not any(take(key, row.position, "cells = ?", cells) for key in keys):
                    other = [" ".join(keys), cells, *row.position]
                    db.execute("INSERT INTO others VALUES (?, ?, ?, ?)", other)
            for keys, *position in db.execute("SELECT keys, file, place FROM others"):
                any(take(key, position, "TRUE") for key in keys.split())
            db.execute("CREATE INDEX by_position ON lines (file, place)")
        return db

    def counts(self) -> MatchCounts:
        db = self._db_with_rows
        # A row whose image was replaced has not gone, though its answer no longer fits.
        gone = "file IS NULL AND cells NOT IN (SELECT cells FROM others)"
        return MatchCounts(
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

    def record_of(self, item: JobRow) -> Record | None:
        """Returns a row's earlier record, or None if it has none that fits the job's columns."""
        is_wanted = self._only is None or item.row.position in self._only
        if not (is_wanted and (line := self.line_of(item.row))):
            return None
        if comparable(line.get("about")) != comparable(self._needs.values_for(item)):
            return None  # An earlier answer that the question names has changed since.
        answer, paths = line["answer"], self._columns.paths
        if "vector" in line:
            dtype, data = line["vector"].split()
            answer["answer"] = np.frombuffer(base64.b64decode(data), dtype).tolist()
        try:
            record = self._columns.record(item, answer, line["by"], reply=line.get("reply"))
        except RowFault:
            return None
        # The schema may have changed since, and what it no longer names must not be lost.
        value, named = answer.get("answer"), {path[0] for path in paths.values() if path}
        if named and isinstance(value, dict):
            record.added.update({FIELD + name: value[name] for name in value if name not in named})
        elif named and value is not None:
            record.added["answer"] = value
        return record._replace(origin=line["run"])
