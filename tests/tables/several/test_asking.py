"""Several questions for each row: what is asked, in which order, and which columns come of it."""

import itertools
import threading

import apache_beam as beam
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml
from apache_beam.yaml.yaml_transform import YamlTransform

import beam_vllm
import beam_vllm.yaml
from beam_vllm import AddAnswers, ConfigError, RowError, VLLMChatModelHandler
from beam_vllm.engines import Endpoint
from beam_vllm.io import WriteRows
from tests.support import finish, main, pipeline, read_csv, read_jsonl, stream_of
from tests.tables.several.conftest import (
    QUESTIONS,
    REFUND,
    RUNNERS,
    TICKETS,
    cells,
    question_of,
    text_of,
    ticket_of,
    triage,
    write_text,
)

ANSWERS = ("topic", "urgent", "refund_amount", "reply")
EXPECTED = [
    ("billing", "yes", 12.0, "Sorry about billing."),
    ("delivery", "no", None, "Sorry about delivery."),
    ("other", "no", None, "Sorry about other."),
]
ROWS = [{"id": n, "ticket": ticket} for n, ticket in enumerate(TICKETS)]
LONG = "My parcel has not come, and no one says yes or no. " * 100


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_question_is_a_column_and_the_row_has_one_set_of_counts(job, runner):
    report = job(output="out.parquet", **runner)
    rows = pq.read_table("out.parquet").to_pylist()
    assert cells(rows, *ANSWERS) == EXPECTED
    counts = ["finish_reason", "prompt_tokens", "completion_tokens", "error_kind", "error"]
    assert list(rows[0]) == ["id", "ticket", *ANSWERS, *counts]
    assert [row["prompt_tokens"] for row in rows] == [12, 9, 9]
    assert [one for one in job.asked if one[0] == "refund"] == [("refund", 0)]
    assert report.questions["refund"] == {"answered": 1, "unsure": 0, "failed": 0, "skipped": 2}
    assert report.labels["urgent"] == {"yes": 1, "no": 2}
    assert "refund: 1 answered, 2 skipped" in str(report)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_failed_question_costs_its_own_cells_and_those_that_need_it(job, runner):
    job.tickets = ["I paid 5! NO_topic", "I paid 7 NO_urgent NO_refund"]
    report = job(**runner)
    first, second = rows = read_csv()
    assert cells(rows, *ANSWERS) == [("", "yes", "", ""), ("billing", "", "", EXPECTED[0][3])]
    assert first["error"].startswith("topic: ") and "urgent" not in first["error"]
    assert second["error"].startswith("urgent, refund: ")
    assert ("reply", 0) not in job.asked and report.failed == 2


def test_without_all_rows_a_failed_row_keeps_its_other_answers_in_the_failed_file(job):
    job.tickets += ["I paid 7 NO_urgent"]
    job(all_rows=False)
    assert len(read_csv()) == 3
    assert cells(read_jsonl("out.csv.failed.jsonl"), "topic", "refund_amount") == [("billing", 7)]


def test_a_job_file_reads_each_questions_keys_as_it_reads_its_own(job, server):
    write_text("jobs/models.py", "import pydantic\nclass Refund(pydantic.BaseModel): amount: float")
    write_text("jobs/teams.txt", "billing\ndelivery\nother\n")
    pd.DataFrame(ROWS).to_csv("jobs/tickets.csv", index=False)
    write_text(
        "jobs/triage.yaml",
        f"""
        model: m
        engine: {server.url}
        engine_arg: {{dialect: vllm}}
        input: tickets.csv
        output: triaged.xlsx
        prompt: "{{ticket}}"
        max_tokens: 90
        min_confidence: 0.5
        questions:
          topic: {{prompt: "Which team should take it?", choices: "@teams.txt", student: true}}
          urgent: {{prompt: "Is it urgent?", choices: [yes, no], min_confidence: null}}
          refund: {{when: {{topic: Billing, urgent: yes, id: [0, 1]}}, schema: "models.py:Refund"}}
          reply: {{prompt: "Draft a reply about {{topic}}.", model: large, max_tokens: 7}}
        """,
    )
    assert main(["run", "jobs/triage.yaml"]) == 0
    table = pd.read_excel("jobs/triaged.xlsx", engine="calamine").astype(object)
    assert cells(table.where(table.notna(), None).to_dict("records"), *ANSWERS) == EXPECTED
    assert "topic_confidence" in table and "urgent_confidence" not in table
    limits = {question_of(one): one.body["max_tokens"] for one in server.requests}
    assert limits == {"topic": 90, "urgent": 90, "refund": 90, "reply": 7}


