"""What a CPU build of vLLM is started with, on stand-ins for it and for the processor."""

import os

import pytest

from beam_vllm import ConfigError, VLLMCompletionsModelHandler
from beam_vllm.engines import VLLM
from tests.support import generate, infer

RESERVED, SPINS = "VLLM_CPU_NUM_OF_RESERVED_CPU", "GOMP_SPINCOUNT"


@pytest.fixture
def show_processor(tmp_path, monkeypatch):
    def show_processor(features, count=2):
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {features}\n")
        monkeypatch.setattr("beam_vllm.engines._cpu._CPU_INFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)), raising=False)

    return show_processor


@pytest.fixture
def handler(vllm, show_processor, monkeypatch):
    for name in ("BEAM_VLLM_CPU_DTYPE", "OMP_WAIT_POLICY", RESERVED, SPINS):
        monkeypatch.delenv(name, raising=False)
    vllm.set_version("0.35.0+cpu")
    show_processor("avx512f avx512_bf16")
    return lambda **flags: VLLMCompletionsModelHandler("m", flags, engine=VLLM(python=vllm.python))


def test_the_processor_chooses_the_dtype_and_saved_answers_resume(
    vllm, handler, show_processor, tmp_path
):
    saved = tmp_path / "saved"
    show_processor("avx2 avx512f")
    generate(["a"], handler(), checkpoint_dir=saved)
    assert "--dtype float32 " in vllm.command()
    show_processor("avx2 avx512f avx512_bf16")
    run = generate(["a", "b"], handler(), checkpoint_dir=saved)
    assert "--dtype bfloat16 " in vllm.command()
    assert run.counters["resumed_rows"] == 1


def test_a_small_machine_gives_the_model_every_core(vllm, handler):
    infer(["a"], handler())
    env = vllm.starts()[0]["env"]
    assert env[RESERVED] == "0"
    assert SPINS in env


@pytest.mark.parametrize(("count", "flags"), [(64, {}), (8, {"data_parallel_size": 2})])
def test_a_large_machine_and_replicas_keep_their_spare_cores(
    vllm, handler, show_processor, count, flags
):
    show_processor("avx2", count)
    infer(["a"], handler(**flags))
    assert not {RESERVED, SPINS} & vllm.starts()[0]["env"].keys()


def test_the_users_variables_and_flag_win(vllm, handler, monkeypatch):
    monkeypatch.setenv("BEAM_VLLM_CPU_DTYPE", "float32")
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    monkeypatch.setenv(RESERVED, "1")
    infer(["a"], handler())
    assert "--dtype float32 " in vllm.command()
    env = vllm.starts()[0]["env"]
    assert (env[RESERVED], env.get(SPINS)) == ("1", None)
    infer(["a"], handler(dtype="half"))
    assert "--dtype half " in vllm.command()


def test_a_misspelled_dtype_names_its_variable(handler, monkeypatch):
    monkeypatch.setenv("BEAM_VLLM_CPU_DTYPE", "bf16")
    with pytest.raises(ConfigError, match="BEAM_VLLM_CPU_DTYPE must be one of"):
        infer(["a"], handler())
