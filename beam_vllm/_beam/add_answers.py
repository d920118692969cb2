"""The table job as a transform, and the answer's columns as fields of a Beam schema."""

import collections
import functools
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Optional, Unpack

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints import schemas
from apache_beam.typehints.decorators import IOTypeHints
from apache_beam.typehints.row_type import RowTypeConstraint

from beam_vllm._beam.generate import if_failure, unless_failure
from beam_vllm._beam.handlers import Handler
from beam_vllm._beam.metrics import NAMESPACE
from beam_vllm._beam.plan import apply_plan, label_of
from beam_vllm._beam.upstream import CheckFailureRatio, is_bounded
from beam_vllm._core import (
    LOG,
    ConfigError,
    Failure,
    JobRow,
    Record,
    Request,
    Row,
    RowFault,
    cells_of,
    free_names,
    in_column_order,
    pickling,
    setting,
    spell,
    to_text,
    unused_name,
)
from beam_vllm._io import with_errors
from beam_vllm._tables.plan import Plan, build_plan
from beam_vllm._tables.question.columns import fitted
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.question.settings import TableKeywords, TableSettings, takes_table_settings
from beam_vllm._tables.stages.base import Stage
from beam_vllm._tasks import model_of

_MOST_SHAPES = 1000  # An untyped program may give each row other columns.
_ALWAYS_SET = ("answer", "scores")
_ATOMS = {pa.string(): str, pa.int64(): int, pa.float64(): float, pa.bool_(): bool}


class AddAnswersOutput(NamedTuple):
    answered: beam.PCollection
    failures: beam.PCollection


class AddAnswers(beam.PTransform):
    """Asks a model about each row, and gives the row with the answer's columns.

    Rows are dicts or Beam rows, and Beam rows keep a schema. The output unpacks to
    `answered, failures`. docs/tables.md lists the settings and the columns.

    Example:
        answered, failures = rows | AddAnswers(chat, prompt="Rate this: {review}", schema=Rating)
    """

    @takes_table_settings
    def __init__(self, handler: Handler, **settings: Unpack[TableKeywords]) -> None:
        """Checks the settings.

        Args:
            handler: One of this library's model handlers.
        """
        super().__init__()
        self._plan = build_plan(
            model_of(handler, "AddAnswers"), TableSettings.of("AddAnswers", settings)
        )

    def default_type_hints(self) -> IOTypeHints:
        return IOTypeHints.empty()  # Beam would read them from `expand`, and warn.

    def expand(self, rows: beam.PCollection) -> Any:
        view: DictRows | BeamRows = DictRows()
        sides = []
        if (fields := schema_fields(rows)) is not None:
            view = BeamRows(fields, self._plan.question)
        elif is_bounded(rows):
            sides.append(beam.pvalue.AsSingleton(rows | "Columns" >> _AllColumns()))
        records = records_of(rows, self._plan)
        views = records | "View" >> beam.Map(view.output, *sides).with_output_types(Any)
        answered = beam.FlatMap(unless_failure).with_output_types(view.row_type)
        return AddAnswersOutput(
            views | "Results" >> answered, views | "Failures" >> beam.FlatMap(if_failure)
        )


def records_of(elements: beam.PCollection, plan: Plan) -> beam.PCollection:
    """Runs a plan on a pipeline's own rows, and gives a record for each."""
    parts, learned = apply_plan(plan, elements | "Rows" >> beam.Map(_job_row))
    records = parts | "AllRecords" >> beam.Flatten() if parts[1:] else parts[0]
    if plan.max_failure_ratio is not None and is_bounded(records):
        _ = records | CheckFailureRatio(plan.max_failure_ratio, plan.spelling)
    for stage in (stage for stage in plan.stages if stage.name in learned):
        label, prepared = label_of(stage), beam.pvalue.AsSingleton(learned[stage.name])
        _ = (
            records
            | f"{label}Sources" >> beam.Map(lambda record: {record.answered_by: 1})
            | f"{label}Whole" >> beam.WindowInto(GlobalWindows())
            | f"{label}Count" >> beam.CombineGlobally(_added_up)
            | f"{label}Findings" >> beam.Map(_log_findings, stage, prepared)
        )
    return records


def _job_row(element: Any) -> Any:
    """Returns a `JobRow` as Any, since Beam would take that named tuple for a schema."""
    return JobRow.of(element)


def _added_up(parts: Iterable[Any]) -> Any:
    total = collections.Counter[str]()
    for counts in parts:
        total.update(counts)
    return dict(total)


