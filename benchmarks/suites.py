"""Which contenders meet on which loads. The first contender of each is the baseline."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.loads import MODEL, Load
from benchmarks.trial import Contender

_MEDIUM, _LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_MODERN = "HuggingFaceTB/SmolLM3-3B"
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Comparison:
    name: str
    load: Load
    contenders: list[Contender]
    columns: tuple[str, ...] = ("tokens_per_second",)  # Readings to print beside the speed.
    needs_quiet: bool = False  # The client's CPU counts, so no other trial may overlap.
    measure: str = "seconds"  # The reading that the speed is worked out from.


SATURATED = Contender("Saturated client", "ours.saturated_client")
GENERATE = Contender("Generate", "ours.generate")
CHECKPOINT = Contender("Generate, checkpoint", "ours.with_checkpoint")
GROUPED = Contender("Generate, group_by_prefix", "ours.generate", {"group_by_prefix": True})
RUN_INFERENCE = Contender("RunInference, our handler", "ours.run_inference")
COMMAND = Contender("beam-vllm run", "ours.by_command")
DATATROVE = Contender("datatrove", "peers.datatrove")


def _beam(label: str, **arguments: int) -> Contender:
    is_tuned = "batch_rows" in arguments
    return Contender(f"Beam's handler, {label}", "peers.beams_handler", arguments, is_tuned)


_BEAMS = [
    _beam("defaults"),
    _beam("defaults, 4 threads", threads=4),
    # Smaller batches are slower, and with 4,000 rows open at once its connections time out.
    _beam("tuned", batch_rows=2000),
    _beam("tuned, 4 threads", batch_rows=500, threads=4),
]
_OFFLINE = [
    Contender("vLLM in process", "offline.in_process"),
    Contender("Ray Data LLM", "offline.ray_data", environment="ray"),
    Contender("Daft", "offline.daft", environment="daft"),
]


def _bundles(threads: int, rows: int) -> Contender:
    label = f"Generate, {threads} threads, bundles of {rows}"
    return Contender(label, "ours.in_bundles", {"threads": threads, "bundle_rows": rows})


_WORK = ("seconds", "cpu_s", "engine_cpu_s", "computed_tokens", "accuracy")
_PEER = Contender("vLLM in process", "jobs.in_process")


def _command(*flags: str) -> Contender:
    return Contender(" ".join(["beam-vllm run", *flags]), "jobs.by_command", {"flags": flags})


def _fallback(small: str, sample: int) -> list[Contender]:
    arguments = {"small": small, "sample": sample}
    return [
        replace(_command(), label="The large model alone"),
        Contender("beam-vllm run --fallback_model", "jobs.with_fallback", arguments),
    ]


def _real_jobs(real: Load, model: str | None, on_gpu: bool) -> dict[str, list[Comparison]]:
    def job(name: str, own_model: str, rows: int, **others: Any) -> Load:
        rows *= 100 if on_gpu else 1
        return replace(real, job=name, model=model or own_model, rows=rows, **others)

    extraction = job("extraction", _MEDIUM, 64, max_tokens=96)
    labels = job("labels", _MODERN, 50, max_tokens=8)

    def questions_on(model: str, rows: int, each: int, words: int, context: int, mib: int) -> Load:
        """`each` document has so many questions, and on a CPU the cache has so many `mib`."""
        cache = {"max-model-len": context, "kv-cache-memory-bytes": (1024 if on_gpu else mib) << 20}
        load = job("questions", model, rows, max_tokens=12, flags=real.flags | cache)
        return replace(load, documents=load.rows // each, document_words=words)

    questions = questions_on(MODEL, 20, 4, 2000, 3072, 252)  # The cache holds two of the five.
    short_texts = questions_on(_MEDIUM, 80, 10, 192, 512, 84)  # It holds three of the eight.
    sorted_peer = Contender("vLLM in process, sorted first", "jobs.in_process", {"sorts": True})
    embeddings = job("embeddings", _EMBEDDER, 1000, flags={"max-model-len": 256})
    with_confidence = [_command(), _command("--confidence"), _command("--task=classify")]
    daft = Contender("Daft", "jobs.by_daft", environment="daft")
    fallback = job("labels", _LARGE, 50, max_tokens=8)
    return {
        "extraction": [Comparison("extraction", extraction, [_PEER, _command()], _WORK)],
        "confidence": [Comparison("labels", labels, with_confidence, _WORK)],
        "questions": [
            Comparison("shuffled questions", questions, [_PEER, sorted_peer, _command()], _WORK)
        ],
        "daft": [Comparison("shuffled questions, Daft", short_texts, [daft, _command()], _WORK)],
        "embeddings": [Comparison("embeddings", embeddings, [_PEER, _command()], _WORK)],
        "real-fallback": [Comparison("fallback", fallback, _fallback(_MEDIUM, 100), _WORK)],
    }


def _simulated_jobs(documents: Load) -> dict[str, list[Comparison]]:
    labels = Load("simulated", True, 6000, 8, job="labels", document_words=300)
    short = replace(labels, rows=50_000, document_words=0, tcp=True, flags={"instant": True})
    vectors = replace(short, job="embeddings", rows=20_000)
    beside_bare = [Contender("Bare aiohttp client", "jobs.bare_client"), _command()]
    four = {"max-num-seqs": 256, "data-parallel-size": 4}
    replicas = replace(documents, rows=16_000, documents=1200, flags=four)
    # With this flag we name no replica, and the simulator ignores it.
    unrouted = replace(
        COMMAND, label="beam-vllm run, routed by load", arguments={"data-parallel-size-local": 4}
    )
    work, own = ("seconds", "computed_tokens"), ("seconds", "cpu_us_per_row")
    return {
        "prefix": [Comparison("shared documents", documents, [SATURATED, COMMAND], work)],
        "replicas": [
            Comparison(
                "shared documents, 4 replicas", replicas, [SATURATED, COMMAND, unrouted], work, True
            )
        ],
        "fallback": [
            Comparison("fallback", labels, _fallback("simulated-small", 1000), (*work, "accuracy"))
        ],
        "student": [
            Comparison(
                "nothing to learn",
                replace(labels, job="hidden", rows=12_000),
                [_command(), _command("--student")],
                (*work, "cpu_s", "accuracy"),
                True,
            )
        ],
        "own-cpu": [
            Comparison("CPU, short rows", short, beside_bare, own, True, "own_cpu_s"),
            Comparison("CPU, embeddings", vectors, beside_bare, own, True, "own_cpu_s"),
        ],
    }


def suites(model: str | None, on_gpu: bool) -> dict[str, list[Comparison]]:
    standard = Load("simulated", simulated=True, rows=4000, max_tokens=1024)
    instant = replace(standard, rows=20_000, flags={"instant": True})
    documents = replace(standard, documents=300, document_words=1500)
    if on_gpu:
        # The server and three peers each hold the model, so each gets a fifth of the GPU.
        flags = {"max-num-seqs": 256, "max-model-len": 4096, "gpu-memory-utilization": 0.2}
        real = Load(model or MODEL, False, 4000, 1024, flags)
    else:
        flags = {"max-num-seqs": 16, "max-model-len": 1024, "kv-cache-memory-bytes": 512 << 20}
        real = Load(model or MODEL, False, 32, 24, flags)
    # Contenders share a real server, so none may find another's prompts in its cache.
    shared = replace(real, tcp=True, flags=flags | {"enable-prefix-caching": False})
    ours = [GENERATE, CHECKPOINT, GROUPED, RUN_INFERENCE, COMMAND]
    resumed = Contender("Generate, resumed", "ours.with_checkpoint", {"resumed": True})
    held = ("rows", "most_rows_held", "most_open_files", "peak_mb")
    return {
        "throughput": [
            Comparison("standard load", standard, [SATURATED, *ours, DATATROVE, *_BEAMS]),
            Comparison(
                "standard load",
                shared,
                [SATURATED, GENERATE, DATATROVE, *_OFFLINE, _BEAMS[0]],
                ("tokens_per_second", "cpu_s", "engine_cpu_s"),
            ),
        ],
        "programs": [
            Comparison(
                "three steps",
                replace(standard, rows=2000, steps=3),
                [SATURATED, GENERATE],
            )
        ],
        **_real_jobs(real, model, on_gpu),
        **_simulated_jobs(documents),
        "slots": [
            Comparison(
                f"{slots} slots",
                replace(standard, rows=rows, flags={"max-num-seqs": slots}),
                [SATURATED, GENERATE, RUN_INFERENCE],
            )
            for slots, rows in ((32, 1000), (1024, 4000))
        ],
        "short-rows": [
            Comparison(
                "instant answers",
                instant,
                [SATURATED, GENERATE, RUN_INFERENCE, _BEAMS[0]],
                ("cpu_us_per_row",),
                needs_quiet=True,
            )
        ],
        "dataflow": [
            Comparison(
                "batch bundles",
                replace(standard, rows=14_400),
                [SATURATED, *(_bundles(threads, 300) for threads in (4, 8, 16, 32))],
            ),
            Comparison(
                "streaming bundles",
                standard,
                [SATURATED, *(_bundles(threads, 1) for threads in (48, 96, 384)), _bundles(48, 16)],
                ("latency_p50", "latency_p99"),
            ),
        ],
        "memory": [
            Comparison(f"{rows:,} {name}", replace(instant, rows=rows, steps=n), [one], held, True)
            for name, n, one in (
                ("rows", 1, GENERATE),
                ("programs", 3, GENERATE),
                ("saved rows", 1, resumed),
            )
            for rows in (20_000, 200_000)
        ],
    }
