"""Which contenders meet on which loads. The first contender of each is the baseline."""

from dataclasses import dataclass, replace

from benchmarks.loads import Load
from benchmarks.trial import Contender


@dataclass(frozen=True)
class Comparison:
    name: str
    load: Load
    contenders: list[Contender]
    columns: tuple[str, ...] = ()  # Readings to print beside the rate.
    needs_quiet: bool = False  # The client's CPU is what is measured.


SATURATED = Contender("Saturated client", "ours.saturated_client")
GENERATE = Contender("Generate", "ours.generate")
GROUPED = Contender(
    "Generate, group_by_prefix", "ours.generate", {"group_by_prefix": True}, needs_quiet=True
)
RUN_INFERENCE = Contender("RunInference, our handler", "ours.run_inference")


def _beam(label: str, **arguments: int) -> Contender:
    is_tuned = "batch_rows" in arguments
    return Contender(f"Beam's handler, {label}", "peers.beams_handler", arguments, "tcp", is_tuned)


_SERVED = [
    SATURATED,
    GENERATE,
    Contender("Generate, checkpoint", "ours.generate", {"checkpoint": True}),
    GROUPED,
    RUN_INFERENCE,
    _beam("defaults"),
    _beam("defaults, 4 threads", threads=4),
    # Smaller batches are slower, and with 4,000 rows open at once its connections time out.
    _beam("tuned", batch_rows=2000),
    _beam("tuned, 4 threads", batch_rows=500, threads=4),
    Contender("datatrove", "peers.datatrove", server="tcp"),
]
_OFFLINE = [
    Contender("vllm run-batch", "peers.run_batch", server=None),
    Contender("vLLM in process", "peers.in_process", server=None),
]


def _bundles(threads: int, rows: int) -> Contender:
    label = f"Generate, {threads} threads, bundles of {rows}"
    return Contender(label, "ours.in_bundles", {"threads": threads, "bundle_rows": rows})


def suites(model: str, on_gpu: bool) -> dict[str, list[Comparison]]:
    standard = Load("simulated", simulated=True, rows=4000, max_tokens=1024)
    instant = replace(standard, rows=20_000, flags={"instant": True})
    documents = replace(standard, documents=300, document_words=1500)
    # Contenders share a real server, so none may find another's prompts in its cache.
    uncached = {"enable-prefix-caching": False}
    if on_gpu:
        real = Load(model, False, 4000, 1024, uncached | {"max-num-seqs": 256})
        small_cache = {"num-gpu-blocks-override": 8192, "max-model-len": 4096}
        real_documents = Load(model, False, 4000, 1024, small_cache, 300, 1500)
    else:
        real = Load(model, False, 64, 64, uncached | {"max-num-seqs": 16})
        small_cache = {"kv-cache-memory-bytes": 200 << 20, "max-model-len": 1024, "max-num-seqs": 4}
        real_documents = Load(model, False, 80, 4, small_cache, 16, 400)
    held = ("rows", "most_rows_held", "most_open_files", "peak_mb")
    return {
        "throughput": [
            Comparison("standard load", standard, _SERVED),
            Comparison("standard load", real, _SERVED + _OFFLINE),
        ],
        "slots": [
            Comparison(
                f"{slots} slots",
                replace(standard, rows=rows, flags={"max-num-seqs": slots}),
                [SATURATED, GENERATE, RUN_INFERENCE],
            )
            for slots, rows in ((32, 1000), (1024, 4000))
        ],
        "prefix": [
            Comparison("shared documents", load, [SATURATED, GENERATE, GROUPED])
            for load in (documents, real_documents)
        ],
        "short-rows": [
            Comparison(
                "instant answers",
                instant,
                [SATURATED, GENERATE, RUN_INFERENCE, _beam("defaults")],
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
                [SATURATED, *(_bundles(threads, 1) for threads in (48, 96, 384))],
                ("latency_p50", "latency_p99"),
            ),
        ],
        "memory": [
            Comparison(f"{rows:,} rows", replace(instant, rows=rows), [GENERATE], held, True)
            for rows in (20_000, 200_000)
        ],
    }
