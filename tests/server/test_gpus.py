"""Several GPUs, and several models on one, with stand-in device discovery."""

import logging
import os

import apache_beam as beam
import psutil
import pytest
from apache_beam.transforms.periodicsequence import PeriodicImpulse

from beam_vllm import ConfigError, EngineError, Generate, VLLMCompletionsModelHandler
from beam_vllm.engines import VLLM
from tests.support import finish, group_members, infer, pipeline, window_of


@pytest.fixture
def handler(vllm):
    vllm.show_gpus(1)
    return lambda model="m", **flags: VLLMCompletionsModelHandler(
        model, flags, engine=VLLM(python=vllm.python)
    )


@pytest.mark.parametrize(
    ("visible", "flags", "replicas"),
    [
        (None, {}, 8),
        (None, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, 2),
        (None, {"tensor_parallel_size": 8}, None),
        (None, {"data_parallel_size": 3}, 3),
        ("5,2,7", {}, 3),
        ("GPU-1a,GPU-2abc,-1,3", {}, 2),
        ("GPU-2ABC,03", {}, 2),
        ("", {}, None),
    ],
)
def test_every_visible_gpu_is_used(vllm, handler, monkeypatch, visible, flags, replicas):
    vllm.show_gpus(8)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    sized = handler(max_num_seqs=200, **flags)
    infer(["a"], sized)
    words = vllm.command().split()
    given = [int(words[i + 1]) for i, word in enumerate(words) if word == "--data-parallel-size"]
    assert given == ([replicas] if replicas else [])
    assert vllm.starts()[0]["env"].get("CUDA_VISIBLE_DEVICES") == visible
    assert window_of(sized) == 300 * (replicas or 1)


def test_a_job_gets_a_context_that_fits_and_offline_batches(vllm, caplog):
    caplog.set_level(logging.INFO, logger="beam_vllm")
    vllm.show_gpus(1, "NVIDIA H100 80GB HBM3, 81559")
    engine = VLLM(python=vllm.python)
    infer(["a"], VLLMCompletionsModelHandler("m", engine=engine, startup_timeout=4000))
    assert "--max-model-len auto " in vllm.command()
    assert "--max-num-batched-tokens 16384 " in vllm.command()
    assert "with a context of 23,456 tokens" in caplog.text
    assert vllm.starts()[0]["env"]["VLLM_ENGINE_READY_TIMEOUT_S"] == "4000"


@pytest.mark.platforms
def test_a_stream_keeps_the_servers_batches_and_a_job_shares_its_server(vllm, handler):
    with pipeline() as p:
        ticks = p | PeriodicImpulse(0, 1, 1) | beam.Map(str)
        ticks.is_bounded = False
        _ = ticks | Generate(handler())
    assert "batched-tokens" not in vllm.command()
    infer(["a"], handler())
    assert len(vllm.starts()) == 1


@pytest.mark.platforms
def test_the_users_flags_choose_the_gpus_and_the_sizes(vllm, handler):
    vllm.show_gpus(6)
    flags = {"max_num_batched_tokens": 512, "max_model_len": 99, "prefill_context_parallel_size": 2}
    infer(["a"], handler("a", device_ids=[0, 1, 2, 3], device_memory_utilization=0.4, **flags))
    for expected in ("--device-ids 0,1,2,3 ", "--data-parallel-size 2 ", "--max-model-len 99 "):
        assert expected in vllm.command()
    assert vllm.command().count("--max-num-batched-tokens") == 1
    infer(["a"], handler("b", device_ids="GPU-4abc,GPU-5abc"))
    infer(["a"], handler("c", device_ids=3, gpu_memory_utilization=0.5))
    assert [psutil.pid_exists(start["pid"]) for start in vllm.starts()] == [True] * 3
    with pytest.raises(ConfigError, match="names GPU 6, but this machine shows 6"):
        infer(["a"], handler(device_ids=6))


def test_asking_for_more_gpus_than_there_are(handler):
    with pytest.raises(ConfigError, match="ask for 2 GPUs, but this machine shows 1"):
        infer(["a"], handler(tensor_parallel_size=2))


def test_two_models_with_fractions_run_side_by_side(vllm, handler):
    for model in ("a", "b", "a"):
        infer(["x"], handler(model, gpu_memory_utilization=0.45))
    assert [psutil.pid_exists(start["pid"]) for start in vllm.starts()] == [True, True]


def test_an_idle_model_leaves_before_the_next_loads(vllm, handler, caplog):
    infer(["x"], handler("a"))
    group = os.getpgid(vllm.starts()[0]["pid"])
    infer(["x"], handler("b"))
    assert not group_members(group)
    infer(["x"], handler("a"))
    assert [start["argv"][1] for start in vllm.starts()] == ["a", "b", "a"]
    assert "gpu-memory-utilization" in caplog.text


def test_fused_steps_take_turns_without_deadlock(handler):
    p = pipeline(2)
    first, _ = p | beam.Create(map(str, range(20))) | "A" >> Generate(handler("a"))
    second = first | "B" >> Generate(handler("b"), request_fn=lambda r: r.inference.text)
    run = finish(p, *second)
    assert sorted(int(result.inference.text) for result in run.results) == list(range(20))
    assert not run.counters["restarts"]


def test_a_model_that_cannot_give_way_is_an_error_that_says_what_to_set(handler):
    with handler("a").client(), pytest.raises(EngineError, match="gpu-memory-utilization"):
        infer(["x"], handler("b"))
