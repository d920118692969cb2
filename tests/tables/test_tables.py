"""Rows in, and the same rows with typed columns out: `AddAnswers` and `run`."""

import csv
import dataclasses
import json
import re
from typing import Literal, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import pydantic
import pytest

import beam_vllm
from beam_vllm import (
    AddAnswers,
    ConfigError,
    Request,
    VLLMChatModelHandler,
    VLLMSelectModelHandler,
)
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.io import WriteRows
from beam_vllm.testing import FakeEngine
from tests.http_server import answer, error
from tests.support import finish, infer, pipeline, read_jsonl, source


class Place(pydantic.BaseModel):
    city: str


class Book(pydantic.BaseModel):
    title: str
    first_year: int | None = pydantic.Field(None, alias="year")
    place: Place | None = None
    tags: list[Literal["old", "new"]] = []
    owners: list[Place] = []
    anything: int | str = 0


BOOK = {
    "title": "Salt",
    "year": 1999,
    "place": {"city": "Lima"},
    "tags": ["old"],
    "owners": [{"city": "Rome"}],
}
COUNTS = {"finish_reason": "stop", "prompt_tokens": 3, "completion_tokens": 2}


class Review(NamedTuple):
    title: str
    text: str


@pytest.fixture
def handler(server):
    server.respond = lambda prompt: prompt
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


def test_each_field_of_a_schema_gets_a_column(handler):
    rows = [
        {"title": "mine", "text": json.dumps(BOOK)},
        {"text": json.dumps({"title": "", "year": 10**30})},
        {"txet": "x"},
    ]
    p = pipeline()
    run = finish(p, *(source(p, rows) | AddAnswers(handler, prompt="{text}", schema=Book)))
    fields = {
        "year": 1999,
        "place.city": "Lima",
        "tags": ["old"],
        "owners": [{"city": "Rome"}],
        "anything": "0",
    }
    assert run.results == [rows[0] | {"title_2": "Salt", **fields, **COUNTS}]
    unnamed, huge = sorted(run.failures, key=lambda failure: failure.attempts)
    assert (huge.kind, 'Did you mean "txet"' in unnamed.message) == ("invalid_output", True)


@pytest.mark.parametrize("flatten", [True, False])
def test_beam_rows_go_straight_into_parquet_and_csv(handler, tmp_path, flatten):
    plain = {"type": "object", "properties": {"place": Place.model_json_schema()}}
    rows = [Review("mine", json.dumps(BOOK)), Review("bare", '{"title": "x"}')]
    with pipeline() as p:
        step = AddAnswers(
            handler, prompt="{text}", schema=Book if flatten else plain, flatten=flatten
        )
        answered, _ = p | beam.Create(rows).with_output_types(Review) | step
        answered |= beam.Reshuffle()
        _ = answered | beam.io.WriteToParquet(str(tmp_path / "out"), shard_name_template="")
        _ = answered | beam.io.WriteToCsv(str(tmp_path / "table"))
    table = pq.read_table(tmp_path / "out").sort_by("title")
    (written,) = tmp_path.glob("table*")
    assert next(csv.reader(written.read_text().splitlines())) == table.column_names
    if flatten:
        assert table.select(["title_2", "year", "place_city", "owners"]).to_pylist() == [
            {"title_2": "x", "year": None, "place_city": None, "owners": []},
            {"title_2": "Salt", "year": 1999, "place_city": "Lima", "owners": [{"city": "Rome"}]},
        ]
    else:
        assert table["answer"].to_pylist() == [{"place": None}, {"place": {"city": "Lima"}}]


def test_anything_that_pydantic_takes_is_a_schema(handler):
    @pydantic.dataclasses.dataclass
    class Pair:
        left: int

    @dataclasses.dataclass
    class Plain:
        right: int

    rows = [
        Request('{"left": 1}', schema=Pair),
        Request('{"right": 2}', schema=Plain),
        Request('[{"city": "a"}]', schema=list[Place]),
        Request("7", schema=int | None),
    ]
    assert [a.parsed for a in infer(rows, handler)] == [Pair(1), Plain(2), [Place(city="a")], 7]
    (row,) = beam_vllm.run([json.dumps(BOOK)], handler, schema=Book, flatten=False)
    assert row["answer"]["year"] == 1999


