"""Random sequences of runs, corrections and changes to the input, against a model of the rules.

Set SEQUENCES to try more than the usual few.
"""

import csv
import json
import os
import random
from pathlib import Path

import pytest

from tests.http_server import answer, error
from tests.support import write_jsonl

SEQUENCES, STEPS = int(os.environ.get("SEQUENCES", "25")), 12
# A prompt fails the texts that have its letter.
TEXTS = ["same", "same", "same", "easy", "hard A", "hard A", "hard B", "hard AB"]
FLAGS = ["", "", "", "--overwrite", "--overwrite", "--fresh", "--fresh --overwrite"]
FLAGS += ["--retry_failed"] * 2
REFUSED, INTERRUPTED = 2, 1


class Reference:
    """What the manual says. Rows are known by their ids."""

    def __init__(self):
        self.corrections = {}
        self.answers = {}  # The model's own, each with its prompt.
        self.prompt = None  # That of the run which wrote the output.
        self.is_repaired = False

    def action(self, prompt, flags):
        if "--retry_failed" in flags:
            return "keep" if self.prompt else "refuse"
        if "--overwrite" in flags or not self.prompt:
            return "ask"
        prompts = {own for own, _ in self.answers.values()} if self.is_repaired else set()
        if prompt not in {self.prompt, *prompts}:
            return "refuse"
        if "--fresh" in flags:
            return "ask" if prompts <= {prompt} else "refuse"
        return "keep" if self.is_repaired else "ask"

    def finish(self, prompt, flags, rows, latest):
        """Returns each row's answer. `latest` has the model's last answer to each question."""
        if self.action(prompt, flags) == "keep":
            self.is_repaired |= any(own != prompt for own, _ in self.answers.values())
            self.is_repaired &= bool(self.answers)
        else:
            stay = () if "--fresh" in flags else self.corrections
            self.answers = {n: a for n, a in self.answers.items() if n in stay and a[0] == prompt}
            self.is_repaired = False
        for row in rows:
            if row["id"] not in (*self.answers, *self.corrections) and prompt not in row["text"]:
                self.answers[row["id"]] = prompt, latest[prompt, row["text"]]
        self.prompt = prompt
        given = {number: text for number, (_, text) in self.answers.items()} | self.corrections
        return [given.get(row["id"], "") for row in rows]


class Person:
    """Uses the command over many days, and checks it after each run."""

    def __init__(self, seed, run, server):
        self.draw, self.command, self.reference = random.Random(seed), run, Reference()
        self.rows = [{"id": str(n), "text": text} for n, text in enumerate(TEXTS)]
        self.day, self.copies = 0, []
        self.latest, self.days = {}, {}  # The model's last answer to each question, and its day.
        self.paid, self.paid_twice, self.fresh_since = set(), [], None
        self.answers_left = None  # Until the server goes wrong.
        server.intercept = self.reply

    def reply(self, request):
        if self.answers_left == 0:
            return error(401)
        if request.is_probe:
            return None
        prompt, text = question = tuple(request.prompt.split(": "))
        if prompt in text:
            return error(400)
        self.answers_left = self.answers_left and self.answers_left - 1
        self.paid_twice += [question] if question in self.paid else []
        self.latest[question], self.days[question] = f"{prompt}, {text}, day {self.day}", self.day
        return answer(request, self.latest[question])

    def step(self):
        self.day += 1
        steps = [self.run] * 5 + [self.correct, self.give_a_copy] * 2
        steps += [self.interrupt, self.take_back, self.grow, self.reorder, self.add_a_column]
        self.draw.choice(steps)()

    def run(self, corrections=None, more=""):
        draw, reference = self.draw, self.reference
        prompt = draw.choice([reference.prompt or "A", "A", "B"])
        flags = f"{draw.choice(FLAGS)} {more}"
        action = reference.action(prompt, flags)
        write_jsonl("in.jsonl", self.rows)
        if "--fresh" in flags and action != "refuse":
            self.paid, self.fresh_since = set(), self.fresh_since or self.day
        before = files()
        status, _, err = self.command(
            f"--input in.jsonl --prompt '{prompt}: {{text}}' --temperature 0 --max_in_flight 1 "
            f"--all_rows --output out.csv {flags}"
        )
        print(self.day, prompt, flags, corrections, status)
        assert (status == REFUSED, self.paid_twice) == (action == "refuse", []), err
        self.paid |= {question for question, day in self.days.items() if day == self.day}
        if status == REFUSED:
            assert files() == before
            return
        reference.corrections |= corrections or {}
        if status == INTERRUPTED:
            assert self.answers_left == 0, err
            assert files().get("out.csv") == before.get("out.csv")
            return
        self.check(prompt, flags, status)

    def check(self, prompt, flags, status):
        reference = self.reference
        expected = reference.finish(prompt, flags, self.rows, self.latest)
        with open("out.csv", encoding="utf-8-sig", newline="") as file:
            self.copies.append(table := list(csv.DictReader(file)))
        assert [{name: row[name] for name in self.rows[0]} for row in table] == self.rows
        assert [row["answer"] for row in table] == expected
        corrected = {row["id"] for row in table if row.get("answered_by") == "corrections"}
        failed = {row["id"] for row in table if row["error_kind"]}
        assert corrected == set(reference.corrections)
        assert failed == {row["id"] for row in table} - corrected - set(reference.answers)
        assert status == (3 if failed else 0)
        if "--fresh" in flags:
            asked = (row["text"] for row in table if row["id"] in reference.answers)
            assert all(self.days[prompt, text] >= self.fresh_since for text in asked)
            self.paid = {question for question in self.paid if question[0] == prompt}
        self.fresh_since = None

    def interrupt(self):
        self.answers_left = self.draw.randrange(3)
        self.draw.choice([self.run, self.correct])()
        self.answers_left = None

    def correct(self):
        given = {row["id"]: f"mine, day {self.day}" for row in self.draw.sample(self.rows, 2)}
        write_csv([{"id": number, "answer": text} for number, text in given.items()])
        self.run(given, "--corrections given.csv")

    def give_a_copy(self):
        """Any earlier output, in which some rows are marked, and some changed but not marked."""
        if self.copies:
            table = [dict(row) for row in self.draw.choice(self.copies)]
            as_it_is, changed, forgotten = self.draw.sample(table, 3)
            changed["answer"] = forgotten["answer"] = f"mine, day {self.day}"
            changed["confirmed"] = as_it_is["confirmed"] = "x"
            write_csv(table)
            given = {row["id"]: row["answer"] for row in (as_it_is, changed)}
            self.run(given, "--corrections given.csv")

    def take_back(self):
        if self.reference.corrections:
            number = self.draw.choice(sorted(self.reference.corrections))
            del self.reference.corrections[number]
            lines = (path := Path("out.corrections.jsonl")).read_text().splitlines(keepends=True)
            path.write_text("".join(x for x in lines if json.loads(x)["row"]["id"] != number))

    def grow(self):
        text = self.draw.choice([*TEXTS, f"new {self.day}"])
        row = self.rows[0] | {"id": str(len(self.rows)), "text": text}
        self.rows.insert(self.draw.randrange(len(self.rows)), row)

    def reorder(self):
        self.draw.shuffle(self.rows)

    def add_a_column(self):
        self.rows = [{f"day{self.day}": self.draw.choice("xy")} | row for row in self.rows]


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write_csv(rows):
    with open("given.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_after_each_run_the_output_is_the_references(seed, run, server):
    person = Person(seed, run, server)
    for _ in range(STEPS):
        person.step()
