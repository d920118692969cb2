"""Whole jobs, from a file to a file. Each round has other rows, and all contenders get the same."""

import asyncio
import base64
import contextlib
import functools
import json
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
import pyarrow as pa
from pyarrow import parquet

from beam_vllm import evaluate
from benchmarks import command, offline, servers, texts
from benchmarks.loads import Load, conversation
from benchmarks.meter import METER

_OPEN_REQUESTS, _TEXTS_A_REQUEST = 256, 32


@dataclass(frozen=True)
class Job:
    rows: list[texts.Row]
    prompt: str
    choices: list[str] | None = None
    schema: dict[str, Any] | None = None

    @property
    def answers(self) -> list[str]:
        return list(self.schema["properties"]) if self.schema else ["answer"]

    @property
    def constraint(self) -> Any:
        from vllm.sampling_params import StructuredOutputsParams

        return StructuredOutputsParams(choice=self.choices, json=self.schema)


def _job(load: Load) -> Job:
    draw = random.Random(load.round)
    if load.job == "extraction":
        fields = {name: {"type": kind} for name, kind in texts.ORDER_FIELDS.items()}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        prompt = f"{{text}}\nGive the {', '.join(fields)} as JSON."
        return Job(texts.orders(load.rows, draw), prompt, schema=schema)
    if load.job == "questions":
        rows = texts.questions(load.rows, draw, load.documents, load.document_words)
        return Job(rows, "{text}\n\nWhere does {name} live?", choices=texts.HOMES)
    make_rows = texts.blank_days if load.job == "hidden" else texts.events
    rows = make_rows(load.rows, draw, load.document_words)
    if load.job == "embeddings":
        return Job(rows, "{text}")
    return Job(rows, "{text}\nWhich topic is that?", choices=texts.TOPICS)


@contextlib.contextmanager
def _files(load: Load) -> Iterator[tuple[Job, Path, Path]]:
    """The job, its input and its output, which is checked and scored afterwards."""
    job, is_embedding = _job(load), load.job == "embeddings"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        output = Path(folder, "out.parquet" if is_embedding else "out.jsonl")
        command.write_rows(source, job.rows)
        yield replace(job, rows=[]), source, output
        if is_embedding:
            vectors = parquet.read_table(output)["answer"]
            METER.rows = len(vectors) - vectors.null_count
            return
        gold = [f"gold_{name}" for name in job.answers]
        (score,) = evaluate(str(output), gold=gold, answer=job.answers).scores
        parts = score.fields.values() or [score]
        METER.rows, METER.accuracy = score.rows, sum(s.accuracy for s in parts) / len(parts)


def _flags(load: Load, job: Job, source: Path, *flags: str) -> list[str]:
    words = [f"--input={source}", f"--prompt={job.prompt}", *flags]
    if load.job == "embeddings":
        return [*words, "--task=embed"]
    if load.job != "labels" or load.simulated:  # So that a peer's messages are the same as ours.
        words += ["--no_show_form"]
    if not load.simulated:
        # Contenders and rounds share a server, and must not find each other's rows in its cache.
        words += [f"--param=cache_salt=salt{METER.id}-{load.round}"]
    if "--task=classify" not in flags:
        words += ["--temperature=0", f"--max_tokens={load.max_tokens}"]
    if job.schema:
        return [*words, f"--schema={json.dumps(job.schema)}"]
    return [*words, "--choices", *(job.choices or ())]


def by_command(load: Load, *, flags: tuple[str, ...] = ()) -> None:
    with _files(load) as (job, source, output):
        command.timed(load, f"--output={output}", *_flags(load, job, source, *flags))


def with_fallback(load: Load, *, small: str, sample: int) -> None:
    """The load's model is the fallback."""
    first = replace(load, model=small)
    drawn = json.dumps(vars(replace(first, rows=sample, round=-2)))
    threshold = _threshold(drawn) if load.round >= 0 else 1.0
    METER.reset()
    servers.started(load)
    flags = ("--confidence", f"--min_confidence={threshold}", f"--fallback_model={load.model}")
    by_command(first, flags=flags)


