"""Chat, and what other tasks share with it because their prompt is a conversation."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any

import httpx2

from beam_vllm._client import decode
from beam_vllm._core import LOG, NO_THINKING, EngineError, Json, RowFault, set_to, setting
from beam_vllm._server import Address
from beam_vllm._tasks import constraints, continuation, prompts, refusals, thinking
from beam_vllm._tasks.chat_template import QUESTION, Frame, find_frame, opened_by
from beam_vllm._tasks.params import Params
from beam_vllm._tasks.task import Post, PreparedRequest, Task, encode, tokenize
from beam_vllm._tasks.text import CUT_OFF, Plan, TextTask, cut_off, validated
from beam_vllm.engines import Engine, Settings

_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort")
_OUR_SWITCHES = b',"chat_template_kwargs":' + encode(NO_THINKING)
_UNKNOWN_FRAME = Frame([], [], [], needs_switches=True, lead=[])
_MOST_FRAMES = 1000


class ConversationTask(Task):
    """The base of the tasks whose prompt is a conversation."""

    _has_dropped_a_turn = False

    def __init__(self, *args: Any, system_prompt: str | None) -> None:
        super().__init__(*args)
        domains = self._settings.media_domains
        self._reader = prompts.MessageReader(system_prompt, domains, self._engine.require)
        self._changes: list[refusals.Change] = []

    def adapt(self, payload: bytes, refusal: RowFault | None = None) -> bytes:
        if not (refusal or self._changes):
            return payload
        body = decode(payload)
        change = refusals.change_for(refusal.raw or "", body) if refusal else None
        if change and change not in self._changes:
            self._changes.append(change)
        for change in self._changes:
            change(body)
        return payload if body == decode(payload) else encode(body)

    async def fetch(self, request: PreparedRequest, post: Post) -> bytes:
        payload = self.adapt(request.payload)
        try:
            return await self._ask_in_steps(request, decode(payload), post)
        except RowFault as fault:
            if (other := self.adapt(payload, fault)) == payload:
                raise
            return await self._ask_in_steps(request, decode(other), post)

    async def _ask_in_steps(self, request: PreparedRequest, chat: Json, post: Post) -> bytes:
        raise NotImplementedError

    @classmethod
    def check_server(cls, engine: Engine, settings: Settings, address: Address) -> None:
        # A model without a template starts well, and would then refuse every row.
        has_own = settings.chat_template is not None or "chat-template" in settings.flags
        if has_own or not engine.takes("chat/completions", "chat_template"):
            return
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        try:
            with address.http(timeout=30) as http:
                reply = http.post(f"{address.origin}/tokenize", json=body)
        except httpx2.TransportError:
            return  # The client deals with an engine in trouble.
        if reply.status_code == 400 and "chat template" in reply.text:
            raise EngineError(
                f"{settings.model} has no chat template. Give it one with "
                f"{setting('chat_template_path')}, choose an instruction-tuned model, or use "
                f"{set_to('task', 'completions')}."
            )

    def _plain_prompt(self, prompt: Any) -> Any:
        return self._reader.messages(prompt)

    def _question_in(self, prompt: Any, params: Params) -> Any:
        """A data set's conversations end with the answer, and the model would write another."""
        if len(prompt) < 2 or prompt[-1]["role"] != "assistant":
            return prompt
        given = params.values | params.extra_body
        if given.get("continue_final_message") or not given.get("add_generation_prompt", 1):
            return prompt
        if not self._has_dropped_a_turn:
            self._has_dropped_a_turn = True
            LOG.warning(
                "Where a conversation ends with the assistant's turn, that turn is left out, and "
                "the model answers in its place."
            )
        return prompt[:-1]


