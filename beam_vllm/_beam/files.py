"""The transforms that read and write rows."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_vllm._beam.compat import REPEATABLE, is_local_runner
from beam_vllm._beam.upstream import check_failures_after
from beam_vllm._core import (
    ConfigError,
    Failure,
    Row,
    Setting,
    Spelling,
    as_python,
    errors_spelled,
    find_files,
    setting,
    spelled,
)
from beam_vllm._io import (
    Destination,
    ReadSettings,
    Stats,
    Writer,
    read_files,
    read_range,
    settings_for,
    split_file,
    with_rows,
)
from beam_vllm._tables.question.columns import to_record

_LOCAL_GROUPS = 32  # Of files. Within one, documents are converted side by side.
_Path = str | os.PathLike[str]


class ReadRows(beam.PTransform):
    """Reads text, CSV, TSV, JSON Lines, JSON, Parquet, workbooks, documents, or their pages.

    Unpacks to `rows, failures`. Each row is a `Row`. Each malformed line is a `Failure` that names
    its file and line. On a cluster, even the rows of one file are spread over the workers.

    Example:
        rows, unreadable = pipeline | ReadRows("reviews.csv")

    Args:
        files: A path, folder or glob on any Beam filesystem, or several. May be compressed.
        columns: Columns that you will use. They show a header below a title, or rows under a key.
        limit: Read only this many rows, from the start.
        input_format: text, csv, tsv, jsonl, json, parquet, workbook, document or pages; by default,
            as the file's name shows. A document is one row, with `path` and `text`. With pages,
            each page of a PDF or an image file is one, with `page` and `image` too.
        encoding: That of text with no byte-order mark. By default, UTF-8.
        delimiter: By default a comma, semicolon, tab or bar, as the file shows.
        header_line: The line of a table's header. With 0, columns are `column_1`, `column_2`, ...
        quoting: `standard` if quotes enclose a table's cells, `backslash` if a backslash escapes
            them within cells, or `none` if they are plain text.
        sheet: The name of a workbook's sheet, or its number from 1. By default, the only table.
        page_size: The longer side of a page's image, in pixels: 1536 by default.
        keep_scans: Give a document with scanned pages, or a photo, a row instead of a failure.
            Its `text` has a mark for each such page, which `AddAnswers(ocr_model=...)` reads.
    """

    @staticmethod
    def spelling(setting: Setting) -> str:
        """Returns a setting's name for errors and failures."""
        keyword = as_python(setting) if setting.shown else f"{setting.name}="
        if setting.name == "ocr_model":
            keyword = "keep_scans=True here and ocr_model= in AddAnswers"
        return f"{keyword} (--{setting.name} in the command)"

    def __init__(
        self,
        files: _Path | Sequence[_Path],
        *,
        columns: Sequence[str] = (),
        limit: int | None = None,
        input_format: str | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        header_line: int | None = None,
        quoting: str | None = None,
        sheet: str | int | None = None,
        page_size: int | None = None,
        keep_scans: bool = False,
    ) -> None:
        super().__init__()
        patterns = [files] if isinstance(files, str | os.PathLike) else files
        if not patterns:
            raise ConfigError("ReadRows was given no files.")
        if limit is not None and limit < 1:
            raise ConfigError(f"{setting('limit', given=limit)} is {limit}; it must be 1 or more.")
        self._patterns = [os.fspath(pattern) for pattern in patterns]
        self._limit = limit
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        self._settings = ReadSettings(
            input_format,
            encoding,
            delimiter,
            header_line,
            names,
            quoting,
            sheet,
            page_size,
            keep_scans,
        )

    def annotations(self) -> dict[str, Any]:
        return {**super().annotations(), REPEATABLE: "true"}

    def expand(self, begin: Any) -> Any:  # Beam warns about a tuple in a type hint.
        paths = with_rows(find_files(self._patterns), self._settings)
        files, settings = list(enumerate(paths)), settings_for(paths, self._settings)
        is_local = is_local_runner(begin.pipeline)
        if is_local or self._limit:
            # A limit counts across files, so one worker then reads them all.
            size = len(files) if self._limit else math.ceil(len(files) / _LOCAL_GROUPS)
            groups = [files[start : start + size] for start in range(0, len(files), size)]
            read = beam.FlatMap(_read_group, settings, self._limit, self.spelling)
            items = begin | "Files" >> beam.Create(groups) | "Read" >> read.with_output_types(Any)
            if not is_local:  # A local runner would hold the shuffle in memory.
                items = items | "Spread" >> beam.Reshuffle()
        else:
            items = self._read_in_parts(begin | "Files" >> beam.Create(files), settings)
        # Filters, because the Dask runner ignores output tags.
        return (
            items | "Rows" >> beam.Filter(_is_row),
            items | "Failures" >> beam.Filter(_is_failure),
        )

    def _read_in_parts(self, files: beam.PCollection, settings: ReadSettings) -> beam.PCollection:
        def step(function: Any, *arguments: Any) -> beam.PTransform:
            return beam.FlatMap(function, settings, self.spelling, *arguments).with_output_types(
                Any
            )

        parts = files | "Split" >> step(_split) | "SpreadParts" >> beam.Reshuffle()
        small = parts | "ReadSmall" >> step(_read_range, True)
        large = parts | "ReadLarge" >> step(_read_range, False) | "Spread" >> beam.Reshuffle()
        return (small, large) | beam.Flatten()


