"""Ready-made steps for a program: asking again, and voting. Both use nothing but `ask`."""

import asyncio
import collections
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from beam_vllm._core import Request, changed, jsonable, spell
from beam_vllm._steps import SAMPLE, CallError
from beam_vllm._tasks import positive_int

__all__ = ["reask", "vote"]

_Ask = Callable[[Any], Awaitable[Any]]


async def reask(ask: _Ask, request: Any, times: int = 2) -> Any:
    """Asks, and after an invalid answer shows the model its error and asks again.

    An answer that `max_tokens` cut off is asked for with twice that limit instead. After `times`
    more tries, the last `RowError` is raised.

    Example:
        answer = await reask(ask, Request(row["text"], schema=Invoice))
    """
    for _ in range(times and positive_int("times", times)):
        try:
            return await ask(request)
        except CallError as error:
            fault = error.fault
            if fault.max_tokens:
                request = changed(request, max_tokens=2 * fault.max_tokens)
            elif fault.kind != "invalid_output" or fault.cut_off:
                raise
            else:
                request = _with_correction(request, error)
    return await ask(request)


def _with_correction(request: Any, error: CallError) -> Request:
    request, answer = changed(request), error.fault.raw or ""
    prompt = request.prompt
    correction = f"That was not accepted. {spell(error.fault.message)}\nGive a corrected answer."
    if error.is_chat:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        request.prompt = [
            *turns,
            {"role": "assistant", "content": answer},
            {"role": "user", "content": correction},
        ]
    elif isinstance(prompt, str):
        request.prompt = f"{prompt}{answer}\n\n{correction}\n"
    return request


@dataclass(frozen=True)
class Vote:
    """The commonest answer. `answer` is the first sample that gave it."""

    answer: Any
    confidence: float  # Its share of all the samples that were drawn.
    value: Any = None  # What the samples agreed on: the `key` of the answer.

    @property
    def text(self) -> str:
        return str(self.answer.text)

    @property
    def parsed(self) -> Any:
        return self.answer.parsed

    @property
    def reasoning(self) -> str | None:
        return getattr(self.answer, "reasoning", None)


async def vote(
    ask: _Ask, request: Any, samples: int = 5, key: Callable[[Any], Any] | None = None
) -> Vote:
    """Returns the commonest answer of up to `samples`, with `.text`, `.parsed` and `.confidence`.

    It stops as soon as the winner cannot change. An invalid answer abstains, and so does one whose
    `key` is None. `key` takes what `ask` gave; by default, answers agree if their parsed values or
    their trimmed texts do. Of tied answers, the one whose key sorts first as JSON wins.

    Example:
        winner = await vote(ask, Request(row["text"], choices=["yes", "no"]))
    """
    left = positive_int("samples", samples)

    async def sample(number: int) -> Any:
        SAMPLE.set(number)  # Each sample is a task, with a context of its own.
        try:
            return await ask(request)
        except CallError as error:
            if error.fault.kind != "invalid_output":
                raise
            return error

    ballots: dict[str, list[Any]] = collections.defaultdict(list)
    invalid = None
    while count := _samples_needed([len(same) for same in ballots.values()], left):
        numbers = range(samples - left, samples - left + count)
        left -= count
        for answer in await asyncio.gather(*map(sample, numbers)):
            if isinstance(answer, CallError):
                invalid = answer
            elif (ballot := (key or _default_key)(answer)) is not None:
                ballots[json.dumps(jsonable(ballot), sort_keys=True)].append(answer)
    if not ballots:
        raise invalid or ValueError(f"None of {samples} samples has a value to vote on.")
    winner = min(ballots, key=lambda ballot: (-len(ballots[ballot]), ballot))
    return Vote(ballots[winner][0], len(ballots[winner]) / (samples - left), json.loads(winner))


def _default_key(answer: Any) -> Any:
    return answer.text.strip() if answer.parsed is None else answer.parsed


def _samples_needed(votes: list[int], left: int) -> int:
    """The fewest that could decide the vote, which can all be asked at once. 0 if it is decided."""
    first, second, *_ = [*sorted(votes, reverse=True), 0, 0]
    return min(left, max(0, (second + left - first) // 2 + 1))
