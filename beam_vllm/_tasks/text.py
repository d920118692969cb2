"""Generated text: what completions and chat share, and completions."""

import contextlib
import functools
import importlib
import math
import statistics
from typing import Any, ClassVar, NamedTuple

from beam_vllm._client import decode
from beam_vllm._core import (
    ConfigError,
    EngineError,
    Json,
    RowFault,
    describe,
    server_flag,
    setting,
)
from beam_vllm._tasks import constraints, prompts, thinking
from beam_vllm._tasks.confidence import confidences
from beam_vllm._tasks.grammars.compact import enforced
from beam_vllm._tasks.params import Params, positive_int
from beam_vllm._tasks.results import PlainCompletion
from beam_vllm._tasks.task import Answer, PreparedRequest, Task, encode, tokens_used
from beam_vllm._tasks.tokens import Post
from beam_vllm.engines import Command, Endpoint

# vLLM's beam search takes these without complaint, and drops them.
_NOT_IN_BEAM_SEARCH = frozenset(
    {"allowed_token_ids", "bad_words", "best_of", "frequency_penalty", "logit_bias", "min_p"}
    | {"min_tokens", "presence_penalty", "repetition_penalty", "stop", "stop_token_ids"}
    | {"structured_outputs", "top_k", "top_p"}
)
CUT_OFF = ("length", "repetition")
_SAMPLING = frozenset({"temperature", "top_p", "top_k", "min_p", "best_of", "use_beam_search"})
_COMPLETION_TOKENS, _TABLE_COMPLETION_TOKENS = 16, 256
# Every period up to 64 tokens has a multiple in this range, so a loop ends after 660 to 1,280
# tokens, and a table's rule or a row of zeros is too short to count.
LOOPS = {"min_pattern_size": 33, "max_pattern_size": 64, "min_count": 20}
_OWN_ENDING = frozenset(
    {"max_tokens", "min_tokens", "ignore_eos", "repetition_detection", "use_beam_search"}
)


class Reading(NamedTuple):
    """What a task needs to know about a request, beyond its body, to get and read its reply."""

    constraint: constraints.Constraint | None
    keep: int | None  # For best_of: how many of the samples.
    keep_logprobs: bool
    # Whether a chat model thinks before its answer. None leaves that to the server.
    thinks: bool | None = None


class SharedParts(NamedTuple):
    """The parts of a prepared request that its prompt has no bearing on."""

    fields: Json
    reading: Reading | None
    in_steps: bool
    variant: str


