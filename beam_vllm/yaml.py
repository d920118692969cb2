"""For Beam YAML pipelines. Name `beam_vllm.yaml.Generate` in a provider of type `python`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import apache_beam as beam
from apache_beam.typehints.row_type import RowTypeConstraint

from beam_vllm._beam.add_answers import BeamRows, records_of, schema_fields
from beam_vllm._beam.generate import unless_failure
from beam_vllm._beam.handlers import handler_for
from beam_vllm._core import (
    ConfigError,
    Failure,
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
            task: chat, completions, classify, select, embed or rerank.
            engine: An engine's name, a running server's URL, or module:name of an engine object.
            engine_args: The engine's arguments, such as api_key_env.
            handler_args: The handler's arguments, such as vllm_server_kwargs.
            error_handling: Its `output` names the output for failed rows. Without it, one failed
                row fails the job.
        """
        super().__init__()
        self._error_output = _error_output(error_handling)
        if settings.get("max_failure_ratio") is not None and self._error_output is None:
            raise ConfigError("max_failure_ratio needs error_handling, to take the failed rows.")
        _check_plain_values(engine, settings)
        with errors_spelled(_as_yaml):
            table_settings = TableSettings.of("Generate", settings)
            handler = handler_for(
                str(task or "chat"),
                model,
                engine=engine_by_name(engine, _mapping("engine_args", engine_args)),
                **_mapping("handler_args", handler_args),
            )
            self._plan = build_plan(handler.model_spec, table_settings, _as_yaml)

    def expand(self, rows: Any) -> Any:
        if (fields := schema_fields(rows)) is None:
            raise ConfigError(
                "Generate takes one input, of rows with a schema. Put a MapToFields step before it."
            )
        may_be_unsure = self._plan.question.settings.min_confidence is not None
        has_errors = may_be_unsure and self._error_output is None
        with errors_spelled(_as_yaml):
            view = BeamRows(fields, self._plan.question, has_errors=has_errors)
            records = records_of(rows, self._plan)
        if self._error_output is None:
            return records | beam.Map(_row_or_error, view).with_output_types(view.row_type)
        # An unsure row's answer is for a person to review, so the error's element holds it too.
        wide = BeamRows(fields, self._plan.question, is_nullable=True) if may_be_unsure else None
        element_type = wide.row_type if wide else rows.element_type
        error_type = RowTypeConstraint.from_fields(
            [("element", element_type), ("msg", str), ("stack", str)]
        )
        answered = beam.FlatMap(lambda record: unless_failure(view.output(record)))
        errors = beam.FlatMap(_error_rows, view, wide).with_output_types(error_type)
        return {
            _MAIN_OUTPUT: records | "Results" >> answered.with_output_types(view.row_type),
            self._error_output: records | "Errors" >> errors,
        }


def _error_rows(record: Record, view: BeamRows, wide: BeamRows | None) -> Iterator[Any]:
    """Gives a failed row in Beam YAML's form of an error, which other steps' errors have too."""
    if isinstance(failure := view.output(record), Failure):
        element = failure.example
        if wide:
            element = wide.row(record if failure.kind == "unsure" else record._replace(added={}))
        message = f"{failure.kind}: {failure.message}"
        yield beam.Row(element=element, msg=message, stack=failure.raw or "")


def _row_or_error(record: Record, view: BeamRows) -> Any:
    """Returns the row of an answered or unsure record, and raises for a failed one."""
    output = view.row(record) if record.status == "unsure" else view.output(record)
    if isinstance(output, Failure):
        raise row_error(
            output, "To keep the other rows, give this step error_handling with an output."
        )
    return output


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
