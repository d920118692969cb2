"""Tells one model's weights from another's under the same name, cheaply and alike everywhere."""

import contextlib
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

_WHOLE_BYTES = 16 << 20
_SAMPLES, _SAMPLE_BYTES = 512, 1024
# What an engine reads. A trainer's logs and its optimizer's state change no answer.
_READ = re.compile(
    r"(?!optimizer|scheduler|train|rng_).*\.(safetensors|bin|gguf|pth?|json|jinja|model|py)"
)
_VOCABULARY = re.compile(r".*(vocab|merges|dict|token).*\.txt|.*\.(tiktoken|spm|vocab|bpe|codes)")


def local_fingerprint(name: str) -> str:
    """For a model's or an adapter's folder or file. Empty if there is none on this machine."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return _fingerprint(path, [path])
    return _fingerprint(path, [file for file in path.glob("*") if _READ.fullmatch(file.name)])


def vocabulary_fingerprint(name: str) -> str:
    """For a model's other files that change answers: a vocabulary, and an embedder's modules.

    It is apart from `local_fingerprint` because earlier checkpoints hold that one alone.
    """
    path = Path(name).expanduser()
    modules = [file for file in path.glob("[0-9]*_*/*") if _READ.fullmatch(file.name)]
    words = [file for file in path.glob("*") if _VOCABULARY.fullmatch(file.name)]
    return _fingerprint(path, modules + words)


def _fingerprint(root: Path, files: list[Path]) -> str:
    found = [
        (
            "" if file == root else str(file.relative_to(root)),
            _sample(file, stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns),
        )
        for file in sorted(files)
        if file.is_file() and (stat := file.stat())
    ]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16] if found else ""


def hub_commit(name: str, revision: object) -> str:
    """The commit that this machine's Hugging Face cache has for a model. Empty if it has none."""
    snapshot = _snapshot(name, revision)
    return snapshot.name[:16] if snapshot else ""


def model_file(name: str, revision: object, file: str) -> dict[str, Any]:
    """Returns one of a model's JSON files, or nothing if this machine does not have it."""
    try:
        return dict(json.loads((model_folder(name, revision) / file).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def model_folder(name: str, revision: object) -> Path:
    """Returns the folder in which a model's files are, if they are on this machine."""
    folder = Path(name).expanduser()
    return folder if folder.is_dir() else _snapshot(name, revision) or folder


def _snapshot(name: str, revision: object) -> Path | None:
    """Returns a model's folder in the Hugging Face cache, or None if its commit is not known."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{cache}/huggingface")
    hub = Path(os.environ.get("HF_HUB_CACHE", f"{home}/hub")).expanduser()
    repository, commit = hub / f"models--{name.replace('/', '--')}", str(revision or "main")
    try:
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            commit = (repository / "refs" / commit).read_text()
    except (OSError, ValueError):
        return None
    return repository / "snapshots" / commit


@functools.lru_cache(maxsize=4096)
def _sample(path: Path, size: int, *_times: int) -> str:
    """A large file is sampled: evenly, and within each tensor, as training may change only one."""
    with open(path, "rb") as file:
        if size <= _WHOLE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        places = [*range(0, size, size // _SAMPLES), size - _SAMPLE_BYTES]
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(min(length, _WHOLE_BYTES)))  # A safetensors header.
            spans = (one["data_offsets"] for one in tensors.values() if "data_offsets" in one)
            places += [8 + length + (start + end) // 2 for start, end in spans]
        samples = (os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places)
        return hashlib.sha256(b"".join(samples)).hexdigest()
