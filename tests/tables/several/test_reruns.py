"""A job with several questions over several days: new questions, edits, corrections and scores."""

import shutil
from pathlib import Path

import pytest

from beam_vllm import ConfigError, evaluate
from tests.support import read_csv, read_jsonl
from tests.tables.several.conftest import QUESTIONS, RUNNERS, cells, triage, write_csv

RELEASED = Path(__file__).parents[2] / "data" / "released-records"
WORKERS = {"runner": "FnApiRunner", "direct_num_workers": 2}
WORKERS["direct_running_mode"] = "multi_processing"
ALL_RUNNERS = [*RUNNERS, pytest.param(WORKERS, id="workers")]


def only(*names):
    return {name: QUESTIONS[name] for name in names}


def each(question, *places):
    return [(question, place) for place in places or range(3)]


@pytest.mark.parametrize("runner", ALL_RUNNERS)
def test_a_new_question_needs_no_overwrite_and_is_the_only_one_asked(job, runner):
    job(only("topic", "refund"))
    job(only("urgent", "topic", "refund"), **runner)
    assert job.asked == each("urgent")
    assert cells(read_csv(), "urgent", "topic", "refund_amount")[0] == ("yes", "billing", "12.0")


def test_an_edited_question_is_asked_again_with_what_its_changed_answers_lead_to(job, server):
    job()
    server.intercept = lambda request: triage(_with_parcels_paid(request))
    job(QUESTIONS | {"topic": QUESTIONS["topic"] | {"prompt": "Which team takes it?"}})
    assert job.asked == [("refund", 1), ("reply", 1), *each("topic")]
    job()
    assert job.asked == [] and read_csv()[1]["reply"] == "Sorry about delivery."


def _with_parcels_paid(request):
    turn = request.body["messages"][-1]
    body = request.body | {
        "messages": [turn | {"content": turn["content"].replace("late", "paid")}]
    }
    return type(request)(request.path, request.headers, body)


@pytest.mark.parametrize(
    "change",
    [
        {"questions": only("topic", "urgent")},
        {"questions": None},
        {"questions": None, "retry_failed": True},
        {"prompt": "Ticket: {ticket}"},
        {"limit": 2},
    ],
)
def test_a_run_that_would_lose_answers_needs_overwrite(job, change):
    job()
    before = Path("out.csv").read_bytes()
    with pytest.raises(ConfigError, match="overwrite"):
        job(**change)
    assert Path("out.csv").read_bytes() == before and not job.server.requests
    job(**change, overwrite=True)


def test_another_input_is_refused(job):
    job()
    job.tickets = ["One", "Two", "Three"]
    with pytest.raises(ConfigError, match="another input"):
        job()


def test_a_new_question_that_fails_on_some_rows_still_gives_the_output(job):
    job.tickets[0] += " NO_urgent"
    job(only("topic"))
    job(only("topic", "urgent"))
    assert cells(read_csv(), "topic", "urgent")[:2] == [("billing", ""), ("delivery", "no")]


def test_a_repair_asks_only_the_failed_cells_even_without_the_checkpoint(job, server):
    job.tickets[0] += " NO_topic"
    job()
    shutil.rmtree("out.csv.checkpoint")
    with pytest.raises(ConfigError, match="retry_failed"):
        job()
    mended = QUESTIONS | {"topic": QUESTIONS["topic"] | {"prompt": "Say which team."}}
    server.intercept = lambda request: triage(_without(request, " NO_topic"))
    job(mended, retry_failed=True)
    assert job.asked == [("refund", 0), ("reply", 0), ("topic", 0)]
    job(mended)
    assert job.asked == [] and [row["error"] for row in read_csv()] == [""] * 3


def _without(request, text):
    turn = request.body["messages"][-1]
    body = request.body | {"messages": [turn | {"content": turn["content"].replace(text, "")}]}
    return type(request)(request.path, request.headers, body)


def test_fresh_asks_every_question_again(job):
    job()
    first = job.asked
    job(fresh=True)
    assert job.asked == first
    assert len(list(Path("out.csv.checkpoint").rglob("answers-*"))) == len(QUESTIONS)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_corrected_answer_steers_the_questions_that_need_it(job, runner):
    job()
    fixes = [{"id": 0, "topic": "other"}, {"id": 1, "topic": "billing", "urgent": "yes"}]
    job(corrections=fixes, **runner)
    assert job.asked == [("refund", 1), ("reply", 0), ("reply", 1)]
    rows = read_csv()
    assert cells(rows, "urgent", "refund_amount", "reply")[:2] == [
        ("yes", "", "Sorry about other."),
        ("yes", "0.0", "Sorry about billing."),
    ]
    assert cells(rows, "topic_answered_by", "urgent_answered_by")[0] == ("corrections", "m")
    job()
    assert job.asked == [] and read_csv() == rows