def test_run_gives_a_dataframe_its_columns(job, model):
    table = beam_vllm.run(pd.DataFrame(ROWS), model(), prompt="{ticket}", questions=QUESTIONS)
    assert table["refund_amount"].dtype == "float64"
    assert table["reply"].tolist() == [row[3] for row in EXPECTED]


def test_without_a_prompt_the_questions_are_about_the_only_column(job, model):
    assert cells(beam_vllm.run(TICKETS, model(), questions=QUESTIONS), *ANSWERS) == EXPECTED
    assert {ticket_of(request) for request in job.server.requests} == {*TICKETS}


def test_without_a_prompt_questions_that_name_cells_stand_alone(job, model):
    questions = {"gist": {"prompt": "Sum up {ticket}"}, "french": {"prompt": "Translate {gist}"}}
    beam_vllm.run(ROWS[2:], model(), questions=questions)
    assert text_of(job.server.requests[-1]) == "Translate Sum up Hello there"


def test_a_question_follows_a_conversation_as_one_more_turn(job, model, server):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    beam_vllm.run([{"messages": turns}], model(), questions={"a": {"prompt": "Was it polite?"}})
    assert server.bodies[0]["messages"] == [*turns, {"role": "user", "content": "Was it polite?"}]


@pytest.mark.parametrize("kind", ["dicts", "beam rows", "a stream"])
def test_a_transform_gives_the_same_answers(job, model, kind):
    given = [*ROWS, {"id": 3, "ticket": "Hm NO_urgent"}]
    p, rows = stream_of(given) if kind == "a stream" else (p := pipeline(), p | beam.Create(given))
    if kind == "beam rows":
        rows |= beam.Map(lambda row: beam.Row(id=int(row["id"]), ticket=str(row["ticket"])))
    answered, failures = rows | AddAnswers(model(), prompt="{ticket}", questions=QUESTIONS)
    as_dict = beam.Map(lambda row: row._asdict() if hasattr(row, "_asdict") else dict(row))
    outputs = finish(p, answered | as_dict, failures)
    rows = sorted(outputs.results, key=lambda row: row["id"])
    assert cells(rows, *ANSWERS) == [*EXPECTED, ("other", None, None, "Sorry about other.")]
    assert [(one.message[:7], one.answer["topic"]) for one in outputs.failures] == [
        ("urgent:", "other")
    ]


def test_write_rows_takes_a_failure_that_has_other_answers(job, model):
    with pipeline() as p:
        ask = AddAnswers(model(), prompt="{ticket}", questions=QUESTIONS, all_rows=False)
        _ = tuple(p | beam.Create([{"ticket": "Hm NO_urgent"}]) | ask) | WriteRows("out.jsonl")
    assert cells(read_jsonl("out.failed.jsonl"), "topic", "urgent") == [("other", None)]


def test_beam_yaml_takes_questions(job, server):
    config = {"model": "m", "engine": server.url, "engine_args": {"dialect": "vllm"}}
    config |= {"prompt": "{ticket}", "questions": QUESTIONS}
    steps = [{"type": "Create", "config": {"elements": ROWS}}, {"type": "Ask", "config": config}]
    spec = yaml.safe_dump({"type": "chain", "transforms": steps}, sort_keys=False)
    with pipeline() as p:
        rows = p | YamlTransform(spec, providers={"Ask": beam_vllm.yaml.Generate})
        _ = rows | WriteRows("out.jsonl")
    assert cells(sorted(read_jsonl("out.jsonl"), key=lambda row: row["id"]), *ANSWERS) == EXPECTED


def test_when_takes_columns_lists_and_fields(job, model):
    rows = [{"ticket": "I paid 3", "plan": plan} for plan in ("gold", "free", None)]
    questions = {
        "refund": {"schema": REFUND},
        "a": {"prompt": "A {refund.amount}", "when": {"plan": ["gold", None]}},
        "b": {"prompt": "B {refund_amount}", "when": {"refund.amount": "3.00", "plan": "free"}},
        "c": {"prompt": "C {b}"},
    }
    table = beam_vllm.run(rows, model(), prompt="{ticket}", questions=questions)
    assert cells(table, *"abc") == [
        ("A 3", None, None),
        (None, "B 3", "C B 3"),
        ("A 3", None, None),
    ]


