"""What a table job adds to a request with a form, and the confidence that it reads."""

import datetime
import decimal
import json
import math
from typing import Literal

import pydantic
import pytest

import beam_vllm
from beam_vllm import ConfigError, Request, VLLMChatModelHandler, VLLMCompletionsModelHandler
from beam_vllm._tasks import TableOptions
from beam_vllm.engines import VLLM, Endpoint
from tests.http_server import Received, answer
from tests.support import infer

LABELS = ["card lost", "card fee", "refund"]


class Line(pydantic.BaseModel):
    kilos: float = pydantic.Field(description="In kilograms", ge=0)
    parts: list["Line"] = []


class Order(pydantic.BaseModel):
    """One order."""

    state: Literal["open", "closed"] | None
    lines: list[Line]


def handler(server, kind=VLLMChatModelHandler, **keywords):
    return kind("m", engine=Endpoint(server.url, dialect=VLLM()), **keywords)


def sent(server, row="Hi", kind=VLLMChatModelHandler, **keywords):
    beam_vllm.run([row], handler(server, kind), **keywords)
    return server.bodies[-1]


def whole_prompt(body):
    return body.get("prompt") or "\n".join(turn["content"] for turn in body["messages"])


@pytest.mark.parametrize("kind", [VLLMChatModelHandler, VLLMCompletionsModelHandler])
def test_the_model_sees_labels_and_fields(server, kind):
    labels = whole_prompt(sent(server, "A refund?", kind, choices=LABELS))
    assert all(label in labels.removesuffix("A refund?") for label in LABELS)
    fields = whole_prompt(sent(server, "Two bags.", kind, schema=Order))
    # A completion goes on from its prompt's end, so nothing may follow that.
    assert fields.endswith("Two bags.") == (kind is VLLMCompletionsModelHandler)
    for words in ("One order.", "state", '"open", "closed"', "null", "kilos", "In kilograms"):
        assert words in fields


def test_no_form_is_added_where_it_is_needless_or_unwanted(server):
    listed = "Card lost, card fee or refund?"
    assert whole_prompt(sent(server, listed, choices=LABELS)) == listed
    assert whole_prompt(sent(server, choices=LABELS, show_form=False)) == "Hi"
    assert whole_prompt(sent(server, "Is a cat about?", choices=["a", "b"])) != "Is a cat about?"
    assert sent(server, {"prompt": [5, 6]}, VLLMCompletionsModelHandler, choices=LABELS)[
        "prompt"
    ] == [5, 6]
    server.respond = lambda _: "refund"
    infer(["Hi"], handler(server), choices=LABELS)
    asked = {"model", "messages", "structured_outputs", "chat_template_kwargs"}
    assert server.bodies[-1].keys() == asked
    assert whole_prompt(server.bodies[-1]) == "Hi"


def test_labels_open_the_users_turn(server):
    body = sent(server, {"text": "Hi"}, prompt="Topic of {text}", system="Be dry.", choices=LABELS)
    system, user = (turn["content"] for turn in body["messages"])
    assert system == "Be dry." and user.endswith("\n\nTopic of Hi")
    assert all(f"- {label}\n" in user for label in LABELS)


def test_a_rows_own_form_follows_the_text_that_rows_may_share(server):
    for form, word in [({"choices": LABELS}, "card fee"), ({"schema": Order}, "kilos")]:
        prompt = whole_prompt(sent(server, Request("A long document.", **form)))
        assert prompt.startswith("A long document.")
        assert word in prompt


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [({}, 0), ({"temperature": 0.5}, 0.5), ({"top_k": 5}, None), ({"n": 2}, None)],
)
@pytest.mark.parametrize("form", [{"choices": LABELS}, {"schema": Order}, {"regex": "a+"}])
def test_a_form_is_not_drawn_by_lot_unless_the_user_samples(server, form, settings, temperature):
    body = sent(server, inference_args=settings, **form)
    assert body.get("temperature") == temperature


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"schema": Order, "answers_per_row": 2},
        {"schema": Order, "vote": 3},
        {"regex": "<think>.*</think>a"},
    ],
    ids=["free text", "samples", "a vote", "thinking"],
)
def test_what_should_vary_is_still_sampled(server, keywords):
    assert "temperature" not in sent(server, **keywords)


def test_equal_rows_with_labels_are_asked_once(server):
    server.respond = lambda _: "refund"
    rows = beam_vllm.run(["a"] * 5, handler(server), choices=LABELS)
    assert ([row["answer"] for row in rows], len(server.requests)) == (["refund"] * 5, 1)


