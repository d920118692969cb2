"""The student, which takes the rows that the model need not be asked about."""

import collections
import json
import math
import random
import re
import shlex
import shutil
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.testing import test_stream

import beam_vllm
from beam_vllm import (
    AddAnswers,
    ConfigError,
    EngineError,
    RowError,
    VLLMChatModelHandler,
    VLLMClassifyModelHandler,
    VLLMEmbeddingsModelHandler,
)
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.testing import FakeEngine
from benchmarks.student_trials import KINDS, trial
from tests.http_server import Reply, answer, error
from tests.support import Sink, main, pipeline, read_jsonl, write_jsonl

WORDS = {"card": ["visa", "debit", "pin"], "loan": ["mortgage", "credit", "rate"]}
LABELS = [*WORDS, "fraud"]
JOB = {"prompt": "{text}", "choices": LABELS, "student": True}


def table(count=1200, seed=0):
    """Most texts have a word that shows their label. The label of the others is chance."""
    dice = random.Random(seed)
    words = [*WORDS["card"], *WORDS["loan"], "help"]
    return [{"id": n, "text": f"about my {dice.choice(words)} {n}"} for n in range(count)]


def label_of(text):
    shown = (label for label, words in WORDS.items() if any(word in text for word in words))
    return next(shown, random.Random(text).choice([*WORDS]))


def usual(request):
    if "input" in request.body:
        vectors = ([float(label_of(t) == label) + 0.1 for label in WORDS] for t in request.inputs)
        return Reply(body={"data": [{"index": n, "embedding": v} for n, v in enumerate(vectors)]})
    if "refuse" in request.prompt:
        return error(400)
    label, chance = label_of(request.prompt), 0.5 if "help" in request.prompt else 0.99
    token = {"token": label, "logprob": math.log(chance), "top_logprobs": []}
    return answer(request, label, logprobs={"content": [token]})


