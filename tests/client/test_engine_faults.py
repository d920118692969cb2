"""The engine's faults cost no rows."""

import collections
import random
import time

import pytest

from beam_vllm import EngineError, Request, VLLMCompletionsModelHandler
from beam_vllm.testing import FakeEngine
from tests.scripted import Script, answer_to
from tests.support import generate, infer, pipeline


def rows_with(special, count):
    rows = [f"row {i}" for i in range(count)]
    return [*rows[: count // 2], *special, *rows[count // 2 :]]


def answers(rows, but=()):
    return {row: answer_to(row) for row in rows if row not in but}


def slow_handler(folder, delay, *args, **keywords):
    engine = FakeEngine(Script(folder, delay))
    return VLLMCompletionsModelHandler("m", *args, engine=engine, **keywords)


def test_passing_faults_are_retried_a_bounded_number_of_times(completions, script):
    passing = ["RESET ONCE", "E500 ONCE", "ABORT ONCE"]
    run = generate([*passing, "RESET", "E500", "ABORT"], completions())
    assert run.texts == answers(passing)
    assert {(f.kind, f.attempts) for f in run.failures} == {("server_error", 5)}
    assert len(run.failures) == 3
    assert script.asked().count("E500") == 5
    assert len(script.pids()) == 1


@pytest.mark.parametrize(("workers", "mode"), [(1, None), (3, "multi_processing")])
def test_a_crash_is_one_restart_and_only_unanswered_rows_go_again(tmp_path, script, workers, mode):
    rows = rows_with(["CRASH ONCE"], 300)
    handler = slow_handler(tmp_path, 0.05, max_in_flight=16)
    run = generate(rows, handler, p=pipeline(workers, mode))
    assert run.texts == answers(rows)
    assert len(run.results) == len(rows)
    assert (len(script.pids()), run.counters["restarts"]) == (2, 1)
    assert len(script.asked()) <= len(rows) + 16 * workers


@pytest.mark.parametrize("fault", ["FREEZE ONCE", "STOP ONCE"])
def test_a_frozen_engine_is_restarted(completions, fault):
    rows = rows_with([fault], 40)
    run = generate(rows, completions(stall_timeout=1.5))
    assert run.texts == answers(rows)
    assert run.counters["restarts"] == 1


def test_a_freeze_does_not_time_rows_out(completions):
    rows = rows_with(["FREEZE ONCE"], 40)
    run = generate(rows, completions(stall_timeout=4, request_timeout=1.5))
    assert run.texts == answers(rows)


def test_a_slow_engine_that_makes_progress_is_left_alone():
    def slowly(prompt):
        for _ in range(30):
            time.sleep(0.1)
            yield "."

    run = generate(
        ["a"], VLLMCompletionsModelHandler("m", engine=FakeEngine(slowly), stall_timeout=1)
    )
    assert run.texts == {"a": "." * 30}
    assert not run.counters["restarts"] + run.counters["retries"]


@pytest.mark.parametrize(("count", "workers"), [(0, 1), (2000, 1), (600, 3)])
def test_a_deadly_row_is_found_in_few_restarts(tmp_path, script, count, workers):
    rows = rows_with(["CRASH"], count)
    handler = slow_handler(tmp_path, 0.02, {"max-num-seqs": 1024})
    run = generate(rows, handler, p=pipeline(workers, "multi_processing"))
    assert run.kinds == {"CRASH": "engine_crash"}
    assert run.texts == answers(rows, but=["CRASH"])
    assert script.asked().count("CRASH") <= 6


def test_a_deadly_rows_twins_cost_no_more_restarts(completions, script):
    rows = ["CRASH" if i % 20 == 10 else f"row {i}" for i in range(200)]
    run = generate(rows, completions())
    assert [failure.kind for failure in run.failures] == ["engine_crash"] * 10
    assert len(script.pids()) <= 7


def test_a_row_that_always_hangs_is_found_without_a_request_timeout(completions):
    run = generate(["a", "HANG", "b"], completions(stall_timeout=1))
    assert (run.kinds, run.texts) == ({"HANG": "engine_crash"}, answers("ab"))


def test_an_engine_that_dies_on_anything_fails_the_job(script):
    def die(prompt, body):
        script("CRASH", body)

    with pytest.raises(EngineError, match="whatever it is sent"):
        generate(rows_with([], 500), VLLMCompletionsModelHandler("m", engine=FakeEngine(die)))
    assert len(script.pids()) <= 4


@pytest.mark.parametrize("others", [0, 30])
def test_a_hung_request_times_out_without_a_retry(completions, script, others):
    rows = rows_with(["HANG"], others)
    run = generate(rows, completions(request_timeout=1))
    assert [(f.example, f.kind, f.attempts) for f in run.failures] == [("HANG", "timeout", 1)]
    assert run.texts == answers(rows, but=["HANG"])
    assert (script.asked().count("HANG"), len(script.pids())) == (1, 1)


def test_a_rows_own_timeout_counts(completions):
    (failure,) = infer([Request("HANG", timeout=0.3)], completions(on_error="return"))
    assert failure.kind == "timeout"


@pytest.mark.parametrize(
    "limit", [{"vllm_server_kwargs": {"max-num-seqs": 2}}, {"max_in_flight": 2}]
)
def test_waiting_for_a_slot_does_not_count(tmp_path, limit):
    rows = rows_with([], 50)
    run = generate(rows, slow_handler(tmp_path, 0.1, request_timeout=1, **limit))
    assert run.texts == answers(rows)


@pytest.mark.parametrize(
    ("seed", "workers", "mode"),
    [(1, 1, None), (2, 4, "multi_threading"), (3, 3, "multi_processing")],
)
def test_any_mix_of_faults_gives_each_row_once(tmp_path, seed, workers, mode):
    rng = random.Random(seed)
    prompts = [f"row {rng.randrange(200)}" for _ in range(300)]
    faults = ["E400", "RESET ONCE", "E500 ONCE", "ABORT ONCE"] * 4
    faults += ["CRASH ONCE", "CRASH ONCE", "FREEZE ONCE", "CRASH"]
    for place, fault in zip(rng.sample(range(300), len(faults)), faults, strict=True):
        prompts[place] = f"{fault} {place}"
    prompts += ["", None, "\ud800"]
    rng.shuffle(prompts)
    run = generate(
        range(len(prompts)),
        slow_handler(tmp_path, 0.01, stall_timeout=2, max_in_flight=rng.choice([8, 64])),
        p=pipeline(workers, mode),
        request_fn=lambda i: Request(prompts[i], temperature=i % 2),
    )

    def fate(prompt):
        if prompt in ("", None, "\ud800") or "E400" in prompt:
            return "invalid_request"
        return "engine_crash" if "CRASH" in prompt and "ONCE" not in prompt else answer_to(prompt)

    seen = collections.Counter(output.example for output in run.results + run.failures)
    assert seen == collections.Counter(range(len(prompts)))
    assert run.texts | run.kinds == dict(enumerate(map(fate, prompts)))
