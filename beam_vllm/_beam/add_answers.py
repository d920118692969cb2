"""The table job as a transform."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Unpack

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints import typehints
from apache_beam.typehints.decorators import IOTypeHints

from beam_vllm._beam.display_data import display_data
from beam_vllm._beam.metrics import NAMESPACE
from beam_vllm._beam.plan import apply_plan, label_of
from beam_vllm._beam.row_views import BeamRows, DictRows, failures_in, rows_in, schema_fields
from beam_vllm._beam.upstream import is_bounded, limit_failures
from beam_vllm._core import (
    DECODE_ADVICE,
    LOG,
    ConfigError,
    JobRow,
    is_keyed,
    must_be,
    pickling,
)
from beam_vllm._tables.plan import Plan, build_plan
from beam_vllm._tables.question.settings import TableKeywords, TableSettings, takes_table_settings
from beam_vllm._tables.stages.base import Stage
from beam_vllm._tasks import ModelLike, model_named


class AddAnswersOutput(NamedTuple):
    answered: beam.PCollection
    failures: beam.PCollection


class AddAnswers(beam.PTransform):
    """Asks a model about each row, and gives the row with the answer's columns.

    Rows are dicts or Beam rows, and Beam rows keep a schema. A `(key, row)` keeps its key. The
    output unpacks to `answered, failures`. docs/reference/columns.md lists the columns.

    Example:
        answered, failures = rows | AddAnswers(chat, prompt="Rate this: {review}", schema=Rating)
    """

    @takes_table_settings
    def __init__(
        self,
        handler: ModelLike,
        *,
        fallback: ModelLike | None = None,
        all_rows: bool | None = None,
        **settings: Unpack[TableKeywords],
    ) -> None:
        """Checks the settings.

        Args:
            handler: A chat model's name or folder, or one of this library's model handlers.
            fallback: A second model or handler, which is asked about the failed and unsure rows.
            all_rows: Keep the failed and unsure rows in the first output too, with `error_kind`
                and `error`. That is the default only with `questions`, where such a row still has
                its other answers.
        """
        super().__init__()
        if "corrections" in settings:
            raise ConfigError(
                "corrections are matched with the whole input before the job, which a transform "
                "cannot do. Use run, run_job or the command, or join them in a later step."
            )
        if not isinstance(all_rows, bool | None):
            raise must_be("all_rows", "True or False", all_rows)
        model, given = model_named(handler, "AddAnswers"), TableSettings.of("AddAnswers", settings)
        second = None if fallback is None else model_named(fallback, "fallback", like=model)
        self._plan = build_plan(model, given, fallback=second)
        self._all_rows = self._plan.has_several if all_rows is None else all_rows

    def default_type_hints(self) -> IOTypeHints:
        return IOTypeHints.empty()  # Beam would read them from `expand`, and warn.

    def display_data(self) -> dict[str, Any]:
        return plan_display_data(self._plan, all_rows=self._all_rows)

    def expand(self, rows: beam.PCollection) -> Any:
        *key_type, row_type = _pair_types(rows.element_type) or [rows.element_type]
        if row_type is bytes and not all(one.builder.takes_bytes for one in self._plan.questions):
            raise ConfigError(f"The rows of AddAnswers are bytes. {DECODE_ADVICE}")
        viewer: DictRows | BeamRows = DictRows(self._plan, all_rows=self._all_rows)
        sides = []
        if (fields := schema_fields(row_type)) is not None:
            viewer = BeamRows(fields, self._plan, ("unsure", "failed") if self._all_rows else ())
        elif is_bounded(rows):
            sides.append(beam.pvalue.AsSingleton(rows | "Columns" >> _AllColumns()))
        records = records_of(rows, self._plan)
        views = records | "View" >> beam.Map(viewer.view, *sides).with_output_types(Any)
        output_type = typehints.KV[key_type[0], viewer.row_type] if key_type else viewer.row_type
        return AddAnswersOutput(
            views | "Results" >> beam.FlatMap(rows_in).with_output_types(output_type),
            views | "Failures" >> beam.FlatMap(failures_in),
        )


def _pair_types(element_type: Any) -> Sequence[Any]:
    """Returns the types of a pair's key and row, or nothing if these are not known to be pairs."""
    types = getattr(element_type, "tuple_types", ())
    return types if len(types) == 2 else ()


def plan_display_data(plan: Plan, **more: Any) -> dict[str, Any]:
    """Returns the items for a table job: its first model, its settings, and its other models."""
    settings = plan.settings
    # The examples may be a table of the user's rows, which are no setting.
    names = (one.name for one in dataclasses.fields(settings) if one.name != "examples")
    given = {name: getattr(settings, name) for name in names if settings.is_given(name)}
    given |= {"questions": [one.name for one in plan.questions]} if plan.has_several else {}
    others = {
        one.id: one.step.model.settings.model
        for stage in plan.stages
        for one in stage.members
        if one.step and one.step.id != plan.first_step.id
    }
    return display_data(plan.first_step.model, given | others | more)


def records_of(elements: beam.PCollection, plan: Plan) -> beam.PCollection:
    """Runs a plan on a pipeline's own rows, and gives a record for each."""
    parts, learned = apply_plan(plan, elements | "Rows" >> beam.Map(_job_row))
    records = parts | "AllRecords" >> beam.Flatten() if parts[1:] else parts[0]
    limit_failures(records, plan.max_failure_ratio, plan.spelling)
    for stage in (stage for stage in plan.stages if stage.id in learned):
        label, prepared = label_of(stage), beam.pvalue.AsSingleton(learned[stage.id])
        _ = (
            records
            | f"{label}Sources" >> beam.Map(_source_of, stage.question)
            | f"{label}Whole" >> beam.WindowInto(GlobalWindows())
            | f"{label}Count" >> beam.CombineGlobally(_added_up)
            | f"{label}Findings" >> beam.Map(_log_findings, stage, prepared)
        )
    return records


def _job_row(element: Any) -> Any:
    """Returns a `JobRow` as Any, since Beam would take that named tuple for a schema."""
    if is_keyed(element):
        return JobRow.of(element[1])._replace(key=element[:1])
    return JobRow.of(element)


def _columns_of(element: Any) -> frozenset[str]:
    return frozenset(_job_row(element).row)


def _source_of(record: Any, question: str) -> Any:
    own = record.parts.get(question, record)
    return {own.answered_by: 1} if own else {}


def _added_up(parts: Iterable[Any]) -> Any:
    total = collections.Counter[str]()
    for counts in parts:
        total.update(counts)
    return dict(total)


def _log_findings(sources: Any, stage: Stage, prepared: bytes) -> None:
    Metrics.counter(NAMESPACE, f"{stage.name}_rows").inc(sources.get(stage.name, 0))
    lines = stage.findings(pickling.loads(prepared), sources, sum(sources.values()))
    LOG.info(f"{stage.question}: " * bool(stage.scope) + " ".join(lines))


class _AllColumns(beam.PTransform):
    """The names that any of the rows has, as one set."""

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        names = rows | beam.Map(_columns_of).with_output_types(Any)
        union = beam.CombineGlobally(lambda sets: frozenset().union(*sets)).with_output_types(Any)
        return names | beam.WindowInto(GlobalWindows()) | union