def test_an_earlier_answer_wins_over_a_column_of_its_name(job, model):
    rows = [{"ticket": TICKETS[0], "topic": "other"}]
    table = beam_vllm.run(rows, model(), prompt="{ticket}", questions=QUESTIONS)
    assert cells(table, "topic", "topic_2", "reply") == [("other", "billing", EXPECTED[0][3])]


def test_a_row_that_lacks_the_column_of_when_fails_in_a_pipeline(job, model):
    ask = AddAnswers(model(), prompt="{ticket}", questions={"a": {"when": {"plna": "gold"}}})
    p = pipeline()
    (failure,) = finish(p, *(p | beam.Create([{"ticket": "Hi", "plan": "gold"}]) | ask)).failures
    assert "plna" in failure.message and "plan" in failure.message


@pytest.mark.parametrize(
    ("question", "named"),
    [
        ({"when": {"topic": "biling"}}, "billing"),
        ({"when": {"topic": ["billing", "sales"]}}, "sales"),
        ({"when": {"topik": "billing"}}, "topic"),
        ({"when": {"refund.amount": "much"}}, "much"),
        ({"when": {"refund.total": 1}}, "refund.amount"),
        ({"when": {"refund": 1}}, "refund_amount"),
        ({"when": {"last": "x"}}, "last"),
        ({"when": {"urgent": True}}, "quotes"),
        ({"when": "topic == 'billing'"}, "evaluated"),
        ({"when": {"id": {">": 1}}}, "evaluated"),
        ({"when": {"topic": []}}, "topic"),
        ({"prompt": "About {last}"}, "last"),
        ({"prompt": "About {topik}"}, "topik"),
        ({"choises": ["a"]}, "choices"),
        ({"answers_per_row": 2}, "whole job"),
        ({"output": "x.csv"}, "whole job"),
        ({"confidence": True}, "confidence"),
        ("Sum it up.", "prompt"),
    ],
)
def test_a_question_that_cannot_work_is_refused_by_name_before_any_request(job, question, named):
    with pytest.raises(ConfigError, match=f"(?s)'mine'.*{named}"):
        job(QUESTIONS | {"mine": question, "last": {"prompt": "Anything else?"}})
    assert not job.server.requests


@pytest.mark.parametrize(
    ("questions", "more"),
    [
        ({}, {}),
        (["topic"], {}),
        ({"error": {}}, {}),
        ({"a/b": {}}, {}),
        ({"Topic": {}, "topic": {}}, {}),
        ({"refund": {"schema": REFUND}, "refund_amount": {}}, {}),
        (QUESTIONS, {"answer_column": "mine"}),
        (QUESTIONS, {"output": "out.txt"}),
        ({"reply": {"prompt": "Reply."}}, {"min_confidence": 0.5}),
    ],
)
def test_a_job_whose_questions_make_no_sense_is_refused(job, questions, more):
    with pytest.raises(ConfigError, match="questions"):
        job(questions, **more)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_dependent_question_gets_the_fallbacks_answer_and_each_model_has_one_turn(job, runner):
    job.tickets = [f"I paid {n}" + " VAGUE" * (n % 2) for n in range(40)]
    questions = {
        "first": {"prompt": "Say hello.", "model": "large"},
        "topic": QUESTIONS["topic"] | {"min_confidence": 0.5, "fallback": "large"},
        "urgent": QUESTIONS["urgent"],
        "reply": QUESTIONS["reply"],
    }
    job(questions, **runner)
    turns = [name for name, _ in itertools.groupby(body["model"] for body in job.server.bodies)]
    assert turns == ["m", "large"]
    assert [row["topic_answered_by"] for row in read_csv()] == ["m", "large"] * 20


def test_labels_go_first_for_a_short_text_and_last_for_a_long_one(job):
    job.tickets = [TICKETS[0], LONG]
    job({name: QUESTIONS[name] for name in ("topic", "urgent")})
    prompts = [text_of(one) for one in job.server.requests]
    assert (
        sum(
            prompt.startswith(LONG) and prompt.endswith(("other only.", "yes or no only."))
            for prompt in prompts
        )
        == 2
    )
    assert sum(prompt.startswith("Classify") and LONG not in prompt for prompt in prompts) == 2


