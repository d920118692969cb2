"""A table that `evaluate` reads: which columns are the model's, and its cells as hashes."""

import array
import collections
import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from beam_vllm._core import (
    FIELD,
    ConfigError,
    Failure,
    InputError,
    Json,
    Row,
    cell_text,
    columns_like,
    did_you_mean,
    exists,
    free_names,
    is_answer_key,
    question_key,
    setting,
    split_key,
)
from beam_vllm._evaluate.equality import EMPTY_LIST, Equality, type_of
from beam_vllm._io import Destination
from beam_vllm._io._json import read_json
from beam_vllm._tables.memory.job_record import (
    RECORD_SUFFIX,
    RECORDS_SUFFIX,
    JobRecord,
    hidden_beside,
)
from beam_vllm._tables.memory.records import Records, row_digest
from beam_vllm._tables.question.columns import CORRECTIONS
from beam_vllm._tables.values.cells import look_up
from beam_vllm._tables.values.frames import ABOUT_THE_JOB
from beam_vllm._tables.values.given_tables import GivenTable, comparable, refuse_rows
from beam_vllm._tables.values.typed_values import ColumnSurvey, ValueType

EMPTY, NO_ITEMS = hash(""), hash(EMPTY_LIST)
_MOST_SPELLINGS = 10_000
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_TOKENS = re.compile(r"(?:(.+)_)?prompt_tokens(_\d+)?")
_OURS = re.compile(
    r"(.+_)?(confidence|probabilities|scores|label_share|(prompt|completion)_tokens|finish_reason"
    r"|reasoning|vote|confirmed|answered_by|error|error_kind|source_file|source_line|raw)(_\d+)?$"
)


