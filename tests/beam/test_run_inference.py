"""Each argument of RunInference, and each method of Beam's ModelHandler, works or is refused."""

import inspect
import itertools
import multiprocessing
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.ml.inference.base import (
    KeyedModelHandler,
    KeyModelMapping,
    KeyModelPathMapping,
    MaybeKeyedModelHandler,
    ModelHandler,
    ModelMetadata,
    PredictionResult,
    RunInference,
)

from beam_vllm import ConfigError, Failure, RowError, VLLMCompletionsModelHandler
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.testing import FakeEngine
from tests.scripted import answer_to
from tests.support import ROOT, Sink, generate, in_turns, is_running, pipeline, wait_until


def who_answers(prompt, body):
    if prompt == "bad":
        raise ValueError("a bad row")
    return f"{body['model']} {os.getpid()}"


ENGINE = FakeEngine(who_answers)


@pytest.fixture(autouse=True)
def end_beams_processes():
    """Beam never ends the process in which it loads the models for keys, and that holds them."""
    earlier = multiprocessing.active_children()
    yield
    for process in set(multiprocessing.active_children()) - set(earlier):
        process.terminate()
        process.join()


def handler(model="old", **keywords):
    return VLLMCompletionsModelHandler(model, engine=ENGINE, **keywords)


def models(result):
    """The model that the result names, and the one whose server wrote its text."""
    return result.model_id, result.inference.text.split()[0]


def engine_of(result):
    return int(result.inference.text.split()[1])


def results_of(rows, step):
    with pipeline() as p:
        sink = Sink(p | beam.Create(rows) | step)
    return sink.read()


def counters_of(rows, step):
    p = pipeline()
    _ = p | beam.Create(rows) | step
    found = p.run().metrics().query()
    metrics = found["counters"] + found["distributions"]
    return {(one.key.metric.namespace, one.key.metric.name): one.result for one in metrics}


def test_the_manual_has_a_row_for_all_that_beam_offers():
    names = [
        *inspect.signature(RunInference).parameters,
        *inspect.signature(RunInference.with_exception_handling).parameters,
        *inspect.signature(ModelHandler).parameters,
        *inspect.signature(KeyedModelHandler).parameters,
        *(name for cls in (RunInference, ModelHandler) for name in vars(cls) if name[0] != "_"),
    ]
    named = re.findall(r"`(\w+)", (ROOT / "docs/reference/run-inference.md").read_text())
    assert set(names) - {*named, "self", "kwargs", "unkeyed", "annotations", "expand"} == set()


def test_every_result_names_its_model():
    answered, failed = results_of(["a", "bad"], RunInference(handler(on_error="return")))
    assert (answered.model_id, failed.model_id) == ("old", "old")
    assert generate(["a"], handler()).results[0].model_id == "old"


def test_a_side_input_swaps_the_model_and_the_old_server_stops():
    updates = [ModelMetadata("", ""), ModelMetadata("new", "v2"), ModelMetadata("newer", "v3")]
    with pipeline() as p:
        step = RunInference(KeyedModelHandler(handler()), model_metadata_pcoll=in_turns(p, updates))
        sink = Sink(in_turns(p, [(turn, "a") for turn in range(3)]) | step | beam.Values())
    old, new, newer = sink.read()
    assert list(map(models, (old, new, newer))) == [(m, m) for m in ("old", "new", "newer")]
    wait_until(lambda: not any(map(is_running, (engine_of(old), engine_of(new)))))
    assert is_running(engine_of(newer))


def test_rows_in_flight_finish_on_the_old_model_before_it_gives_up_the_gpu(vllm, script):
    vllm.show_gpus(1)
    vllm.respond_with(script)
    old, new = (VLLMCompletionsModelHandler("old", engine=VLLM(python=vllm.python)) for _ in "ab")
    new.update_model_path("new")

    def ask(handler, prompt):
        return handler.run_inference([prompt], handler.load_model())[0]

    with ThreadPoolExecutor() as pool:
        early = pool.submit(ask, old, "WAIT")
        wait_until(script.asked)
        late = pool.submit(ask, new, "later")
        wait_until(lambda: any(Path(os.environ["BEAM_VLLM_HOME"]).glob("*/wanted")))
        assert len(vllm.starts()) == 1
        script.release_waiting()
    assert (early.result().model_id, early.result().inference.text) == ("old", answer_to("WAIT"))
    assert (late.result().model_id, script.asked()) == ("new", ["WAIT", "later"])
    assert [is_running(start["pid"]) for start in vllm.starts()] == [False, True]


