"""A field of a prompt template is filled, or its row fails. It is never silently empty."""

import dataclasses
import types
from collections.abc import Mapping
from typing import NamedTuple, Optional

import apache_beam as beam
import numpy as np
import pydantic
import pytest
from apache_beam.ml.rag.types import Chunk, Content
from PIL import Image

import beam_vllm
from beam_vllm import AddAnswers, ConfigError, VLLMChatModelHandler
from beam_vllm.engines import Endpoint
from tests.support import finish, pipeline, source

PNG = b"\x89PNG not really"


@pytest.fixture
def chat(server):
    server.respond = str
    return VLLMChatModelHandler("m", engine=Endpoint(server.url))


def add_answers(rows, chat, prompt, row_type=None):
    """The answers, and the messages of the failures."""
    p = pipeline()
    given = p | beam.Create(rows).with_output_types(row_type) if row_type else source(p, rows)
    run = finish(p, *(given | AddAnswers(chat, prompt=prompt)))
    answers = [row.answer if hasattr(row, "answer") else row["answer"] for row in run.results]
    return sorted(answers), [failure.message for failure in run.failures]


@pytest.mark.parametrize("row_type", [None, Chunk])
def test_a_chunk_of_beams_rag_gives_its_text(chat, row_type):
    chunks = [Chunk(Content("A ferry."), id="c1", metadata={"page": 4})]
    prompt = "{id}, page {metadata.page}: {content.text}"
    assert add_answers(chunks, chat, prompt, row_type) == (["c1, page 4: A ferry."], [])
    assert beam_vllm.run(chunks, chat, prompt=prompt)[0]["answer"] == "c1, page 4: A ferry."


@dataclasses.dataclass(slots=True)
class Slotted:
    title: str


class Model(pydantic.BaseModel):
    title: str


@pytest.mark.parametrize("kind", [Slotted, Model, types.SimpleNamespace, beam.Row, dict])
def test_a_field_is_found_in_any_kind_of_object(chat, kind):
    rows = [{"id": 1, "books": [kind(title="Emma")]}]
    assert beam_vllm.run(rows, chat, prompt="{id} {books[0].title}")[0]["answer"] == "1 Emma"
    with pytest.raises(ConfigError, match="titel"):
        beam_vllm.run(rows, chat, prompt="{id} {books[0].titel}")
    answers, (message,) = add_answers(rows, chat, "{id} {books[0].titel}")
    assert (answers, 'Did you mean "books[0].title"' in message) == ([], True)


def test_templates_reach_nested_cells_and_no_attribute(chat):
    row = {
        "book": {"title": "Salt", "tags": np.array(["a", "b"])},
        "a.b": "column",
        "a": {"b": "nested"},
        "text": '[{"x": 5}]',
    }
    prompt = "{book.title} {book[title]} {book['tags'][-1]} {a.b} {text[0].x}"
    assert beam_vllm.run([row], chat, prompt=prompt)[0]["answer"] == "Salt Salt b column 5"
    for name in ("book.keys", "text.__class__", "book.title.upper"):
        with pytest.raises(ConfigError, match="no such column"):
            beam_vllm.run([row], chat, prompt=f"{{{name}}}")


def test_doubled_braces_around_a_column_are_warned_of(chat, caplog):
    (row,) = beam_vllm.run(
        [{"a": 1, "review": "x"}], chat, system="{a}", prompt="Rate: {{ review }}"
    )
    assert (row["answer"], "write {review}" in caplog.text) == ("Rate: { review }", True)


class Book(NamedTuple):
    title: str
    notes: Mapping[str, str]


class Loan(NamedTuple):
    id: int
    book: Optional[Book]  # noqa: UP045


LOANS = [Loan(1, Book("Emma", {"shelf": "B"})), Loan(2, None)]


def test_a_typo_within_a_schema_is_refused_when_the_pipeline_is_built(chat):
    rows = pipeline() | beam.Create(LOANS).with_output_types(Loan)
    with pytest.raises(ConfigError, match=r'\{book\.titel\}.*Did you mean "book\.title"'):
        _ = rows | AddAnswers(chat, prompt="{id} {book.titel}")


@pytest.mark.parametrize("row_type", [None, Loan])
def test_a_field_of_an_empty_cell_is_empty_but_a_missing_one_fails_its_row(chat, row_type):
    assert add_answers(LOANS, chat, "{id}{book.notes.shelf}", row_type) == (["1B", "2"], [])
    answers, (message,) = add_answers(LOANS, chat, "{id}{book.notes.shlef}", row_type)
    assert (answers, "book.notes.shelf" in message) == (["2"], True)


@pytest.mark.parametrize("photo", [PNG, {"bytes": PNG}, [PNG], Image.new("1", (1, 1))])
def test_a_picture_is_never_sent_as_text(chat, server, photo):
    with pytest.raises(ConfigError, match=r'image="\{photo\}"'):
        beam_vllm.run([{"photo": photo}], chat, prompt="Describe {photo}")
    _, (message,) = add_answers([{"photo": photo}], chat, "Describe {photo}")
    assert ('image="{photo}"' in message, server.requests) == (True, [])
