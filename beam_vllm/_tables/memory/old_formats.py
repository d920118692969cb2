"""All that is particular to the job records and the outputs of earlier releases.

docs/inside/checkpoints.md describes each format, and tests/data holds a sample of each.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from beam_vllm._client import decode
from beam_vllm._core import (
    FIELD,
    ConfigError,
    Failure,
    Json,
    Record,
    Row,
    is_local,
    jsonable,
    to_json,
)
from beam_vllm._io import Destination, ReadSettings, read_file
from beam_vllm._steps import read_part, temporary_file_errors
from beam_vllm._tables.corrections import Settled
from beam_vllm._tables.memory.job_record import RECORD_VERSION, JobRecord
from beam_vllm._tables.memory.kept import KeptAnswers
from beam_vllm._tables.memory.records import (
    Records,
    RowKeys,
    Run,
    header_line,
    record_line,
    row_digest,
)
from beam_vllm._tables.question.columns import CORRECTIONS
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.values.answer_form import nested
from beam_vllm._tables.values.input_rows import InputRows
from beam_vllm._tables.values.schema_types import (
    TYPES_WRITTEN_AS_TEXT,
    allows_null,
    arrow_type,
    schema_at,
)

_HOW_TO_EDIT = "a run with the earlier settings moves it to a file that you can edit"
_TEXTS = ("finish_reason", "reasoning", "answered_by", "vote")


def upgraded(record: JobRecord) -> JobRecord:
    """Returns a job's record without the empty checksums that a bucket's files once got."""
    files = {name: [] if "" in sums else sums for name, sums in record.files.items()}
    return replace(record, files=files)


def has_records_file(record: JobRecord) -> bool:
    """Whether the run that wrote this record also wrote a file of records."""
    return record.version >= RECORD_VERSION


def lacks_spellings(record: JobRecord) -> bool:
    """Whether an output was written before records said how folders of documents were spelled."""
    return bool(record.files) and record.folders is None


def is_saved_by_age(record: JobRecord, record_path: str, parts: Iterable[str]) -> bool | None:
    """Whether the checkpoint has an output's answers, if its record names no parts. Else None.

    A part that is older than such a record will do.
    """
    if record.version >= RECORD_VERSION or not is_local(record_path):
        return None
    written_at, saved = os.path.getmtime(record_path), (read_part(path, "") for path in parts)
    return any(part.records and part.saved_at <= written_at for part in saved)


def lines_from_output(
    destination: Destination,
    paths: Sequence[str],
    record: JobRecord,
    run: Run,
    question: Question,
    input_rows: InputRows,
) -> Callable[[], Iterator[bytes]] | None:
    """Returns what gives the lines that an output's file of records would have had.

    `run` is the present one. It returns None for an output that has no columns to read them from.
    """
    if destination.format in ("text", "batch"):
        return None
    model = record.model or "an earlier run"
    run = run._replace(settings=record.settings, model=model, is_several=record.is_repaired)
    return _OldOutput(destination, paths, record, run, input_rows, question.columns.schema)


@dataclass(frozen=True)
class _OldOutput:
    """An output from before jobs kept records. Call it for the lines that those would have had.

    Only that output may hold the answers of a repair, or of a job whose checkpoint was deleted.

    Args:
        run: Stands for whatever runs made the output.
        schema: That of the answers, which gives a CSV's cells their types again.
    """

    destination: Destination
    paths: Sequence[str]
    job_record: JobRecord
    run: Run
    input_rows: InputRows
    schema: Json | None

    def __call__(self) -> Iterator[bytes]:
        yield header_line({self.run.id: self.run})
        names, keys = self.job_record.columns, RowKeys(self.run.fields, self.run.images)
        with (
            contextlib.closing(sqlite3.connect("")) as db,
            temporary_file_errors("read the output"),
        ):
            db.executescript("CREATE TABLE rows (key, answer); CREATE INDEX by_key ON rows (key)")
            shared = self._shared_columns()
            for old in self._old_rows():
                key = _key(old, shared, dict.get(old, names.get("sample", "")))
                db.execute("INSERT INTO rows VALUES (?, ?)", [key, to_json(self._answer(old))])
            for item in self.input_rows:
                row, sample = item.row, item.sample
                select = "SELECT rowid, answer FROM rows WHERE key = ? LIMIT 1"
                if found := db.execute(select, [_key(row, shared, sample)]).fetchone():
                    db.execute("DELETE FROM rows WHERE rowid = ?", found[:1])
                    yield self._line(row, keys.of(row, sample), found[1])
            for key, answer in db.execute("SELECT key, answer FROM rows"):
                yield self._line(Row({"gone": key}), key, answer)

    def _line(self, row: Row, key: str, stored: bytes) -> bytes:
        answer = decode(stored)
        name = answer.pop("answered_by", None) or self.run.model
        return record_line(
            Record(row.position, dict(row), {}, answered_by=name, answer=answer), key, self.run.id
        )

    def _shared_columns(self) -> list[str]:
        """Returns those of the input's columns that the output has too."""
        theirs = {name for row in self._old_rows() for name in row}
        return [
            name
            for name in self.input_rows.columns
            if name in theirs - {*self.job_record.columns.values()}
        ]

    def _old_rows(self) -> Iterator[Row]:
        output = self.destination
        kind = "workbook" if output.format == "xlsx" else output.format
        settings = ReadSettings(kind, "utf-8", output.delimiter, 1, quoting="standard")
        for path in self.paths:
            for item in read_file(path, settings):
                if isinstance(item, Failure):
                    raise ConfigError(f"The earlier output cannot be read. {item.message}.")
                yield item

    def _answer(self, old: Row) -> Json:
        names = {key: name for key, name in self.job_record.columns.items() if key != "sample"}
        own = [key for key in names if key == "answer" or key.startswith(FIELD)]
        fields = {_path(key): self._value(_path(key), dict.get(old, names[key])) for key in own}
        # A repair with another schema may have left both kinds of column, of which a row fills one.
        whole = fields.pop((), None)
        answer: Json = {"answer": nested(fields) if fields and whole is None else whole}
        others = (key for key in names if key not in own)
        return answer | {key: _restored(key, dict.get(old, names[key])) for key in others}

    def _value(self, path: tuple[str, ...], cell: Any) -> Any:
        """Returns an answer or its field exactly as the model gave it, spaces and all."""
        schema = self.schema
        type_ = arrow_type(schema_at(schema, path), schema) if schema else None
        if self.destination.format not in ("csv", "tsv", "xlsx"):
            is_map = type_ and pa.types.is_map(type_) and isinstance(cell, list)
            return jsonable(dict(cell) if is_map else cell)  # Parquet gives a map as pairs.
        is_text = type_ is None or type_ == pa.string()
        if cell is None or cell == "":  # These formats write an empty text and null alike.
            may_be_null = _may_be_null(schema, path) if schema else bool(path)
            return "" if is_text and not may_be_null else None
        is_json = isinstance(cell, str) and not (type_ is None or type_ in TYPES_WRITTEN_AS_TEXT)
        with contextlib.suppress(ValueError):  # The schema may have changed since.
            return json.loads(cell) if is_json else jsonable(cell)
        return cell


