"""A rerun asks only for what is missing."""

import pickle
import shutil
import sys
from pathlib import Path

import pytest

from beam_vllm import (
    BeamVLLMError,
    Request,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
    VLLMSelectModelHandler,
)
from beam_vllm.engines import VLLM, Command
from beam_vllm.testing import FakeEngine
from tests.scripted import answer_to
from tests.support import generate, pipeline, program, saved_answers, wait_until

VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint-v1"


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved [1]"


@pytest.mark.parametrize("remote", [False, True])
def test_reordered_and_extended_input_resumes(completions, script, bucket, saved, remote):
    folder = bucket.url("saved") if remote else saved
    generate(["a", "b", "c"], completions(), checkpoint_dir=folder)
    script.forget()
    run = generate(["d", "c", "a"], completions(), p=pipeline(2), checkpoint_dir=folder)
    assert run.texts == {row: answer_to(row) for row in "acd"}
    assert script.asked() == ["d"]
    assert (run.counters["resumed_rows"], run.counters["completion_tokens"]) == (2, 3)


def test_workers_in_other_processes_resume_from_an_object_store(completions, script, bucket):
    generate(["a", "b"], completions(), checkpoint_dir=bucket.url("saved"))
    p = pipeline(2, "multi_processing")
    run = generate("abc", completions(), p=p, checkpoint_dir=bucket.url("saved"))
    assert (len(run.results), sorted(script.asked())) == (3, ["a", "b", "c"])


def test_nothing_missing_starts_no_engine(completions, saved):
    generate(["a"], completions(), checkpoint_dir=saved)
    cannot_start = completions(startup_timeout=0.001, vllm_server_kwargs={"max-model-len": 9})
    assert generate(["a"], cannot_start, checkpoint_dir=saved).texts == {"a": answer_to("a")}


def test_any_change_to_the_question_is_asked_again(script, tmp_path, saved):
    engine, template = FakeEngine(script), tmp_path / "template.jinja"

    def is_asked(prompt="a", model="m", args=None, template_text="one", **keywords):
        template.write_text(template_text)
        script.forget()
        handler = VLLMChatModelHandler(model, template, engine=engine, **keywords)
        args = args or {"temperature": 0}
        assert generate([prompt], handler, checkpoint_dir=saved, inference_args=args).results
        return bool(script.asked())

    assert is_asked()
    assert not is_asked(args={"temperature": 0.0, "timeout": 9, "user": "u"})
    assert not is_asked([{"content": "a", "role": "user"}], vllm_server_kwargs={"max-num-seqs": 8})
    assert is_asked("a ")
    assert is_asked(model="other")
    assert is_asked(template_text="two")
    assert is_asked(system_prompt="Be brief.")
    assert is_asked(vllm_server_kwargs={"revision": "v2"})
    assert is_asked(args={"temperature": 0, "max_tokens": 5})
    assert is_asked(Request("a", extra_body={"x": 1}))
    assert is_asked(Request("a", regex=".*"))
    assert is_asked(Request("a", adapter="x"), adapters={"x": "/one"})
    assert is_asked(Request("a", adapter="x"), adapters={"x": "/two"})


def test_equal_sampled_rows_keep_separate_answers(completions, script, saved):
    def texts(count):
        args = {"temperature": 1}
        run = generate(["RANDOM"] * count, completions(), checkpoint_dir=saved, inference_args=args)
        assert len(run.results) == count
        return {result.inference.text for result in run.results}

    first, second = texts(3), texts(5)
    assert (len(first), len(second), len(script.asked())) == (3, 5, 5)
    assert first < second == texts(5)


def test_failures_are_tried_again_and_do_not_stop_the_rerun(completions, script, saved):
    rows = ["fine"] + [f"E400 ONCE {i}" for i in range(3)] + [f"E400 {i}" for i in range(120)]
    rows.append(Request("unfit", regex="no"))
    assert len(generate(rows, completions(), checkpoint_dir=saved).results) == 1
    script.forget()
    assert len(generate(rows, completions(), checkpoint_dir=saved).results) == 4
    assert len(script.asked()) == len(rows) - 1


_KILLED = """
import sys, time
from beam_vllm import VLLMCompletionsModelHandler
from beam_vllm.testing import FakeEngine
from tests.scripted import Script
from tests.support import generate

handler = VLLMCompletionsModelHandler("m", engine=FakeEngine(Script(sys.argv[1])))
stall_upstream = lambda row: time.sleep(600) if row == 30 else str(row)
generate(range(40), handler, checkpoint_dir=sys.argv[2], request_fn=stall_upstream)
"""


