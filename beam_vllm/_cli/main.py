"""The entry point: picks the command, and turns every ending into a message and an exit status."""

import contextlib
import gc
import importlib.metadata
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence

from beam_vllm._cli import flags
from beam_vllm._cli.console import STATUS, logging_to_console, say
from beam_vllm._core import (
    BeamVLLMError,
    ConfigError,
    describe,
    did_you_mean,
    dropped_interrupts_resent,
)
from beam_vllm._jobs.parser import Parser
from beam_vllm._server import Folder, running_servers

ALL_ANSWERED, OTHER_ERROR, USAGE_ERROR, SOME_FAILED = 0, 1, 2, 3

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOP_SECONDS = 30


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    verbose = False
    try:
        if words[:1] != ["run"]:
            return _other_command(words)
        parsed = flags.parse(words[1:])
        from beam_vllm._jobs.description import describe_job  # Late, so that help need not wait.

        job = describe_job(*parsed)
        verbose = bool(job.verbose)
        with logging_to_console(verbose=verbose), _interruptible(), STATUS.running():
            from beam_vllm._cli.run import run

            return ALL_ANSWERED if run(job) else SOME_FAILED
    except KeyboardInterrupt:
        say("Interrupted.")
        return OTHER_ERROR
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. This spares Python's own flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return OTHER_ERROR
    except Exception as error:
        if verbose:
            traceback.print_exc()
        return _explain(error)
    finally:
        if argv is None:  # The process ends, and Python's last search for garbage is slow.
            gc.freeze()


def _other_command(words: list[str]) -> int:
    if words == ["--version"]:
        print(f"beam-vllm {importlib.metadata.version('beam-vllm')}")
        return 0
    if words[:1] == ["evaluate"]:
        from beam_vllm._cli.evaluate import main as evaluate

        return evaluate(words[1:])
    if words[:1] == ["status"]:
        _status(_servers_named(words, "Lists your servers on this machine."))
        return 0
    if words[:1] == ["stop"]:
        _stop(_servers_named(words, "Ends your servers on this machine that no job is using."))
        return 0
    if not words or words[0] in ("-h", "--help", "help"):
        flags.build_parser().print_help()
        return 0 if words else USAGE_ERROR
    hint = (
        did_you_mean(words[0], ["run", "evaluate", "status", "stop"])
        or " Start with: beam-vllm run"
    )
    raise ConfigError(f"There is no command {words[0]!r}.{hint}")


def _explain(error: Exception) -> int:
    message = describe(error)
    if not isinstance(error, BeamVLLMError):
        last_line = str(error).strip().rpartition("\n")[2]
        message = f"{type(error).__name__}: {last_line} (--verbose shows more)"
    say("beam-vllm: error: " + message)
    return USAGE_ERROR if isinstance(error, ConfigError) else OTHER_ERROR


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Makes Ctrl-C and `kill` end in a KeyboardInterrupt, even if Beam wraps it on the way."""
    interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in _STOP_SIGNALS}
    try:
        with dropped_interrupts_resent():
            yield
    except Exception as error:
        if interrupted:
            raise KeyboardInterrupt from error
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _servers_named(words: list[str], description: str) -> list[Folder]:
    """Returns the running servers that a command names, and says which of them are not running."""
    parser = Parser(prog=f"beam-vllm {words[0]}", description=description)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help="as given to --model; by default, every model"
    )
    names = parser.parse_args(words[1:]).models
    running = {folder: folder.read().model for folder in running_servers()}
    if not (names or running):
        print("No server is running.")
    for name in names:
        if not any(_is_same_model(name, model) for model in running.values()):
            print(f"No server is running {name}.{did_you_mean(name, running.values())}")
    return [
        folder
        for folder, model in running.items()
        if not names or any(_is_same_model(name, model) for name in names)
    ]


def _is_same_model(name: str, model: str) -> bool:
    """Whether two names are one model's, whose folder can be spelled in several ways."""
    return os.path.realpath(name) == os.path.realpath(model)


def _status(folders: list[Folder]) -> None:
    for folder in folders:
        print(f"{folder.read().model}: {_describe(folder)}. Its log is {folder.log}")


def _stop(folders: list[Folder]) -> None:
    """Ends the idle ones. A supervisor ends its engine by itself, once nothing keeps that warm."""
    idle = [folder for folder in folders if not folder.has_users()]
    for folder in idle:
        folder.keep_warm.unlink(missing_ok=True)
    deadline = time.monotonic() + _STOP_SECONDS
    for folder in folders:
        while folder in idle and folder.is_supervised() and time.monotonic() < deadline:
            time.sleep(0.05)
        model = folder.read().model
        print(
            f"{model} is in use, so it keeps running."
            if folder.is_supervised()
            else f"Stopped {model}."
        )


def _describe(folder: Folder) -> str:
    state = folder.read()
    if state.phase != "ready":
        return folder.activity(state)
    if folder.has_users():
        return "in use"
    left = max(0, folder.last_used_at() + folder.warm_seconds() - time.time())
    minutes, seconds = divmod(round(left), 60)
    return f"idle, and stops in {minutes} min {seconds} s"