def test_templates_reach_nested_cells_and_no_attribute(handler):
    row = {
        "book": {"title": "Salt", "tags": np.array(["a", "b"])},
        "a.b": "column",
        "a": {"b": "nested"},
        "text": '[{"x": 5}]',
    }
    prompt = "{book.title} {book[title]} {book['tags'][-1]} {a.b} {text[0].x}"
    assert beam_vllm.run([row], handler, prompt=prompt)[0]["answer"] == "Salt Salt b column 5"
    for name in ("book.keys", "text.__class__", "book.title.upper"):
        with pytest.raises(ConfigError, match="no such column"):
            beam_vllm.run([row], handler, prompt=f"{{{name}}}")


def test_doubled_braces_around_a_column_are_warned_of(handler, caplog):
    (row,) = beam_vllm.run(
        [{"a": 1, "review": "x"}], handler, system="{a}", prompt="Rate: {{ review }}"
    )
    assert (row["answer"], "write {review}" in caplog.text) == ("Rate: { review }", True)


def test_conversations_are_read_as_they_are_stored(handler, server):
    turns = [
        {"role": "user", "content": "It's a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    speakers = {"user": "human", "assistant": "gpt"}
    forms = [
        turns,
        json.dumps(turns),
        str(turns),
        np.array(turns),
        str(np.array(turns)),
        [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in turns],
    ]
    tool = {"type": "function", "function": {"name": "tide"}}
    stored = [tool | {"function": {"name": "tide", "strict": None}}]
    beam_vllm.run([{"chat": form, "tools": stored} for form in forms], handler, prompt="{chat}")
    infer([np.array(turns)], handler, tools=np.array([tool]))
    assert [(body["messages"], body["tools"]) for body in server.bodies] == [(turns, [tool])] * 7


def test_images_may_be_cells_or_parts_with_null_fields(handler, server, tmp_path):
    gif = b"GIF89a"
    (tmp_path / "a.gif").write_bytes(gif)
    cells = [gif, {"bytes": gif, "path": None}, {"bytes": None, "path": str(tmp_path / "a.gif")}]
    beam_vllm.run([{"image": cell} for cell in cells], handler, prompt="What?", image="{image}")
    parts = [
        {"type": "image", "image": gif, "text": None},
        {"type": "text", "image": None, "text": "What?"},
    ]
    beam_vllm.run([{"messages": [{"role": "user", "content": parts}]}], handler)
    image = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lGODlh"}}
    sent = [body["messages"][0]["content"] for body in server.bodies]
    assert sent == [[image, {"type": "text", "text": "What?"}]] * 4


CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("message", "keywords", "expected"),
    [
        (
            {"content": "<think>Six sevens.</think>\n\n42"},
            {},
            {"answer": "42", "reasoning": "Six sevens."},
        ),
        (
            {"content": "Six sevens.\n</think>\n\n42"},
            {"regex": r"\d+"},
            {"answer": "42", "reasoning": "Six sevens."},
        ),
        ({"content": "<think>\n\n</think>\n\n42"}, {}, {"answer": "42", "reasoning": None}),
        (
            {"content": "Close it with </think> at once."},
            {},
            {"answer": "Close it with </think> at once."},
        ),
        ({"content": "9", "reasoning_content": "Hmm"}, {}, {"answer": "9", "reasoning": "Hmm"}),
        (
            {"content": None, "reasoning": "yes"},
            {"choices": ["yes"]},
            {"error": "The model thought, but gave no answer."},
        ),
        (
            {"content": None, "tool_calls": [CALL]},
            {"schema": {"type": "object"}, "flatten": False},
            {"tool_calls": [CALL]},
        ),
    ],
)
def test_thinking_is_kept_apart_from_the_answer(handler, server, message, keywords, expected):
    server.intercept = lambda request: answer(request, "", message={"role": "assistant", **message})
    (row,) = beam_vllm.run(["a"], handler, **keywords)
    assert {name: row.get(name) for name in expected} == expected


def test_running_out_while_thinking_says_so_and_openais_fields_stay(server):
    handler = VLLMChatModelHandler("m", engine=Endpoint(server.url), on_error="return")
    server.respond = lambda prompt: prompt
    whole, cut = infer(["<think>a</think>b", "<think>ramble"], handler)
    assert (whole.text, whole.reasoning, whole.choices[0].message.content) == (
        "b",
        "a",
        "<think>a</think>b",
    )
    assert (cut.kind, cut.raw, "still thinking" in cut.message) == (
        "invalid_output",
        "ramble",
        True,
    )


@pytest.mark.parametrize(("space", "sent"), [(True, "Pick: a"), (False, "Pick:a")])
def test_the_space_before_a_choice_is_a_setting(script, space, sent):
    handler = VLLMSelectModelHandler("m", engine=FakeEngine(script))
    beam_vllm.run(["Pick:"], handler, choices=["a"], space_before_choice=space)
    assert sent in script.asked()


def test_errors_carry_their_setting_and_value(handler):
    for keywords, setting, value in [
        ({"too_long": "cut"}, "too_long", "cut"),
        ({"vote": 3, "inference_args": {"temperature": 0}}, "vote", 3),
        ({"max_failure_ratio": 7}, "max_failure_ratio", 7),
        ({"too_long": "split", "combine_prompt": "Join."}, "combine_prompt", "Join."),
    ]:
        with pytest.raises(ConfigError, match=setting) as caught:
            AddAnswers(handler, **keywords)
        assert (caught.value.setting, caught.value.value) == (setting, value)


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


def test_a_vote_has_a_confidence_and_reuses_a_plain_runs_answer(handler, server, tmp_path):
    replies = iter("abaa")
    server.respond = lambda _: next(replies)
    beam_vllm.run(["?"], handler, checkpoint_dir=tmp_path)
    for _ in range(2):
        (row,) = beam_vllm.run(["?"], handler, checkpoint_dir=tmp_path, vote=5)
        assert (row["answer"], row["confidence"], row["completion_tokens"]) == ("a", 0.75, 8)
    assert len(server.bodies) == 4


_TOKEN = {"token": "a", "logprob": -1.0, "top_logprobs": []}
_TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
# Changes to a reply's choice, and to the reply. Each goes with a chat and with a plain completion.
_REPLIES = {
    "usual": ({}, {}),
    "cut off": ({"finish_reason": "length"}, {}),
    "unknown reason": ({"finish_reason": "eos"}, {}),
    "no reason": ({"finish_reason": None}, {}),
    "no usage": ({}, {"usage": None}),
    "half a usage": ({}, {"usage": {"prompt_tokens": 1}}),
    "logprobs": ({"logprobs": {"content": [_TOKEN], "tokens": ["a"]}}, {}),
    "empty": ({"text": None, "message": {"role": "assistant", "content": None}}, {}),
    "thinks": ({"message": {"role": "assistant", "content": "<think>Hm</think>Yes"}}, {}),
    "reasons": ({"message": {"role": "assistant", "content": "Yes", "reasoning": "Hm"}}, {}),
    "only thinks": ({"message": {"role": "assistant", "content": "<think>Hm"}}, {}),
    "calls": ({"message": {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]}}, {}),
}