def test_in_a_marked_copy_an_answer_to_the_old_topic_is_asked_again_and_a_typed_one_stays(job):
    job()
    copy = read_csv()
    copy[0].update(topic="other", reply="My own words.", confirmed="x")
    copy[1].update(topic="billing", confirmed="x")
    copy[2].update(confirmed="x")
    write_csv("checked.csv", copy)
    expected = [("", "My own words."), ("0.0", "Sorry about billing."), ("", "Sorry about other.")]
    for asked in ([("refund", 1), ("reply", 1)], [], []):
        job(corrections="checked.csv")
        assert job.asked == asked and cells(read_csv(), "refund_amount", "reply") == expected
    lines = len(read_jsonl("out.corrections.jsonl"))
    job(corrections="checked.csv")
    assert len(read_jsonl("out.corrections.jsonl")) == lines
    for given in ([{"id": 1, "reply": "Sorry about delivery."}], None):  # The old one, on purpose.
        job(corrections=given)
        assert read_csv()[1]["reply"] == "Sorry about delivery."


def test_corrections_that_answer_no_question_are_refused(job):
    with pytest.raises(ConfigError, match="topic, urgent"):
        job(corrections=[{"id": 0, "team": "other"}])


def test_each_question_is_scored_on_the_rows_that_it_is_for(job):
    job(confidence=True)
    copy = [row | {"confirmed": "x"} for row in read_csv()]
    copy[0]["refund_amount"], copy[2]["urgent"] = "24", "yes"
    write_csv("checked.csv", copy)
    for _ in range(2):  # The second time, the model's own answers come from the job's records.
        fields = evaluate("out.csv", gold_table="checked.csv").scores[0].fields
        figures = {name: (one.rows, round(one.accuracy * one.rows)) for name, one in fields.items()}
        assert figures == {
            "topic": (3, 3),
            "urgent": (3, 2),
            "refund_amount": (1, 0),
            "reply": (3, 3),
        }
        assert fields["urgent"].confidence_column == "urgent_confidence"
        job(confidence=True, corrections="checked.csv")
    alone = evaluate("out.csv", gold_table="checked.csv", answer="urgent").scores[0]
    assert alone.accuracy == pytest.approx(2 / 3)


@pytest.mark.parametrize("runner", ALL_RUNNERS)
def test_a_released_job_with_one_question_gains_another_and_keeps_all_it_had(job, runner):
    """The sample was made by f36bb00 with the settings of `topic`, and a correction of row 2."""
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    for suffix in (".job.json", ".records.zst"):
        Path(f"out.csv{suffix}").rename(f".out.csv{suffix}")
    job.keys["engine_arg"] |= {"same_as": "http://127.0.0.1:8123/v1"}
    job(None, prompt="{ticket}\n\nWhich team?", choices=QUESTIONS["topic"]["choices"])
    assert job.asked == []
    for asked in (each("urgent"), []):
        job(only("topic", "urgent"), **runner)
        assert job.asked == asked
        assert [row["topic"] for row in read_csv()] == ["billing", "delivery", "billing"]


def test_an_emptied_answer_has_no_value_unless_it_may_not_have_been_asked(job, server):
    job.tickets[1] += " NO_urgent"
    job()
    copy = [row | {"confirmed": "x"} for row in read_csv()]
    copy[0]["urgent"], copy[2]["refund_amount"] = "", "5"
    write_csv("checked.csv", copy)
    server.intercept = lambda request: triage(_without(request, " NO_urgent"))
    report = job(corrections="checked.csv")
    assert cells(read_csv(), "urgent", "refund_amount") == [("", "12.0"), ("no", ""), ("no", "")]
    assert "1 of its corrections are not shown" in str(report)


def test_a_job_whose_rows_are_all_skipped_replaces_its_output(job):
    for number in (0, 9):
        job({"urgent": QUESTIONS["urgent"] | {"when": {"id": number}}})
    assert [row["urgent"] for row in read_csv()] == [""] * 3
