"""Rows that are too long for the model's context are cut, split or refused."""

import json
import re

import pytest

import beam_vllm
from beam_vllm import VLLMChatModelHandler
from beam_vllm.engines import Endpoint
from beam_vllm.testing import FakeEngine
from tests.http_server import error

DOCUMENT = "\n\n".join(
    " ".join(f"w{p}x{n}" + "." * (n % 5 == 4) for n in range(15)) for p in range(40)
)


def words_in(text):
    return re.findall(r"w\d+x\d+", text)


@pytest.fixture(params=["a tokenizer", "refusals alone"])
def small(request, server, tmp_path):
    """A model with a context of 60 words, and a function that gives the prompts that it took."""
    log = tmp_path / "asked"

    def respond(prompt):
        with open(log, "a") as file:
            file.write(json.dumps(prompt) + "\n")
        words = re.findall(r"w\d+x\d+", prompt) or ["none"]
        return f"{words[0]} {words[-1]}"

    server.respond = respond
    server.intercept = lambda r: (
        error(400, "Over the maximum context length.") if len(r.prompt.split()) > 60 else None
    )
    handler = VLLMChatModelHandler("m", engine=Endpoint(server.url))
    if request.param == "a tokenizer":
        handler = VLLMChatModelHandler("m", None, {"max-model-len": 60}, engine=FakeEngine(respond))
    return handler, lambda: [
        p for p in map(json.loads, log.read_text().splitlines()) if p != "Hello"
    ]


def test_truncate_cuts_the_longest_cell_and_never_the_template(small):
    handler, asked = small
    rows = [{"name": "Ann", "text": DOCUMENT}, {"name": "Bo", "text": "w0x0"}]
    long, short = beam_vllm.run(
        rows,
        handler,
        prompt="{text} By {name}. Sum up.",
        too_long="truncate",
        inference_args={"max_tokens": 5},
    )
    assert (long["truncated"], short["truncated"]) == (True, False)
    _, cut = sorted(asked(), key=len)
    assert (cut.endswith(" By Ann. Sum up."), DOCUMENT.startswith(cut[:-16])) == (True, True)
    assert 35 < len(cut.split()) <= 60


def test_split_skips_no_text_and_joins_in_rounds(small):
    handler, asked = small
    (row,) = beam_vllm.run(
        [DOCUMENT],
        handler,
        prompt="Sum up: {prompt}",
        too_long="split",
        combine_prompt="JOIN " * 30 + "{answers}",
    )
    pieces = sorted(
        (p for p in asked() if p.startswith("Sum")), key=lambda p: DOCUMENT.index(words_in(p)[0])
    )
    assert [word for piece in pieces for word in words_in(piece)] == words_in(DOCUMENT)
    assert all(piece.rstrip().endswith(".") for piece in pieces)
    assert (row["answer"], row["pieces"]) == ("w0x0 w39x14", len(pieces))
    assert len(asked()) > len(pieces) + 1
    assert row["completion_tokens"] == 2 * len(asked())


def test_a_piece_that_is_cut_off_is_never_joined():
    def respond(prompt):
        return "joined" if "in order" in prompt else "word " * 40

    def ask(**settings):
        handler = VLLMChatModelHandler(
            "m", None, {"max-model-len": 220}, engine=FakeEngine(respond)
        )
        return beam_vllm.run(
            ["Some words. " * 120], handler, too_long="split", inference_args=settings
        )[0]

    cut = ask(max_tokens=10)
    assert (cut["error_kind"], "max_tokens" in cut["error"]) == ("invalid_output", True)
    assert ask(max_tokens=41)["answer"] == "joined"


def test_a_prompt_that_leaves_no_room_for_its_answer_is_too_long():
    handler = VLLMChatModelHandler(
        "m", None, {"max-model-len": 40}, engine=FakeEngine(lambda _: "a b c d e")
    )
    (row,) = beam_vllm.run(["word " * 39], handler, too_long="truncate")
    assert (row["answer"], row["truncated"]) == ("a b c d e", True)
    (row,) = beam_vllm.run(["word " * 50], handler)
    assert re.match(
        r'The prompt has 54 tokens, and the context holds 40.*too_long="split"', row["error"]
    )
