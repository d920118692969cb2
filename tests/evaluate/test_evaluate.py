"""`evaluate`, as a function and as a command."""

import csv
import datetime
import html.parser
import json
import os
import random
import shutil
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from beam_vllm import ConfigError, evaluate
from beam_vllm._cli.main import main
from benchmarks.evaluate import MODELS, simulate

TOKENS = {"prompt_tokens": 30, "completion_tokens": 2}


def table(wrong=(), rows=200):
    """The later a row, the less sure."""
    return [
        {"id": n, "gold": "ab"[n % 2], "answer": "ab"[(n + (n in wrong)) % 2]}
        | {"confidence": 1 - n / rows, **TOKENS}
        for n in range(rows)
    ]


def write(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return str(path)


@pytest.mark.parametrize("kind", [list, iter, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_scores_labels(kind):
    (score,) = evaluate(kind(table(wrong={4, 10, 16, 7}, rows=20)), gold="Gold").scores
    assert (score.rows, score.accuracy, score.versus_first) == (20, 0.8, None)
    assert score.interval == pytest.approx((0.5634, 0.9427), abs=1e-4)
    assert score.labels == [
        {"label": "a", "rows": 10, "precision": 7 / 8, "recall": 0.7},
        {"label": "b", "rows": 10, "precision": 9 / 12, "recall": 0.9},
    ]
    assert score.confusions[0] == {"gold": "a", "answer": "b", "rows": 3}
    assert [row["input"]["id"] for row in score.wrong_rows] == ["4", "7", "10", "16"]
    assert score.tokens == TOKENS


@pytest.mark.parametrize(
    ("gold", "answer", "is_right"),
    [
        (" Yes ", "yes", True),
        ("3", 3.0, True),
        ("1e3", 1000, True),
        ("TRUE", True, True),
        ("e\u0301", "É", True),
        ("'=1", "=1", True),
        ('["B", "a", 2.0]', ["a", 2, "b"], True),
        (["tea", "tea"], ["tea"], False),
        ("['joy' 'love']", ["love", "joy"], True),
        ("joy, love", ["love", "joy"], True),
        ("02134", "2134", False),
        ("02134", 2134, False),
        ("12E3", "12000", False),
        ("1,234.50", 1234.5, True),
        (pd.Timestamp("2024-02-01"), "2024-02-01", True),
        ("2024-02-01 00:00:00", datetime.date(2024, 2, 1), True),
        ("2024-02-01 09:00:00", "2024-02-01", False),
        ("A & B, Ltd.", "a & b ltd", False),
        ("[]", [], True),
        ({"x": 1, "y": ["A"]}, '{"y": ["a"], "x": 1.0}', True),
        (0, False, False),
        (-1, -2, False),
        (10**40 + 1, str(10**40), False),
        (["a", "b"], ["a"], False),
        ("no", None, False),
    ],
)
def test_what_counts_as_equal(gold, answer, is_right):
    assert evaluate([{"g": gold, "answer": answer}], gold="g").scores[0].accuracy == is_right


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", None])
def test_failed_rows_are_wrong_and_unsure_rows_count_by_their_answer(tmp_path, name):
    answered = table(rows=3)
    answered[2]["gold"] = None
    failed = [
        {"id": 3, "gold": "a", "error_kind": "timeout", "error": "Too slow."},
        {"id": 4, "gold": "a", "answer": "a", "confidence": 0.1, "error_kind": "unsure"},
        {"id": 5, "gold": "a", "error_kind": "unsure", "answer": "b", "confidence": 0.2},
    ]
    source = failed + answered
    if name:
        source = write(tmp_path / name, answered)
        write(tmp_path / f"{name.removesuffix('.jsonl')}.failed.jsonl", failed)
    result = evaluate(source, pd.DataFrame(answered + failed), gold="gold")
    assert result.without_gold == 1
    for score in result.scores:
        assert (score.rows, score.failed, score.accuracy) == (5, 1, 0.6)
        assert [row["confidence"] for row in score.wrong_rows] == [0.2, None]


def test_reads_what_a_job_wrote_in_any_format(tmp_path, monkeypatch):
    texts = ["=1+1", "Two\nlines", "", "Same", "Same", " 007 "]
    rows = [
        {"size": n // 2 * 1.5, "tags": ["x", "y"], "text": text, "answer": text}
        for n, text in enumerate(texts, 1)
    ]
    rows[1]["answer"] = rows[2]["answer"] = "Not this"
    monkeypatch.chdir(tmp_path)
    job = ["run", "--input", write(tmp_path / "in.jsonl", rows), "--prompt", "{text}", "--model=m"]
    job += ["--engine", "beam_vllm.testing:FakeEngine", "--max_failure_ratio", "1"]
    job += ["--answers_per_row", "2"]
    outputs = ["a.csv", "a.jsonl", "a.parquet", "a.xlsx"]
    assert [main([*job, "--output", name]) for name in outputs] == [3] * 4
    result = evaluate(*outputs, gold="answer")
    assert [(s.rows, s.failed, s.accuracy) for s in result.scores] == [(12, 2, 4 / 6)] * 4
    assert result.unpaired == 0


def test_says_when_every_row_failed(tmp_path):
    write(tmp_path / "out.failed.jsonl", [{"gold": "a", "error_kind": "timeout"}])
    with pytest.raises(ConfigError, match="Every row"):
        evaluate(write(tmp_path / "out.jsonl", []), gold="gold")


def test_a_glob_is_one_table_of_shards(tmp_path):
    for shard in (0, 1):
        write(tmp_path / f"out-0000{shard}-of-00002.jsonl", table(rows=4)[shard::2])
    write(tmp_path / "out.failed.jsonl", [{"id": 9, "gold": "a", "error_kind": "timeout"}])
    assert evaluate(tmp_path / "out-*", gold="gold").scores[0].accuracy == 0.8


def test_says_when_gold_and_answers_share_no_value():
    rows = [{"gold": n % 2, "answer": "Positive"} for n in range(4)]
    assert "share no value" in str(evaluate(rows, gold="gold"))
    assert not evaluate(table(), gold="gold").warnings


def test_the_users_own_columns_are_not_taken_for_the_models():
    rows = [{"q": 1, "confidence": 1, "answer": "4", "answer_2": "5", **TOKENS}]
    (score,) = evaluate(rows, gold="answer").scores
    assert (score.accuracy, score.confidence_column) == (0, None)
    assert evaluate(rows, [rows[0] | {"answer_2": "6"}]).scores[1].accuracy == 0


def test_a_named_answer_brings_its_own_columns():
    row = table()[0] | {"topic": "b", "topic_confidence": 0.3, "topic_prompt_tokens": 7}
    (score,) = evaluate([row], gold="gold", answer="topic").scores
    assert (score.wrong_rows[0]["confidence"], score.tokens["prompt_tokens"]) == (0.3, 7)


def test_each_field_has_a_score():
    rows = [
        {"city": "Oslo", "tags": '["a","b"]', "city_2": "oslo", "tags_2": ["b", "a"]},
        {"city": "Rome", "tags": '["a"]', "city_2": "Rome", "tags_2": []},
        {"city": "", "tags": "[]", "city_2": "Bern", "tags_2": []},
    ]
    sure = {"city_confidence": 0.9, "tags_confidence": 0.5, "confidence": 0.5}
    (score,) = evaluate([row | sure for row in rows], gold=["city", "tags"]).scores
    city, tags = score.fields.values()
    assert [(s.rows, s.accuracy) for s in (score, city, tags)] == [
        (3, 1 / 3),
        (3, 2 / 3),
        (3, 2 / 3),
    ]
    assert [(s.invented, s.missed) for s in (score, city, tags)] == [(1, 1), (1, 0), (0, 1)]
    assert [row["wrong"] for row in score.wrong_rows] == [["tags_2"], ["city_2"]]
    assert [s.confidence_column for s in (city, tags, score)] == list(sure)


def test_compares_tables_in_any_order_and_format(tmp_path):
    first, better, close = table(range(30)), table(range(10)), table(range(3, 31))
    random.Random(0).shuffle(better)
    better = write(tmp_path / "better.csv", [row | {"id": float(row["id"])} for row in better])
    result = evaluate(first, better, close[::-1], table(range(60)), gold="gold")
    assert [score.accuracy for score in result.scores] == [0.85, 0.95, 0.86, 0.7]
    low, high = result.scores[1].versus_first
    assert 0.05 < low < 0.1 < high < 0.15
    lines = str(result).splitlines()[4:7]
    for line, words in zip(lines, [" better (", "too close to tell on 200", "worse"], strict=True):
        assert words in line
        assert "30 + 2" in line


def test_without_gold_the_figure_is_agreement():
    result = evaluate(table(range(20)), table(range(10, 40))[::-1])
    assert [score.accuracy for score in result.scores] == [1, 0.85]
    assert "Agreement" in str(result)


def test_equal_rows_are_each_paired_once_and_others_are_left_out():
    def rows(texts):
        return [{"text": text, "answer": text} for text in texts]

    result = evaluate(rows("aaabbc"), rows("dbaba"))
    assert (result.scores[1].rows, result.scores[1].accuracy, result.unpaired) == (4, 1, 2)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs the command on an engine that answers with the row's `says`."""
    monkeypatch.chdir(tmp_path)

    def job(rows, output, *flags):
        write(tmp_path / "in.jsonl", rows)
        usual = "run --input in.jsonl --prompt {says} --model m --no_show_form --overwrite"
        engine = ["--engine", "beam_vllm.testing:FakeEngine"]
        assert main([*usual.split(), *engine, "--output", output, *flags]) in (0, 3)
        return output

    return job


def records(*values, **types):
    schema = {"type": "object", "properties": types}
    rows = [{"id": n, "says": json.dumps(value)} for n, value in enumerate(values)]
    return rows, "--schema", json.dumps(schema)


def test_tables_are_paired_by_the_jobs_input_columns_and_by_all_of_them(job):
    def answers(why, output, count):
        text = {"type": "string"}
        rows, *flags = records(*[{"why": "So", "mood": "a"}] * count, why=text, mood=text)
        Path(job(rows, output, *flags)).write_text(Path(output).read_text().replace(",So,", why))
        return output

    result = evaluate(answers(",So,", "a.csv", 5), answers(",Thus,", "b.csv", 4), answer="mood")
    assert [(s.rows, s.accuracy, s.unpaired) for s in result.scores] == [(4, 1, 1), (4, 1, 0)]
    assert "1 rows of a.csv that found no partner" in str(result)
    one, other = ([{"id": 1, "text": text, "mood": "a", **TOKENS}] for text in "xy")
    with pytest.raises(ConfigError, match="no rows in common"):
        evaluate(one, other, answer="mood")


def test_the_models_column_is_the_jobs_and_not_the_inputs(job):
    rows = [{"answer": "a", "gold": "a", "says": "b"}]
    output = job(rows, "out.csv", "--answer_column", "topic")
    for source in (output, pd.read_csv(output)):
        assert evaluate(source, gold="gold").scores[0].accuracy == 0
    with pytest.raises(ConfigError, match="answer or answer_2"):
        evaluate([rows[0] | {"answer_2": "b"}], gold="gold")


def test_failed_rows_cannot_drop_out(job):
    rows = [{"gold": "a", "says": says} for says in ("a", "a", "a", "")]
    shutil.copy(job(rows, "sample.csv", "--sample", "4"), "copy.csv")
    assert [
        evaluate(name, gold="gold").scores[0].accuracy for name in ("sample.csv", "copy.csv")
    ] == [0.75] * 2
    pd.read_csv(job(rows, "out.csv")).assign(added="a").to_csv("out.csv", index=False)
    assert evaluate("out.csv", gold="added").scores[0].accuracy == 0.75
    os.remove("out.csv.failed.jsonl")
    with pytest.raises(ConfigError, match="had 4 rows"):
        evaluate("out.csv", gold="gold")


def test_a_gold_table_is_compared_by_each_fields_type(job, capsys):
    types = {"total": {"type": "number"}, "code": {"type": "string"}, "paid": {"type": "boolean"}}
    types["day"] = {"type": "string", "format": "date"}
    value = {"total": 1234.5, "code": "1.10", "paid": True, "day": "2024-02-01"}
    rows, *flags = records(value, value, value, **types)
    output = job(rows, "out.xlsx", *flags)
    gold = "ID;total;code;paid;day\n1;1.234,50;1.1;no;13/02/2024\n0;$1,234.50;1.10;yes;01/02/2024\n"
    Path("gold.csv").write_text(gold + "7;1;1;no;\n")
    result = evaluate(output, gold_table="gold.csv")
    (score,) = result.scores
    assert (score.rows, score.accuracy, result.without_gold, result.unmatched_gold) == (
        2,
        0.5,
        1,
        1,
    )
    assert score.wrong_rows[0]["wrong"] == ["code", "paid", "day"]
    assert "line 4 (ID '7')" in str(result)
    assert Page(result.to_html()).texts.count("✗ code") == 1

    os.chmod("gold.csv", 0o600)
    flags = ["--gold_table", "gold.csv", "--gold", "total", "--report", "report.html"]
    assert main(["evaluate", output, *flags]) == 0
    assert ("100.0%" in capsys.readouterr().out, os.stat("report.html").st_mode & 0o77) == (True, 0)
    for text, words in [
        (gold.replace("13/", "03/"), "day or the month"),
        (gold + "0;1;;;", "different"),
    ]:
        Path("gold.csv").write_text(text)
        with pytest.raises(ConfigError, match=words):
            evaluate(output, gold_table="gold.csv")


@pytest.mark.parametrize(
    ("gold", "answer", "is_right"),
    [
        ("AEON CO. (M) BHD", "Aeon Co M  Bhd.", True),
        ("18/04/2018", "18.04.2018", True),
        ("555-1230", "5551230", True),
        ("RM 1.50", "RM 150", False),
        ("-5 °C", "5 °C", False),
        ("C++", "C", False),
    ],
)
def test_a_loose_match_ignores_punctuation_but_not_meaning(gold, answer, is_right):
    result = evaluate([{"g": gold, "answer": answer}], gold="g", match="loose")
    assert result.scores[0].accuracy == is_right


def test_lists_have_precision_and_recall():
    pairs = [(["a", "b"], ["a"]), (["a", "a"], ["a", "c"]), ([], ["b"]), (["b"], ["b"])]
    (score,) = evaluate([{"g": gold, "answer": said} for gold, said in pairs], gold="g").scores
    assert (score.accuracy, score.precision, score.recall) == (0.25, 3 / 5, 3 / 5)
    assert [tuple(label.values()) for label in score.labels] == [
        ("a", 3, 1, 2 / 3),
        ("b", 2, 0.5, 0.5),
        ("c", 0, 0, None),
    ]


def test_a_cascade_keeps_more_rows_than_the_small_model_could_alone():
    small, large = table(range(1000, 2000, 4), rows=2000), table(rows=2000)
    for tables, place in (((large, small), 1), ((small, large), 0)):
        score = evaluate(*tables, gold="gold").scores[place]
        kept = [row for row in small if row["confidence"] >= score.cascade["threshold"]]
        errors = sum(row["answer"] != row["gold"] for row in kept)
        assert score.coverage < score.cascade["coverage"] == len(kept) / 2000
        assert score.cascade["accuracy"] == 1 - errors / 2000 > 0.95
        assert score.cascade["tokens"]["fallback"] == pytest.approx(32 * (1 - len(kept) / 2000))
    coverages = [one["coverage"] for one in score.targets]
    assert (len(coverages), coverages[0], coverages) == (4, 1, sorted(coverages, reverse=True))


def test_another_seed_draws_another_sample(job):
    rows = [{"says": str(n)} for n in range(100)]
    seeds = ([], ["--sample_seed", "1"], ["--sample_seed", "1"])
    first, second, again = (
        Path(job(rows, "s.csv", "--sample", "9", *s)).read_text() for s in seeds
    )
    assert first != second == again


def test_several_answers_to_a_row_do_not_narrow_the_interval():
    once = table(range(10), rows=50)
    often = [{"id": 0, "sample": sample} | row for row in once for sample in range(8)]
    own = [{"sample": row["id"]} | row | {"id": 0} for row in once]
    assert len({evaluate(rows, gold="gold").scores[0].interval for rows in (once, often, own)}) == 1


def test_the_threshold_keeps_the_share_that_it_says():
    rows = table(range(600, 1000), rows=1000)
    (score,) = evaluate(rows, gold="gold").scores
    kept = [row for row in rows if row["confidence"] >= score.threshold]
    assert len(kept) / 1000 == score.coverage
    assert 600 < len(kept) < 600 / 0.95
    assert evaluate(rows, gold="gold", target=0.8).scores[0].threshold < score.threshold


def test_with_no_threshold_it_says_how_many_more_rows_would_do():
    (score,) = evaluate(table(rows=30), gold="gold").scores
    assert (score.threshold, score.coverage) == (None, 0)
    assert score.more_rows_needed < 100
    assert evaluate(table(rows=30 + score.more_rows_needed), gold="gold").scores[0].coverage == 1
    (hopeless,) = evaluate(table(range(0, 200, 3)), gold="gold").scores
    assert (hopeless.threshold, hopeless.more_rows_needed) == (None, None)


@pytest.mark.parametrize("model", ["good", "just short everywhere"])
def test_intervals_and_thresholds_hold_in_a_simulation(model):
    shares = simulate(MODELS[model], rows=400, trials=40)
    assert min(shares["covered"], shares["paired"]) >= 0.9
    assert max(shares["missed"], shares["missed in the end"], shares["cascade missed"]) <= 0.05
    assert (shares["found"] > 0.2) == (model == "good")


@pytest.mark.parametrize(
    ("tables", "keywords", "words"),
    [
        ([table()], {}, "gold"),
        ([[]], {"gold": "gold"}, "no rows"),
        ([table()], {"gold": "golden"}, 'Did you mean "gold"'),
        ([table()], {"gold": "gold", "answer": "topic"}, "no column 'topic'"),
        ([table()], {"gold": "answer"}, "is the gold"),
        ([table()], {"gold": ["id", "gold"], "answer": ["answer"]}, "for each"),
        ([table()], {"gold": ["a", 1]}, "column's name"),
        ([table()], {"gold": "gold", "target": 95}, "below 1"),
        ([[{"gold": " ", "answer": "a"}]], {"gold": "gold"}, "empty"),
        ([table()[:9], table()[9:]], {}, "no rows in common"),
        (["missing.csv"], {"gold": "gold"}, "No file"),
    ],
)
def test_mistakes_are_explained(tables, keywords, words):
    with pytest.raises(ConfigError, match=words):
        evaluate(*tables, **keywords)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags += [tag, *dict(attrs)]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_command_gives_words_json_and_a_report_in_which_cells_stay_text(tmp_path, capsys):
    markup, rows = '"><img src=x><script>', table(range(150, 200))
    rows[0] |= {"id": markup + "\x1b[2J", "gold": markup, "answer": "</svg>" + markup}
    path, report = write(tmp_path / "out.jsonl", rows), tmp_path / "new" / "report.html"
    failed = write(tmp_path / "out.failed.jsonl", [{"id": -1, "error_kind": "timeout"}])
    assert main(["evaluate", "--gold", "gold", failed, path, "--report", str(report)]) == 0
    words = capsys.readouterr().out
    assert "74.5%" in words
    assert "\x1b" not in words
    for page in map(Page, [report.read_text(), evaluate(rows, gold="gold")._repr_html_()]):
        assert markup in page.texts
        assert page.tags.count("svg") == 3
        assert not {"img", "script", "src", "href"}.intersection(page.tags)

    main(["evaluate", path, "--gold", "gold", "--json"])
    assert json.loads(capsys.readouterr().out)["scores"][0]["accuracy"] == 0.745
    assert main(["evaluate", path, "--gold", "gold", "--report", path]) == 2


def copy_of(output, **columns):
    pd.read_csv(output, dtype=str).assign(**columns).to_csv("copy.csv", index=False)
    return "copy.csv"


def test_a_sample_is_not_scored_against_itself(job):
    sample = job([{"says": says} for says in "abab"], "sample.csv", "--sample", "4")
    copy = copy_of(sample, gold=list("aaaa"))
    with pytest.raises(ConfigError, match=r"'confirmed'.*gold"):
        evaluate(sample, gold_table=copy)
    assert evaluate(sample, gold_table=copy, gold="gold").scores[0].accuracy == 0.5
    assert "'gold'" in evaluate(sample, gold_table=copy_of(copy, confirmed="x")).warnings[0]

    os.replace(copy_of(sample, answer="a", confirmed="x"), sample)
    with pytest.raises(ConfigError, match="a person's"):
        evaluate(sample, gold_table=sample)


def test_only_marked_rows_are_gold_and_a_blank_one_has_no_value(job):
    values = [{"total": 1}, {"total": None}, {"total": 3}, {"total": 4}]
    rows, *flags = records(*values, total={"type": ["number", "null"]})
    sample = job(rows, "sample.csv", "--sample", "4", *flags)
    copy = copy_of(sample, total=["", "", "3", "much"], confirmed=["x", "x", "x", ""])
    result = evaluate(sample, gold_table=copy)
    (score,) = result.scores
    assert (score.rows, score.accuracy, score.invented, result.without_gold) == (3, 2 / 3, 1, 1)


@pytest.mark.parametrize("gold", ["b#a", '{"choices": ["a"]}', "[1, 0]", "c"])
def test_gold_that_is_not_among_the_labels_is_named(job, gold):
    rows = [{"says": '["a"]', "gold": one} for one in ("none", "A; b", gold)]
    with pytest.raises(ConfigError, match="line 4") as error:
        evaluate(job(rows, "out.csv", "--choices", "a", "b", "--multi_label"), gold="gold")
    assert "line 3" not in str(error.value)


def test_with_no_record_gold_that_the_model_never_gives_is_named():
    rows = table(rows=10)
    rows[0]["gold"] = "bb"
    assert "'bb'" in evaluate(rows, gold="gold").warnings[0]


@pytest.mark.parametrize(
    ("golds", "answers", "accuracy"),
    [
        (["RM20.40", "5.00 EUR", "US$ 1,200.50", "(3)"], [20.4, "5", 1200.5, -3], 0.75),
        (["RM20.40", "RM 5.00"], ["20.4", "RM5"], 1),
        (["5.00 EUR", "5 EUR"], ["5.00 USD", "5 eur"], 0.5),
        (["5 MB", "3k", "Acme\xa0Tools"], [5, 3, "acme tools"], 1 / 3),
        (["1,250", "0,5"], [1.25, 0.5], 1),
        (["1,200", "7"], [1200, 7], 1),
    ],
)
def test_amounts_of_no_known_type(golds, answers, accuracy):
    rows = [{"g": gold, "answer": said} for gold, said in zip(golds, answers, strict=True)]
    assert evaluate(rows, gold="g").scores[0].accuracy == accuracy


def test_an_amount_in_a_text_field_is_a_number(job):
    rows, *flags = records({"total": "20.40"}, {"total": "RM 7"}, total={"type": "string"})
    gold = [{"id": 0, "total": "RM20.40"}, {"id": 1, "total": "7.00"}]
    assert evaluate(job(rows, "out.csv", *flags), gold_table=gold).scores[0].accuracy == 1


def test_the_vote_is_scored(job):
    rows = [{"gold": gold, "says": "So it is 1200"} for gold in ("1,200", "7")]
    output = job(rows, "out.csv", "--vote", "3", "--vote_on", r"\d+")
    for source in (output, pd.read_csv(output)):
        result = evaluate(source, gold="gold")
        assert (result.answer, result.scores[0].accuracy) == (["vote"], 0.5)
    assert evaluate(output, gold="gold", answer="answer").scores[0].accuracy == 0

    rows, *flags = records({"why": "So", "n": 3}, why={"type": "string"}, n={"type": "integer"})
    output = job([rows[0] | {"gold": 3}], "out.csv", *flags, "--vote", "3", "--vote_on", "n")
    assert evaluate(output, gold="gold").answer == ["n"]


def test_a_loose_match_is_suggested_where_it_would_matter():
    rows = [{"g": f"A & B, Ltd. {n}", "answer": f"a & b ltd {n}"} for n in range(3)]
    assert "loose" in str(evaluate([*rows, {"g": "x", "answer": "x"}], gold="g"))
    others = [{"g": f"x{n}", "answer": f"y{n}"} for n in range(60)]
    assert "loose" not in str(evaluate(rows + others, gold="g"))
    assert "loose" not in str(evaluate(rows, gold="g", match="loose"))


def test_the_advice_fits_the_table(job):
    (few,) = evaluate(table(wrong={0}, rows=3), gold="gold").scores
    assert 3 + few.more_rows_needed == 80
    (near,) = evaluate(table(range(0, 120, 21), rows=121), gold="gold").scores
    assert (near.threshold, near.more_rows_needed) == (None, None)

    for count, more in ((50, None), (500, 70)):
        rows = [{"id": n, "gold": "a", "says": "a"} for n in range(count)]
        sample = job(rows, "s.csv", "--sample", "10", "--choices", "a", "b", "--confidence")
        (score,) = evaluate(sample, gold="gold").scores
        assert (score.more_rows_needed, score.is_input_too_small) == (more, more is None)


def test_a_mark_is_for_one_of_several_equal_rows_or_samples(job):
    output = job([{"says": says} for says in "aaba"], "out.csv", "--all_rows")
    copy = copy_of(output, answer=list("acba"), confirmed=["x", "x", "x", ""])
    (score,) = evaluate(output, gold_table=copy).scores
    assert (score.rows, score.accuracy) == (3, 2 / 3)

    output = job([{"says": "a"}], "out.csv", "--all_rows", "--answers_per_row", "3")
    pd.read_csv(output).assign(confirmed="x")[1:2].to_csv("copy.csv", index=False)
    assert evaluate(output, gold_table="copy.csv").scores[0].rows == 1


def test_a_copy_is_gold_whatever_its_fields_are_called(job):
    rows, *flags = records({"a": "x", "says": "y"}, a={"type": "string"}, says={"type": "string"})
    for more in ([], ["--answer_column", "own"]):
        output = job(rows, "out.csv", "--all_rows", *flags, *more)
        (score,) = evaluate(output, gold_table=copy_of(output, confirmed="x")).scores
        assert (len(score.fields), score.accuracy) == (2, 1)
