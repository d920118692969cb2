"""The job's own file of records, from which a later run can keep answers.

People edit an output, and formats change its values, so it is never read back. This file holds
each answer as it was, with the run that gave it. docs/inside/checkpoints.md has the format.
"""

import base64
import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._client import decode
from beam_vllm._core import (
    ConfigError,
    Json,
    Page,
    Record,
    Row,
    cell_text,
    describe,
    read_bytes,
    to_json,
)
from beam_vllm._io import open_input
from beam_vllm._steps import FirstPaths, cells_checksum, differing
from beam_vllm._tables.question.pictures import images_in
from beam_vllm._tables.question.templates import Template
from beam_vllm._tables.values.cells import look_up
from beam_vllm._tables.values.given_tables import comparable
from beam_vllm._tasks import digest

_FORMAT, _VERSION = "beam-vllm-records", 1


class Run(NamedTuple):
    """One run of a job, which gave some of the answers."""

    settings: dict[str, str]
    model: str
    fields: Sequence[str]  # The cells that a row's question was made from.
    images: Sequence[str]  # The templates of its images.
    is_several: bool = False  # It stands for several runs, whose own settings are not known.
    question: str = ""  # Which of a job's several it asked.

    @property
    def id(self) -> str:
        return digest(list(self if self.question else self[:-1]))[:8]

    def has_settings(self, settings: Mapping[str, str]) -> bool:
        """Whether its answers are known to be those of these settings."""
        return not (self.is_several or differing(self.settings, settings))


class RowKeys:
    """Gives a row its key: a digest of what a run asked about it, and of no other cell."""

    def __init__(
        self, fields: Sequence[str], images: Sequence[str], first_paths: FirstPaths | None = None
    ) -> None:
        self._first_paths = first_paths or FirstPaths()
        self._fields, self._images = fields, [Template("image", text) for text in images]
        self._names = to_json([fields, images])

    def of(self, row: Row, sample: int | None) -> str:
        texts = [cell_text(look_up(row, name)) for name in self._fields]
        pictures = images_in(row, self._images, texts)
        if respelling := self._first_paths.respelling(row):
            texts, pictures = respelling.of(texts), list(map(respelling.of_image, pictures))
        asked = to_json([sample or 0, texts, list(map(_content_of, pictures))])
        return hashlib.blake2b(self._names + asked, digest_size=12).hexdigest()


def _content_of(image: Any) -> str:
    """Returns a digest of an image's bytes, since a file may be replaced under its name."""
    image = image.get("bytes") or image.get("path") if isinstance(image, dict) else image
    is_name = isinstance(image, str) and not image.lower().startswith(("http:", "https:", "data:"))
    if is_name and not Page.named(image):
        with contextlib.suppress(Exception):  # The row fails when it is asked, and then says why.
            image = read_bytes(image.removeprefix("file://"))
    return hashlib.sha256(image if isinstance(image, bytes) else to_json(image)).hexdigest()


def row_digest(cells: Json, sample: Any) -> str:
    """Names a row by its input cells and its sample, in whichever format they were written."""
    return digest(ascii([comparable(sample or 0), comparable(cells)]))


def header_line(runs: Mapping[str, Run]) -> bytes:
    listed = {name: run._asdict() for name, run in runs.items()}
    return to_json({"format": _FORMAT, "version": _VERSION, "runs": listed}) + b"\n"


def record_line(record: Record, key: str, run_id: str) -> bytes:
    """Returns the line for the model's own answer, also where a person has replaced that."""
    own = record.replaced or record
    answer = own.answer
    assert answer is not None
    line = {"key": key, "cells": cells_checksum(record.cells), "run": run_id}
    line.update(at=list(record.position), by=own.answered_by, answer=answer)
    if record.replaced:
        line["corrected"] = row_digest(record.cells, record.sample)
    if record.about:
        line["about"] = record.about
    if packed := _packed(answer.get("answer")):
        line.update(answer=answer | {"answer": None}, vector=packed)
    if record.reply:
        line["reply"] = record.reply
    return to_json(line) + b"\n"


def _packed(value: Any) -> str | None:
    """Returns an array as text, which is much quicker to write than JSON's numbers."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype.str} {base64.b64encode(value.tobytes()).decode()}"
    return None


class Records:
    """Reads an earlier run's file of records, or else the `lines` that stand in for that file."""

    def __init__(self, path: str, lines: Callable[[], Iterable[bytes]] | None = None) -> None:
        self._path, self._lines = path, lines
        header = next(iter(self._read()), {})
        if header.get("format") != _FORMAT or header.get("version") != _VERSION:
            raise ConfigError(
                f"{path} is not a file of records that this release can read. Upgrade beam-vllm, "
                "or remove that file."
            )
        self.runs = {
            name: Run(**{key: value for key, value in fields.items() if key in Run._fields})
            for name, fields in header["runs"].items()
        }

    def _read(self) -> Iterator[Json]:
        with contextlib.ExitStack() as stack:
            lines = self._lines() if self._lines else stack.enter_context(open_input(self._path))
            try:
                yield from map(decode, lines)
            except ValueError as error:
                raise ConfigError(
                    f"{self._path} is damaged ({describe(error)}). Remove it."
                ) from None

    def lines(self) -> Iterator[Json]:
        """Gives the lines that hold an answer."""
        return (line for line in self._read() if "answer" in line)
