"""The snippets of the guides to Dataflow and Beam YAML, as far as they go without a cloud."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import apache_beam as beam
import pytest
import yaml
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.stager import Stager
from apache_beam.yaml import main as yaml_main

from beam_vllm.testing import FakeEngine
from tests.clusters.portable_cluster import job_service, service_flags
from tests.support import ROOT, Sink, code_blocks, launch_in_place_of_vllm, main, read_jsonl

DOCS = ROOT / "docs" / "guides"


def snippet(page, language, containing):
    blocks = code_blocks(DOCS / page, language)
    (block,) = [block for block in blocks if containing in block]
    return block


@pytest.fixture
def batch_command(bucket):
    bucket.write("my-bucket/reviews/a.csv", b"id,review\n1,Fine\n")
    command = snippet("dataflow.md", "sh", "beam-vllm run").replace("\\\n", "")
    return shlex.split(command.partition("beam-vllm ")[2].replace("gs://", bucket.url()))


def test_the_batch_command_passes_every_check(batch_command, submitted_job, capsys):
    main(batch_command)
    assert submitted_job, capsys.readouterr().err
    assert (submitted_job["machine_type"], submitted_job["num_workers"]) == ("g2-standard-8", 4)
    assert submitted_job["dataflow_service_options"][0].endswith("install-nvidia-driver:latest")


def test_the_streaming_job_builds_with_the_same_flags(batch_command, submitted_job):
    page = {}
    exec(snippet("dataflow.md", "python", "ReadFromPubSub"), page)
    with pytest.raises(RuntimeError, match="recorded"):
        page["build"](batch_command[batch_command.index("--runner") :]).run()
    assert submitted_job["streaming"]
    steps = {step.unique_name for step in submitted_job["graph"].components.transforms.values()}
    assert {"Generate/Ask", "Write rated", "Write failed"} <= steps


def test_the_bigquery_job_writes_every_row_and_resumes(bucket, monkeypatch):
    given = [{"id": 1, "review": "Loud but fast"}, {"id": 2, "review": None}]
    read_call, write_call = map(
        inspect.signature, (beam.io.ReadFromBigQuery, beam.io.WriteToBigQuery)
    )
    written = []

    def read(*args, **keywords):
        read_call.bind(*args, **keywords)
        return beam.Create(given)

    @beam.ptransform_fn
    def write(rows, *args, **keywords):
        written.append((write_call.bind(*args, **keywords).arguments["schema"], Sink(rows)))

    def run(respond):
        launch_in_place_of_vllm(monkeypatch, FakeEngine(respond))
        page["build"](["--runner=FnApiRunner"]).run().wait_until_finish()
        schema, sink = written.pop()
        rows = sorted(sink.read(), key=lambda row: row["id"])
        assert all(list(row) == re.findall(r"(\w+):", schema) for row in rows)
        return rows

    monkeypatch.setattr(beam.io, "ReadFromBigQuery", read)
    monkeypatch.setattr(beam.io, "WriteToBigQuery", write)
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    page = vars(sys.modules["__main__"])
    exec(snippet("dataflow.md", "python", "ReadFromBigQuery").replace("gs://", bucket.url()), page)

    rated, failed = run(lambda _: '{"stars": 4, "mood": "happy"}')
    assert rated == given[0] | {"stars": 4, "mood": "happy", "error": None}
    assert (failed["id"], failed["stars"], "empty" in failed["error"]) == (2, None, True)
    assert run(lambda _: '{"stars": 1, "mood": "unhappy"}') == [rated, failed]


_SECRET_MANAGER = """
from types import SimpleNamespace

class SecretManagerServiceClient:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def access_secret_version(self, *, name):
        data = {"projects/my-project/secrets/hf-token/versions/latest": b"sesame-1234\\n"}[name]
        return SimpleNamespace(payload=SimpleNamespace(data=data))
"""
_TRIAGE = """
import pydantic

import helpers

class Triage(pydantic.BaseModel):
    topic: str

async def triage(row, ask) -> Triage:
    return Triage(topic=(await ask(helpers.question(row))).text)
