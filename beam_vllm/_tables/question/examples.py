"""Rows with right answers, and which of them each row's prompt shows."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_vllm._core import (
    LOG,
    ConfigError,
    JobRow,
    Json,
    Row,
    RowFault,
    brief,
    columns_like,
    did_you_mean,
    free_names,
    must_be,
    setting,
)
from beam_vllm._io import ReadSettings
from beam_vllm._tables.question import ngrams
from beam_vllm._tables.question.ngram_index import NgramIndex
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.values.answer_form import AnswerForm, AnswerReader, Path
from beam_vllm._tables.values.given_tables import (
    GivenTable,
    comparable,
    refuse_rows,
    shared_columns,
    tables_in,
    without_leading_zeros,
)
from beam_vllm._tables.values.items import GatheredTable, with_lists_gathered

_REMEMBERED_ROWS = 8192
_GOLD_AFFIX = re.compile(r"(?i)^(gold|right|true|correct)[ _]|[ _](gold|right|true|correct)$")
_NO_ANSWER = object()
_SEVERAL_ANSWERS = (
    "several of its rows have token counts, so they may be the items of several equal rows. Keep "
    "one answer's rows, and empty the counts in a row that you added."
)


class Example(NamedTuple):
    text: str  # What it is compared by.
    prompt: Any
    answer: Any


class Examples:
    """Reads and checks the tables of examples.

    Args:
        input_columns: Those of the job's input, if they are known.
        flags: Those by which the input is read.
        are_shared: Whether the tables serve all of several questions, and so may have none of this
            one's answers.
    """

    def __init__(
        self,
        settings: TableSettings,
        builder: RequestBuilder,
        form: AnswerForm,
        input_columns: Sequence[str],
        flags: ReadSettings | None,
        *,
        are_shared: bool = False,
    ) -> None:
        self._are_shared = are_shared
        self.count, self._builder, self._form = settings.examples_per_row, builder, form
        self._question = settings.name
        self.items: list[Example] = []
        self._identities = np.empty(0, np.int64)
        self._vote_on = None if form.schema else settings.vote_on
        (self._vote_column,) = free_names(["vote"], input_columns, form.answer_column).values()
        named = _names_in(settings.example_answer)
        for source in tables_in(settings.examples, setting("examples")):
            table = GivenTable(*source, builder.fields, named or [*form.names().values()], flags)
            inputs = input_columns or builder.fields
            table = with_lists_gathered(table, form, settings.explode, inputs)
            doubtful = table.doubtful if isinstance(table, GatheredTable) else ()
            refuse_rows(table.name, [f"{place}: {_SEVERAL_ANSWERS}" for place in doubtful])
            items = self._read(table, named, input_columns)
            # A repeated example teaches nothing new, and would take the place of another.
            items = list({(one.text, repr(one.answer)): one for one in items}.values())
            identities = np.fromiter((_identity(one.text) for one in items), np.int64)
            # Where two tables have the same text, the later one wins.
            stay = np.isin(self._identities, identities, invert=True)
            self.items = [*itertools.compress(self.items, stay), *items]
            self._identities = np.concatenate([self._identities[stay], identities])

    def _read(
        self, table: GivenTable, named: Sequence[str], input_columns: Sequence[str]
    ) -> list[Example]:
        if not table.shapes:
            raise ConfigError(f"{table.name} has no rows.")
        form, builder, rows, mark = self._form, self._builder, table.rows(), None
        if named:
            columns = _named_columns(named, table, form.paths)
        elif self._are_shared and not _has_columns_of(form, table):
            return []
        else:
            columns, others = _usual_columns(table, form, builder.fields, input_columns)
            advice = f"Or name the column of right answers with {setting('example_answer')}."
            rows, mark = filter(table.settled(others, advice), rows), table.mark_column(others)
        reader = AnswerReader(form, table, columns, is_exact=mark is not None)
        items, problems, skipped = [], [], 0
        for row in rows:
            try:
                # Among several questions, empty cells are those of one that was not asked.
                is_given = (mark and not self._are_shared) or reader.has_answer(row)
                answer = reader.read(row) if is_given else _NO_ANSWER
                answer = answer if answer is _NO_ANSWER else self._checked(answer, mark)
                if answer is _NO_ANSWER or (mark and self._is_outvoted(answer, row)):
                    skipped += 1
                    continue
                cells = builder.example_cells(row, [*columns.values(), mark or ""])
                text, prompt = builder.likeness_text(cells), builder.example_prompt(cells)
                items.append(Example(text, prompt, answer))
            except (ValueError, RowFault) as error:
                message = getattr(error, "message", str(error))
                message = message.removeprefix(f"{row.file}, line {row.line}: ")
                problems.append(f"{table.place_of(row)}: {message}")
        refuse_rows(table.name, problems)
        if self._are_shared:
            return items
        if not items:
            raise ConfigError(
                f"No row of {table.name} has an answer in {', '.join(columns.values())}."
            )
        if skipped:
            total = skipped + len(items)
            LOG.warning(f"Skipped {skipped:,} of {total:,} examples, which have no answer to show.")
        return items

    def _is_outvoted(self, answer: Any, row: Row) -> bool:
        """Whether a person changed a row's vote, and left the text that led to the wrong one."""
        if not self._vote_on or (vote := row.get(self._vote_column)) is None:
            return False
        with contextlib.suppress(re.error):  # The job names that mistake itself.
            return comparable(re.findall(self._vote_on, answer)[-1:]) != comparable([vote])
        return False

    def _checked(self, answer: Any, mark: str | None) -> Any:
        """Returns an answer that can be shown, or else `_NO_ANSWER`.

        A marked row may have no value where the model must give one. That cannot be shown.
        """
        if not (mark and self._form.has_gaps(answer)):
            return self._form.checked(answer)
        self._form.checked_part(answer)
        with contextlib.suppress(ValueError):
            return _NO_ANSWER if answer is None else self._form.checked(answer)
        return _NO_ANSWER

    def __getstate__(self) -> Json:
        """Leaves out the index, which a worker builds sooner than it would receive it."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_by_")}

    def shown_to(self, item: JobRow) -> list[tuple[Any, str]]:
        """Returns the prompt and the reply of each example that a row is shown."""
        return [(self.items[place].prompt, self._by_place(place)) for place in self.chosen(item)]

    @functools.cached_property
    def _by_place(self) -> Callable[[int], str]:
        """Gives an example's reply, which is worked out when it is first shown."""
        return functools.cache(lambda place: self._form.written(self.items[place].answer))

    def chosen(self, item: JobRow) -> tuple[int, ...]:
        """Returns the places of a row's examples. The most alike is last, next to the row."""
        places = item.state(self._question).examples
        if places is not None:
            return places
        return self._by_text(self._builder.likeness_text(self._builder.row_of(item)))

    def shown_only(self, item: JobRow, places: tuple[int, ...]) -> JobRow:
        """Returns the row, which is now shown the examples at these places."""
        return item.updated(self._question, examples=places)

    def has(self, text: str) -> bool:
        """Whether a row with this text is one of the examples."""
        return _identity(text) in self._identities

    @property
    def are_all_shown(self) -> bool:
        return len(self.items) <= self.count

    def places_for(
        self, text: str, likeness: Callable[[], np.ndarray], near: Callable[[int], Sequence[int]]
    ) -> tuple[int, ...]:
        """Returns the places of the examples for a text, which never include its own answer.

        They are its nearest example and those nearest to that one. So rows with the same nearest
        example begin with the same words, which the engine then reads once.

        Args:
            likeness: Gives each example's likeness to the text.
            near: Gives the examples that are most like the one at a place, by `most_alike`.
        """
        own = np.flatnonzero(self._identities == _identity(text)).tolist()
        if self.are_all_shown or len(own) == len(self.items):  # In one order, for the prefix cache.
            return tuple(place for place in range(len(self.items)) if place not in own)
        scores = likeness()
        scores[own] = -np.inf
        nearest = int(scores.argmax())
        others = [place for place in near(nearest) if place != nearest and place not in own]
        return (*reversed(others[: self.count - 1]), nearest)

    def most_alike(self, scores: np.ndarray) -> list[int]:
        """Returns the places of the highest scores, with one to spare for a row's own example."""
        count = min(self.count + 1, len(scores))
        # Of equally alike examples the earlier ones win, so that a new one changes few prompts.
        best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        return list(best[np.argsort(-scores[best], kind="stable")[:count]].tolist())

    @functools.cached_property
    def _by_text(self) -> Callable[[str], tuple[int, ...]]:
        """A row's request is made more than once, so its choice is remembered."""

        @functools.lru_cache(maxsize=_REMEMBERED_ROWS)
        def near(place: int) -> list[int]:
            return self.most_alike(self._by_ngram.likeness(self.items[place].text))

        @functools.lru_cache(maxsize=_REMEMBERED_ROWS)
        def choose(text: str) -> tuple[int, ...]:
            return self.places_for(text, lambda: self._by_ngram.likeness(text), near)

        return choose

    @functools.cached_property
    def _by_ngram(self) -> NgramIndex:
        return NgramIndex([example.text for example in self.items])


