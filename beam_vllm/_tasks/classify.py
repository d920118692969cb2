"""A chat model's probability for each label.

The labels' tokens, each ended by the turn's end, form a trie. At a fork, the next token's
probabilities are read and normalised over that fork. The likeliest forks are read first, until
under 1% is left open.

A model that would begin with a sentence says little by its first token. So in a table job, labels
that hold too little of its probability are read again after "Answer:".
"""

import asyncio
import collections
import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from beam_vllm._core import LOG, NO_THINKING, ConfigError, EngineError, Json, RowFault, setting
from beam_vllm._tasks.chat import ConversationTask
from beam_vllm._tasks.chat_template import SHORT_CHAT, Frame, find_frame, with_answer
from beam_vllm._tasks.constraints import Constraint, read_choices
from beam_vllm._tasks.params import Params
from beam_vllm._tasks.results import Classification
from beam_vllm._tasks.task import Answer, PreparedRequest, encode, tokens_used
from beam_vllm._tasks.tokens import (
    MOST_IDS,
    NEXT_TOKEN,
    Post,
    next_logprobs,
    shared_length,
    tokenize,
)

_LEFT_OPEN = 0.01
_CUE, _ENOUGH_SHARE = "Answer:", 0.5
_LOW_SHARE, _ROWS_TO_JUDGE_BY = 0.2, 5
_MOST_CACHED_LABELS = 100_000
_FEW_LABELS = 16
_CHAT = "/v1/chat/completions"


class _Path(NamedTuple):
    label: int
    tokens: list[int]


class _Branch(NamedTuple):
    probability: float
    raw: float  # The same without normalising.
    depth: int
    paths: list[_Path]


