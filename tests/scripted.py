"""A `respond` function that does what each prompt says, and logs what it was asked.

The fake server imports this module, so it must not import Beam.
"""

import json
import os
import signal
import time
import zlib
from pathlib import Path

PROBE = "Hello"
_frozen = False


def answer_to(prompt):
    return f"answer to {prompt}"


class Script:
    def __init__(self, folder, delay=0.0):
        self.folder, self.delay = Path(folder), delay

    def __call__(self, prompt, body):
        global _frozen
        with open(self.folder / "asked.jsonl", "a") as log:
            log.write(json.dumps({"pid": os.getpid(), "prompt": prompt, "body": body}) + "\n")
        words = prompt.split()
        if "ONCE" in words and not self._first_time(prompt):
            words = []
        _frozen |= "FREEZE" in words
        if "CRASH" in words:
            os._exit(1)
        if "STOP" in words:
            os.kill(os.getpid(), signal.SIGSTOP)
        if "HANG" in words or _frozen:
            time.sleep(3600)
        while "WAIT" in words and not (self.folder / "go").exists():
            time.sleep(0.02)
        if "RESET" in words:
            raise ConnectionResetError
        if "E500" in words:
            raise RuntimeError("the engine is unwell")
        if "E400" in words:
            raise ValueError("the prompt is too long")
        if "ABORT" in words:
            return {"text": "half an", "finish_reason": "abort"}
        time.sleep(self.delay)
        return os.urandom(8).hex() if "RANDOM" in words else answer_to(prompt)

    def _first_time(self, prompt):
        try:
            (self.folder / f"seen-{zlib.crc32(prompt.encode())}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def log(self):
        path = self.folder / "asked.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def asked(self):
        return [entry["prompt"] for entry in self.log() if entry["prompt"] != PROBE]

    def bodies(self):
        return {entry["prompt"]: entry["body"] for entry in self.log()}

    def pids(self):
        return list(dict.fromkeys(entry["pid"] for entry in self.log()))

    def forget(self):
        (self.folder / "asked.jsonl").unlink(missing_ok=True)

    def release_waiting(self):
        (self.folder / "go").touch()


def obey_constraints(prompt, body):
    """Enough of a model for the manual's snippets."""
    constraint = body.get("structured_outputs", {})
    if "json" in constraint:
        return json.dumps(_instance(constraint["json"]))
    return "1969" if "regex" in constraint else constraint.get("choice", ["An answer."])[0]


def _instance(schema):
    if "properties" in schema:
        return {name: _instance(field) for name, field in schema["properties"].items()}
    return schema.get("enum", ["text" if schema.get("type") == "string" else 1])[0]
