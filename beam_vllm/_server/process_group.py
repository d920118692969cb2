"""An engine and its children, in a process group that cannot outlive the supervisor."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

import psutil

from beam_vllm._server.locks import FileLock

GRACE_SECONDS = 6
# The group's leader. Its stdin closes when the supervisor dies, however that happens.
_GUARD = f"trap '' TERM INT HUP; read _; kill -TERM 0; sleep {GRACE_SECONDS}; kill -KILL 0"


class ProcessGroup:
    def __init__(self, engine_lock: FileLock) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            process_group=0,
            pass_fds=[engine_lock.fileno()],
        )
        self._engine: subprocess.Popen[bytes] | None = None

    def start(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self._engine = subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, process_group=self._guard.pid
        )

    def exit_status(self) -> int | None:
        """None while the engine runs."""
        return self._engine.poll() if self._engine else None

    def clear(self, grace: float) -> None:
        """Returns once nothing in the group holds memory any more."""
        if grace:
            self._signal(signal.SIGTERM)
            self._wait_until_empty(grace)
        self._signal(signal.SIGKILL)
        self._wait_until_empty(60)
        self._guard.wait()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)

    def _wait_until_empty(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(self._is_live_member, psutil.pids())) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.exit_status()

    def _is_live_member(self, pid: int) -> bool:
        try:
            if pid == self._guard.pid or os.getpgid(pid) != self._guard.pid:
                return False
            # In a container, nothing may ever reap an orphan.
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except (OSError, psutil.Error):
            return False
