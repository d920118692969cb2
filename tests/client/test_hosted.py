"""What OpenAI's own API needs, on a loopback server."""

import json
import math

import jsonschema
import pydantic
import pytest

import beam_vllm
from beam_vllm import ConfigError, EngineError, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from tests.http_server import answer, error
from tests.support import generate, infer

STRICT = {
    "type": "json_schema",
    "json_schema": {"name": "answer", "schema": {"type": "object"}, "strict": True},
}


def handler(server, dialect=None):
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=dialect))


def test_strict_reaches_only_the_api_that_needs_it(server):
    for dialect in (None, VLLM()):
        assert infer(["{}"], handler(server, dialect), response_format=STRICT)[0].parsed == {}
    hosted, own = server.bodies
    assert hosted["response_format"] == STRICT
    assert own["structured_outputs"] == {"json": {"type": "object"}}


def test_openais_own_fields_pass_but_not_to_vllm(server):
    fields = {"service_tier": "flex", "store": True, "metadata": {"job": "a"}, "verbosity": "low"}
    infer(["a"], handler(server), **fields)
    assert fields.items() <= server.bodies[0].items()
    with pytest.raises(ConfigError, match="service_tier"):
        infer(["a"], handler(server, VLLM()), service_tier="flex")


def test_the_limit_takes_its_newer_name_only_where_the_older_is_refused(server):
    message = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use "
        "'max_completion_tokens' instead."
    )
    server.intercept = lambda request: "max_tokens" in request.body and error(400, message)
    answers = infer(["a"] * 600, handler(server), max_tokens=5)
    assert [reply.text for reply in answers] == ["A"] * 600
    limits = [body.get("max_completion_tokens") for body in server.bodies]
    assert 600 <= limits.count(5) < 610  # A row may stand in for the probe.
    assert limits.count(None) < 600


PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
    {"type": "text", "text": "Posi"},
    {"type": "text", "text": "tive"},
]


def replying(server, message, finish_reason="stop"):
    message = {"role": "assistant", **message}
    server.intercept = lambda r: answer(r, "", message=message, finish_reason=finish_reason)
    (row,) = beam_vllm.run(["a"], handler(server))
    return row


@pytest.mark.parametrize(
    "content",
    [PARTS, "Hm.</think>Positive", "[THINK]Hm.[/THINK]Positive", "◁think▷Hm.◁/think▷Positive"],
)
def test_thinking_is_never_the_answer(server, content):
    row = replying(server, {"content": content})
    assert (row["answer"], row["reasoning"]) == ("Positive", "Hm.")


@pytest.mark.parametrize("text", ["End with `</think>`.", "Use <think> and\n</think>\nthus."])
def test_an_answer_may_quote_the_marks(server, text):
    assert replying(server, {"content": text})["answer"] == text


@pytest.mark.parametrize(
    ("message", "reason", "said"),
    [
        ({"content": None, "refusal": "I cannot help."}, "stop", "refused: I cannot help."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "stop", "refused: No."),
        ({"content": "Half an ans"}, "content_filter", "content filter"),
        ({"content": None}, "length", "cut off before it began"),
        ({"content": PARTS[:1]}, "length", "still thinking"),
    ],
)
def test_a_reply_that_is_no_answer_fails_with_its_reason(server, message, reason, said):
    row = replying(server, message, reason)
    assert (row["error_kind"], said in row["error"]) == ("invalid_output", True)


def test_an_account_without_credit_ends_the_job_at_once(server):
    server.intercept = lambda _: error(429, "Quota exceeded.", code="insufficient_quota")
    with pytest.raises(EngineError, match=r"Quota exceeded.*account"):
        generate(["a"], handler(server))
    assert len(server.requests) == 1


def as_openai(value):
    """Refuses a root that is no object, and otherwise puts the value in the schema's one field."""

    def reply(request):
        schema = request.body["response_format"]["json_schema"]["schema"]
        if schema.get("type") != "object":
            return error(400, "schema must be a JSON Schema of 'type: \"object\"'")
        (name,) = schema["required"]
        jsonschema.validate({name: value}, schema)
        tokens = [f'{{\n  "{name}": ', json.dumps(value), "\n}"]
        scored = [{"token": token, "logprob": math.log(0.5)} for token in tokens]
        return answer(request, "".join(tokens), logprobs={"content": scored})

    return reply


def test_a_list_of_labels_is_wrapped_in_an_object_and_resumes(server, tmp_path):
    server.intercept = as_openai(["b", "a"])
    job = {"choices": ["a", "b"], "multi_label": True, "confidence": True}
    for _ in range(2):
        (row,) = beam_vllm.run(["x"], handler(server), checkpoint_dir=tmp_path, **job)
        assert (row["answer"], row["confidence"]) == (["a", "b"], pytest.approx(0.5))
    assert len(server.requests) == 1


class Tree(pydantic.BaseModel):
    twigs: list["Tree"]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string"}, 'a "}" b'),
        ({"anyOf": [{"type": "null"}, {"type": "object"}]}, {"whole_answer": 1}),
        ({"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}}, [1, [[2]]]),
        (
            {"type": "array", "prefixItems": [{"type": "integer"}, {"$ref": "#/prefixItems/0"}]},
            [1, 2],
        ),
        (list[Tree], [{"twigs": [{"twigs": []}]}]),
        (Tree, {"twigs": []}),
    ],
)
def test_any_root_that_is_no_object_is_wrapped_and_unwrapped(server, schema, value):
    server.intercept = as_openai(value)
    assert json.loads(infer(["x"], handler(server), schema=schema)[0].text) == value


def test_only_our_own_temperature_gives_way_to_a_model_that_refuses_it(server):
    message = "Unsupported value: 'temperature' does not support 0 with this model."
    server.intercept = lambda request: "temperature" in request.body and error(400, message)
    job = {"schema": {"type": "object"}, "flatten": False}
    assert beam_vllm.run(["{}"], handler(server), **job)[0]["answer"] == {}
    (row,) = beam_vllm.run(["{}"], handler(server), inference_args={"temperature": 0}, **job)
    assert "temperature" in row["error"]