@functools.cache
def _threshold(load_as_json: str) -> float:
    """By `evaluate`, on other rows than the job's. If it finds none, every row falls back."""
    load = Load(**json.loads(load_as_json))
    with _files(load) as (job, source, output):
        command.timed(load, f"--output={output}", *_flags(load, job, source, "--confidence"))
        (score,) = evaluate(str(output), gold="gold_answer").scores
    return 1.0 if score.threshold is None else score.threshold


def _write_vectors(output: Path, rows: list[texts.Row], vectors: list[np.ndarray]) -> None:
    table = pa.Table.from_pylist(rows).append_column("answer", pa.array(vectors))
    parquet.write_table(table, output)


def _with_answer(job: Job, row: texts.Row, text: str) -> texts.Row:
    if not job.schema:
        return row | {"answer": text}
    with contextlib.suppress(ValueError):
        return row | json.loads(text)
    return row | dict.fromkeys(job.answers)  # It was cut off.


def in_process(load: Load, *, sorts: bool = False) -> None:
    """The script that one would write around vLLM's `LLM`. It saves nothing until the end.

    With `sorts`, its author knows that prompts which start alike should be sent together.
    """
    llm = offline.loaded_vllm(load)
    from vllm import SamplingParams

    with _files(load) as (job, source, output):
        METER.start()
        rows = command.read_rows(source)
        rows = sorted(rows, key=job.prompt.format_map) if sorts else rows
        prompts = [job.prompt.format_map(row) for row in rows]
        if load.job == "embeddings":
            replies = llm.encode(prompts, pooling_task="embed", use_tqdm=False)
            _write_vectors(output, rows, [reply.outputs.data.numpy() for reply in replies])
            written = 0
        else:
            params = SamplingParams(**load.settings, structured_outputs=job.constraint)
            replies = llm.chat([*map(conversation, prompts)], params, use_tqdm=False)
            said = (reply.outputs[0].text for reply in replies)
            command.write_rows(output, map(functools.partial(_with_answer, job), rows, said))
            written = sum(len(reply.outputs[0].token_ids) for reply in replies)
        METER.stop()
        read = sum(len(reply.prompt_token_ids) - reply.num_cached_tokens for reply in replies)
        METER.computed_tokens = read + written


def by_daft(load: Load) -> None:
    with _files(load) as (job, source, output):
        ask = offline.daft_asker(load, job.constraint)
        METER.start()
        rows = command.read_rows(source)
        answered = ask([job.prompt.format_map(row) for row in rows])
        command.write_rows(output, (rows[r["place"]] | {"answer": r["answer"]} for r in answered))
        METER.stop()


def bare_client(load: Load) -> None:
    """The least that does the job over TCP: no checks, retries or checkpoint, and all in memory."""
    url = servers.started(load).base_url

    async def post(http: aiohttp.ClientSession, route: str, **body: Any) -> Any:
        async with http.post(f"{url}/{route}", json={"model": load.model, **body}) as response:
            return orjson.loads(await response.read())

    async def label(http: aiohttp.ClientSession, rows: list[texts.Row]) -> None:
        (row,), form = rows, {"choice": job.choices}
        messages = conversation(job.prompt.format_map(row))
        reply = await post(
            http, "chat/completions", messages=messages, structured_outputs=form, **load.settings
        )
        row["answer"] = reply["choices"][0]["message"]["content"]

    async def embed(http: aiohttp.ClientSession, rows: list[texts.Row]) -> None:
        prompts = [job.prompt.format_map(row) for row in rows]
        reply = await post(http, "embeddings", input=prompts, encoding_format="base64")
        for row, item in zip(rows, reply["data"], strict=True):
            row["answer"] = np.frombuffer(base64.b64decode(item["embedding"]), "<f4")

    async def answer(rows: list[texts.Row]) -> None:
        ask, size = (embed, _TEXTS_A_REQUEST) if load.job == "embeddings" else (label, 1)
        starts = iter(range(0, len(rows), size))

        async def keep_one_open() -> None:
            for start in starts:
                await ask(http, rows[start : start + size])

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(*(keep_one_open() for _ in range(_OPEN_REQUESTS)))

    with _files(load) as (job, source, output):
        METER.start()
        asyncio.run(answer(rows := command.read_rows(source)))
        if load.job == "embeddings":
            _write_vectors(output, rows, [row.pop("answer") for row in rows])
        else:
            command.write_rows(output, rows)
        METER.stop()
