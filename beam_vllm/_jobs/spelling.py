"""How messages name a job's settings: as flags in the command, and as keywords in `run_job`."""

import json
import shlex

from beam_vllm._core import FIELDS, Setting, as_keyword
from beam_vllm._jobs.keys import ALIASES, KEYS

# A job's keys, by the names that Python's handlers and `run` have for the same settings.
KEY_NAMES = ALIASES | {
    "vllm_server_kwargs": "server_flag",
    "engine_args": "engine_arg",
    "chat_template_path": "chat_template",
    "model_name": "model",
    "fallback": "fallback_model",
    "adapters": "adapter",
    "rows": "input",
}
_TASK_NAMES = {"chat": "generate", "embeddings": "embed"}


def as_flags(setting: Setting) -> str:
    if setting.name == "inference_args":
        return "the sampling flags"
    name, value, key, shown = _as_a_key(setting)
    if value is False and name in KEYS and KEYS[name].metavar == "":
        return f"--no_{name}"
    if shown and isinstance(value, list) and name in KEYS and KEYS[name].many == "words":
        return shlex.join([f"--{name}", *map(str, value)])
    words = [key] if key else []
    if shown and value is not True:
        words.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return " ".join([f"--{name}", *([shlex.quote("=".join(words))] if words else [])])


def as_job_keyword(setting: Setting) -> str:
    return as_keyword(_as_a_key(setting))


def _as_a_key(setting: Setting) -> Setting:
    """Returns a setting under the name of the job's key that holds it."""
    name, value, key, shown = setting
    if name == "task" and shown:
        is_plain = value == "completions"
        name, value = ("chat", False) if is_plain else (name, _TASK_NAMES.get(value, value))
    elif name in ("dialect", "api_key_env", "same_as"):
        name, key = "engine_arg", name
    elif name not in (*KEYS, *KEY_NAMES) and any(name in fields for fields in FIELDS.values()):
        name, key = "param", name
    return Setting(KEY_NAMES.get(name, name), value, key, shown)
