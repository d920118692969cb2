"""A table job's records as a pipeline's rows: dicts, or Beam rows whose schema has the answers."""

import collections
import functools
import keyword
import re
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Optional

import apache_beam as beam
import pyarrow as pa
from apache_beam.typehints import schemas
from apache_beam.typehints.row_type import RowTypeConstraint

from beam_vllm._core import (
    ConfigError,
    Failure,
    Problem,
    Record,
    Request,
    Row,
    RowFault,
    fold,
    free_names,
    in_column_order,
    setting,
    spell,
    to_text,
    unused_name,
)
from beam_vllm._io import ERROR_COLUMNS, with_errors
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.question.columns import fitted

_MOST_SHAPES = 1000  # An untyped program may give each row other columns.
_MOST_RIVALS = 32
_ALWAYS_SET = ("answer", "scores")
_ATOMS = {pa.string(): str, pa.int64(): int, pa.float64(): float, pa.bool_(): bool}


class View(NamedTuple):
    """One record as a step's outputs have it. With `all_rows`, a record can be in both."""

    rows: Sequence[Any] = ()  # It has one at most, unless a list is exploded.
    failure: Failure | None = None


class DictRows:
    """Makes a dict of each record. Our columns give way to every row's own, so each has one name.

    With `all_rows`, every record gives a dict, and all those have the same keys.
    """

    row_type = Any

    def __init__(self, plan: Plan, *, all_rows: bool = False) -> None:
        plan.check_columns(None)
        is_typed = all(one.columns.layout.types for one in plan.questions)
        types = plan.added_types if is_typed else plan.columns.layout.types
        self._blanks = dict.fromkeys([*types, *ERROR_COLUMNS]) if all_rows else {}
        self._names: dict[tuple[tuple[str, ...], frozenset[str]], dict[str, str]] = {}
        # For each set of columns that are named like ours, how many of a stream's rows had it.
        self._rivals = collections.Counter[frozenset[str]]()

    def view(self, record: Record, all_columns: frozenset[str] | None = None) -> Any:
        """Returns a `View`. Only bounded input has `all_columns`, which are those of any row."""
        taken = self._usual_rivals(record) if all_columns is None else all_columns
        names = self._names_for(record, taken)
        if record.status != "failed" and (clash := record.cells.keys() & names.values()):
            message = (
                f"This row has a column {min(clash)!r}, which in the stream's other rows holds "
                f"the model's. Set {setting('answer_column')} to a name that no row has."
            )
            record = _as_failed(record, "invalid_request", spell(message))
            names = self._names_for(record, taken)
        failure = None
        if record.problem:
            is_unsure = record.status == "unsure"
            failure = record.as_failure(names) if is_unsure else _failure(record, record.cells)
        if self._blanks:
            record = self._whole(record, names, all_columns or frozenset())
        elif failure:
            return View((), failure)
        items = record.for_each_item(record.layout.exploded)
        return View([one.with_key(one.as_row(names)) for one in items], failure)

    def _whole(self, record: Record, names: dict[str, str], all_columns: frozenset[str]) -> Record:
        """Returns a record that has every column. A stream's cell in the way of ours is renamed."""
        ours, cells = {*names.values()}, {}
        for name, cell in record.cells.items():
            cells[unused_name(name, [*ours, *record.cells]) if name in ours else name] = cell
        cells |= dict.fromkeys(sorted(all_columns - cells.keys()))
        return record._replace(cells=cells, added=self._blanks | with_errors(record))

    def _usual_rivals(self, record: Record) -> frozenset[str]:
        """Returns the columns that ours give way to on a stream, which are those of most rows.

        The first row alone must not decide, or one odd message would rename all later answers.
        """
        stems = {*map(_stem, self._names_for(record, frozenset()).values())}
        own = frozenset(name for name in record.cells if _stem(name) in stems)
        if record.status != "failed" and (own in self._rivals or len(self._rivals) < _MOST_RIVALS):
            self._rivals[own] += 1
        return max(self._rivals, key=lambda one: (self._rivals[one], -len(one)), default=own)

    def _names_for(self, record: Record, taken: frozenset[str]) -> dict[str, str]:
        keys = tuple(self._blanks | record.added)
        if (names := self._names.get((keys, taken))) is None:
            if len(self._names) > _MOST_SHAPES:
                self._names.clear()
            names = self._names[keys, taken] = free_names(keys, taken, record.layout.answer_column)
        return names


@functools.lru_cache(maxsize=4096)
def _stem(name: str) -> str:
    """Returns what a column's name has in common with those that `unused_name` makes of it."""
    return fold(name).rstrip(string.digits)


def _failure(record: Record, taken: Iterable[str]) -> Failure:
    return record.as_failure(free_names(record.added, taken, record.layout.answer_column))


def _as_failed(record: Record, kind: str, message: str, raw: str | None = None) -> Record:
    """Returns the record of a row whose answer cannot be given to it."""
    added = {} if record.sample is None else {"sample": record.sample}
    return record._replace(added=added, status="failed", problem=Problem(kind, message, raw))


def schema_fields(row_type: Any) -> list[tuple[str, Any]] | None:
    """Returns the fields of a type's Beam schema, or None if it has none."""
    if row_type is Request:  # It is a dataclass, which Beam would take for a schema.
        return None
    try:
        return list(schemas.named_fields_from_element_type(row_type))
    except (TypeError, ValueError, AttributeError):
        return None