"""


def stage(flags, folder):
    """Puts the job's files where the boot program of a worker's container would."""
    folder.mkdir(parents=True)
    for artifact in Stager.create_job_resources(PipelineOptions(flags), str(folder.parent)):
        role = beam_runner_api_pb2.ArtifactStagingToRolePayload.FromString(artifact.role_payload)
        file = beam_runner_api_pb2.ArtifactFilePayload.FromString(artifact.type_payload)
        shutil.copy(file.path, folder / role.staged_name)


def test_the_users_code_and_secrets_reach_a_worker(server, tmp_path, monkeypatch, capsys):
    launcher, worker = tmp_path / "launcher", tmp_path / "worker"
    (worker / "google/cloud").mkdir(parents=True)
    (worker / "google/cloud/secretmanager.py").write_text(_SECRET_MANAGER)
    launcher.mkdir()
    monkeypatch.chdir(launcher)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("in.csv").write_text("text\ncharged twice\n")
    Path("triage.py").write_text(_TRIAGE)
    Path("helpers.py").write_text("def question(row):\n    return f'Topic of {row[\"text\"]}?'\n")
    # Its fence says `py`, since the manual's `python` snippets are run with no stand-in for Google.
    Path("worker_secrets.py").write_text(snippet("dataflow.md", "py", "secretmanager"))
    flags = [
        *shlex.split(snippet("dataflow.md", "sh", "--program")),
        *shlex.split(snippet("dataflow.md", "sh", "--beam_plugins")),
    ]
    stage([*flags, "--sdk_location=container"], worker / "staged")

    environment = {
        "SEMI_PERSISTENT_DIRECTORY": str(worker),
        "PYTHONPATH": os.pathsep.join([str(worker), os.environ["PYTHONPATH"]]),
    }
    with job_service(tmp_path, environment):
        flags += [f"--input={launcher}/in.csv", f"--output={launcher}/out.jsonl", "--model=m"]
        flags += [f"--engine={server.url}", "--engine_arg=api_key_env=HF_TOKEN"]
        status = main(["run", *flags, *service_flags(tmp_path)])
    sys.modules.pop("helpers", None)

    assert status == 0, capsys.readouterr().err
    assert read_jsonl("out.jsonl")[0]["topic"] == "TOPIC OF CHARGED TWICE?"
    assert server.requests[0].headers["Authorization"] == "Bearer sesame-1234"


@pytest.mark.parametrize("secret", ["", "hf-token"])
def test_cloud_build_gives_docker_what_the_dockerfile_takes(secret, tmp_path):
    config = yaml.safe_load((ROOT / "cloudbuild.yaml").read_text())
    command = snippet("dataflow.md", "sh", "_MODEL=")
    values = config["substitutions"] | dict(re.findall(r'(_[A-Z]+)=([^,"]+)', command))
    values["_HF_SECRET"] = secret

    def filled(step):
        text = json.dumps(step["args"]).replace("/secrets/", f"{tmp_path}/")
        return json.loads(re.sub(r"\$\{(\w+)\}", lambda match: values[match[1]], text))

    fetch, build = map(filled, config["steps"])
    subprocess.run(
        ["bash", "-c", f'gcloud() {{ printf %s "${{@: -1}}"; }}; {fetch[1]}'], check=True
    )
    assert (tmp_path / "hf_token").read_text() == secret

    dockerfile = (ROOT / "Dockerfile").read_text()
    (secret_id,) = re.findall(r"type=secret,id=(\w+)", dockerfile)
    (argument,) = re.findall(r"^ARG (\w+)", dockerfile, re.MULTILINE)
    assert f"--secret=id={secret_id},src={tmp_path}/hf_token" in build
    assert f"--build-arg={argument}=Qwen/Qwen3-8B" in build


def test_the_shell_snippets_parse():
    for block in code_blocks(DOCS / "dataflow.md", "sh"):
        subprocess.run(["bash", "-n"], input=block, text=True, check=True)


def test_the_yaml_pipeline_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reviews.csv").write_text("id,review\n1,Fine\n2,\n")
    fake = "engine: beam_vllm.testing:FakeEngine\n        model:"
    text = snippet("yaml.md", "yaml", "providers").replace("model:", fake)
    yaml_main.run([f"--yaml_pipeline={text}", "--runner=FnApiRunner"])
    rated, failed = (next(tmp_path.glob(f"{name}.jsonl*")) for name in ("rated", "failed"))
    assert json.loads(rated.read_text())["answer"] == "Rate this: Fine"
    assert "empty" in json.loads(failed.read_text())["msg"]
