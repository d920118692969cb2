"""Right answers that each prompt shows."""

import itertools
import json
import random
import re
from pathlib import Path

import apache_beam as beam
import openpyxl
import pandas as pd
import pytest

import beam_vllm
from beam_vllm import (
    AddAnswers,
    ConfigError,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
)
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.io import WriteRows
from beam_vllm.testing import FakeEngine
from tests.http_server import Reply, answer, error
from tests.support import main, pipeline, read_jsonl, write_jsonl

LABELS = ["card", "loan", "other"]
EXAMPLES = [
    {"text": "my card was stolen", "topic": "card"},
    {"text": "what is the interest on a loan", "topic": "loan"},
    {"text": "信用卡丢了", "topic": "card"},
    {"text": "申请贷款的利息", "topic": "loan"},
    {"text": "opening hours on sunday", "topic": "other"},
]
JOB = {"prompt": "Q: {text}", "choices": LABELS, "example_answer": "topic"}


def copy_the_nearest(request):
    if "input" in request.body:  # By these vectors, texts are alike if their first letters are.
        vectors = ([float(t[0] == c) + 0.01 for c in "mwo信申"] for t in request.inputs)
        return Reply(body={"data": [{"index": n, "embedding": v} for n, v in enumerate(vectors)]})
    if "messages" not in request.body:
        return answer(request, "done")
    turns = request.body["messages"]
    if len(json.dumps(turns)) > 1000:
        return error(400, "This model's maximum context length is 100 tokens.")
    return answer(request, turns[-2]["content"] if len(turns) > 2 else "other")


