"""`run`, the command, `AddAnswers` and YAML are one job, and so agree."""

import inspect
import json
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

import beam_vllm
import beam_vllm.yaml
from beam_vllm import ConfigError, Request, RowError, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from tests.support import build_parser, main, read_jsonl, write_jsonl


@pytest.fixture
def handler(server):
    server.respond = lambda prompt: prompt
    return VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))


@pytest.fixture
def command(server, handler, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(rows, *flags):
        write_jsonl("in.jsonl", rows)
        usual = f"run --model m --engine {server.url} --engine_arg dialect=vllm --input in.jsonl"
        return main([*usual.split(), *flags]), *capsys.readouterr()

    return command


def schema_of(**fields):
    return {"type": "object", "properties": fields}


def test_every_front_end_has_the_same_settings_and_defaults():
    def defaults(function):
        return {name: one.default for name, one in inspect.signature(function).parameters.items()}

    settings = defaults(beam_vllm.AddAnswers)
    del settings["handler"]
    assert {"schema", "regex", "choices", "flatten"} <= settings.keys()
    for other in (beam_vllm.run, beam_vllm.yaml.Generate):
        assert settings.items() <= defaults(other).items()
    flags = {flag.removeprefix("--") for flag in build_parser().flag_names}
    assert settings.keys() - flags == {"inference_args", "gather_seconds", "embedder"}


def test_an_unknown_keyword_is_runs_own_error(handler):
    with pytest.raises(TypeError, match=r"^run .*inference_args=.*max_tokens"):
        beam_vllm.run(["a"], handler, max_tokens=5)
    with pytest.raises(TypeError, match=r"Did you mean .*schema"):
        beam_vllm.run(["a"], handler, shema={})


def test_a_schemas_fields_keep_their_names_and_ours_give_way(handler, command):
    answer = {"error": "none", "reasoning": "because", "truncated": True, "finish_reason": "length"}
    schema = schema_of(**{name: {"const": value} for name, value in answer.items()})
    rows = [{"prompt": json.dumps(answer)}, {"prompt": "not JSON"}]
    good, bad = beam_vllm.run(rows, handler, schema=schema)
    assert answer.items() <= good.items()
    assert (good["finish_reason_2"], good["error_2"]) == ("stop", None)
    assert (bad["error"], "does not fit" in bad["error_2"]) == (None, True)

    flags = ["--schema", json.dumps(schema)]
    assert "0 cut off" in command(rows, *flags, "--output=out.jsonl")[2]
    assert answer.items() <= read_jsonl("out.jsonl")[0].items()
    assert "Too long:       0.0%" in command(rows, *flags, "--estimate")[1]


@pytest.mark.parametrize("way", ["--output=out.jsonl", "--limit=2"])
def test_the_command_delivers_its_answers_before_the_failure_limit_fails_it(command, way):
    status, out, err = command([{"prompt": "a"}, {"prompt": ""}], way, "--max_failure_ratio=0.4")
    first = json.loads(out.splitlines()[0]) if out else read_jsonl("out.jsonl")[0]
    assert (status, first["answer"], "1 of 2 rows failed" in err) == (1, "a", True)


def test_runs_failure_limit_keeps_the_answers(handler):
    with pytest.raises(RowError) as caught:
        beam_vllm.run(["a", ""], handler, max_failure_ratio=0.4)
    assert [row["answer"] for row in caught.value.result] == ["a", None]


def test_a_requests_own_settings_apply_to_its_row(handler, server):
    rows = [Request("yes", choices=["yes", "no"], max_tokens=3), Request('{"n": 1}')]
    answered = beam_vllm.run(
        rows, handler, schema=schema_of(n={"type": "integer"}), show_form=False
    )
    assert [(row["answer"], row["n"]) for row in answered] == [("yes", None), (None, 1)]
    (body,) = (body for body in server.bodies if body.get("max_tokens") == 3)
    assert body["structured_outputs"] == {"choice": ["yes", "no"]}


def test_run_leaves_the_users_filesystem_options_alone(handler, monkeypatch, tmp_path):
    options = PipelineOptions([])
    monkeypatch.setattr(FileSystems, "_pipeline_options", options)
    beam_vllm.run(["a"], handler, checkpoint_dir=tmp_path)
    assert FileSystems._pipeline_options is options


def test_any_cell_passes_through(handler):
    lock = threading.Lock()
    rows = [{"text": "a", "note": pd.NA, "at": pd.NaT, "lock": lock}]
    (row,) = beam_vllm.run(rows, handler, prompt="{text}{note}{at}", group_by_prefix=True)
    assert (row["answer"], row["lock"]) == ("a", lock)


def test_two_columns_of_one_name_are_refused(handler):
    with pytest.raises(ConfigError, match="two columns named 'a'"):
        beam_vllm.run(pa.table([["x"], ["y"]], names=["a", "a"]), handler)


def test_a_float32_is_sent_as_it_was_typed(handler, command):
    table = pa.table({"x": pa.array([4.7], pa.float32())})
    for rows in (table, table.to_pandas(), pl.from_arrow(table), [{"x": np.float32(4.7)}]):
        answered = beam_vllm.run(rows, handler, prompt="{x}!")
        assert (
            answered[0]["answer"] if isinstance(answered, list) else answered["answer"][0]
        ) == "4.7!"
    pq.write_table(table, "in.parquet")
    assert '"4.7!"' in command([], "--input=in.parquet", "--prompt={x}!", "--limit=1")[1]


def test_a_frame_always_has_the_error_columns(handler):
    assert beam_vllm.run(pd.DataFrame({"a": ["x"]}), handler)["error"].tolist() == [None]


def test_a_fields_default_is_filled_in_everywhere(handler, command):
    inner = schema_of(unit={"type": "string", "default": "kg"})
    schema = schema_of(n={"type": "integer", "default": 7}, items={"type": "array", "items": inner})
    rows, expected = [{"prompt": '{"items": [{}]}'}], {"n": 7, "items": [{"unit": "kg"}]}
    assert expected.items() <= beam_vllm.run(rows, handler, schema=schema)[0].items()
    out = command(rows, "--schema", json.dumps(schema), "--limit=1")[1]
    assert expected.items() <= json.loads(out).items()
