"""The student within a table job: which rows it may take, and the records that it gives them."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beam_vllm._core import Json, Record, Row, RowFault, as_row, brief, to_text
from beam_vllm._io import ANSWER_COLUMNS
from beam_vllm._tables.question import ngrams
from beam_vllm._tables.question.columns import STUDENT, AnswerColumns, record_for
from beam_vllm._tables.question.examples import Examples
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.stages.embedder import Embedder, shortened
from beam_vllm._tables.student.promise import RECALL, Agreement
from beam_vllm._tables.student.sample import Census, DistinctText, key_of
from beam_vllm._tables.student.training import Checked, Goal, Lesson, NoStudent, train
from beam_vllm._tasks import read_choices

BATCH_ROWS = 2_000  # The classifier is far quicker on many rows at once.
_DEFAULT_SHARE = 0.95

# Gives the model's record for each row, in their order.
AskModel = Callable[[list[Row]], list[Record]]
# A row that a person settled, and its answer.
Correction = tuple[Row, Any]


class Findings(NamedTuple):
    """What training came to. It is plain data, so that a worker can send it back as JSON."""

    asked: int = 0  # The requests that trained and checked the student.
    reason: str = ""  # Why there is no student, if there is none.
    agreement: Sequence[float] = ()  # Its value, and the ends of its interval.
    tokens_per_row: float = 0  # What the model used on rows like those that the student takes.
    unchecked_labels: Sequence[str] = ()

    def lines(self, taken: int, rows: int) -> Iterator[str]:
        """For a summary. The student took `taken` of the table's `rows`."""
        if self.reason:
            yield f"The student took no row in this run, as {self.reason}."
            return
        yield (
            f"The student labelled {taken:,} of {rows:,} rows ({taken / max(1, rows):.0%}), which "
            f"saved about {taken * self.tokens_per_row:,.0f} tokens. {self.asked:,} of the model's "
            "answers trained and checked it."
        )
        value, low, high = Agreement(*self.agreement)
        yield (
            f"By the check, {value:.1%} of the table has the model's label (95% interval: "
            f"{low:.1%} to {high:.1%})."
        )
        if self.unchecked_labels:
            yield (
                f"These labels are too rare to check that they keep {RECALL:.0%} of their rows: "
                f"{brief(list(self.unchecked_labels))}."
            )


