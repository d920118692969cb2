"""How a vLLM must be asked so that its model thinks, or does not, as a request wants.

Templates differ too much for one set of fields to serve them all, so the server is asked once.
"""

import contextlib
from typing import NamedTuple

from beam_vllm._core import NO_THINKING, Json, RowFault
from beam_vllm._tasks import thinking
from beam_vllm._tasks.chat_template import SHORT_CHAT, find_frame
from beam_vllm._tasks.control_tokens import tags_in
from beam_vllm._tasks.tokens import Post, single_tokens, tokenize, tokenizer_body

TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort")
_EFFORTS = ("reasoning_effort", "reasoning_strength")  # Muse Glimmer reads only the second.
_RIDDLE = [{"role": "user", "content": "Which is larger, 17 times 23 or 19 times 21?"}]


class ChatSetup(NamedTuple):
    """What a server has shown about requests with the same template fields.

    Attributes:
        marks: The marks of thinking that are special tokens of this model.
        fields: What each request needs beside its own fields.
        lead: The tokens that must follow the prompt for the answer to come without thinking.
        has_parser: Whether the server sets the thinking apart, and holds a form back until then.
    """

    marks: tuple[str, ...] = ()
    fields: Json = {}  # noqa: RUF012
    lead: tuple[int, ...] = ()
    has_parser: bool = False

    def applied(self, body: Json) -> Json:
        """Returns a request's body with the `fields`. Its own win."""
        switches = self.fields.get("chat_template_kwargs", {})
        own = body.get("chat_template_kwargs") or {}
        return self.fields | body | ({"chat_template_kwargs": switches | own} if switches else {})


async def find_setup(post: Post, sent: Json, thinks: bool | None) -> ChatSetup:
    """`sent` is a request's body, and `thinks` is None if it leaves that to the model."""
    tags = {mark: tags_in(mark + thinking.MARKS[mark]) for mark in thinking.SPECIAL_MARKS}
    known = await single_tokens(post, sent["model"], {tag for own in tags.values() for tag in own})
    marks = tuple(mark for mark, own in tags.items() if known.issuperset(own))
    # By default, vLLM leaves special tokens out of a reply.
    setup = ChatSetup(
        marks, {"skip_special_tokens": False} if marks and thinks is not False else {}
    )
    if thinks is None:
        return setup
    question = _asking(SHORT_CHAT, sent)
    try:
        setup = setup._replace(fields=setup.fields | await _fields_for(post, question, thinks))
    except RowFault as fault:
        if "Mistral" not in (fault.raw or ""):
            raise
        return setup  # Its tokenizer has no template to tell, and opens no thinking by itself.
    if thinks:
        return setup
    frame = await find_frame(post, tokenizer_body(setup.applied(question)))
    return setup._replace(lead=tuple(frame.lead))


async def has_parser(post: Post, sent: Json) -> bool:
    """Whether the server sets thinking apart, as the first few tokens of some thinking show."""
    riddle = _asking(_RIDDLE, sent) | {"max_tokens": 16}
    bare = {name: value for name, value in riddle.items() if name != "chat_template_kwargs"}
    for body in (riddle, bare):  # Mistral's tokenizer refuses the first.
        with contextlib.suppress(RowFault):
            return thinking.is_set_apart((await post(body, None))["choices"][0]["message"])
    return False


def _asking(messages: list[Json], sent: Json) -> Json:
    own = {name: sent[name] for name in ("model", *TEMPLATE_FIELDS) if name in sent}
    return own | {"messages": messages}


async def _fields_for(post: Post, question: Json, thinks: bool) -> Json:
    """Returns the switch if the template has one, and otherwise an effort if it reads one."""
    given = question.get("chat_template_kwargs") or {}

    async def prompt_with(switches: Json) -> list[int]:
        body = question | {"chat_template_kwargs": given | switches}
        return await tokenize(post, tokenizer_body(body))

    async def prompt_at(name: str, effort: str) -> list[int] | None:
        try:
            return await prompt_with({name: effort})
        except RowFault:
            return None

    usual = await prompt_with(NO_THINKING)
    if usual != await prompt_with(dict.fromkeys(NO_THINKING, True)):
        # A request lacks the switch if it was made before the server was known to be a vLLM.
        is_told = thinks or thinking.is_wanted(question, {}) is not None
        return {} if is_told else {"chat_template_kwargs": NO_THINKING}
    for name in () if (question | given).keys() & _EFFORTS else _EFFORTS:
        # A template that takes any word, as gpt-oss's does, may take one that its model lacks.
        is_strict = await prompt_at(name, "unheard-of") is None
        at_none = await prompt_at(name, "none") if is_strict else None
        if thinks and at_none != usual:
            continue  # The model thinks anyway, with its usual effort.
        effort = "high" if thinks else "none" if at_none else "low"
        if await prompt_at(name, effort) not in (None, usual):
            is_field = name == "reasoning_effort"
            return {name: effort} if is_field else {"chat_template_kwargs": {name: effort}}
    return {}