class Values:
    """One column under one rule of equality: a hash for each row, and for each item of a list."""

    def __init__(self, rule: Equality) -> None:
        self.rule, self._hashes = rule, array.array("q")
        self._items, self._item_rows = array.array("q"), array.array("i")
        self.spellings: dict[int, str] = {}
        self._of_text = functools.lru_cache(maxsize=1024)(self._of_cell)

    def _of_cell(self, cell: Any) -> tuple[int, list[int]]:
        rule, value = self.rule, self.rule.value(cell)
        items = value if rule.type.is_list and isinstance(value, list) else ()
        own = [self._spelled(rule.text(item), item) for item in items]
        return self._spelled(rule.text(value), value if rule.type.labels else cell), own

    def _spelled(self, text: str, cell: Any) -> int:
        if (code := hash(text)) not in self.spellings and len(self.spellings) < _MOST_SPELLINGS:
            self.spellings[code] = cell_text(cell).strip()[:200]
        return code

    def add(self, cell: Any) -> None:
        """Raises ValueError for gold that cannot be read."""
        code, items = self._of_text(cell) if type(cell) is str else self._of_cell(cell)
        if items:
            self._items.extend(items)
            self._item_rows.extend([len(self._hashes)] * len(items))
        self._hashes.append(code)

    def at(self, places: np.ndarray) -> np.ndarray:
        """A place of -1 has no value."""
        return np.append(self._hashes, EMPTY)[places]

    def items_at(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The items of those rows' lists, and for each its row's index within `places`."""
        rows = np.asarray(self._item_rows)
        starts = np.searchsorted(rows, places)
        counts = np.searchsorted(rows, places, "right") - starts
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        owners = np.repeat(np.arange(len(places)), counts)
        return np.asarray(self._items)[starts[owners] + within], owners


class AnsweredTable:
    """A file with its failed rows, or rows in memory. It is read anew for each pass.

    Attributes:
        record: That of the job which made it. It is empty for a table that was made elsewhere.
        shapes: How many rows have each set of columns.
        is_marked: Whether only its marked rows have gold. See `keep_settled`.
        has_blank_gold: Whether a row with no gold is known to have no value, and so counts.
    """

    def __init__(self, source: Any, name: str, gold_columns: Sequence[str] = ()) -> None:
        """For a table of gold, `gold_columns` has the names that its gold may be under."""
        self.given = GivenTable(source, name, one_of=gold_columns)
        self._is_gold = bool(gold_columns)
        self.name, self.files, self.shapes = self.given.name, self.given.files, self.given.shapes
        self._failed_files: list[str] = []
        self._is_settled: Callable[[Row], bool] = lambda _: True
        self._golds: Sequence[str] = ()
        self.is_marked = self.has_blank_gold = False
        self.record = self._record(source)
        in_table = {name for shape in self.shapes for name in shape}
        has_all_rows = any(name.endswith("error_kind") for name in in_table)
        if not (has_all_rows and ("error_kind" in self.record.columns or not self.record.columns)):
            paths = (Destination.of(path, "jsonl").failed_path for path in self._outputs())
            self._failed_files = [path for path in paths if exists(path)]
        failed = collections.Counter(tuple(row) for row in self._failed_rows())
        self.shapes, self.rows_in_failed_file = self.shapes + failed, failed.total()
        # A failed row lacks columns, so the answered ones decide the order.
        ordered = sorted(self.shapes, key=lambda shape: "error_kind" in shape)
        self.columns = list(dict.fromkeys(itertools.chain(*ordered)))
        self.size, self._has_only_failures = self.shapes.total(), bool(self.files) and not in_table
        if not self.size:
            raise ConfigError(f"There are no rows in {self.name}.")
        self.values: dict[str, Values] = {}
        self.numbers: dict[str, np.ndarray] = {}
        self._keys: dict[str, np.ndarray] = {}
        self.is_corrected = np.zeros(0, bool)  # The rows that have only a person's answer.
        self.has_mark = np.zeros(0, bool)

    def check_is_whole(self) -> None:
        """Raises if rows of its job are missing."""
        if self.size < self.record.rows:
            raise ConfigError(
                f"The job that made {self.name} had {self.record.rows:,} rows, and only "
                f"{self.size:,} are left, so a score would leave out failures. Put its failed file "
                "back beside it, or write it again with --all_rows."
            )

    def keep_settled(self, golds: Sequence[str], inputs: Sequence[str], advice: str) -> None:
        """Empties the gold of the rows that a person has not settled."""
        self._is_settled, self._golds = self.given.settled([*inputs, *golds], advice), golds
        self.is_marked = self.given.mark_column([*inputs, *golds]) is not None
        self.has_blank_gold = self.is_marked

    def is_settled(self, row: Row) -> bool:
        return self._is_settled(row)

    def with_rows(self, rows: list[Row], key: str) -> "AnsweredTable":
        """Returns a copy with these rows in place of its own, and `key` as one more input."""
        table = copy.copy(self)
        table.given = copy.copy(self.given)
        table.given.rows = lambda: (row.with_cells(row) for row in rows)  # type: ignore[method-assign]
        table.columns, table.size = [*self.columns, key], len(rows)
        table.record = replace(self.record, input_columns=[*self.record.input_columns, key])
        vars(table).update(_failed_files=[], _is_settled=bool, _replaced_answers={})
        table.rows_in_failed_file, table.has_blank_gold = 0, self._is_gold
        return table

    def _outputs(self) -> list[str]:
        """The paths that its files were written to. A single shard stands for itself."""
        whole = (_SHARD.sub("", path) if self.files[1:] else path for path in self.files)
        return list(dict.fromkeys(whole))

    def _record(self, source: Any) -> JobRecord:
        record = JobRecord(**getattr(source, "attrs", {}).get(ABOUT_THE_JOB, {}))
        if len(outputs := self._outputs()) == 1:
            record = JobRecord.read(hidden_beside(outputs[0], RECORD_SUFFIX))
        names = [name for key, name in record.columns.items() if is_answer_key(key)]
        is_this_table = not self.shapes or any({*names} & {*shape} for shape in self.shapes)
        return record if is_this_table else JobRecord()

    def rows(self) -> Iterator[Row]:
        """Gives the rows. A corrected one has the model's own answer, if the job kept that."""
        own = {key: iter(lines) for key, lines in self._replaced_answers.items()}
        columns, sample = self.record.columns, self.record.columns.get("sample", "")
        sources = {
            split_key(key)[0]: name for key, name in columns.items() if key.endswith("answered_by")
        }
        for row in itertools.chain(self.given.rows(), self._failed_rows()):
            if self.is_marked and not self._is_settled(row):
                row.update(dict.fromkeys(self._golds))
            for question, source in sources.items() if own else ():
                if dict.get(row, source) == CORRECTIONS:
                    cells = {name: dict.get(row, name) for name in self.record.input_columns}
                    lines = own.get((question, row_digest(cells, dict.get(row, sample))), iter(()))
                    if line := next(lines, None):
                        row.update(self._cells_of(line, question))
            yield row

    @functools.cached_property
    def _replaced_answers(self) -> dict[tuple[str, str], list[Json]]:
        """The lines of the job's records that a person has replaced, by question and row."""
        found = collections.defaultdict(list)
        path = hidden_beside(self._outputs()[0], RECORDS_SUFFIX) if self.files else ""
        # The model's items cannot be put into the rows of a person's items.
        if self.record.corrected and not (self._is_gold or self.record.exploded) and exists(path):
            records = Records(path)
            lines = (line for line in records.lines() if "corrected" in line)
            for line in sorted(lines, key=lambda line: line["at"]):
                found[records.runs[line["run"]].question, line["corrected"]].append(line)
        return found

    def _cells_of(self, line: Json, question: str) -> Json:
        """Returns the cells that the output would have had for a line of the job's records."""
        answer = line["answer"] | {"answered_by": line["by"]}
        fields = Row(whole if isinstance(whole := answer.get("answer"), dict) else {})
        columns = ((*split_key(key), name) for key, name in self.record.columns.items())
        return {
            name: look_up(fields, key.removeprefix(FIELD))
            if key.startswith(FIELD)
            else answer.get(key)
            for owner, key, name in columns
            if owner == question and key != "sample"
        }

    def _failed_rows(self) -> Iterator[Row]:
        """Gives the rows of the failed file, which has a list's items all on one line."""
        columns = self.item_columns()
        for path in self._failed_files:  # `read_file` would drop our columns, as from an input.
            for row in self._checked(read_json(path, "utf-8")):
                lists = {name: row[name] or [None] for name in columns if name in row}
                tokens = dict.fromkeys(filter(None, [self.record.columns.get("prompt_tokens")]))
                for place, item in enumerate(zip(*lists.values(), strict=True) if lists else [()]):
                    cells = dict(zip(lists, item, strict=True)) | (tokens if place else {})
                    yield row.with_cells(row | cells) if cells else row

    def item_columns(self) -> list[str]:
        """The columns of a list's items, if the table has a row for each item."""
        return [
            self.record.columns[key] for key in self.record.exploded if key in self.record.columns
        ]

    def question_of(self, column: str) -> str:
        """Which of several questions a column answers, or "" if the job had only one."""
        keys = (key for key, name in self.record.columns.items() if name == column)
        return split_key(next(keys, ""))[0]

    def _checked(self, items: Iterator[Any]) -> Iterator[Row]:
        for item in items:
            if isinstance(item, Failure):
                raise InputError(f"Cannot evaluate {self.name}. {item.message}")
            yield item

    def column(self, name: str, keyword: str) -> str:
        if len(found := columns_like(name, self.columns)) == 1:
            return found[0]
        if keyword == "answer" and self._has_only_failures:
            raise ConfigError(f"Every row of {self.name} failed, and none has a column {name!r}.")
        raise ConfigError(
            f"There is no column {name!r} in {self.name}.{did_you_mean(name, self.columns)} "
            f"Set {setting(keyword)} to one of {', '.join(self.columns[:40])}."
        )

    def fields(self) -> dict[str, str]:
        """The columns of the model's answer, by their fields' names, as the record has them."""
        columns, fields = self.record.columns, {}
        for key in filter(is_answer_key, columns):
            question = split_key(key)[0]
            vote = question_key(question, "vote") if question else "vote"
            # A vote's column has the part of the text that was voted on.
            fields[free_names([key], ())[key]] = columns.get(vote, columns[key])
        return fields

    def item_fields(self) -> dict[str, str]:
        """The names of the items' fields, by what they are called without their list's."""
        own = (field for field, name in self.fields().items() if name in self.item_columns())
        return {field.rpartition(".")[2]: field for field in own}

    def answer_column(self, name: str | None, gold: str | None, golds: Sequence[str]) -> str:
        """The model's column for `name`, or else for the gold column `gold`, or else its only one.

        `golds` are this table's gold columns. Ours gives way to one of those, and is then `NAME_2`.
        """
        fields = self.fields()
        if name is None and gold and not golds and columns_like(gold, fields.values()):
            name = gold  # In a copy of this output, the gold is in the model's own column.
        if name is None or not columns_like(name, self.record.columns.values()):
            wanted = name or re.sub(r"(?i)^gold[ _]|[ _]gold$", "", gold or "answer")
            usual = [self.record.voted.removeprefix(FIELD)] if self.record.voted else []
            usual = [*fields] if len(fields) == 1 else usual
            items = self.item_fields()
            short = [items[one] for one in columns_like(wanted, items)]
            if found := columns_like(wanted, fields) or short or usual * (not name):
                return self.column(fields[found[0]], "answer")
        if name is None:
            name = self._unnamed_answer(gold, golds)
        if (found_name := self.column(name, "answer")) not in golds:
            return found_name
        for other in self._numbered(found_name):
            if other not in golds:
                return other
        raise ConfigError(
            f"{found_name!r} is the gold in {self.name}. Set {setting('answer')} to the column of "
            f"the model's answers, one of {', '.join(self.columns[:40])}."
        )

    def _unnamed_answer(self, gold: str | None, golds: Sequence[str]) -> str:
        """With no record, each job's answer is known by the token counts that follow it."""
        candidates = [*self.fields().values()]
        for place, column in enumerate(() if candidates else self.columns):
            if tokens := _TOKENS.fullmatch(column):
                before = set(self.columns[:place])
                names = [tokens[1] or "answer", f"{tokens[1]}_vote" if tokens[1] else "vote"]
                ours = [one for name in names for one in self._numbered(name) if one in before]
                candidates += sorted(ours, key=self.columns.index)[-1:]
        candidates = candidates or [one for one in self._numbered("answer") if one not in golds]
        if len(candidates := list(dict.fromkeys(candidates))) > 1:
            raise ConfigError(
                f"The model's answers in {self.name} could be in {' or '.join(candidates)}. Say "
                f"which with {setting('answer')}."
            )
        if not candidates and gold and set(self._numbered(gold)) - set(golds):
            return gold
        return candidates[0] if candidates else "answer"

    def _numbered(self, name: str) -> list[str]:
        return [one for one in self.columns if re.fullmatch(rf"{re.escape(name)}(_\d+)?", one)]

    def beside(self, answer: str, name: str, *, whole_row: bool = False) -> str | None:
        """The column, such as `confidence`, that came with an answer: its own, or its row's."""
        if field := next((key for key, own in self.fields().items() if own == answer), None):
            question = self.question_of(answer)
            field = field.removeprefix(f"{question}_" if question else "")
            keys = [name, FIELD + name] if whole_row else [f"{field}_{name}", name, FIELD + name]
            if question and not whole_row:
                keys = [*(question_key(question, key) for key in keys), name]
            names = (self.record.columns.get(key) for key in keys)
            return next((one for one in names if one in self.columns), None)
        stems = ["", *itertools.accumulate(f"{word}_" for word in answer.split("_"))]
        stems = stems if whole_row else stems[::-1]
        found = (one for stem in stems for one in self._numbered(stem + name))
        return next((one for one in found if one not in self.inputs([answer])), None)

    def inputs(self, answers: Sequence[str]) -> list[str]:
        """The job's input columns. With no record, they are those before the model's."""
        if self.record.input_columns:
            own = self.record.input_columns
            return [name for name in own if name in self.columns and name not in answers]
        fields = [one for one in self.columns if f"{one}_confidence" in self.columns]
        ours = [*answers, *(one for one in self.fields().values() if one in self.columns)]
        first = min(map(self.columns.index, ours))
        if vote := re.fullmatch(r"(?:(.+)_)?vote(_\d+)?", self.columns[first]):
            texts = map(self.columns.index, self._numbered(vote[1] or "answer"))
            first = max((place for place in texts if place < first), default=first)
        while first and self.columns[first - 1] in fields:
            first -= 1
        before = self.columns[:first]
        if before and any(map(_TOKENS.fullmatch, self.columns[first:])):
            return before
        return [one for one in before or self.columns if not (one in answers or _OURS.match(one))]

    def type_for(self, answer: str) -> ValueType | None:
        """Returns the type that the job gave a column, with its labels, if that is known."""
        key = next((key for key, name in self.record.columns.items() if name == answer), "")
        if not (arrow_type := self.record.types.get(key)):
            return None
        type_ = type_of(arrow_type)._replace(labels=self.record.labels.get(key, ()))
        is_free_text = not split_key(key)[1].startswith(FIELD) and type_ == ValueType("text")
        return None if is_free_text else type_

    def survey(self, names: Sequence[str]) -> dict[str, ColumnSurvey]:
        """Returns what the cells of these columns show of how each is written."""
        found = {
            name: ColumnSurvey(has_semicolons=self.given.has_semicolons, is_copy=self.is_marked)
            for name in names
        }
        # Rows with no mark have been through the same spreadsheet, so they count here.
        for row in self.given.rows() if self.is_marked else self.rows():
            for name, survey in found.items():
                survey.add(dict.get(row, name))
        return found

    def load(
        self,
        rules: Mapping[str, Equality],
        keys: Sequence[str],
        numbers: Sequence[str],
        answered_by: Collection[str | None] = (),
    ) -> None:
        """Reads the columns that are compared, those that tell rows apart, and plain numbers."""
        self.values = {name: Values(rule) for name, rule in rules.items()}
        hashes = {name: array.array("q") for name in keys}
        floats = {name: array.array("d") for name in numbers}
        corrected, marks, problems = bytearray(), bytearray(), []
        for row in self.rows():
            for name, values in self.values.items():
                try:
                    values.add(dict.get(row, name))
                except ValueError as error:
                    problems.append(f"{self.given.place_of(row)}, {name}: {error}")
            for name, column in hashes.items():
                column.append(hash(comparable(dict.get(row, name))))
            for name, figures in floats.items():
                figures.append(_number(dict.get(row, name)))
            corrected.append(any(dict.get(row, one or "") == CORRECTIONS for one in answered_by))
            marks.append(self.has_blank_gold and self._is_settled(row))
        refuse_rows(self.name, problems)
        self._keys = {name: np.asarray(column) for name, column in hashes.items()}
        self.numbers = {name: np.asarray(column) for name, column in floats.items()}
        self.is_corrected, self.has_mark = np.asarray(corrected, bool), np.asarray(marks, bool)

    def keys(self, columns: Sequence[str]) -> np.ndarray:
        key = np.zeros(self.size, np.int64)
        for name in columns:
            key = key * 1_000_003 + self._keys[name]
        return key

    def sample_column(self, inputs: Sequence[str]) -> str | None:
        """The column that may number a row's several answers."""
        if self.record.columns:
            return self.record.columns.get("sample")
        return next(
            (one for one in inputs[::-1] if re.fullmatch(r"(.+_)?sample(_\d+)?", one)), None
        )

    def repeats(self, sample: str, inputs: Sequence[str]) -> float:
        """How many answers an input row has, if `sample` numbers them and is not the user's."""
        count = len(np.unique(self.keys([sample])))
        if count > self.size / 2 or not np.isfinite(self.numbers[sample]).all():
            return count if self.record.columns else 1
        others = [one for one in inputs if one != sample]
        return min(count, self.size / len(np.unique(self.keys(others))))

    def rows_at(self, places: np.ndarray) -> list[Row]:
        wanted, rows = set(places), itertools.islice(self.rows(), max(places, default=-1) + 1)
        found = {place: row for place, row in enumerate(rows) if place in wanted}
        return [found.get(place, Row()) for place in places]


def _number(cell: Any) -> float:
    try:
        return float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        return math.nan
