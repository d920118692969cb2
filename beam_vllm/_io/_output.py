"""An output: the names of its files, and the steps that write them."""

import collections
import dataclasses
import functools
import glob
import gzip
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

from beam_vllm._core import (
    ChecksumWriter,
    ConfigError,
    Json,
    Record,
    beside,
    create_plain,
    did_you_mean,
    exists,
    extension,
    is_local,
    list_files,
    must_be,
    remove_file,
    remove_folder,
    replace_file,
)
from beam_vllm._io import _formats
from beam_vllm._io._input import zstd
from beam_vllm._io._parquet import write_parquet
from beam_vllm._io._spool import (
    FAILED,
    STORED,
    Segment,
    Spool,
    chain_segments,
    copy_stored,
    merge_segments,
    new_path,
    writing,
)
from beam_vllm._io._stats import Stats
from beam_vllm._io._xlsx import write_xlsx

FAILED_SUFFIX, CORRECTIONS_SUFFIX = ".failed.jsonl", ".corrections.jsonl"
OUTPUT_FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx", "text", "batch")

_FORMAT_OF_EXTENSION = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
    "xlsx": "xlsx",
    "txt": "text",
}


_WRITERS: dict[str, Callable[..., None]] = {
    "jsonl": _formats.write_jsonl,
    "json": _formats.write_json,
    "text": _formats.write_text,
    "batch": _formats.write_batch,
}


@dataclasses.dataclass(frozen=True)
class Destination:
    path: str
    format: str
    num_shards: int

    @classmethod
    def of(cls, path: str, output_format: str | None = None, num_shards: int = 1) -> "Destination":
        path = os.path.expanduser(path) if is_local(path) else path
        if not os.path.basename(path) or (is_local(path) and os.path.isdir(path)):
            example = os.path.join(path, "answers.jsonl")
            raise ConfigError(f"The output {path} is a folder. Name a file, such as {example}.")
        if num_shards < 1:
            raise must_be("num_shards", "1 or more", num_shards)
        found = output_format or _FORMAT_OF_EXTENSION.get(extension(path))
        if found is None:
            known = [f".{name}" for name in _FORMAT_OF_EXTENSION]
            raise ConfigError(
                f"The name of the output {path} does not tell its format. End it with one of "
                f"{', '.join(known)}.{did_you_mean('.' + extension(path), known)}"
            )
        if found not in OUTPUT_FORMATS:
            raise ConfigError(
                f"output_format is {found!r}; choose from {', '.join(OUTPUT_FORMATS)}."
            )
        destination = cls(path, found, num_shards)
        if re.search(r"(?i)\.(gzip|bz2|xz)$", path) or (
            found in ("parquet", "xlsx") and destination.gzipped
        ):
            raise ConfigError(f"Cannot write {path}: only text formats are compressed, as .gz.")
        return destination

    @property
    def delimiter(self) -> str | None:
        return {"csv": ",", "tsv": "\t"}.get(self.format)

    @property
    def gzipped(self) -> bool:
        return self.path.lower().endswith(".gz")

    @property
    def shard_paths(self) -> list[str]:
        if self.num_shards == 1:
            return [self.path]
        stem, ending = self._stem_and_ending
        return [f"{stem}-{n:05}-of-{self.num_shards:05}{ending}" for n in range(self.num_shards)]

    def existing_shards(self) -> list[str]:
        """Returns the shards that exist, whatever their number was."""
        stem, ending = self._stem_and_ending
        name = f"{glob.escape(os.path.basename(stem))}-?????-of-?????{ending}"
        return list_files(os.path.dirname(stem) or ".", name)

    @property
    def _stem_and_ending(self) -> tuple[str, str]:
        stem = os.path.splitext(self.path[:-3] if self.gzipped else self.path)[0]
        return stem, self.path[len(stem) :]

    @property
    def failed_path(self) -> str:
        # Other extensions are kept, so that a.csv and a.jsonl never share one.
        return self.path.removesuffix(".jsonl") + FAILED_SUFFIX

    @property
    def corrections_path(self) -> str:
        return self._stem_and_ending[0] + CORRECTIONS_SUFFIX

    @property
    def parts_folder(self) -> str:
        # Beside a link's target, as a file cannot be renamed from one disk to another.
        path = os.path.realpath(self.path) if os.path.islink(self.path) else self.path
        return beside(path, f".{os.path.basename(path)}.parts")


class OutputFile(NamedTuple):
    path: str
    segments: list[Segment]
    stats: Stats
    checksum: str = ""  # Known once its draft is written.


class RecordsFile(Protocol):
    """The job's own memory of an output, which is written beside it."""

    path: str

    def line(self, record: Record) -> bytes:
        """Returns a record's line in the file, or nothing."""

    def first_lines(self) -> Iterable[bytes]: ...

    def before_commit(self, checksums: dict[str, str], stats: Stats) -> None:
        """Takes each output file's checksum by its path. It may raise, to keep the old files."""

    def after_commit(self) -> None:
        """Is called once the output's files are in their places."""


