"""What each engine is sent for a request, and how its replies are read."""

import json

import pytest

from beam_vllm import Failure, Request, VLLMChatModelHandler, VLLMCompletionsModelHandler
from beam_vllm.engines import Aphrodite, Command, Endpoint, LightLLM, LlamaCpp, SGLang, Spyre
from tests.http_server import Server, describe

TEXT, CHAT = VLLMCompletionsModelHandler, VLLMChatModelHandler
SCHEMA = {"type": "object"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
TAG = {"type": "structural_tag", "structures": [], "triggers": []}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "divide")]
COMMAND = Command(["serve", "{port}"])
SPYRE_1 = Spyre(version=1, batch_sizes=[1], prompt_lengths=[64], new_tokens=[20])


@pytest.fixture(scope="module")
def ask():
    def ask(engine, kind, **params):
        handler = kind("m", engine=Endpoint(server.url, dialect=engine), on_error="return")
        return handler.run_inference([Request("Hi", **params)], handler.load_model())[0].inference

    with Server() as server:
        server.intercept = describe
        yield ask


@pytest.mark.parametrize(
    ("engine", "kind", "params", "sent"),
    [
        (Aphrodite(), TEXT, {"vllm_xargs": {"a": 1}}, {"aphrodite_xargs": {"a": 1}}),
        (Spyre(), CHAT, {"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        (SPYRE_1, CHAT, {"max_tokens": 20}, {"max_tokens": 20}),
        (SGLang(), TEXT, {"top_k": 0}, {"top_k": -1, "max_tokens": 16}),
        (SGLang(), CHAT, {"include_stop_str_in_output": True}, {"no_stop_trim": True}),
        (SGLang(), CHAT, {"choices": ["a b", "1.5|("]}, {"regex": r"(a b|1\.5\|\()"}),
        (SGLang(), CHAT, {"grammar": "root ::= x"}, {"ebnf": "root ::= x"}),
        (SGLang(), CHAT, {"schema": SCHEMA}, {"response_format": FORMAT}),
        (SGLang(), CHAT, {"response_format": TAG}, {"response_format": TAG}),
        (SGLang(), CHAT, {"seed": 1, "temperature": 0}, {"seed": 1, "temperature": 0}),
        (LlamaCpp(), TEXT, {"stop": "."}, {"stop": ["."], "max_tokens": 16}),
        (LlamaCpp(), TEXT, {"schema": SCHEMA}, {"json_schema": SCHEMA, "max_tokens": 16}),
        (
            LlamaCpp(),
            CHAT,
            {"response_format": {"type": "json_object"}},
            {"response_format": FORMAT},
        ),
        (LlamaCpp(), CHAT, {"choices": ["a", '"\n']}, {"grammar": r'root ::= "a" | "\x22\x0a"'}),
        (LlamaCpp(), CHAT, {"logprobs": True}, {"logprobs": True, "top_logprobs": 1}),
        (
            LlamaCpp(),
            CHAT,
            {"tools": TOOLS, "tool_choice": TOOLS[1]},
            {"tools": TOOLS[1:], "tool_choice": "required"},
        ),
        (LightLLM(), TEXT, {"schema": SCHEMA}, {"response_format": FORMAT, "max_tokens": 16}),
        (LightLLM(), CHAT, {"top_k": 0}, {"top_k": -1, "do_sample": True}),
        (COMMAND, TEXT, {}, {"max_tokens": 16}),
        (COMMAND, CHAT, {"max_tokens": 5}, {"max_tokens": 5}),
        (None, CHAT, {"max_completion_tokens": 5}, {"max_tokens": 5}),
    ],
)
def test_translations(ask, engine, kind, params, sent):
    answer = ask(engine, kind, **params)
    # The stand-in's record fits no constraint, and is then the failure's raw text.
    body = json.loads(answer.raw if isinstance(answer, Failure) else answer.text)["body"]
    usual = {"model", "prompt", "messages", "chat_template_kwargs"} - sent.keys()
    assert {name: body[name] for name in body.keys() - usual} == sent


@pytest.mark.parametrize(
    ("engine", "kind", "params", "named"),
    [
        (Aphrodite(), TEXT, {"watermarking": True}, '"watermarking"'),
        (Spyre(), TEXT, {"prompt_logprobs": 1}, '"prompt_logprobs"'),
        (Spyre(), TEXT, {"echo": True, "logprobs": 0}, '"echo with logprobs"'),
        (SPYRE_1, TEXT, {"schema": SCHEMA}, 'Spyre 1.x engine does not support "schema"'),
        (SPYRE_1, TEXT, {"max_tokens": 21}, "raise new_tokens"),
        (SGLang(), TEXT, {"use_beam_search": True}, '"use_beam_search"'),
        (SGLang(), TEXT, {"seed": 1}, "enable-deterministic-inference"),
        (SGLang(), TEXT, {"structural_tag": "[1]"}, "must be a JSON object"),
        (
            SGLang(),
            TEXT,
            {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}},
            '"structured_outputs.whitespace_pattern"',
        ),
        (LlamaCpp(), TEXT, {"regex": "a+"}, '"regex"'),
        (LlamaCpp(), TEXT, {"min_tokens": 2}, '"min_tokens"'),
        (LlamaCpp(), TEXT, {"temperature": "0"}, "temperature must be of type int | float"),
        (LlamaCpp(), TEXT, {"max_tokens": -1}, "at least 1"),
        (LlamaCpp(), CHAT, {"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "not among the tools"),
        (LightLLM(), TEXT, {"n": 2}, '"n for completions"'),
        (LightLLM(), CHAT, {"choices": ["a"]}, '"choices"'),
        (LightLLM(), CHAT, {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        (COMMAND, CHAT, {"top_k": 5}, "dialect=VLLM()"),
    ],
)
def test_refusals(ask, engine, kind, params, named):
    failure = ask(engine, kind, **params)
    assert (failure.kind, failure.attempts) == ("invalid_request", 0)
    assert named in failure.message


def test_llama_cpp_logprobs_take_the_shape_of_completions(ask):
    tops = [{"token": "Z", "logprob": -0.5}]
    content = [{"token": text, "logprob": -len(text), "top_logprobs": tops} for text in ("ab", "c")]
    reply = {"answer_with": {"logprobs": {"content": content}}}
    logprobs = ask(LlamaCpp(), TEXT, logprobs=0, extra_body=reply).choices[0].logprobs
    assert logprobs.to_dict() == {
        "tokens": ["ab", "c"],
        "token_logprobs": [-2, -1],
        "text_offset": [0, 2],
        "top_logprobs": [{"ab": -2}, {"c": -1}],
    }


def test_sglang_scores_a_prompt_without_a_new_token(ask):
    logprobs = {"tokens": ["H", "i", " new"], "token_logprobs": [None, -1, -2]}
    reply = {"answer_with": {"text": "Hi new", "logprobs": logprobs}}
    answer = ask(SGLang(), TEXT, echo=True, logprobs=0, max_tokens=0, extra_body=reply)
    assert (answer.text, answer.choices[0].logprobs.token_logprobs) == ("Hi", [None, -1])


def test_lightllm_chat_loses_its_stop_string_and_keeps_its_reasoning(ask):
    message = {"role": "assistant", "content": "Yes.END", "reasoning_content": "Hmm"}
    answer = ask(LightLLM(), CHAT, stop="END", extra_body={"answer_with": {"message": message}})
    assert (answer.text, answer.choices[0].message.reasoning) == ("Yes.", "Hmm")