@pytest.mark.parametrize("is_chat", [True, False])
@pytest.mark.parametrize("samples", [1, 2])
def test_add_answers_and_generate_write_the_same_columns(server, tmp_path, is_chat, samples):
    def reply(request):
        choice, whole = _REPLIES.get(request.prompt, ({}, {}))
        own = {name: value for name, value in choice.items() if is_chat or name != "message"}
        given = answer(request, "Yes", **own)
        given.body |= {"choices": given.body["choices"] * samples, **whole}
        return given

    def written(name, transform):
        with pipeline() as p:
            outputs = p | beam.Create([{"prompt": prompt} for prompt in _REPLIES]) | transform
            _ = tuple(outputs) | WriteRows(tmp_path / name / "out.jsonl")
        return {row["prompt"]: row for f in (tmp_path / name).iterdir() for row in read_jsonl(f)}

    server.intercept = reply
    kind = VLLMChatModelHandler if is_chat else beam_vllm.VLLMCompletionsModelHandler
    handler = kind("m", engine=Endpoint(server.url, dialect=VLLM()))
    table = written("table", AddAnswers(handler))
    assert (table.keys(), table["usual"]["answer"]) == (_REPLIES.keys(), "Yes")
    results = beam_vllm.Generate(handler, request_fn=lambda row: row["prompt"])
    assert table == written("results", results)