class BeamRows:
    """Makes a row of `row_type` of each record. `fields` are those of the input's rows.

    Args:
        statuses: Those of the records that give a row, beside the answered ones.
        has_errors: Whether a row says why it failed or is unsure, in `error_kind` and `error`.
    """

    def __init__(
        self,
        fields: list[tuple[str, Any]],
        plan: Plan,
        statuses: Collection[str] = (),
        *,
        has_errors: bool = True,
    ) -> None:
        self._given, self._statuses = [name for name, _ in fields], {"answered", *statuses}
        plan.check_columns(self._given)
        blank = Row(_blank_row(schemas.named_fields_to_schema(fields)))
        for question in plan.questions:
            question.builder.check_blank_row(blank)
            if question.columns.task == "program" and question.columns.schema is None:
                raise ConfigError(
                    f"Rows with a schema need typed columns. Give the {setting('program')} a "
                    "return annotation, such as a TypedDict or a pydantic model."
                )
        # Without a schema an answer is never empty, unless it is one that a row may be spared.
        types, has_schema = plan.added_types, plan.has_several
        has_schema |= plan.questions[0].columns.schema is not None
        if statuses and has_errors:
            types |= dict.fromkeys(ERROR_COLUMNS, pa.string())
        self._types = {key: types[key] for key in in_column_order(types)}

        names = _field_names(
            free_names(self._types, (), plan.columns.layout.answer_column).values(), self._given
        )
        self._names = dict(zip(self._types, names, strict=True))
        always_set = () if has_schema or "failed" in statuses else _ALWAYS_SET
        added = [
            (self._names[key], _python_type(type_, key not in always_set, has_schema))
            for key, type_ in self._types.items()
        ]
        self.row_type = RowTypeConstraint.from_fields([*fields, *added])

    def view(self, record: Record) -> Any:
        """Returns a `View` as Any, since Beam would take that named tuple for a schema."""
        try:
            items = record.for_each_item(record.layout.exploded)
            is_shown = record.status in self._statuses
            rows = [record.with_key(self._row(one)) for one in items] if is_shown else []
        except RowFault as fault:  # The answer does not fit its fields.
            return self.view(_as_failed(record, fault.kind, fault.message, fault.raw))
        return View(rows, _failure(record, self._given) if record.problem else None)

    def _row(self, record: Record) -> Any:
        fields, columns = {name: record.cells[name] for name in self._given}, with_errors(record)
        for key, type_ in self._types.items():
            value = columns.get(key)
            fields[self._names[key]] = _beam_value(fitted(value, type_, value), type_)
        return beam.Row(**fields)


def rows_in(view: Any) -> Any:
    return view.rows


def failures_in(view: Any) -> Any:
    return None if view.failure is None else (view.failure,)


def _blank_row(schema: Any) -> dict[str, Any]:
    """Returns a row of a Beam schema, with its nested rows as dicts and None in other cells."""
    return {field.name: _blank_row(field.type.row_type.schema) or None for field in schema.fields}


def _field_names(names: Iterable[str], taken: Sequence[str] = ()) -> list[str]:
    """Returns the names as a Beam schema's identifiers, so `place.city` becomes `place_city`."""
    chosen = list(taken)
    for name in names:
        name = re.sub(r"\W", "_", name).lstrip("_")
        name = name if name.isidentifier() else f"field_{name}"
        chosen.append(unused_name(name + "_" * keyword.iskeyword(name), chosen))
    return chosen[len(taken) :]


def _python_type(type_: pa.DataType, nullable: bool, null_items: bool) -> Any:
    python: Any
    if pa.types.is_struct(type_):
        python = _row_class(type_)
    elif pa.types.is_map(type_):
        python = Mapping[str, _python_type(type_.item_type, null_items, null_items)]  # type: ignore[misc]
    elif pa.types.is_list(type_):
        python = Sequence[_python_type(type_.value_type, null_items, null_items)]  # type: ignore[misc]
    else:
        python = _ATOMS.get(type_, str)
    # Beam reads `X | None` as a field of any type, which Parquet refuses.
    return Optional[python] if nullable else python  # noqa: UP045


@functools.cache
def _row_class(type_: pa.DataType) -> Any:
    """Returns a named tuple, since Beam's Parquet sink takes no other nested row."""
    names = _field_names(field.name for field in type_)
    types = [_python_type(field.type, True, True) for field in type_]
    return schemas.named_tuple_from_schema(
        schemas.named_fields_to_schema(list(zip(names, types, strict=True)))
    )


def _beam_value(value: Any, type_: pa.DataType) -> Any:
    if value is None or type_.num_fields == 0:
        return value if value is None or type_ in _ATOMS else to_text(value)  # Dates and decimals.
    if pa.types.is_struct(type_):
        return _row_class(type_)(*(_beam_value(value[field.name], field.type) for field in type_))
    if pa.types.is_map(type_):
        return {key: _beam_value(item, type_.item_type) for key, item in value.items()}
    is_flat = type_.value_type in _ATOMS
    return value if is_flat else [_beam_value(item, type_.value_type) for item in value]
