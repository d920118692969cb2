"""How a model's chat template surrounds an answer, as the server's tokenizer shows it."""

import contextlib
from typing import NamedTuple

from beam_vllm._core import Json, RowFault
from beam_vllm._tasks import thinking
from beam_vllm._tasks.tokens import Post, shared_length, tokenize

SHORT_CHAT = [{"role": "user", "content": "Which?"}]


class Frame(NamedTuple):
    """The tokens around an answer, in `SHORT_CHAT`."""

    head: list[int]  # All that comes before the answer in `with_answer`.
    tail: list[int]  # All that comes after it.
    ends: list[int]  # Each of these may end an answer.
    needs_switches: bool  # Whether `chat_template_kwargs` changes the prompt.
    lead: list[int]  # What must follow the prompt for the answer to come next, without thinking.


async def find_frame(post: Post, setup: Json) -> Frame:
    """`setup` is a body for /tokenize with the messages of `SHORT_CHAT`.

    Templates write a past answer and the last one differently, so both are looked at. GLM ends an
    answer only by starting the next turn, and Mistral's tokenizer refuses a chat that ends with an
    answer.
    """
    opening = await tokenize(post, setup)
    head, tail = last_head, last_tail = await _around_answer(post, setup, is_last=False)
    with contextlib.suppress(RowFault):
        last_head, last_tail = await _around_answer(post, setup, is_last=True)
    bare = await tokenize(post, {n: v for n, v in setup.items() if n != "chat_template_kwargs"})
    lead = last_head[len(opening) :]
    if last_head[: len(opening)] != opening:
        # Some templates open the model's thinking whatever they are told, so it is closed here.
        closing = thinking.MARKS.get(await opened_by(post, setup["model"], opening))
        lead = await plain_tokens(post, setup["model"], f"\n{closing}\n\n") if closing else []
    ends = {*tail[:1], *last_tail[:1]}
    if lead and len(own_end := await plain_tokens(post, setup["model"], "<|return|>")) == 1:
        ends.update(own_end)  # vLLM renders no chat with the token that ends gpt-oss's answers.
    return Frame(head, tail, sorted(ends), bare != opening, lead)


async def opened_by(post: Post, model: str, prompt: list[int]) -> str:
    """The mark with which this prompt opens the model's thinking, or ""."""
    reply = await post({"model": model, "tokens": prompt[-16:]}, "/detokenize")
    return next((mark for mark in thinking.MARKS if reply["prompt"].rstrip().endswith(mark)), "")


async def plain_tokens(post: Post, model: str, text: str) -> list[int]:
    return await tokenize(post, {"model": model, "prompt": text, "add_special_tokens": False})


async def with_answer(post: Post, setup: Json, answer: str, *, is_last: bool = False) -> list[int]:
    messages = [*SHORT_CHAT, {"role": "assistant", "content": answer}]
    if is_last:
        return await tokenize(post, setup | {"messages": messages, "add_generation_prompt": False})
    return await tokenize(post, setup | {"messages": messages + SHORT_CHAT})


async def _around_answer(post: Post, setup: Json, *, is_last: bool) -> tuple[list[int], list[int]]:
    one, other = [await with_answer(post, setup, text, is_last=is_last) for text in ("yes", "No")]
    end = len(one) - shared_length(reversed(one), reversed(other))
    return one[: shared_length(one, other)], one[end:]