def _log_findings(sources: Any, stage: Stage, prepared: bytes) -> None:
    Metrics.counter(NAMESPACE, f"{stage.name}_rows").inc(sources.get(stage.name, 0))
    LOG.info(" ".join(stage.findings(pickling.loads(prepared), sources, sum(sources.values()))))


class _AllColumns(beam.PTransform):
    """The names that any of the rows has, as one set."""

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        names = rows | beam.Map(lambda row: frozenset(cells_of(row))).with_output_types(Any)
        union = beam.CombineGlobally(lambda sets: frozenset().union(*sets)).with_output_types(Any)
        return names | beam.WindowInto(GlobalWindows()) | union


class DictRows:
    """A record as a dict. Our columns give way to every row's own, so each has one name."""

    row_type = Any

    def __init__(self) -> None:
        self._taken: frozenset[str] | None = None
        self._names: dict[tuple[str, ...], dict[str, str]] = {}

    def output(self, record: Record, all_columns: frozenset[str] | None = None) -> Row | Failure:
        """Returns the row or its failure. A stream has no `all_columns`, so its first row's do."""
        if record.status == "failed":
            return _failure(record, record.cells)
        if self._taken is None:
            self._taken = frozenset(record.cells) if all_columns is None else all_columns
        if (names := self._names.get(keys := tuple(record.added))) is None:
            if len(self._names) > _MOST_SHAPES:
                self._names.clear()
            names = self._names[keys] = free_names(keys, self._taken, record.layout.answer_column)
        if clash := record.cells.keys() & names.values():
            message = (
                f"This row has a column {min(clash)!r}, which in the stream's earlier rows holds "
                f"the model's. Set {setting('answer_column')} to a name that no row has."
            )
            return Failure(record.element, "invalid_request", spell(message))
        return record.as_failure(names) if record.problem else record.as_row(names)


def _failure(record: Record, taken: Iterable[str]) -> Failure:
    return record.as_failure(free_names(record.added, taken, record.layout.answer_column))


def schema_fields(rows: beam.PCollection) -> list[tuple[str, Any]] | None:
    """Returns the fields of the rows' schema, or None if they have none."""
    if rows.element_type is Request:  # It is a dataclass, which Beam would take for a schema.
        return None
    try:
        return list(schemas.named_fields_from_element_type(rows.element_type))
    except (TypeError, ValueError, AttributeError):
        return None


class BeamRows:
    """A record as a row of `row_type`. `fields` are those of the input's rows.

    With `has_errors`, the row also says why it is unsure, in `error_kind` and `error`. With
    `is_nullable`, it can stand for a failed row, which has no answer.
    """

    def __init__(
        self,
        fields: list[tuple[str, Any]],
        question: Question,
        *,
        has_errors: bool = False,
        is_nullable: bool = False,
    ) -> None:
        self._given, columns = [name for name, _ in fields], question.columns
        question.builder.check(self._given)
        question.builder.check_blank_row(Row(_blank_row(schemas.named_fields_to_schema(fields))))
        self._types, has_schema = dict(columns.types), columns.schema is not None
        if columns.task == "program" and not has_schema:
            raise ConfigError(
                f"Rows with a schema need typed columns. Give the {setting('program')} a return "
                "annotation, such as a TypedDict or a pydantic model."
            )
        if has_schema and not any(key.startswith("answer") for key in self._types):
            self._types = {"answer": columns.answer_type} | self._types
        if columns.task == "chat":
            self._types["reasoning"] = pa.string()
        if has_errors:
            self._types |= {"error_kind": pa.string(), "error": pa.string()}
        self._types = {key: self._types[key] for key in in_column_order(self._types)}

        names = _field_names(
            free_names(self._types, (), columns.layout.answer_column).values(), self._given
        )
        self._names = dict(zip(self._types, names, strict=True))
        added = [
            (
                self._names[key],
                _python_type(
                    type_, has_schema or is_nullable or key not in _ALWAYS_SET, has_schema
                ),
            )
            for key, type_ in self._types.items()
        ]
        self.row_type = RowTypeConstraint.from_fields([*fields, *added])

    def row(self, record: Record) -> Any:
        """Raises RowFault if the answer does not fit its fields."""
        fields, columns = {name: record.cells[name] for name in self._given}, with_errors(record)
        for key, type_ in self._types.items():
            value = columns.get(key)
            fields[self._names[key]] = _beam_value(fitted(value, type_, value), type_)
        return beam.Row(**fields)

    def output(self, record: Record) -> Any:
        """Returns the row, or a `Failure` if it is failed or unsure."""
        try:
            return _failure(record, self._given) if record.problem else self.row(record)
        except RowFault as fault:
            return fault.as_failure(record.element, record.attempts)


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
