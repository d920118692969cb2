"""What a trial measures. Each contender has a process, and so a meter, of its own."""

import contextlib
import os
import re
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from beam_vllm._server import Address

_COMPUTED = re.compile(
    r'^vllm:(?:generation_tokens_total|prompt_tokens_by_source_total\S*"local_compute")\S* (\S+)',
    re.MULTILINE,
)


class Meter:
    """The clock runs from the first row in to the last answer out, on an engine that is up.

    A shared machine's clock drifts, so it also counts CPU seconds, and the tokens that the engine
    computed: those that it wrote, and those of the prompts that its cache lacked.
    """

    def __init__(self) -> None:
        self.id = os.getpid()
        self._lock = threading.Lock()
        self._servers: dict[str, Address] = {}
        self.reset()

    def reset(self) -> None:
        self.latencies: list[float] = []
        self.rows = 0
        self.accuracy: float | None = None
        self.computed_tokens: float | None = None  # For an engine that is no server.
        self._began = self._ended = 0.0
        self._at_start: dict[str, float] = {}
        self._at_stop: dict[str, float] = {}
        self._rows_in = self._prompt_tokens = self._tokens = 0
        self._most_held = self._most_files = 0

    def watch(self, folder: str, address: Address) -> None:
        self._servers[folder] = address

    def start(self) -> None:
        with self._lock:
            if not self._began:
                self._at_start = self.engine_totals() | {"own_cpu_s": time.process_time()}
                self._began = time.perf_counter()

    def stop(self) -> None:
        """For a contender whose answers are counted afterwards."""
        self._ended = time.perf_counter()
        self._at_stop = {"own_cpu_s": time.process_time()} | self.engine_totals()

    def row_in(self) -> None:
        if not self._began:
            self.start()
        self._rows_in += 1

    def row_out(self, prompt_tokens: int, tokens: int) -> None:
        with self._lock:
            if not self._at_stop:
                self._ended = time.perf_counter()
            self._most_held = max(self._most_held, self._rows_in - self.rows)
            self.rows += 1
            self._prompt_tokens += prompt_tokens
            self._tokens += tokens
            if self.rows % 5000 == 0:
                self._most_files = max(self._most_files, psutil.Process().num_fds())

    def engine_totals(self) -> dict[str, float]:
        """The engine is whatever this process has started, or a watched server's supervisor."""
        roots = [psutil.Process()]
        for process in psutil.process_iter(["cmdline"]):
            if self._servers.keys() & set(process.info["cmdline"] or ()):
                roots.append(process)
        totals = {"engine_cpu_s": 0.0}
        for process in {each for root in roots for each in root.children(recursive=True)}:
            with contextlib.suppress(psutil.NoSuchProcess):
                totals["engine_cpu_s"] += sum(process.cpu_times()[:2])
        for folder, address in list(self._servers.items()):
            if address.health_status() is None:  # An earlier load's.
                del self._servers[folder]
                continue
            with address.http(timeout=30) as http:
                found = _COMPUTED.findall(http.get(f"{address.origin}/metrics").text)
            totals["computed_tokens"] = totals.get("computed_tokens", 0) + sum(map(float, found))
        return totals

    def reading(self) -> dict[str, Any]:
        seconds = self._ended - self._began
        totals = self._at_stop or {"own_cpu_s": time.process_time()} | self.engine_totals()
        used = {name: total - self._at_start[name] for name, total in totals.items()}
        percentiles = statistics.quantiles(self.latencies, n=100) if self.latencies else None
        # getrusage's peak would include that of the process that started this one.
        (peak_kb,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        reading = {
            "rows": self.rows,
            "seconds": seconds,
            "cpu_s": used["own_cpu_s"] + used["engine_cpu_s"],
            "computed_tokens": self.computed_tokens,
            **used,
            "accuracy": self.accuracy,
            "prompt_tokens": self._prompt_tokens,
            "tokens": self._tokens,
            "tokens_per_second": self._tokens / seconds,
            "cpu_us_per_row": used["own_cpu_s"] / self.rows * 1e6,
            "most_rows_held": self._most_held,
            "most_open_files": self._most_files,
            "peak_mb": int(peak_kb) * 1024 / 1e6,
            "latency_p50": percentiles and percentiles[49],
            "latency_p99": percentiles and percentiles[98],
        }
        return {name: round(value, 3) for name, value in reading.items() if value is not None}


METER = Meter()


# Functions of a module are pickled by name, so a pipeline's copy finds the same meter.
def count_in(row: Any) -> Any:
    METER.row_in()
    return row


def count_out(result: Any) -> None:
    usage = result.inference.usage
    METER.row_out(usage.prompt_tokens, usage.completion_tokens)


def count_steps_out(result: Any) -> None:
    METER.row_out(*result.inference)
