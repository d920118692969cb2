"""The fields of vLLM's routes, by whose names every engine is addressed. None unsets a field."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class _EveryRoute(TypedDict, total=False):
    add_special_tokens: bool | None
    cache_salt: str | None
    priority: int | None
    request_id: str | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    user: str | None


class _Sampling(_EveryRoute, total=False):
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    echo: bool | None
    ec_transfer_params: Mapping[str, Any] | None
    frequency_penalty: float | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    kv_transfer_params: Mapping[str, Any] | None
    length_penalty: float | None
    logit_bias: Mapping[Any, float] | None
    logprob_token_ids: Sequence[int] | None
    logprobs: bool | int | None
    max_tokens: int | None
    min_p: float | None
    min_tokens: int | None
    n: int | None
    presence_penalty: float | None
    prompt_logprobs: int | None
    repetition_detection: Mapping[str, Any] | None
    repetition_penalty: float | None
    return_token_ids: bool | None
    return_token_offsets: bool | None
    return_tokens_as_token_ids: bool | None
    routed_experts_prompt_start: int | None
    seed: int | None
    session_id: str | None
    skip_special_tokens: bool | None
    spaces_between_special_tokens: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    structured_outputs: Mapping[str, Any] | None
    temperature: float | None
    thinking_token_budget: int | None
    top_k: int | None
    top_p: float | None
    use_beam_search: bool | None
    vllm_xargs: Mapping[str, Any] | None
    watermarking: Any


class CompletionsFields(_Sampling, total=False):
    suffix: str | None


class ChatFields(_Sampling, total=False):
    add_generation_prompt: bool | None
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    documents: Sequence[Any] | None
    include_reasoning: bool | None
    media_io_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    return_prompt_text: bool | None
    tool_choice: Any
    tools: Sequence[Any] | None
    top_logprobs: int | None


class EmbeddingsFields(_EveryRoute, total=False):
    dimensions: int | None
    padding: Any
    use_activation: bool | None


class _HostedFields(TypedDict, total=False):
    """Those that OpenAI's API has beside vLLM's, which an `Endpoint` with no dialect takes."""

    audio: Any
    function_call: Any
    functions: Any
    metadata: Any
    modalities: Any
    moderation: Any
    prediction: Any
    prompt_cache_key: Any
    prompt_cache_options: Any
    prompt_cache_retention: Any
    safety_identifier: Any
    service_tier: Any
    store: Any
    verbosity: Any
    web_search_options: Any


class RequestFields(CompletionsFields, ChatFields, EmbeddingsFields, _HostedFields, total=False):
    """The keywords of a `Request`: every route's fields, and those that this library translates."""

    best_of: int | None
    extra_headers: Mapping[str, Any] | None
    extra_query: Mapping[str, Any] | None
    grammar: str | None
    guided_choice: Sequence[str] | None
    guided_grammar: str | None
    guided_json: Any
    guided_regex: str | None
    max_completion_tokens: int | None
    query: str | None
    response_format: Any
    structural_tag: Any
    timeout: Any
