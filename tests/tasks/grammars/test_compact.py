"""Compact JSON, judged by the library that vLLM compiles it with."""

import gzip
import json

import pytest

import beam_vllm
from beam_vllm.testing import FakeEngine
from tests.support import launch_in_place_of_vllm
from tests.xgrammar_judge import judge


def record(required=(), **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
CASES = [
    (
        record("b", a=INTEGER, b=TEXT, c={"type": ["boolean", "null"]}),
        [{"b": 'é "x"\n'}, {"a": -1, "b": "", "c": None}, {"b": "a, b: c", "c": True}],
        [{}, {"a": 1}, {"b": 1}, {"b": "", "d": 1}],
    ),
    (
        record(a={"anyOf": [INTEGER, TEXT]}, b={"$ref": "#/properties/a/anyOf/0"}),
        [{"a": "x"}, {"a": 1, "b": 2}],
        [{"b": "x"}],
    ),
    (record(a=INTEGER, b=INTEGER), [{}, {"b": 1}, {"a": 1, "b": 2}], [{"a": 1.5}]),
    (
        record(**{'é "#//': {"enum": ["a\\", 1, None]}}),
        [{'é "#//': value} for value in ("a\\", 1, None)],
        [{'é "#//': "b"}],
    ),
    (
        {
            "type": "array",
            "items": {"anyOf": [{"$ref": "#/$defs/n"}, {"const": "none"}]},
            "minItems": 1,
            "maxItems": 3,
            "$defs": {"n": INTEGER | {"minimum": 1, "maximum": 5, "description": "Stars"}},
        },
        [[1], [5, "none", 2]],
        [[], [6], [1, 1, 1, 1]],
    ),
    (
        {"type": "array", "items": record("d", d=TEXT | {"format": "date"})},
        [[], [{"d": "2024-01-02"}] * 9],
        [[{"d": "soon"}]],
    ),
    (
        record(
            short=TEXT | {"minLength": 2, "maxLength": 3},
            long=TEXT | {"maxLength": 200},
            code=TEXT | {"pattern": r"^INV-\d"},
            at=TEXT | {"format": "date-time"},
            share={"type": "number", "minimum": 0},
            more={"$ref": "#"},
        ),
        [
            {"short": '"\n\\', "long": "x" * 199 + '"'},
            {"code": 'INV-2 "b"', "more": {"at": "2025-03-04T09:30:00", "share": 3e-08}},
        ],
        [
            *({"short": text} for text in ('"', '""""', "abcd")),
            *({"code": text} for text in ("INV-", "an INV-1")),
            {"long": "x" * 201},
            {"at": "2025-03-04T25:00:00"},
            {"more": {"share": -1}},
        ],
    ),
    (
        record(n=INTEGER | {"exclusiveMinimum": -113, "maximum": 1024.5}),
        [{"n": n} for n in range(-112, 1025)],
        [{"n": n} for n in (*range(-1200, -112), *range(1025, 11000))],
    ),
]


@pytest.fixture
def constraint_for(monkeypatch, script):
    """What a table job sends vLLM for a schema."""
    launch_in_place_of_vllm(monkeypatch, FakeEngine(script))

    def constraint_for(schema, **keywords):
        handler = beam_vllm.VLLMChatModelHandler("m", **keywords)
        beam_vllm.run(["a"], handler, schema=schema)
        return script.log()[-1]["body"]["structured_outputs"]

    return constraint_for


def test_the_grammar_takes_what_the_schema_does_on_one_line(constraint_for):
    for schema, valid, invalid in CASES:
        allows = judge({"grammar": constraint_for(schema)["grammar"]})
        assert [value for value in valid + invalid if allows(value)] == valid
        assert not allows(valid[1], indent=1)
        assert all(allows(value, separators=(",", ":")) for value in valid)


def test_other_schemas_and_back_ends_are_left_to_the_engine(constraint_for):
    for schema in (
        {"type": "object", "minProperties": 1},
        record(a=TEXT | {"format": "ipv6"}),
        record(a=TEXT) | {"additionalProperties": True},
    ):
        assert constraint_for(schema) == {"json": schema}
    for flags in (
        {"structured-outputs-config": {"backend": "outlines"}},
        {"reasoning-parser": "mistral"},
        {"tool-call-parser": "cohere_command4"},
    ):
        sent = constraint_for(record(a=TEXT), vllm_server_kwargs=flags)
        assert sent == {"json": record(a=TEXT)}


@pytest.mark.parametrize(
    ("field", "flags", "is_compact"),
    [
        (TEXT | {"maxLength": 9}, {}, True),
        (TEXT, {"reasoning-parser": "mistral"}, True),
        (TEXT | {"maxLength": 9, "pattern": "a"}, {}, False),
        ({"type": "array", "items": TEXT, "uniqueItems": True}, {}, False),
        ({"$ref": "#"}, {}, False),
        ({"anyOf": [INTEGER, {"$ref": "#/properties/a/anyOf/0"}]}, {}, False),
        ({"$ref": "#/properties/a/$defs/0", "$defs": {"0": INTEGER}}, {}, True),
        ({"$ref": "#/properties/a/$defs/b~1c", "$defs": {"b/c": INTEGER}}, {}, False),
        ({"$ref": "#/properties/a/$defs/b%20c", "$defs": {"b c": INTEGER}}, {}, False),
        ({"const": "::="}, {}, False),
    ],
)
def test_a_saved_reply_keeps_the_stamp_that_it_first_had(
    monkeypatch, tmp_path, field, flags, is_compact
):
    launch_in_place_of_vllm(monkeypatch, FakeEngine(lambda prompt, body: "{}"))
    handler = beam_vllm.VLLMChatModelHandler("m", vllm_server_kwargs=flags)
    beam_vllm.run(["a"], handler, schema=record(a=field), checkpoint_dir=str(tmp_path / "saved"))
    (part,) = (tmp_path / "saved").rglob("answers-*")
    stamp = json.loads(gzip.decompress(part.read_bytes()).splitlines()[1])["stamp"]
    assert ("compact" in stamp) == is_compact
