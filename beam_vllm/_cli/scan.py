"""A look through the input before any engine starts: its size, its columns and its prompts."""

import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence

from beam_vllm._cli.batch import BatchRequestBuilder, RepeatedIds, is_batch
from beam_vllm._cli.console import STATUS
from beam_vllm._tables import PromptProfile, RequestBuilder, Row, fold
from beam_vllm._types import ConfigError, Failure
from beam_vllm.io import ReadSettings, read_file

_LOG = logging.getLogger("beam_vllm")

_MANY_ROWS = 100_000
_GLANCE_FILES = 10
_GLANCE_ROWS = 1000
_GLANCE_BYTES = 8 << 20


@dataclasses.dataclass
class Input:
    files: list[str]
    settings: ReadSettings
    limit: int | None

    def items(self) -> Iterator[Row | Failure]:
        every = (read_file(path, self.settings, number) for number, path in enumerate(self.files))
        return itertools.islice(itertools.chain.from_iterable(every), self.limit)

    def glance(self) -> Iterator[Row | Failure]:
        """Only the start of the first files, since a cluster's input may be huge."""
        for path in self.files[:_GLANCE_FILES]:
            items = read_file(path, self.settings, glance_bytes=_GLANCE_BYTES)
            yield from itertools.islice(items, self.limit or _GLANCE_ROWS)


@dataclasses.dataclass
class Scan:
    first_row: Row
    columns: dict[str, list[str]]  # Those of each file that has rows.
    total: int | None  # None after a mere glance.
    unreadable: int
    profile: PromptProfile


@dataclasses.dataclass
class Checked:
    source: Input
    scan: Scan
    builder: RequestBuilder | BatchRequestBuilder


def scan(source: Input, builder: RequestBuilder, *, glance: bool) -> Scan:
    columns: dict[str, dict[str, object]] = {}
    first_row = first_problem = None
    total = unreadable = 0
    profile, ids = PromptProfile(builder), RepeatedIds()
    with STATUS.showing(lambda: f"Checking the input: {total:,} rows"):
        for item in source.glance() if glance else source.items():
            total += 1
            if total == _MANY_ROWS and not STATUS.is_visible:
                _LOG.info("Checking every row of the input before the engine starts.")
            if isinstance(item, Failure):
                unreadable, first_problem = unreadable + 1, first_problem or item.message
                profile.add_failed()
                continue
            first_row = item if first_row is None else first_row
            known = columns.setdefault(item.file, {})
            known.update(item)
            known.update(dict.fromkeys(builder.nested_fields_in(item, known)))
            if builder.prompt is None and is_batch(item):
                ids.add(item)
                profile.add_body(item["body"])
            else:
                profile.add(item)
    if first_row is None:
        if first_problem:
            raise ConfigError("No row of the input can be read. " + first_problem + ".")
        raise ConfigError(f"There are no rows in {', '.join(source.files[:3])}.")
    if not glance and not source.limit:
        _warn_about_empty_files(source.files, columns)
    names = {path: list(cells) for path, cells in columns.items()}
    return Scan(first_row, names, None if glance else total, unreadable, profile)


def _warn_about_empty_files(files: Sequence[str], with_rows: Collection[str]) -> None:
    for path in files:
        if path not in with_rows:
            _LOG.warning("%s has no rows that can be read.", path)


def check_columns(found: Scan, builder: RequestBuilder) -> None:
    """Raises unless every file has the columns that are needed."""
    for path, columns in found.columns.items():
        builder.check(columns, path)
    if builder.prompt:
        return
    row = found.first_row
    if row.get("prompt") and row.get("messages"):
        raise ConfigError(
            f"{row.file} has both a prompt and a messages column. Choose with "
            '--prompt "{prompt}" or --prompt "{messages}".'
        )
    name = next(iter(row), "")
    if len(row) == 1 and fold(name) not in ("prompt", "messages", "column1"):
        _LOG.info(
            "The prompts are the only column of %s. If %r is a row and not that column's "
            "name, set --header_line 0.",
            row.file,
            name,
        )
