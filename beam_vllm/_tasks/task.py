"""What all tasks share: from a row's request to an HTTP body, and from a reply to an answer."""

import functools
import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import orjson

from beam_vllm._client import Caller, Options, decode
from beam_vllm._core import (
    FIELDS,
    PROMPT_FIELD,
    ConfigError,
    EngineError,
    Json,
    Request,
    Route,
    RowFault,
    describe,
    did_you_mean,
    must_be,
    set_to,
    setting,
)
from beam_vllm._server import Address
from beam_vllm._tasks import control_tokens
from beam_vllm._tasks.constraints import Constraint, answer_schema
from beam_vllm._tasks.forms import with_form
from beam_vllm._tasks.params import Params
from beam_vllm._tasks.tokens import Post, single_tokens, tokenizer_body
from beam_vllm.engines import Engine, Settings

# Left out of checkpoint keys: see docs/inside/checkpoints.md before changing this.
_BOOKKEEPING = frozenset({"cache_salt", "priority", "request_id", "session_id", "user"})
# The standard library's spelling of JSON stays the same from version to version.
_STABLE_JSON = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)
_MOST_TAGS = 100_000


@dataclass(slots=True)
class PreparedRequest:
    """A request that has been checked, and translated for its engine."""

    payload: bytes
    options: Options
    deterministic: bool  # Asking again would give the same answer.
    reading: Any = None  # What the task needs to know to read the reply.
    key: str = ""  # What a checkpoint knows it by.
    fields: Json | None = None  # Its settings, in vLLM's dialect.
    in_steps: bool = False  # It takes several HTTP requests, which the task's `fetch` makes.
    variant: str = ""  # Names what `TableOptions` changed. A saved reply fits only its own variant.
    owner: str = ""  # Which of several equal rows a sampled reply is saved for.
    # It is greedy, but its key and variant are also those of the same request when that is sampled.
    may_have_samples: bool = False


class TableOptions(NamedTuple):
    """What a table job adds to a request that has a form. None of it enters checkpoint keys."""

    show_form: bool = True
    confidence: bool = False
    greedy: bool = True  # Temperature 0, unless the request has sampling settings of its own.
    add_prefix: bool = False  # Whether a text to embed gets the prefix that the model's files name.
    shares_text: bool = False  # Other questions may be asked about the same text.
    has_question: bool = False  # The prompt ends with a question of its own about that text.


@dataclass
class ServerFacts:
    """What a running server has shown about itself. The tasks of one loaded model share it."""

    has_tokenizer: bool
    is_token: dict[str, bool] = field(default_factory=dict)  # For each tag that a cell has held.
    chat_setups: dict[bytes, Any] = field(default_factory=dict)
    changes: list[Callable[[Json], None]] = field(default_factory=list)  # After its refusals.


class Answer(NamedTuple):
    inference: Any
    prompt_tokens: int = 0
    completion_tokens: int = 0
    truncated: bool = False


class Length(NamedTuple):
    """In tokens."""

    prompt: int
    context: int


