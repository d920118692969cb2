"""A table says which rows a person settled, and corrections stay with their rows."""

import csv
import json
import os
import shutil
import stat
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import beam_vllm
from beam_vllm.engines import VLLM, Endpoint
from tests.cli.models import last_word
from tests.http_server import answer
from tests.support import read_jsonl, write_jsonl

JOB = "--input in.jsonl --prompt {text}"
LABELS = f"{JOB} --choices yes no --min_confidence 0.5"
TEXTS = ["sure yes", "unsure no", "hard no", "sure no", "unsure yes"]
FIELDS = {"shop": {"type": "string"}, "zip": {"type": "string"}, "total": {"type": "number"}}
RECORD = {"shop": "Acme", "zip": "02134", "total": 1.5}
STORE = Path("out.corrections.jsonl")


@pytest.fixture(autouse=True)
def job(cli, server):
    server.intercept = last_word
    write_rows(TEXTS)


@pytest.fixture
def records(server):
    """The flags of a job whose every answer is RECORD."""
    server.intercept = lambda request: answer(request, json.dumps(RECORD))
    write_jsonl("schema.json", [{"type": "object", "properties": FIELDS, "required": [*FIELDS]}])
    return f"{JOB} --schema schema.json"


def write_rows(texts, **more):
    write_jsonl("in.jsonl", [{"id": n, "text": text, **more} for n, text in enumerate(texts)])


def column(name, path="out.jsonl"):
    if path.endswith(".jsonl"):
        return [row.get(name) for row in read_jsonl(path)]
    return list(read(path)[name])


def read(path):
    reader = pd.read_excel if path.endswith(".xlsx") else pd.read_csv
    return reader(path, dtype=str, keep_default_na=False)


def review(source, marked, without=(), **changes):
    """Saves a copy as a spreadsheet would. `changes` has each column's new cells, by row."""
    frame = read(source)
    for name, cells in (changes | {"confirmed": dict.fromkeys(marked, "x")}).items():
        for row, cell in cells.items():
            frame.loc[row, name] = cell
    frame = frame.drop(columns=list(without))
    name = "reviewed" + os.path.splitext(source)[1]
    (frame.to_excel if name.endswith(".xlsx") else frame.to_csv)(name, index=False)
    return f"--corrections {name}"


def table(text):
    Path("fixes.csv").write_text(text)
    return "--corrections fixes.csv"


@pytest.mark.parametrize("output", ["out.xlsx", "out.csv", "out.csv --runner FnApiRunner"])
def test_only_marked_rows_count_and_they_stay(run, asked, output):
    job, path = f"{LABELS} --all_rows --output {output}", output.split()[0]
    asked(job, status=3)
    copy = review(path, [0, 2, 4], answer={0: "no", 2: " Yes", 3: "yes"})
    assert "1 unmarked rows" in run(f"{job} {copy}").err
    for flags in (copy, ""):
        assert column("answer", path) == ["no", "no", "yes", "no", "yes"]
        assert column("answered_by", path) == ["corrections", "m"] * 2 + ["corrections"]
        assert column("error_kind", path) == ["", "unsure", "", "", ""]
        assert asked(f"{job} {flags}", status=3) == []
    assert [line["answer"] for line in read_jsonl(STORE)] == ["no", "yes", "yes"]


def test_a_copy_with_another_prompt_and_output_brings_only_its_marked_row(asked, server):
    server.intercept = lambda _: None
    asked(f"{JOB} --all_rows --output old.csv")
    copy = review("old.csv", [1], answer={1: "mine"})
    assert len(asked(f"--input in.jsonl --prompt 'New {{text}}' {copy}")) == 4
    assert column("answer") == ["NEW SURE YES", "mine", *(f"NEW {t.upper()}" for t in TEXTS[2:])]


def test_a_row_may_be_changed_to_what_an_earlier_model_said(asked, server):
    job = f"{JOB} --all_rows --output out.csv --overwrite"
    for said in ("first", "second"):
        server.intercept = lambda request, said=said: answer(request, said)
        asked(f"{job} --model {said}")
    asked(f"{job} --model second {review('out.csv', [0], answer={0: 'first'})}")
    assert column("answer", "out.csv") == ["first", *["second"] * 4]


