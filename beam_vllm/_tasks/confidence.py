"""How sure the model was of a constrained answer, by the logprobs of the answer's own tokens."""

import itertools
import json
import math
import re
from collections.abc import Iterator

from beam_vllm._core import Json, RowFault, setting
from beam_vllm._tasks.constraints import Constraint, unfenced
from beam_vllm._tasks.tokens import shared_length

Path = tuple[str, ...]

# Servers' tokens may lack their spaces, or garble the characters that take several tokens.
_UNRELIABLE = (re.compile(rb"\s+"), re.compile(rb"[^!-~]+"))
_PUNCTUATION = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


def confidences(choice: Json, text: str, constraint: Constraint) -> tuple[float, dict[Path, float]]:
    """That of the valid answer `text`, and that of each field if it is a JSON object."""
    text = unfenced(text) if constraint.kind in ("json", "json_object") else text
    tokens = _tokens(choice.get("logprobs") or {})
    unreliable, places = _place_tokens(tokens, text)

    def probability(start: int, end: int) -> float:
        """Of the tokens that touch these characters. The turn's end is one past the last."""
        first, last = (len(unreliable.sub(b"", text[:n].encode())) for n in (start, end))
        last += end > len(text)
        own = (p for a, b, p in places if a < last and (b > first or a == b == first))
        return min(1.0, math.exp(math.fsum(own)))

    if constraint.kind == "choice":
        # Once no other label fits, the model only chooses how to split the rest into tokens.
        others = (other for other in constraint.value if other != text)
        shared = max((shared_length(text, other) for other in others), default=0)
        decided = _skip_spaces(text, shared) + 1
        return probability(0, decided if text.isascii() else max(decided, len(text))), {}
    if constraint.kind not in ("json", "json_object"):
        return probability(0, len(text) + 1), {}
    fields = {path: probability(*span) for path, span in _leaves(text, _skip(text, 0), ())}
    return min(fields.values()), {path: value for path, value in fields.items() if path}


def _tokens(logprobs: Json) -> list[tuple[bytes, float]]:
    """From either route."""
    if content := logprobs.get("content"):
        return [(bytes(t.get("bytes") or t["token"].encode()), t["logprob"]) for t in content]
    if not logprobs.get("token_logprobs"):
        message = f"{setting('confidence')} needs logprobs, and the server sent none."
        raise RowFault("server_error", message)
    pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    return [(token.encode(), logprob or 0) for token, logprob in pairs]


def _place_tokens(
    tokens: list[tuple[bytes, float]], text: str
) -> tuple[re.Pattern[bytes], list[tuple[int, int, float]]]:
    """Where each starts and ends, from the answer's start. Thinking may come before that."""
    for unreliable in _UNRELIABLE:
        pieces = [unreliable.sub(b"", token) for token, _ in tokens]
        whole, wanted = b"".join(pieces), unreliable.sub(b"", text.encode())
        edges = [0, *itertools.accumulate(map(len, pieces))]
        # Not inside a token if that can be helped: "<|im_end|>" holds the answer "end".
        starts = (edge for edge in reversed(edges) if whole.startswith(wanted, edge))
        if wanted and (start := next(starts, whole.rfind(wanted))) >= 0:
            spans = zip(itertools.pairwise(edges), tokens, strict=True)
            return unreliable, [(a - start, b - start, p) for (a, b), (_, p) in spans]
    if not wanted:  # Nothing to find it by, so it has all the tokens.
        return _UNRELIABLE[0], [(0, 0, logprob) for _, logprob in tokens]
    raise RowFault("server_error", "The server's logprobs are not those of its answer.", text)


def _leaves(text: str, start: int, path: Path) -> Iterator[tuple[Path, tuple[int, int]]]:
    value, end = _DECODER.raw_decode(text, start)
    if not (value and isinstance(value, dict)):
        # Only the next character says that a number has no more digits.
        yield path, (start, _skip_spaces(text, end) + 1 if text[end - 1].isdigit() else end)
        return
    place = _skip(text, start + 1)
    while text[place] != "}":
        name, place = _DECODER.raw_decode(text, place)
        yield from _leaves(text, place := _skip(text, place), (*path, name))
        place = _skip(text, _DECODER.raw_decode(text, place)[1])


def _skip(text: str, place: int) -> int:
    match = _PUNCTUATION.match(text, place)
    return match.end() if match else place


def _skip_spaces(text: str, place: int) -> int:
    return len(text) - len(text[place:].lstrip())
