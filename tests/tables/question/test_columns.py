"""The columns that an answer becomes: their names, types and defaults."""

import dataclasses
import json

import pandas as pd
import pydantic
import pytest

import beam_vllm
from beam_vllm import AddAnswers, Request, VLLMChatModelHandler
from beam_vllm.engines import Endpoint
from tests.http_server import answer
from tests.support import finish, infer, pipeline, read_jsonl, source
from tests.tables.shared import BOOK, Book, Place, schema_of, sure_unless_hard

COUNTS = {"finish_reason": "stop", "prompt_tokens": 3, "completion_tokens": 2}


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


def test_a_fields_default_is_filled_in_everywhere(handler, command):
    inner = schema_of(unit={"type": "string", "default": "kg"})
    schema = schema_of(n={"type": "integer", "default": 7}, items={"type": "array", "items": inner})
    rows, expected = [{"prompt": '{"items": [{}]}'}], {"n": 7, "items": [{"unit": "kg"}]}
    assert expected.items() <= beam_vllm.run(rows, handler, schema=schema)[0].items()
    out = command(rows, "--schema", json.dumps(schema), "--limit=1")[1]
    assert expected.items() <= json.loads(out).items()


def test_a_schemas_fields_keep_their_names_and_ours_give_way(handler, command):
    answer = {"error": "none", "reasoning": "because", "truncated": True, "finish_reason": "length"}
    schema = schema_of(**{name: {"const": value} for name, value in answer.items()})
    rows = [{"prompt": json.dumps(answer)}, {"prompt": "not JSON"}]
    good, bad = beam_vllm.run(rows, handler, schema=schema)
    assert answer.items() <= good.items()
    assert (good["finish_reason_2"], good["error_2"]) == ("stop", None)
    assert (bad["error"], "does not fit" in bad["error_2"]) == (None, True)

    flags = ["--schema", json.dumps(schema)]
    assert "0 cut off" in command(rows, *flags, "--output=out.jsonl")[2]
    assert answer.items() <= read_jsonl("out.jsonl")[0].items()
    assert "Too long:       0.0%" in command(rows, *flags, "--estimate")[1]


def test_answer_column_names_each_pass(server, model):
    server.intercept = sure_unless_hard
    frame = pd.DataFrame({"text": ["easy"]})
    for name in ("topic", "mood"):
        frame = beam_vllm.run(
            frame,
            model(),
            prompt="{text}",
            choices=["yes", "no"],
            confidence=True,
            answer_column=name,
        )
    assert {"topic", "topic_confidence", "mood", "mood_prompt_tokens", "mood_error"} <= {*frame}
    assert not any(name.endswith("_2") for name in frame)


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
