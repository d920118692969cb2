"""Makes the paths in a job file, which are relative to it, usable from the working folder."""

import glob
import os
import re
import sys
from typing import Any

from beam_vllm._core import beside, is_local
from beam_vllm._jobs.keys import KEYS
from beam_vllm._jobs.settings import looks_like_a_path

_FILES_OF_A_MODEL = ("config.json", "adapter_config.json", "params.json")


class JobFolder:
    """The folder that really holds a job file, by whichever links that was reached.

    Args:
        names_models: Whether a model's name may be a path here. A running server's is only a name.
    """

    def __init__(self, job_file: str, *, names_models: bool) -> None:
        self._names_models = names_models
        self._real = self._shown = beside(job_file, "")
        if is_local(job_file):
            self._real = beside(os.path.realpath(job_file), "")
            # Messages are shorter with the folder as it was typed, which will do if it has no link.
            if os.path.realpath(job_file) != os.path.abspath(job_file):
                self._shown = self._real

    def resolved(self, name: str, value: Any) -> Any:
        """Returns a key's value with its paths as they are from the working folder.

        The path of a model or an image becomes absolute. It decides the answers, so it must be the
        same from whichever folder the job is run.
        """
        if name == "questions" and isinstance(value, dict):
            return {question: self._in_question(keys) for question, keys in value.items()}
        kind = KEYS[name].path
        if name == "engine" and re.fullmatch(r"[\w.]+:[\w.]+", str(value)):
            sys.path.append(self._real)  # Its module may lie there.
        if name in ("engine_arg", "server_flag"):
            return {
                key: self._absolute(item) if str(item).startswith(("./", "../")) else item
                for key, item in value.items()
            }
        if isinstance(value, list) and kind in ("file", "image"):
            return [self.resolved(name, item) for item in value]
        if not isinstance(value, str):
            return value
        if kind in ("text", "code") and value.startswith("@"):
            path = self._beside(value[1:])
            return f"@{path}" if looks_like_a_path(value[1:]) or os.path.isfile(path) else value
        if kind == "file" and KEYS[name].many and glob.has_magic(value):
            is_pattern = _is_relative(value) and not os.path.exists(self._beside(value))
            return glob.escape(self._shown) + value if is_pattern else self._beside(value)
        if kind == "file" or (kind == "code" and not value.lstrip().startswith("{")):
            return self._beside(value)
        if kind == "model" and self._names_models and self._is_model(value):
            return self._absolute(value)
        if kind == "image" and _is_relative(value) and not value.startswith(("{", "data:")):
            return self._real.replace("{", "{{").replace("}", "}}") + value
        return value

    def _in_question(self, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {n: one and self.resolved(n, one) if n in KEYS else one for n, one in keys.items()}

    def _is_model(self, name: str) -> bool:
        """Whether a name is a path, and not that of a model on a hub."""
        path = self._beside(name)
        files = [path, *(os.path.join(path, file) for file in _FILES_OF_A_MODEL)]
        return name.startswith(".") or any(map(os.path.isfile, files))

    def _beside(self, path: str) -> str:
        return self._shown + path if _is_relative(path) else path

    def _absolute(self, path: str) -> str:
        path = self._real + path if _is_relative(path) else path
        return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def _is_relative(path: str) -> bool:
    return is_local(path) and not os.path.isabs(os.path.expanduser(path))
