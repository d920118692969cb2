"""The PTransform that writes rows with their answers."""

import contextlib
import functools
import gzip
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple, cast

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.transforms.window import GlobalWindows

from beam_vllm._filesystems import create_plain, is_local
from beam_vllm._tables import ANSWER_COLUMNS
from beam_vllm._types import ConfigError
from beam_vllm.io import _write_formats as formats
from beam_vllm.io._destination import Destination
from beam_vllm.io._entry import Entry
from beam_vllm.io._paths import remove_file, remove_folder
from beam_vllm.io._runs import Run, WriteRuns, chain_runs, merge_runs, writing
from beam_vllm.io._stats import Column, Stats
from beam_vllm.io._write_parquet import write_parquet

_WRITERS: dict[str, Callable[..., None]] = {
    "jsonl": formats.write_jsonl,
    "json": formats.write_json,
    "text": formats.write_text,
    "batch": formats.write_batch,
}


class WriteRows(beam.PTransform):
    """Writes rows with their answers, and the failed ones to a file beside them.

    Apply it to one PCollection or a tuple of several. They may hold results, `Failure`s and plain
    dicts. Only rows from `ReadRows` know their place, so only they come out in input order.
    An old file is replaced only when the new one is complete. The output is one dict: `files`,
    `failed_file`, `answered`, `failed` (a count for each kind), `first_failure`, `cut_off`,
    `prompt_tokens` and `completion_tokens`.

    Args:
        path: A file on any Beam filesystem, ending in .jsonl, .json, .csv, .tsv, .parquet or .txt,
            and then perhaps .gz.
        num_shards: Write this many files in parallel, in no order.
        output_format: Overrides the extension. `batch` is OpenAI's batch output, by `custom_id`.
        column_types: For Parquet, the pyarrow types of your columns. Others are typed from all of
            their values.
        guard_formulas: In CSV and TSV, put a `'` before text that a spreadsheet would run.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        num_shards: int = 1,
        output_format: str | None = None,
        column_types: Mapping[str, Any] | None = None,
        guard_formulas: bool = True,
    ) -> None:
        super().__init__()
        self._destination = Destination.of(os.fspath(path), output_format, num_shards)
        found = self._destination.format
        if found == "parquet":
            self._write: Callable[..., None] = functools.partial(
                write_parquet, declared=dict(column_types or {})
            )
        elif delimiter := self._destination.delimiter:
            self._write = functools.partial(
                formats.write_csv, delimiter=delimiter, guard_formulas=guard_formulas
            )
        else:
            self._write = _WRITERS[found]

    def _check(self, stats: Stats) -> None:
        """May raise, before any file is replaced."""

    def _summary(self, stats: Stats) -> dict[str, Any]:
        failed_file = self._destination.failed_path if stats.failures else None
        return {
            "files": self._destination.shard_paths,
            "failed_file": failed_file,
            **stats.summary(),
        }

    def expand(self, inputs: Any) -> beam.PCollection:
        inputs = [inputs] if isinstance(inputs, beam.PCollection) else list(inputs)
        if not all(collection.is_bounded for collection in inputs):
            raise ConfigError(
                "WriteRows writes a file once all rows are there, so its input must be bounded. "
                "For a stream, use apache_beam.io.fileio.WriteToFiles."
            )
        destination = self._destination
        job = _Job(destination, self._write, self._check, self._summary)
        write_runs = WriteRuns(job.folder, destination.num_shards, destination.format == "batch")
        # Flattening the rows themselves would make a local runner hold them all.
        runs = [
            collection
            | f"OneWindow{number}" >> beam.WindowInto(GlobalWindows())
            | f"WriteRuns{number}" >> beam.ParDo(write_runs).with_output_types(Any)
            for number, collection in enumerate(inputs)
        ]
        no_runs = beam.Create([([], Stats())]).with_output_types(Any)
        nothing = inputs[0].pipeline | "EvenIfEmpty" >> no_runs
        return (
            (*runs, nothing)
            | "AllRuns" >> beam.Flatten()
            | "KeyRuns" >> beam.Map(_under_one_key)
            | "GatherRuns" >> beam.GroupByKey()
            | "Plan" >> beam.FlatMap(job.plan)
            | "Spread" >> beam.GroupByKey()
            | "WriteFiles" >> beam.FlatMap(job.write)
            | "KeyFiles" >> beam.Map(_under_one_key)
            | "GatherFiles" >> beam.GroupByKey()
            | "Commit" >> beam.Map(job.commit)
        )


def _under_one_key(value: Any) -> tuple[int, Any]:
    return 0, value


class _Task(NamedTuple):
    path: str
    runs: list[Run]
    stats: Stats


class _Job:
    """The steps after the runs are written. A runner may repeat any of them."""

    def __init__(
        self,
        destination: Destination,
        write: Callable[..., None],
        check: Callable[[Stats], None],
        summary: Callable[[Stats], Any],
    ) -> None:
        self._destination, self._write = destination, write
        self._check, self._summary = check, summary
        self.folder = FileSystems.join(destination.parts_folder, uuid.uuid4().hex)

    def plan(self, gathered: tuple[int, Any]) -> Iterator[tuple[int, Any]]:
        destination, stats = self._destination, Stats()
        runs: dict[int | None, list[Run]] = {None: []}
        for some_runs, some_stats in gathered[1]:
            stats.merge(some_stats)
            for run in some_runs:
                runs.setdefault(run.shard, []).append(run)
        self._check(stats)
        if not stats.totals["answered"]:
            stats.added = {
                name: Column(((0, 0), place), set()) for place, name in enumerate(ANSWER_COLUMNS)
            }
        failures_too = destination.format == "batch" or (
            destination.format == "text" and destination.num_shards == 1
        )
        for shard, path in enumerate(destination.shard_paths):
            failed = runs[None] if failures_too and shard == 0 else []
            yield shard, _Task(path, runs.get(shard, []) + failed, stats)
        if runs[None]:
            yield -1, _Task(destination.failed_path, runs[None], stats)

    def write(self, spread: tuple[int, Any]) -> Iterator[Any]:
        destination = self._destination
        for task in spread[1]:
            is_failed_file = task.path == destination.failed_path
            entries: Iterator[Entry] = (
                merge_runs(task.runs, self.folder)
                if is_failed_file or destination.num_shards == 1
                else chain_runs(task.runs)
            )
            draft = FileSystems.join(self.folder, uuid.uuid4().hex)
            write = formats.write_failures if is_failed_file else self._write
            gzipped = destination.gzipped and not is_failed_file
            with writing(task.path), _create(draft, gzipped) as file:
                write(file, entries, task.stats)
            yield draft, task.path, task.stats

    def commit(self, gathered: tuple[int, Any]) -> Any:
        destination, written = self._destination, list(gathered[1])
        stats: Stats = written[0][2]
        # The failures go first: an output without them would look complete.
        for draft, path, _ in sorted(written, key=lambda file: file[1] != destination.failed_path):
            if FileSystems.exists(draft) or not FileSystems.exists(path):
                with writing(path):
                    _replace(draft, path)
        if not stats.failures:
            remove_file(destination.failed_path)
        remove_folder(destination.parts_folder)
        return self._summary(stats)


def _replace(draft: str, path: str) -> None:
    """A local file keeps its mode, and a link its target."""
    if not is_local(path):
        return FileSystems.rename([draft], [path])
    target = os.path.realpath(path)
    if os.path.exists(target):
        shutil.copymode(target, draft)
    os.replace(draft, target)


@contextlib.contextmanager
def _create(path: str, gzipped: bool) -> Iterator[IO[bytes]]:
    with create_plain(path) as file:
        if gzipped:
            with gzip.GzipFile("", "wb", 6, file) as compressed:
                yield cast(IO[bytes], compressed)
        else:
            yield file
