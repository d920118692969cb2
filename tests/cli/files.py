import json
import os
import pathlib

ROOT = pathlib.Path(__file__).parents[2]
SUBPROCESS_ENV = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}


def read_jsonl(path):
    return [json.loads(line) for line in pathlib.Path(path).read_bytes().splitlines()]


def write_jsonl(path, values):
    pathlib.Path(path).write_text("".join(json.dumps(value) + "\n" for value in values))
