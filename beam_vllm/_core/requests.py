"""What a row asks, and the fields of vLLM's routes, in which every engine is addressed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from beam_vllm._core import pickling

Json = dict[str, Any]
Route = Literal["completions", "chat/completions", "embeddings"]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EVERYWHERE = _names(
    "add_special_tokens cache_salt priority request_id truncate_prompt_tokens truncation_side user"
)
_SAMPLING = _EVERYWHERE | _names("""
    allowed_token_ids bad_words echo ec_transfer_params frequency_penalty ignore_eos
    include_stop_str_in_output kv_transfer_params length_penalty logit_bias logprob_token_ids
    logprobs max_tokens min_p min_tokens n presence_penalty prompt_logprobs repetition_detection
    repetition_penalty return_token_ids return_token_offsets return_tokens_as_token_ids
    routed_experts_prompt_start seed session_id skip_special_tokens spaces_between_special_tokens
    stop stop_token_ids structured_outputs temperature thinking_token_budget top_k top_p
    use_beam_search vllm_xargs watermarking
""")
_CHAT_ONLY = _names("""
    add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
    include_reasoning media_io_kwargs mm_processor_kwargs parallel_tool_calls reasoning_effort
    return_prompt_text tool_choice tools top_logprobs
""")

# All but `model` and the prompt itself.
FIELDS: dict[Route, frozenset[str]] = {
    "completions": _SAMPLING | _names("suffix"),
    "chat/completions": _SAMPLING | _CHAT_ONLY,
    "embeddings": _EVERYWHERE | _names("dimensions padding use_activation"),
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
    """One row's question. It is checked when it is sent, so a bad one fails only its own row.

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

    def __init__(
        self,
        prompt: Any,
        *,
        schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | Mapping[str, str] | None = None,
        adapter: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        **params: Any,
    ) -> None:
        self.prompt = prompt
        self.schema = schema
        self.regex = regex
        self.choices = listed(choices)
        self.adapter = adapter
        self.extra_body = extra_body
        self.params = params

    def __getstate__(self) -> bytes:
        # A schema is often a class of the main module, which a worker cannot import.
        return pickling.dumps(self.__dict__)

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(pickling.loads(state))


def changed(request: Any, **changes: Any) -> Request:
    """A copy of a request or a bare prompt, with other arguments."""
    if not isinstance(request, Request):
        return Request(**{"prompt": request, **changes})
    own = dict(vars(request))
    return Request(**{**own.pop("params"), **own, **changes})
