"""Several steps for each row."""

import asyncio
import collections
import dataclasses
import itertools
import random
import shutil
import time
from decimal import Decimal
from types import SimpleNamespace

import apache_beam as beam
import numpy as np
import pydantic
import pytest
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.transforms import window

from beam_vllm import (
    ConfigError,
    Generate,
    Request,
    RowError,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
    programs,
)
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.testing import FakeEngine
from tests.beam.test_generate import placed, streaming_pipeline
from tests.http_server import answer
from tests.scripted import answer_to
from tests.support import ROOT, Sink, generate, pipeline, wait_until


def inferences(run):
    return {result.example: result.inference for result in run.results}


def hosted(server, **keywords):
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()), **keywords)


async def two_steps(row, ask):
    first = await ask(f"{row}")
    return [
        second.text
        for second in await asyncio.gather(ask(f"{first.text} x"), ask(f"{first.text} y"))
    ]


def test_each_row_comes_out_once(chat):
    run = generate(range(300), chat(max_in_flight=4), program=two_steps)
    assert inferences(run) == {
        n: [answer_to(f"{answer_to(n)} {c}") for c in "xy"] for n in range(300)
    }
    assert (run.counters["rows"], run.counters["completion_tokens"]) == (300, 300 * (3 + 2 * 6))


def test_begun_rows_go_first(server, tmp_path):
    async def program(row, ask):
        await ask(f"{row}")
        both = asyncio.gather(ask(f"{row} x"), ask(f"{row} y"))
        await asyncio.sleep(0)  # Both calls are submitted in this turn of the loop.
        (tmp_path / f"{row}").touch()
        await both

    def wait_for_the_programs(request):
        # A server that outran the programs would rightly be sent new rows, as it must not idle.
        earlier = [one.prompt for one in server.requests if one is not request]
        wait_until(lambda: all((tmp_path / row).exists() for row in earlier if row.isdigit()))

    server.intercept = wait_for_the_programs
    assert (
        len(generate(range(100), hosted(server, max_in_flight=1), program=program).results) == 100
    )
    # One more row may begin while a row's program is reading its first answer.
    begun = itertools.accumulate(1 if one.prompt.isdigit() else -0.5 for one in server.requests)
    assert max(begun) <= 2


def test_slow_programs_do_not_let_begun_rows_pile_up(chat, script):
    async def program(row, ask):
        await ask(f"{row}")
        time.sleep(0.003)
        await ask(f"{row} again")

    generate(range(400), chat(max_in_flight=4), program=program)
    begun = itertools.accumulate(1 if prompt.isdigit() else -1 for prompt in script.asked())
    assert max(begun) < 150


@pytest.mark.parametrize("streaming", [False, True])
def test_timestamps_and_windows_survive(chat, streaming):
    rows = [window.TimestampedValue(f"row{n}", 7 * n) for n in range(5)]
    with streaming_pipeline() if streaming else pipeline() as p:
        source = Stream().add_elements(rows).advance_watermark_to_infinity()
        timed = p | (source if streaming else beam.Create(rows) | beam.Map(lambda row: row))
        timed |= beam.WindowInto(window.SlidingWindows(10, 5))
        results, _ = timed | Generate(chat(), program=two_steps)
        sinks = Sink(timed | "In" >> beam.Map(placed)), Sink(results | "Out" >> beam.Map(placed))
    before, after = (sorted(sink.read()) for sink in sinks)
    assert (after, len(after)) == (before, 10)


def test_a_rows_trouble_is_its_own_and_names_the_step(chat):
    async def program(row, ask):
        await ask("first")
        while row == "endless":
            try:
                await ask("")
            except Exception:
                continue
        if row == "caught":
            try:
                await ask("E400")
            except RowError as error:
                return error.failure.kind
        return 1 / 0 if row == "raises" else exit() if row == "exits" else (await ask(row)).text

    run = generate(
        ["fine", "caught", "E400", "raises", "exits", "endless"], chat(), program=program
    )
    assert inferences(run) == {"fine": answer_to("fine"), "caught": "invalid_request"}
    messages = {failure.example: (failure.kind, failure.message) for failure in run.failures}
    for row, kind, said in [
        ("E400", "invalid_request", "At step 2"),
        ("raises", "program_error", "ZeroDivisionError: division by zero (after step 1"),
        ("exits", "program_error", "SystemExit"),
        ("endless", "program_error", "over 1,000 calls"),
    ]:
        assert (messages[row][0], said in messages[row][1]) == (kind, True), messages[row]


