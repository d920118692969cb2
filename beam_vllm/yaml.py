"""For Beam YAML pipelines. Name `beam_vllm.yaml.Generate` in a provider of type `python`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import apache_beam as beam
from apache_beam.typehints.row_type import RowTypeConstraint

from beam_vllm._beam.add_answers import plan_display_data, records_of
from beam_vllm._beam.handlers import handler_for
from beam_vllm._beam.row_views import BeamRows, rows_in, schema_fields
from beam_vllm._core import (
    ConfigError,
    Record,
    Setting,
    brief,
    errors_spelled,
    row_error,
)
from beam_vllm._tables.plan import build_plan
from beam_vllm._tables.question.settings import TableKeywords, TableSettings, takes_table_settings
from beam_vllm.engines import engine_by_name

__all__ = ["Generate"]

_MAIN_OUTPUT = "good"  # Where Beam's `output_schema` looks.
_PROBLEMS = ("unsure", "failed")
_HANDLER_ARGS = frozenset(
    {"vllm_server_kwargs", "chat_template_path", "adapters", "max_in_flight", "keep_warm"}
    | {"startup_timeout", "stall_timeout", "request_timeout"}
)


def _as_yaml(setting: Setting) -> str:
    name, value, key, shown = setting
    if name == "task" and value == "embeddings":
        value = "embed"
    if name in ("dialect", "api_key_env", "same_as"):
        name, key = "engine_args", name
    path = [*["handler_args"] * (name in _HANDLER_ARGS), name, *filter(None, [key])]
    return " ".join(path) + (f": {json.dumps(value, ensure_ascii=False)}" if shown else "")


class Generate(beam.PTransform):
    """Asks a model about each row, and adds the answer to the row's fields.

    Example:
        - type: Generate
          config: {model: Qwen/Qwen3-8B, prompt: "Rate this: {review}"}
    """

    @takes_table_settings
    def __init__(
        self,
        *,
        model: str,
        fallback: str | None = None,
        all_rows: bool | None = None,
        task: str | None = None,
        engine: str | None = None,
        engine_args: Mapping[str, Any] | None = None,
        handler_args: Mapping[str, Any] | None = None,
        error_handling: Mapping[str, Any] | None = None,
        **settings: Unpack[TableKeywords],
    ) -> None:
        """Asks a model about each row, and adds the answer to the row's fields.

        Args:
            model: A model on the Hugging Face hub, or a folder on the workers.
            fallback: A second model on the same engine, for the failed and unsure rows.
            all_rows: Keep the failed and unsure rows in the main output, with error_kind and error.
                That is the default only with questions.
            task: chat, completions, classify, select, embed or rerank.
            engine: An engine's name, a running server's URL, or module:name of an engine object.
            engine_args: The engine's arguments, such as api_key_env.
            handler_args: The handler's arguments, such as vllm_server_kwargs.
            error_handling: Its `output` names the output for failed rows. Without it or
                all_rows, one failed row fails the job.
        """
        super().__init__()
        all_rows = settings.get("questions") is not None if all_rows is None else all_rows
        self._error_output, self._all_rows = _error_output(error_handling), all_rows
        if not isinstance(all_rows, bool):
            raise ConfigError(f"all_rows must be true or false, not {brief(all_rows)}.")
        if settings.get("max_failure_ratio") is not None and not (self._error_output or all_rows):
            raise ConfigError(
                "max_failure_ratio needs error_handling or all_rows, to take the failed rows."
            )
        if not isinstance(fallback, str | None):
            raise ConfigError(f"fallback must be a model's name, not {brief(fallback)}.")
        _check_plain_values(engine, settings)
        with errors_spelled(_as_yaml):
            table_settings = TableSettings.of("Generate", settings)
            handler = handler_for(
                str(task or "chat"),
                model,
                engine=engine_by_name(engine, _mapping("engine_args", engine_args)),
                **_mapping("handler_args", handler_args),
            )
            first = handler.model_spec
            second = None if fallback is None else first.for_fallback(fallback)
            self._plan = build_plan(first, table_settings, _as_yaml, fallback=second)

    def display_data(self) -> dict[str, Any]:
        return plan_display_data(self._plan, all_rows=self._all_rows)

    def expand(self, rows: Any) -> Any:
        if (fields := schema_fields(rows.element_type)) is None:
            raise ConfigError(
                "Generate takes one input, of rows with a schema. Put a MapToFields step before it."
            )
        may_be_unsure = any(one.settings.min_confidence is not None for one in self._plan.questions)
        statuses = ["unsure"] if may_be_unsure and self._error_output is None else []
        with errors_spelled(_as_yaml):
            viewer = BeamRows(fields, self._plan, _PROBLEMS if self._all_rows else statuses)
            records = records_of(rows, self._plan)
        if self._error_output is None:
            return records | beam.FlatMap(_rows_or_error, viewer).with_output_types(viewer.row_type)
        # An unsure row's answer is for a person to review, so the error's element holds it too.
        # So it does the other answers of a row that has failed one of several questions.
        is_wide = may_be_unsure or self._plan.has_several
        wide = BeamRows(fields, self._plan, _PROBLEMS, has_errors=False) if is_wide else None
        element_type = wide.row_type if wide else rows.element_type
        error_type = RowTypeConstraint.from_fields(
            [("element", element_type), ("msg", str), ("stack", str)]
        )
        answered = beam.FlatMap(lambda record: rows_in(viewer.view(record)))
        errors = beam.FlatMap(_error_rows, viewer, wide).with_output_types(error_type)
        return {
            _MAIN_OUTPUT: records | "Results" >> answered.with_output_types(viewer.row_type),
            self._error_output: records | "Errors" >> errors,
        }


def _error_rows(record: Record, viewer: BeamRows, wide: BeamRows | None) -> Iterator[Any]:
    """Gives a failed row in Beam YAML's form of an error, which other steps' errors have too."""
    if failure := viewer.view(record).failure:
        message = f"{failure.kind}: {failure.message}"
        for element in wide.view(record).rows if wide else [failure.example]:
            yield beam.Row(element=element, msg=message, stack=failure.raw or "")


def _rows_or_error(record: Record, viewer: BeamRows) -> Any:
    """Returns a record's rows, and raises for a failed one that has no place among the rows."""
    rows, failure = viewer.view(record)
    if not rows:
        raise row_error(
            failure, "To keep the other rows, give this step error_handling, or all_rows."
        )
    return rows


def _check_plain_values(engine: Any, settings: Mapping[str, Any]) -> None:
    if not isinstance(engine, str | None):
        raise ConfigError(
            f"engine must be a name or a URL, not {brief(engine)}. Its arguments go in engine_args."
        )
    for name in ("prompt", "system", "query", "combine_prompt"):
        if not isinstance(text := settings.get(name), str | None):
            raise ConfigError(
                f"{name} must be text, not {brief(text)}. YAML needs quotes around a template that "
                "starts with a brace."
            )


def _error_output(error_handling: Any) -> str | None:
    if error_handling is None:
        return None
    settings = _mapping("error_handling", error_handling)
    output = settings.pop("output", None)
    if settings:
        raise ConfigError(
            f"error_handling takes only output, not {', '.join(settings)}. To limit failures, set "
            "max_failure_ratio beside it."
        )
    if not isinstance(output, str) or output in ("", _MAIN_OUTPUT):
        raise ConfigError(f"error_handling needs an output name such as failed, not {output!r}.")
    return output


def _mapping(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"{name} must map names to values, not be {brief(given)}.")
    return dict(given or {})