def test_a_copy_without_the_token_columns_settles_only_its_marked_row(asked):
    job = f"{LABELS} --all_rows --output out.csv"
    asked(job, status=3)
    ours = [name for name in read("out.csv") if name not in ("id", "answer", "confirmed")]
    asked(f"{job} {review('out.csv', [4], without=ours)}", status=3)
    assert column("error_kind", "out.csv") == ["", "unsure", "invalid_request", "", ""]


@pytest.mark.parametrize("without", [(), ["confirmed"]])
def test_a_copy_with_no_mark_is_refused(run, asked, server, without):
    asked(f"{LABELS} --all_rows --output all.csv", status=3)
    copy = review("all.csv", [], without, answer={0: "no"})
    server.requests.clear()
    status, _, err = run(f"{LABELS} {copy}")
    assert (status, server.requests, "'confirmed'" in err, STORE.exists()) == (2, [], True, False)


def test_a_mark_that_could_mean_anything_is_refused(run):
    status, _, err = run(f"{LABELS} " + table("id,answer,Confirmed\n0,no,TRUE\n1,no,?\n3,yes,no\n"))
    assert (status, "line 3" in err, "line 2" in err, "line 4" in err) == (2, True, False, False)


def test_an_inputs_own_column_confirmed_is_no_mark(asked):
    write_rows(["a yes", "b yes"], confirmed="yes")
    asked(f"{JOB} --all_rows --output out.csv")
    frame = read("out.csv").assign(answer="no", confirmed_2=["", "x"])
    frame.to_csv("copy.csv", index=False)
    asked(f"{JOB} --corrections copy.csv")
    assert column("answer") == ["yes", "no"]


def test_an_inputs_own_column_answer_is_not_the_persons(run, asked):
    write_rows(["a yes", "b yes"], answer="theirs")
    assert "answer_2" in run(JOB + " " + table("id,answer\n0,mine\n")).err
    asked(JOB + " " + table("id,answer,answer_2\n0,theirs,mine\n"))
    assert (column("answer"), column("answer_2")) == (["theirs"] * 2, ["mine", "yes"])


def test_a_column_with_a_number_after_its_name_is_not_the_answer(asked, server):
    write_rows(["a yes", "b yes"], answer_2023="old")
    fixes = table(
        "id,text,answer_1,answer_2023,answer,answer_2,confirmed\n0,a yes,x,old,mine,y,1.0\n"
    )
    asked(f"{JOB} {fixes} --examples fixes.csv")
    assert (column("answer")[0], server.bodies[0]["messages"][1]["content"]) == ("mine", "mine")


def test_a_field_named_confirmed_is_no_mark(asked, server):
    server.intercept = lambda request: answer(request, '{"shop": "Acme", "confirmed": true}')
    fields = {"shop": {"type": "string"}, "confirmed": {"type": "boolean"}}
    job = f"{JOB} --schema '{json.dumps({'properties': fields})}'"
    asked(f"{job} --all_rows --output all.csv")
    read("all.csv").assign(shop="Bolt", confirmed_2=["", "x", "", "", ""]).to_csv(
        "copy.csv", index=False
    )
    asked(f"{job} --corrections copy.csv --examples copy.csv")
    assert (column("shop")[:3], column("confirmed")) == (["Acme", "Bolt", "Acme"], [True] * 5)
    assert server.bodies[0]["messages"][1]["content"] == '{"shop":"Bolt","confirmed":true}'


def test_ids_that_are_equal_as_numbers_stay_apart(asked):
    write_jsonl("in.jsonl", [{"id": name, "text": "a yes"} for name in ("1.1", "1.10")])
    for flags in (table("id,answer\n1.10,mine\n"), ""):
        asked(f"{JOB} {flags}")
        assert column("answer") == ["yes", "mine"]


