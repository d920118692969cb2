"""What reaches the terminal: our own messages, and Beam's and the engine's only on request."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator

from tqdm import tqdm

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A cluster's runner is heard too, since it reports the job's link and its errors.
_QUIET_LEVELS = {
    "beam_vllm": logging.INFO,
    "apache_beam.runners.dataflow.internal.apiclient": logging.INFO,
    "apache_beam.runners.dataflow.dataflow_runner": logging.WARNING,
    "apache_beam.runners.portability.portable_runner": logging.WARNING,
}
# The library's messages name its arguments.
_FLAG_OF_ARGUMENT = {
    r"\bvllm_server_kwargs\b": "--server_flag",
    r"\binference_args\b": "the sampling flags",
    r"\bchat_template_path\b=?": "--chat_template",
    r"\b(?:use )?VLLMCompletionsModelHandler\b": "use --no_chat",
    r"Endpoint\(\.\.\., dialect=VLLM\(\)\)": "--engine_arg dialect=vllm",
    r"(?<![-\w])(max_failure_ratio|max_in_flight|(?:startup|stall|request)_timeout)\b": r"--\1",
    r" \(\w+= in ReadRows\)": "",
    r"\brequest_fn raised ": "",
}


def printable(text: str) -> str:
    """Text from a file or a model must neither drive the terminal nor fail to encode."""
    text = _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def in_flags(message: str) -> str:
    for argument, flag in _FLAG_OF_ARGUMENT.items():
        message = re.sub(argument, flag, message)
    return message


def say(message: str) -> None:
    """Prints to standard error, above the progress bar if there is one."""
    tqdm.write(printable(message), file=sys.stderr)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._notes_on_files: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        if record.name == "beam_vllm.io":
            # Each file is read twice: once to check it, and once by the pipeline.
            if message in self._notes_on_files:
                return
            self._notes_on_files.add(message)
        say(in_flags(message) if record.levelno >= logging.INFO else message)


@contextlib.contextmanager
def logging_to_console(*, verbose: bool) -> Iterator[None]:
    """Enter this before importing Beam, whose first warning would install a handler of its own."""
    levels = {"": logging.INFO, "beam_vllm": logging.DEBUG} if verbose else _QUIET_LEVELS
    root, handler = logging.getLogger(), _Handler()
    before = {name: logging.getLogger(name).level for name in levels}
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    if not verbose:
        handler.addFilter(lambda record: record.name.startswith(tuple(_QUIET_LEVELS)))
    root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            if not verbose:
                warnings.simplefilter("ignore")
            yield
    finally:
        root.removeHandler(handler)
        for name, level in before.items():
            logging.getLogger(name).setLevel(level)
