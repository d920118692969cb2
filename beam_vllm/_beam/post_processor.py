"""Results as lines of text."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import apache_beam as beam
from apache_beam.ml.inference.base import PredictionResult

from beam_vllm._core import ConfigError, Failure, Request, brief, cells_of, jsonable, must_be
from beam_vllm._io import ANSWER_COLUMNS
from beam_vllm._tables.question.columns import answer_columns
from beam_vllm._tasks.rerank import Relevance

# All that str.splitlines() breaks at, and the backslash, so that the escapes can be undone.
_ESCAPES = {ord(c): ascii(c)[1:-1] for c in "\\\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}
_JSON_ESCAPES = {ord(c): f"\\u{ord(c):04x}" for c in "\x85\u2028\u2029"}


class PostProcessor(beam.DoFn):
    """Writes one line for each result or failure, keyed or not.

    Example:
        results | beam.ParDo(PostProcessor()) | beam.io.WriteToText("out.txt")

    Args:
        format: "text" gives `prompt => answer`, with line breaks escaped. "jsonl" gives a JSON
            object. "raw" gives `str(example) + ": " + str(inference)`.
    """

    def __init__(self, format: Literal["text", "jsonl", "raw"] = "text") -> None:
        if format not in ("text", "jsonl", "raw"):
            raise must_be("format", '"text", "jsonl" or "raw"', format)
        self._format = format

    def process(self, element: Any) -> Iterable[str]:
        keyed = {}
        if type(element) is tuple and len(element) == 2:
            keyed["key"], element = element
        if not isinstance(element, PredictionResult | Failure):
            raise ConfigError(f"PostProcessor takes results and failures, not {brief(element)}.")
        example = element.example
        inference = element if isinstance(element, Failure) else element.inference
        if self._format == "jsonl":
            record = {**keyed, "example": example, **_fields(inference)}
            line = json.dumps(record, default=_shortened, ensure_ascii=False)
            line = line.translate(_JSON_ESCAPES)
        elif self._format == "raw":
            line = f"{example}: {inference}"
        else:
            key = "".join(f"{key}: " for key in keyed.values())
            line = f"{key}{_prompt_text(example)} => {_answer_text(inference)}".translate(_ESCAPES)
        yield line.encode(errors="backslashreplace").decode()


def _prompt_text(example: Any) -> str:
    prompt = example.prompt if isinstance(example, Request) else example
    if isinstance(prompt, list | tuple):
        turns = [m if isinstance(m, Mapping) else getattr(m, "__dict__", {}) for m in prompt]
        if turns and all("role" in turn for turn in turns):
            return " | ".join(f"{turn['role']}: {_content(turn.get('content'))}" for turn in turns)
    return str(prompt)


def _content(content: Any) -> str:
    if isinstance(content, list | tuple):
        return " ".join(map(_content, content))
    text = content.get("text") if isinstance(content, Mapping) else content or ""
    return text if isinstance(text, str) else "[image]"


def _answer_text(inference: Any) -> str:
    if isinstance(inference, Failure):
        return f"FAILED ({inference.kind}): {inference.message}"
    if isinstance(inference, Relevance):
        return str(inference.score)
    return str(getattr(inference, "text", inference)).strip()


def _fields(inference: Any) -> dict[str, Any]:
    if isinstance(inference, Failure):
        return {"error": {k: getattr(inference, k) for k in ("kind", "message", "attempts", "raw")}}
    columns = {
        name: value for name, value in answer_columns(inference).items() if value is not None
    }
    if hasattr(inference, "scores"):
        return columns | {"index": inference.index}
    if not hasattr(inference, "choices"):
        return columns
    parsed = {} if inference.parsed is None else {"parsed": columns["answer"]}
    return (
        {"answer": None}
        | parsed
        | dict.fromkeys(ANSWER_COLUMNS)
        | columns
        | {"answer": inference.text}
    )


def _shortened(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: cell for name, cell in cells_of(value).items() if cell is not None}
    return f"[{len(value)} bytes]" if isinstance(value, bytes) else jsonable(value)
