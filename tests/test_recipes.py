"""The recipes of examples/, on a scripted model. tests/real runs them on vLLM."""

import functools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from beam_vllm import run_job
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.testing import FakeEngine
from tests.http_server import Received, Reply
from tests.support import launch_in_place_of_vllm, read_csv, read_jsonl, run_program, write_jsonl


@pytest.fixture
def model(monkeypatch, tmp_path):
    """Puts a function in place of every model, and gives one that lists the newly asked prompts."""
    monkeypatch.chdir(tmp_path)
    log = tmp_path / "prompts.log"

    def asked():
        prompts = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(map(json.loads, prompts))

    def answer_with(respond):
        def logged(prompt, body):
            with open(log, "a") as file:
                file.write(json.dumps(prompt) + "\n")
            return respond(prompt, body)

        launch_in_place_of_vllm(monkeypatch, FakeEngine(logged))
        return asked

    return answer_with


def test_the_categories_come_from_the_topics_and_then_label_the_rows(model):
    def respond(prompt, body):
        if "Name the general topic" in prompt:
            return "Payment." if "charged" in prompt else "parcels"
        if "broad categories" in prompt:
            found = [("Money", "Payments"), ("Café", "Parcels")]
            return json.dumps([{"label": label, "description": text} for label, text in found])
        return "money" if "charged" in prompt else "other"

    asked = model(respond)
    Path("in.csv").write_text("Text;answer\ncharged twice;a\ncharged again;b\nlate;c\n;d\n")
    words = ["in.csv", "text", "--output=found.json", "--categories=2"]
    assert run_program("find_categories", *words) == 0
    assert "payment, parcels\n" in next(one for one in asked() if "broad categories" in one)
    assert list(json.loads(Path("found.json").read_text())) == ["money", "café", "other"]
    assert "your edits" in run_program("find_categories", *words)
    Path("blank.csv").write_text("id,text\n1,\n")
    assert "No row" in run_program("find_categories", "blank.csv", "text", "--output=none.json")
    assert (asked(), Path("none.json").exists()) == ([], False)

    report = run_job(model="m", input="in.csv", prompt="{text}", choices="@found.json", limit=3)
    assert [row["answer_2"] for row in report.table] == ["money", "money", "other"]


def test_each_record_is_judged_against_its_nearest_and_only_once(model):
    def respond(prompt, body):
        if "messages" in body:
            return "yes" if prompt.count("red kettle") == 2 else "no"
        return [float(word in prompt) for word in ("red", "blue", "kettle", "tent")]

    asked = model(respond)
    Path("a.csv").write_text("id,name\n007,red kettle\n008,\n009,blue tent\n")
    Path("b.csv").write_text("id,name\n1,red tent\n2,tent\n3,red kettle\n4,kettle\n")
    words = ["a.csv", "b.csv", "--left={name}", "--right={name}", "--output=pairs.csv"]
    words += ["--model=m", "--embedding_model=e"]
    assert run_program("match_records", *words, "--candidates=2") == 3
    pairs = [(row["left_id"], row["right_id"], row["same"]) for row in read_csv("pairs.csv")]
    assert pairs == [
        ("007", "3", "yes"),
        ("007", "4", "no"),
        ("009", "2", "no"),
        ("009", "1", "no"),
    ]
    assert [row["id"] for row in read_jsonl("pairs.csv.left.parquet.failed.jsonl")] == ["008"]

    asked()
    Path("a.csv").write_text("id,name\n007,red kettle\n008,kettle\n009,blue tent\n")
    assert run_program("match_records", *words, "--candidates=2") == 0
    assert len(asked()) == 3  # The mended record's vector, and its two pairs.

    ids = [{"id": 2**53 + 1, "name": "red kettle"}, {"id": None, "name": "blue tent"}]
    write_jsonl("a.jsonl", ids)
    assert "overwrite" in run_program("match_records", "a.jsonl", *words[1:], "--candidates=1")
    assert run_program("match_records", "a.jsonl", *words[1:], "--candidates=1", "--overwrite") == 0
    assert (asked(), Path("pairs.csv").read_text().count(f"\n{2**53 + 1},red")) == ([], 1)


