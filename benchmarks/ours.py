"""This library as a contender, and the saturated client that all are compared with."""

import asyncio
import concurrent.futures
import itertools
import multiprocessing
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.windowed_value import PANE_INFO_UNKNOWN

from beam_vllm import Generate
from beam_vllm._beam.generate import AskFn
from beam_vllm._steps import FailureLimit, Step
from benchmarks import command, servers
from benchmarks.loads import Load, conversation, follow_up
from benchmarks.meter import METER, count_in, count_out, count_steps_out

_SATURATING_REQUESTS = 512


def saturated_client(load: Load) -> None:
    """Plain aiohttp, with a fixed number of requests always open, in input order."""
    address = servers.started(load)
    prompts = iter(list(load.prompts()))
    slots = load.flags.get("max-num-seqs", 0) * load.flags.get("data-parallel-size", 1)

    async def keep_one_open(http: aiohttp.ClientSession) -> None:
        for prompt in prompts:
            prompt_tokens = tokens = 0
            for steps_left in reversed(range(load.steps)):
                body = {"model": load.model, "messages": conversation(prompt), **load.settings}
                async with http.post(f"{address.base_url}/chat/completions", json=body) as response:
                    reply = await response.json()
                prompt_tokens += reply["usage"]["prompt_tokens"]
                tokens += reply["usage"]["completion_tokens"]
                if steps_left:
                    prompt = follow_up(prompt, reply["choices"][0]["message"]["content"])
            METER.row_out(prompt_tokens, tokens)

    async def run() -> None:
        path = address.socket
        connector = aiohttp.UnixConnector(path, limit=0) if path else aiohttp.TCPConnector(limit=0)
        count = max(_SATURATING_REQUESTS, 2 * slots)
        async with aiohttp.ClientSession(
            connector=connector, headers=address.headers, timeout=aiohttp.ClientTimeout()
        ) as http:
            METER.start()
            await asyncio.gather(*(keep_one_open(http) for _ in range(count)))

    asyncio.run(run())


def run_pipeline(load: Load, step: beam.PTransform, threads: int = 1) -> None:
    """Each thread gets one bundle, whose rows are made as they are read."""
    flags = [f"--direct_num_workers={threads}", "--direct_running_mode=multi_threading"]
    options = PipelineOptions(["--runner=FnApiRunner", *(flags if threads > 1 else [])])
    with beam.Pipeline(options=options) as pipeline:
        _ = (
            pipeline
            | beam.Create(range(threads))
            | beam.FlatMap(lambda first: itertools.islice(load.prompts(), first, None, threads))
            | beam.Map(count_in)
            | step
            | beam.Map(count_out if load.steps == 1 else count_steps_out)
        )


def generate(load: Load, **keywords: Any) -> None:
    async def improve(prompt: str, ask: Any) -> tuple[int, int]:
        for _ in range(load.steps):
            prompt = follow_up(prompt, (await ask(prompt)).text)
        return ask.prompt_tokens, ask.completion_tokens

    handler, program = servers.handler(load), improve if load.steps > 1 else None
    step = Generate(handler, inference_args=load.settings, program=program, **keywords)
    run_pipeline(load, beam.ptransform_fn(lambda rows: (rows | step).results)())


def with_checkpoint(load: Load, *, resumed: bool = False) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if resumed:  # In another process, so that its memory does not count.
            first = multiprocessing.get_context("spawn").Process(
                target=generate, args=(load,), kwargs={"checkpoint_dir": folder}
            )
            first.start()
            first.join()
            assert first.exitcode == 0
        generate(load, checkpoint_dir=folder)


def by_command(load: Load, **server_flags: Any) -> None:
    """With no flag about grouping. The time includes the check of the input, and both files."""
    load = replace(load, flags=load.flags | server_flags)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        command.write_rows(source, ({"prompt": prompt} for prompt in load.prompts()))
        settings = (f"--{name}={value}" for name, value in load.settings.items())
        command.timed(load, f"--input={source}", f"--output={output}", *settings)
        for row in command.read_rows(output):
            METER.row_out(row["prompt_tokens"], row["completion_tokens"])


def run_inference(load: Load) -> None:
    run_pipeline(load, RunInference(servers.handler(load), inference_args=load.settings))


def in_bundles(load: Load, *, threads: int, bundle_rows: int) -> None:
    """Drives Generate's DoFn as Dataflow would: each thread finishes a bundle, then takes more."""
    handler = servers.handler(load)
    step = Step(handler.model_spec, inference_args=load.settings)
    prompts, lock = iter(list(load.prompts())), threading.Lock()

    def take_bundle() -> list[str]:
        with lock:
            return list(itertools.islice(prompts, bundle_rows))

    def work(_: int) -> None:
        ask = AskFn(step, FailureLimit(first_rows=True), prepared=False)
        ask.setup()
        for bundle in iter(take_bundle, []):
            METER.start()
            began = time.perf_counter()
            ask.start_bundle()
            outputs = [
                output
                for prompt in bundle
                for output in ask.process(prompt, 0, GlobalWindow(), PANE_INFO_UNKNOWN)
            ]
            for output in [*outputs, *ask.finish_bundle()]:
                count_out(output.value)
            # A runner passes on a bundle's rows only when it has them all.
            METER.latencies.extend([time.perf_counter() - began] * len(bundle))

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
