"""What a trial measures. Each trial has a process, and so a meter, of its own."""

import resource
import statistics
import threading
import time
from typing import Any

import psutil


class Meter:
    """The clock runs from the first row in to the last answer out, on an engine that is up."""

    def __init__(self) -> None:
        self.latencies: list[float] = []
        self._lock = threading.Lock()
        self._began = self._ended = self._cpu_began = 0.0
        self._rows_in = self._rows = self._prompt_tokens = self._tokens = 0
        self._most_held = self._most_files = 0

    def start(self) -> None:
        with self._lock:
            if not self._began:
                self._began, self._cpu_began = time.perf_counter(), time.process_time()

    def row_in(self) -> None:
        if not self._began:
            self.start()
        self._rows_in += 1

    def row_out(self, prompt_tokens: int, tokens: int) -> None:
        with self._lock:
            self._ended = time.perf_counter()
            self._most_held = max(self._most_held, self._rows_in - self._rows)
            self._rows += 1
            self._prompt_tokens += prompt_tokens
            self._tokens += tokens
            if self._rows % 5000 == 0:
                self._most_files = max(self._most_files, psutil.Process().num_fds())

    def reading(self) -> dict[str, Any]:
        seconds = self._ended - self._began
        percentiles = statistics.quantiles(self.latencies, n=100) if self.latencies else None
        return {
            "rows": self._rows,
            "prompt_tokens": self._prompt_tokens,
            "tokens": self._tokens,
            "tokens_per_second": self._tokens / seconds,
            "cpu_us_per_row": (time.process_time() - self._cpu_began) / self._rows * 1e6,
            "most_rows_held": self._most_held,
            "most_open_files": self._most_files,
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            "latency_p50": percentiles and percentiles[49],
            "latency_p99": percentiles and percentiles[98],
        }


METER = Meter()


# Functions of a module are pickled by name, so a pipeline's copy finds the same meter.
def count_in(row: Any) -> Any:
    METER.row_in()
    return row


def count_out(result: Any) -> None:
    usage = result.inference.usage
    METER.row_out(usage.prompt_tokens, usage.completion_tokens)
