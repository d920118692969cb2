"""Every pair of table settings works or is refused by name, and both runners give one table.

The settings are read from `run`'s signature, and each gets a value by its type. So a new setting
joins by itself. If that value does not work alone, add one that does to `VALUES`.
"""

import inspect
import json
import math
import re
import typing
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import beam_vllm
from beam_vllm import ConfigError
from beam_vllm._io import ReadSettings, read_file
from tests.http_server import Reply, Server, answer, error
from tests.support import write_jsonl

SCHEMA = {"type": "object", "properties": {"word": {"enum": ["yes", "no"]}}, "required": ["word"]}
SCHEMA["properties"]["tags"] = {"type": "array", "items": {"type": "string"}}
LABELS = {"choices": ["yes", "no"]}
EXAMPLES = [
    {"prompt": f"an example of {word} {n}", "answer": word, "word": word, "gold": word}
    | {"mood": word, "mood_word": word}
    for n, word in enumerate(["yes", "no"] * 3)
]
CORRECTED = 1
PICTURE = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="  # noqa: E501


async def program(row, ask):
    return {"answer": (await ask(row["prompt"])).text, "confidence": 0.9}


# The settings whose type does not say what a sound value is, each with the others that it needs.
VALUES = {
    "questions": [
        {"questions": {"mood": {}, "some": {"when": {"id": [0, 1]}}}},
        {"questions": {"mood": {}, "some": {"system": "After {mood}", "regex": "yes|no"}}},
    ],
    "explode": {"explode": "tags", "schema": SCHEMA},
    "ocr_model": {"ocr_model": "eyes"},
    "image": {"image": "{picture}"},
    "query": {"query": "Is it {id}?", "task": "rerank"},
    "schema": {"schema": SCHEMA},
    "regex": {"regex": "yes|no"},
    "choices": LABELS,
    "multi_label": {"multi_label": True} | LABELS,
    "examples": {"examples": EXAMPLES},
    "example_answer": {"example_answer": "gold", "examples": EXAMPLES},
    "examples_per_row": {"examples_per_row": 2, "examples": EXAMPLES},
    "student": {"student": True} | LABELS,
    "student_may_miss": {"student_may_miss": "no", "student": True} | LABELS,
    "embedder": {"embedder": "vectors", "examples": EXAMPLES},
    "confidence": {"confidence": True} | LABELS,
    "min_confidence": {"min_confidence": 0.5} | LABELS,
    "answer_column": {"answer_column": "mood"},
    "vote_on": {"vote_on": "word|yes|no", "vote": 3},
    "combine_prompt": {"combine_prompt": "Join {answers}", "too_long": "split"},
    "program": {"program": program},
    "inference_args": {"inference_args": {"seed": 3, "max_tokens": 50}},
    "checkpoint_dir": {"checkpoint_dir": "saved"},
    "fallback": {"fallback_model": "large"},
    "corrections": {"corrections": [{"id": CORRECTED}]},
}


def values_of(parameter):
    """Gives the keys of each job that tries this setting."""
    name, kinds = parameter.name, typing.get_args(parameter.annotation) or [parameter.annotation]
    if name in VALUES:
        return VALUES[name] if isinstance(VALUES[name], list) else [VALUES[name]]
    if typing.get_origin(parameter.annotation) is typing.Literal:
        return [{name: value} for value in kinds if value != parameter.default]
    usual = {bool: not parameter.default, int: 2, float: 0.75, str: "Say {prompt}"}
    return [{name: next(value for kind, value in usual.items() if kind in kinds)}]


SETTINGS = [
    keys
    for parameter in inspect.signature(beam_vllm.run).parameters.values()
    if parameter.kind is parameter.KEYWORD_ONLY
    for keys in values_of(parameter)
]


def name_of(keys):
    name, value = next(iter(keys.items()))
    return f"{name}-{value}" if name == "too_long" else name


def rows_for(job):
    texts = ["sure of yes", "sure of no", "unsure of yes", "hard to say no", "sure of yes", ""]
    texts.append("long " * 200 + "yes")
    if job.get("student"):  # It stands back from a small table.
        texts += [f"row {n} says {'yes' if n % 3 else 'no'}" for n in range(900)]
    rows = [{"id": n, "prompt": text, "picture": PICTURE} for n, text in enumerate(texts)]
    if "ocr_model" in job:
        Image.new("RGB", (64, 64)).save("scan.png")
        (scan,) = read_file("scan.png", ReadSettings("document", keep_scans=True))
        rows = [row | scan | ({"text": "Typed"} if row["id"] else {}) for row in rows]
    return rows


class Model(Server):
    """Answers with a text's last yes or no. Its token counts are a checksum of the request."""

    job: dict

    def reply_to(self, request):
        self.requests.append(request)
        body = request.body
        if "messages" not in body:
            texts = request.inputs if "input" in body else body["documents"]
            vectors = ([text.count("yes"), text.count("no"), 0.1] for text in texts)
            data = [{"index": n, "embedding": v, "score": v[0] / 2} for n, v in enumerate(vectors)]
            return Reply(body={"data": data})
        if isinstance(parts := body["messages"][-1]["content"], list):  # It has an image.
            content = "".join(part.get("text", "").partition("Answer in JSON")[0] for part in parts)
            request = replace(request, body=body | {"messages": [{"content": content}]})
        text, is_small = request.prompt.partition("\n\nUse them")[0], body["model"] == "m"
        if len(text) > 700:
            return error(400, "The prompt is too long.")
        if "hard" in text and is_small:
            return error(400)
        said = ["yes", *re.findall(r"\b(?:yes|no)\b", text)][-1]
        if body["model"] != "eyes" and "regex" not in body.get("structured_outputs", {}):
            said = in_form(said, self.job)
        said = json.dumps(said) if not isinstance(said, str) else said
        chance = 0.25 if "unsure" in text and is_small else 0.99
        scored = {"content": [{"token": said, "logprob": math.log(chance)}]}
        reply = answer(request, said, logprobs=scored if body.get("logprobs") else None)
        reply.body["usage"]["prompt_tokens"] = zlib.crc32(json.dumps(body).encode()) % 1000
        return reply