class TextTask(Task):
    own_names = Task.own_names | constraints.NAMES | {"best_of"}
    _least_logprobs: ClassVar[Any]
    _result_name: ClassVar[str]

    def get_ready_to_read(self) -> None:
        if not self.is_for_table:
            _result_type(self._result_name)

    def _prepare(self, prompt: Any, params: Params) -> PreparedRequest:
        shared = self._default_parts if params is self._defaults else self._shared_parts(params)
        fields, reading, in_steps, variant = shared
        body = self._body(prompt, fields, params)
        deterministic = body.get("temperature") == 0
        request = PreparedRequest(
            encode(body), params.options, deterministic, reading, "", fields, in_steps, variant
        )
        is_greedy_by_default = "temperature" in fields and "temperature" not in params.values
        request.may_have_samples = is_greedy_by_default and "greedy" not in variant
        return request

    @functools.cached_property
    def _default_parts(self) -> SharedParts:
        return self._shared_parts(self._defaults)

    def needs_trial(self, request: PreparedRequest) -> bool:
        # The engines that we know by name all give logprobs, or refuse to be asked for them.
        is_foreign = isinstance(self._engine, Endpoint | Command)
        has_form = request.reading and request.reading.constraint
        return bool(is_foreign and self.table and self.table.confidence and has_form)

    def passes_trial(self, reply: bytes) -> bool:
        choice = (decode(reply).get("choices") or [{}])[0]
        if not (choice.get("text") or (choice.get("message") or {}).get("content")):
            return False
        if not choice.get("logprobs"):
            raise EngineError(
                f"{setting('confidence')} needs logprobs, and the server's first reply has none, "
                f"so no other row was asked. Leave out {setting('confidence')} and "
                f"{setting('min_confidence')}, or use {setting('vote')}, which needs no logprobs."
            )
        return True

    def _shared_parts(self, params: Params) -> SharedParts:
        fields = dict(params.values)
        if params.constraint:
            fields["structured_outputs"] = params.constraint.structured_outputs()
        _check_beam_search(params.extra_body | fields)
        keep_logprobs = (fields | params.extra_body).get("logprobs", False) is not False
        changes = self._add_table_defaults(fields, params) if self.table else []
        if params.constraint:
            given, is_table = fields | params.extra_body, self.table is not None
            fields["structured_outputs"], is_compact = enforced(
                params.constraint, self._engine, self._settings, given, is_table=is_table
            )
            changes += ["compact"] * is_compact
        keep = self._sample_for_best_of(fields)
        wants_confidence = self.table and self.table.confidence and params.constraint
        if (keep or wants_confidence) and not keep_logprobs:
            fields["logprobs"] = self._least_logprobs
        reading = None
        if params.constraint or keep:
            reading = Reading(params.constraint, keep, keep_logprobs)
        return SharedParts(fields, reading, bool(_ignored_options(fields)), ",".join(changes))

    async def fetch(self, request: PreparedRequest, post: Post) -> bytes:
        # This is refused only when it is sent, so that a saved answer to it still resumes.
        raise RowFault(
            "invalid_request",
            f"vLLM ignores {_ignored_options(request.fields or {})} in a request's "
            f"structured_outputs. Remove that, and see {server_flag('structured-outputs-config')}.",
        )

    def _add_table_defaults(self, fields: Json, params: Params) -> list[str]:
        """Gives the names of those that may change the answer."""
        assert self.table
        given, changes = fields | params.extra_body, []
        is_label = params.constraint and params.constraint.labels
        is_sampled = given.keys() & _SAMPLING or given.get("n", 1) != 1
        may_think = self._may_think(given, params.constraint)
        if params.constraint and self.table.greedy and not is_sampled:
            if not may_think:  # Model makers warn that greedy thinking loops.
                fields["temperature"] = 0
            # Only saved labels bear this name, with or without thinking. If other forms had it,
            # the answers that were sampled for them would no longer resume.
            changes += ["greedy"] * bool(is_label)
        if "max_tokens" not in given and self.default_max_tokens:
            fields["max_tokens"] = self.default_max_tokens
            changes.append("max_tokens")
        can_loop = (may_think or not is_label) and not _OWN_ENDING & (given | fields).keys()
        if can_loop and self._engine.takes(self.route, "repetition_detection"):
            fields["repetition_detection"] = LOOPS
        return changes

    def _may_think(self, given: Json, constraint: constraints.Constraint | None) -> bool:
        """Whether the model may think before a constrained answer."""
        return False

    def _sample_for_best_of(self, fields: Json) -> int | None:
        if "best_of" not in fields:
            return None
        samples = positive_int("best_of", fields.pop("best_of"))
        keep = positive_int("n", fields.get("n", 1))
        if samples < keep:
            raise ConfigError(f"best_of ({samples}) must be at least n ({keep}).")
        if samples == keep:
            return None
        if fields.get("echo"):
            raise ConfigError("best_of cannot be combined with echo. Leave one of them out.")
        fields["n"] = samples
        return keep

    def _read(self, request: PreparedRequest, reply: Json) -> Answer:
        reading: Reading | None = request.reading
        if reading and reading.keep:
            reply["choices"] = self._best(reply["choices"], reading)
        choices = reply["choices"]
        if not choices:
            raise ValueError("it has no choices")
        for choice in choices:
            if isinstance((choice.get("message") or {}).get("content"), list):
                thinking.join_parts(choice["message"])
            self._check_ending(request, reply, choice)
        scored = dict(choices[0])
        # Also in a reply that a job with a confidence saved.
        if reading and not reading.keep_logprobs:
            for choice in choices:
                choice["logprobs"] = None
        inference = self._inference(reply)
        constraint = reading.constraint if reading else None
        for place in range(len(choices) if constraint else 1):
            try:
                value = self._checked(inference.choices[place], constraint)
            except RowFault as fault:
                fault.max_tokens = self._limit_reached(request, reply, choices[place])
                raise
            if constraint and place == 0:
                inference.parsed = value
        is_answer = not (scored.get("message") or {}).get("tool_calls")
        if constraint and self.table and self.table.confidence and is_answer:
            inference.confidence, inference.field_confidences = confidences(
                scored, inference.text, constraint
            )
        truncated = any(choice.get("finish_reason") == "length" for choice in choices)
        return Answer(inference, *tokens_used(reply), truncated)

    def _check_ending(self, request: PreparedRequest, reply: Json, choice: Json) -> None:
        message, reason = choice.get("message") or {}, choice.get("finish_reason")
        text = message.get("content") or choice.get("text") or ""
        if refusal := message.get("refusal"):
            raise RowFault("invalid_output", f"The model refused: {refusal}"[:2000], refusal)
        if reason == "content_filter":
            raise RowFault(
                "invalid_output", "The server's content filter stopped the answer.", text
            )
        if reason == "repetition" and (request.fields or {}).get("repetition_detection") == LOOPS:
            fault = RowFault(
                "invalid_output",
                "The model kept repeating itself, and was stopped. Try a "
                f"{setting('repetition_penalty')}, or set {setting('max_tokens')} to let it go on.",
                text or message.get("reasoning"),
            )
            fault.cut_off = True
            raise fault
        # A request for logprobs may want no text, and `_checked` deals with thinking.
        others = (message.get(name) for name in ("reasoning", "reasoning_content", "tool_calls"))
        if reason == "length" and not (
            text or any(others) or choice.get("logprobs") or choice.get("prompt_logprobs")
        ):
            fault = cut_off(reason, " before it began", text)
            fault.max_tokens = self._limit_reached(request, reply, choice)
            raise fault

    def _limit_reached(self, request: PreparedRequest, reply: Json, choice: Json) -> int | None:
        limit = (request.fields or {}).get("max_tokens", self.default_max_tokens)
        is_cut_off = choice.get("finish_reason") == "length"
        # With fewer tokens than that, the context was what ran out.
        is_reached = limit and (not reply.get("usage") or tokens_used(reply)[1] >= limit)
        return limit if is_cut_off and is_reached else None

    def _best(self, choices: list[Json], reading: Reading) -> list[Json]:
        best = sorted(choices, key=self._mean_logprob, reverse=True)[: reading.keep]
        for index, choice in enumerate(best):
            choice["index"] = index
        return best

    def _mean_logprob(self, choice: Json) -> float:
        if (logprobs := choice.get("logprobs")) is None:
            raise RowFault("server_error", "best_of needs logprobs, and the server sent none.")
        values = logprobs.get("token_logprobs") or [
            token["logprob"] for token in logprobs.get("content") or ()
        ]
        return statistics.fmean(values) if values else -math.inf

    def _inference(self, reply: Json) -> Any:
        is_chat = self.route == "chat/completions"
        plain = self.is_for_table and PlainCompletion.from_reply(reply, is_chat=is_chat)
        return plain or _result_type(self._result_name).from_reply(reply)

    def _checked(self, choice: Any, constraint: constraints.Constraint | None) -> Any:
        """The choice's parsed value. Raises RowFault if it holds no valid answer."""
        raise NotImplementedError


