"""The entry point: picks the command, and turns every ending into a message and an exit status."""

import contextlib
import gc
import importlib.metadata
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence

from beam_vllm._cli import flags
from beam_vllm._cli.console import STATUS, logging_to_console, say
from beam_vllm._cli.imports import quick_imports
from beam_vllm._types import (
    BeamVLLMError,
    ConfigError,
    describe,
    did_you_mean,
    dropped_interrupts_resent,
)

ALL_ANSWERED, OTHER_ERROR, USAGE_ERROR, SOME_FAILED = 0, 1, 2, 3

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    verbose = False
    try:
        if words[:1] != ["run"]:
            return _without_command(words)
        args, beam_words = flags.parse(words[1:])
        verbose = args.verbose
        with logging_to_console(verbose=verbose), _interruptible(), STATUS.running():
            with quick_imports():  # Late, so that help and mistyped values need not wait.
                from beam_vllm._cli.run import run
            return ALL_ANSWERED if run(args, beam_words) else SOME_FAILED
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


def _without_command(words: list[str]) -> int:
    if words == ["--version"]:
        print(f"beam-vllm {importlib.metadata.version('beam-vllm')}")
        return 0
    if words[:1] in (["status"], ["stop"]):
        if words[1:]:
            raise ConfigError(f"beam-vllm {words[0]} takes no flags.")
        from beam_vllm._cli import servers

        (servers.status if words == ["status"] else servers.stop)()
        return 0
    if not words or words[0] in ("-h", "--help", "help"):
        flags.build_parser().print_help()
        return 0 if words else USAGE_ERROR
    hint = did_you_mean(words[0], ["run", "status", "stop"]) or " Start with: beam-vllm run"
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
    """Ctrl-C and `kill` both end in a KeyboardInterrupt, even if Beam wraps it on the way."""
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
