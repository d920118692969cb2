"""Embeddings, and the packing of many rows into one request."""

import binascii
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from beam_vllm._client import decode
from beam_vllm._core import ConfigError, Json, model_file
from beam_vllm._tasks import prompts
from beam_vllm._tasks.params import Params
from beam_vllm._tasks.task import Answer, PreparedRequest, Task, encode, tokens_used
from beam_vllm.engines import Endpoint, Settings

# The names under which models list their prefixes. An embedder compares texts that are all of one
# kind, so the prefixes for such tasks come first. Makers advise the query's where there is none.
_PREFIX_NAMES = ("classification", "sts", "clustering", "query", "document", "passage")


class Packing(NamedTuple):
    """Requests with equal packing and options can share one body."""

    envelope: bytes  # The body without its input.
    is_text: bool


class PackedTask(Task):
    """A request's payload is its own input alone; `pack` makes the body."""

    route = "embeddings"
    _result_field: ClassVar[str]

    def pack(self, requests: Sequence[PreparedRequest]) -> bytes:
        raise NotImplementedError

    def lone_payload(self, request: PreparedRequest) -> bytes:
        return self.pack([request])

    def needs_probe(self, request: PreparedRequest) -> bool:
        return False

    def as_sent(self, request: PreparedRequest) -> PreparedRequest:
        return request  # These texts have no turns that a cell could end.

    def unpack(self, reply: bytes, count: int) -> list[bytes] | None:
        """One reply for each row, or None if they cannot be matched up."""
        name = self._result_field
        try:
            whole = decode(reply)
            # Gemini leaves out an index of 0.
            results = {item.get("index", n): item[name] for n, item in enumerate(whole["data"])}
            parts: list[Json] = [{"data": [{name: results[n]}]} for n in range(count)]
            parts[0]["usage"] = whole.get("usage")  # The server counts tokens for the request only.
            return [encode(part) for part in parts] if len(whole["data"]) == count else None
        except (ValueError, LookupError, TypeError, AttributeError):
            return None


class EmbeddingsTask(PackedTask):
    name = "embeddings"
    _result_field = "embedding"

    def pack(self, requests: Sequence[PreparedRequest]) -> bytes:
        packing, items = requests[0].reading, [request.payload for request in requests]
        if self._prefix and packing.is_text:
            items = [encode(self._prefix + decode(item)) for item in items]
        return b'{"input":[' + b",".join(items) + b"]," + packing.envelope[1:]

    @functools.cached_property
    def _prefix(self) -> str:
        """It is first read when rows are sent, as the server has downloaded the files by then."""
        is_wanted = self.table and self.table.add_prefix and not isinstance(self._engine, Endpoint)
        return _prefix_of(self._settings) if is_wanted else ""

    def _plain_prompt(self, prompt: Any) -> Any:
        return prompts.text_or_tokens(prompt)

    def _prepare(self, prompt: Any, params: Params) -> PreparedRequest:
        body = self._body(prompt, params.values, params)
        for name in body.keys() & {"embed_dtype", "endianness"}:
            raise ConfigError(f'Remove "{name}": vectors are always read as 32-bit floats.')
        if self._engine.has_base64:
            body.setdefault("encoding_format", "base64")
        item = encode(body.pop("input"))
        packing = Packing(encode(body), isinstance(prompt, str))
        return PreparedRequest(item, params.options, deterministic=True, reading=packing)

    def _tokenizer_body(self, request: PreparedRequest) -> Json:
        return {"model": self._model, "prompt": decode(request.payload)}

    def _read(self, request: PreparedRequest, reply: Json) -> Answer:
        (item,) = reply["data"]
        vector = item["embedding"]
        if isinstance(vector, str):
            vector = _from_base64(vector)
        elif not isinstance(vector, list) or None in vector:
            vector = []
        if not len(vector):
            raise ValueError("its embedding is not a list of numbers")
        if not (isinstance(vector, list) or self.is_for_table):
            vector = vector.tolist()
        return Answer(vector, *tokens_used(reply))


def _prefix_of(settings: Settings) -> str:
    """Returns what the model's own files say must go before a text, which may be nothing."""
    model = (settings.model, settings.flags.get("revision"))
    config = model_file(*model, "config_sentence_transformers.json")
    listed = config.get("prompts") or model_file(*model, "config.json").get("task_instructions")
    if not isinstance(listed, dict):
        return ""
    prefixes = {name.lower(): text for name, text in listed.items() if isinstance(text, str)}
    names = (str(config.get("default_prompt_name")).lower(), *_PREFIX_NAMES)
    return next((prefixes[name] for name in names if name in prefixes), "")


def _from_base64(text: str) -> Any:
    """An array, which is empty if it would hold a NaN."""
    import numpy

    vector = numpy.frombuffer(binascii.a2b_base64(text, strict_mode=True), "<f4")
    return vector.astype(float) if numpy.isfinite(vector).all() else vector[:0]
