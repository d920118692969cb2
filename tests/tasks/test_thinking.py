"""Answers with a form, from models that think."""

import json

import pytest

import beam_vllm
from beam_vllm import ConfigError, EngineError, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint, SGLang
from beam_vllm.testing import FakeEngine
from tests.http_server import answer
from tests.template_server import TemplateServer, trl_templates

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
LABELS = ["card", "refund"]
PNG = b"\x89PNG not really"


def handler(server, **keywords):
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()), **keywords)


def is_thinking(prompt):
    turn = prompt.rpartition("QUESTION")[2]
    return turn.rfind("<think>") > turn.rfind("</think>")


def test_no_template_leaves_the_model_thinking_where_a_label_must_come():
    closed = 0
    for name in trl_templates():
        with TemplateServer(name) as server:
            server.write = lambda _: ("refund", "stop")
            (row,) = beam_vllm.run(["QUESTION"], handler(server), choices=LABELS)
        ((prompt, body),) = server.asked
        assert (name, row["answer"], is_thinking(prompt)) == (name, "refund", False)
        assert body["structured_outputs"] == {"choice": LABELS}
        closed += "messages" not in body
    assert closed > 10


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "glm5_3", "olmo3_think"])
@pytest.mark.parametrize(
    "form", [{"choices": ["1", "2"]}, {"regex": r"\d"}, {"schema": {"type": "integer"}}]
)
def test_the_handlers_close_the_thinking_too(name, form):
    with TemplateServer(name) as server:
        server.write = lambda _: ("1", "stop")
        chat = handler(server)
        (result,) = chat.run_inference(["QUESTION"], chat.load_model(), form)
    assert (result.inference.text, result.inference.reasoning) == ("1", None)
    assert server.asked[0][0].rstrip().endswith("</think>")


def test_free_text_follows_the_model():
    with TemplateServer("qwen3_5_think") as server:
        beam_vllm.run(["QUESTION"], handler(server))
    assert is_thinking(server.asked[0][0])


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("form", [{}, {"choices": LABELS}])
def test_mistrals_tokenizer_answers_though_it_takes_no_switches(thinking, form):
    with TemplateServer("mistral-common") as server:
        server.write = lambda _: ("card", "stop")
        rows = beam_vllm.run(["a", "b"], handler(server), thinking=thinking, **form)
    assert [row["answer"] for row in rows] == ["card", "card"]


def test_mistrals_tokenizer_lets_a_model_think_before_a_form():
    with TemplateServer("mistral-common") as server:
        server.write = lambda p: (
            "card" if p.endswith("[/THINK]") else "[THINK]Hm.[/THINK]A",
            "stop",
        )
        (row,) = beam_vllm.run(["a"], handler(server), choices=LABELS, thinking=True)
    assert (row["answer"], row["reasoning"]) == ("card", "Hm.")


def test_no_template_leaves_free_text_thinking_when_told_not_to():
    for name in trl_templates():
        with TemplateServer(name) as server:
            (row,) = beam_vllm.run(["QUESTION"], handler(server), thinking=False)
        ((prompt, _),) = server.asked
        assert (name, row["answer"], is_thinking(prompt)) == (name, "Yes", False)


@pytest.mark.parametrize(
    ("name", "thinking", "said"),
    [
        ("gptoss", False, "Reasoning: low"),
        ("glm5_3", False, "Reasoning Effort: Low"),
        ("inkling", False, "Thinking effort level: 0<"),
        ("muse_glimmer", False, "Reasoning strength: low"),
        ("muse_spark", False, "Reasoning strength: 8."),
        ("mistral_large_4", False, '"reasoning_effort": "low"'),
        ("mistral_medium_3_5", False, '"reasoning_effort": "none"'),
        ("mistral_medium_3_5", True, '"reasoning_effort": "high"'),
        ("gptoss", True, "Reasoning: medium"),
    ],
)
def test_a_template_with_no_switch_is_given_an_effort(name, thinking, said):
    with TemplateServer(name) as server:
        beam_vllm.run(["QUESTION"], handler(server), thinking=thinking)
    assert said in server.asked[0][0]


