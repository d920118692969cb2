"""The student within a table job: which rows it may take, and the records that it gives them."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from beam_vllm._core import (
    JobRow,
    Json,
    Record,
    Row,
    RowFault,
    to_text,
)
from beam_vllm._io import ANSWER_COLUMNS
from beam_vllm._tables.question.columns import STUDENT, record_for
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.student.check import Checked
from beam_vllm._tables.student.findings import Findings
from beam_vllm._tables.student.pool import Lesson
from beam_vllm._tables.student.promise import Goal, NoStudent
from beam_vllm._tables.student.sample import Census, DistinctText, key_of
from beam_vllm._tables.student.training import fewest_requests, train
from beam_vllm._tasks import read_choices

# Gives the model's record for each row, in their order.
AskModel = Callable[[list[JobRow]], list[Record]]
# Gives the embedder's vector for each text.
Embed = Callable[[Sequence[str]], Any]
# A row that a person settled, and its answer.
LabelledRow = tuple[Row, Any]


class Student:
    """A question's student before it has learned anything."""

    def __init__(self, question: Question) -> None:
        settings = question.settings
        self._question, self._builder = question.name, question.plain_builder
        self._columns, self._examples = question.columns, question.examples
        self._needs_vectors = settings.embedder is not None
        form = read_choices(settings.request_fields["choices"])
        self._descriptions = dict.fromkeys(form.labels, "") | dict(form.described)
        self.labels = list(self._descriptions)
        # A label may be written with a space before it, and come back without.
        self._numbers = {label.strip(): n for n, label in enumerate(self.labels)}
        self._numbers |= {label: n for n, label in enumerate(self.labels)}
        self.share = settings.student_share
        may_miss = sorted(map(self.labels.index, question.labels_to_miss))
        self._goal = Goal(len(self.labels), self.share, settings.min_confidence or 0, may_miss)

    def least_share_asked(self, rows: int) -> float:
        """Returns the share of so many distinct rows that even a perfect student leaves."""
        return fewest_requests(Census(rows, rows), self._goal) / rows if rows else 1

    def text_of(self, item: JobRow) -> DistinctText | None:
        """Returns a row's text, or None if only the model can answer the row, or refuse it."""
        state = item.state(self._question)
        has_own_settings = item.request is not None or item.row.get("tools") is not None
        if has_own_settings or state.record or (self._needs_vectors and state.vector is None):
            return None
        try:
            self._builder(item)
        except RowFault:
            return None
        text = self._builder.likeness_text(self._builder.row_of(item))
        # The student learns the examples' answers, and no row may be helped by its own.
        if self._examples and self._examples.has(text):
            return None
        return DistinctText(key_of(text), 1, text, item, state.vector)

    def trained(
        self,
        drawn: Sequence[DistinctText],
        census: Census,
        corrected: Iterable[LabelledRow],
        ask_model: AskModel,
        embed: Embed | None,
    ) -> "TrainedStudent":
        """Asks the model about some of the `drawn` texts, and learns from its labels."""
        answers: dict[int, Record] = {}

        def ask(texts: Sequence[DistinctText]) -> list[int]:
            records = ask_model([text.row for text in texts])
            for text, record in zip(texts, records, strict=True):
                answers[text.key] = record._replace(cells={}, element=None)
            return [self._number_of((record.answer or {}).get("answer")) for record in records]

        given_up = self._names(self._goal.may_miss)
        try:
            checked = train(drawn, census, lambda: self._lessons(corrected, embed), self._goal, ask)
        except NoStudent as reason:
            costly = self._names(reason.labels)
            findings = Findings(len(answers), str(reason), costly=costly, given_up=given_up)
            return TrainedStudent(findings, answers)
        tokens = [_tokens_of(answers[key]) for key in checked.like_taken]
        findings = Findings(
            len(answers),
            agreement=list(checked.agreement),
            tokens_per_row=statistics.fmean(tokens),
            costly=self._names(checked.labels.costly),
            unvouched=self._names(checked.labels.unvouched),
            unmet=self._names(checked.labels.unmet),
            given_up=given_up,
            most_unmet_rows=checked.labels.most_unmet_rows,
        )
        return TrainedStudent(findings, answers, checked)

    def _names(self, numbers: Iterable[int]) -> list[str]:
        return [self.labels[number] for number in numbers]

    def _number_of(self, answer: Any) -> int:
        return self._numbers.get(text := to_text(answer), self._numbers.get(text.strip(), -1))

    def _lessons(self, corrected: Iterable[LabelledRow], embed: Embed | None) -> list[Lesson]:
        """Returns the texts whose labels are known. Each label's own words are among them."""
        known = [
            (f"{label.replace('_', ' ')} {description}".strip() or label, number)
            for number, (label, description) in enumerate(self._descriptions.items())
        ]
        pairs = [(self._builder.likeness_text(row), answer) for row, answer in corrected]
        pairs += [(one.text, one.answer) for one in self._examples.items] if self._examples else []
        numbered = ((text, self._number_of(answer)) for text, answer in pairs if text.strip())
        known += [(text, number) for text, number in numbered if number >= 0]
        vectors = embed([text for text, _ in known]) if embed else [None] * len(known)
        return [
            Lesson(text, number, vector)
            for (text, number), vector in zip(known, vectors, strict=True)
        ]

    def records_of(self, items: Sequence[JobRow], trained: "TrainedStudent") -> list[Record | None]:
        """Returns each row's record, or None if the model must still be asked about it.

        A row whose text the model answered in training gets the model's record.
        """
        records: list[Record | None] = [None] * len(items)
        new: dict[int, DistinctText] = {}
        for place, text in enumerate(map(self.text_of, items)):
            if text and text.key in trained.answers:
                records[place] = record_for(items[place], trained.answers[text.key])
            elif text:
                new[place] = text
        if trained.checked and new:
            for place, chances in zip(
                new, trained.checked.labels_for([*new.values()]), strict=True
            ):
                if chances is not None:
                    records[place] = self._record(items[place], chances)
        return records

    def _record(self, item: JobRow, chances: Any) -> Record:
        """Returns a record with the model's columns, of which those of a request are empty."""
        types, number = self._columns.types, int(chances.argmax())
        answer: Json = dict.fromkeys([*ANSWER_COLUMNS, *types])
        del answer["answered_by"]
        answer.update(answer=self.labels[number], prompt_tokens=0, completion_tokens=0)
        if "confidence" in types:
            answer["confidence"] = float(chances[number])
        if "probabilities" in types:
            answer["probabilities"] = dict(zip(self.labels, chances.tolist(), strict=True))
        return self._columns.record(item, answer, STUDENT)


@dataclass(frozen=True)
class TrainedStudent:
    """What a student has learned. It has no classifier if one would not have paid."""

    findings: Findings
    answers: dict[int, Record] = field(repr=False)  # The model's, by their texts' keys.
    checked: Checked | None = None


def _tokens_of(record: Record) -> int:
    return sum(record.added.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