def test_a_decimal_comma_in_a_copy_changes_no_other_number(run, asked, records):
    asked(f"{records} --all_rows --output all.csv")
    status, _, err = run(f"{records} {review('all.csv', [0, 1], total={0: '2,5', 1: '1.125'})}")
    assert (status, "line 3" in err) == (2, True)


def test_a_field_that_was_deleted_from_a_whole_answer_has_no_value(asked, records):
    job = f"{records} --no_flatten"
    asked(f"{job} --all_rows --output all.csv")
    asked(f"{job} " + review("all.csv", [0], answer={0: '{"shop": "Acme", "zip": "1"}'}))
    assert column("answer")[0] == {"shop": "Acme", "zip": "1", "total": None}


def test_a_moment_keeps_its_time_through_a_workbook(asked, server):
    server.intercept = lambda request: answer(request, '{"at": "2024-01-02T03:00:00+02:00"}')
    schema = {"properties": {"at": {"type": "string", "format": "date-time"}}}
    job = f"{JOB} --schema '{json.dumps(schema)}'"
    asked(f"{job} --all_rows --output all.xlsx")
    pd.read_excel("all.xlsx").assign(confirmed="x").to_excel("copy.xlsx", index=False)
    asked(f"{job} --corrections copy.xlsx")
    assert column("at")[0] == "2024-01-02T01:00:00+00:00"


def test_what_a_spreadsheet_did_to_unmarked_rows_changes_nothing(asked, records):
    asked(f"{records} --all_rows --output all.csv")
    copy = review("all.csv", [0], zip=dict.fromkeys(range(1, 5), "2134"), total={0: "2"})
    asked(f"{records} {copy}")
    assert (column("zip"), column("total")) == (["02134"] * 5, [2, *[1.5] * 4])


def test_formula_guards_that_a_spreadsheet_kept_are_no_part_of_the_text(asked, server):
    write_rows(["@ann -x", "=1 +y"])
    asked(f"{JOB} --all_rows --output all.csv")
    assert asked(f"{JOB} {review('all.csv', [0, 1])}") == []
    assert column("answer") == ["-x", "+y"]


def test_fields_that_a_table_lacks_stay_the_models(asked, records):
    asked(records + " " + table("id,total\n1,9\n"))
    asked(records + " " + table("id,shop\n1,Bolt\n"))
    row = read_jsonl("out.jsonl")[1]
    assert [row[name] for name in (*FIELDS, "answered_by")] == ["Bolt", "02134", 9, "corrections"]


def test_a_row_stays_unsure_of_a_field_that_the_person_left(asked, records, server):
    tokens = ['{"shop":"', "Acme", '","zip":"', "02134", '","total":', "1.5", "}"]
    scored = [{"token": t, "logprob": -2 if t == "Acme" else 0} for t in tokens]
    server.intercept = lambda request: answer(
        request, "".join(tokens), logprobs={"content": scored}
    )
    job = f"{records} --min_confidence 0.5 --all_rows"
    asked(job + " " + table("id,total\n0,9\n"), status=3)
    asked(job + " " + table("id,shop\n1,Bolt\n"), status=3)
    assert column("error_kind")[:3] == ["unsure", None, "unsure"]
    assert column("total")[:2] == [9, 1.5]


@pytest.mark.parametrize("output", ["all.csv", "all.xlsx"])
def test_a_blank_cell_of_a_marked_row_means_no_value(asked, records, output):
    asked(f"{records} --all_rows --output {output}")
    cleared = {"total": {0: "", 1: ""}, "shop": {1: ""}, "zip": {1: ""}}
    assert len(asked(f"{records} {review(output, [0, 1], **cleared)}")) == 3
    assert (column("total")[:3], column("shop")[:3]) == ([None, None, 1.5], ["Acme", None, "Acme"])


def test_a_cleared_list_of_labels_is_empty(asked, server):
    server.intercept = lambda request: answer(request, '["yes"]')
    job = f"{JOB} --choices yes no --multi_label"
    asked(f"{job} --all_rows --output all.xlsx")
    asked(f"{job} {review('all.xlsx', [0, 1], answer={0: '', 1: 'No; yes'})}")
    assert column("answer")[:3] == [[], ["yes", "no"], ["yes"]]