def test_a_model_that_is_told_not_to_think_can_still_call_tools():
    tools = {"tools": [{"type": "function", "function": {"name": "look_up"}}]}
    with TemplateServer("gptoss") as server:
        beam_vllm.run(["QUESTION"], handler(server), thinking=False, inference_args=tools)
    ((prompt, _),) = server.asked
    assert prompt.endswith("<|start|>assistant") and "Reasoning: low" in prompt


def test_the_users_own_effort_is_kept():
    with TemplateServer("gptoss") as server:
        effort = {"reasoning_effort": "high"}
        beam_vllm.run(["QUESTION"], handler(server), thinking=False, inference_args=effort)
    assert "Reasoning: high" in server.asked[0][0]


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "deepseek_r1_distill"])
def test_a_server_with_a_parser_thinks_once_for_a_form(name):
    with TemplateServer(name) as server:
        server.has_parser = True
        server.write = lambda _: ('<think>Two and two.</think>{"n": 4}', "stop")
        rows = beam_vllm.run(["a", "b"], handler(server), schema=SCHEMA, thinking=True)
    assert [(row["n"], row["reasoning"]) for row in rows] == [(4, "Two and two.")] * 2
    assert ["structured_outputs" in body for _, body in server.asked] == [True, True]


# What each model writes around its thinking, and after its answer.
SPECIAL_MARKS = {
    "gemma4": ("<|channel>thought\n", "<channel|>", ""),
    "muse_glimmer": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", ""),
    "inkling": (
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        "<|end_message|>",
    ),
    "mistral_large_4": ("[THINK]", "[/THINK]", ""),
}


@pytest.mark.parametrize("name", SPECIAL_MARKS)
@pytest.mark.parametrize("asked", [{}, {"thinking": True}, {"thinking": True, "choices": LABELS}])
def test_thinking_that_special_tokens_mark_is_not_in_the_answer(name, asked):
    opening, closing, end = SPECIAL_MARKS[name]

    def write(prompt):
        return "card" if prompt.endswith(f"Hm.{closing}") else f"{opening}Hm.{closing}card{end}"

    with TemplateServer(name) as server:
        server.write = lambda prompt: (write(prompt), "stop")
        (row,) = beam_vllm.run(["a"], handler(server), **asked)
    assert (row["answer"], row["reasoning"]) == ("card", "Hm.")


def test_muse_may_answer_at_once():
    with TemplateServer("muse_glimmer") as server:
        server.write = lambda _: (" to=user<|message|>Yes", "stop")
        assert beam_vllm.run(["a"], handler(server))[0]["answer"] == "Yes"


def test_a_loaded_model_asks_about_its_template_once_for_all_batches():
    with TemplateServer("deepseek_r1_distill") as server:
        chat = handler(server)
        model = chat.load_model()
        for _ in range(2):
            server.paths.clear()
            chat.run_inference(["a"], model, {"regex": "Yes"})
    assert server.paths == ["/tokenize", "/v1/completions"]


def test_the_users_other_switches_are_kept():
    switches = {"chat_template_kwargs": {"tone": "dry"}}
    for given in (switches, {"extra_body": switches}):
        with TemplateServer("qwen3") as server:
            beam_vllm.run(["QUESTION"], handler(server), regex="Yes", inference_args=given)
        ((prompt, body),) = server.asked
        assert body["chat_template_kwargs"]["tone"] == "dry"
        assert prompt.endswith("</think>\n\n")


def test_a_reasoning_parser_is_left_to_do_its_work():
    engine = FakeEngine(lambda _, body: json.dumps(sorted(body)))
    chat = VLLMChatModelHandler("m", engine=engine, vllm_server_kwargs={"reasoning-parser": "x"})
    (row,) = beam_vllm.run(["a"], chat, schema={"type": "array"})
    assert "chat_template_kwargs" not in row["answer"]


def think_first(prompt):
    if prompt.rpartition("QUESTION")[2].rstrip().endswith("</think>"):
        return '{"n": 4}', "stop"
    return "<think>" * (not is_thinking(prompt)) + "Two and two.</think>It is four.", "stop"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4_7"])
