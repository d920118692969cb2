"""The words that show a model the form of its answer. A constraint alone only masks tokens."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from beam_vllm._core import Json
from beam_vllm._tasks.constraints import Constraint, resolve

_DEEPEST = 6
# In characters. A shorter text fills few of the cache's blocks, so sharing it saves little.
_SHORTEST_SHARED_TEXT = 400
_LIMITS = {
    "format": "as",
    "pattern": "matching",
    "minimum": "at least",
    "maximum": "at most",
    "exclusiveMinimum": "over",
    "exclusiveMaximum": "under",
    "maxItems": "most items:",
    "maxLength": "most characters:",
}


def with_form(
    prompt: Any,
    constraint: Constraint,
    *,
    is_shared: bool,
    shares_text: bool = False,
    has_question: bool = False,
) -> Any:
    """Returns the prompt with the form in it, or `prompt` itself if there is nothing to add.

    Labels that all rows share open the user's turn, where the prefix cache holds them. Models heed
    them far less in the system prompt. A request's own labels go last, so that several questions
    about one text still share it. So do fields, which help only after the text.

    Args:
        is_shared: Whether all the step's rows have this form.
        shares_text: Whether other questions may be asked about this text. The labels then go last
            where the text is long, as the cache saves more by holding that.
        has_question: Whether a question follows that text, which labels that go last then answer.
    """
    is_text = isinstance(prompt, str)
    if not (is_text or isinstance(prompt[0], dict)):
        return prompt
    # A text with several questions is no instruction, even if it happens to have all the labels.
    said = "" if shares_text else prompt if is_text else "\n".join(_texts(prompt))
    if not (form := _form(constraint, said)):
        return prompt
    if is_text:
        return f"{form}\n\n{prompt}"
    places = [place for place, turn in enumerate(prompt) if turn["role"] == "user"]
    if not places:
        return [*prompt, {"role": "user", "content": form}]
    is_first = is_shared and bool(constraint.labels)
    if is_first and shares_text:
        is_first = not _is_long(prompt[places[0] :], form)
    if has_question and not is_first:
        form = _answers_form(constraint) or form
    turn = prompt[place := places[0 if is_first else -1]]
    contents = (form, turn["content"]) if is_first else (turn["content"], form)
    return [*prompt[:place], joined(turn, *contents), *prompt[place + 1 :]]


def _answers_form(constraint: Constraint) -> str | None:
    """Returns the labels as the answers to a question, if they fit into one sentence.

    Told to classify the text after a question, a model tends to forget the question.
    """
    labels = [label.strip() for label in constraint.labels]
    if constraint.kind != "choice" or constraint.described or any("," in one for one in labels):
        return None
    return f"Answer with {' or '.join(filter(None, [', '.join(labels[:-1]), labels[-1]]))} only."


def _is_long(turns: list[Json], form: str) -> bool:
    """Whether two questions cost less if they share these turns than if rows share the form."""
    contents = [turn.get("content") or "" for turn in turns]
    parts = [
        part if isinstance(part, str) else part.get("text")
        for content in contents
        for part in (content if isinstance(content, list) else [content])
    ]
    if None in parts:  # A picture takes hundreds of tokens.
        return True
    return sum(len(part or "") for part in parts) >= max(2 * len(form), _SHORTEST_SHARED_TEXT)


def joined(message: Json, *contents: Any) -> Json:
    """The message, with these contents in place of its own."""
    if all(isinstance(content, str) for content in contents):
        return message | {"content": "\n\n".join(contents)}
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
    return message | {"content": [part for parts in lists for part in parts]}


def _texts(messages: list[Json]) -> Iterator[str]:
    """An example's answer does not list the labels, so the assistant's turns are left out."""
    for message in (message for message in messages if message["role"] != "assistant"):
        content = message.get("content") or ""
        yield from [content] if isinstance(content, str) else (p.get("text", "") for p in content)


def _form(constraint: Constraint, prompt: str) -> str | None:
    if constraint.described or (constraint.labels and not _lists_all(prompt, constraint.labels)):
        return _labels_form(constraint)
    return schema_form(constraint.value) if constraint.kind == "json" else None


def _lists_all(prompt: str, labels: Sequence[str]) -> bool:
    """A prompt that has only some of them may well have them from the row's own text."""
    text = prompt.casefold()
    return all(_has_word(text, label.strip().casefold()) for label in labels)


def _has_word(text: str, word: str) -> bool:
    start = -1
    while (start := text.find(word, start + 1)) >= 0:
        around = text[start - 1 : start] + text[start + len(word) : start + len(word) + 1]
        if not re.search("[a-z0-9_]", around):  # Other scripts may have no spaces.
            return True
    return False


def _labels_form(constraint: Constraint) -> str:
    head, tail = "Classify the text into one of these categories:", "Answer with the category only."
    if constraint.kind == "json":
        head = "Classify the text into all of these categories that apply:"
        tail = "Answer with a JSON array of categories. If none applies, answer []."
    described = constraint.described or [(label, "") for label in constraint.labels]
    lines = (f"{label.strip()}: {note}" if note else label.strip() for label, note in described)
    return "\n- ".join([head, *lines]) + f"\n\n{tail}"


@functools.lru_cache(maxsize=256)
def schema_form(schema_text: str) -> str:
    root = json.loads(schema_text)
    kind, note, fields = _describe(root, root, ())
    head = f"Answer in JSON, with {'these fields' if kind == 'object' and fields else kind}"
    return "\n".join([head + (":" if fields else "."), *fields, *filter(None, [note])])


def _describe(schema: Any, root: Json, open_refs: tuple[str, ...]) -> tuple[str, str, list[str]]:
    """A value's kind, its description, and a line for each field within it."""
    if not isinstance(schema, dict):
        return "any value", "", []
    note = " ".join(str(schema.get("description", "")).split())
    fields: list[str] = []
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if ref := schema.get("$ref"):
        if ref in open_refs or len(open_refs) > _DEEPEST:
            return "object, as above", note, []
        kind, own_note, fields = _describe(resolve(ref, root), root, (*open_refs, ref))
        return kind, note or own_note, fields
    if "enum" in schema or "const" in schema:
        values = [_json(value) for value in schema.get("enum", [schema.get("const")])]
        return "one of " * (len(values) > 1) + ", ".join(values), note, []
    if options and "properties" not in schema:
        kinds, notes, groups = zip(*(_describe(o, root, open_refs) for o in options), strict=True)
        lines = [line for group in groups for line in group]
        return " or ".join(dict.fromkeys(kinds)), note or max(notes, key=len), lines
    types = schema.get("type", "object" if "properties" in schema else "any value")
    kind = " or ".join([types] if isinstance(types, str) else types)
    if "items" in schema:
        item, own_note, fields = _describe(schema["items"], root, open_refs)
        kind, note = kind.replace("array", f"array of {item}"), note or own_note
    for name, field in schema.get("properties", {}).items():
        own_kind, own_note, inner = _describe(field, root, open_refs)
        fields.append(f"- {name} ({own_kind})" + f": {own_note}" * bool(own_note))
        fields += [f"  {line}" for line in inner]
    limits = [f"{word} {schema[key]}" for key, word in _LIMITS.items() if key in schema]
    return ", ".join([kind, *limits]), note, fields


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
