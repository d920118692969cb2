"""Jobs on two real workers: a Dask cluster, and SDK processes of the portable job service.

Workers are slow to start, so one job holds several independent branches, and tests share it.
"""

import os

import apache_beam as beam
import pytest
from apache_beam.ml.inference.base import RunInference

from beam_vllm import (
    Generate,
    Request,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
    VLLMSelectModelHandler,
)
from beam_vllm.testing import FakeEngine
from tests.clusters.ledger import Ledger

COUNT = 40


def prompts(branch):
    return sorted(f"{branch} {number}" for number in range(COUNT))


def good(branch):
    return [prompt for prompt in prompts(branch) if not prompt.endswith("7")]


def bad(branch):
    return [prompt for prompt in prompts(branch) if prompt.endswith("7")]


def answered(rows):
    return [[row, row.upper()] for row in rows]


def engine(ledger):
    def respond(prompt):
        branch = ledger.add(prompt, "asked").split()[0]
        if branch == "select":
            return -1 if prompt.endswith("right") else -9
        if branch == "embed":
            return [float(prompt.split()[1])]
        if prompt.endswith("7"):
            raise ValueError("sevens are refused")
        return prompt.upper()

    return FakeEngine(respond)


def asked(ledger, branch):
    return [prompt for prompt in ledger.values("asked") if prompt.split()[0] == branch]


@pytest.fixture(scope="module", params=["dask", "portable"])
def open_pipeline(request, tmp_path_factory):
    # Imported here, as the workers import this module too.
    from tests.clusters.dask_cluster import two_workers
    from tests.clusters.portable_cluster import job_service

    folder = tmp_path_factory.mktemp("service")
    with two_workers() if request.param == "dask" else job_service(folder) as opener:
        yield opener


def add_handlers(pipeline, ledger, fake):
    def branch(name, handler, rows, read, **hints):
        noted = handler.with_preprocess_fn(lambda row: (ledger.add(0, "workers"), row)[1])
        _ = (
            pipeline
            | f"{name} rows" >> beam.Create(rows)
            | name >> RunInference(noted).with_resource_hints(**hints)
            | f"{name} out" >> beam.Map(lambda result: ledger.add(read(result), name))
        )

    def text(result):
        return [result.example, result.inference.text]

    def vector(result):
        return [result.example, result.inference]

    def choice(result):
        return [result.example.prompt, result.inference.choice]

    to_rank = [Request(prompt, choices=[" wrong", " right"]) for prompt in prompts("select")]
    branch("complete", VLLMCompletionsModelHandler("m", engine=fake), good("complete"), text)
    # A hint makes another environment, for which the job service starts a second SDK process.
    branch("chat", VLLMChatModelHandler("m", engine=fake), good("chat"), text, min_ram="1GB")
    branch("embed", VLLMEmbeddingsModelHandler("m", engine=fake), prompts("embed"), vector)
    branch("select", VLLMSelectModelHandler("m", engine=fake), to_rank, choice)


def add_generate(pipeline, ledger, fake, branch, **arguments):
    results, failures = (
        pipeline
        | f"{branch} rows" >> beam.Create(prompts(branch))
        | branch >> Generate(VLLMChatModelHandler("m", engine=fake), **arguments)
    )
    _ = results | f"{branch} results" >> beam.Map(
        lambda result: ledger.add([result.example, result.inference.text], f"{branch} results")
    )
    _ = failures | f"{branch} failures" >> beam.Map(
        lambda failure: ledger.add(failure.example, f"{branch} failures")
    )
    return results


def every_option(ledger):
    folder = ledger.folder / "checkpoint"
    return {"checkpoint_dir": folder, "group_by_prefix": True, "max_failure_ratio": 0.1}


@pytest.fixture(scope="module")
def ledger(open_pipeline, tmp_path_factory):
    """What the shared job did."""
    ledger = Ledger(tmp_path_factory.mktemp("ledger"))
    fake = engine(ledger)
    with open_pipeline() as pipeline:
        add_handlers(pipeline, ledger, fake)
        add_generate(pipeline, ledger, fake, "options", **every_option(ledger))
        _ = (
            add_generate(pipeline, ledger, fake, "plain")
            | beam.Map(lambda result: result.inference.text)
            | beam.io.WriteToText(str(ledger.folder / "out.txt"), shard_name_template="")
        )
    return ledger


@pytest.mark.parametrize("branch", ["complete", "chat"])
def test_a_text_handler_asks_and_answers_each_row_once(ledger, branch):
    assert asked(ledger, branch) == good(branch)
    assert ledger.values(branch) == answered(good(branch))


def test_embeddings_and_selections_reach_their_own_rows(ledger):
    assert ledger.values("embed") == [[p, [float(p.split()[1])]] for p in prompts("embed")]
    assert ledger.values("select") == [[prompt, " right"] for prompt in prompts("select")]


@pytest.mark.parametrize("branch", ["plain", "options"])
def test_generate_asks_once_and_fills_both_outputs(ledger, branch):
    assert asked(ledger, branch) == prompts(branch)
    assert ledger.values(f"{branch} results") == answered(good(branch))
    assert ledger.values(f"{branch} failures") == bad(branch)


def test_a_sink_with_side_inputs_gets_every_answer(ledger):
    lines = (ledger.folder / "out.txt").read_text().splitlines()
    assert sorted(lines) == [prompt.upper() for prompt in good("plain")]


def test_two_worker_processes_share_one_server(ledger):
    workers = ledger.pids("workers")
    assert len(workers) == 2
    assert os.getpid() not in workers
    assert len(ledger.pids("asked")) == 1


def test_a_rerun_asks_only_for_the_failed_rows(open_pipeline, ledger):
    rerun = Ledger(ledger.folder / "rerun")
    rerun.folder.mkdir()
    with open_pipeline() as pipeline:
        add_generate(pipeline, rerun, engine(rerun), "options", **every_option(ledger))
    assert rerun.values("asked") == bad("options")
    assert rerun.values("options results") == answered(good("options"))
    assert rerun.values("options failures") == bad("options")


def test_too_many_failures_fail_the_job(open_pipeline, tmp_path):
    ledger = Ledger(tmp_path)
    with pytest.raises(Exception, match=f"4 of {COUNT} rows failed"), open_pipeline() as pipeline:
        add_generate(pipeline, ledger, engine(ledger), "ratio", max_failure_ratio=0.05)