def test_a_swap_leaves_a_server_that_another_step_uses():
    other = generate(["a"], handler()).results[0]
    with pipeline() as p:
        updates = in_turns(p, [ModelMetadata(name, name) for name in ("old", "new", "newer")])
        step = RunInference(handler(), model_metadata_pcoll=updates)
        sink = Sink(in_turns(p, ["a", "b", "c"]) | step)
    old, new, _ = sink.read()
    wait_until(lambda: not is_running(engine_of(new)))
    assert engine_of(old) == engine_of(other)
    assert is_running(engine_of(other))


def test_a_swap_asks_an_endpoint_for_the_new_name(server):
    flags = {"served-model-name": "alias"}
    hosted = VLLMCompletionsModelHandler("old", flags, engine=Endpoint(server.url))
    with pipeline() as p:
        updates = in_turns(p, [ModelMetadata("old", "v1"), ModelMetadata("new", "v2")])
        _ = in_turns(p, ["a", "b"]) | RunInference(hosted, model_metadata_pcoll=updates)
    assert [body["model"] for body in server.bodies] == ["alias", "new"]


def test_an_update_for_each_key_is_refused_by_a_single_model():
    with pytest.raises(ConfigError, match="KeyModelMapping"), pipeline() as p:
        updates = in_turns(p, [[KeyModelPathMapping(["k"], "new")]])
        _ = in_turns(p, ["a"]) | RunInference(handler(), model_metadata_pcoll=updates)


def for_each_key(first=None, second=None, **keywords):
    mappings = [
        KeyModelMapping(["a", "b"], first or handler("first")),
        KeyModelMapping(["c"], second or handler("second")),
    ]
    return KeyedModelHandler(mappings, **keywords)


def test_each_key_gets_its_model_and_a_bad_row_follows_its_own_handler():
    step = RunInference(for_each_key(second=handler("second", on_error="return")))
    with pipeline() as p:
        rows = p | beam.Create([(key, text) for key in "abc" for text in ("fine", "bad")])
        good, bad = rows | step.with_exception_handling()
        sinks = Sink(good), Sink(bad.failed_inferences | beam.Keys())
    results = {(key, result.example): result for key, result in sinks[0].read()}
    assert isinstance(results.pop(("c", "bad")).inference, Failure)
    assert {key: models(result) for (key, _), result in results.items()} == {
        "a": ("first", "first"),
        "b": ("first", "first"),
        "c": ("second", "second"),
    }
    assert sorted(sinks[1].read()) == [[("a", "bad")], [("b", "bad")]]


def test_models_for_keys_are_not_loaded_for_each_row_on_one_gpu(vllm):
    vllm.show_gpus(1)
    pair = [VLLMCompletionsModelHandler(m, engine=VLLM(python=vllm.python)) for m in "mn"]
    rows = [(key, str(number)) for number in range(50) for key in "ac"]
    results = results_of(rows, RunInference(for_each_key(*pair)))
    assert sorted((key, result.inference.text) for key, result in results) == sorted(rows)
    assert [start["argv"][1] for start in vllm.starts()] == ["m", "n"]


def test_the_model_of_one_key_can_be_swapped():
    before = [KeyModelPathMapping(["a", "b"], "first"), KeyModelPathMapping(["c"], "second")]
    after = [KeyModelPathMapping(["a"], "first"), KeyModelPathMapping(["b", "c"], "third")]
    with pipeline() as p:
        rows = in_turns(p, ["early", "late"]) | beam.FlatMap(lambda t: [(k, t) for k in "abc"])
        step = RunInference(for_each_key(), model_metadata_pcoll=in_turns(p, [before, after]))
        sink = Sink(rows | step)
    results = {(result.example, key): result for key, result in sink.read()}
    expected = ["first", "first", "second", "first", "third", "third"]
    assert [models(results[row]) for row in sorted(results)] == [(m, m) for m in expected]
    wait_until(lambda: not is_running(engine_of(results["early", "c"])))
    assert engine_of(results["early", "a"]) == engine_of(results["late", "a"])