@pytest.mark.parametrize(
    "flags", ["--overwrite --examples examples.csv", "--fresh", "--overwrite --system Hm"]
)
def test_corrections_outlive_their_table_and_the_settings(asked, flags):
    Path("examples.csv").write_text("text,answer\nan example,yes\n")
    asked(JOB + " " + table("id,answer\n2,mine\n"))
    os.remove("fixes.csv")
    assert "hard no" not in asked(f"{JOB} {flags}")
    assert column("answer") == ["yes", "no", "mine", "no", "yes"]


def test_overwrite_keeps_no_answer_of_another_prompt(asked, server):
    server.intercept = lambda _: None
    first, second = (f"--input in.jsonl --prompt '{name} {{text}}'" for name in "ab")
    asked(first)
    asked(f"{second} --overwrite")
    asked(second + " " + table("id,answer\n0,mine\n"))
    assert asked(f"{first} --overwrite") == []
    assert column("answer") == ["mine", *(f"A {text.upper()}" for text in TEXTS[1:])]


def test_a_later_correction_wins_and_deleting_its_line_takes_it_back(asked):
    Path("more.csv").write_text("ID;Answer\n0;second\n")
    asked(JOB + " " + table("id,answer\n0,first\n2,mine\n") + " more.csv")
    lines = STORE.read_text().splitlines(keepends=True)
    for count, first, status in ((3, "second", 0), (2, "first", 0), (0, "yes", 3)):
        STORE.write_text("".join(lines[:count]))
        asked(JOB, status)
        assert column("answer")[0] == first


def test_corrections_stay_with_their_rows_when_the_input_changes(run, asked):
    write_rows(["same yes"] * 4 + ["lone yes", "edited yes"], seen=1)
    job = f"{JOB} --all_rows --output out.csv"
    asked(job)
    asked(f"{job} {review('out.csv', [1, 4, 5], answer=dict.fromkeys([1, 4, 5], 'mine'))}")
    rows = [{"new": "a"} | row for row in read_jsonl("in.jsonl")][::-1]
    rows[0]["text"], rows[1]["seen"] = "other yes", 2
    write_jsonl("in.jsonl", [*rows, rows[-1] | {"id": 6}])
    assert "1 corrections are not used" in run(job).err
    assert column("answer", "out.csv") == ["yes", "mine", "yes", "yes", "mine", "yes", "yes"]

    write_jsonl("in.jsonl", [row for row in rows if row["id"] in (2, 4)])
    asked(f"{job} --overwrite")
    assert column("answer", "out.csv") == ["mine", "yes"]
    assert len(read_jsonl(STORE)) == 3


def test_equal_rows_of_a_copy_are_told_apart_by_their_order(run, asked):
    write_jsonl("in.jsonl", [{"text": "a joke"}] * 4)
    job = f"{JOB} --all_rows --output out.csv"
    asked(job)
    copy = review("out.csv", [1, 3], answer={1: "one", 3: "three"})
    asked(f"{job} {copy}")
    write_jsonl("in.jsonl", [{"text": "a joke"}] * 5)
    assert run(f"{job} {copy}").status == 2
    asked(job)
    assert column("answer", "out.csv") == ["joke", "one", "joke", "three", "joke"]


@pytest.mark.parametrize(
    ("header", "cells", "expected"), [("", "", "mine"), ("sample,", "1,", "no")]
)
def test_a_correction_is_for_one_sample_or_for_all(asked, header, cells, expected):
    fixes = table(f"id,{header}answer\n1,{cells}mine\n")
    for flags in (fixes, ""):
        asked(f"{JOB} --model large --answers_per_row 2 {flags}")
        assert column("answer")[:5] == ["yes", "yes", expected, "mine", "no"]


def test_a_vote_is_corrected_in_its_own_column(asked):
    asked(f"{JOB} --model large --vote 3 --vote_on '\\w+' " + table("id,vote\n0,maybe\n"))
    assert (column("vote")[:2], column("answer")[0]) == (["maybe", "no"], "yes")


