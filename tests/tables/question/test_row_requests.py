"""What a row sends to the model: conversations, images, labels and its own settings."""

import json

import numpy as np
import pandas as pd
import pytest

import beam_vllm
from beam_vllm import Request, VLLMChatModelHandler, VLLMSelectModelHandler
from beam_vllm.testing import FakeEngine
from tests.support import infer
from tests.tables.shared import schema_of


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


def test_a_requests_own_settings_apply_to_its_row(handler, server):
    rows = [Request("yes", choices=["yes", "no"], max_tokens=3), Request('{"n": 1}')]
    answered = beam_vllm.run(
        rows, handler, schema=schema_of(n={"type": "integer"}), show_form=False
    )
    assert [(row["answer"], row["n"]) for row in answered] == [("yes", None), (None, 1)]
    (body,) = (body for body in server.bodies if body.get("max_tokens") == 3)
    assert body["structured_outputs"] == {"choice": ["yes", "no"]}


@pytest.mark.parametrize("dtype", [object, "category", "string"])
def test_labels_may_be_an_array(dtype):
    labels = pd.Series(["yes", "no", "yes"], dtype=dtype).unique()
    where = {"model_name": "m", "engine": FakeEngine(lambda _: "no")}
    chat, classify = VLLMChatModelHandler(**where), beam_vllm.VLLMClassifyModelHandler(**where)
    for row, handler, keywords in [
        ("a", classify, {"choices": labels}),
        ("a", classify, {"inference_args": {"choices": labels}}),
        ("a", chat, {"choices": labels, "thinking": True}),
        (Request("a", choices=labels), chat, {}),
        (Request("a", choices=labels), classify, {}),
    ]:
        assert beam_vllm.run([row], handler, **keywords)[0]["answer"] == "no"


@pytest.mark.parametrize(("space", "sent"), [(True, "Pick: a"), (False, "Pick:a")])
def test_the_space_before_a_choice_is_a_setting(script, space, sent):
    handler = VLLMSelectModelHandler("m", engine=FakeEngine(script))
    beam_vllm.run(["Pick:"], handler, choices=["a"], space_before_choice=space)
    assert sent in script.asked()
