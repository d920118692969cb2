"""`.OUTPUT.job.json`, by which a later run knows which files are ours and what made them."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from beam_vllm._core import beside, exists, is_local, read_bytes

RECORD_VERSION = 2
RECORD_SUFFIX, RECORDS_SUFFIX = ".job.json", ".records.zst"
_OF_A_QUESTION = ("settings", "model", "is_repaired", "answers", "corrected")


@dataclass
class JobRecord:
    """What is known of the run that wrote an output. Its paths are relative to the record."""

    version: int = 1  # A record that names none is of the first.
    files: dict[str, list[str]] = field(default_factory=dict)  # What each may hold, as checksums.
    inputs: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)  # Those of the last run.
    model: str = ""
    is_repaired: bool = False  # A repair kept answers that the checkpoint would not give again.
    columns: dict[str, str] = field(default_factory=dict)  # The added ones' names, by key.
    rows: int = 0
    answers: int = 0
    prompts: list[int] = field(default_factory=list)  # The lowest checksums, and so a sample.
    input_columns: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)  # The added columns' Arrow types, by key.
    parts: list[str] = field(default_factory=list)  # A sample of the checkpoint's files.
    tags: dict[str, str] = field(default_factory=dict)  # The `store_tag` of each file in a bucket.
    folders: dict[str, str] | None = None  # How the folders of documents were first spelled.
    labels: dict[str, list[Any]] = field(default_factory=dict)  # Those of each column, by key.
    voted: str = ""  # The key of the schema's field that samples voted on.
    corrected: int = 0  # Of the answers, those that a person gave.
    input_rows: int = 0  # All that the input has, of which `rows` may be a sample. 0 if unknown.
    exploded: list[str] = field(default_factory=list)  # The keys of the columns of a list's items.
    # If there are several, each one's values for the fields that are about one question.
    questions: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str) -> "JobRecord":
        """Returns an empty record if the file is missing or damaged."""
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            given = json.loads(read_bytes(path)) if exists(path) else {}
            known = {one.name for one in dataclasses.fields(cls)}
            return cls(**{name: value for name, value in given.items() if name in known})
        return cls()

    def of_question(self, name: str) -> "JobRecord":
        """Returns the record as it would be if this were the job's only question."""
        own = {key: value for key, value in self.questions[name].items() if key in _OF_A_QUESTION}
        return dataclasses.replace(self, **own)

    def with_questions(self, questions: Mapping[str, Mapping[str, Any]]) -> "JobRecord":
        """Returns the record of a job with these several questions, and their totals."""
        return dataclasses.replace(
            self,
            questions={name: dict(own) for name, own in questions.items()},
            settings={"questions": ",".join(questions)},  # No job with one question has these.
            is_repaired=any(own["is_repaired"] for own in questions.values()),
            answers=sum(own["answers"] for own in questions.values()),
            corrected=sum(own["corrected"] for own in questions.values()),
        )

    def paths(self, record_path: str) -> list[str]:
        """Returns the paths of the files that the job made."""
        return [from_record(name, record_path) for name in self.files]


def hidden_beside(output: str, suffix: str) -> str:
    target = resolved(output)
    return beside(target, f".{os.path.basename(target)}{suffix}")


def for_record(path: str, record_path: str) -> str:
    """Returns the name under which a record knows a path, however that path is spelled."""
    folder, path = os.path.dirname(resolved(record_path)), resolved(path)
    return os.path.relpath(path, folder) if is_local(path) and is_local(folder) else path


def from_record(name: str, record_path: str) -> str:
    return resolved(beside(record_path, name) if is_local(name) else name)


def resolved(path: str) -> str:
    return os.path.realpath(path) if is_local(path) else path
