"""What vLLM is sent admits every value that the schema does, as xgrammar itself judges."""

import datetime
import decimal
import json
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

import beam_vllm
from beam_vllm import Request, VLLMChatModelHandler
from beam_vllm.engines import Endpoint
from beam_vllm.testing import FakeEngine
from tests.support import infer, launch_in_place_of_vllm
from tests.xgrammar_judge import judge, judge_of_texts

CHARACTERS = 'ab Z09-_@./"\\\n\t\r\x01<>{}é€日😀'
# Each pattern comes with texts that match it, in which "~" stands for any text.
PATTERNS = {
    "^INV-": ["INV-~"],
    r"\.pdf$": ["~.pdf"],
    r"\d{3}": ["~042~"],
    r"^[A-Z]{2}-\d{2,4}$": ["AB-12", "ZZ-0042"],
    r"^a$|^b|c$": ["a", "b~", "~c"],
    r'^a$|^b"$': ["a", 'b"'],
    r"^(?P<n>a{,2})b+?$": ["b", "aabb"],
    r"^(?:\x41|\/)[a-c\-]+?$": ["A-", "/ab"],
    r"^(yes|no)$": ["yes", "no"],
    r"^\w+\s\w+$": ["Zoë Ünal", "a\tb", "日本\u3000語"],
    r'^\d+" [^,é]{1,8}$': ['27" wide', '3" \\"\n😀è'],
    r"^.{2,300}$": ['"é', "x\\" * 100],
    r"^(?!-)[a-z-]+\b": ["a-b ~"],
    r"(?i)^abc$": ["ABC"],
    r"^(.)\1$": ['""'],
    r"^(a*)*[^\W\d]\S\D$": ['aaé"\n'],
    r"^C:\\[\]\[^-]+$": ["C:\\]^[-"],
}
FORMATS = {
    "date": ["2024-02-29"],
    "time": ["09:30:00", "23:59:59.25Z", "09:30:00+05:30"],
    "date-time": ["2025-03-04T09:30:00", "2025-12-31T23:00:00.123456-08:00"],
    "duration": ["P3DT4H", "PT1.5S", "-P1D"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "email": ["a.b+c@example.org"],
    "uri": ["https://example.org/a?b=c#d"],
    "ipv4": ["192.0.2.255"],
    "hostname": ["example.org"],
    "postcode": ['any "text"'],
}


def text(rng, length):
    return "".join(rng.choices(CHARACTERS, k=length))


def filled(rng, texts):
    return rng.choice(texts).replace("~", text(rng, rng.randrange(5)))


def scalar(rng):
    """A schema, and a function that draws one of its values."""
    least, span = rng.choice([0, 1, 3, 140]), rng.choice([0, 1, 20, 200])
    low = rng.choice([-1, 1]) * rng.randrange(10 ** rng.choice([1, 2, 4, 20]))
    high = low + rng.randrange(10 ** rng.choice([1, 3, 6]))
    pattern, name = rng.choice(list(PATTERNS)), rng.choice(list(FORMATS))
    labels = ['é "#//', "a\\", "::=", 1, 2.5, None, True]

    def of_pattern():
        return filled(rng, PATTERNS[pattern])

    def whole():
        return rng.choice([low, high, rng.randint(low, high)])

    string, integer, number = ({"type": kind} for kind in ("string", "integer", "number"))
    return rng.choice(
        [
            (string, lambda: text(rng, rng.randrange(9))),
            (string | {"minLength": least}, lambda: text(rng, least + rng.randrange(3))),
            (
                string | {"minLength": least, "maxLength": least + span},
                lambda: text(rng, least + rng.choice([0, span])),
            ),
            (string | {"pattern": pattern}, of_pattern),
            (string | {"pattern": pattern, "maxLength": 300}, of_pattern),
            (string | {"format": name}, lambda: rng.choice(FORMATS[name])),
            (integer | {"minimum": low, "maximum": high}, whole),
            (integer | {"exclusiveMinimum": low - 1}, whole),
            (integer | {"exclusiveMaximum": high + 1}, whole),
            (integer | {"minimum": 0.5, "multipleOf": 5}, lambda: 5 * rng.randint(1, 99)),
            (number | {"minimum": 0, "maximum": 1}, lambda: rng.choice([0, 3e-08, rng.random()])),
            (number | {"exclusiveMinimum": -2}, lambda: rng.choice([-1.2345678, 1e21, 7])),
            ({"enum": labels}, lambda: rng.choice(labels)),
            ({"type": ["boolean", "null"]}, lambda: rng.choice([True, False, None])),
            ({}, lambda: rng.choice([1.5, text(rng, 3), [None], {"a": {}}])),
        ]
    )


def nested(rng, depth):
    if not depth:
        return scalar(rng)
    (a, draw_a), (b, draw_b) = nested(rng, depth - 1), nested(rng, rng.randrange(depth))
    least, span = rng.randrange(3), rng.randrange(3)
    record = {"type": "object", "properties": {"a": a, 'é"': b}}

    def both():
        return {"a": draw_a(), 'é"': draw_b()}

    return rng.choice(
        [
            (record, lambda: {k: v for k, v in both().items() if rng.random() < 0.6}),
            (record | {"required": ["a", 'é"'], "additionalProperties": False}, both),
            (record | {"required": ["c"]}, lambda: both() | {"c": 1}),
            (record | {"additionalProperties": True}, lambda: both() | {"c": [1]}),
            (record | {"anyOf": [{"properties": {"a": {}}, "required": ["a"]}]}, both),
            ({"allOf": [{"properties": {"a": a}}, {"properties": {'é"': b}}]}, both),
            ({"type": "object", "additionalProperties": a}, lambda: {text(rng, 2): draw_a()}),
            (
                {"type": "object", "patternProperties": {"^x": a}, "additionalProperties": False},
                lambda: {"x" + text(rng, 2): draw_a()},
            ),
            (
                {"type": "array", "items": a, "minItems": least, "maxItems": least + span},
                lambda: [draw_a() for _ in range(least + rng.randint(0, span))],
            ),
            ({"type": "array", "items": a, "uniqueItems": True}, lambda: [draw_a()]),
            ({"type": "array", "prefixItems": [a]}, lambda: [draw_a(), draw_b()]),
            ({"anyOf": [a, b]}, lambda: rng.choice([draw_a, draw_b])()),
        ]
    )


def constraint_in(body):
    sent = body.get("structured_outputs")
    return sent or {"json": body["response_format"]["json_schema"]["schema"]}


def as_typed(rng, value):
    """The same value as a person or another program might give it."""
    if isinstance(value, dict):
        return {name: as_typed(rng, value[name]) for name in rng.sample([*value], len(value))}
    if isinstance(value, list):
        return [as_typed(rng, item) for item in value]
    is_whole = type(value) is int and abs(value) < 1e15
    return float(value) if is_whole and rng.random() < 0.5 else value


@pytest.fixture(params=["handler", "parser", "endpoint"])
def judges_for(request, monkeypatch, script, server):
    """For each schema, a function that says whether the server would allow a value."""
    launch_in_place_of_vllm(monkeypatch, FakeEngine(script))
    keywords = {
        "handler": {},
        "parser": {"vllm_server_kwargs": {"reasoning-parser": "mistral"}},
        "endpoint": {"engine": Endpoint(server.url)},
    }[request.param]

    def judges_for(schemas):
        rows = [Request(str(place), schema=schema) for place, schema in enumerate(schemas)]
        infer(rows, VLLMChatModelHandler("m", on_error="return", **keywords))
        bodies = server.bodies or [entry["body"] for entry in script.log()]
        bodies = sorted(bodies, key=lambda body: int(body["messages"][-1]["content"]))
        return [judge(constraint_in(body)) for body in bodies]

    return judges_for


def test_values_drawn_from_a_schema_are_allowed(judges_for):
    rng = random.Random(0)
    cases = [nested(rng, rng.randrange(3)) for _ in range(300)]
    cases += [
        ({"type": "string", "pattern": pattern}, lambda texts=texts: filled(rng, texts))
        for pattern, texts in PATTERNS.items()
    ]
    schemas = [{"type": "object", "properties": {"v": schema}} for schema, _ in cases]
    for schema, (_, draw), allows in zip(schemas, cases, judges_for(schemas), strict=True):
        for _ in range(6):
            value = {"v": draw()}
            assert jsonschema.Draft202012Validator(schema).is_valid(value)
            assert allows(value), (schema, value)


@pytest.fixture
def shown_for(monkeypatch, script):
    """Gives the replies that a job shows for these answers, once its grammar has taken each."""
    launch_in_place_of_vllm(monkeypatch, FakeEngine(script))

    def shown_for(answers, **form):
        examples = [{"text": f"example {n}", "answer": one} for n, one in enumerate(answers)]
        script.forget()
        job = {"prompt": "{text}", "example_answer": "answer", "examples_per_row": len(answers)}
        beam_vllm.run([{"text": "a"}], "m", examples=examples, **job, **form)
        body = script.log()[-1]["body"]
        replies = [turn["content"] for turn in body["messages"] if turn["role"] == "assistant"]
        allows = judge_of_texts(constraint_in(body))
        assert [reply for reply in replies if not allows(reply)] == [], form
        return list(map(json.loads, replies))

    return shown_for


def test_the_grammar_takes_each_example_as_it_is_shown(shown_for):
    rng = random.Random(0)
    for _ in range(25):
        fields = {name: nested(rng, rng.randrange(3)) for name in "abcd"}
        schema = {"type": "object", "properties": {name: one for name, (one, _) in fields.items()}}
        values = [{name: draw() for name, (_, draw) in fields.items()} for _ in range(4)]
        typed = [json.dumps(as_typed(rng, value) | {"unlisted": 1}) for value in values]
        shown = shown_for(typed, schema=schema)
        assert [one.keys() for one in shown] == [value.keys() for value in values]


@pytest.mark.parametrize(
    ("form", "given", "shown"),
    [
        ({"choices": ["a", "b"], "multi_label": True}, ["b, a", "none"], [["a", "b"], []]),
        ({"schema": {"enum": ["yes", "no"]}}, ["yes"], ["yes"]),
        ({"schema": datetime.datetime}, ["2025-03-04 09:30"], ["2025-03-04T09:30:00"]),
        (
            {"schema": {"type": "string", "format": "date-time"}},
            ["2025-03-04 09:30:00"],
            ["2025-03-04T09:30:00"],
        ),
    ],
)
def test_the_grammar_takes_examples_that_are_no_objects(shown_for, form, given, shown):
    assert shown_for(given, **form) == shown


class Part(pydantic.BaseModel):
    name: str = Field(min_length=1, max_length=40)
    parts: list["Part"] = []


class Order(pydantic.BaseModel):
    number: str = Field(pattern="^INV-")
    item: Part
    placed: pydantic.NaiveDatetime
    opens: datetime.time
    takes: datetime.timedelta
    share: float = Field(ge=0, le=1)
    price: Annotated[decimal.Decimal, Field(max_digits=6, decimal_places=2)]
    tags: set[Literal["gift", "rush"]]
    size: tuple[int, float]
    key: uuid.UUID
    site: pydantic.HttpUrl
    more: dict[str, Any]


def test_a_pydantic_model_can_hold_its_awkward_values(judges_for):
    order = Order(
        number="INV-2041",
        item=Part(name='Monitor, 27" wide', parts=[Part(name="Stand\nand screws")]),
        placed="2025-03-04T09:30:00",
        opens="09:30",
        takes=90.5,
        share=3e-08,
        price="1234.50",
        tags={"gift", "rush"},
        size=(2, 0.1234567),
        key=uuid.UUID(int=7),
        site="https://example.org/a",
        more={"a": [1, None]},
    )
    (allows,) = judges_for([Order])
    assert allows(order.model_dump(mode="json"))


def answer(server, reply, schema):
    server.respond = lambda prompt: reply
    handler = VLLMChatModelHandler("m", engine=Endpoint(server.url), on_error="return")
    (result,) = infer([Request("a", schema=schema)], handler)
    return result if isinstance(result, beam_vllm.Failure) else result.parsed


def test_a_rule_that_is_not_sent_is_described_and_checked(server):
    schema = {"type": "string", "pattern": "^INV-", "description": "The number."}
    assert answer(server, '"INV-1"', schema) == "INV-1"
    assert answer(server, '"1"', schema).kind == "invalid_output"
    assert constraint_in(server.bodies[0])["json"]["properties"]["whole_answer"] == {
        "type": "string",
        "description": 'The number. Must also meet: {"pattern": "^INV-"}',
    }


def test_a_repeated_item_of_a_set_counts_once(server):
    unique = {"type": "array", "uniqueItems": True, "minItems": 2}
    assert answer(server, '["b", "a", "b"]', set[Literal["a", "b"]]) == {"a", "b"}
    assert answer(server, '["b", "a", "b"]', {"anyOf": [unique, {"type": "null"}]}) == ["b", "a"]
    assert answer(server, '["b", "b"]', unique).kind == "invalid_output"
    assert answer(server, '["b", "b"]', {"type": "array"}) == ["b", "b"]


@pytest.mark.parametrize("schema", [list[str], {"type": "array"}])
def test_json_may_come_in_a_code_fence(server, schema):
    value = json.dumps(["```"])
    for reply in (f"```json\n{value}\n```", f"\n```\r\n{value}\r\n```\n", f"```JSON {value}```"):
        assert answer(server, reply, schema) == ["```"]
    for reply in (f"```json\n{value}", "```json\n[]\n```\nor\n```json\n[]\n```"):
        assert answer(server, reply, schema).kind == "invalid_output"