@pytest.mark.parametrize(
    "asked",
    [{"thinking": True}, {"inference_args": {"chat_template_kwargs": {"enable_thinking": True}}}],
)
def test_a_model_that_is_asked_to_think_does_so_and_then_answers_in_the_form(name, asked):
    with TemplateServer(name) as server:
        server.write = think_first
        (row,) = beam_vllm.run(
            ["QUESTION"], handler(server), schema=SCHEMA, confidence=True, **asked
        )
    (_, thought), (prompt, answered) = server.asked
    assert (row["n"], row["reasoning"], row["completion_tokens"]) == (4, "Two and two.", 4)
    assert row["confidence"] == pytest.approx(0.9**2)  # " 4" and the "}" that ends the number.
    assert ("structured_outputs" in thought, "structured_outputs" in answered) == (False, True)
    assert prompt.endswith("Two and two.</think>\n\n")
    assert answered["max_tokens"] > 16


def test_a_row_with_an_image_thinks_too():
    with TemplateServer("qwen3_5_think") as server:
        server.write = think_first
        rows = [{"text": "QUESTION", "photo": PNG}]
        (row,) = beam_vllm.run(
            rows, handler(server), prompt="{text}", image="{photo}", schema=SCHEMA, thinking=True
        )
    assert (row["n"], row["reasoning"]) == (4, "Two and two.")


def test_thinking_is_not_greedy_and_keeps_the_loop_guard():
    with TemplateServer("qwen3") as server:
        server.write = lambda _: ("<think>Hm, hm, hm", "repetition")
        (row,) = beam_vllm.run(["QUESTION"], handler(server), choices=LABELS, thinking=True)
    ((_, body),) = server.asked
    assert ("temperature" in body, "repetition_detection" in body) == (False, True)
    assert (row["error_kind"], "repeating" in row["error"]) == ("invalid_output", True)


def test_thinking_that_is_cut_off_fails_its_row():
    with TemplateServer("qwen3_5_think") as server:
        server.write = lambda _: ("Two and", "length")
        (row,) = beam_vllm.run(["QUESTION"], handler(server), schema=SCHEMA, thinking=True)
    assert "still thinking" in row["error"]


def test_a_model_that_cannot_think_still_answers_in_the_form():
    engine = FakeEngine(lambda _, body: "card" if "structured_outputs" in body else "Well, a card.")
    chat = VLLMChatModelHandler("m", engine=engine)
    (row,) = beam_vllm.run(["a"], chat, choices=LABELS, thinking=True)
    assert (row["answer"], row.get("reasoning")) == ("card", None)


def test_the_fake_engine_can_think():
    chat = VLLMChatModelHandler("m", engine=FakeEngine(lambda _: "<think>Hm.</think> refund"))
    (row,) = beam_vllm.run(["a"], chat, choices=LABELS, thinking=True)
    assert (row["answer"], row["reasoning"]) == ("refund", "Hm.")


def test_thinking_is_refused_where_it_would_do_nothing():
    classify = beam_vllm.VLLMClassifyModelHandler("m", engine=FakeEngine())
    for model in (classify, VLLMChatModelHandler("m", engine=SGLang())):
        with pytest.raises(ConfigError, match="thinking"):
            beam_vllm.run(["a"], model, choices=LABELS, thinking=True)


@pytest.mark.parametrize("steps", [{}, {"reask": 1}])
def test_a_server_that_gives_no_logprobs_is_paid_for_one_row(server, steps):
    server.respond = lambda _: '{"n": 1}'
    chat = VLLMChatModelHandler("m", engine=Endpoint(server.url))
    with pytest.raises(EngineError, match="logprobs"):
        beam_vllm.run(
            [f"row {n}" for n in range(50)], chat, schema=SCHEMA, confidence=True, **steps
        )
    assert len(server.requests) == 1


def test_json_in_a_code_fence_has_a_confidence(server):
    tokens = ["```json\n", '{"n":', " 1", "}", "\n```"]
    logprobs = {"content": [{"token": token, "logprob": -0.1} for token in tokens]}
    server.intercept = lambda request: answer(request, "".join(tokens), logprobs=logprobs)
    chat = VLLMChatModelHandler("m", engine=Endpoint(server.url))
    (row,) = beam_vllm.run(["a"], chat, schema=SCHEMA, confidence=True)
    assert (row["n"], round(row["confidence"], 2)) == (1, 0.82)
