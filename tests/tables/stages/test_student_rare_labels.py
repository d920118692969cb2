"""The student and the labels that few rows have."""

import random
import re
from pathlib import Path

import pytest

import beam_vllm
from beam_vllm._tables.student import sample
from beam_vllm.testing import FakeEngine
from tests.support import read_jsonl, write_jsonl

USUAL = {
    "card": ["my visa card has expired", "the card does not work at the shop", "I forgot my pin"],
    "loan": ["what is the rate on a mortgage", "I want to repay my loan", "can I borrow more"],
}
FRAUD = [
    "someone stole my card and used it",
    "there is a payment that I never made, I think it is fraud",
    "a scammer tricked me into sending money",
    "my identity was stolen and an account was opened in my name",
    "unauthorised withdrawals are draining my account",
]
JOB = {"prompt": "»{text}", "choices": ["card", "loan", "fraud"], "student": True}


def table(rare_texts=(), hidden=0, count=5000, seed=0):
    """`said` is the model's label. The `hidden` rows are fraud, although no word shows it."""
    dice = random.Random(seed)
    labels = dice.choices([*USUAL], k=count - len(rare_texts))
    pairs = [(dice.choice(USUAL[label]), label) for label in labels]
    pairs = [(text, "fraud") for text, _ in pairs[:hidden]] + pairs[hidden:]
    pairs += [(text, "fraud") for text in rare_texts]
    numbers = dice.sample(range(10**7), count)
    return [
        {"text": f"Hello, {text}. Ref {number}", "said": said}
        for (text, said), number in zip(pairs, numbers, strict=True)
    ]


def model_of(rows):
    said = {row["text"]: row["said"] for row in rows}
    return {"model": "m", "engine": FakeEngine(lambda text: said[re.findall("»(.*)", text)[-1]])}


def run(rows, **settings):
    """Returns the answers for the fraud rows, the share that the student took, and its summary."""
    report = beam_vllm.run_job(input=rows, **model_of(rows) | JOB | settings)
    taken = sum(row["answered_by"] == "student" for row in report.table) / len(rows)
    answers = [row["answer"] for row in report.table if row["said"] == "fraud"]
    return answers, taken, " ".join(report.details["findings"]["student"])


@pytest.mark.parametrize("seed", range(2))
def test_five_plainly_worded_rows_in_5000_keep_their_label(seed):
    answers, taken, summary = run(table(FRAUD, seed=seed))
    assert answers == ["fraud"] * 5
    assert taken > 0.6
    assert "'fraud'" in summary and "'card'" not in summary


def test_they_keep_it_outside_the_sample_of_a_large_table(monkeypatch):
    monkeypatch.setattr(sample, "_LARGEST_POOL", 500)
    answers, taken, summary = run(table(FRAUD))
    assert answers == ["fraud"] * 5
    assert taken > 0.6 and "'fraud'" in summary


@pytest.mark.parametrize("known_by", ["name", "description", "example"])
def test_rows_like_a_label_are_found_among_many_with_new_words(known_by):
    clue = "fraud" if known_by == "name" else "phishing"
    rows, dice = table([f"{text}, {clue}" for text in USUAL["card"]], count=2000), random.Random(0)
    for row in rows[:500]:
        row["text"] += "".join(dice.choices("abcdefgh   ", k=40))
    settings = {
        "description": {"choices": {"card": "", "loan": "", "fraud": "Phishing or theft"}},
        "example": {"examples": [{"text": "a phishing mail", "answer": "fraud"}]},
    }
    answers, taken, _ = run(rows, **settings.get(known_by, {}))
    assert answers == ["fraud"] * 3 and taken > 0.4


def test_a_label_that_the_model_never_gave_is_named():
    _, taken, summary = run(table(count=2000))
    assert taken > 0.5 and "'fraud'" in summary


@pytest.mark.parametrize(("hidden", "seed"), [(8, 0), (20, 1), (20, 2), (100, 3)])
def test_it_stands_back_for_a_label_that_no_word_shows(hidden, seed):
    answers, taken, summary = run(table(hidden=hidden, seed=seed))
    assert answers == ["fraud"] * hidden and taken == 0
    assert "'fraud'" in summary and "student_may_miss" in summary


def test_a_user_may_give_a_label_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("in.jsonl", rows := table(hidden=20, count=2000))
    Path("job.yaml").write_text("input: in.jsonl\noutput: out.jsonl\nstudent_may_miss: fraud, loan")
    report = beam_vllm.run_job("job.yaml", **model_of(rows) | JOB)
    output = read_jsonl("out.jsonl")
    assert sum(row["answered_by"] == "student" for row in output) > 1200
    assert sum(row["answer"] == row["said"] for row in output) >= 1900
    assert "'loan', 'fraud'" in " ".join(report.summary)

    # The finished output may have lost rows of those labels, so it is not kept for another job.
    with pytest.raises(beam_vllm.ConfigError, match="student_may_miss"):
        beam_vllm.run_job(input="in.jsonl", output="out.jsonl", **model_of(rows) | JOB)


def test_a_default_gives_a_label_up_in_the_questions_that_have_it():
    rows = table(hidden=20, count=1000)
    questions = {"topic": {}, "again": {"choices": ["card", "loan"], "when": {"topic": "card"}}}
    job = JOB | model_of(rows) | {"input": rows, "questions": questions}
    report = beam_vllm.run_job(student_may_miss="fraud", **job)
    assert sum(row["topic_answered_by"] == "student" for row in report.table) > 400
    with pytest.raises(beam_vllm.ConfigError, match="student_may_miss"):
        beam_vllm.run_job(student_may_miss="frud", **job)
