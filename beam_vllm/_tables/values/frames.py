"""Tables in memory as rows, and back. They are known by their methods, and not imported."""

import collections
import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from beam_vllm._core import (
    FIELD,
    ConfigError,
    JobRow,
    Json,
    Record,
    Row,
    brief,
    setting,
    split_key,
    to_text,
)
from beam_vllm._io import Stats, widen_floats, with_errors

ABOUT_THE_JOB = "beam_vllm"  # A key of a pandas DataFrame's `attrs`, for `evaluate`.
_ERROR_TYPES = {"error_kind": pa.string(), "error": pa.string()}


def _library_of(rows: Any) -> Any:
    """Returns pandas or Polars, if `rows` is its DataFrame."""
    for name in ("pandas", "polars"):
        if (library := sys.modules.get(name)) and isinstance(rows, library.DataFrame):
            return library
    return None


def is_frame(rows: Any) -> bool:
    return _library_of(rows) is not None


def _types_of(rows: Any) -> list[tuple[Any, Any]]:
    """Returns each column's name and type, if `rows` declares them."""
    if _library_of(rows):
        return list(zip(rows.columns, rows.dtypes, strict=True))
    if hasattr(rows, "to_pylist") and hasattr(rows, "schema"):
        return [(column.name, column.type) for column in rows.schema]
    features = getattr(rows, "features", None) or {}
    return [(name, getattr(feature, "dtype", None)) for name, feature in features.items()]


def with_named_index(rows: Any) -> Any:
    """Returns a table in which the named parts of a pandas index are columns, as a file needs."""
    names = getattr(getattr(rows, "index", None), "names", ())
    levels = [name for name in names if name is not None and name not in rows.columns]
    return rows.reset_index(levels) if levels else rows


def arrow_types_of(rows: Any) -> dict[str, pa.DataType]:
    """Returns the Arrow type of each column of a DataFrame or an Arrow table that has one."""
    types = {}
    for name, _ in _types_of(rows) if is_frame(rows) or hasattr(rows, "to_pylist") else ():
        with contextlib.suppress(pa.ArrowException, OverflowError):  # Its cells have no one type.
            column = rows[name]
            column = column.to_arrow() if hasattr(column, "to_arrow") else column
            types[str(name)] = (column if hasattr(column, "type") else pa.array(column)).type
    return types


def rows_of(rows: Any, name: str = "") -> list[JobRow]:
    """Returns a table's rows. `name` is what a message calls it, if it is not the job's input."""
    types = [(str(name), str(type_).lower()) for name, type_ in _types_of(rows)]
    for column, count in collections.Counter(column for column, _ in types).items():
        if count > 1:
            raise ConfigError(f"The table has two columns named {column!r}. Rename one of them.")
    narrow = [name for name, type_ in types if type_ in ("float32", "float", "float[pyarrow]")]
    table = []
    for place, given in enumerate(map(JobRow.of, _elements_of(rows, name))):
        row = Row(widen_floats(dict(given.row), narrow), position=(0, place))
        table.append(JobRow(row, row, given.request))
    return table


def _elements_of(rows: Any, name: str) -> Iterable[Any]:
    if hasattr(rows, "iter_rows"):
        return rows.iter_rows(named=True)
    if _library_of(rows):
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    if hasattr(rows, "to_pylist"):
        return rows.to_pylist()
    is_listed = hasattr(rows, "__iter__") and not isinstance(rows, str | bytes | Mapping)
    if not is_listed or hasattr(rows, "collect"):
        kinds = "a list of texts or dicts, a DataFrame, an Arrow table or one split of a dataset"
        raise ConfigError(f"{name or setting('rows')} must be {kinds}, not {brief(rows)}.")
    return rows


def with_answers(rows: Any, records: list[Record], stats: Stats, count: int, about: Json) -> Any:
    """Returns a table of the same kind as `rows`, with a row for each record.

    A row that the job took has `count` records. `about` is what `evaluate` needs to know of the
    answers.
    """
    library, types = _library_of(rows), {**stats.layout.types, **_ERROR_TYPES}
    names = stats.added_names(str(name) for name, _ in _types_of(rows))
    columns = [with_errors(record) for record in records]
    if library is None:
        return [
            record.cells | {name: added.get(key) for key, name in names.items()}
            for record, added in zip(records, columns, strict=True)
        ]
    is_polars = library.__name__ == "polars"
    places = [record.position[1] // count for record in records]
    result = rows[places] if is_polars else rows.iloc[places].copy()
    # With these, a failed row does not turn a column of whole numbers into floats.
    dtypes = {pa.int64(): "Int64", pa.float64(): "float64", pa.bool_(): "boolean"}
    for key, name in names.items():
        cells = [added.get(key) for added in columns]
        is_untyped = split_key(key)[1].startswith(FIELD) and key not in types
        type_ = _arrow(cells, None).type if is_untyped else types.get(key)
        if is_polars:
            result = result.with_columns(library.Series(name, _arrow(cells, type_)))
        else:
            result[name] = library.Series(cells, dtype=dtypes.get(type_, object)).array
    if not is_polars:
        result.attrs = result.attrs | {ABOUT_THE_JOB: stats.about_columns(names) | about}
    return result


def _arrow(cells: list[Any], type_: pa.DataType | None) -> pa.Array:
    try:
        return pa.array(cells, None if type_ is None or pa.types.is_map(type_) else type_)
    except (pa.ArrowException, OverflowError):  # They have no one type.
        return pa.array([None if cell is None else to_text(cell) for cell in cells], pa.string())
