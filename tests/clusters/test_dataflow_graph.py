"""The graph that a launcher would send to Dataflow. No job is sent."""

import base64
import bz2
import re
import subprocess
import sys

import apache_beam as beam
import pytest
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import common_urns, python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.pipeline_utils import validate_pipeline_graph
from apache_beam.transforms import window
from apache_beam.transforms.environments import DockerEnvironment
from apache_beam.transforms.periodicsequence import PeriodicImpulse

from beam_vllm import Generate, VLLMChatModelHandler
from beam_vllm.engines import Endpoint

_BUILD_WITHOUT_ENGINE = """
import importlib.metadata, sys

def version(name, find=importlib.metadata.version):
    if name.startswith(("vllm", "torch")):
        raise importlib.metadata.PackageNotFoundError(name)
    return find(name)

importlib.metadata.version = version
sys.modules.update(vllm=None, torch=None)  # Importing either now raises.

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from beam_vllm import Generate, VLLMChatModelHandler

handler = VLLMChatModelHandler("org/model", vllm_server_kwargs={"tensor-parallel-size": 8})
pipeline = beam.Pipeline("FnApiRunner")
prompts = pipeline | beam.Create(["Hello"])
prompts | RunInference(handler), prompts | Generate(handler, group_by_prefix=True)
print(*(step.unique_name for step in pipeline.to_runner_api().components.transforms.values()))
"""


class Cluster(beam.runners.PipelineRunner):
    """Stands in for DataflowRunner, which would look for credentials."""


def build(handler, *, streaming=False, **arguments):
    pipeline = beam.Pipeline(Cluster(), PipelineOptions([], streaming=streaming))
    source = PeriodicImpulse() if streaming else beam.Create([1, 2])
    prompts = (
        pipeline
        | source
        | beam.Map(lambda number: f"Number {number}").with_output_types(str)
        | beam.WindowInto(window.SlidingWindows(60, 30))
    )
    _ = prompts | RunInference(handler)
    results, failures = prompts | Generate(handler, **arguments)
    _ = results | "Answers" >> beam.Map(str), failures | "Errors" >> beam.Map(str)
    return pipeline.to_runner_api(default_environment=DockerEnvironment("image"))


@pytest.fixture(params=["batch", "streaming"])
def graph(request, bucket):
    # Neither exists: a launcher need not be able to read what its workers can.
    template, folder = bucket.url("chat.jinja"), bucket.url("saved")
    streaming = request.param == "streaming"
    return build(
        VLLMChatModelHandler("org/model", template),
        streaming=streaming,
        checkpoint_dir=None if streaming else folder,
        group_by_prefix=True,
        max_failure_ratio=0.1,
    )


def collection(graph, step_name, side):
    (step,) = [t for t in graph.components.transforms.values() if t.unique_name == step_name]
    (name,) = getattr(step, side).values()
    return graph.components.pcollections[name]


def test_the_graph_has_one_environment_and_no_resource_hints(graph):
    (environment,) = graph.components.environments.values()
    assert not environment.resource_hints
    assert b"image" in environment.payload


def test_every_step_loads_again_and_every_shuffle_is_sound(graph):
    validate_pipeline_graph(graph)
    beam.Pipeline.from_runner_api(graph, Cluster(), PipelineOptions([]))
    parts = graph.components
    for step in parts.transforms.values():
        if step.spec.urn == common_urns.primitives.GROUP_BY_KEY.urn:
            (name,) = step.inputs.values()
            shuffled = parts.pcollections[name]
            assert parts.coders[shuffled.coder_id].spec.urn == common_urns.coders.KV.urn
            # Dataflow refuses to group a stream in the global window with no trigger.
            assert shuffled.is_bounded == beam_runner_api_pb2.IsBounded.BOUNDED, step.unique_name


@pytest.mark.parametrize("consumer", ["Answers", "Errors"])
def test_the_outputs_keep_the_inputs_windowing(graph, consumer):
    given, made = collection(graph, "Generate", "inputs"), collection(graph, consumer, "inputs")
    strategies = graph.components.windowing_strategies
    assert strategies[made.windowing_strategy_id] == strategies[given.windowing_strategy_id]
    assert made.is_bounded == given.is_bounded


def test_every_shuffle_of_rows_holds_the_watermark(bucket):
    """Prism would otherwise drop the rows as late, at the next aggregation by window."""
    for arguments in ({"group_by_prefix": True}, {"checkpoint_dir": bucket.url("saved")}):
        parts = build(VLLMChatModelHandler("org/model"), **arguments).components
        combiners = {
            parts.windowing_strategies[parts.pcollections[name].windowing_strategy_id].output_time
            for step in parts.transforms.values()
            if step.spec.urn == common_urns.primitives.GROUP_BY_KEY.urn
            and re.fullmatch(r"Generate/(Spread|\w+/GroupByKey)", step.unique_name)
            for name in step.inputs.values()
        }
        assert combiners == {beam_runner_api_pb2.OutputTime.EARLIEST_IN_PANE}


def test_a_first_run_on_a_cluster_already_joins_with_the_checkpoint(bucket):
    graph = build(VLLMChatModelHandler("org/model"), checkpoint_dir=bucket.url("saved"))
    names = [step.unique_name for step in graph.components.transforms.values()]
    assert "Generate/AttachSaved/GroupByKey" in names


def test_the_api_key_stays_out_of_the_graph(monkeypatch, server):
    monkeypatch.setenv("MY_API_KEY", "sesame-1234")
    engine = Endpoint(server.url, api_key_env="MY_API_KEY")
    graph = build(VLLMChatModelHandler("model", engine=engine), group_by_prefix=True)
    contents = graph.SerializeToString()
    for step in graph.components.transforms.values():
        if step.spec.urn == common_urns.primitives.PAR_DO.urn:
            do_fn = beam_runner_api_pb2.ParDoPayload.FromString(step.spec.payload).do_fn
            if do_fn.urn == python_urns.PICKLED_DOFN_INFO:
                # Beam compresses its pickles, which would hide the key from a plain search.
                contents += bz2.decompress(base64.b64decode(do_fn.payload))
    assert b"MY_API_KEY" in contents
    assert b"sesame-1234" not in contents


def test_a_launcher_needs_neither_vllm_nor_torch():
    argv = [sys.executable, "-c", _BUILD_WITHOUT_ENGINE]
    steps = subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert {"RunInference", "Generate/Ask"} <= set(steps)