@dataclasses.dataclass(frozen=True)
class Writer:
    """Spools records, sorts them into files, writes those and commits them.

    A runner may repeat any of these steps.
    """

    destination: Destination
    column_types: Mapping[str, Any] | None = None
    guard_formulas: bool = True
    all_rows: bool = False  # Failed and unsure rows keep their places in the output.
    expected_rows: int | None = None
    records_file: RecordsFile | None = None
    labels: Mapping[str, Sequence[Any]] | None = None  # What an added column may hold, by its key.

    def spool(self) -> Spool:
        destination, store = self.destination, self.records_file.line if self.records_file else None
        return Spool(destination.parts_folder, destination.num_shards, self._has_all_rows, store)

    @property
    def _has_all_rows(self) -> bool:
        """A batch has a line for each request, and only its place ties a text's line to its row."""
        is_lined_up = self.destination.format == "text" and self.destination.num_shards == 1
        return self.all_rows or is_lined_up or self.destination.format == "batch"

    def finish(self, spool: Spool) -> Stats:
        """Takes all the other steps, for the rows of one spool."""
        spool.flush()
        return self.commit([self.write(file) for file in self.files_for(spool.flushed)])

    def files_for(self, flushed: Iterable[tuple[list[Segment], Stats]]) -> Iterator[OutputFile]:
        destination = self.destination
        has_marks = self.all_rows and destination.format in ("xlsx", "csv", "tsv")
        stats = Stats(all_rows=self.all_rows, has_marks=has_marks)
        segments: dict[int, list[Segment]] = collections.defaultdict(list)
        for some_segments, some_stats in flushed:
            stats.merge(some_stats)
            for segment in some_segments:
                segments[segment.target].append(segment)
        if self.expected_rows not in (None, stats.rows):
            raise ConfigError(
                f"The input had {self.expected_rows:,} rows when it was checked, but "
                f"{stats.rows:,} when it was read, so it changed during the run. The output is "
                "left as it was."
            )
        for shard, path in enumerate(destination.shard_paths):
            yield OutputFile(path, segments[shard], stats)
        if segments[FAILED]:
            yield OutputFile(destination.failed_path, segments[FAILED], stats)
        if self.records_file:
            yield OutputFile(self.records_file.path, segments[STORED], stats)

    def write(self, output: OutputFile) -> tuple[str, OutputFile]:
        """Gives the draft's path."""
        draft = new_path(self.destination.parts_folder)
        with (
            writing(output.path),
            create_plain(draft) as plain,
            io.BufferedWriter(summed := ChecksumWriter(plain)) as file,
        ):
            if self.records_file and output.path == self.records_file.path:
                with zstd.open(file, "wb", level=1) as start:
                    start.writelines(self.records_file.first_lines())
                copy_stored(output.segments, file)
            else:
                self._write_rows(file, output)
        return draft, output._replace(checksum=summed.checksum)

    def _write_rows(self, file: Any, output: OutputFile) -> None:
        destination = self.destination
        is_failed_file = output.path == destination.failed_path
        if is_failed_file or destination.num_shards == 1:
            records = merge_segments(output.segments, destination.parts_folder)
        else:
            records = chain_segments(output.segments)
        if is_failed_file:
            return _formats.write_failures(file, records, output.stats)
        if exploded := output.stats.layout.exploded:
            records = (one for record in records for one in record.for_each_item(exploded))
        with gzip.GzipFile("", "wb", 6, file) if destination.gzipped else nullcontext(file) as file:
            self._format_writer()(file, records, output.stats)

    def commit(self, drafts: Iterable[tuple[str, OutputFile]]) -> Stats:
        shards = self.destination.shard_paths
        # The shards go last: without the failures and the records, they would look complete.
        drafts = sorted(drafts, key=lambda draft: draft[1].path in shards)
        stats = drafts[-1][1].stats
        if self.records_file and exists(drafts[0][0]):
            checksums = {output.path: output.checksum for _, output in drafts}
            del checksums[self.records_file.path]
            self.records_file.before_commit(checksums, stats)
        for draft, output in drafts:
            if exists(draft) or not exists(output.path):
                with writing(output.path):
                    replace_file(draft, output.path)
        if not stats.first_problems:
            remove_file(self.destination.failed_path)
        if self.records_file:
            self.records_file.after_commit()
        remove_folder(self.destination.parts_folder)
        return stats

    def summary(self, stats: Stats) -> Json:
        return self._files(stats) | stats.summary()

    def details(self, stats: Stats) -> Json:
        return self._files(stats) | stats.details() | stats.column_names()

    def _files(self, stats: Stats) -> Json:
        failed_file = self.destination.failed_path if stats.first_problems else None
        return {"files": self.destination.shard_paths, "failed_file": failed_file}

    def _format_writer(self) -> Callable[..., None]:
        if self.destination.format == "parquet":
            return functools.partial(write_parquet, declared=self.column_types or {})
        if self.destination.format == "xlsx":
            return functools.partial(write_xlsx, labels=self.labels or {})
        if delimiter := self.destination.delimiter:
            return functools.partial(
                _formats.write_csv, delimiter=delimiter, guard_formulas=self.guard_formulas
            )
        return _WRITERS[self.destination.format]
