"""The other ways to do the same job. Start-up is left out of every one's time."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference

from beam_vllm import OpenAIChatMessage
from benchmarks import servers
from benchmarks.loads import Load
from benchmarks.meter import METER
from benchmarks.ours import run_pipeline


def _conversation(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def beams_handler(load: Load, *, threads: int = 1, batch_rows: int | None = None) -> None:
    """Beam's own handler, changed only to use a server that is already up."""
    from apache_beam.ml.inference.vllm_inference import VLLMChatModelHandler

    port = urlsplit(servers.started(load, tcp=True)[1].base_url).port

    class Running:
        def get_server_port(self) -> int | None:
            return port

        def check_connectivity(self) -> None:
            pass

    class OnRunningServer(VLLMChatModelHandler):
        def load_model(self) -> Running:
            return Running()

        def share_model_across_processes(self) -> bool:
            return False

    handler = OnRunningServer(load.model, min_batch_size=batch_rows, max_batch_size=batch_rows)
    step = beam.Map(lambda prompt: [OpenAIChatMessage("user", prompt)])
    run_pipeline(load, step | RunInference(handler, inference_args=load.settings), threads)


def datatrove(load: Load) -> None:
    """Its InferenceRunner at its defaults, on a server that is already up."""
    from datatrove.data import Document
    from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
    from datatrove.pipeline.writers import JsonlWriter

    async def rollout(document: Any, generate: Any) -> str:
        METER.start()
        answer = await generate({"messages": _conversation(document.text), **load.settings})
        METER.row_out(answer.usage["prompt_tokens"], answer.usage["completion_tokens"])
        return str(answer.text)

    address = servers.started(load, tcp=True)[1]
    config = InferenceConfig("endpoint", load.model, endpoint_url=address.origin)
    documents = [Document(prompt, str(number)) for number, prompt in enumerate(load.prompts())]
    with tempfile.TemporaryDirectory() as folder:
        InferenceRunner(rollout, config, JsonlWriter(folder)).run(iter(documents))


def _offline_flags(load: Load) -> list[str]:
    flags, env = servers.server_flags(load)
    os.environ.update(env | dict(os.environ))
    return ["--model", load.model, *flags]


def run_batch(load: Load) -> None:
    flags = _offline_flags(load)
    from vllm.entrypoints.launchers import run_batch as tool

    inner = tool.run_batch

    async def timed(*arguments: Any) -> None:
        METER.start()
        await inner(*arguments)
        for line in answers.read_text().splitlines():
            usage = json.loads(line)["response"]["body"]["usage"]
            METER.row_out(usage["prompt_tokens"], usage["completion_tokens"])

    with tempfile.TemporaryDirectory() as folder:
        requests, answers = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with requests.open("w") as file:
            for number, prompt in enumerate(load.prompts()):
                body = {"model": load.model, "messages": _conversation(prompt), **load.settings}
                line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
                print(json.dumps(line | {"body": body}), file=file)
        tool.run_batch = timed
        sys.argv[1:] = [*flags, "-i", str(requests), "-o", str(answers)]
        asyncio.run(tool.main(tool.parse_args()))


def in_process(load: Load) -> None:
    """`LLM.chat` applies the template and then does what `LLM.generate` does."""
    flags = _offline_flags(load)
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(parsed))
    conversations = [_conversation(prompt) for prompt in load.prompts()]
    METER.start()
    for output in llm.chat(conversations, SamplingParams(**load.settings), use_tqdm=False):
        METER.row_out(len(output.prompt_token_ids), len(output.outputs[0].token_ids))