@pytest.fixture
def handler(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.intercept = copy_the_nearest
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


def shown(body):
    """The text of each example, and the row's last."""
    return [t["content"].rpartition("Q: ")[2] for t in body["messages"] if t["role"] == "user"]


def answers(texts, handler, examples=EXAMPLES, **settings):
    rows = beam_vllm.run([{"text": t} for t in texts], handler, examples=examples, **JOB | settings)
    return [row.get("answer") for row in rows]


def test_each_row_is_shown_the_examples_most_like_it_in_any_language(handler, server):
    texts = ["Stolen cards!", "loan interest", "贷款利息多少", "我的信用卡"]
    assert answers(texts, handler, examples_per_row=2, system="Be brief.") == [
        *("card", "loan", "loan", "card")
    ]
    for body in server.bodies:
        roles = [turn["role"] for turn in body["messages"]]
        assert roles == ["system", *["user", "assistant"] * 2, "user"]
        # What all rows share stays at the start, and the labels are listed once.
        assert "- card\n- loan\n- other\n" in body["messages"][1]["content"]
        assert str(body["messages"]).count("- loan") == 1


@pytest.mark.parametrize("front_end", ["run", "pipeline", "a later question"])
def test_rows_with_one_nearest_example_begin_alike_and_are_sent_together(
    front_end, handler, server
):
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijk", k=6)) for _ in range(12)]
    examples = [{"text": f"{word} " * 10, "topic": "card"} for word in words]
    rows = [{"text": f"{words[number % 12]} {number}"} for number in range(60)]
    one_at_a_time = VLLMChatModelHandler("m", engine=handler.model_spec.engine, max_in_flight=1)
    job = JOB | {"examples": examples, "examples_per_row": 3}
    if front_end == "pipeline":
        with pipeline() as p:
            _ = p | beam.Create(rows) | AddAnswers(one_at_a_time, **job)
    elif front_end == "run":
        beam_vllm.run(rows, one_at_a_time, **job)
    else:
        prompt, questions = job.pop("prompt"), {"first": {"prompt": "Why?"}, "topic": job}
        beam_vllm.run(rows, one_at_a_time, prompt=prompt, questions=questions)
    sent = [texts for texts in map(shown, server.bodies) if len(texts) > 1]
    assert len(sent) == 60
    assert all(len(texts) == 4 and texts[-2][:6] == texts[-1][:6] for texts in sent)
    assert len(list(itertools.groupby(texts[:-1] for texts in sent))) == 12


def test_a_rows_prompt_is_the_same_in_any_table(handler, server):
    answers(["my loan"], handler, examples_per_row=3)
    answers(["a stolen card", "my loan", "the loan"], handler, examples_per_row=3)
    alone, among_others = (body for body in server.bodies if shown(body)[-1] == "my loan")
    assert alone == among_others


def test_a_large_table_always_gives_the_same_examples(handler, server):
    """Saved answers depend on them."""
    draw = random.Random(0)
    words = ["card", "loan", "rate", "lost", "stolen", "fee", "贷款", "née"]
    texts = [f"{' '.join(draw.choices(words, k=3))} {number}" for number in range(70_000)]
    texts[69_000] = "card" + "!" * 400
    examples = [{"text": text, "topic": "card"} for text in texts]
    asked = ["lost card fee 68123", "贷款 rate", "card!!!!!!!!", "§§§", texts[5]]
    answers(asked, handler, examples, examples_per_row=3)
    places = {text: place for place, text in enumerate(texts)}
    chosen = {own: [places[text] for text in others] for *others, own in map(shown, server.bodies)}
    assert [chosen[text] for text in asked] == [
        [6812, 68121, 68123],
        [573, 55884, 55],
        [61037, 32348, 69000],
        [31928, 31926, 31924],
        [59553, 59555, 5955],
    ]


@pytest.mark.parametrize("count", [2, 10])
def test_a_row_never_sees_its_own_answer(count, handler, server):
    examples = [*EXAMPLES, {"text": " My card  was STOLEN", "topic": "card"}]
    answers([row["text"] for row in EXAMPLES], handler, examples, examples_per_row=count)
    for *others, own in map(shown, server.bodies):
        assert len(others) >= 2
        assert own not in [" ".join(text.lower().split()) for text in others]


def test_a_number_that_a_spreadsheet_rewrote_is_still_the_rows_own(handler, server):
    examples = [{"text": "1.50", "topic": "card"}, {"text": "2", "topic": "loan"}]
    answers([1.5], handler, examples)
    assert shown(server.bodies[0]) == ["2", "1.5"]


@pytest.mark.parametrize("name", ["e.csv", "e.xlsx"])
def test_a_row_does_not_see_itself_after_a_spreadsheet_saved_it(name, handler, server):
    frame = pd.DataFrame({"text": ["'@ann my card", "'-5 points", 7], "topic": "card"})
    (frame.to_excel if name.endswith("xlsx") else frame.to_csv)(name, index=False)
    answers(["@ann my card", "-5 points", "007"], handler, name)
    assert sorted(map(shown, server.bodies)) == [
        ["-5 points", "7", "@ann my card"],
        ["@ann my card", "-5 points", "007"],
        ["@ann my card", "7", "-5 points"],
    ]


def test_several_tables_add_up_and_only_their_settled_rows_count(handler, server):
    Path("a.csv").write_text("text,answer\none,card\ntwo,card\n")
    reviewed = pd.DataFrame({"text": ["two", "three", "four"], "answer": ["loan", "loan", None]})
    reviewed = reviewed.assign(prompt_tokens=3, confirmed=["x", None, "x"])
    answers(["a"], handler, ["a.csv", reviewed], example_answer=None)
    turns = [turn["content"].rpartition("Q: ")[2] for turn in server.bodies[0]["messages"]]
    assert turns == ["one", "card", "two", "loan", "a"]
    answers(["a"], handler, reviewed, example_answer="answer")
    assert shown(server.bodies[1]) == ["two", "three", "a"]


def test_examples_that_all_fit_are_the_same_for_every_row(handler, server):
    answers(["a loan", "a card"], handler, examples_per_row=5)
    assert [shown(body)[:-1] for body in server.bodies] == [[r["text"] for r in EXAMPLES]] * 2


def test_a_repeated_example_is_shown_once(handler, server):
    answers(["a loan"], handler, EXAMPLES * 4, examples_per_row=4)
    assert len({*shown(server.bodies[0])}) == 5


def test_equal_rows_still_share_their_answers(handler, server):
    texts = ["a stolen card", "loan interest"] * 20
    assert answers(texts, handler, examples_per_row=4) == ["card", "loan"] * 20
    assert len(server.requests) == 2


def test_wrong_examples_are_named_by_line_and_empty_ones_are_counted(handler, server, caplog):
    Path("e.csv").write_text("text,topic\nmy card,Card \nmy loan,laon\nhello,\n,card\n")
    with pytest.raises(ConfigError, match=r"(?s)line 3.*laon.*loan.*line 5.*empty"):
        answers(["a"], handler, "e.csv")
    assert not server.requests
    Path("e.csv").write_text("text,topic\nmy card,Card \nhello,\n")
    assert answers(["a"], handler, "e.csv") == ["card"]
    assert "1 of 2 examples" in caplog.text


def test_a_schemas_examples_come_from_its_fields_columns(handler, server):
    fields = {"item": {"type": "string"}, "count": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    examples = pd.DataFrame({"text": ["2 pens", "x"], "gold_count": [2, None], "Item": ["pen", ""]})
    job = {"prompt": "{text}", "schema": schema, "example_answer": ["gold_count", "Item"]}
    (row,) = beam_vllm.run([{"text": "3 pens"}], handler, examples=examples, **job)
    assert server.bodies[0]["messages"][1]["content"] == '{"item":"pen","count":2}'
    assert (row["item"], row["count"]) == ("pen", 2)
    with pytest.raises(ConfigError, match=r"row 1.*does not fit"):
        beam_vllm.run([{"text": "a"}], handler, examples=examples.assign(gold_count="two"), **job)


def test_a_completion_follows_its_examples_and_stops(handler, server):
    completions = VLLMCompletionsModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))
    examples = [{"word": "cat", "answer": "chat"}]
    beam_vllm.run([{"word": "dog"}], completions, prompt="{word} in French:", examples=examples)
    assert server.bodies[0]["prompt"] == "cat in French: chat\n\ndog in French:"
    assert server.bodies[0]["stop"] == ["\n\n"]