class OldCorrections:
    """The corrections that a release kept among its records, before they had a file of their own.

    Attributes:
        settled: Those whose rows the input has.
        other_runs: The runs that gave a model's answers, by their ids.
        runs: The entries in the records' header that the other lines need.
        other_lines: The records hold no cells, so these stay there until their rows come back.
    """

    def __init__(
        self,
        records: Records,
        question: Question,
        job_record: JobRecord,
        input_rows: InputRows,
    ) -> None:
        runs = {name: run for name, run in records.runs.items() if _is_corrections(run)}
        self.other_runs = {name: run for name, run in records.runs.items() if name not in runs}
        self.settled: list[Settled] = []
        self.other_lines: list[bytes] = []
        if runs:
            # Models' answers are matched too, so that each of several equal rows finds its own.
            columns = job_record.input_columns
            kept = KeptAnswers(records, records.runs, question, input_rows, columns)
            # Such a correction was the whole answer, so a field that it left out had no value.
            fields = {
                key.removeprefix(FIELD) for key in job_record.columns if key.startswith(FIELD)
            }
            paths = [path for path in question.form.paths if ".".join(path) in fields or not fields]
            for item in input_rows:
                row = item.row
                if (line := kept.line_of(row)) and line["run"] in runs:
                    values = {
                        "answer": question.form.completed(line["answer"].get("answer"), paths)
                    }
                    place = f"The correction of {row.file}, line {row.line} ({_HOW_TO_EDIT})"
                    self.settled.append(Settled(item, values, [*row], True, False, place))
            self.other_lines = [
                one for one in kept.lines_without_rows() if decode(one)["run"] in runs
            ]
        self.runs = runs if self.other_lines else {}


def _is_corrections(run: Run) -> bool:
    return run.model == CORRECTIONS and not run.settings


def _path(key: str) -> tuple[str, ...]:
    return () if key == "answer" else tuple(key.removeprefix(FIELD).split("."))


def _may_be_null(schema: Json, path: Sequence[str]) -> bool:
    """Whether a field, or one that holds it, may be null or left out."""
    if not path:
        return allows_null(schema)
    is_required = path[-1] in schema_at(schema, path[:-1]).get("required", ())
    return not is_required or allows_null(schema, path) or _may_be_null(schema, path[:-1])


def _restored(key: str, cell: Any) -> Any:
    """Returns the value of one of our own columns, which a text format holds as JSON."""
    if cell is None or cell == "":
        return None
    if key == "probabilities" and isinstance(cell, list):  # Parquet gives a map as pairs.
        return dict(cell)
    return decode(cell.encode()) if isinstance(cell, str) and key not in _TEXTS else jsonable(cell)


def _key(row: Row, columns: Sequence[str], sample: Any) -> str:
    return row_digest({name: dict.get(row, name) for name in columns}, sample)
