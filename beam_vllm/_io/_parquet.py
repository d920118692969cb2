"""Reads Parquet a few rows at a time, and writes it under one schema settled from all rows."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_vllm._core import TOKEN_KEYS, Failure, InputError, Record, Row, plain, to_text
from beam_vllm._core.files import partitions_of
from beam_vllm._io._input import MAX_ROW_CHARS, TOO_LONG, open_input, unreadable
from beam_vllm._io._stats import Stats, whole_row

_BATCH_ROWS = 256
_ROW_GROUP_BYTES = 32 << 20
# A column whose values fit none of these is text, with lists and objects as JSON.
_TYPE_OF_KINDS = (
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
    ({"bytes"}, pa.binary()),
    ({"date"}, pa.date32()),
    ({"datetime"}, pa.timestamp("us")),
    ({"instant"}, pa.timestamp("us", "UTC")),
    ({"time"}, pa.time64("us")),
    ({"vector"}, pa.list_(pa.float64())),
)


@contextlib.contextmanager
def _open(path: str) -> Iterator[pq.ParquetFile]:
    with open_input(path) as stream:
        try:
            yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except pa.ArrowException as error:
            raise InputError(f"{path} is not a whole Parquet file: {error}") from error


def parquet_types(path: str) -> dict[str, pa.DataType]:
    with _open(path) as file:
        return {field.name: field.type for field in file.schema_arrow}


def row_group_sizes(path: str) -> list[int]:
    with _open(path) as file:
        return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]


def read_parquet(
    path: str, row_groups: list[int] | None = None, first_line: int = 1
) -> Iterator[Row | Failure]:
    number = first_line - 1
    with _open(path) as file:
        narrow = [field.name for field in file.schema_arrow if field.type == pa.float32()]
        partition = {
            name: None if value == "__HIVE_DEFAULT_PARTITION__" else value
            for name, value in partitions_of(path)[1].items()
            if name not in file.schema_arrow.names
        }
        for batch in file.iter_batches(_BATCH_ROWS, row_groups, use_threads=False):
            for cells in _rows_of(batch):
                number += 1
                yield _to_row(widen_floats(cells, narrow) | partition, path, number)


def widen_floats(cells: dict[str, Any], float32_columns: Iterable[str]) -> dict[str, Any]:
    """Gives such a cell the value that was typed: 4.7, and not 4.699999809265137."""
    for name in float32_columns:
        if isinstance(cells[name], float):
            cells[name] = plain(np.float32(cells[name]))
    return cells


def _rows_of(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """A cell that Python cannot hold stays an Arrow scalar."""
    try:
        return batch.to_pylist()
    except (OverflowError, ValueError):
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        return [
            {name: _to_python(column[index]) for name, column in columns.items()}
            for index in range(len(batch))
        ]


def _to_python(cell: pa.Scalar) -> Any:
    try:
        return cell.as_py()
    except (OverflowError, ValueError):
        return cell


def _to_row(cells: dict[str, Any], path: str, number: int) -> Row | Failure:
    if sum(len(cell) for cell in cells.values() if isinstance(cell, str | bytes)) > MAX_ROW_CHARS:
        return unreadable(path, number, TOO_LONG)
    for name, cell in cells.items():
        if isinstance(cell, pa.Scalar):
            reason = (
                f"column {name!r} has a {cell.type} that Python cannot hold, such as a year past "
                "9999; correct the value, or leave the column out"
            )
            others = {k: v for k, v in cells.items() if not isinstance(v, pa.Scalar)}
            return unreadable(path, number, reason, repr(others))
    return Row(cells, path, number)


def write_parquet(
    file: IO[bytes], records: Iterable[Record], stats: Stats, declared: Mapping[str, pa.DataType]
) -> None:
    names = stats.added_names()
    schema = _schema(stats, declared)
    # A vector's numbers never repeat, and looking for repeats would take most of the time.
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=flat) as writer:
        rows: list[dict[str, Any]] = []
        batches: list[pa.RecordBatch] = []
        size = 0
        for record in records:
            rows.append(whole_row(record, names))
            if len(rows) == _BATCH_ROWS:
                batches.append(_to_batch(rows, schema))
                rows, size = [], size + batches[-1].nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches, size = [], 0
        if rows or batches:
            writer.write_table(pa.Table.from_batches([*batches, _to_batch(rows, schema)]))


def _schema(stats: Stats, declared: Mapping[str, pa.DataType]) -> pa.Schema:
    types = {
        name: declared[name] if name in declared else _type_of(stats.cells[name].kinds)
        for name in stats.cell_names()
    }
    for name, free_name in stats.added_names().items():
        kinds = stats.added[name].kinds if name in stats.added else set()
        found = pa.int64() if name in TOKEN_KEYS else _type_of(kinds)
        types[free_name] = stats.layout.types.get(name) or found
    return pa.schema(types)


def _type_of(kinds: set[str]) -> pa.DataType:
    return next((type_ for fit, type_ in _TYPE_OF_KINDS if kinds and kinds <= fit), pa.string())


def _to_batch(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for field in schema:
        values = [row.get(field.name) for row in rows]
        if field.type == pa.string():
            values = [
                None if value is None else to_text(value).encode(errors="backslashreplace")
                for value in values
            ]
        columns.append(pa.array(values, field.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)
