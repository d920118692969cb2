"""A constrained answer that continues a turn which has already begun.

A constraint applies from the first token that a request generates. So whatever must come before
the answer, be it the model's thinking or only the mark that closes it, is put in the prompt. Chat
templates drop or rewrite thinking, so the prompt goes to the completions route, as tokens.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from beam_vllm._core import FIELDS, Json
from beam_vllm._tasks import thinking
from beam_vllm._tasks.task import tokens_used
from beam_vllm._tasks.tokens import Post, tokenizer_body

_FOR_THE_ANSWER = (
    "structured_outputs",
    "response_format",
    "logprobs",
    "top_logprobs",
    "min_tokens",
)
_CHAT_ONLY = FIELDS["chat/completions"] - FIELDS["completions"] | {"messages"}
_MOST_STOPS = 4  # vLLM takes no more. With a rarer mark, the model goes on to a free answer.
_LONGEST_ANSWER = 8192  # For a server that does not say how long its context is.


async def answer_after_lead(post: Post, chat: Json, lead: Sequence[int]) -> Json:
    """The reply to `chat`, with the tokens `lead` between the prompt and the answer."""
    if _needs_chat_route(chat):
        # A template writes a finished turn as it would follow no thinking.
        reply = await post(_continued(chat, ""), None)
    else:
        rendered = await post(tokenizer_body(chat), "/tokenize")
        reply = await _complete(post, chat, rendered, [*rendered["tokens"], *lead])
    for choice in reply["choices"]:
        thinking.write_down(choice, "")
    return reply


async def answer_after_thinking(post: Post, chat: Json, opened: str, marks: Sequence[str]) -> Json:
    """The reply to `chat`, for which the model first thinks with no constraint.

    `opened` is the mark with which the template opens the thinking, or "". `marks` are those that
    the model has special tokens for.
    """
    likeliest = [opened] if opened else dict.fromkeys([*marks, *thinking.MARKS])
    closings = [thinking.MARKS[mark] for mark in likeliest][:_MOST_STOPS]

    def sample(number: int) -> Json:
        seed = {} if chat.get("seed") is None else {"seed": chat["seed"] + number}
        return {name: value for name, value in chat.items() if name != "n"} | seed

    samples = map(sample, range(chat.get("n") or 1))
    steps = (_think_then_answer(post, one, opened, closings) for one in samples)
    replies = await asyncio.gather(*steps)
    choices = [reply["choices"][0] | {"index": place} for place, reply in enumerate(replies)]
    written = sum(tokens_used(reply)[1] for reply in replies)
    return replies[0] | {"choices": choices, "usage": _usage(tokens_used(replies[0])[0], written)}


async def _think_then_answer(post: Post, chat: Json, opened: str, closings: list[str]) -> Json:
    free = {name: value for name, value in chat.items() if name not in _FOR_THE_ANSWER}
    until_closed = {"stop": closings, "include_stop_str_in_output": True}
    first = await post(free | until_closed | {"return_token_ids": True}, None)
    choice, (read, written) = first["choices"][0], tokens_used(first)
    prompt_ids, thought_ids = first.pop("prompt_token_ids", None), choice.pop("token_ids", None)
    message = choice["message"]
    is_parsed = thinking.is_set_apart(message)
    thinking.write_down(choice, opened)
    if chat.get("max_tokens") and written >= chat["max_tokens"]:
        choice["finish_reason"] = "length"
    if choice.get("finish_reason") != "stop":
        return first  # Reading it fails the row, or gives the tool calls that it holds.
    rest = chat | ({"max_tokens": chat["max_tokens"] - written} if chat.get("max_tokens") else {})
    thought, closing = _up_to_closing(message.get("content") or "")
    gap = "" if closing in thinking.SPECIAL_MARKS.values() else "\n\n"
    if is_parsed or not (closing or opened):
        # The server has a reasoning parser of its own, or the model does not think.
        reply = await post(rest, None)
    elif (
        _needs_chat_route(chat)
        or not (prompt_ids and thought_ids)
        or closing not in (*closings, "")
    ):
        reply = await post(_continued(rest, thought + closing + gap), None)
    else:
        # A model may have ended its turn without closing its thinking.
        ending = "\n\n" if closing else f"\n{thinking.MARKS[opened]}\n\n"
        body = {"model": chat["model"], "prompt": ending, "add_special_tokens": False}
        rendered = await post(body, "/tokenize")
        begun = thought_ids if closing else thought_ids[:-1]
        prompt = prompt_ids + begun + (rendered["tokens"] if gap else [])
        reply = await _complete(post, rest, rendered, prompt)
    if not is_parsed and (closing or opened):
        for mark in thinking.MARKS:
            thought = thought.strip().removeprefix(mark)
        reply["choices"][0]["message"]["reasoning"] = thought.strip()
    return reply | {"usage": _usage(read, written + tokens_used(reply)[1])}


def _up_to_closing(text: str) -> tuple[str, str]:
    """The text before the mark that closes thinking, and that mark, which may be ""."""
    for closing in thinking.MARKS.values():
        if closing in text:
            return text.partition(closing)[0], closing
    return text, ""


def _needs_chat_route(chat: Json) -> bool:
    """Tokens cannot hold an image, and only the chat route finds tool calls in a reply."""
    contents = (turn.get("content") for turn in chat["messages"])
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return bool(chat.get("tools")) or any(part.get("type") != "text" for part in parts)


def _continued(chat: Json, begun: str) -> Json:
    messages = [*chat["messages"], {"role": "assistant", "content": begun}]
    switches = {"continue_final_message": True, "add_generation_prompt": False}
    return chat | switches | {"messages": messages}


async def _complete(post: Post, chat: Json, rendered: Json, prompt: list[int]) -> Json:
    """Asks the completions route with the chat's settings, and gives the reply as a chat's.

    `rendered` is any reply from /tokenize, which says how long the context is.
    """
    body = {name: value for name, value in chat.items() if name not in _CHAT_ONLY}
    if body.pop("logprobs", False):
        body["logprobs"] = chat.get("top_logprobs") or 0
    # A chat may run to the end of the context, but a completion would stop at 16 tokens.
    context = rendered.get("max_model_len", len(prompt) + _LONGEST_ANSWER)
    room = max(1, context - len(prompt))
    body |= {"prompt": prompt, "max_tokens": min(chat.get("max_tokens") or room, room)}
    reply = await post(body, "/v1/completions")
    for choice in reply["choices"]:
        choice["message"] = {"role": "assistant", "content": choice.pop("text") or ""}
        choice["logprobs"] = _as_chat_logprobs(choice.get("logprobs"), chat.get("top_logprobs"))
    return reply | {"object": "chat.completion"}


def _as_chat_logprobs(logprobs: Json | None, most: int | None) -> Json | None:
    def scored(token: str, logprob: float) -> dict[str, Any]:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    if not logprobs:
        return None
    tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    content = []
    for token, logprob, top in zip(
        logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True
    ):
        likeliest = sorted((top or {}).items(), key=lambda pair: -pair[1])[: most or 0]
        content.append(scored(token, logprob) | {"top_logprobs": [scored(*p) for p in likeliest]})
    return {"content": content}


def _usage(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
