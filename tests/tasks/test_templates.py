"""Classify and chat on real models' templates."""

import time

import pytest

import beam_vllm
from beam_vllm import VLLMChatModelHandler, VLLMClassifyModelHandler, VLLMSelectModelHandler
from beam_vllm.engines import VLLM, Endpoint
from tests.http_server import answer, error
from tests.template_server import TemplateServer

# What comes right before the model's answer when it does not think, and the token that ends it.
ANSWERS = {
    "qwen3": ("</think>\n\n", "<|im_end|>"),
    "qwen3_5_think": ("</think>\n\n", "<|im_end|>"),
    "qwen3_thinking_2507": ("</think>\n\n", "<|im_end|>"),
    "glm4_7": ("<|assistant|></think>", "<|user|>"),
    "glm5_3": ("<think></think>", "<|user|>"),
    "deepseek_r1_distill": ("</think>\n\n", "<｜end▁of▁sentence｜>"),
    "deepseekv4_1_flash": ("</think>", "<｜end▁of▁sentence｜>"),
    "mistral-common": ("[/INST]", "</s>"),
    "gptoss": ("<|channel|>final<|message|>", "<|return|>"),
    "llama3_1": ("<|end_header_id|>\n\n", "<|eot_id|>"),
    "gemma": ("model\n", "<end_of_turn>"),
    "gemma3": ("model\n", "<end_of_turn>"),
}


def handler(server, kind=VLLMChatModelHandler):
    return kind("m", engine=Endpoint(server.url, dialect=VLLM()))


@pytest.mark.parametrize("name", ANSWERS)
def test_classify_reads_labels_where_the_answer_begins(name):
    before, end = ANSWERS[name]

    def weigh(prompt):
        if "- card\n- card lost\n- refund" not in prompt:
            return {}
        if prompt.endswith(before):
            return {"card": 0.9, "refund": 0.1}
        return {end: 0.8, " lost": 0.2} if prompt.endswith(f"{before}card") else {}

    with TemplateServer(name) as server:
        server.weigh = weigh
        labels = ["card", "card lost", "refund"]
        (row,) = beam_vllm.run(["a"], handler(server, VLLMClassifyModelHandler), choices=labels)
    assert dict(row["probabilities"]) == pytest.approx(
        {"card": 0.72, "card lost": 0.18, "refund": 0.1}, abs=1e-6
    )


def test_classify_takes_one_request_for_each_row():
    def requests_for(rows):
        server.paths.clear()
        beam_vllm.run(rows, handler(server, VLLMClassifyModelHandler), choices=["yes", "no"])
        return len(server.paths)

    with TemplateServer("qwen3") as server:
        server.weigh = lambda _: {"yes": 1}
        assert requests_for(list("abcdefgh")) - requests_for(["a"]) == 7


@pytest.mark.parametrize(("block_size", "is_cached"), [(16, True), (1000, False)])
def test_select_reads_from_the_cache_only_if_its_blocks_are_small(block_size, is_cached):
    reads = []
    with TemplateServer("qwen3") as server:
        server.block_size, server.weigh = block_size, lambda prompt: reads.append(prompt) or {}
        server.intercept = lambda request: "echo" in request.body and error(400)
        select = handler(server, VLLMSelectModelHandler)
        beam_vllm.run(["word " * 500], select, choices=["a b c", "d e f"])
    assert bool(reads) == is_cached


OPENS_THINKING = [name for name in ANSWERS if name.startswith(("qwen3_", "glm", "deepseek"))]


def chat_on(name, text, reason="stop", **keywords):
    with TemplateServer(name) as server:
        server.write = lambda _: (text, reason)
        rows = beam_vllm.run(["a", "b", "c"], handler(server), **keywords)
    assert server.paths.count("/detokenize") <= 1
    return rows[-1]


@pytest.mark.parametrize("name", OPENS_THINKING)
def test_thinking_that_the_template_opened_is_never_the_answer(name):
    row = chat_on(name, "It is good. </think>Positive")
    assert (row["answer"], row["reasoning"]) == ("Positive", "It is good.")
    row = chat_on(name, "It is good, or", "length")
    assert (row["error_kind"], "still thinking" in row["error"]) == ("invalid_output", True)


@pytest.mark.parametrize("name", [name for name in ANSWERS if name not in OPENS_THINKING])
def test_another_models_answer_is_whole_though_it_quotes_a_mark_or_is_cut_off(name):
    for text, reason in [("End it thus:\n</think>\nDone.", "stop"), ("It is good, or", "length")]:
        assert chat_on(name, text, reason)["answer"] == text


def test_a_cut_off_answer_does_not_wait_for_the_rows_behind_it():
    def write(_):
        # The rows behind are slow at first, so that they do not outrun a busy machine's client.
        time.sleep(0 if "/detokenize" in server.paths else 0.5)
        return "It is good, or", "length"

    with TemplateServer("qwen3") as server:
        server.write = write
        chat = VLLMChatModelHandler(
            "m", engine=Endpoint(server.url, dialect=VLLM()), max_in_flight=2
        )
        beam_vllm.run([f"row {n}" for n in range(40)], chat)
    assert server.paths.index("/detokenize") < 20


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7", "mistral-common"])
def test_without_thinking_a_cut_off_text_is_an_answer(name):
    switch = {"chat_template_kwargs": {"enable_thinking": False}}
    assert chat_on(name, "It is", "length", inference_args=switch)["answer"] == "It is"


def test_a_template_without_a_system_turn_is_shown_the_system_prompt_all_the_same():
    prompts = []
    with TemplateServer("gemma") as server:
        server.write = lambda prompt: prompts.append(prompt) or ("refund", "stop")
        (row,) = beam_vllm.run(["a"], handler(server), system="Be dry.", choices=["card", "refund"])
    assert (row["answer"], "Be dry." in prompts[-1]) == ("refund", True)


def test_marks_that_are_special_tokens_are_kept_for_a_model_told_to_think(server):
    def think(request):
        if request.body.get("skip_special_tokens", True):
            return answer(request, "thought\nHm.Yes")
        return answer(request, "<|channel>thought\nHm.<channel|>Yes")

    server.intercept = think
    switch = {"chat_template_kwargs": {"enable_thinking": True}}
    (row,) = beam_vllm.run(["a"], handler(server), inference_args=switch)
    assert (row["answer"], row["reasoning"]) == ("Yes", "Hm.")
