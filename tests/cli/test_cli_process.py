"""The command as a process of its own: signals, terminals and what it prints."""

import contextlib
import fcntl
import os
import pathlib
import pty
import re
import signal
import struct
import subprocess
import sys
import termios

import pytest

from tests.support import is_running, read_jsonl, saved_answers, wait_until

FLAGS = "--model m --engine tests.cli.recipes:gated --input in.txt --output out.jsonl"


@pytest.fixture
def start(cli, tmp_path):
    pathlib.Path("in.txt").write_text("".join(f"{tmp_path} {n}\n" for n in range(20)))
    processes = []

    def start(stderr):
        argv = [sys.executable, "-m", "beam_vllm", "run", *FLAGS.split()]
        processes.append(subprocess.Popen(argv, stderr=stderr, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_ctrl_c_stops_the_engine_and_the_same_command_resumes(start, cli):
    process = start(subprocess.PIPE)
    wait_until(lambda: saved_answers("out.jsonl.checkpoint") == 10, 90)
    second = cli(FLAGS)
    assert (second.status, "Another run is writing" in second.err) == (2, True)

    process.send_signal(signal.SIGINT)
    err = process.communicate()[1]
    assert process.returncode == 1
    assert not is_running(int(pathlib.Path("engine.pid").read_text()))
    assert re.search(r"^\d+/20 rows", err, re.MULTILINE)
    assert err.endswith("The same command resumes.\nInterrupted.\n")
    assert not os.path.exists("out.jsonl")

    os.remove("asked")
    pathlib.Path("open").touch()
    status, _, err = cli(FLAGS)
    assert (status, "20 answered (10 from the checkpoint)" in err) == (0, True)
    assert sorted(map(int, pathlib.Path("asked").read_text().split())) == list(range(10, 20))
    assert [row["answer"] for row in read_jsonl("out.jsonl")] == [f"answer {n}" for n in range(20)]


def test_a_terminal_gets_a_bar_and_no_noise(start):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = start(terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while more := file.read(4096):
            shown += more
            if re.search(rb" 50%\|.+\| 10/20 rows", shown):
                pathlib.Path("open").touch()
    assert process.wait() == 0
    lines = [line.rpartition("\r")[2] for line in shown.decode().split("\r\n")]
    expected = r"Starting m|m is ready|Done in .* 20 answered|(Tokens|Lengths|Answers|Saved):|$"
    assert [line for line in lines if not re.match(expected, line)] == []