class Task:
    name: ClassVar[str]  # Also the engine feature that it needs.
    route: ClassVar[Route]
    own_names: ClassVar[frozenset[str]] = frozenset({"adapter"})  # Beside the route's fields.
    table: TableOptions | None = None  # None sends each request as it is given.
    default_max_tokens: int | None = None  # The limit of a request that sets none.
    is_for_table = False  # Its results only become columns, so no user's code sees their type.

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        inference_args: Mapping[str, Any] | None,
        request_timeout: float | None,
    ) -> None:
        if not isinstance(inference_args, Mapping | None):
            raise must_be("inference_args", "a dict", inference_args)
        self._engine, self._settings = engine, settings
        self._model = engine.served_name(settings)
        self.facts = ServerFacts(engine.has_tokenizer)
        self._can_check_tags = True
        self._known = self._known_names()
        defaults = Params(options=Options(timeout=request_timeout))
        self._defaults = defaults.overridden(inference_args or {}, self._known)
        self._added_flags = engine.added_answer_flags(settings)
        self.key_suffix = "-" + digest(self._added_flags)[:8] if self._added_flags else ""

    @classmethod
    def check_server(cls, engine: Engine, settings: Settings, address: Address) -> None:
        """Raises EngineError if a running server could answer no row."""

    def check_defaults(self) -> None:
        """Raises ConfigError if `inference_args` would fail every row."""
        self._prepare(self._probe_prompt(), self._defaults)
        if self.table and self.table.confidence and not self._defaults.constraint:
            raise ConfigError(
                f"{setting('confidence')} needs an answer with a form. Give {setting('choices')}, "
                f"{setting('schema')} or {setting('regex')}."
            )

    def is_deterministic(self) -> bool:
        """Whether a row with no settings of its own always gets the same answer."""
        if "temperature" not in self._known:
            return True
        return self._prepare(self._probe_prompt(), self._defaults).deterministic

    def caller(self, since: float) -> Caller:
        body = {"model": self._model, PROMPT_FIELD[self.route]: self._probe_prompt()}
        if "max_tokens" in FIELDS[self.route]:
            body["max_tokens"] = 1
        probe = encode(self._engine.translate(self.route, body))
        return Caller(self.route, probe, since)

    def prepare(
        self, request: Any, *, keyed: bool = False, cell_tags: Collection[str] = ()
    ) -> tuple[PreparedRequest, Any]:
        """Also gives the prompt as it is sent. Raises RowFault, whatever is wrong with the row.

        `cell_tags` are those of a program's row, which must stay text in a conversation.
        """
        try:
            params = self._defaults
            if isinstance(request, Request):
                params = self._params_of(request)
                request = request.prompt
            prompt = self._plain_prompt(request)
            if cell_tags and isinstance(prompt[0], dict):
                prompt = [control_tokens.marked_turn(turn, cell_tags) for turn in prompt]
            shown = prompt
            if self.table:
                shown = self._question_in(prompt, params)
            form = self._form(params)
            # Descriptions serve only to be shown, so a handler shows them too.
            if form and (self.table.show_form if self.table else form.described):
                is_shared = form == self._form(self._defaults)
                table = self.table or TableOptions()
                shown = with_form(
                    shown,
                    form,
                    is_shared=is_shared,
                    shares_text=table.shares_text,
                    has_question=table.has_question,
                )
            prepared = self._prepare(shown, params)
            if shown is not prompt:
                prepared.variant = f"form,{prepared.variant}".rstrip(",")
            if keyed:
                prepared.key = self._key(prompt, params)
        except Exception as error:
            raise RowFault("invalid_request", describe(error)) from None
        return prepared, shown

    def has_pages(self, request: PreparedRequest) -> bool:
        """Whether it must go through `rendered` before it is sent."""
        return False

    def rendered(self, request: PreparedRequest) -> PreparedRequest:
        """The request with pictures of the pages that it names. Raises RowFault."""
        return request

    def lone_payload(self, request: PreparedRequest) -> bytes:
        """The body that asks for this request and no other."""
        return request.payload

    def adapt(self, payload: bytes, refusal: RowFault | None = None) -> bytes:
        """The body as this server takes it, by what it has refused so far."""
        return payload

    def needs_probe(self, request: PreparedRequest) -> bool:
        """Whether `probe` must ask the server something before this request can be sent."""
        return bool(self._new_tags(request))

    async def probe(self, request: PreparedRequest, post: Post) -> None:
        if not (tags := self._new_tags(request)):
            return
        if len(self.facts.is_token) > _MOST_TAGS:
            self.facts.is_token.clear()
            tags = self._new_tags(request)
        try:
            tokens = await single_tokens(post, self._model, tags)
            self.facts.is_token.update({tag: tag in tokens for tag in tags})
        except (RowFault, EngineError):  # The server has no /tokenize after all.
            self._can_check_tags = False

    def as_sent(self, request: PreparedRequest) -> PreparedRequest:
        """Returns the request with what `probe` has found, or itself if that changes nothing."""
        if not control_tokens.has_marks(request.payload):
            return request
        payload = control_tokens.broken_up(request.payload, self.facts.is_token.get)
        return replace(request, payload=payload)

    def needs_trial(self, request: PreparedRequest) -> bool:
        """Whether a first reply must satisfy `passes_trial` before more are paid for."""
        return False

    def passes_trial(self, reply: bytes) -> bool:
        """False if the reply shows nothing. Raises EngineError if the server ignored a field."""
        return True

    def is_in_steps(self, request: PreparedRequest) -> bool:
        """Whether it takes several HTTP requests, which `fetch` makes."""
        return request.in_steps

    def is_unclear(self, request: PreparedRequest, reply: bytes) -> bool:
        """Whether the reply must go through `clarify` before it is saved or read."""
        return False

    async def clarify(self, request: PreparedRequest, reply: bytes, post: Post) -> bytes:
        """The reply, with what only the engine can tell about it."""
        raise NotImplementedError

    def get_ready_to_read(self) -> None:
        """Imports what `read` needs. Call it while the engine works, when that costs no time."""

    def read(self, request: PreparedRequest, reply: bytes) -> Answer | RowFault:
        try:
            is_marked = control_tokens.has_marks(request.payload)
            decoded = decode(control_tokens.mended(reply) if is_marked else reply)
            self._engine.normalize_reply(self.route, request.fields or {}, decoded)
            return self._read(request, decoded)
        except RowFault as fault:
            fault.prompt_tokens, fault.completion_tokens = tokens_used(decoded)
            return fault
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"The server's reply is not understood ({describe(error)})."
            return RowFault("server_error", message, reply.decode(errors="replace"))

    async def fetch(self, request: PreparedRequest, post: Post) -> bytes:
        """For a request that is made in steps: one reply that holds what `read` needs."""
        raise NotImplementedError

    async def measure(self, request: PreparedRequest, post: Post) -> Length | None:
        """By the engine's own tokenizer. None if it offers none."""
        if not self.facts.has_tokenizer:
            return None
        try:
            reply = await post(self._tokenizer_body(request), "/tokenize")
            return Length(int(reply["count"]), int(reply["max_model_len"]))
        except (RowFault, EngineError, LookupError, TypeError):
            return None

    def default_settings(self) -> dict[str, str]:
        """A digest of each that enters the keys."""
        asked = self._asked(self._defaults)
        flags, params = asked.pop("flags") | self._added_flags, asked.pop("params")
        asked["chat_template_path"] = asked.pop("template")
        settings = asked | flags | params
        return {name: digest(value)[:8] for name, value in settings.items() if value is not None}

    def default_form(self) -> Constraint | None:
        """What the answer of a row with no settings of its own must fit."""
        return self._form(self._defaults)

    def answer_schema(self) -> Json | None:
        return answer_schema(self._defaults.constraint)

    def _new_tags(self, request: PreparedRequest) -> set[str]:
        """Returns the tags in the request's cells that the tokenizer has not been asked about."""
        can_ask = self.facts.has_tokenizer and self._can_check_tags
        if not (can_ask and control_tokens.has_marks(request.payload)):
            return set()
        tags = control_tokens.marked_tags(request.payload)
        return {tag for tag in tags if tag not in self.facts.is_token}

    def _tokenizer_body(self, request: PreparedRequest) -> Json:
        return tokenizer_body(decode(self.adapt(request.payload)))

    def _known_names(self) -> frozenset[str]:
        return FIELDS[self.route] | self._engine.fields(self.route) | self.own_names

    def _probe_prompt(self) -> Any:
        return self._plain_prompt("Hello")

    def _plain_prompt(self, prompt: Any) -> Any:
        raise NotImplementedError

    def _question_in(self, prompt: Any, params: Params) -> Any:
        """What a table job asks of a row's prompt."""
        return prompt

    def _form(self, params: Params) -> Constraint | None:
        """What the model is shown, in a table job."""
        return params.constraint

    def _prepare(self, prompt: Any, params: Params) -> PreparedRequest:
        raise NotImplementedError

    def _read(self, request: PreparedRequest, reply: Json) -> Answer:
        raise NotImplementedError

    def _params_of(self, request: Request) -> Params:
        given = dict(request.params)
        for name in ("schema", "regex", "choices", "adapter", "extra_body"):
            if (value := getattr(request, name)) is not None:
                given[name] = value
        return self._defaults.overridden(given, self._known) if given else self._defaults

    def _body(self, prompt: Any, fields: Json, params: Params) -> Json:
        """`fields` is in vLLM's dialect, but for `adapter`."""
        body = {"model": self._model, **fields, PROMPT_FIELD[self.route]: prompt}
        if (adapter := body.pop("adapter", None)) is not None:
            if adapter not in self._settings.adapters:
                raise ConfigError(
                    "The handler has no adapter "
                    f"{adapter!r}.{did_you_mean(adapter, self._settings.adapters)} Name each one "
                    f"on the handler: {set_to('adapters', 'path', 'name')}."
                )
            body["model"] = adapter
        if isinstance(prompt, list) and isinstance(prompt[0], int):
            self._engine.require("token_ids")
        return self._engine.translate(self.route, body) | params.extra_body

    def _key(self, prompt: Any, params: Params) -> str:
        """Returns a request's key. See docs/inside/checkpoints.md before changing this.

        Most rows differ only in their prompt, so the JSON of the other parts is made once.
        """
        asked = self._default_key if params is self._defaults else _canonical(self._asked(params))
        before, _, after = asked.rpartition('"prompt":null')
        return _hash(f'{before}"prompt":{_canonical(prompt)}{after}') + self.key_suffix

    @functools.cached_property
    def _default_key(self) -> str:
        return _canonical(self._asked(self._defaults))

    def _asked(self, params: Params) -> Json:
        """What a checkpoint knows a request by, but for its prompt."""
        settings, constraint = self._settings, params.constraint
        given = params.values | params.extra_body
        return {
            "task": self.name,
            "engine": type(self._engine).__name__,
            "model": settings.model,
            "flags": self._engine.answer_flags(settings),
            "template": settings.chat_template,
            "adapter": settings.adapters.get(given.get("adapter", "")),
            "prompt": None,
            "constraint": constraint and [constraint.kind, constraint.value, constraint.options],
            **({"labels": constraint.described} if constraint and constraint.described else {}),
            "params": {
                name: int(value) if isinstance(value, float) and value.is_integer() else value
                for name, value in given.items()
                if name not in _BOOKKEEPING
            },
        }


def digest(value: Any) -> str:
    return _hash(_canonical(value))


def _canonical(value: Any) -> str:
    return _STABLE_JSON.encode(decode(control_tokens.unmarked(encode(value))))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def encode(body: Any) -> bytes:
    try:
        data = orjson.dumps(
            body, default=_plain, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
        )
    except TypeError as error:
        hint = " The text is not valid Unicode; decode its source again." * ("UTF-8" in str(error))
        raise ConfigError(f"The request cannot be written as JSON: {error}.{hint}") from None
    # orjson's bytes keep a buffer ten times their size, and these are held while a row waits.
    return bytes(memoryview(data))


def _plain(value: Any) -> Any:
    if hasattr(value, "__fspath__"):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.model_dump(exclude_none=True)


def tokens_used(reply: Json) -> tuple[int, int]:
    usage = reply.get("usage") or {}
    return usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