def _read_group(
    files: Any, settings: ReadSettings, limit: int | None, spelling: Spelling
) -> Iterator[Any]:
    return _spelled(itertools.islice(read_files(files, settings), limit), spelling)


def _split(file: Any, settings: ReadSettings, spelling: Spelling) -> Iterator[Any]:
    number, path = file
    with errors_spelled(spelling):
        yield from split_file(path, settings, number)


def _read_range(
    span: Any, settings: ReadSettings, spelling: Spelling, small: bool
) -> Iterator[Any]:
    return _spelled(read_range(span, settings) if span.is_small == small else iter(()), spelling)


def _spelled(items: Iterator[Row | Failure], spelling: Spelling) -> Iterator[Row | Failure]:
    with errors_spelled(spelling):
        for item in items:
            yield spelled(item, spelling)


def _is_row(item: Any) -> bool:
    return isinstance(item, Row)


def _is_failure(item: Any) -> bool:
    return isinstance(item, Failure)


class WriteRows(beam.PTransform):
    """Writes rows with their answers, and the failed ones to a file beside them.

    Apply it to one PCollection or a tuple of several. They may hold results, `Failure`s and plain
    dicts. Only rows from `ReadRows` know their place, so only they come out in input order.
    An old file is replaced only when the new one is complete. The output is one dict: `files`,
    `failed_file`, `answered`, `failed` (a count for each kind), `first_failure`, `cut_off`,
    `prompt_tokens` and `completion_tokens`.

    Example:
        (answered, failures) | WriteRows("rated.parquet")

    Args:
        path: A file on any Beam filesystem, ending in .jsonl, .json, .csv, .tsv, .parquet, .xlsx
            or .txt, and then perhaps .gz.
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
        destination = Destination.of(os.fspath(path), output_format, num_shards)
        self._writer = Writer(destination, column_types, guard_formulas)

    def expand(self, inputs: Any) -> beam.PCollection:
        inputs = [inputs] if isinstance(inputs, beam.PCollection) else list(inputs)
        written = write_files(inputs, self._writer)
        check_failures_after(written, inputs)
        return written | "Summary" >> beam.Map(self._writer.summary)


def _under_one_key(value: Any) -> tuple[int, Any]:
    return 0, value


def write_files(inputs: Sequence[beam.PCollection], writer: Writer) -> beam.PCollection:
    """Gives the rows' `Stats`, once the files are in place."""
    if not all(collection.is_bounded for collection in inputs):
        raise ConfigError(
            "WriteRows writes a file once all rows are there, so its input must be bounded. "
            "For a stream, use apache_beam.io.fileio.WriteToFiles."
        )
    # Flattening the rows themselves would make a local runner hold them all.
    segments = [
        collection
        | f"OneWindow{number}" >> beam.WindowInto(GlobalWindows())
        | f"WriteSegments{number}" >> beam.ParDo(_SpoolFn(writer)).with_output_types(Any)
        for number, collection in enumerate(inputs)
    ]
    no_segments = beam.Create([([], Stats())]).with_output_types(Any)
    return (
        (*segments, inputs[0].pipeline | "EvenIfEmpty" >> no_segments)
        | "AllSegments" >> beam.Flatten()
        | "KeySegments" >> beam.Map(_under_one_key)
        | "GatherSegments" >> beam.GroupByKey()
        | "SortIntoFiles"
        >> beam.FlatMapTuple(
            lambda _, flushed: enumerate(writer.files_for(flushed))
        ).with_output_types(tuple[int, Any])
        | "Spread" >> beam.GroupByKey()
        | "WriteFiles" >> beam.FlatMapTuple(lambda _, files: map(writer.write, files))
        | "KeyFiles" >> beam.Map(_under_one_key)
        | "GatherFiles" >> beam.GroupByKey()
        | "Commit" >> beam.MapTuple(lambda _, drafts: writer.commit(drafts))
    )


class _SpoolFn(beam.DoFn):
    def __init__(self, writer: Writer) -> None:
        self._writer, self._keep_reply = writer, writer.destination.format == "batch"

    def start_bundle(self) -> None:
        self._spool = self._writer.spool()

    def process(self, element: Any) -> None:
        self._spool.add(to_record(element, keep_reply=self._keep_reply))

    def finish_bundle(self) -> Iterator[Any]:
        self._spool.flush()
        yield from map(GlobalWindows.windowed_value, self._spool.flushed)
