"""Turns a line of an OpenAI batch file into its request."""

import base64
import struct

from beam_vllm._core import LOG, ConfigError, JobRow, Json, Request, Row, set_to
from beam_vllm._steps import Ask
from beam_vllm._tables.question.templates import row_fault

_TASK_AND_FIELD_OF_URL = {
    "/chat/completions": ("chat", "messages"),
    "/completions": ("completions", "prompt"),
    "/embeddings": ("embed", "input"),
}
# Fields with no bearing on the answer, at the values that say so.
_WITHOUT_EFFECT = {"stream": False, "store": False, "encoding_format": "float"}
_MOST_WARNINGS = 5


def is_batch(row: Row) -> bool:
    return "custom_id" in row and "url" in row and isinstance(row.get("body"), dict)


def _route(row: Row) -> str:
    return str(row["url"]).removeprefix("/v1")  # Azure's have none.


class BatchRequestBuilder:
    """Makes each line's request. The first line settles the URL, and the default model."""

    def __init__(self, first: Row, model: str | None) -> None:
        self._url = _route(first)
        if self._url not in _TASK_AND_FIELD_OF_URL:
            supported = ", ".join(f"/v1{url}" for url in _TASK_AND_FIELD_OF_URL)
            raise ConfigError(
                f"{first.file}, line {first.line}: the url is {first['url']!r}, and not one of "
                f"{supported}."
            )
        self.task, self._field = _TASK_AND_FIELD_OF_URL[self._url]

        named = first["body"].get("model")
        self.model = model or named
        self._is_model_overridden = bool(model)
        if named and self.model != named:
            LOG.info(f"The batch names {named}, but {set_to('model', self.model)} answers it.")

    def __call__(self, item: JobRow) -> Request:
        row = item.row
        if not is_batch(row):
            raise row_fault(row, "a line of a batch needs a custom_id, a url and a body")
        if _route(row) != self._url:
            raise row_fault(row, f"this batch is for {self._url}; run {row['url']} separately")
        body = {
            name: value
            for name, value in row["body"].items()
            if value is not None and _WITHOUT_EFFECT.get(name) != value
        }
        if body.get("encoding_format") == "base64":  # `embed` sees to that.
            del body["encoding_format"]
        model = body.pop("model", self.model)
        if model != self.model and not self._is_model_overridden:
            raise row_fault(row, f"this batch is for {self.model}; run {model} separately")
        if self._field not in body:
            raise row_fault(row, f"the body has no {self._field!r}")
        prompt = body.pop(self._field)
        if self.task != "chat" and isinstance(prompt, list) and prompt:
            if len(prompt) > 1 and not isinstance(prompt[0], int):
                raise row_fault(row, f"{self._field!r} has several texts; give each its own line")
            prompt = prompt if isinstance(prompt[0], int) else prompt[0]
        return Request(prompt, **body)

    async def embed(self, item: JobRow, ask: Ask) -> Json:
        """Returns the reply to one line, with its own token count, which a shared request lacks."""
        vector = await ask(self(item))
        if item.row["body"].get("encoding_format") == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return {
            "object": "list",
            "model": self.model,
            "data": [{"object": "embedding", "index": 0, "embedding": vector}],
            "usage": {"prompt_tokens": ask.prompt_tokens, "total_tokens": ask.prompt_tokens},
        }


class RepeatedIds:
    """Warns of lines whose answers could not be told apart."""

    def __init__(self) -> None:
        self._lines: dict[int, int] = {}  # By the id's hash.
        self._warnings = 0

    def add(self, row: Row) -> None:
        key = hash(str(row["custom_id"]))
        if key in self._lines and self._warnings < _MOST_WARNINGS:
            self._warnings += 1
            message = "%s, line %d has the custom_id %r, as line %d does. Both are answered."
            LOG.warning(message, row.file, row.line, row["custom_id"], self._lines[key])
        self._lines.setdefault(key, row.line)