@pytest.fixture
def handler(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.intercept = usual
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


@pytest.fixture
def flags(server, handler):
    engine = f"--model m --engine {server.url} --engine_arg dialect=vllm"
    return f"run {engine} --input in.jsonl --prompt {{text}} --choices card,loan,fraud --student"


def asked(server):
    return [request.prompt for request in server.requests if "input" not in request.body]


def agreement(rows, model=label_of):
    return sum(row["answer"] == model(row["text"]) for row in rows) / len(rows)


def labels(rows):
    return sorted((row["id"], row["answer"], row["answered_by"]) for row in rows)


def test_it_takes_the_easy_rows_and_every_paid_answer_is_used_once(handler, server, capsys):
    given = sorted(table(), key=lambda row: label_of(row["text"]))
    rows = beam_vllm.run(given, handler, **JOB)

    assert [row["id"] for row in rows] == [row["id"] for row in given]
    assert agreement(rows) >= 0.95
    by_model = [row for row in rows if row["answered_by"] == "m"]
    assert sorted(asked(server)) == sorted(row["text"] for row in by_model)
    assert agreement(by_model) == 1
    taken = [row for row in rows if row["answered_by"] == "student"]
    assert len(taken) == len(rows) - len(by_model) > 400
    assert {(row["prompt_tokens"], row["completion_tokens"]) for row in taken} == {(0, 0)}
    assert [*taken[0]] == [*by_model[0]]
    summary = capsys.readouterr().err
    assert f"{len(taken)} of 1,200 rows" in summary and f"{5 * len(taken):,} tokens" in summary
    low, high = map(float, re.search(r"([\d.]+)% to ([\d.]+)%", summary).groups())
    assert 95 <= low <= 100 * agreement(rows) <= high


def test_every_front_end_gives_the_same_table_and_a_rerun_asks_nothing(
    flags, handler, server, capsys
):
    given = table() + table(50) + [{"id": -1, "text": " "}, {"id": -2, "text": "refuse"}]
    rows = beam_vllm.run(given, handler, **JOB)
    expected = labels(row for row in rows if not row["error"])
    assert [row["id"] for row in rows if row["error"]] == [-1, -2]

    write_jsonl("in.jsonl", given)
    for name, runner in (("a.jsonl", ""), ("b.jsonl", "--runner FnApiRunner")):
        for is_rerun in (False, True):
            server.requests.clear()
            assert main(f"{flags} --output {name} {runner}".split()) == 3
            assert labels(read_jsonl(name)) == expected
            assert (asked(server) == ["refuse"]) == is_rerun
            assert "95% interval" in capsys.readouterr().err
    saved = [path for path in Path().rglob("*") if path.is_file() and "checkpoint" in str(path)]
    assert saved and all(p.name.startswith(("answers-", ".")) for p in saved)

    with pipeline(workers=2) as p:
        timed = (
            p
            | beam.Create([beam.Row(**row) for row in given])
            | beam.WindowInto(beam.window.FixedWindows(10))
        )
        answered, failures = timed | AddAnswers(handler, **JOB)
        answered, failures = Sink(answered | beam.Map(lambda row: row._asdict())), Sink(failures)
    assert labels(answered.read()) == expected
    assert len(failures.read()) == 2


def test_an_interrupted_run_resumes_to_the_same_table(handler, server):
    expected = beam_vllm.run(table(), handler, **JOB)
    first_sample = {*asked(server)[:400]}
    server.requests.clear()
    server.intercept = lambda request: error(401) if len(server.requests) > 450 else usual(request)
    with pytest.raises(EngineError):
        beam_vllm.run(table(), handler, checkpoint_dir="saved", **JOB)
    server.requests.clear()
    server.intercept = usual
    assert beam_vllm.run(table(), handler, checkpoint_dir="saved", **JOB) == expected
    assert first_sample.isdisjoint(asked(server))


def test_answers_that_an_earlier_run_paid_for_are_used(handler, server):
    beam_vllm.run(table()[:300], handler, checkpoint_dir="saved", **JOB | {"student": False})
    rows = beam_vllm.run(table(), handler, checkpoint_dir="saved", **JOB)
    assert {row["answered_by"] for row in rows[:300]} == {"m"}
    assert {row["answered_by"] for row in rows[300:]} == {"m", "student"}
    assert max(collections.Counter(asked(server)).values()) == 1


@pytest.mark.parametrize(
    ("count", "model", "reason"),
    [
        (100, label_of, "100 distinct"),
        (800, lambda text: random.Random(text).choice(LABELS), "sure"),
    ],
)
def test_the_model_answers_all_where_a_student_cannot(
    count, model, reason, handler, server, capsys
):
    server.intercept = lambda request: answer(request, model(request.prompt))
    rows = beam_vllm.run(table(count), handler, **JOB)
    assert agreement(rows, model) == 1 and len(asked(server)) == count
    assert {row["answered_by"] for row in rows} == {"m"}
    assert reason in capsys.readouterr().err


def test_a_pipeline_gives_a_row_its_saved_answer_too(handler, server):
    beam_vllm.run(table()[:300], handler, checkpoint_dir="saved", **JOB | {"student": False})
    for name, workers in (("one", 1), ("two", 2)):
        shutil.copytree("saved", name)
        server.requests.clear()
        with pipeline(workers=workers) as p:
            job = AddAnswers(handler, checkpoint_dir=name, **JOB)
            answered = Sink((p | beam.Create(table()) | job)[0])
        by_whom = [by_whom for _, _, by_whom in labels(answered.read())]
        assert {*by_whom[:300]} == {"m"} and {*by_whom[300:]} == {"m", "student"}
        assert len(asked(server)) == by_whom[300:].count("m")


def test_it_reads_the_whole_of_a_long_text():
    dice = random.Random(0)
    filler = [f"word{number}" for number in range(300)]
    texts = [f"{' '.join(dice.choices(filler[:9], k=400))} {row['text']}" for row in table(800)]
    handler = VLLMChatModelHandler("m", engine=FakeEngine(lambda text: label_of(text[-30:])))
    rows = beam_vllm.run([{"text": text} for text in texts], handler, **JOB)
    assert agreement(rows, lambda text: label_of(text[-30:])) >= 0.95
    assert sum(row["answered_by"] == "student" for row in rows) > 200


@pytest.mark.parametrize(
    "clues",
    [("信用卡", "贷款"), ("บัตร", "สินเชื่อ"), ("कार्ड", "ऋण"), ("💳", "🏠"), ("401", "502"), ("", "")],
)
def test_it_serves_any_script(clues):
    texts = [f"{clues[number % 2]} {number * 7919}" for number in range(700)]

    def model(text):
        return LABELS[int(text.split()[-1]) % 2]

    handler = VLLMChatModelHandler("m", engine=FakeEngine(model))
    rows = beam_vllm.run([{"text": text} for text in texts], handler, **JOB)
    assert agreement(rows, model) >= 0.95
    assert not all(clues) or sum(row["answered_by"] == "student" for row in rows) > 200


@pytest.mark.parametrize("kind", KINDS)
def test_the_promise_holds(kind):
    for seed in range(3):
        result = trial(kind, seed)
        assert result.agreement >= 0.95 and result.least_recall >= 0.8
        assert result.requests < 0.9 * result.texts or KINDS[kind].hidden


def test_unsure_rows_still_reach_the_fallback(handler, server):
    large = VLLMChatModelHandler("large", engine=Endpoint(server.url, dialect=VLLM()))
    rows = beam_vllm.run(table(), handler, min_confidence=0.9, fallback=large, **JOB)
    by_whom = collections.defaultdict(list)
    for row in rows:
        by_whom[row["answered_by"]].append(row)
    assert by_whom.keys() == {"student", "m", "large"}
    assert all(0.9 <= row["confidence"] <= 1 for row in by_whom["student"])
    unsure = {name: sum("help" in row["text"] for row in own) for name, own in by_whom.items()}
    assert unsure["large"] == len(by_whom["large"]) > 10 * unsure["student"] and not unsure["m"]


def test_classify_gives_the_students_probabilities():
    classify = VLLMClassifyModelHandler(
        "m", engine=FakeEngine(lambda text: "card" if "visa" in text[-20:] else "loan")
    )
    rows = beam_vllm.run(table(700), classify, **JOB)
    taken = [row for row in rows if row["answered_by"] == "student"]
    assert agreement(taken, lambda text: "card" if "visa" in text else "loan") == 1
    for row in taken:
        assert row["confidence"] == row["probabilities"][row["answer"]]
        assert sum(row["probabilities"].values()) == pytest.approx(1)


def test_an_embedders_vectors_teach_what_the_characters_cannot(handler, server):
    given = [{"id": n, "text": f"help {n}"} for n in range(800)]
    embedder = VLLMEmbeddingsModelHandler("e", engine=Endpoint(server.url))
    rows = beam_vllm.run(given, handler, embedder=embedder, **JOB)
    assert agreement(rows) == 1 and len(asked(server)) < 600
    with pipeline() as p:
        answered = Sink((p | beam.Create(given) | AddAnswers(handler, embedder=embedder, **JOB))[0])
    assert labels(answered.read()) == labels(rows)


@pytest.mark.parametrize("kind", ["examples", "corrections"])
def test_a_persons_answers_teach_it(kind, handler, server):
    given = table()
    right = [row | {"answer": label_of(row["text"])} for row in given[:40]]
    plain = beam_vllm.run(given[40:], handler, confidence=True, **JOB)
    taught = beam_vllm.run(given, handler, confidence=True, **JOB, **{kind: right})
    assert "student" not in {row["answered_by"] for row in taught[:40]}
    assert agreement(taught) >= 0.95
    pairs = zip(plain, taught[40:], strict=True)
    both = [(a, b) for a, b in pairs if a["answered_by"] == b["answered_by"] == "student"]
    assert both and all(a["confidence"] != b["confidence"] for a, b in both)


def test_a_reviewed_output_corrects_only_the_rows_that_were_marked(flags, server):
    write_jsonl("in.jsonl", table())
    assert main(f"{flags} --output out.jsonl".split()) == 0
    rows = read_jsonl("out.jsonl")
    changed = [row for row in rows if row["answered_by"] == "student"][:5]
    for row in changed:
        row.update(answer="fraud", confirmed=True)
    write_jsonl("reviewed.jsonl", rows)
    assert main(f"{flags} --output out.jsonl --corrections reviewed.jsonl".split()) == 0
    corrected = [row for row in read_jsonl("out.jsonl") if row["answered_by"] == "corrections"]
    assert [(r["id"], r["answer"]) for r in corrected] == [(r["id"], "fraud") for r in changed]
    assert max(collections.Counter(asked(server)).values()) == 1


def test_it_does_not_replace_the_models_own_table_unasked(flags, capsys):
    write_jsonl("in.jsonl", table(20))
    assert main(f"{flags.removesuffix('--student')} --output out.jsonl".split()) == 0
    assert main(f"{flags} 0.9 --output out.jsonl".split()) == 2
    assert "student differs" in capsys.readouterr().err


def test_the_commands_advice_for_a_hidden_label_can_be_pasted(flags, server, capsys):
    def model(text):
        return "fraud" if random.Random(text[::-1]).random() < 0.02 else label_of(text)

    server.intercept = lambda request: answer(request, model(request.prompt))
    write_jsonl("in.jsonl", table())
    assert main(f"{flags} --output a.jsonl".split()) == 0
    (advice,) = re.findall(r"--student_may_miss .*(?=\.)", capsys.readouterr().err)
    assert main([*f"{flags} --output b.jsonl".split(), *shlex.split(advice)]) == 0
    assert "student" in {row["answered_by"] for row in read_jsonl("b.jsonl")}


def test_an_estimate_reaches_down_to_what_a_student_can_save(handler, server):
    job = JOB | {"model": "m", "engine": handler.model_spec.engine, "input": table(10_000)}
    plain = beam_vllm.run_job(estimate=20, **job | {"student": False}).estimate.prompt_tokens
    report = beam_vllm.run_job(estimate=20, **job)
    tokens = report.estimate.prompt_tokens
    assert (tokens.value, tokens.high) == pytest.approx((plain.value, plain.high))
    assert 0 < tokens.low <= beam_vllm.run_job(**job).prompt_tokens < plain.low / 2
    assert "sample" in " ".join(report.summary)

    small = beam_vllm.run_job(estimate=20, **job | {"input": table(300)}).estimate.prompt_tokens
    assert small.low == pytest.approx(small.value)


@pytest.mark.parametrize("count", [300, 1200])
def test_a_job_whose_first_rows_all_fail_stops(count, handler, server):
    server.intercept = lambda request: None if request.is_probe else error(400)
    with pytest.raises(RowError):
        beam_vllm.run(table(count), handler, **JOB)
    assert len(asked(server)) <= 400
    with pytest.raises(Exception, match="first 100 rows"), pipeline() as p:
        _ = p | beam.Create(table(count)) | AddAnswers(handler, **JOB)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"image": "{text}"}, "image"),
        ({"choices": None, "schema": json.dumps({"type": "object"})}, "schema"),
        ({"choices": None}, "choices"),
        ({"choices": ["one"]}, "two or more"),
        ({"multi_label": True}, "multi_label"),
        ({"vote": 3}, "vote"),
        ({"answers_per_row": 2}, "answers_per_row"),
        ({"student": 95}, "0.95"),
        ({"student_may_miss": "frud"}, "frud.*fraud"),
        ({"student_may_miss": 3}, "list"),
        ({"student_may_miss": "fraud", "student": False}, "needs student"),
    ],
)
def test_settings_that_it_cannot_serve_are_named(settings, named, handler, server):
    with pytest.raises(ConfigError, match=named):
        beam_vllm.run(table(5), handler, **JOB | settings)
    assert not server.requests


def test_a_stream_is_refused(handler):
    with pytest.raises(ConfigError, match="bounded"):
        _ = (
            pipeline()
            | test_stream.TestStream().add_elements(table(1))
            | AddAnswers(handler, **JOB)
        )