def test_a_prompt_does_not_depend_on_the_other_rows_or_questions(job):
    job.tickets = [TICKETS[0], LONG]
    job()
    together = {text_of(one) for one in job.server.requests if question_of(one) == "urgent"}
    alone = set()
    for number, job.tickets in enumerate([[TICKETS[0]], [LONG]]):
        job({"urgent": QUESTIONS["urgent"]}, output=f"{number}.csv")
        alone |= set(map(text_of, job.server.requests))
    assert alone == together


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_rows_questions_go_out_one_after_the_other(job, runner):
    job.tickets = [f"{n} {LONG}" for n in range(9)]
    job({name: {"prompt": f"Say {name}."} for name in "abc"}, max_in_flight=1, **runner)
    runs = [len(list(own)) for _, own in itertools.groupby(map(ticket_of, job.server.requests))]
    assert runs == [3] * 9


def test_a_server_that_is_no_vllm_first_reads_a_long_text_alone(job, server):
    read, early, second = set(), [], threading.Event()

    def cache_when_done(request):
        if "Say a." in text_of(request):
            second.wait(0.2)
            read.add(ticket_of(request))
        elif ticket_of(request) not in read:
            early.append(request)
            second.set()
        return triage(request)

    server.intercept = cache_when_done
    handler = VLLMChatModelHandler("m", engine=Endpoint(server.url))
    questions = {name: {"prompt": f"Say {name}."} for name in "abc"}
    table = beam_vllm.run([f"{n} {LONG}" for n in range(3)], handler, questions=questions)
    assert cells(table, *"abc") == [("Say a.", "Say b.", "Say c.")] * 3 and not early


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_question_that_fails_on_its_first_hundred_rows_stops_the_job(job, runner):
    job.tickets = [f"{n} NO_urgent" for n in range(150)]
    with pytest.raises(RowError, match="'urgent'"):
        job(**runner)


def test_a_student_takes_its_own_question_and_steers_the_next(job):
    job.tickets = [f"{'I paid' if n % 4 else 'My parcel'} in case {n}" for n in range(1200)]
    questions = {name: QUESTIONS[name] for name in ("topic", "urgent", "refund")}
    report = job(questions | {"topic": QUESTIONS["topic"] | {"student": True}})
    rows = read_csv()
    assert sum(row["topic_answered_by"] == "student" for row in rows) > 300
    assert all(bool(row["refund_amount"]) == (row["topic"] == "billing") for row in rows)
    assert len(job.asked) == len(set(job.asked)) and "topic: The student labelled" in str(report)


def test_the_jobs_examples_serve_each_question_that_they_have_answers_for(job):
    examples = [
        {"ticket": "I paid 9", "topic": "billing", "refund_amount": 9},
        {"ticket": "No parcel", "topic": "delivery", "refund_amount": None},
    ]
    job(examples=examples)
    shown = {
        question_of(one): [turn["content"] for turn in one.body["messages"][1::2]]
        for one in job.server.requests
        if "Classify" not in text_of(one) or question_of(one) == "urgent"
    }
    assert shown["topic"] == ["billing", "delivery"] and shown["urgent"] == shown["reply"] == []
    assert len(shown["refund"]) == 1


def test_a_preview_and_an_estimate_show_each_question(job):
    text = job(preview=1).text
    assert all(f"line 1: {name}" in text for name in QUESTIONS) and not job.server.requests
    assert "if topic is billing" in text
    report = job(estimate=True)
    assert "refund: about 1 requests" in report.text and "reply: about 3 requests" in report.text
    assert report.estimate.prompt_tokens.value == pytest.approx(30)
    job()
    assert job.asked == []


def test_with_one_question_a_template_may_name_a_column_that_is_called_like_the_answer(job, model):
    ask = AddAnswers(model(), prompt="{ticket}", system="The reference is {answer}.")
    p = pipeline()
    (row,) = finish(p, *(p | beam.Create([{"ticket": "Hi", "answer": "Hello"}]) | ask)).results
    assert row["answer_2"] == "Hi"
    assert job.server.bodies[0]["messages"][0]["content"] == "The reference is Hello."
