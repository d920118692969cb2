"""Running small pipelines, and looking at processes. Only this module names private things."""

import collections
import contextlib
import csv
import gzip
import json
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import apache_beam as beam
import psutil
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream

from beam_vllm import Generate
from beam_vllm._cli.flags import build_parser as build_parser
from beam_vllm._cli.main import main as main
from beam_vllm._client import shut_down as _shut_down
from beam_vllm.engines import VLLM

ROOT = Path(__file__).parents[1]


def shut_down(wait=True):
    """Gives up this process's servers."""
    _shut_down(wait=wait)


def launch_in_place_of_vllm(monkeypatch, engine):
    monkeypatch.setattr(VLLM, "launch", lambda _, settings: engine.launch(settings))


def run_program(name, *words):
    """Runs a program of examples/ as the main module, and returns what it gave sys.exit."""
    with mock.patch.object(sys, "argv", [name, *map(str, words)]):
        try:
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        except SystemExit as ending:
            return ending.code
    return 0


def window_of(handler):
    """How many requests the handler keeps open at once."""
    return handler.load_model().client(0).window.full_size


def pipeline(workers=1, mode="multi_threading"):
    flags = ["--runner=FnApiRunner"]
    if workers > 1:
        flags += [f"--direct_num_workers={workers}", f"--direct_running_mode={mode}"]
    return beam.Pipeline(options=PipelineOptions(flags))


def stream_of(*bundles):
    """Returns a streaming pipeline, and its messages, which come in these bundles."""
    p, events = beam.Pipeline("BundleBasedDirectRunner", argv=["--streaming"]), TestStream()
    for bundle in bundles:
        events.add_elements(bundle)
    return p, p | events.advance_watermark_to_infinity()


class _Save(beam.DoFn):
    def __init__(self, folder):
        self._folder = folder

    def start_bundle(self):
        self._elements = []

    def process(self, element):
        self._elements.append(element)

    def finish_bundle(self):
        Path(self._folder, uuid.uuid4().hex).write_bytes(pickle.dumps(self._elements))


class Sink:
    """Gathers a PCollection's elements from any process."""

    def __init__(self, collection):
        self._folder = tempfile.TemporaryDirectory()
        _ = collection | f"Save{uuid.uuid4().hex}" >> beam.ParDo(_Save(self._folder.name))

    def read(self):
        with self._folder as folder:
            return [e for path in Path(folder).iterdir() for e in pickle.loads(path.read_bytes())]


@dataclass
class Outputs:
    results: list
    failures: list
    counters: collections.Counter
    latencies: int

    @property
    def texts(self):
        return {result.example: result.inference.text for result in self.results}

    @property
    def kinds(self):
        return {failure.example: failure.kind for failure in self.failures}


def finish(p, results, failures):
    sinks = Sink(results), Sink(failures)
    result = p.run()
    result.wait_until_finish()
    metrics = result.metrics().query(beam.metrics.MetricsFilter().with_namespace("beam_vllm"))
    counters = collections.Counter()
    for counter in metrics["counters"]:
        counters[counter.key.metric.name] += counter.result
    latencies = sum(entry.result.count for entry in metrics["distributions"])
    return Outputs(sinks[0].read(), sinks[1].read(), +counters, latencies)


def source(p, rows):
    """By index, since Create cannot encode every bad row."""
    return p | beam.Create(range(len(rows))) | beam.Map(lambda i: rows[i]).with_output_types(object)


def in_turns(p, values):
    """Gives each value a window of its own, so that a side input can differ from row to row."""
    timed = [beam.window.TimestampedValue(value, turn) for turn, value in enumerate(values)]
    start = p | f"Turns{uuid.uuid4().hex}" >> beam.Impulse()
    rows = start | f"Values{uuid.uuid4().hex}" >> beam.FlatMap(lambda _: timed)
    return rows | f"Windows{uuid.uuid4().hex}" >> beam.WindowInto(beam.window.FixedWindows(1))


def generate(rows, handler, *, p=None, **keywords):
    p = p or pipeline()
    return finish(p, *(source(p, list(rows)) | Generate(handler, **keywords)))


def infer(rows, handler, **inference_args):
    """Each row's inference under RunInference, in order."""
    with pipeline() as p:
        sink = Sink(source(p, list(rows)) | RunInference(handler, inference_args=inference_args))
    return [result.inference for result in sink.read()]


def code_blocks(page, language):
    """Returns the fenced blocks of a Markdown page, whose path starts at the repository's root."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def read_csv(path="out.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_jsonl(path, values):
    Path(path).write_text("".join(json.dumps(value) + "\n" for value in values))


def saved_text(folder):
    return "".join(gzip.decompress(path.read_bytes()).decode() for path in folder.glob("*.gz"))


def saved_answers(folder):
    """How many a local checkpoint holds so far."""
    count = 0
    for path in Path(folder).glob("answers-*"):
        with contextlib.suppress(EOFError, OSError):  # It is being written.
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            count += max(0, data.count(b"\n") - 1)
    return count


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_running(pid):
    """A process that has ended keeps its id until it is reaped, which may take a while."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def group_members(group):
    """The living processes of a process group."""
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


@contextlib.contextmanager
def program(source_text, *arguments, **keywords):
    """A Python process of its own, which is killed on the way out."""
    argv = [sys.executable, "-c", source_text, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=ROOT, text=True, **pipes, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()
