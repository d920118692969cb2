"""Random sequences of edits to a job's questions, its input and its corrections.

After each run, the output must be a function of those alone, and no answer is paid for twice.
Set SEQUENCES to try more than the usual few.
"""

import json
import os
import random
import zlib
from pathlib import Path

import pytest

from beam_vllm import BeamVLLMError, ConfigError, run_job
from tests.http_server import answer, error
from tests.support import read_csv, write_jsonl
from tests.tables.several.conftest import write_csv

SEQUENCES, STEPS = int(os.environ.get("SEQUENCES", "25")), 12
NAMES, LABELS = ("topic", "urgent", "refund", "reply"), ["a", "b"]
NEEDS_TOPIC = ("refund", "reply")


def settings_of(name, version):
    own = {"prompt": f"{name} {version}" + " {topic}" * (name == "reply")}
    own |= {"choices": LABELS} if name == "topic" else {}
    own |= {"when": {"topic": "a"}} if name == "refund" else {}
    return own | ({"model": "large"} if name == "reply" else {})


def models_answer(text, words):
    """It is None if the request fails, as a fifth do."""
    number = zlib.crc32(f"{text} {words}".encode())
    if number % 5 == 0:
        return None
    return LABELS[number // 5 % 2] if words.startswith("topic") else f"{words} on {text}"


class Person:
    """Uses a job over many days, and checks it after each run."""

    def __init__(self, seed, job):
        self.draw, self.job = random.Random(seed), job
        self.rows = [{"id": str(n), "text": f"text {n % 6}"} for n in range(8)]
        self.versions = {"topic": 0}
        self.written = {}  # The versions that the output was made with.
        self.corrections, self.paid, self.asked = {}, set(), []
        self.answers_left = None  # Until the server goes wrong.
        job.server.intercept = self.reply

    def reply(self, request):
        if self.answers_left == 0:
            return error(401)
        if request.is_probe:
            return None
        question = tuple(request.prompt.split("\n\n"))
        if (said := models_answer(*question)) is None:
            return error(400)
        self.answers_left = self.answers_left and self.answers_left - 1
        self.asked.append(question)
        return answer(request, said)

    def expected(self, row):
        """Returns a row's cells, the questions that fail, and the requests that it needs."""
        cells, failed, requests = dict.fromkeys(self.versions, ""), [], set()
        for name, version in self.versions.items():
            topic = cells.get("topic")
            if (name in NEEDS_TOPIC and not topic) or (name == "refund" and topic != "a"):
                continue
            question = (row["text"], f"{name} {version}" + f" {topic}" * (name == "reply"))
            if (said := self.corrections.get((row["id"], name))) is None:
                requests.add(question)
                said = models_answer(*question)
            cells[name] = said or ""
            failed += [name] * (said is None)
        return cells, failed, requests

    def is_refused(self):
        is_same_job = any(self.versions.get(name) == one for name, one in self.written.items())
        return bool(self.written) and not (
            self.written.keys() <= self.versions.keys() and is_same_job
        )

    def run(self, given=None):
        draw, job = self.draw, self.job
        write_jsonl("in.jsonl", self.rows)
        keys = job.keys | {"input": "in.jsonl", "output": "out.csv", "prompt": "{text}"}
        keys |= {"questions": {n: settings_of(n, one) for n, one in self.versions.items()}}
        keys |= {"temperature": 0, "max_in_flight": 1, "corrections": given and "given.csv"}
        keys |= draw.choice([{}] * 5 + [{"runner": "FnApiRunner"}])
        if self.is_refused():
            before = Path("out.csv").read_bytes()
            with pytest.raises(ConfigError, match="overwrite"):
                run_job(**keys)
            assert Path("out.csv").read_bytes() == before
            keys["overwrite"] = True
        elif self.written == self.versions and draw.random() < 0.3:
            keys["retry_failed"] = True
        self.corrections |= given or {}
        self.asked.clear()
        print(self.versions, given, keys)
        try:
            run_job(**keys)
        except BeamVLLMError as stop:
            assert self.answers_left == 0, stop
        else:
            self.check()
        needed = {one for row in self.rows for one in self.expected(row)[2]}
        assert len(self.asked) == len({*self.asked}) and {*self.asked} <= needed - self.paid
        self.paid.update(self.asked)

    def check(self):
        self.written, table = dict(self.versions), read_csv()
        assert [row["id"] for row in table] == [row["id"] for row in self.rows]
        for row in table:
            cells, failed, _ = self.expected(row)
            assert {name: row[name] for name in NAMES if name in row} == cells
            assert [name for name in self.versions if name in row["error"]] == failed

    def add(self):
        self.versions.setdefault(self.draw.choice(NAMES), 0)

    def edit(self):
        self.versions[self.draw.choice(list(self.versions))] = self.draw.randrange(3)

    def remove(self):
        self.versions.pop(self.draw.choice(NAMES[1:]), None)

    def correct(self):
        name = self.draw.choice(list(self.versions))
        given = {
            (row["id"], name): self.draw.choice(LABELS) for row in self.draw.sample(self.rows, 2)
        }
        write_csv("given.csv", [{"id": number, name: text} for (number, _), text in given.items()])
        self.run(given)

    def take_back(self):
        if self.corrections:
            del self.corrections[key := self.draw.choice(sorted(self.corrections))]
            lines = (path := Path("out.corrections.jsonl")).read_text().splitlines(keepends=True)
            keys = [(line["row"]["id"], line["question"]) for line in map(json.loads, lines)]
            path.write_text("".join(x for x, own in zip(lines, keys, strict=True) if own != key))

    def interrupt(self):
        self.answers_left = self.draw.randrange(6)
        self.run()
        self.answers_left = None

    def grow(self):
        number = len(self.rows)
        self.rows.insert(self.draw.randrange(number), {"id": str(number), "text": f"text {number}"})

    def step(self):
        steps = [self.run] * 4 + [self.add] * 3 + [self.edit, self.correct] * 2
        self.draw.choice([*steps, self.remove, self.take_back, self.interrupt, self.grow])()


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_after_each_run_the_output_follows_from_the_job(seed, job):
    person = Person(seed, job)
    for _ in range(STEPS):
        person.step()
    person.run()