def test_a_text_whose_vote_was_changed_is_no_example(asked, server):
    job = f"{JOB} --model large --vote 3 --vote_on '\\w+'"
    asked(f"{job} --all_rows --output all.csv")
    review("all.csv", [0, 1], vote={0: "no"})
    asked(f"{job} --examples reviewed.csv")
    assert {turn["content"] for body in server.bodies for turn in body["messages"][1::2]} == {"no"}


def test_a_programs_other_fields_stay_and_all_keep_their_types(asked):
    Path("mine.py").write_text(
        "async def program(row, ask):\n    return {'n': 1, 'answer': (await ask(row['text'])).text}"
    )
    asked("--input in.jsonl --program mine.py:program " + table("id,answer\n0,a\n2,b\n"))
    assert column("answer")[:2] == ["a", "no"]
    asked("--input in.jsonl --program mine.py:program " + table("id,n\n1,5\n"))
    assert column("n") == [1, 5, None, 1, 1]


def test_bad_corrections_are_all_named_before_the_engine_starts(run, server):
    fixes = table("id,answer\n0,maybe\n1,yes\n1,no\n1.29403E+18,yes\n3,\n")
    status, _, err = run(f"{LABELS} {fixes}")
    assert (status, server.requests, STORE.exists()) == (2, [], False)
    for words in ("line 2: 'maybe' is none", "line 4 contradicts", "line 5 matches no", "in 'id'"):
        assert words in err
    assert "another name" in run(f"{LABELS} {fixes} --output fixes.csv --overwrite").err


@pytest.mark.parametrize("form", ["--choices good bad", "--regex '\\d+'", "--schema schema.json"])
def test_a_stored_correction_that_no_longer_fits_is_named(run, asked, server, form):
    write_jsonl("schema.json", [{"type": "object", "properties": FIELDS}])
    asked(f"{JOB} --choices yes no " + table("id,answer\n2,no\n"))
    server.requests.clear()
    status, _, err = run(f"{JOB} {form} --overwrite")
    assert (status, f"{STORE}, line 1" in err, server.requests) == (2, True, [])


def test_a_later_correction_mends_one_that_no_longer_fits(asked):
    asked(JOB + " " + table("id,answer\n2,maybe\n"))
    asked(f"{JOB} --choices yes no --overwrite " + table("id,answer\n2,no\n"))
    assert column("answer")[2] == "no"


def test_the_file_may_be_edited_and_given_to_another_output(run, asked):
    STORE.write_bytes(b'\xef\xbb\xbf{"row": {"id": "2"}, "answer": "mine"}\r\n\r\n')
    asked(JOB + " " + table("id,answer\n0,too\n"))
    asked(f"{JOB} --output other.jsonl --corrections {STORE}")
    assert column("answer", "other.jsonl")[:3] == column("answer")[:3] == ["too", "no", "mine"]
    for line in ('{"answer": "x"}', '{"row": {"id": 1}, "answer": "x"'):
        STORE.write_text('{"row": {"id": 2}, "answer": "mine"}\n' + line)
        status, _, err = run(JOB)
        assert (status, f"{STORE}, line 2" in err) == (2, True)


@pytest.mark.parametrize("private", ["in.jsonl", "fixes.csv"])
def test_the_file_is_no_more_open_than_what_it_came_from(asked, private):
    fixes = table("id,answer\n2,mine\n")
    os.chmod(private, 0o600)
    asked(f"{JOB} {fixes}")
    assert stat.S_IMODE(STORE.stat().st_mode) == 0o600


@pytest.mark.parametrize("given", ["data", "'data/*'", "data/in.jsonl data/out.corrections.jsonl"])
def test_the_file_is_never_read_as_rows(asked, given):
    os.mkdir("data")
    shutil.move("in.jsonl", "data")
    job = f"--input {given} --prompt {{text}} --model large"
    fixes = table("id,answer\n2,mine\n")
    asked(f"--input data --prompt {{text}} --model large --output data/out.csv {fixes}")
    asked(f"{job} --output data/out.csv")
    asked(job)
    assert len(column("id")) == len(column("id", "data/out.csv")) == 5