def test_classify_takes_examples():
    engine = FakeEngine(lambda text: "loan" if "loan" in text.rpartition("Q:")[2] else "card")
    classify = beam_vllm.VLLMClassifyModelHandler("m", engine=engine)
    with_examples, without = (
        beam_vllm.run([{"text": "a loan"}], classify, prompt="Q: {text}", choices=LABELS, **more)[0]
        for more in ({"examples": EXAMPLES, "example_answer": "topic"}, {})
    )
    assert with_examples["answer"] == "loan"
    assert with_examples["prompt_tokens"] > without["prompt_tokens"]


@pytest.mark.parametrize("too_long", ["fail", "truncate"])
def test_a_long_row_loses_examples_before_text(too_long, handler, server):
    rows = [{"text": "stolen card " * count} for count in (55, 200)]
    job = JOB | {"examples": EXAMPLES, "examples_per_row": 4, "too_long": too_long}
    fitted, longer = beam_vllm.run(rows, handler, **job)
    last = next(shown(b) for b in server.bodies[::-1] if shown(b)[-1] == rows[0]["text"])
    assert 1 < len(last) < 5
    assert (last[-2], fitted["answer"]) == ("my card was stolen", "card")
    if too_long == "truncate":
        assert (fitted["truncated"], longer["truncated"]) == (False, True)
        assert len(shown(server.bodies[-1])) == 1
    else:
        assert longer["error_kind"] == "invalid_request"


def test_changed_examples_ask_only_the_rows_whose_prompts_change(handler, server):
    texts, job = ["stolen card", "loan interest"], {"examples_per_row": 1, "checkpoint_dir": "c"}
    answers(texts, handler, **job)
    server.requests.clear()
    more = [*EXAMPLES, {"text": "the loan interest", "topic": "other"}]
    assert answers(texts, handler, more, **job) == ["card", "other"]
    assert [shown(body)[-1] for body in server.bodies] == ["loan interest"]


