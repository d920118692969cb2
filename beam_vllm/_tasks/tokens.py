"""Asks a server about tokens: those of a text, and how likely each is to come next."""

import asyncio
import itertools
import operator
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any

from beam_vllm._core import Json

_TOKENIZER_FIELDS = frozenset(
    {"model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"}
    | {"add_generation_prompt", "continue_final_message", "add_special_tokens"}
)
MOST_IDS = 128  # vLLM's limit for one request.
NEXT_TOKEN = {"max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}

# Sends a body to the task's route or to another path, and gives the reply. Raises RowFault.
Post = Callable[[Json, str | None], Awaitable[Json]]


def tokenizer_body(body: Json) -> Json:
    """The part of a request that decides its prompt's tokens."""
    part = {name: body[name] for name in body.keys() & _TOKENIZER_FIELDS}
    if effort := body.get("reasoning_effort"):  # The chat route tells the template the same.
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        part["chat_template_kwargs"] = implied | (part.get("chat_template_kwargs") or {})
    return part


async def tokenize(post: Post, body: Json) -> list[int]:
    return list((await post(body, "/tokenize"))["tokens"])


async def single_tokens(post: Post, model: str, texts: Collection[str]) -> set[str]:
    """Returns those of the texts that the server's tokenizer reads as one token."""
    body = {"model": model, "prompt": "\n".join(sorted(texts)), "add_special_tokens": False}
    reply = await post(body | {"return_token_strs": True}, "/tokenize")
    return set(texts).intersection(reply.get("token_strs") or ())


async def next_logprobs(
    post: Post, base: Json, prompt: Sequence[int], ids: Sequence[int]
) -> dict[int, float]:
    """`base` has the model. Raises KeyError if the server leaves out one of `ids`."""

    async def read(some: Sequence[int]) -> dict[int, float]:
        fields = NEXT_TOKEN | {"prompt": prompt, "logprobs": 0, "logprob_token_ids": some}
        reply = await post(base | fields, None)
        found = reply["choices"][0]["logprobs"]["top_logprobs"][0]
        return {token: found[f"token_id:{token}"] for token in some}

    logprobs = await read(ids[:MOST_IDS])  # Alone, so that the others find the prompt cached.
    others = (ids[start : start + MOST_IDS] for start in range(MOST_IDS, len(ids), MOST_IDS))
    for more in await asyncio.gather(*map(read, others)):
        logprobs |= more
    return logprobs


def shared_length(one: Iterable[Any], other: Iterable[Any]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