def test_flags_serve_a_table_only_where_it_needs_them(run, asked):
    Path("fixes.csv").write_bytes("Reviewed in March,\nid,answer\n2,déjà\n".encode("cp1252"))
    assert "UTF-8" in run(f"{JOB} --corrections fixes.csv").err
    Path("plain.csv").write_text("id,answer\n0,très\n", "utf-8")
    with pd.ExcelWriter("two.xlsx") as book:
        for name in ("Draft", "Final"):
            pd.DataFrame({"id": [1], "answer": [name]}).to_excel(book, sheet_name=name, index=False)
    asked(f"{JOB} --corrections fixes.csv plain.csv two.xlsx --encoding cp1252 --sheet Final")
    assert column("answer")[:3] == ["très", "Final", "déjà"]


def test_one_reviewed_file_is_corrections_examples_and_gold(asked, server):
    job = f"{LABELS} --answer_column verdict"
    asked(f"{job} --sample 5 --output sample.xlsx", status=3)
    copy = review("sample.xlsx", [0, 1], verdict={0: "no", 3: "yes"})
    (score,) = beam_vllm.evaluate("sample.xlsx", gold_table="reviewed.xlsx").scores
    assert (score.rows, score.accuracy) == (2, 0.5)
    asked(f"{job} {copy} --examples reviewed.xlsx --model large")
    shown = [[turn["content"] for turn in body["messages"][1:4:2]] for body in server.bodies]
    assert (shown, column("verdict")) == ([["no", "no"]] * 3, ["no"] * 4 + ["yes"])


@pytest.mark.parametrize("output", ["out.csv", "out.xlsx", "out.jsonl --runner FnApiRunner"])
def test_evaluate_scores_the_models_own_answer_for_a_corrected_row(asked, output):
    job, path = f"{LABELS} --output {output}", output.split()[0]
    asked(job, status=3)
    fixes = table("id,answer\n0,no\n1,no\n2,no\n")
    for flags in (fixes, ""):
        asked(f"{job} {flags}", status=3)
        result = beam_vllm.evaluate(path, gold_table="fixes.csv")
        (score,) = result.scores
        assert (score.rows, score.accuracy, result.corrected) == (2, 0.5, 1)
        assert (score.wrong_rows[0]["confidence"], "Left out 1 corrected" in str(result)) == (
            0.75,
            True,
        )
    as_gold = beam_vllm.evaluate(path, gold_table=path, gold="answer").scores[0]
    assert [row["input"]["id"] for row in as_gold.wrong_rows] == ["0"]
    asked(f"{job} --fresh", status=3)
    with pytest.raises(beam_vllm.ConfigError, match="only a person's"):
        beam_vllm.evaluate(path, gold_table="fixes.csv")


def test_evaluate_scores_the_models_own_fields(asked, records):
    asked(records + " " + table("id,total\n0,9\n1,1.5\n"))
    assert beam_vllm.evaluate("out.jsonl", gold_table="fixes.csv").scores[0].accuracy == 0.5


def test_a_workbook_is_ready_for_review(asked):
    asked(f"{JOB} --choices yes no '=a, b' --confidence --all_rows --output out.xlsx", status=3)
    book = openpyxl.load_workbook("out.xlsx")
    sheet = book.active
    assert [cell.value for cell in sheet[1]] == [
        *("id", "text", "answer", "confidence", "confirmed", "finish_reason"),
        *("prompt_tokens", "completion_tokens", "error_kind", "error"),
    ]
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", "A1:J6")
    (rule,) = sheet.data_validations.dataValidation
    name, cells = rule.formula1.split("!")
    offered = [(cell.value, cell.data_type) for (cell,) in book[name][cells.replace("$", "")]]
    assert (str(rule.sqref), offered) == ("C2:C6", [("yes", "s"), ("no", "s"), ("=a, b", "s")])
    assert {cell.value for cell in sheet["E"][1:]} == {None}