class ClassifyTask(ConversationTask):
    name = "classify"
    route = "completions"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._frames: dict[bytes, Frame] = {}
        self._paths: dict[tuple[bytes, str], list[int]] = {}
        self._tokenizing = asyncio.Lock()
        self._shares: list[tuple[float, Json]] = []

    def check_defaults(self) -> None:
        values = {"choices": ["yes"], **self._defaults.values}
        self._prepare(self._plain_prompt("Hello"), replace(self._defaults, values=values))

    def _probe_prompt(self) -> Any:
        return "Hello"

    def _known_names(self) -> frozenset[str]:
        return self.own_names | {
            "choices",
            "chat_template_kwargs",
            "cache_salt",
            "priority",
            "user",
        }

    def _form(self, params: Params) -> Constraint | None:
        labels = params.values.get("choices")
        return None if labels is None else read_choices(labels)

    def _asked(self, params: Params) -> Json:
        asked = super()._asked(params)
        # A key would sort a mapping, and a saved reply lists its probabilities in the given order.
        if isinstance(labels := asked["params"].get("choices"), Mapping):
            asked["params"]["choices"] = list(labels.items())
        return asked

    def _prepare(self, prompt: list[Json], params: Params) -> PreparedRequest:
        fields = dict(params.values)
        if "choices" not in fields:
            raise ConfigError(
                f"There are no labels. Give {setting('choices')}, for all rows or for each."
            )
        labels = tuple(dict.fromkeys(read_choices(fields.pop("choices")).labels))
        for turn in prompt:
            if isinstance(turn.get("content"), list) and any(
                p.get("type") != "text" for p in turn["content"]
            ):
                raise ConfigError(
                    "Classify reads only text. For images, give the chat handler "
                    f"{setting('choices')}."
                )
        template_kwargs = NO_THINKING | fields.pop("chat_template_kwargs", {})
        base = self._body("", fields, params)
        chat = {"model": base["model"], "messages": prompt, "chat_template_kwargs": template_kwargs}
        variant = "cue" if self.table else ""
        return PreparedRequest(
            encode(chat), params.options, True, labels, fields=base, in_steps=True, variant=variant
        )

    async def _ask_in_steps(self, request: PreparedRequest, chat: Json, post: Post) -> bytes:
        frame, spelled = await self._label_tokens(post, chat, request.reading)
        base = {name: value for name, value in (request.fields or {}).items() if name != "prompt"}
        # Mistral's tokenizer refuses the switches.
        sent = chat if frame.needs_switches else {"messages": chat["messages"]}
        # The chat route renders the prompt, and gives its tokens for any later read.
        prompt = await tokenize(post, chat) + frame.lead if frame.lead else []
        reads = 0

        async def read(begun: list[int], ids: list[int]) -> dict[int, float]:
            if prompt:
                return await next_logprobs(post, base, prompt + begun, ids)
            fields = NEXT_TOKEN | {"logprobs": True, "logprob_token_ids": ids[:MOST_IDS]}
            reply = await post(base | sent | fields | {"return_token_ids": True}, _CHAT)
            prompt.extend(reply["prompt_token_ids"])
            tops = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            found = {top["token"]: top["logprob"] for top in tops}
            logprobs = {token: found[f"token_id:{token}"] for token in ids[:MOST_IDS]}
            return logprobs | (await read([], ids[MOST_IDS:]) if ids[MOST_IDS:] else {})

        async def split(branch: _Branch) -> list[_Branch]:
            nonlocal reads
            children = collections.defaultdict(list)
            for path in branch.paths:
                children[path.tokens[branch.depth]].append(path)
            logprobs = await read(branch.paths[0].tokens[: branch.depth], list(children))
            reads += 1
            most = max(logprobs.values())
            total = math.fsum(math.exp(logprob - most) for logprob in logprobs.values())
            return [
                _Branch(
                    branch.probability * math.exp(logprobs[token] - most) / total,
                    branch.raw * math.exp(logprobs[token]),
                    min(shared_length(own[0].tokens, path.tokens) for path in own),
                    own,
                )
                for token, own in children.items()
            ]

        async def explore(spelled: list[list[int]], depth: int) -> list[_Branch]:
            paths = [_Path(n, [*own, end]) for n, own in enumerate(spelled) for end in frame.ends]
            leaves: list[_Branch] = []
            forks: list[_Branch] = []
            due = [_Branch(1, 1, depth, paths)]
            while due:
                for children in await asyncio.gather(*map(split, due)):
                    for child in children:
                        (forks if _is_fork(child) else leaves).append(child)
                due = _take_due(forks, leaves)
            return leaves + forks

        branches = await explore(spelled, 0)
        if self.table and _share(branches) < _ENOUGH_SHARE:
            texts = [_CUE, *(f"{_CUE} {label}" for label in request.reading)]
            cue, *spelled = (await self._label_tokens(post, chat, texts))[1]
            cued = await explore(spelled, min(shared_length(cue, own) for own in spelled))
            branches = max(branches, cued, key=_share)
        probabilities = [0.0] * len(request.reading)
        for branch in branches:
            for label in (labels := {path.label for path in branch.paths}):
                probabilities[label] += branch.probability / len(labels)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": reads}
        share = _share(branches)
        await self._watch_share(share, base | {"prompt": prompt}, post)
        return encode({"probabilities": probabilities, "label_share": share, "usage": usage})

    def _read(self, request: PreparedRequest, reply: Json) -> Answer:
        probabilities = dict(zip(request.reading, reply["probabilities"], strict=True))
        best, tokens = max(probabilities, key=probabilities.__getitem__), tokens_used(reply)
        return Answer(Classification(best, probabilities, reply["label_share"], *tokens), *tokens)

    async def _watch_share(self, share: float, body: Json, post: Post) -> None:
        if len(self._shares) >= _ROWS_TO_JUDGE_BY:
            return
        self._shares.append((share, body))
        mean = sum(share for share, _ in self._shares) / _ROWS_TO_JUDGE_BY
        if len(self._shares) < _ROWS_TO_JUDGE_BY or mean >= _LOW_SHARE:
            return
        wanted, worst = "something else", min(self._shares, key=lambda row: row[0])[1]
        with contextlib.suppress(RowFault, EngineError):
            reply = await post(worst | {"max_tokens": 16, "temperature": 0}, None)
            wanted = f"{reply['choices'][0]['text']!r}, for one"
        LOG.warning(
            f"In the first rows the labels hold only {mean:.0%} of the model's probability, so "
            f"the confidence may mislead. It would rather write {wanted}. Ask for a label alone, "
            "or spell the labels as the model does."
        )

    async def _label_tokens(
        self, post: Post, chat: Json, texts: Sequence[str]
    ) -> tuple[Frame, list[list[int]]]:
        """A label is tokenized in its place in the template, which can change its first token."""
        setup = {**chat, "messages": SHORT_CHAT}
        key = encode(setup)

        async def tokens_of(text: str) -> list[int]:
            if (known := self._paths.get((key, text))) is not None:
                return known
            tokens = await with_answer(post, setup, text)
            end = len(tokens) - shared_length(reversed(tokens), reversed(frame.tail))
            if len(self._paths) > _MOST_CACHED_LABELS:
                self._paths.clear()
            own = self._paths[key, text] = tokens[shared_length(tokens, frame.head) : end]
            return own

        missing = [text for text in texts if (key, text) not in self._paths]
        # The first row does the work for all that share its labels.
        is_shared_work = key not in self._frames or len(missing) > _FEW_LABELS
        async with self._tokenizing if is_shared_work else contextlib.nullcontext():
            frame = self._frames[key] = self._frames.get(key) or await find_frame(post, setup)
            await asyncio.gather(*map(tokens_of, missing))
        return frame, [await tokens_of(text) for text in texts]


def _share(branches: list[_Branch]) -> float:
    return min(1.0, math.fsum(branch.raw for branch in branches))


def _is_fork(branch: _Branch) -> bool:
    has_several = any(path.label != branch.paths[0].label for path in branch.paths)
    return has_several and all(branch.depth < len(path.tokens) for path in branch.paths)


def _take_due(forks: list[_Branch], leaves: list[_Branch]) -> list[_Branch]:
    """Those that must be read next. A fork that could hold the winner is never left open."""
    forks.sort(key=lambda fork: fork.probability)
    best = max((leaf.probability for leaf in leaves), default=0)
    due = []
    while forks and forks[-1].probability >= _LEFT_OPEN:
        due.append(forks.pop())
    is_unsettled = forks and (
        sum(f.probability for f in forks) >= _LEFT_OPEN or forks[-1].probability > best
    )
    return due or ([forks.pop()] if is_unsettled else [])