def test_a_tables_completions_may_be_long(server):
    assert sent(server, kind=VLLMCompletionsModelHandler)["max_tokens"] == 256
    assert (
        sent(server, kind=VLLMCompletionsModelHandler, inference_args={"max_tokens": 5})[
            "max_tokens"
        ]
        == 5
    )


def test_a_loop_is_stopped_and_fails_unless_there_is_a_limit(server):
    server.intercept = lambda request: answer(request, "la la la", finish_reason="repetition")
    (row,) = beam_vllm.run(["a"], handler(server))
    assert (row["error_kind"], "repeating itself" in row["error"]) == ("invalid_output", True)
    assert "repetition_detection" in server.bodies[0]
    assert "repetition_detection" not in sent(server, inference_args={"max_tokens": 5000})


def scored(server, tokens, kind=VLLMChatModelHandler, text=None, **keywords):
    """The inference for a reply of these tokens, each with its probability."""
    logprobs = [math.log(probability) for _, probability in tokens]
    words = [word for word, _ in tokens]
    content = [{"token": w, "logprob": p} for w, p in zip(words, logprobs, strict=True)]
    given = {"tokens": words, "token_logprobs": logprobs}
    server.intercept = lambda request: answer(
        request,
        text or "".join(words).removesuffix("<|im_end|>"),
        logprobs={"content": content} if "messages" in request.body else given,
    )
    task = handler(server, kind).model_spec.task(keywords)
    task.table = TableOptions(confidence=True)
    request = task.prepare("a")[0]
    reply = server.intercept(Received("", {}, json.loads(request.payload))).body
    assert json.loads(request.payload)["logprobs"]
    result = task.read(request, json.dumps(reply).encode())
    return getattr(result, "inference", result)


@pytest.mark.parametrize("kind", [VLLMChatModelHandler, VLLMCompletionsModelHandler])
@pytest.mark.parametrize(
    ("labels", "tokens", "expected"),
    [
        (LABELS, [("ref", 0.6), ("und", 0.5), ("<|im_end|>", 0.9)], 0.6),
        (LABELS, [("card", 0.8), (" l", 0.5), ("ost", 0.1), ("<|im_end|>", 0.9)], 0.4),
        (["end", "end it"], [("end", 0.8), ("<|im_end|>", 0.5)], 0.4),
        (["是", "否"], [("", 0.8), ("否", 0.5), ("<|im_end|>", 0.1)], 0.4),
    ],
)
def test_a_labels_confidence_is_that_of_the_tokens_that_decide_it(
    server, kind, labels, tokens, expected
):
    inference = scored(server, tokens, kind, choices=labels)
    assert (inference.confidence, inference.field_confidences) == (pytest.approx(expected), {})
    assert inference.choices[0].logprobs is None


def test_each_field_has_the_confidence_of_its_own_value(server):
    thinking = [("<think>", 0.1), ('{"n": 3}', 0.1), ("</think>", 0.1)]
    tokens = [('{"', 0.1), ("who", 0.1), ('":{"', 0.1), ("name", 0.1), ('":', 0.1), (' "Zo', 0.5)]
    tokens += [("\ufffd", 0.8), ("\ufffd", 0.5), ('"},', 1), ('"n":', 0.1), ("1", 0.9), ("2", 0.5)]
    tokens += [(',"', 0.8), ('tags":', 0.1), ("[1,", 0.7), ("2]", 1), ("}", 0.1)]
    text = "".join(word for word, _ in thinking + tokens).replace("\ufffd\ufffd", "ë")
    inference = scored(server, thinking + tokens, text=text, schema={"type": "object"})
    expected = {("who", "name"): 0.2, ("n",): 0.36, ("tags",): 0.7}
    assert inference.field_confidences == pytest.approx(expected)
    assert inference.confidence == pytest.approx(0.2)


def test_a_confidence_needs_a_form_and_logprobs(server):
    with pytest.raises(ConfigError, match=r"confidence.*choices"):
        beam_vllm.run(["a"], handler(server), confidence=True)
    server.respond = lambda _: "refund"
    with pytest.raises(beam_vllm.EngineError, match="needs logprobs"):
        beam_vllm.run(["a"], handler(server), confidence=True, choices=LABELS)


def test_a_models_decimals_and_dates_are_typed_columns(server):
    class Invoice(pydantic.BaseModel):
        total: decimal.Decimal
        due: datetime.date

    server.respond = lambda _: '{"total": "19.99", "due": "2024-02-29"}'
    (row,) = beam_vllm.run(["a"], handler(server), schema=Invoice)
    assert (row["total"], row["due"]) == (decimal.Decimal("19.99"), datetime.date(2024, 2, 29))