@pytest.mark.parametrize(
    ("flags", "has_marks"),
    [("out.tsv --sample 5", True), ("out.csv --all_rows", True), ("out.csv", False)],
)
def test_only_a_table_for_review_has_a_column_of_marks(asked, flags, has_marks):
    asked(f"{JOB} --model large --output {flags}")
    with open(flags.split()[0], encoding="utf-8-sig") as file:
        header = next(csv.reader(file, delimiter="\t" if "tsv" in flags else ","))
    assert ("confirmed" in header) == has_marks


def test_the_confidence_comes_before_the_tokens_in_lines_too(asked):
    asked(LABELS, status=3)
    for path in ("out.jsonl", "out.failed.jsonl"):
        names = list(read_jsonl(path)[0])
        assert names.index("answer") + 1 == names.index("confidence") < names.index("prompt_tokens")


def test_run_follows_the_same_rule(server, caplog):
    fields = {"total": {"type": "number"}, "day": {"type": "string", "format": "date"}}
    fields |= {"tags": {"type": "array", "items": {"enum": ["a", "b"]}}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    record = {"total": 1.0, "day": "2024-01-02", "tags": ["a"]}
    server.intercept = lambda request: answer(request, json.dumps(record))
    chat = beam_vllm.VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))
    rows = pd.DataFrame({"text": ["a", "b", "c"]})
    beam_vllm.run(rows, chat, schema=schema).to_csv("copy.csv", index=False)
    copy = pd.read_csv("copy.csv", dtype=str)
    copy.loc[1:, ["total", "tags"]] = ["1,234.50", "A, b"]
    with pytest.raises(beam_vllm.ConfigError, match="confirmed"):
        beam_vllm.run(rows, chat, schema=schema, corrections=copy)

    tables = [copy.assign(confirmed=[False, True, False]), [{"text": "a", "total": 7}]]
    done = beam_vllm.run(rows, chat, schema=schema, corrections=tables)
    assert (list(done["total"]), done["tags"][1]) == ([7, 1234.5, 1], ["a", "b"])
    assert list(done["answered_by"]) == ["corrections", "corrections", "m"]
    assert "1 unmarked rows" in caplog.text
    result = beam_vllm.evaluate(done, gold_table=rows.assign(total=1))
    assert (result.scores[0].rows, result.corrected) == (1, 2)
    with pytest.raises(beam_vllm.ConfigError, match="row 1: the answer does not fit"):
        beam_vllm.run(rows, chat, schema=schema, corrections=[{"text": "a", "total": "much"}])


@pytest.fixture
def released():
    """That release corrected the rows 1 and 3, and then repaired row 4 with the model "large"."""
    shutil.copytree(
        Path(__file__).parents[1] / "data/released-corrections", ".", dirs_exist_ok=True
    )
    for name in ("out.csv.job.json", "out.csv.records.zst"):
        os.rename(name, f".{name}")
    return f"{JOB} --choices yes no --output out.csv --engine_arg same_as=http://127.0.0.1:18499/v1"


def test_corrections_in_the_previous_releases_records_move_to_the_file(asked, released):
    before = read("out.csv")
    for model in ("m", "large"):
        assert asked(f"{released} --model {model}") == []
        assert read("out.csv").equals(before)
        assert [(one["row"]["id"], one["answer"]) for one in read_jsonl(STORE)] == [
            *((1, "no"), (3, "no"))
        ]
    STORE.write_text("")
    assert asked(f"{released} --model large", status=3) == ["hard one", "same"]


def test_they_outlive_an_overwrite_that_lacks_their_rows(asked, server, released):
    server.intercept = lambda request: answer(request, "yes")
    rows = [{"new": 1} | row for row in read_jsonl("in.jsonl")]
    write_jsonl("in.jsonl", rows[2::-1])
    asked(f"{released} --overwrite --system Hm")
    assert column("answer", "out.csv") == ["yes", "no", "yes"]
    write_jsonl("in.jsonl", rows)
    asked(f"{released} --system Hm")
    assert column("answer", "out.csv") == ["yes", "no", "yes", "no", "yes", "yes"]
