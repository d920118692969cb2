"""One job, from a seed: its rows, its faults, and the checks."""

import contextlib
import itertools
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from benchmarks.soak.recipe import SERVER
from benchmarks.soak.server import LOG_ENTRY, SPELLS

MOST_REPEATED_SECONDS = 5

_ROOT = Path(__file__).parents[2]
_FAILURE_OF_KIND = {
    "400": "invalid_request",
    "500": "server_error",
    "hangs": "timeout",
    "deadly": "engine_crash",
}
_CORRECTED = "answer 000"
_MOST_RUNS, _MOST_SECONDS = 30, 1800
_REFUSED, _SOME_FAILED = 2, 3


class Trial:
    def __init__(
        self, seed: int, rows: int, target: str, folder: Path, spell_seconds: float
    ) -> None:
        self._draw, self._folder = random.Random(f"{seed} {target}"), folder
        self._is_endpoint, self._spell_seconds = target == "endpoint", spell_seconds
        self.has_program = seed % 2 == 1
        self._rows = list(enumerate(self._plant(rows)))  # Each row's number and kind.
        self._numbers = itertools.count(rows)
        self._flags: list[str] = []  # For the next runs.
        self._fresh_at = math.inf
        self._corrected: set[int] = set()  # The numbers of the rows that a person settled.
        self._finished: set[int] = set()  # The runs that ended by themselves, with an output.
        self._repair_runs = range(0)
        self._overwritten_at = math.inf
        self._job: subprocess.Popen[bytes] | None = None
        self._endpoint: subprocess.Popen[bytes] | None = None
        self._ends: list[float] = []  # When each run of the command was killed.
        self._stops: list[tuple[float, float]] = []  # From each Ctrl-Z until it went on.
        self._deadline = time.monotonic() + _MOST_SECONDS
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]

    def run(self) -> dict[str, float]:
        """Raises AssertionError if a check fails."""
        self._write_input()
        (self._folder / "model").mkdir()
        for name in ("spell", "answers.log", "model/model.safetensors"):
            (self._folder / name).touch()
        faults = [self._spell] * 3 + [self._kill_engine, self._stop_job]
        faults += [self._kill_job, self._kill_job, self._kill_and_try, self._kill_and_edit]
        moments = sorted(self._draw.uniform(0.02, 0.9) * len(self._rows) for _ in faults)
        self._draw.shuffle(faults)
        try:
            self._start_endpoint()
            for moment, fault in zip(moments, faults, strict=True):
                if self._run_until(moment):
                    fault()
            self._run_until(math.inf)
            self._check_output()
            self._go_on_with_the_finished_job()
        finally:
            for process in filter(None, (self._job, self._endpoint)):
                process.kill()
                process.wait()
        self._check_no_process_is_left()
        return {"runs": len(self._ends), "repeated_seconds": self._check_repeats()}

    def _go_on_with_the_finished_job(self) -> None:
        draw = self._draw
        if draw.random() < 0.25:
            self._rerun()
        before = self._outputs()
        assert self._try() == _REFUSED, "A trial was let loose on a finished output."
        assert self._outputs() == before, "A refused trial changed the output."
        self._edit(corrected=("hangs", "deadly", "500"))
        self._rerun(*draw.choice([[], ["--retry_failed"]]), killed_after=len(self._rows) / 200)
        if draw.random() < 0.25:
            self._fresh_at = time.time()
            self._rerun("--fresh", killed_after=len(self._rows) / 2)
            asked = {number for when, number, *_ in self._answers() if when > self._fresh_at}
            good = {number for number, kind in self._rows if kind not in _FAILURE_OF_KIND}
            assert good <= asked, "--fresh reused an answer."
        steps = [self._repair, self._correct]
        for step in draw.sample(steps, len(steps)):
            step()
        self._edit(keep=self._corrected)
        self._rerun()  # A plain run keeps both, and pays for none of it again.
        if draw.random() < 0.25:
            del self._rows[len(self._rows) // 2 :]
            self._write_input()
            self._overwritten_at = time.time()
            self._rerun("--overwrite")

    def _repair(self) -> None:
        """With another setting, under which no earlier answer is saved."""
        self._edit(keep=self._corrected)
        first = len(self._ends)
        self._rerun("--retry_failed", "--max_tokens=50", killed_after=len(self._rows) / 200)
        self._repair_runs = range(first, len(self._ends))

    def _correct(self) -> None:
        """A person settles some failed rows, and overrules some answers."""
        failed = [row for row in self._rows if row[1] == "400"]
        rows = self._draw.sample(failed, 5) + self._draw.sample(self._rows, 5)
        self._corrected = {number for number, _ in rows}
        lines = "".join(f"{number} {kind},{_CORRECTED}\n" for number, kind in rows)
        (self._folder / "fixes.csv").write_text(f"prompt,answer\n{lines}")
        self._rerun("--corrections=fixes.csv")

    def _rerun(self, *flags: str, killed_after: float | None = None) -> None:
        self._job, self._flags, before = None, list(flags), self._outputs()
        if killed_after and self._run_until(len(self._answers()) + killed_after):
            self._kill_job()
            if self._outputs()[0] != before[0]:  # The kill came too late, so it must be whole.
                self._check_answers()
                self._flags = [flag for flag in flags if flag != "--fresh"]
        self._run_until(math.inf)
        self._check_output()

    def _try(self) -> int:
        """A few rows, by the job's own command. Gives the exit status."""
        self._start_job(self._draw.choice(["--limit", "--sample"]), "40")
        assert self._job
        status, self._job = self._job.wait(self._deadline - time.monotonic()), None
        if status in (0, _SOME_FAILED):
            self._finished.add(len(self._ends) - 1)
        return status

    def _kill_and_try(self) -> None:
        self._kill_job()
        assert (status := self._try()) in (0, _SOME_FAILED), f"A trial ended with {status}."

    def _kill_and_edit(self) -> None:
        self._kill_job()
        self._edit()

    def _edit(self, corrected: tuple[str, ...] = (), keep: Collection[int] = ()) -> None:
        """Rewrites some rows, moves one, and adds 2%. A rewritten row has a new number."""
        rows, draw = self._rows, self._draw
        places = draw.sample([place for place, row in enumerate(rows) if row[0] not in keep], 20)
        for place in places + [place for place, row in enumerate(rows) if row[1] in corrected]:
            rows[place] = (next(self._numbers), "good")
        rows.append(rows.pop(draw.randrange(len(rows))))
        rows += [(next(self._numbers), "good") for _ in range(len(rows) // 50)]
        self._write_input()

    def _write_input(self) -> None:
        (self._folder / "in.txt").write_text("".join(f"{n} {kind}\n" for n, kind in self._rows))

    def _outputs(self) -> list[bytes]:
        return [(self._folder / name).read_bytes() for name in ("out.jsonl", "out.failed.jsonl")]

    def _answers(self) -> list[tuple[float, int, int, int]]:
        return list(LOG_ENTRY.iter_unpack((self._folder / "answers.log").read_bytes()))

    def _plant(self, rows: int) -> list[str]:
        draw = self._draw
        kinds = [
            "reask" if self.has_program and draw.random() < 0.1 else "good" for _ in range(rows)
        ]
        start = draw.randrange(200, rows // 2 - rows // 100)
        kinds[start : start + rows // 100] = ["400"] * (rows // 100)
        planted = ["400"] * 20 + ["500", "500", "hangs"] + ["deadly"] * (not self._is_endpoint)
        for place, kind in zip(draw.sample(range(200, rows), len(planted)), planted, strict=True):
            kinds[place] = kind
        return kinds

    def _run_until(self, answers: float) -> bool:
        """Starts the command again as often as it takes. False if the job has finished."""
        while (self._folder / "answers.log").stat().st_size < answers * LOG_ENTRY.size:
            assert time.monotonic() < self._deadline, "The job hangs."
            if self._job is None:
                self._start_job(*self._flags)
            elif self._job.poll() == _SOME_FAILED:
                self._finished.add(len(self._ends) - 1)
                return False
            elif self._job.returncode is not None:
                # A run that meets 404 before any answer takes its URL to be wrong, and says so.
                last = (self._folder / "job.log").read_text().splitlines()[-1]
                assert "404" in last, f"The command ended with {self._job.returncode}: {last}"
                self._job = None
            time.sleep(0.02)
        return self._job is not None and self._job.poll() is None

    def _start_job(self, *flags: str) -> None:
        assert len(self._ends) < _MOST_RUNS, "The job never finishes."
        flags += (f"--param=user=run{len(self._ends)}",)
        self._ends.append(float("inf"))
        engine = ["--engine", "benchmarks.soak.recipe:Simulated"]
        if self._is_endpoint:
            engine = [
                "--engine",
                f"http://127.0.0.1:{self._port}/v1",
                "--engine_arg",
                "dialect=vllm",
            ]
        argv = [
            sys.executable,
            "-m",
            "beam_vllm",
            "run",
            f"--model={self._folder}/model",
            *engine,
            *flags,
        ]
        argv += ["--input", "in.txt", "--output", "out.jsonl", "--request_timeout", "4"]
        argv += ["--regex", r"answer \d+", *["--reask", "1"] * self.has_program]
        env = os.environ | {"BEAM_VLLM_HOME": str(self._folder / "home"), "PYTHONPATH": str(_ROOT)}
        with open(self._folder / "job.log", "a") as log:
            self._job = subprocess.Popen(argv, cwd=self._folder, env=env, stderr=log)

    def _start_endpoint(self) -> None:
        if self._is_endpoint:
            self._endpoint = subprocess.Popen(
                [sys.executable, SERVER, self._folder, "--port", str(self._port)]
            )

    def _spell(self) -> None:
        (self._folder / "spell").write_text(self._draw.choice(SPELLS))
        time.sleep(self._draw.uniform(0.1, 1) * self._spell_seconds)
        (self._folder / "spell").write_text("")

    def _kill_engine(self) -> None:
        if self._endpoint:
            self._endpoint.kill()
            self._endpoint.wait()
            return self._start_endpoint()
        for process in self._processes():
            if SERVER in process.info["cmdline"]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def _kill_job(self) -> None:
        assert self._job
        self._job.send_signal(self._draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
        self._ends[-1] = time.time()
        self._job.wait(60)
        self._job = None

    def _stop_job(self) -> None:
        """As Ctrl-Z does, for longer than the request timeout."""
        assert self._job
        self._job.send_signal(signal.SIGSTOP)
        stopped_at = time.time()
        time.sleep(1.5 * self._spell_seconds)
        self._stops.append((stopped_at, time.time()))
        self._job.send_signal(signal.SIGCONT)

    def _working_seconds(self, start: float, end: float) -> float:
        stopped = sum(max(0, min(end, until) - max(start, since)) for since, until in self._stops)
        return end - start - stopped

    def _processes(self) -> list[psutil.Process]:
        """Those that this trial started: only they have its folder on their command line."""
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if any(str(self._folder) in word for word in process.info["cmdline"] or ())
        ]

    def _read(self, name: str, column: str) -> list[tuple[str, str]]:
        rows = map(json.loads, (self._folder / name).read_text().splitlines())
        return [(row["prompt"], row[column]) for row in rows]

    def _check_output(self) -> None:
        left = [row for row in self._rows if row[0] not in self._corrected]
        planted = [(f"{n} {k}", _FAILURE_OF_KIND[k]) for n, k in left if k in _FAILURE_OF_KIND]
        failed = self._read("out.failed.jsonl", "error_kind")
        assert failed == planted, f"Wrong failures: {sorted(set(failed) ^ set(planted))[:5]}"
        self._check_answers()

    def _check_answers(self) -> None:
        good = [
            (f"{n} {k}", _CORRECTED if n in self._corrected else f"answer {n}")
            for n, k in self._rows
            if k not in _FAILURE_OF_KIND or n in self._corrected
        ]
        answered = self._read("out.jsonl", "answer")
        assert answered == good, "A good row lacks its own answer, or has two."

    def _check_repeats(self) -> float:
        """How long before a kill the oldest answer came that a later run asked for again."""
        last_answered: dict[tuple[int, int, bool], tuple[float, int]] = {}
        oldest = 0.0
        for when, number, step, again in self._answers():
            key = (number, step, when > self._fresh_at)
            before, run = last_answered.get(key, (0, -1))
            # --overwrite ends the repair, so its rows are then asked with the job's own settings.
            if run >= 0 and not (run in self._repair_runs and when > self._overwritten_at):
                assert run == again or run not in self._finished, f"Row {number} was paid twice."
                if self._ends[run] < when:
                    oldest = max(oldest, self._working_seconds(before, self._ends[run]))
            last_answered[key] = when, again
        assert oldest <= MOST_REPEATED_SECONDS, f"A kill cost {oldest:.1f} s of work."
        return oldest

    def _check_no_process_is_left(self) -> None:
        _, left = psutil.wait_procs(self._processes(), timeout=15)
        assert not [p for p in left if p.status() != psutil.STATUS_ZOMBIE], f"Left running: {left}"
