"""What a row asks, and the fields of vLLM's routes, in which every engine is addressed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

from beam_vllm._core import pickling
from beam_vllm._core.fields import ChatFields, CompletionsFields, EmbeddingsFields, RequestFields
from beam_vllm._core.signatures import shows_keywords

Json = dict[str, Any]
Route = Literal["completions", "chat/completions", "embeddings"]


# All but `model` and the prompt itself.
FIELDS: dict[Route, frozenset[str]] = {
    "completions": frozenset(CompletionsFields.__annotations__),
    "chat/completions": frozenset(ChatFields.__annotations__),
    "embeddings": frozenset(EmbeddingsFields.__annotations__),
}
# Chat templates name the switch in either way, and ignore the other.
NO_THINKING: Json = {"enable_thinking": False, "thinking": False}
PROMPT_FIELD: dict[Route, str] = {
    "completions": "prompt",
    "chat/completions": "messages",
    "embeddings": "input",
}


def listed(value: Any) -> Any:
    """Returns an array of numpy or pandas as a list, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class OpenAIChatMessage:
    """One turn of a conversation. `content` is text, or a list of text and images."""

    role: str
    content: Any


@dataclass(init=False)
class Request:
    """What one row asks. It is checked when it is sent, so a bad one fails only its own row.

    Example:
        Request("Is ice cold?", choices=["yes", "no"], temperature=0)

    Args:
        prompt: Text, token ids or chat messages, as the handler takes them.
        schema: A pydantic model or a JSON Schema that the answer must fit.
        regex: A pattern that the whole answer must match.
        choices: The only answers allowed; for the select handler, the ones to rank. A mapping
            gives each a description, which the model is shown.
        adapter: The name of one of the handler's LoRA adapters.
        extra_body: Fields sent to the engine unchecked.
        **params: Sampling fields by their vLLM names. They override `inference_args`.
    """

    prompt: Any
    schema: Any
    regex: str | None
    choices: Sequence[str] | Mapping[str, str] | None
    adapter: str | None
    extra_body: Mapping[str, Any] | None
    params: dict[str, Any]

    @shows_keywords
    def __init__(
        self,
        prompt: Any,
        *,
        schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | Mapping[str, str] | None = None,
        adapter: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        **params: Unpack[RequestFields],
    ) -> None:
        self.prompt = prompt
        self.schema = schema
        self.regex = regex
        self.choices = listed(choices)
        self.adapter = adapter
        self.extra_body = extra_body
        self.params = dict(params)

    def __getstate__(self) -> bytes:
        # A schema is often a class of the main module, which a worker cannot import.
        return pickling.dumps(self.__dict__)

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(pickling.loads(state))


def changed(request: Any, **changes: Any) -> Request:
    """Returns a copy of a request or a bare prompt, with other arguments."""
    if not isinstance(request, Request):
        return Request(**{"prompt": request, **changes})
    own = dict(vars(request))
    return Request(**{**own.pop("params"), **own, **changes})