@functools.cache
def _result_type(name: str) -> Any:
    return getattr(importlib.import_module("beam_vllm._tasks.completions"), name)


def _check_beam_search(fields: Json) -> None:
    if not fields.get("use_beam_search"):
        if fields.get("length_penalty", 1) != 1:
            raise ConfigError("length_penalty has no effect without use_beam_search=True.")
    elif dropped := sorted(fields.keys() & _NOT_IN_BEAM_SEARCH):
        raise ConfigError(
            f"Beam search would ignore {dropped}. Leave them out, or set them to None for this row."
        )


def _ignored_options(fields: Json) -> str:
    options = fields.get("structured_outputs", {})
    return " and ".join(name for name in sorted(constraints.OPTIONS) if options.get(name))


def cut_off(reason: str, when: str, raw: str) -> RowFault:
    message = f'The answer was cut off{when} (finish_reason "{reason}").'
    fault = RowFault("invalid_output", f"{message} Raise {setting('max_tokens')}.", raw)
    fault.cut_off = True
    return fault


def validated(constraint: constraints.Constraint, choice: Any, text: str) -> Any:
    if choice.finish_reason in CUT_OFF:
        raise cut_off(choice.finish_reason, "", text)
    try:
        return constraint.parse(text)
    except Exception as error:  # A model's own validators may raise anything.
        message = f"The answer does not fit its constraint: {describe(error)}"
        raise RowFault("invalid_output", message[:2000], text) from None


class CompletionsTask(TextTask):
    name = "completions"
    route = "completions"
    _least_logprobs = 1
    _result_name = "Completion"

    @functools.cached_property
    def default_max_tokens(self) -> int:  # type: ignore[override]
        if self.table:
            with contextlib.suppress(ConfigError):  # An engine may be built for shorter answers.
                self._body("Hello", {"max_tokens": _TABLE_COMPLETION_TOKENS}, Params())
                return _TABLE_COMPLETION_TOKENS
        return _COMPLETION_TOKENS

    def _plain_prompt(self, prompt: Any) -> Any:
        return prompts.text_or_tokens(prompt)

    def _inference(self, reply: Json) -> Any:
        for choice in reply["choices"]:
            choice["text"] = choice["text"] or ""  # Beam search can leave a choice without one.
        return super()._inference(reply)

    def _checked(self, choice: Any, constraint: constraints.Constraint | None) -> Any:
        return constraint and validated(constraint, choice, choice.text)