def test_a_blocking_step_trips_no_timeout_and_holds_up_no_reply(server, tmp_path):
    server.intercept = lambda request: time.sleep(0.1)

    async def program(row, ask):
        if row == "blocks":
            await asyncio.sleep(0.05)
            # The other row's reply is saved while this holds the programs' thread.
            return bool(wait_until(lambda: list(tmp_path.iterdir())))
        return (await ask(row)).text

    run = generate(
        ["a", "blocks"], hosted(server, request_timeout=1), program=program, checkpoint_dir=tmp_path
    )
    assert inferences(run) == {"a": "A", "blocks": True}


def test_a_step_can_ask_other_models(chat, server):
    judge, embed = hosted(server), VLLMEmbeddingsModelHandler("m", engine=Endpoint(server.url))

    async def program(row, ask):
        text = (await ask((await ask(row)).text, handler=judge)).text
        return text, await ask(text, handler=embed)

    run = generate(["a"], chat(), program=program, inference_args={"top_k": 3})
    assert inferences(run) == {"a": ("ANSWER TO A", [11, 0.5])}
    assert "top_k" not in server.bodies[0]


def test_two_models_that_would_take_turns_are_refused(vllm):
    vllm.show_gpus(1)

    def run(flags):
        own, other = (
            VLLMCompletionsModelHandler(name, flags, engine=VLLM(python=vllm.python))
            for name in "ab"
        )

        async def program(row, ask):
            try:
                return (await ask(row, handler=other)).text
            except Exception:
                return "swallowed"

        return inferences(generate(["x"], own, program=program))

    with pytest.raises(ConfigError, match=r'take turns.*"gpu-memory-utilization": 0.45'):
        run({})
    assert vllm.starts() == []
    assert run({"gpu-memory-utilization": 0.45}) == {"x": "x"}


def sampling(last):
    async def program(row, ask):
        samples = await asyncio.gather(ask("RANDOM"), ask("RANDOM"))
        texts = [sample.text for sample in samples]
        return *texts, (await ask(f"{last} {texts}")).text

    return program


@pytest.mark.parametrize("runner", ["in one process", "with a shuffle"])
def test_only_an_edited_step_is_asked_again(chat, script, tmp_path, runner, monkeypatch):
    if runner == "with a shuffle":
        monkeypatch.setattr("beam_vllm._beam.compat.LOCAL_RUNNERS", ())

    def run(last):
        script.forget()
        rows = [{"id": 1, "tags": {"a", "b"}}] * 3
        done = generate(rows, chat(), program=sampling(last), checkpoint_dir=tmp_path / "saved")
        return sorted(result.inference for result in done.results)

    first = run("judge")
    assert len({text for texts in first for text in texts[:2]}) == 6
    assert (run("judge"), script.asked()) == (first, [])
    assert [texts[:2] for texts in run("edited")] == [texts[:2] for texts in first]
    assert [prompt.split()[0] for prompt in script.asked()] == ["edited"] * 3


@dataclasses.dataclass
class Record:
    number: int


class Model(pydantic.BaseModel):
    number: int


class Plain:
    def __init__(self, number):
        self.number = number


def test_rows_of_any_type_resume_with_their_own_samples(chat, script, tmp_path):
    async def program(row, ask):
        return row[0], (await ask("RANDOM")).text

    def run():
        script.forget()
        makers = [Record, Plain, lambda n: Model(number=n), lambda n: np.array([n]), bytes, Decimal]
        rows = list(enumerate(make(n) for make in makers for n in (1, 2)))
        done = generate(rows, chat(), program=program, checkpoint_dir=tmp_path / "saved")
        return dict(result.inference for result in done.results)

    first = run()
    assert len(set(first.values())) == 12
    assert (run(), script.asked()) == (first, [])