def _identity(text: str) -> int:
    """Returns a hash that a row shares with a copy that has been through a spreadsheet."""
    cells = text.split(RequestBuilder.BETWEEN_CELLS)
    plain = repr([ngrams.plain_text(without_leading_zeros(cell)) for cell in cells])
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest(), signed=True)


def _names_in(given: Any) -> Sequence[str]:
    names = [given] if isinstance(given, str) else given
    is_list = isinstance(names, Sequence) and names and all(isinstance(one, str) for one in names)
    if given is not None and not is_list:
        raise must_be("example_answer", "a column's name, or a list of them", given)
    return names or ()


def _has_columns_of(form: AnswerForm, table: GivenTable) -> bool:
    """Whether a table has an answer's columns under the names that an output gives them."""
    return bool(form.columns_in(table.columns, form.names()))


def _usual_columns(
    table: GivenTable, form: AnswerForm, fields: Sequence[str], input_columns: Sequence[str]
) -> tuple[dict[Path, str], list[str]]:
    """Returns the columns that are named as in the output, and all that cannot be marks or ours."""
    candidates = [name for name in table.columns if not columns_like(name, fields)]
    names = form.names()
    tries = [names, form.names(is_prefixed=False)]
    if table.mark_column([*fields, *names.values()]):
        # Ours gave way to the input's columns. In a pipeline, only the copy itself can show that.
        shown = [name for name in names.values() if columns_like(f"{name}_2", table.columns)]
        tries.insert(0, form.names(input_columns or shown))
    found = next(filter(None, (form.columns_in(candidates, one) for one in tries)), None)
    if not found:
        raise ConfigError(
            f"Say with {setting('example_answer')} which column of {table.name} holds the right "
            f"answers. Its columns are {brief(table.columns)}."
        )
    # The table may itself be the input, so only what stands before the answer is taken for that.
    before = table.columns[: min(map(table.columns.index, found.values()))]
    return found, [*fields, *found.values(), *shared_columns(input_columns, before).values()]


def _named_columns(
    names: Sequence[str], table: GivenTable, fields: Sequence[Path]
) -> dict[Path, str]:
    """Returns the column of each field, or of the whole answer, whose path is empty."""
    paths, columns = {".".join(path): path for path in fields if path}, table.columns
    if len(names) == 1 and not columns_like(names[0], columns):
        names = [name.strip() for name in names[0].split(",")]
    for name in names:
        if len(columns_like(name, columns)) != 1:
            raise ConfigError(
                f"{table.name} has no column {name!r}.{did_you_mean(name, columns)} Its columns "
                f"are {brief(columns)}."
            )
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