class Echo(ModelHandler):
    def load_model(self):
        return threading.Event()

    def run_inference(self, batch, model, inference_args=None):
        return [PredictionResult(row, row, "echo") for row in batch]


def test_a_key_may_have_a_handler_of_another_kind():
    results = results_of([("a", "x"), ("c", "y")], RunInference(for_each_key(second=Echo())))
    assert {key: result.model_id for key, result in results} == {"a": "first", "c": "echo"}


@pytest.mark.parametrize("rows", [["a", "bad"], [(1, "a"), (2, "bad")]])
def test_a_handler_for_rows_that_may_have_keys_dead_letters_the_bad_row_alone(rows):
    with pipeline() as p:
        step = RunInference(MaybeKeyedModelHandler(handler())).with_exception_handling()
        good, bad = p | beam.Create(rows) | step
        sinks = Sink(good), Sink(bad.failed_inferences)
    ((batch, (kind, _, _)),) = sinks[1].read()
    assert (len(sinks[0].read()), batch, kind) == (1, rows[1:], RowError)


def test_batches_of_the_users_own_stay_as_they_are():
    step = RunInference(handler().with_no_batching())
    sizes = counters_of([["a", "b"], ["c"]], step)["RunInference", "inference_request_batch_size"]
    assert (sizes.count, sizes.min, sizes.max) == (2, 1, 2)


class Clock:
    def __init__(self):
        self._ticks = itertools.count()

    def time_ns(self):
        return 7000 * next(self._ticks)


def test_beams_metrics_have_the_users_namespace_and_clock():
    counters = counters_of(["abc", "d"], RunInference(handler(), Clock(), metrics_namespace="own"))
    assert (counters["own", "num_inferences"], counters["beam_vllm", "rows"]) == (2, 2)
    assert counters["own", "inference_batch_latency_micro_secs"].sum == 7
    assert counters["own", "inference_request_batch_byte_size"].sum == 6


def test_steps_with_one_identifier_keep_their_own_models():
    with pipeline() as p:
        rows = p | beam.Create(["a"])
        steps = {name: RunInference(handler(name), model_identifier="same") for name in "mn"}
        sinks = [Sink(rows | name >> step) for name, step in steps.items()]
    assert [models(sink.read()[0]) for sink in sinks] == [("m", "m"), ("n", "n")]


def test_a_step_can_be_made_from_the_class_and_be_given_a_monitor():
    step = RunInference.from_callable(VLLMCompletionsModelHandler, model_name="m", engine=ENGINE)
    monitor = beam.Map(lambda result: beam.metrics.Metrics.counter("own", result.model_id).inc())
    assert counters_of(["a", "b"], step.with_monitoring_transform(monitor))["own", "m"] == 2


def test_a_handler_asks_beam_for_no_copies_hints_or_variables():
    plain, before = handler(), dict(os.environ)
    plain.set_environment_vars()
    assert (plain.get_resource_hints(), plain.model_copies(), os.environ) == ({}, 1, before)
    assert not (plain.share_model_across_processes() or plain.should_garbage_collect_on_timeout())
    assert (plain.get_metrics_namespace(), plain.override_metrics()) == ("RunInference", False)


@pytest.mark.parametrize(
    "argument",
    [
        {"use_model_manager": True},
        {"model_manager_args": {"slack_percentage": 0.1}},
        {"watch_model_pattern": "models/*"},
        {"interval": 60},
        {"max_tokens": 5},
    ],
    ids=str,
)
def test_an_argument_that_cannot_work_is_refused_when_the_pipeline_is_built(argument):
    wrapped = KeyedModelHandler(handler()).with_preprocess_fn(tuple)
    with pytest.raises(ConfigError, match=next(iter(argument))):
        _ = pipeline() | beam.Create(["a"]) | RunInference(wrapped, **argument)


def test_a_limit_on_the_models_for_keys_is_refused():
    step = RunInference(for_each_key(max_models_per_worker_hint=1))
    with pytest.raises(ConfigError, match="max_models_per_worker_hint"):
        _ = pipeline() | beam.Create([("a", "a")]) | step


@pytest.mark.parametrize(
    "name", ["large_model", "model_copies", "env_vars", "batch_key_fn", "batch_key_num_shards"]
)
def test_a_keyword_of_beams_base_class_that_a_handler_lacks_is_refused(name):
    with pytest.raises(TypeError, match=name):
        handler(**{name: 1})
