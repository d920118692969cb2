"""An answer or a failure as a row's record. Every way out of the library starts from these."""

import json
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from beam_vllm._core import (
    FIELD,
    Added,
    AnsweredRow,
    ConfigError,
    Failure,
    JobRow,
    Json,
    Layout,
    Problem,
    Record,
    Row,
    RowFault,
    Spelling,
    cells_of,
    free_names,
    is_keyed,
    jsonable,
    set_to,
    setting,
    spell,
    unused_name,
)
from beam_vllm._io import ANSWER_COLUMNS
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.values.answer_form import value_in
from beam_vllm._tables.values.schema_types import (
    arrow_type,
    conform,
    holds_labels,
    leaves_of,
    with_defaults,
    without_null,
)
from beam_vllm._tasks import Classification, Relevance, Selection, split_reasoning
from beam_vllm.programs import Vote

CORRECTIONS = "corrections"  # What `answered_by` says of a person's answer.
STUDENT = "student"
_NO_CONFIDENCE = (
    f"{setting('min_confidence')} needs a confidence, and the {setting('program')} gives none. "
    'Return a number as "confidence", such as that of programs.vote or of a classify handler.'
)
_PICKS = (Selection, Classification)
_UNPLACED = (1 << 62, 0)
_TOKENS = {"prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}
_TEXT = {"answer": pa.string(), "finish_reason": pa.string(), **_TOKENS}
_CONFIDENCE = {"confidence": pa.float64(), "probabilities": pa.map_(pa.string(), pa.float64())}
_TYPES_OF_TASK = {
    "chat": _TEXT,
    "completions": _TEXT,
    "embeddings": {"answer": pa.list_(pa.float64())},
    "rerank": {"score": pa.float64()},
    "batch": {},
    "program": {"answer": pa.string(), **_TOKENS},
    "select": {"answer": pa.string(), "scores": pa.list_(pa.float64()), **_CONFIDENCE, **_TOKENS},
    "classify": {"answer": pa.string(), **_CONFIDENCE, "label_share": pa.float64(), **_TOKENS},
}


@dataclass(frozen=True)
class ProgramResult:
    """What several calls for one row came to: the last answer, and columns about the whole."""

    inference: Any
    columns: Json


def answer_columns(inference: Any) -> Json:
    if isinstance(inference, ProgramResult):
        return answer_columns(inference.inference) | inference.columns
    if isinstance(inference, Vote):
        return answer_columns(inference.answer) | {"confidence": inference.confidence}
    if isinstance(inference, Relevance):
        return {"score": inference.score}
    columns: Json = dict.fromkeys(ANSWER_COLUMNS)
    if isinstance(inference, _PICKS):
        task = "select" if isinstance(inference, Selection) else "classify"
        own = {name: getattr(inference, name) for name in _TYPES_OF_TASK[task] if name != "answer"}
        return columns | {"answer": inference.choice} | own
    if not (hasattr(inference, "choices") and hasattr(inference, "parsed")):
        return columns | {"answer": inference}

    first, *others = inference.choices
    reasons = [choice.finish_reason for choice in inference.choices]
    was_set = "parsed" in getattr(inference, "model_fields_set", ())  # A schema may allow null.
    is_parsed = was_set or inference.parsed is not None
    columns["answer"] = jsonable(inference.parsed) if is_parsed else inference.text
    columns["finish_reason"] = "length" if "length" in reasons else reasons[0]
    if usage := inference.usage:
        columns.update(prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens)
    if (confidence := getattr(inference, "confidence", None)) is not None:
        columns["confidence"] = confidence
        for path, own in inference.field_confidences.items():
            columns[_confidence_key(path)] = own
    # Whatever else was paid for gets a column too, but only in rows that have any.
    message = getattr(first, "message", None)
    if not (others or first.logprobs or (message and (inference.reasoning or message.tool_calls))):
        return columns
    extras = {
        "other_answers": [split_reasoning(c.message)[1] if message else c.text for c in others],
        "reasoning": message and inference.reasoning,
        "tool_calls": message and message.tool_calls,
        "logprobs": first.logprobs,
    }
    return columns | {name: jsonable(value) for name, value in extras.items() if value}


def _confidence_key(path: Sequence[str]) -> str:
    return ".".join(path) + "_confidence" if path else "confidence"


class AnswerColumns:
    """The columns that a job adds to its rows. `types` has those that every answered row gains.

    `task` is a task's name, or else "program" or "batch".
    """

    def __init__(
        self,
        task: str,
        schema: Json | None,
        settings: TableSettings,
        more_types: Json,
        spelling: Spelling,
    ) -> None:
        self.task, self.schema, self.types = task, schema, _TYPES_OF_TASK[task] | more_types
        self.answer_type = None if schema is None else arrow_type(schema)
        self._least, self._spelling = settings.min_confidence, spelling
        self._flatten, self._has_defaults = settings.flatten, '"default"' in json.dumps(schema)
        self._ref_targets: Json = {}
        self.paths: dict[str, Sequence[str]] = {}  # Where each field's column is in the answer.
        has_choices = task in ("select", "classify") or "choices" in settings.request_fields
        labels = ["answer"] if has_choices else []
        if self.answer_type is not None:
            del self.types["answer"]
            leaves = dict(leaves_of((), self.answer_type))
            if "confidence" in more_types and not settings.vote:
                self.types |= {_confidence_key(path): pa.float64() for path in leaves}
            names = free_names(map(".".join, leaves), ()).values()
            paths = {FIELD + n if n else "answer": p for n, p in zip(names, leaves, strict=True)}
            labels = [key for key, path in paths.items() if holds_labels(schema, path)]
            if self._flatten:
                self.paths = dict(paths)
                self.types = {key: leaves[path] for key, path in paths.items()} | self.types
        if task == "program" and self._least is not None and schema is not None:
            returned = without_null(schema, schema)
            if "type" in returned and "confidence" not in returned.get("properties", ()):
                raise ConfigError(_NO_CONFIDENCE)
        is_typed = task != "program" or schema is not None
        self.layout = Layout(
            self.types if is_typed else {}, settings.answer_column or "", (*labels,)
        )

    def record(
        self, item: JobRow, answer: Json, answered_by: str, reply: Json | None = None
    ) -> Record:
        """Returns a row's record. `answer` has columns by key, with a schema's value whole.

        Raises RowFault if the answer does not fit its columns' types.
        """
        row, layout, problem = item.row, self.layout, None
        if self._has_own_form(item):
            added, layout = answer, Layout(answer_column=layout.answer_column)
        else:
            if self.schema and self._has_defaults:
                answer["answer"] = with_defaults(
                    answer.get("answer"), self.schema, self.schema, self._ref_targets
                )
            added = self._with_fields(answer)
        if item.sample is not None:
            added = {"sample": item.sample} | added
        if "answered_by" in self.types:
            added = added | {"answered_by": answered_by}
        if self._least is not None and answered_by != CORRECTIONS:
            confidence = self._confidence_in(answer)
            if confidence < self._least:
                least = spell(set_to("min_confidence", self._least), self._spelling)
                message = f"The confidence is {confidence:.3g}, below {least}."
                problem = Problem("unsure", message, None, row.file, row.line)
        return Record(
            row.position,
            dict(row),
            added,
            "unsure" if problem else "answered",
            problem,
            answer.get("finish_reason") == "length",
            reply,
            answered_by,
            answer,
            "",
            layout,
            item.element,
        )

    def corrected(self, item: JobRow, answer: Json, paths: Iterable[Sequence[str]] = ()) -> Record:
        """Returns the record of an answer that a person gave, or whose fields at `paths` they gave.

        It stays unsure if one of the model's own fields is.
        """
        theirs = {"confidence", *map(_confidence_key, paths)}
        answer = {key: None if key in theirs else value for key, value in answer.items()}
        left = [v for key, v in answer.items() if key.endswith("_confidence") and v is not None]
        answer |= {"confidence": min(left)} if left else {}
        return self.record(item, answer, "" if left else CORRECTIONS)._replace(
            answered_by=CORRECTIONS
        )

    def _confidence_in(self, columns: Json) -> float:
        """Returns an answer's confidence. A program may also give it as a field of its result."""
        result = columns.get("answer") if self.task == "program" else None
        fields = columns | result if isinstance(result, dict) else columns
        if self.task == "program" and not isinstance(fields.get("confidence"), numbers.Real):
            raise ConfigError(_NO_CONFIDENCE)
        return fields.get("confidence") or 0

    def _with_fields(self, columns: Json) -> Json:
        answer = columns.get("answer")
        if self.paths:
            fields = {
                key: fitted(value_in(answer, path), self.types[key], answer)
                for key, path in self.paths.items()
            }
        elif self.task == "program" and self._flatten and isinstance(answer, dict):
            fields = {FIELD + name: value for name, value in answer.items()}
        else:
            return columns
        return fields | {key: value for key, value in columns.items() if key != "answer"}

    def _has_own_form(self, item: JobRow) -> bool:
        own = item.request if self.task in ("chat", "completions") else None
        return bool(own and (own.schema or own.regex or own.choices))


@dataclass(frozen=True)
class ModelRecorder:
    """Makes the records of the rows that one model is asked about."""

    columns: AnswerColumns
    name: str  # For `answered_by`.
    keeps_arrays: bool  # A vector reaches Parquet much sooner as an array than as a list.

    def answered(self, item: JobRow, inference: Any) -> Record:
        if isinstance(inference, np.ndarray) and not self.keeps_arrays:
            inference = inference.tolist()
        if self.columns.task == "program":
            answer = {"answer": jsonable(inference.inference)} | inference.columns
        else:
            answer = answer_columns(inference)
        reply = _reply(inference, self.name) if self.columns.task == "batch" else None
        return self.columns.record(item, answer, self.name, reply)

    def failed(self, item: JobRow, failure: Failure) -> Record:
        return failed_record(failure, item.sample, self.columns.layout)


def failed_record(failure: Failure, sample: int | None = None, layout: Layout = Layout()) -> Record:  # noqa: B008
    given = failure.example
    return Record(
        given.position if isinstance(given, Row) else _UNPLACED,
        cells_of(given),
        {} if sample is None else {"sample": sample},
        "failed",
        Problem.of(failure),
        failure.cut_off,
        layout=layout,
        element=given,
        attempts=failure.attempts,
    )


def record_for(item: JobRow, record: Record) -> Record:
    """Gives a row the record of another that asks the same."""
    row = item.row
    problem = record.problem and record.problem._replace(file=row.file, line=row.line)
    return record._replace(
        position=row.position, cells=dict(row), problem=problem, element=item.element
    )


def fitted(value: Any, type_: pa.DataType, answer: Any) -> Any:
    try:
        return conform(value, type_)
    except ValueError as error:
        message = f"The answer does not fit its column: {error}."
        raise RowFault("invalid_output", message, json.dumps(answer, ensure_ascii=False)) from None


def to_record(element: Any, *, keep_reply: bool = False) -> Record:
    """Returns the record of what a pipeline writes: a failure, a result, a row or a keyed one."""
    if isinstance(element, Record):
        return element
    if is_keyed(element):
        record = to_record(element[1], keep_reply=keep_reply)
        return record._replace(cells={unused_name("key", record.cells): element[0]} | record.cells)
    if isinstance(getattr(element, "inference", None), Failure):
        element = element.inference
    if isinstance(element, Failure):
        if not isinstance(element.answer, AnsweredRow):
            return failed_record(element)
        answer = to_record(element.answer)
        record = failed_record(element, layout=answer.layout)._replace(added=answer.added)
        return record._replace(status="unsure") if element.kind == "unsure" else record
    is_result = hasattr(element, "example") and hasattr(element, "inference")
    example = element.example if is_result else element
    position, cells = example.position if isinstance(example, Row) else _UNPLACED, cells_of(example)
    names, types, answer_column = (
        element.added if isinstance(element, AnsweredRow) else Added({}, {})
    )
    added = {key: cells.pop(name) for key, name in names.items() if name in cells}
    return Record(
        position,
        cells,
        added := answer_columns(element.inference) if is_result else added,
        cut_off=added.get("finish_reason") == "length",
        reply=_reply(element.inference, element.model_id) if is_result and keep_reply else None,
        layout=Layout(types, answer_column),
    )


def _reply(inference: Any, model: str | None) -> dict[str, Any]:
    if isinstance(inference, dict):
        return inference
    if isinstance(inference, list):
        vector = {"object": "embedding", "index": 0, "embedding": inference}
        return {"object": "list", "model": model, "data": [vector]}
    if hasattr(inference, "model_dump"):
        return dict(inference.model_dump(mode="json", exclude_unset=True, warnings=False))
    return dict(vars(inference))
