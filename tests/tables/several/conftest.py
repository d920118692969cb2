"""A scripted model for a job that sorts tickets, and a folder of its own for each test."""

import csv
import json
import math
import re
from pathlib import Path

import pytest

import beam_vllm
from tests.http_server import answer, error
from tests.support import write_jsonl

REFUND = {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}
QUESTIONS = {
    "topic": {"prompt": "Which team?", "choices": ["billing", "delivery", "other"]},
    "urgent": {"prompt": "Is it urgent?", "choices": ["yes", "no"]},
    "refund": {"when": {"topic": "billing"}, "schema": REFUND},
    "reply": {"prompt": "Draft a reply about {topic}.", "model": "large"},
}
TICKETS = ["I paid 12 twice!", "My parcel is late", "Hello there"]
RUNNERS = [pytest.param({}, id="local"), pytest.param({"runner": "FnApiRunner"}, id="beam")]


def text_of(request):
    return request.body["messages"][-1]["content"]


def question_of(request):
    cues = {"team": "topic", "urgent": "urgent", "JSON": "refund", "reply": "reply"}
    text = re.sub(r"NO_\w+", "", text_of(request))
    return next((name for cue, name in cues.items() if cue in text), "other")


def ticket_of(request):
    return re.sub(r"(?s)^Classify .*? only\.\n\n", "", text_of(request)).partition("\n\n")[0]


def triage(request):
    """A ticket fails the question that it says NO_ to. The small model is unsure of a VAGUE one."""
    if request.is_probe:
        return None
    question, ticket, is_small = (
        question_of(request),
        ticket_of(request),
        request.body["model"] == "m",
    )
    if f"NO_{question}" in ticket:
        return error(400, "Not this one.")
    topic = "billing" if "paid" in ticket else "delivery" if "parcel" in ticket else "other"
    said = {
        "topic": topic,
        "urgent": "yes" if "!" in ticket else "no",
        "refund": json.dumps({"amount": int([0, *re.findall(r"\d+", ticket)][-1])}),
    }.get(question, text_of(request).rpartition("\n\n")[2].replace("Draft a reply", "Sorry"))
    chance = 0.4 if "VAGUE" in ticket and is_small else 0.99
    scored = {"content": [{"token": said, "logprob": math.log(chance)}]}
    return answer(request, said, logprobs=scored if request.body.get("logprobs") else None)


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def cells(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


class Job:
    """Runs the job on `tickets`, and notes which question each of its requests was, about what."""

    def __init__(self, server):
        self.server, self.tickets = server, list(TICKETS)
        self.keys = {"model": "m", "engine": server.url, "engine_arg": {"dialect": "vllm"}}

    def __call__(self, questions=QUESTIONS, **more):
        write_jsonl("in.jsonl", [{"id": n, "ticket": one} for n, one in enumerate(self.tickets)])
        self.server.requests.clear()
        keys = {"input": "in.jsonl", "output": "out.csv", "prompt": "{ticket}", "temperature": 0}
        return beam_vllm.run_job(**self.keys | keys | {"questions": questions} | more)

    @property
    def asked(self):
        places = {ticket: place for place, ticket in enumerate(self.tickets)}
        return sorted((question_of(one), places[ticket_of(one)]) for one in self.server.requests)


@pytest.fixture
def job(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.intercept = triage
    return Job(server)


def write_text(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