def in_form(word, job):
    return (
        {"word": word, "tags": [word]}
        if "schema" in job
        else [word]
        if job.get("multi_label")
        else word
    )


def job_of(first, second):
    """Each setting has its own value. What the two need beside that gives way."""
    job = second | first | dict([next(iter(second.items()))])
    if "corrections" in job:
        value = "yes" if "schema" in job else in_form("yes", job)
        name = "word" if "schema" in job else job.get("answer_column", "answer")
        if "questions" in job:
            name = "mood_word" if "schema" in job else "mood"
        job["corrections"] = [{"id": CORRECTED, name: value}]
    if "example_answer" in job and "schema" in job:
        job["example_answer"] = "word"  # Among two fields, a column must say whose it is.
    if "vote_on" in job and "schema" in job:
        job["vote_on"] = "word"
    return job


def table_of(job, model, name, **more):
    """Runs a job, and returns its rows. It raises if the job is refused."""
    model.job = job
    keys = {"model": "m", "engine": model.url, "engine_arg": {"dialect": "vllm"}, "all_rows": True}
    saved = {"checkpoint_dir": f"{name}-saved"} if "checkpoint_dir" in job else {}
    beam_vllm.run_job(input="in.jsonl", output=f"{name}.jsonl", **keys, **(job | saved), **more)
    # A vote's samples are asked together, so any of them may be the first to fail.
    lines = re.sub(r"At step \d+", "At a step", Path(f"{name}.jsonl").read_text()).splitlines()
    return list(map(json.loads, lines))


def check_table(table, rows, job):
    """No row is lost, only a row that must fail does, and each answer is its row's own."""
    copies = job.get("answers_per_row", 1)
    assert [row["id"] for row in table] == [row["id"] for row in rows for _ in range(copies)]
    prefix = f"{job['answer_column']}_" if "answer_column" in job else ""
    errors, prefix = prefix, "mood_" if "questions" in job else prefix
    if "ocr_model" in job:
        assert [row["text"] for row in table[::copies]][:2] == ["yes", "Typed"]
    for row in table:
        text, kind = row["prompt"], row[f"{errors}error_kind"]
        if "questions" in job and "when" in job["questions"]["some"]:
            has_some = any(cell is not None for name, cell in row.items() if "some" in name)
            assert has_some == (row["id"] < 2)
        if "query" in job:
            assert row[f"{prefix}score"] == (text.count("yes") / 2 if text else None)
        elif row.get(f"{prefix}answered_by") == "student":
            assert row[prefix[:-1] or "answer"] == text.split()[-1] or not text.startswith("row")
        elif text.startswith("hard"):
            assert kind == (None if "fallback_model" in job else "invalid_request")
        elif text.startswith("long"):
            assert kind == (None if "too_long" in job else "invalid_request")
        elif text:
            may_be_unsure = "min_confidence" in job and "fallback_model" not in job
            assert kind is None or (kind == "unsure" and "unsure" in text and may_be_unsure)
            word = "yes" if row["id"] == CORRECTED and "corrections" in job else text.split()[-1]
            said = row.get(f"{prefix}word") or row.get(prefix[:-1] or "answer")
            said = said or row.get(f"{prefix}answer")
            said = said["answer"] if isinstance(said, dict) and "program" in job else said
            assert said in (word, in_form(word, job))
    if job.get("student") and "image" not in job:
        assert any(row[f"{prefix}answered_by"] == "student" for row in table)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Model() as model:
        model.route = lambda path: "tokenize" not in path
        yield model


@pytest.mark.parametrize("place", range(len(SETTINGS)), ids=map(name_of, SETTINGS))
def test_a_setting_works_alone_and_with_each_later_one_or_is_refused(place, model):
    first, faults = SETTINGS[place], []
    for number, second in enumerate(SETTINGS[place:]):
        try:
            try_pair(first, second, model, number)
        except Exception as fault:
            faults.append(f"{name_of(first)} with {name_of(second)}: {fault!r}")
    assert not faults, "\n".join(faults)


def try_pair(first, second, model, number):
    job = job_of(first, second)
    write_jsonl("in.jsonl", rows := rows_for(job))
    model.requests.clear()
    try:
        table = table_of(job, model, f"local{number}")
    except ConfigError as refusal:
        assert second is not first and not model.requests, refusal
        assert is_named(first, refusal) and is_named(second, refusal), refusal
        return
    check_table(table, rows, job)
    assert table_of(job, model, f"beam{number}", runner="FnApiRunner") == table


def is_named(keys, refusal):
    """Whether a message names a setting, or one of those that it needs."""
    names = [*keys, *keys.get("inference_args", ()), *["handler"] * ("task" in keys)]
    names += ["question"] * ("questions" in keys)
    return any(re.search(rf"\b{name}\b", str(refusal)) for name in names)
