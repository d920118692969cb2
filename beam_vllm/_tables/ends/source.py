"""Where a job's rows come from: files, or a table in memory."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_vllm._core import LOG, ConfigError, JobRow, Row, fold, set_to
from beam_vllm._io import Input, ReadSettings, column_types_of
from beam_vllm._tables.display import Display
from beam_vllm._tables.ends.scan import Scan, random_sample
from beam_vllm._tables.memory.spelled_folders import SpelledFolders
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.values.frames import arrow_types_of, rows_of
from beam_vllm._tables.values.input_rows import InputRows

_MANY_ROWS = 100_000


class Selection(NamedTuple):
    """Which of the input's rows a job takes. By default it takes all."""

    limit: int | None = None  # Only so many, from the start.
    sample: int | None = None  # So many of those, at random.
    seed: int = 0


@dataclass(frozen=True)
class Source:
    """A job's rows, which have been scanned. Use `of_files` or `of_table` to make one.

    Attributes:
        read: Gives the rows anew each time that it is called, on a worker too.
        whole_size: How many rows the whole input has, or 0 if that is not known.
        files: The input's files, unless it is a `table` in memory.
        read_settings: What the user said about those files, which may serve other tables too.
        folders: How the job has spelled its folders of documents.
    """

    read: Callable[[], Iterable[JobRow]]
    scan: Scan
    selection: Selection
    whole_size: int
    files: Input | None = None
    folders: SpelledFolders | None = None
    read_settings: ReadSettings | None = None
    table: Any = None

    @classmethod
    def of_table(
        cls,
        table: Any,
        builder: RequestBuilder,
        selection: Selection = Selection(),  # noqa: B008
    ) -> "Source":
        """Returns the source for a DataFrame, or for any other table that `run` takes."""
        items, scan = rows_of(table), Scan(builder)
        size, items = len(items), items[: selection.limit]
        if selection.sample:
            items, _ = random_sample(items, selection.sample, selection.seed)
        scan.read(items)
        return cls(items.copy, scan, selection, size, table=table)

    @classmethod
    def of_files(
        cls,
        files: Input,
        folders: SpelledFolders,
        read_settings: ReadSettings,
        builder: RequestBuilder,
        selection: Selection,
        display: Display,
        *,
        scans_all: bool,
    ) -> "Source":
        """Returns the source for files. Unless it `scans_all`, it checks only their start."""
        read: Callable[[], Iterable[JobRow]] = functools.partial(_rows_in, files)
        size, is_whole = 0, scans_all or bool(selection.sample)
        if selection.sample:
            with display.activity(lambda: "Drawing the sample"):
                drawn, size = random_sample(read(), selection.sample, selection.seed)
            read = drawn.copy
        scan = Scan(builder, is_whole=is_whole, first_paths=folders.first_paths)
        _read_into(scan, read() if is_whole else map(JobRow.read, files.head()), display)
        _check_rows(scan, files.files)
        if is_whole and not (selection.sample or selection.limit):
            size = scan.total
            for path in (path for path in files.files if path not in scan.columns):
                LOG.warning("%s has no rows that can be read.", path)
        size = 0 if selection.limit else size
        return cls(read, scan, selection, size, files, folders, read_settings)

    @property
    def size(self) -> int:
        """How many rows the job takes, or 0 if that is not known."""
        return self.scan.total if self.scan.is_whole else self.selection.limit or 0

    def column_types(self) -> dict[str, Any]:
        """Returns the Arrow types of the input's columns, as far as the input declares them."""
        files = self.files
        return column_types_of(files.files, files.settings) if files else arrow_types_of(self.table)

    @property
    def input_rows(self) -> InputRows:
        is_whole = not (self.selection.limit or self.selection.sample)
        columns, first_paths = self.scan.column_names, self.scan.first_paths
        return InputRows(self.read, columns, first_paths, is_whole, self.read_settings)


def _rows_in(files: Input) -> Iterator[JobRow]:
    return map(JobRow.read, files.items())


def _read_into(scan: Scan, items: Iterable[JobRow], display: Display) -> None:
    is_announced = display.shows_activity

    def describe() -> str:
        nonlocal is_announced
        if scan.total >= _MANY_ROWS and not is_announced:
            is_announced = True
            LOG.info("Checking every row of the input before the engine starts.")
        return f"Checking the input: {scan.total:,} rows"

    with display.activity(describe):
        scan.read(items)


def _check_rows(scan: Scan, paths: list[str]) -> None:
    if (row := scan.first_row) is None:
        if scan.first_problem:
            raise ConfigError(f"No row of the input can be read. {scan.first_problem}.")
        raise ConfigError(f"There are no rows in {', '.join(paths[:3])}.")
    if not (scan.builder.prompt or scan.builder.is_for_program):
        _check_default_column(row)


def _check_default_column(row: Row) -> None:
    if row.get("prompt") and row.get("messages"):
        raise ConfigError(
            f"{row.file} has both a prompt and a messages column. Choose with "
            f"{set_to('prompt', '{prompt}')} or {set_to('prompt', '{messages}')}."
        )
    if len(row) == 1 and fold(name := next(iter(row))) not in ("prompt", "messages", "column1"):
        LOG.info(
            f"The prompts are the only column of {row.file}. If {name!r} is a row and not that "
            f"column's name, set {set_to('header_line', 0)}."
        )
