"""Rows with right answers, and which of them each row's prompt shows."""

import collections
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._core import (
    LOG,
    ConfigError,
    Json,
    Row,
    RowFault,
    brief,
    columns_like,
    did_you_mean,
    must_be,
    setting,
)
from beam_vllm._tables import ngrams
from beam_vllm._tables.columns import field_paths
from beam_vllm._tables.given_tables import (
    AnswerReader,
    comparable,
    place_of,
    read_table,
    refuse_rows,
    shared_columns,
)
from beam_vllm._tables.ngram_index import NgramIndex
from beam_vllm._tables.requests import RequestBuilder
from beam_vllm._tables.settings import TableSettings

_REMEMBERED_ROWS = 8192
_GOLD_AFFIX = re.compile(r"(?i)^(gold|right|true|correct)[ _]|[ _](gold|right|true|correct)$")

Path = tuple[str, ...]


class Example(NamedTuple):
    text: str  # What it is compared by.
    prompt: Any
    answer: Any


class Examples:
    """Reads and checks the table.

    Args:
        schema: That of the answers, if they have one.
        reader_for: Takes the column of each field, and gives the reader of the answers.
    """

    def __init__(
        self,
        settings: TableSettings,
        builder: RequestBuilder,
        schema: Json | None,
        reader_for: Callable[[Mapping[Path, str]], AnswerReader],
    ) -> None:
        self.count, self._builder = settings.examples_per_row, builder
        rows = _rereadable(settings.examples, builder.fields)
        shapes = collections.Counter(map(tuple, rows()))  # How many rows have each set of columns.
        columns = list(dict.fromkeys(name for names in shapes for name in names))
        if not (total := shapes.total()):
            raise ConfigError(f"{setting('examples')} has no rows.")
        reader = reader_for(_answer_columns(settings.example_answer, columns, field_paths(schema)))
        self.items: list[Example] = []
        problems = []
        for row in filter(reader.has_answer, rows()):
            question = builder.example_cells(row, reader.columns.values())
            try:
                text, prompt = builder.likeness_text(question), builder.example_prompt(question)
                self.items.append(Example(text, prompt, reader.checked(row)))
            except (ValueError, RowFault) as error:
                message = getattr(error, "message", str(error))
                message = message.removeprefix(f"{row.file}, line {row.line}: ")
                problems.append(f"{place_of(row)}: {message}")
        refuse_rows("examples", problems)
        self._written = reader.written
        if not self.items:
            named = ", ".join(reader.columns.values())
            raise ConfigError(f"No row of {setting('examples')} has an answer in {named}.")
        if skipped := total - len(self.items):
            LOG.warning(f"Skipped {skipped:,} of {total:,} examples, which have no answer.")
        self._identities = np.fromiter((_identity(one.text) for one in self.items), np.int64)

    def __getstate__(self) -> Json:
        """A worker builds the index anew, which is quicker than sending it."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_by_")}

    def shown_to(self, row: Row) -> list[tuple[Any, str]]:
        """Each one's prompt and reply."""
        return [(self.items[place].prompt, self._by_place(place)) for place in self.chosen(row)]

    @functools.cached_property
    def _by_place(self) -> Callable[[int], str]:
        """Gives an example's reply, which is worked out when it is first shown."""
        return functools.cache(lambda place: self._written(self.items[place].answer))

    def chosen(self, row: Row) -> tuple[int, ...]:
        """Their places in the table. The most alike comes last, and so stands next to the row."""
        is_chosen = row.examples is not None
        return row.examples or () if is_chosen else self._by_text(self._builder.likeness_text(row))

    def has(self, text: str) -> bool:
        """Whether a row with this text is one of the examples."""
        return _identity(text) in self._identities

    @property
    def are_all_shown(self) -> bool:
        return len(self.items) <= self.count

    def places_for(self, text: str, likeness: Callable[[], np.ndarray]) -> tuple[int, ...]:
        """`likeness` gives each example's score. A row never sees the answer to its own text."""
        own = np.flatnonzero(self._identities == _identity(text)).tolist()
        if self.are_all_shown:  # In one order, so that the prefix cache holds them.
            return tuple(place for place in range(len(self.items)) if place not in own)
        scores = likeness()
        scores[own] = -np.inf
        least = np.partition(scores, -self.count)[-self.count]
        # Of equally alike examples the earlier ones win, so that a new one changes few prompts.
        best = np.flatnonzero(scores >= least)
        best = best[np.argsort(-scores[best], kind="stable")[: self.count]]
        return tuple(place for place in best[::-1].tolist() if place not in own)

    @functools.cached_property
    def _by_text(self) -> Callable[[str], tuple[int, ...]]:
        """A row's request is made more than once, so its choice is remembered."""

        @functools.lru_cache(maxsize=_REMEMBERED_ROWS)
        def choose(text: str) -> tuple[int, ...]:
            return self.places_for(text, lambda: self._by_ngram.likeness(text))

        return choose

    @functools.cached_property
    def _by_ngram(self) -> NgramIndex:
        return NgramIndex([example.text for example in self.items])


def _rereadable(table: Any, fields: Sequence[str]) -> Callable[[], Iterable[Row]]:
    """Gives the table's rows at each call. A file is read again, as its rows take much memory."""
    read = functools.partial(read_table, table, "examples", fields)
    return read if isinstance(table, str | os.PathLike) else list(read()).copy


def _identity(text: str) -> int:
    """A hash that a row shares with its copy in a table that has been through a spreadsheet."""
    cells = text.split(RequestBuilder.BETWEEN_CELLS)
    plain = repr([ngrams.plain_text(comparable(cell)) for cell in cells])
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest(), signed=True)


def _answer_columns(given: Any, columns: list[str], fields: Sequence[Path]) -> dict[Path, str]:
    """The column of each field, or of the whole answer, whose path is empty."""
    paths = {".".join(path): path for path in fields if path}
    listing = f"Its columns are {brief(columns)}."
    if given is None:
        found = shared_columns(paths or ["answer"], columns)
        # In an output of ours, those columns hold the model's answers, which may be wrong.
        if not found or any(name.endswith("prompt_tokens") for name in columns):
            raise ConfigError(
                f"Say with {setting('example_answer')} which column of {setting('examples')} "
                f"holds the right answers. {listing}"
            )
        return {paths.get(name, ()): column for name, column in found.items()}
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, Sequence) and names and all(isinstance(one, str) for one in names)):
        raise must_be("example_answer", "a column's name, or a list of them", given)
    if len(names) == 1 and not columns_like(names[0], columns):
        names = [name.strip() for name in names[0].split(",")]
    for name in names:
        if len(columns_like(name, columns)) != 1:
            advice = did_you_mean(name, columns)
            raise ConfigError(f"{setting('examples')} has no column {name!r}.{advice} {listing}")
    own = [columns_like(name, columns)[0] for name in names]
    named = [
        columns_like(name, paths) or columns_like(_GOLD_AFFIX.sub("", name), paths) for name in own
    ]
    if all(named):
        by_path = {paths[found[0]]: name for found, name in zip(named, own, strict=True)}
        return {path: by_path[path] for path in paths.values() if path in by_path}
    if len(own) == len(paths) and not any(named):
        return dict(zip(paths.values(), own, strict=True))
    if len(own) > 1:
        raise ConfigError(
            f"{setting('example_answer')} must be one column, or the schema's fields: "
            f"{', '.join(paths) or 'it has none'}. A field's column may be named as gold_FIELD."
        )
    return {(): own[0]}