def test_a_kill_keeps_answers_even_while_the_bundle_is_stuck(completions, script, tmp_path, saved):
    with program(_KILLED, tmp_path, saved):
        wait_until(lambda: len(script.asked()) == 30, 60)
        wait_until(lambda: saved_answers(saved) == 30, 5)
    script.forget()
    run = generate(range(40), completions(), checkpoint_dir=saved, request_fn=str)
    assert len(run.results) == 40
    assert sorted(script.asked()) == list(map(str, range(30, 40)))


@pytest.mark.parametrize("keep", [0, 20, -30, "lines"])
def test_a_half_written_part_is_skipped(completions, script, saved, caplog, keep):
    generate(["a", "b"], completions(), checkpoint_dir=saved)
    (part,) = saved.iterdir()
    data = part.read_bytes()
    part.write_bytes(b"".join(data.splitlines(True)[:-1]) if keep == "lines" else data[:keep])
    assert len(generate(["a", "b"], completions(), checkpoint_dir=saved).results) == 2
    assert len(script.asked()) == 4
    assert part.name in caplog.text


def test_a_save_that_fails_is_an_error(completions):
    with pytest.raises(BeamVLLMError, match="Cannot save answers in checkpoint_dir"):
        generate(["a"], completions(), checkpoint_dir=f"{__file__}/below-a-file")


def test_a_newer_format_is_refused(completions, saved):
    saved.mkdir()
    (saved / "answers-0.jsonl").write_text('{"format": "beam-vllm-checkpoint", "version": 3}\n')
    with pytest.raises(BeamVLLMError, match="Upgrade"):
        generate(["a"], completions(), checkpoint_dir=saved)


def version_1_jobs(engine):
    """What the stored sample was asked. It must resume in every release, so change neither."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    schema = {"type": "object", "properties": {"name": {"enum": ["Paris"]}}, "required": ["name"]}
    return [
        (
            VLLMCompletionsModelHandler(model, engine=engine),
            [
                Request("The capital of France is", max_tokens=1, temperature=0.0),
                Request([504, 3575, 282, 4649, 314], max_tokens=1, top_k=1, stop=["é"]),
            ],
        ),
        (
            VLLMChatModelHandler(model, engine=engine, system_prompt="Be brief."),
            [Request("Name a city.", schema=schema, max_tokens=30, temperature=0)],
        ),
        (
            VLLMSelectModelHandler(model, engine=engine),
            [Request("The capital of France is", choices=[" Rome", " Paris"])],
        ),
        (
            VLLMEmbeddingsModelHandler("sentence-transformers/all-MiniLM-L6-v2", engine=engine),
            ["Paris"],
        ),
    ]


def test_a_version_1_checkpoint_still_resumes(saved):
    shutil.copytree(VERSION_1, saved)
    text, chat, select, embed = (
        [result.inference for result in generate(rows, handler, checkpoint_dir=saved).results]
        for handler, rows in version_1_jobs(VLLM(python="/no/engine/here"))
    )
    assert [answer.text for answer in text] == [" Paris", " Paris"]
    assert chat[0].parsed == {"name": "Paris"}
    assert select[0].choice == " Paris"
    assert len(embed[0]) == 384


def test_another_command_line_is_another_model(saved):
    def resumed(model_in_argv):
        server = [sys.executable, "-m", "beam_vllm.testing._server", "{socket}", respond, "4", "m"]
        engine = Command([*server, model_in_argv], health_path="/health")
        run = generate(["a"], VLLMChatModelHandler("m", engine=engine), checkpoint_dir=saved)
        return run.counters["resumed_rows"]

    respond = str(saved.parent / "respond")
    Path(respond).write_bytes(pickle.dumps(None))
    assert [resumed("one"), resumed("one"), resumed("two")] == [0, 1, 0]


def test_a_config_files_contents_and_the_caches_type_enter_the_key(vllm, tmp_path, saved):
    def is_resumed(config="dtype: half", **flags):
        (tmp_path / "config.yaml").write_text(config)
        flags["config"] = str(tmp_path / "config.yaml")
        handler = VLLMCompletionsModelHandler("m", flags, engine=VLLM(python=vllm.python))
        return bool(generate(["a"], handler, checkpoint_dir=saved).counters["resumed_rows"])

    assert not is_resumed()
    assert is_resumed("dtype: half\nmax_num_seqs: 8", kv_cache_dtype="auto")
    assert not is_resumed("dtype: bfloat16")
    assert not is_resumed(kv_cache_dtype="fp8")
    assert is_resumed("dtype: half\nkv-cache-dtype: fp8")


def test_small_bundles_share_a_part(completions, saved):
    generate(map(str, range(64)), completions(), p=pipeline(8), checkpoint_dir=saved)
    assert len(list(saved.iterdir())) <= 3
    assert (
        generate(map(str, range(64)), completions(), checkpoint_dir=saved).counters["resumed_rows"]
        == 64
    )
