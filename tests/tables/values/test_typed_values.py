"""What a person types means the same as a correction, as an example and as gold."""

import csv
import datetime
import decimal
import json
from pathlib import Path

import pandas as pd
import pydantic
import pytest

import beam_vllm
from beam_vllm import ConfigError
from beam_vllm.engines import VLLM, Endpoint
from tests.http_server import answer

NUMBER, INTEGER, BOOLEAN = {"type": "number"}, {"type": "integer"}, {"type": "boolean"}
DATE, MOMENT = ({"type": "string", "format": name} for name in ("date", "date-time"))
LABELS = {"type": "array", "items": {"enum": ["Food, drink", "travel", "other"]}}
READ = [
    (NUMBER, ";", {"1,250": 1.25, "0,500": 0.5, "12,750": 12.75}),
    (NUMBER, ";", {"1.234,5": 1234.5, "19,99": 19.99, "2.500": 2500}),
    (NUMBER, ";", {"1.250": 1.25, "0.5": 0.5}),
    (NUMBER, ",", {"1,250": 1250, "1,000.50": 1000.5, "12,34,567": 1234567}),
    (NUMBER, ",", {"1.250": 1.25, "1e-3": 0.001, "1 250": 1250, "1\u2019250": 1250}),
    (NUMBER, ",", {"RM20.40": 20.4, "5.00 EUR": 5, "-$3": -3, "(2.5)": -2.5, "\u22124 €": -4}),
    (INTEGER, ",", {"1,250": 1250, "7.0": 7, "12345678901234567": 12345678901234567}),
    (BOOLEAN, ",", {"TRUE": True, "no": False, "Y": True, "0": False}),
    (DATE, ",", {"11/25/2024": "2024-11-25", "1/2/2024": "2024-01-02"}),
    (DATE, ";", {"25.11.2024": "2024-11-25", "01.02.2024": "2024-02-01"}),
    (
        DATE,
        ",",
        {"2024/3/4": "2024-03-04", "Mar 5, 2024": "2024-03-05", "6-Mar-2024": "2024-03-06"},
    ),
    (MOMENT, ",", {"11/25/2024 1:30 PM": "2024-11-25T13:30:00"}),
    (
        LABELS,
        ",",
        {"none": [], "food, drink": ["Food, drink"], "[travel, Other]": ["travel", "other"]},
    ),
    ({"type": "string", "format": "time"}, ",", {"1:30 PM": "13:30:00", "09:05": "09:05:00"}),
    (LABELS, ",", {"Food, drink, travel": ["Food, drink", "travel"], "['other']": ["other"]}),
    ({"enum": ["New York", "1", "007"]}, ",", {"new\xa0york ": "New York", "1.0": "1", "7": "007"}),
]
REFUSED = [
    (NUMBER, ";", ["1,250"]),
    (NUMBER, ";", ["1.250"]),
    (NUMBER, ",", ["1,250"]),
    (NUMBER, ",", ["1.250", "0,5", "0.5"]),
    *((NUMBER, ",", [text]) for text in ("5 MB", "3k", "12%", "1,2,3", "10²", "n/a")),
    (BOOLEAN, ",", ["maybe"]),
    (DATE, ",", ["01/02/2024"]),
    (DATE, ",", ["01/02/2024", "13/02/2024", "02/13/2024"]),
    (DATE, ",", ["31/02/2024"]),
    (LABELS, ",", ["travel#other"]),
]


class Job:
    """Asks for the field `x`. The model's answer is the JSON in the row's text."""

    def __init__(self, server):
        self.server = server
        self.chat = beam_vllm.VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))
        server.intercept = lambda request: answer(request, request.prompt)

    def run(self, field, texts, **settings):
        schema = {"type": "object", "properties": {"x": field}}
        rows = pd.DataFrame({"text": texts})
        return beam_vllm.run(rows, self.chat, prompt="{text}", schema=schema, **settings)

    def uses(self, field, texts, path):
        """Gives the table as corrections, as examples and as gold."""
        yield lambda: self.run(field, texts, corrections=path)
        yield lambda: self.run(field, ["{}"], examples=path, examples_per_row=9)
        yield lambda: beam_vllm.evaluate(self.run(field, texts), gold_table=path)


