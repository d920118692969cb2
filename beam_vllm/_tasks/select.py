"""Ranking choices by their likelihood after a prompt."""

import asyncio
import collections
import contextlib
import math
import re
from dataclasses import replace
from typing import Any

import httpx2

from beam_vllm._client import decode
from beam_vllm._core import ConfigError, EngineError, Json, RowFault, brief, setting
from beam_vllm._server import Address
from beam_vllm._tasks.constraints import read_choices
from beam_vllm._tasks.params import Params
from beam_vllm._tasks.results import Selection
from beam_vllm._tasks.task import Answer, PreparedRequest, Task, encode, tokens_used
from beam_vllm._tasks.tokens import Post, next_logprobs, shared_length, tokenize
from beam_vllm.engines import Engine, Settings

_SCORING = {"echo": True, "logprobs": 0, "max_tokens": 0, "temperature": 0}
# Unlike their texts, ids tell apart the tokens that hold part of a character.
_EXACT_TOKENS = "return_tokens_as_token_ids"
_LONG_PROMPT_CHARS = 300
_LEAST_TOKENS_OF_A_READ = 64  # What a request costs the engine, however much is cached.
_BLOCK_SIZE = re.compile(r'cache_config_info\{(?:.*,)?block_size="(\d+)"')
_block_sizes: dict[str, int] = {}  # By model.


class SelectTask(Task):
    """One request scores the prompt alone, and the prompt joined to each choice.

    A choice's tokens start where the joined text's tokens first differ from the prompt's. So a
    token that merges across the border, as " " and "Paris" do, counts as the choice's.

    Scoring a prompt skips the engine's cache. So after a long prompt, where it is cheaper, the
    choices' tokens are read one place at a time from the cached prompt instead.
    """

    name = "select"
    route = "completions"

    def __init__(self, *args: Any, score: str) -> None:
        super().__init__(*args)
        self._mean = score == "mean"

    @classmethod
    def check_server(cls, engine: Engine, settings: Settings, address: Address) -> None:
        if engine.reads_from_cache(settings):
            with contextlib.suppress(httpx2.TransportError), address.http(timeout=30) as http:
                if found := _BLOCK_SIZE.search(http.get(f"{address.origin}/metrics").text):
                    _block_sizes[settings.model] = int(found[1])

    def check_defaults(self) -> None:
        values = {"choices": ["yes"], **self._defaults.values}
        self._prepare(self._probe_prompt(), replace(self._defaults, values=values))

    def _known_names(self) -> frozenset[str]:
        return self.own_names | {"choices", "add_special_tokens", "cache_salt", "priority", "user"}

    def _plain_prompt(self, prompt: Any) -> str:
        if not isinstance(prompt, str) or not prompt:
            raise ConfigError(f"A prompt to select after must be text, not {brief(prompt)}.")
        return prompt

    def _prepare(self, prompt: str, params: Params) -> PreparedRequest:
        fields = params.values | _SCORING
        if "choices" not in fields:
            raise ConfigError(
                f"There is nothing to select from. Give {setting('choices')}, for all rows or for "
                "each."
            )
        if (form := read_choices(fields.pop("choices"))).described:
            raise ConfigError(
                f"Select adds nothing to a prompt, so {setting('choices')} can have no "
                "descriptions. Put them in the prompt, or use classify."
            )
        choices = form.labels
        if self._engine.takes(self.route, _EXACT_TOKENS):
            fields[_EXACT_TOKENS] = True
        body = self._body([prompt, *(prompt + choice for choice in choices)], fields, params)
        in_steps = len(prompt) >= _LONG_PROMPT_CHARS and self._engine.reads_from_cache(
            self._settings
        )
        return PreparedRequest(
            encode(body), params.options, True, choices, fields=fields, in_steps=in_steps
        )

    async def fetch(self, request: PreparedRequest, post: Post) -> bytes:
        body = decode(request.payload)
        try:
            reply = await self._read_from_cache(body, post)
        except (RowFault, EngineError, LookupError, TypeError):  # An older server, for one.
            reply = None
        return encode(reply or await post(body, None))

    async def _read_from_cache(self, body: Json, post: Post) -> Json | None:
        """The reply to `body`, from just before the choices on. None if that is no cheaper."""
        base = {name: body[name] for name in body.keys() - _SCORING.keys() - {"prompt"}}
        counting = {name: base[name] for name in base.keys() & {"model", "add_special_tokens"}}
        prompt, *joined = await asyncio.gather(
            *(tokenize(post, counting | {"prompt": text}) for text in body["prompt"])
        )
        borders = [shared_length(prompt, tokens) for tokens in joined]
        start = min(borders) - 1
        wanted = collections.defaultdict(set)  # The next tokens, by those since `start`.
        for tokens, border in zip(joined, borders, strict=True):
            for place in range(border, len(tokens)):
                wanted[tuple(tokens[start:place])].add(tokens[place])
        # The cache holds whole blocks, so each read computes the prompt's last part again.
        price = max(_LEAST_TOKENS_OF_A_READ, start % _block_sizes.get(self._settings.model, 1))
        if start < 0 or not 0 < len(wanted) * price < len(joined) * len(prompt):
            return None

        async def read(since: tuple[int, ...]) -> dict[int, float]:
            return await next_logprobs(post, base, [*prompt[:start], *since], sorted(wanted[since]))

        first, *others = wanted
        found = dict(
            zip(wanted, [await read(first), *await asyncio.gather(*map(read, others))], strict=True)
        )

        def scored(tokens: list[int]) -> Json:
            places = range(start, len(tokens))
            logprobs = [found.get(tuple(tokens[start:p]), {}).get(tokens[p]) for p in places]
            return {"tokens": tokens[start:], "token_logprobs": logprobs}

        return {
            "choices": [
                {"index": n, "logprobs": scored(t)} for n, t in enumerate([prompt, *joined])
            ],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(wanted)},
        }

    def _tokenizer_body(self, request: PreparedRequest) -> Json:
        body = super()._tokenizer_body(request)
        return body | {"prompt": max(body["prompt"], key=len)}

    def _read(self, request: PreparedRequest, reply: Json) -> Answer:
        context, *joined = sorted(reply["choices"], key=lambda scored: scored["index"])
        choices = request.reading
        scores = [
            self._score(context, scored, choice)
            for scored, choice in zip(joined, choices, strict=True)
        ]
        best = scores.index(max(scores))
        weights = {
            choice: math.exp(score - scores[best])
            for choice, score in zip(choices, scores, strict=True)
        }
        total, tokens = math.fsum(weights.values()), tokens_used(reply)
        probabilities = {choice: weight / total for choice, weight in weights.items()}
        return Answer(Selection(best, choices[best], scores, probabilities, *tokens), *tokens)

    def _score(self, context: Json, joined: Json, choice: str) -> float:
        before, after = context.get("logprobs") or {}, joined.get("logprobs") or {}
        if not before.get("tokens") or not after.get("tokens"):
            raise RowFault("server_error", "The server sent no logprobs for the prompt's tokens.")
        border = shared_length(before["tokens"], after["tokens"])
        if border == 0 or border == len(after["tokens"]):
            raise RowFault(
                "invalid_request",
                f"The choice {choice!r} cannot be scored: it adds no token, or merges with the "
                "prompt's first one. Use a longer prompt, or start the choice with a space.",
            )
        own = (after.get("token_logprobs") or [])[border:]
        if len(own) != len(after["tokens"]) - border or any(
            v is None or math.isnan(v) for v in own
        ):
            raise RowFault("server_error", f"The server left out logprobs of {choice!r}.")
        return math.fsum(own) / (len(own) if self._mean else 1)
