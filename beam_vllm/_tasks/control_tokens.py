"""Keeps a cell's text from becoming one of the model's control tokens, such as `<|im_end|>`.

A server tokenizes the rendered prompt as a whole, so it cannot tell a cell from the template around
it. A table job therefore puts a mark before each tag in a cell. Just before the request is sent,
the marks are taken out, and a zero-width space breaks up the tags that are tokens of this model.
"""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

_MARK = "\ufdd2"  # Unicode sets it aside for a program's own use.
_MARK_BYTES = _MARK.encode()
_SPACE = "\u200b"
# The shapes that control tokens have. The last two are MiniMax's.
_TAG = re.compile(
    r"<[\w|｜▁/:-]{1,48}>|\[/?[a-z]?[A-Z][A-Z_]{1,30}\]|\[\|\w{1,30}\|\]|\[e~\[|\]~!?b[\]\[]"
)
_MARKED_TAG = re.compile(f"{_MARK}({_TAG.pattern})")
# The control tokens of the common models, for a server whose tokenizer cannot be asked.
_WELL_KNOWN = re.compile(
    r".*[|｜~].*|</?(s|think|bos|eos|start_of_turn|end_of_turn)>|\[/?(INST|SYSTEM_PROMPT|THINK)\]"
)
# In a conversation that a cell holds, these are the model's own words or a tool's.
_PARTS_OF_A_TURN = re.compile(r"</?(think|tool_call|tool_response)>|\[/?THINK\]")
_COPIED_SPACE = re.compile(rb"(?<=[<\[\]])(%b|\\u200[bB])" % _SPACE.encode())


def tags_in(text: str) -> list[str]:
    """Returns the parts of a text that could be control tokens."""
    return [tag for tag in _TAG.findall(text) if not _is_html(tag)]


def marked(text: str, wanted: Callable[[str], Any] = bool) -> str:
    """Returns a cell's text with a mark before each of its tags, or each that is `wanted`."""
    if not _TAG.search(text := plain(text)):
        return text

    def mark(found: re.Match[str]) -> str:
        return _MARK + found[0] if wanted(found[0]) and not _is_html(found[0]) else found[0]

    return _TAG.sub(mark, text)


def marked_turn(turn: Any, only: Collection[str] | None = None) -> Any:
    """Returns a conversation's turn with marks before its tags, or before `only` those."""

    def is_wanted(tag: str) -> bool:
        is_meant = turn.get("role") != "user" and _PARTS_OF_A_TURN.fullmatch(tag)
        return not is_meant and (only is None or tag in only)

    def mark(content: Any) -> Any:
        if isinstance(content, list):
            return list(map(mark, content))
        if isinstance(content, dict) and "text" in content:
            return content | {"text": mark(content["text"])}
        return marked(content, is_wanted) if isinstance(content, str) else content

    is_turn = isinstance(turn, dict) and "content" in turn  # Anything else fails its row later.
    return turn | {"content": mark(turn["content"])} if is_turn else turn


def plain(text: str) -> str:
    return text.replace(_MARK, "")


def unmarked(data: bytes) -> bytes:
    return data.replace(_MARK_BYTES, b"")


def has_marks(payload: bytes) -> bool:
    return _MARK_BYTES in payload


def marked_tags(payload: bytes) -> set[str]:
    return set(_MARKED_TAG.findall(payload.decode()))


def broken_up(payload: bytes, is_token: Callable[[str], bool | None]) -> bytes:
    """Returns a request's body as it is sent. `is_token` gives None for a tag that is not known."""

    def written(found: re.Match[str]) -> str:
        tag, known = found[1], is_token(found[1])
        is_control = _WELL_KNOWN.fullmatch(tag) if known is None else known
        return tag[0] + _SPACE + tag[1:] if is_control else tag

    return _MARKED_TAG.sub(written, payload.decode()).encode()


def mended(reply: bytes) -> bytes:
    """Returns a reply without our spaces, in case the model has copied a tag that we broke up."""
    return _COPIED_SPACE.sub(b"", reply)


def _is_html(tag: str) -> bool:
    """Gemma has a token for many tags of HTML, and was trained to read pages with them."""
    return tag.startswith("<") and tag.strip("</>") in _html_names()


@functools.cache
def _html_names() -> frozenset[str]:
    import lxml.html.defs

    return frozenset(lxml.html.defs.tags) - {"s", "img", "audio", "video"}  # Some models' controls.
