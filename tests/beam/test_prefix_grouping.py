"""group_by_prefix brings together rows that share a prefix, wherever it ends."""

import itertools
import random
import threading

import apache_beam as beam
import pytest

from beam_vllm import Generate, VLLMChatModelHandler, VLLMCompletionsModelHandler
from beam_vllm.testing import FakeEngine
from tests.support import Sink, generate, pipeline

INSTRUCTION = "Read the document, then answer the question. " * 30


def shuffled_questions(documents, each):
    pairs = list(itertools.product(range(documents), range(each)))
    random.Random(0).shuffle(pairs)
    return pairs


def as_text(row):
    return f"{INSTRUCTION}{f'Document {row[0]} says so. ' * 60}Question {row[1]}?"


@pytest.mark.parametrize(
    ("handler_class", "request_fn"),
    [
        (VLLMCompletionsModelHandler, as_text),
        (VLLMCompletionsModelHandler, lambda row: [1] * 400 + [row[0]] * 400 + [row[1]]),
        (VLLMChatModelHandler, lambda row: [{"role": "user", "content": as_text(row)}]),
    ],
)
def test_a_documents_questions_are_sent_together(handler_class, request_fn):
    rows = shuffled_questions(60, 20)
    handler = handler_class("m", engine=FakeEngine(), max_in_flight=1)
    run = generate(rows, handler, request_fn=request_fn, group_by_prefix=True)
    order = [result.example for result in run.results]
    assert sorted(order) == sorted(rows)
    stretches = len(list(itertools.groupby(document for document, _ in order)))
    assert stretches <= 60 + 8  # Each range's two leading rows and its border add a few.


def test_a_hot_prefix_spreads_over_the_workers():
    with pipeline(3) as p:
        results, _ = (
            p
            | beam.Create([INSTRUCTION[:200]] * 6000)
            | Generate(
                VLLMCompletionsModelHandler("m", engine=FakeEngine()),
                inference_args={"temperature": 0, "max_tokens": 1},
                group_by_prefix=True,
            )
        )
        sink = Sink(results | beam.Map(lambda _: threading.get_ident()))
    threads = sink.read()
    assert (len(threads), len(set(threads))) == (6000, 3)


def test_gathered_bad_rows_do_not_stop_the_job(completions):
    # Rows that fail before they are sent sort first.
    rows = [None if i % 2 else f"row {i}" for i in range(400)]
    assert len(generate(rows, completions(), group_by_prefix=True).results) == 200
