"""Labels with descriptions, and several labels for a row."""

import json
import math
from pathlib import Path

import pandas as pd
import pytest

import beam_vllm
from beam_vllm import ConfigError, Request, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.testing import FakeEngine
from tests.http_server import answer
from tests.support import generate, main

DESCRIBED = {"leak": "Water gets out, or in", "noise": "It is too loud"}
LISTED = "- leak: Water gets out, or in\n- noise: It is too loud\n"
FILES = {
    "a.json": json.dumps(DESCRIBED),
    "b.json": json.dumps([{"label": a, "description": b} for a, b in DESCRIBED.items()]),
    "c.csv": 'label,description\nleak,"Water gets out, or in"\nnoise,It is too loud\n',
    "d.csv": "\ufeffMeaning;Topic\r\nWater gets out, or in; leak\r\nIt is too loud;noise\r\n;\r\n",
    "e.txt": "label\tdescription\nleak\tWater gets out, or in\nnoise\tIt is too loud",
    "fenced.json": f"```json\n{json.dumps(DESCRIBED)}\n```\n",
    "f.xlsx": None,
    "g.parquet": None,
}


@pytest.fixture
def handler(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("It drips\n")
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


def test_descriptions_are_shown_and_the_answer_is_the_bare_label(handler, server):
    server.respond = lambda _: "leak"
    (row,) = beam_vllm.run(["a leak or a noise?"], handler, choices=DESCRIBED, checkpoint_dir="c")
    (result,) = generate([Request("It drips", choices=DESCRIBED)], handler).results
    assert (row["answer"], result.inference.text) == ("leak", "leak")
    for body in server.bodies:
        assert LISTED in body["messages"][0]["content"] + "\n"
        assert body["structured_outputs"] == {"choice": ["leak", "noise"]}
    other = DESCRIBED | {"noise": "It rattles"}
    beam_vllm.run(["a leak or a noise?"], handler, choices=other, checkpoint_dir="c")
    assert len(server.requests) == 3


def test_classify_shows_descriptions_and_resumes_in_any_order_of_labels(tmp_path):
    engine = FakeEngine(lambda text: "noise" if "too loud" in text else "leak")
    classify = beam_vllm.VLLMClassifyModelHandler("m", engine=engine)
    for choices in (DESCRIBED, dict(reversed(DESCRIBED.items()))):
        (row,) = beam_vllm.run(["a"], classify, choices=choices, checkpoint_dir=tmp_path)
        assert row["answer"] == "noise"


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_labels_with_descriptions(name, handler, capsys):
    frame = pd.DataFrame(DESCRIBED.items(), columns=["label", "description"])
    if FILES[name]:
        Path(name).write_text(FILES[name], newline="")
    else:
        (frame.to_excel if name.endswith("xlsx") else frame.to_parquet)(name, index=False)
    assert main(f"run --input in.txt --choices @{name} --preview".split()) == 0
    shown = capsys.readouterr().out
    assert (LISTED in shown, shown.count("\n- ")) == (True, 2)


def test_notes_above_the_header_are_no_labels(handler, capsys):
    lines = "".join(f'{label},"{description}"\n' for label, description in DESCRIBED.items())
    Path("labels.csv").write_text(f"\n# Exported: today\n# By: us\nlabel,description\n{lines}")
    assert main(["run", "--input", "in.txt", "--choices", "@labels.csv", "--preview"]) == 0
    shown = capsys.readouterr().out
    assert (LISTED in shown, shown.count("\n- ")) == (True, 2)


@pytest.mark.parametrize(
    "text",
    [
        "leak,Water gets out\nnoise,It is loud\n",
        "label,description\na,b\na,c\n",
        "label,description\n",
        "Our topics\n\nlabel\nleak\n",
    ],
)
def test_an_unclear_table_of_labels_is_refused(text, handler, capsys):
    Path("labels.csv").write_text(text)
    assert main(["run", "--input", "in.txt", "--choices", "@labels.csv", "--preview"]) == 2
    assert "labels.csv" in capsys.readouterr().err


def test_a_file_of_labels_in_another_encoding_takes_the_flag_that_is_advised(handler, capsys):
    Path("labels.txt").write_text("café\nthé\n", "cp1252")
    command = ["run", "--input", "in.txt", "--choices", "@labels.txt", "--preview"]
    assert (main(command), "--encoding" in capsys.readouterr().err) == (2, True)
    assert (main([*command, "--encoding", "cp1252"]), "- thé" in capsys.readouterr().out) == (
        0,
        True,
    )


def test_several_labels_come_once_each_in_the_given_order(handler, server):
    def reply(request):
        text = request.prompt.rpartition("\n")[2]
        return answer(request, text, logprobs={"content": [{"token": text, "logprob": -0.1}]})

    server.intercept = reply
    said = pd.DataFrame({"text": ['["noise","leak"]', '["leak","leak"]', "[]", '["rust"]']})
    rows = beam_vllm.run(said, handler, choices=DESCRIBED, multi_label=True, confidence=True)
    assert [list(one) for one in rows["answer"][:3]] == [["leak", "noise"], ["leak"], []]
    assert list(rows["confidence"][:3]) == pytest.approx([math.exp(-0.1)] * 3)
    assert rows["error_kind"][3] == "invalid_output"
    assert all(
        b["temperature"] == 0 and LISTED in b["messages"][0]["content"] for b in server.bodies
    )


def test_a_person_types_several_labels_or_none(handler, server):
    server.respond = lambda _: "[]"
    examples = [{"prompt": "a", "answer": "Noise; leak"}, {"prompt": "b", "answer": "None"}]
    beam_vllm.run(["c"], handler, choices=[*DESCRIBED], multi_label=True, examples=examples)
    replies = [turn["content"] for turn in server.bodies[0]["messages"][1::2]]
    assert replies == ['["leak","noise"]', "[]"]


def test_settings_that_cannot_serve_are_refused(handler):
    select = beam_vllm.VLLMSelectModelHandler("m", engine=FakeEngine())
    classify = beam_vllm.VLLMClassifyModelHandler("m", engine=FakeEngine())
    for model, settings, named in [
        (handler, {"multi_label": True}, "choices"),
        (handler, {"choices": DESCRIBED, "show_form": False}, "descriptions"),
        (handler, {"choices": {"a": 1}}, "choices"),
        (classify, {"choices": DESCRIBED, "multi_label": True}, "one label"),
        (select, {"choices": DESCRIBED}, "descriptions"),
    ]:
        with pytest.raises(ConfigError, match=named):
            beam_vllm.run(["a"], model, **settings)


def test_a_whole_number_in_a_column_of_floats_has_no_decimals(handler, server):
    films = pd.DataFrame({"title": ["Dune", "Up", "Pi"], "year": [2019, None, 3.14]})
    beam_vllm.run(films, handler, prompt="{title} of {year}")
    assert sorted(r.prompt for r in server.requests) == ["Dune of 2019", "Pi of 3.14", "Up of "]