@pytest.fixture
def job(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Job(server)


def write(delimiter, texts, cells):
    with open("typed.csv", "w", newline="") as file:
        rows = [("text", "x"), *zip(texts, cells, strict=True)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return "typed.csv"


def check(job, field, texts, values, path):
    corrected, _, scored = (use() for use in job.uses(field, texts, path))
    assert list(corrected["x"]) == list(job.run(field, texts)["x"])
    shown = next(body["messages"][1::2] for body in job.server.bodies if body["messages"][1:])
    assert [json.loads(turn["content"])["x"] for turn in shown] == values
    assert (scored.scores[0].rows, scored.scores[0].accuracy) == (len(texts), 1)


@pytest.mark.parametrize(("field", "delimiter", "cells"), READ)
def test_a_cell_is_read_by_its_type_and_its_column(job, field, delimiter, cells):
    texts = [json.dumps({"x": value, "n": n}) for n, value in enumerate(cells.values())]
    check(job, field, texts, [*cells.values()], write(delimiter, texts, cells))


def test_a_workbooks_dates_are_never_ambiguous(job):
    days = ["2024-03-04", "2024-01-02"]
    texts = [json.dumps({"x": day}) for day in days]
    cells = [*map(datetime.datetime.fromisoformat, days)]
    pd.DataFrame({"text": texts, "x": cells}).to_excel("typed.xlsx", index=False)
    check(job, DATE, texts, days, "typed.xlsx")


@pytest.mark.parametrize(("field", "delimiter", "cells"), REFUSED)
def test_what_is_ambiguous_or_unreadable_is_refused_by_its_line(job, field, delimiter, cells):
    texts = [json.dumps({"n": n}) for n in range(len(cells))]
    for use in job.uses(field, texts, write(delimiter, texts, cells)):
        with pytest.raises(ConfigError, match=r"typed\.csv, line 2"):
            use()


def test_a_whole_record_may_be_written_as_python_prints_it(job):
    Path("typed.csv").write_text("text,answer\nhello,\"{'x': 2}\"\n")
    assert list(job.run(INTEGER, ["hello"], corrections="typed.csv")["x"]) == [2]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("text,x,note\n{},1,déjà\n".encode("cp1252"), "UTF-8"),
        (b"a,b\nc,d\ntext,x\n{},1\n", "first row"),
    ],
)
def test_advice_names_no_setting_that_these_tables_lack(job, content, advice):
    Path("typed.csv").write_bytes(content)
    for use in job.uses(NUMBER, ["{}"], "typed.csv"):
        with pytest.raises(ConfigError, match=advice) as error:
            use()
        assert error.value.setting is None


def test_a_marked_workbook_gives_back_what_the_model_said(job):
    class Place(pydantic.BaseModel):
        zip: str

    class Visit(pydantic.BaseModel):
        at: pydantic.AwareDatetime
        fee: decimal.Decimal
        place: Place | None
        note: str

    said = {"at": "2024-01-02T10:00:00+02:00", "fee": "20.4", "note": " two\nlines "}
    texts = [json.dumps(said | {"place": place}) for place in (None, {"zip": "02134"})]
    cells = {"at": datetime.datetime(2024, 1, 2, 8), "fee": 20.4, "note": said["note"]}
    copy = pd.DataFrame({"prompt": texts, **cells, "place.zip": [None, "02134"], "confirmed": "x"})
    copy.to_excel("typed.xlsx", index=False)
    first, corrected = (
        beam_vllm.run(texts, job.chat, schema=Visit, corrections=table)
        for table in (None, "typed.xlsx")
    )
    for own, theirs in zip(first, corrected, strict=True):
        assert theirs["answered_by"] == "corrections"
        assert all(own[name] == theirs[name] for name in ("at", "fee", "place.zip", "note"))