def test_the_best_three_of_each_query_are_kept_by_our_score(server, monkeypatch, tmp_path):
    def score(request):
        passages = enumerate(request.body["documents"])
        data = [{"index": place, "score": int(passage) / 10} for place, passage in passages]
        return Reply(body={"data": data, "usage": {"prompt_tokens": 1}})

    server.intercept, engine = score, Endpoint(server.url, dialect=VLLM())
    monkeypatch.setattr(Received, "is_probe", False)
    monkeypatch.setattr("beam_vllm.run_job", functools.partial(run_job, engine=engine))
    monkeypatch.chdir(tmp_path)
    hits = [f"{query},{number},{-number}" for number in (3, 1, 5, 2, 4, 5) for query in "ab"]
    Path("hits.csv").write_text("\n".join(["Query,passage,score", *hits, "c,7,0"]))
    assert run_program("rerank", "hits.csv", "--output=best.jsonl") == 0
    best = [row["Query"] + row["passage"] for row in read_jsonl("best.jsonl")]
    assert best == ["a5", "a4", "a3", "b5", "b4", "b3", "c7"]
    assert "--output" in run_program("rerank", "best.jsonl", "--output=./best.jsonl")
    assert len(read_jsonl("best.jsonl")) == 7


def test_each_night_asks_only_about_the_new_tickets(model, monkeypatch):
    asked = model(lambda prompt, body: "billing" if "charged" in prompt[-20:] else "repairs")
    monkeypatch.setenv("DATABASE_URL", "sqlite:///shop.db")

    def night(*tickets):
        with closing(sqlite3.connect("shop.db", isolation_level=None)) as shop:
            shop.execute("CREATE TABLE IF NOT EXISTS tickets (id INT PRIMARY KEY, ticket TEXT)")
            shop.executemany("INSERT INTO tickets VALUES (?, ?)", tickets)
            status = run_program("nightly_sql", "--batch_rows=120")
            teams = dict(shop.execute("SELECT id, team FROM ticket_teams WHERE error IS NULL"))
            (failed,) = shop.execute("SELECT COUNT(error) FROM ticket_teams").fetchone()
        return status, teams, failed, [prompt.rpartition("? ")[2] for prompt in asked()]

    teams = {500: "billing", 501: "repairs"}
    assert night((500, "charged"), (501, "broken")) == (0, teams, 0, ["broken", "charged"])
    assert night() == (0, teams, 0, [])
    # More than a batch of empty tickets comes first, and then one with an earlier id.
    late = [*((number, None) for number in range(150)), (499, "charged twice")]
    assert night(*late) == (3, teams | {499: "billing"}, 150, ["charged twice"])
    assert night() == (0, teams | {499: "billing"}, 150, [])


def test_a_night_keeps_ids_that_are_text_and_refuses_repeated_ones_unasked(model, monkeypatch):
    asked = model(lambda prompt, body: "billing")
    monkeypatch.setenv("DATABASE_URL", "sqlite:///shop.db")
    with closing(sqlite3.connect("shop.db", isolation_level=None)) as shop:
        shop.execute("CREATE TABLE tickets (ID TEXT, Ticket TEXT)")
        for number in ("007", "7"):
            shop.execute("INSERT INTO tickets VALUES (?, ?)", (number, f"Ticket {number}"))
            assert (run_program("nightly_sql"), len(asked())) == (0, 1)
        assert sorted(shop.execute("SELECT id FROM ticket_teams")) == [("007",), ("7",)]
        shop.execute("INSERT INTO tickets VALUES ('7', 'Again'), (NULL, 'No id')")
        assert (run_program("nightly_sql")[:9], asked()) == ("2 tickets", [])
