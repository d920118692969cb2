"""The columns that a whole job adds to a row: those of all its questions, joined."""

import collections
from collections.abc import Mapping, Sequence

import pyarrow as pa

from beam_vllm._core import (
    FIELD,
    TOKEN_KEYS,
    ConfigError,
    JobRow,
    Json,
    Layout,
    Record,
    Spelling,
    did_you_mean,
    fold,
    free_names,
    question_key,
    set_to,
    setting,
    spelled,
)
from beam_vllm._tables.question.columns import failed_record
from beam_vllm._tables.question.question import Question

# A row has one of each of these, however many questions it has.
_OF_THE_ROW = ("sample", "finish_reason", *TOKEN_KEYS)


class RowColumns:
    """Makes the one record of a row that every view starts from.

    Attributes:
        layout: What is known of the columns before any stage has added its own.
    """

    def __init__(self, questions: Sequence[Question], spelling: Spelling) -> None:
        self._spelling, self._are_several = spelling, questions[0].is_one_of_several
        # Workers need no more of a question than this, and its examples may be large.
        self._exploded = {one.name: one.exploded for one in questions}
        self._needs = {one.name: one.needs for one in questions if one.needs.answers}
        _check_exploded(questions)
        exploded = [
            self.key(q.name, key) for q in questions if q.exploded for key in q.exploded.paths
        ]
        types = self.joined({one.name: one.columns.layout.types for one in questions})
        self.layout = questions[0].columns.layout._replace(types=types)
        if self._are_several:
            self.layout = Layout(types, questions=tuple(self._exploded))
            _check_names(types)
        self.layout = self.layout._replace(exploded=tuple(exploded))
        self.labels = {
            self.key(one.name, key): labels
            for one in questions
            for key, labels in one.labels_by_key().items()
        }
        voted = FIELD + (questions[0].settings.vote_on or "")
        self._voted = voted if voted in types else ""

    def key(self, question: str, key: str) -> str:
        """Returns the key that a column of one question has among the row's."""
        return question_key(question, key) if self._are_several and key not in _OF_THE_ROW else key

    def joined(self, types: Mapping[str, Mapping[str, pa.DataType]]) -> Json:
        """Returns the types of the row's columns, given those of each question's."""
        joined: Json = {}
        for name, own in types.items():
            own = exploded.types(dict(own)) if (exploded := self._exploded[name]) else own
            joined |= {self.key(name, key): type_ for key, type_ in own.items()}
        return joined

    def about_answers(self) -> Json:
        """Returns what `evaluate` needs to know of the answers, as the job's record has it."""
        return {"labels": self.labels, "voted": self._voted}

    def record_of(self, keys: Sequence[str], item: JobRow) -> Record:
        """Returns the record of a row that has been through all the stages.

        With several questions, it has all the columns that `keys` names, empty or not.
        """
        if item.unreadable:
            record = failed_record(spelled(item.unreadable, self._spelling), item.sample)
            record = record._replace(layout=self.layout) if self._are_several else record
        elif self._are_several:
            record = self._joined_record(keys, item)
        else:
            ((name, exploded),) = self._exploded.items()
            own = item.states[name].record
            assert own
            record = own
            if exploded:
                record = own._replace(added=exploded.columns(own.added), layout=self.layout)
        return record._replace(key=item.key) if item.key else record

    def _joined_record(self, keys: Sequence[str], item: JobRow) -> Record:
        added, parts = dict.fromkeys(keys), dict[str, Record | None]()
        for name, exploded in self._exploded.items():
            if (part := item.state(name).record) is None:
                parts[name] = None
                continue
            about = self._needs[name].values_for(item) if name in self._needs else None
            parts[name] = part._replace(cells={}, element=None, about=about)
            for key, value in (exploded.columns(part.added) if exploded else part.added).items():
                if key not in _OF_THE_ROW:
                    added[question_key(name, key)] = value
                elif key in TOKEN_KEYS:
                    added[key] = (added.get(key) or 0) + (value or 0)
                elif added.get(key) in (None, "stop") and value is not None:
                    added[key] = value
        if item.sample is not None:
            added["sample"] = item.sample
        asked = {name: part for name, part in parts.items() if part}
        record = Record(
            item.row.position,
            dict(item.row),
            added,
            cut_off=any(part.cut_off for part in asked.values()),
            layout=self.layout,
            element=item.element,
            attempts=sum(part.attempts for part in asked.values()),
            differs_from_copy=any(part.differs_from_copy for part in asked.values()),
            parts=parts,
            unused_corrections=tuple(n for n in parts if item.state(n).has_unused_correction),
        )
        return _with_problems(record, asked)


def _with_problems(record: Record, parts: Mapping[str, Record]) -> Record:
    """Gives a row the status of its worst answer, and a message that names each question."""
    problems = [(name, part.problem) for name, part in parts.items() if part.problem]
    if not problems:
        return record
    problems.sort(key=lambda one: one[1].kind == "unsure")
    first = problems[0][1]
    place = f"{first.file}, line {first.line}: "
    names = collections.defaultdict(list)  # An empty text fails all its questions alike.
    for name, problem in problems:
        names[problem.message.removeprefix(place).rstrip(".")].append(name)
    messages = (f"{', '.join(own)}: {message}." for message, own in names.items())
    return record._replace(
        status="unsure" if first.kind == "unsure" else "failed",
        problem=first._replace(message=" ".join(messages)),
    )


def _check_exploded(questions: Sequence[Question]) -> None:
    if (name := questions[0].settings.explode) is None:
        return
    found = [one.form.names()[one.exploded.path] for one in questions if one.exploded]
    given = set_to("explode", name)
    if found[1:]:
        raise ConfigError(
            f"Among the {setting('questions')}, {given} could be {' or '.join(found)}. Name one."
        )
    if found:
        return
    lists = [
        (one, one.form.names()[path])
        for one in questions
        for path in one.form.paths
        if one.form.item_form(path)
    ]
    if any(not one.settings.flatten for one, _ in lists):
        raise ConfigError(
            f"{given} needs a column for each field. Remove {set_to('flatten', False)}, and give "
            "an output that has columns."
        )
    names = [name for _, name in lists]
    raise ConfigError(
        f"{given} names no list in the answer."
        + (
            f"{did_you_mean(name, names)} Its lists are {', '.join(names)}."
            if names
            else f" It needs a {setting('schema')} that has one."
        )
    )


def _check_names(types: Json) -> None:
    """Raises if two questions would have a column of one name, which no table could tell apart."""
    seen = set()
    for key in types:
        if fold(name := free_names([key], ())[key]) in seen:
            raise ConfigError(
                f"Two of the {setting('questions')} would have a column {name!r}. Rename one."
            )
        seen.add(fold(name))
