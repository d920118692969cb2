"""An answer or a failure as named columns. Every way out of the library uses these."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pydantic_core

from beam_vllm._tables.cells import as_row
from beam_vllm._tables.row import Added, Row, free_names
from beam_vllm._tables.schema_types import arrow_type, conform
from beam_vllm._tasks import Classification, Selection, split_reasoning
from beam_vllm._types import Failure, Json, RowFault
from beam_vllm.programs import Vote

ANSWER_COLUMNS = ("answer", "finish_reason", "prompt_tokens", "completion_tokens")
FAILURE_COLUMNS = ("error_kind", "error", "source_file", "source_line", "raw")

_TOKENS = {"prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}
_TEXT = {"answer": pa.string(), "finish_reason": pa.string(), **_TOKENS}
_CONFIDENCE = {"confidence": pa.float64(), "probabilities": pa.map_(pa.string(), pa.float64())}
_TYPES_OF_TASK = {
    "chat": _TEXT,
    "completions": _TEXT,
    "embeddings": {"answer": pa.list_(pa.float64())},
    "select": {"answer": pa.string(), "scores": pa.list_(pa.float64()), **_CONFIDENCE, **_TOKENS},
    "classify": {"answer": pa.string(), **_CONFIDENCE, "label_share": pa.float64(), **_TOKENS},
}


@dataclass(frozen=True)
class StepsResult:
    """What several calls for one row came to: the last answer, and columns about the whole."""

    inference: Any
    columns: Json


def outcome_of(element: Any) -> tuple[Any, Any]:
    """The example, and the inference or the `Failure`. A bare row has None for that."""
    if isinstance(element, Failure):
        return element.example, element
    if hasattr(element, "example") and hasattr(element, "inference"):
        return element.example, element.inference
    return element, None


def failure_columns(failure: Failure) -> Json:
    columns: Json = {"error_kind": failure.kind, "error": failure.message}
    if isinstance(failure.example, Row) and failure.example.file:
        columns.update(source_file=failure.example.file, source_line=failure.example.line)
    if failure.raw is not None:
        columns["raw"] = failure.raw
    return columns


def answer_columns(inference: Any) -> Json:
    if isinstance(inference, StepsResult):
        return answer_columns(inference.inference) | inference.columns
    if isinstance(inference, Vote):
        return answer_columns(inference.answer) | {"confidence": inference.confidence}
    columns: Json = dict.fromkeys(ANSWER_COLUMNS)
    if isinstance(inference, Selection | Classification):
        task = "select" if isinstance(inference, Selection) else "classify"
        own = {name: getattr(inference, name) for name in _TYPES_OF_TASK[task] if name != "answer"}
        return columns | {"answer": inference.choice} | own
    if not (hasattr(inference, "choices") and hasattr(inference, "parsed")):
        return columns | {"answer": inference}

    first, *others = inference.choices
    reasons = [choice.finish_reason for choice in inference.choices]
    was_set = "parsed" in getattr(inference, "model_fields_set", ())  # A schema may allow null.
    is_parsed = was_set or inference.parsed is not None
    columns["answer"] = _jsonable(inference.parsed) if is_parsed else inference.text
    columns["finish_reason"] = "length" if "length" in reasons else reasons[0]
    if usage := inference.usage:
        columns.update(prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens)
    # Whatever else was paid for gets a column too, but only in rows that have any.
    message = getattr(first, "message", None)
    extras = {
        "other_answers": [split_reasoning(c.message)[1] if message else c.text for c in others],
        "reasoning": message and inference.reasoning,
        "tool_calls": message and message.tool_calls,
        "logprobs": first.logprobs,
    }
    return columns | {name: _jsonable(value) for name, value in extras.items() if value}


def _jsonable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_jsonable, value))
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, warnings=False)
    return (
        value if isinstance(value, str) else pydantic_core.to_jsonable_python(value, by_alias=True)
    )


class AnswerColumns:
    """The columns that one step adds to its rows. `types` has those that every row gains."""

    def __init__(self, task: str, schema: Json | None, flatten: bool, step_types: Json) -> None:
        self.task, self.types = task, _TYPES_OF_TASK[task] | step_types
        self.schema, self.flatten = schema, flatten
        self.answer_type = None if schema is None else arrow_type(schema)
        self.taken: Sequence[str] = ()  # Columns of other rows, which ours give way to as well.
        self._paths: dict[str, Sequence[str]] = {}
        self._added: dict[tuple[Any, ...], Added] = {}
        if self.answer_type is None:
            return
        del self.types["answer"]
        if flatten:
            leaves = dict(_leaves((), self.answer_type))
            wanted = [".".join(path) or "answer" for path in leaves]
            names = free_names(
                wanted, [*self.types, "reasoning", "tool_calls", "other_answers", "logprobs"]
            )
            self._paths = {names[name]: path for name, path in zip(wanted, leaves, strict=True)}
            self.types = {
                name: leaves[tuple(path)] for name, path in self._paths.items()
            } | self.types

    def of(self, inference: Any) -> Json:
        """Raises RowFault if the answer does not fit its columns' types."""
        columns = answer_columns(inference)
        if not self._paths:
            return columns
        answer = columns.pop("answer")
        fields = {
            name: fitted(_at(answer, path), self.types[name], answer)
            for name, path in self._paths.items()
        }
        return fields | columns

    def add_to(self, element: Any, inference: Any) -> Row:
        given, columns = as_row(element), self.of(inference)
        shape = (tuple(given), tuple(columns))
        if (added := self._added.get(shape)) is None:
            if len(self._added) > 1000:
                self._added.clear()
            added = self._added[shape] = Added(
                free_names(columns, [*given, *self.taken]), self.types
            )
        row = Row(given, given.file, given.line, given.position)
        row.update(zip(added.names.values(), columns.values(), strict=True))
        row.added = added
        return row


def fitted(value: Any, type_: pa.DataType, answer: Any) -> Any:
    try:
        return conform(value, type_)
    except ValueError as error:
        message = f"The answer does not fit its column: {error}."
        raise RowFault("invalid_output", message, json.dumps(answer, ensure_ascii=False)) from None


def _leaves(
    path: tuple[str, ...], type_: pa.DataType
) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    if not pa.types.is_struct(type_):
        yield path, type_
        return
    for field in type_:
        yield from _leaves((*path, field.name), field.type)


def _at(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