class Student:
    """A job's student before it has learned anything. `builder` must add no examples."""

    def __init__(
        self,
        settings: TableSettings,
        builder: RequestBuilder,
        columns: AnswerColumns,
        examples: Examples | None,
        embedder: Embedder | None,
    ) -> None:
        self._builder, self._columns = builder, columns
        self._examples, self._embedder = examples, embedder
        form = read_choices(settings.request_fields["choices"])
        self._descriptions = dict.fromkeys(form.labels, "") | dict(form.described)
        self.labels = list(self._descriptions)
        # A label may be written with a space before it, and come back without.
        self._numbers = {label.strip(): n for n, label in enumerate(self.labels)}
        self._numbers |= {label: n for n, label in enumerate(self.labels)}
        self.share = _DEFAULT_SHARE if settings.student is True else settings.student
        self._goal = Goal(len(self.labels), self.share, settings.min_confidence or 0)

    def question_of(self, element: Any) -> DistinctText | None:
        """None for a row that only the model can answer, or that it would refuse."""
        row = as_row(element)
        has_own_settings = row.request is not None or row.get("tools") is not None
        if has_own_settings or row.earlier or (self._embedder and row.vector is None):
            return None
        try:
            self._builder(row)
        except RowFault:
            return None
        text = self._builder.likeness_text(row)
        # The student learns the examples' answers, and no row may be helped by its own.
        if self._examples and self._examples.has(text):
            return None
        return DistinctText(key_of(text), 1, _start_of(text), row, row.vector)

    def trained(
        self,
        drawn: Sequence[DistinctText],
        census: Census,
        corrections: Iterable[Correction],
        ask_model: AskModel,
    ) -> "TrainedStudent":
        answers: dict[int, Record] = {}

        def ask(questions: Sequence[DistinctText]) -> list[int]:
            records = ask_model([question.row for question in questions])
            for question, record in zip(questions, records, strict=True):
                answers[question.key] = record._replace(cells={}, element=None)
            return [self._number_of((record.answer or {}).get("answer")) for record in records]

        try:
            checked = train(drawn, census, lambda: self._lessons(corrections), self._goal, ask)
        except NoStudent as reason:
            return TrainedStudent(self, Findings(len(answers), str(reason)), answers)
        tokens = [_tokens_of(answers[key]) for key in checked.like_taken]
        findings = Findings(
            len(answers),
            agreement=list(checked.agreement),
            tokens_per_row=statistics.fmean(tokens or [0]),
            unchecked_labels=[self.labels[number] for number in checked.unchecked_labels],
        )
        return TrainedStudent(self, findings, answers, checked)

    def _number_of(self, answer: Any) -> int:
        return self._numbers.get(text := to_text(answer), self._numbers.get(text.strip(), -1))

    def _lessons(self, corrections: Iterable[Correction]) -> list[Lesson]:
        """Each label's own words come first, so that the classifier knows every label."""
        known = [
            (f"{label.replace('_', ' ')} {description}".strip() or label, number)
            for number, (label, description) in enumerate(self._descriptions.items())
        ]
        pairs = [(self._builder.likeness_text(row), answer) for row, answer in corrections]
        pairs += [(one.text, one.answer) for one in self._examples.items] if self._examples else []
        numbered = ((text, self._number_of(answer)) for text, answer in pairs if text.strip())
        known += [(text, number) for text, number in numbered if number >= 0]
        vectors: Any = [None] * len(known)
        if self._embedder:
            vectors = shortened(self._embedder.vectors_of([text for text, _ in known]))
        return [
            Lesson(_start_of(text), number, vector)
            for (text, number), vector in zip(known, vectors, strict=True)
        ]

    def record(self, element: Any, chances: Any) -> Record:
        """It has the model's columns, which are empty where only a model could fill them."""
        types, number = self._columns.types, int(chances.argmax())
        answer: Json = dict.fromkeys([*ANSWER_COLUMNS, *types])
        del answer["answered_by"]
        answer.update(answer=self.labels[number], prompt_tokens=0, completion_tokens=0)
        if "confidence" in types:
            answer["confidence"] = float(chances[number])
        if "probabilities" in types:
            answer["probabilities"] = dict(zip(self.labels, chances.tolist(), strict=True))
        return self._columns.record(element, answer, STUDENT)


@dataclass(frozen=True)
class TrainedStudent:
    student: Student
    findings: Findings
    answers: dict[int, Record] = field(repr=False)  # The model's, by their questions' keys.
    checked: Checked | None = None

    def settle(
        self, elements: Sequence[Any], questions: Sequence[DistinctText | None]
    ) -> list[Record | None]:
        """Each row's record: the model's if it has answered the row's text, or else the student's.

        A row that the model must still be asked about has None.
        """
        records: list[Record | None] = [None] * len(elements)
        new: dict[int, DistinctText] = {}
        for place, question in enumerate(questions):
            if question and question.key in self.answers:
                records[place] = record_for(elements[place], self.answers[question.key])
            elif question:
                new[place] = question
        if self.checked and new:
            for place, chances in zip(new, self.checked.labels_for([*new.values()]), strict=True):
                if chances is not None:
                    records[place] = self.student.record(elements[place], chances)
        return records


def _start_of(text: str) -> str:
    """Each cell gets its share of what the classifier reads, so that a long one hides no other."""
    if len(text) <= ngrams.LONGEST_TEXT:
        return text
    cells = text.split(RequestBuilder.BETWEEN_CELLS)
    return "\n".join(cell[: ngrams.LONGEST_TEXT // len(cells)] for cell in cells)


def _tokens_of(record: Record) -> int:
    return sum(record.added.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
