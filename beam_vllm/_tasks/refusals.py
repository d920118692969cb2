"""What some servers refuse in a chat, and the same request in a way that they take."""

import re
from collections.abc import Callable

from beam_vllm._core import NO_THINKING, Json
from beam_vllm._tasks.forms import joined

Change = Callable[[Json], None]

_NO_SYSTEM = re.compile(
    r"(system|developer) (role|message|prompt|instruction)s? (is |are )?not (supported|enabled)",
    re.I,
)
_NO_TEMPERATURE = re.compile(r"temperature\W.{0,20}(not support|unsupported|deprecated)", re.I)


def change_for(refusal: str, body: Json, is_greedy_by_default: bool) -> Change | None:
    """Returns the change that would meet a refusal. A temperature that the user set is kept."""
    if "not supported for Mistral tokenizers" in refusal:
        return _drop_switches
    if is_greedy_by_default and _NO_TEMPERATURE.search(refusal):
        return _drop_temperature
    if "max_completion_tokens" in refusal and re.search("unsupported|not supported", refusal, re.I):
        return _rename_max_tokens
    roles = [message["role"] for message in body["messages"]]
    is_in_order = roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]
    if _NO_SYSTEM.search(refusal) or ("roles must alternate" in refusal and is_in_order):
        return _fold_system
    return None


def _drop_switches(body: Json) -> None:
    """Mistral's tokenizer has no template, so it takes no switches for one."""
    if (body.get("chat_template_kwargs") or {}).keys() <= NO_THINKING.keys():
        body.pop("chat_template_kwargs", None)


def _drop_temperature(body: Json) -> None:
    """Hosted reasoning models take no temperature but their own."""
    if body.get("temperature") == 0:
        del body["temperature"]


def _rename_max_tokens(body: Json) -> None:
    """OpenAI's newer models need the name that other servers refuse or ignore."""
    if "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")


def _fold_system(body: Json) -> None:
    match body["messages"]:
        case [{"role": "system", "content": system}, {"role": "user"} as user, *rest]:
            body["messages"] = [joined(user, system, user["content"]), *rest]