class ChatTask(ConversationTask, TextTask):
    name = "chat"
    route = "chat/completions"
    _least_logprobs = True
    _result_name = "ChatCompletion"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._openings: dict[bytes, asyncio.Future[str | None]] = {}
        self._frames: dict[bytes, Frame] = {}
        self._flags = {**self._added_flags, **self._settings.flags}
        self._has_parser = "reasoning-parser" in self._flags
        self._ignores_switches = False

    def _may_think(self, given: Json, constraint: constraints.Constraint | None) -> bool:
        if constraint and _describes_thinking(constraint):
            return True
        wanted = thinking.is_wanted(given, self._flags)
        return self._has_parser if wanted is None else wanted

    def _plan(self, params: Params) -> Plan:
        plan = super()._plan(params)
        fields, given = plan.fields, plan.fields | params.extra_body
        wanted = thinking.is_wanted(given, self._flags)
        # Some models that think on request mark it with special tokens, which vLLM would drop.
        if wanted and self._engine.takes(self.route, "skip_special_tokens"):
            fields.setdefault("skip_special_tokens", False)
        if not (plan.reading and (constraint := plan.reading.constraint)):
            return plan
        # A constraint applies from the first token, which a thinking model does not mean as its
        # answer. The user may have provided for that, with a parser or in the constraint itself.
        if self._has_parser or _describes_thinking(constraint) or _is_continued(given):
            return plan
        if wanted is None and self._engine.takes(self.route, "chat_template_kwargs"):
            fields["chat_template_kwargs"] = NO_THINKING | (given.get("chat_template_kwargs") or {})
        return plan._replace(reading=plan.reading._replace(thinks=bool(wanted)))

    def _body(self, prompt: Any, fields: Json, params: Params) -> Json:
        body = super()._body(prompt, fields, params)
        if "chat_template_kwargs" in fields.keys() & params.extra_body.keys():
            body["chat_template_kwargs"] = fields["chat_template_kwargs"] | (
                body["chat_template_kwargs"] or {}
            )
        return body

    def has_pages(self, request: PreparedRequest) -> bool:
        return prompts.has_pages(request.payload)

    def rendered(self, request: PreparedRequest) -> PreparedRequest:
        if not self.has_pages(request):
            return request
        prompts.with_pages((body := decode(request.payload))["messages"])
        return replace(request, payload=encode(body))

    def needs_probe(self, request: PreparedRequest) -> bool:
        return _thinks(request) is False and self._frame(request) is None

    async def probe(self, request: PreparedRequest, post: Post) -> None:
        """Finds out whether the template has a switch for thinking, and whether it obeys it."""
        sent = decode(request.payload)
        bare = {"model": sent["model"], "messages": QUESTION}
        setup = bare | {name: sent[name] for name in _TEMPLATE_FIELDS[:2] if name in sent}
        frame = _UNKNOWN_FRAME
        for body in (setup, bare):  # Mistral's tokenizer refuses the first.
            try:
                frame = await find_frame(post, body)
                break
            except RowFault as fault:
                if "Mistral" not in (fault.raw or ""):
                    break
            except (EngineError, LookupError, TypeError):  # The server has no /tokenize after all.
                break
        self._ignores_switches |= not frame.needs_switches and "chat_template" not in sent
        if len(self._frames) > _MOST_FRAMES:
            self._frames.clear()
        self._frames[_template_key(request)] = frame

    def _frame(self, request: PreparedRequest) -> Frame | None:
        if not self._engine.has_tokenizer:
            return _UNKNOWN_FRAME
        return self._frames.get(_template_key(request))

    def adapt(self, payload: bytes, refusal: RowFault | None = None) -> bytes:
        if self._ignores_switches:  # They would do nothing, and Mistral's tokenizer refuses them.
            payload = payload.replace(_OUR_SWITCHES, b"", 1)
        return super().adapt(payload, refusal)

    def is_in_steps(self, request: PreparedRequest) -> bool:
        if request.in_steps or (thinks := _thinks(request)) is None:
            return request.in_steps
        if thinks:
            return self._engine.has_tokenizer
        return bool((self._frame(request) or _UNKNOWN_FRAME).lead)

    async def _ask_in_steps(self, request: PreparedRequest, chat: Json, post: Post) -> bytes:
        if request.in_steps:
            return await TextTask.fetch(self, request, post)
        if _thinks(request):
            opened = await self._opening(request, post) or ""
            return encode(await continuation.answer_after_thinking(post, chat, opened))
        if self.needs_probe(request):
            await self.probe(request, post)
        lead = (self._frame(request) or _UNKNOWN_FRAME).lead
        return encode(await continuation.answer_after_lead(post, chat, lead))

    def is_unclear(self, request: PreparedRequest, reply: bytes) -> bool:
        is_ours_to_split = self._engine.has_tokenizer and not self._has_parser
        return is_ours_to_split and bool(thinking.DOUBT.search(reply))

    async def clarify(self, request: PreparedRequest, reply: bytes, post: Post) -> bytes:
        """The template decides if a closing mark is a quotation, and a cut-off text an answer."""
        constraint = request.reading and request.reading.constraint
        opened = await self._opening(request, post)
        if opened is None or (opened and constraint and constraint.kind not in ("json", "choice")):
            return reply
        decoded = decode(reply)
        for choice in decoded["choices"]:
            # With no reasoning parser, a constraint leaves no room to think.
            thinking.write_down(choice, "" if constraint else opened)
        return encode(decoded)

    async def _opening(self, request: PreparedRequest, post: Post) -> str | None:
        """The mark with which the template opens the model's thinking, or "". None if unknown."""

        async def ask() -> str | None:
            body = self._tokenizer_body(request)
            if effort := fields.get("reasoning_effort"):  # The chat route does the same.
                implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
                body["chat_template_kwargs"] = implied | body.get("chat_template_kwargs", {})
            try:
                return await opened_by(post, body["model"], await tokenize(post, body))
            except (RowFault, EngineError, LookupError, TypeError):
                self._openings.pop(key, None)
                return None

        fields, key = request.fields or {}, _template_key(request)
        if _is_continued(fields):
            return await ask()  # The row's own text ends the prompt.
        if key not in self._openings:
            self._openings[key] = asyncio.ensure_future(ask())
        return await self._openings[key]

    def _checked(self, choice: Any, constraint: constraints.Constraint | None) -> Any:
        message = choice.message
        if message.tool_calls:  # The constraint is for the answer that follows the call.
            with contextlib.suppress(RowFault):
                return constraint and validated(constraint, choice, message.content or "")
            return None
        reasoning, text = thinking.split_reasoning(message)
        if reasoning and not text.strip():
            if choice.finish_reason in CUT_OFF:
                raise cut_off(
                    choice.finish_reason, " while the model was still thinking", reasoning
                )
            raise RowFault("invalid_output", "The model thought, but gave no answer.", reasoning)
        if constraint and constraint.kind == "regex" and _describes_thinking(constraint):
            validated(constraint, choice, message.content or "")
            return text
        return constraint and validated(constraint, choice, text)


def _thinks(request: PreparedRequest) -> bool | None:
    return request.reading.thinks if request.reading else None


def _template_key(request: PreparedRequest) -> bytes:
    """Requests with equal keys have their prompts ended alike by the template."""
    return encode([(request.fields or {}).get(name) for name in _TEMPLATE_FIELDS])


def _is_continued(fields: Json) -> bool:
    return (
        bool(fields.get("continue_final_message")) or fields.get("add_generation_prompt") is False
    )


def _describes_thinking(constraint: constraints.Constraint) -> bool:
    return constraint.kind not in ("json", "choice") and "think>" in str(constraint.value)