@pytest.mark.parametrize(("embedder", "expected"), [(None, "card loan"), ("e", "loan card")])
def test_every_front_end_chooses_the_same_examples(embedder, expected, handler, server):
    texts, expected = ["was a card stolen", "my loan interest"], expected.split()
    write_jsonl("in.jsonl", [{"text": text} for text in texts])
    write_jsonl("examples.jsonl", EXAMPLES)
    job = {"examples_per_row": 1, "embedder": embedder}
    assert answers(texts, handler, **job) == expected

    flags = f"run --model m --engine {server.url} --engine_arg dialect=vllm --input in.jsonl "
    flags += "--choices card,loan,other --examples examples.jsonl --example_answer topic "
    flags += "--examples_per_row 1" + " --embedding_model e" * bool(embedder)
    for name, runner in (("a.jsonl", []), ("b.jsonl", ["--runner", "FnApiRunner"])):
        for is_rerun in (False, True):
            server.requests.clear()
            assert main([*flags.split(), "--output", name, *runner]) == 0
            assert [row["answer"] for row in read_jsonl(name)] == expected
            assert bool(server.requests) != is_rerun

    job["embedder"] = embedder and VLLMEmbeddingsModelHandler("e", engine=Endpoint(server.url))
    with pipeline(workers=2) as p:
        rows = p | beam.Create([beam.Row(text=text) for text in texts])
        answered, _ = rows | AddAnswers(handler, examples="examples.jsonl", **JOB | job)
        _ = answered | WriteRows("beam.jsonl")
    assert {r["text"]: r["answer"] for r in read_jsonl("beam.jsonl")} == dict(
        zip(texts, expected, strict=True)
    )


PROMPTS = {"query": "query: ", "passage": "passage: "}
SENTENCE_FILE = "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("file", "config", "prefix"),
    [
        (SENTENCE_FILE, {"prompts": PROMPTS, "default_prompt_name": None}, "query: "),
        (SENTENCE_FILE, {"prompts": PROMPTS, "default_prompt_name": "passage"}, "passage: "),
        (SENTENCE_FILE, {"prompts": PROMPTS | {"Classification": "kind: "}}, "kind: "),
        ("config.json", {"task_instructions": PROMPTS}, "query: "),
        (SENTENCE_FILE, {"prompts": {}}, ""),
    ],
)
def test_an_embedder_gets_the_prefix_that_its_files_name(handler, script, file, config, prefix):
    Path("embedder").mkdir()
    write_jsonl(Path("embedder", file), [config])
    embedder = VLLMEmbeddingsModelHandler("embedder", engine=FakeEngine(script))
    answers(["my loan"], handler, examples_per_row=1, embedder=embedder)
    texts = ["my loan", *(example["text"] for example in EXAMPLES)]
    assert sorted(script.asked()) == sorted(prefix + text for text in texts)
    beam_vllm.run(["as it is"], embedder)
    assert script.asked()[-1] == "as it is"


def test_a_labelled_sample_serves_as_it_is(handler, server, capsys):
    write_jsonl("in.jsonl", [{"text": row["text"]} for row in EXAMPLES])
    flags = f"run --model m --engine {server.url} --engine_arg dialect=vllm --input in.jsonl"
    flags += " --choices card,loan,other"
    assert main(f"{flags} --sample 5 --output sample.xlsx".split()) == 0
    book = openpyxl.load_workbook("sample.xlsx")
    column = book.active.max_column + 1
    for line, cell in enumerate(["Topic", *(row["topic"] for row in EXAMPLES[:4])], 1):
        book.active.cell(line, column, cell)
    book.save("sample.xlsx")

    flags += " --examples sample.xlsx"
    assert main(f"{flags} --preview".split()) == 2  # Its `answer` column is the model's.
    assert "--example_answer" in capsys.readouterr().err
    flags += " --example_answer topic"
    assert main(f"{flags} --preview 1".split()) == 0
    assert re.findall(r"\[assistant\] (.*)", capsys.readouterr().out) == ["loan", "card", "loan"]

    server.requests.clear()
    assert main(f"{flags} --estimate 2".split()) == 0
    assert all(len(body["messages"]) >= 7 for body in server.bodies) and server.bodies
    assert main(f"{flags} --output out.csv".split()) == 0
    assert main(f"{flags} --examples_per_row 1 --output out.csv".split()) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"image": "{text}"}, "image"),
        ({"example_answer": "topik"}, "topic"),
        ({"prompt": "{text} {id}"}, "id"),
        ({"examples": []}, "no rows"),
        ({"examples": None}, "needs examples"),
        ({"examples_per_row": 0}, "examples_per_row"),
    ],
)
def test_mistakes_are_named_before_any_request(settings, named, handler, server):
    with pytest.raises(ConfigError, match=named):
        beam_vllm.run([{"text": "a", "id": 1}], handler, **JOB | {"examples": EXAMPLES} | settings)
    assert not server.requests