def test_a_program_can_give_up_on_a_call(chat):
    async def program(row, ask):
        try:
            return await asyncio.wait_for(ask("HANG"), 0.2)
        except TimeoutError:
            return (await ask(row)).text

    assert inferences(generate(["a"], chat(), program=program)) == {"a": answer_to("a")}


def test_a_stored_checkpoint_of_a_program_still_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/data/checkpoint-v1-program", tmp_path / "saved")
    handler = VLLMChatModelHandler("m", engine=VLLM(python="/no/engine/here"))
    run = generate(
        [{"id": 1, "tags": ["a"]}],
        handler,
        program=sampling("judge"),
        checkpoint_dir=tmp_path / "saved",
    )
    assert [result.inference for result in run.results] == [("one", "two", "three")]


def test_reask_shows_the_error_and_a_failed_row_is_tried_again(server, tmp_path):
    replies = iter(["x", "y", "z", "12"])
    server.respond = lambda _: next(replies)

    async def program(row, ask):
        return (await programs.reask(ask, Request(row, regex=r"\d+"), times=1)).parsed

    def run():
        return generate(["a"], hosted(server), program=program, checkpoint_dir=tmp_path)

    assert [(failure.kind, failure.raw) for failure in run().failures] == [("invalid_output", "y")]
    question, wrong, correction = (turn["content"] for turn in server.bodies[1]["messages"])
    assert (question, wrong, "does not match" in correction) == ("a", "x", True)
    assert inferences(run()) == inferences(run()) == {"a": "12"}
    assert len(server.bodies) == 4


def test_reask_raises_a_limit_that_cut_the_answer_off():
    async def program(row, ask):
        return (await programs.reask(ask, Request(row, regex=r"[a-z ]+", max_tokens=2))).text

    handler = VLLMChatModelHandler(
        "m", vllm_server_kwargs={"max-model-len": 20}, engine=FakeEngine()
    )
    run = generate(["a b c d e f g", "a " * 19], handler, program=program)
    assert inferences(run) == {"a b c d e f g": "a b c d e f g"}
    assert [failure.attempts for failure in run.failures] == [1]  # The context was the limit.


def test_a_vote_that_stops_early_equals_the_full_vote():
    draw = random.Random(0)
    for _ in range(500):
        texts = draw.choices("abc", [5, 3, 1], k=draw.randint(1, 9))
        left = iter(texts)

        async def ask(request, left=left):
            return SimpleNamespace(text=next(left), parsed=None)

        best = asyncio.run(programs.vote(ask, "?", samples=len(texts)))
        counts, cast = collections.Counter(texts), texts[: len(texts) - len(list(left))]
        assert best.text == min(counts, key=lambda text: (-counts[text], text))
        assert best.confidence == cast.count(best.text) / len(cast)
        assert len(cast) == len(texts) // 2 + 1 or len(set(cast)) > 1


def test_invalid_samples_abstain_and_a_seed_varies(server):
    texts = {7: "no", 8: '{"n": 1}', 9: '{"n":2}', 10: "no", 11: '{"n":  2}'}
    server.intercept = lambda request: answer(
        request, texts[request.body["seed"]] if request.prompt == "a" else "no"
    )

    async def program(row, ask):
        best = await programs.vote(ask, Request(row, schema={"type": "object"}))
        return best.parsed, best.confidence

    run = generate("ab", hosted(server), program=program, inference_args={"seed": 7})
    assert (inferences(run), run.kinds) == ({"a": ({"n": 2}, 2 / 5)}, {"b": "invalid_output"})


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"program": lambda row, ask: row}, "async def"),
        ({"program": two_steps, "group_by_prefix": True}, "request_fn"),
    ],
)
def test_mistakes_are_refused_at_once(chat, keywords, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Generate(chat(), **keywords)
