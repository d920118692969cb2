"""What came of training a student, in the words of a job's summary."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from beam_vllm._core import set_to
from beam_vllm._tables.student.promise import RECALL, Agreement


class Findings(NamedTuple):
    """What training came to. It knows labels by their names."""

    asked: int = 0  # The requests that trained and checked the student.
    reason: str = ""  # Why there is no student, if there is none.
    agreement: Sequence[float] = ()  # Its value, and the ends of its interval.
    tokens_per_row: float = 0  # What the model used on rows like those that the student takes.
    costly: Sequence[str] = ()  # For their sake, the model gets most rows or all of them.
    unvouched: Sequence[str] = ()
    unmet: Sequence[str] = ()
    given_up: Sequence[str] = ()
    most_unmet_rows: int = 0  # The most that each unmet label is likely to have.

    def lines(self, taken: int, rows: int, *, is_one_of_several: bool) -> Iterator[str]:
        """Gives the lines for a report. The student took `taken` of the table's `rows`."""
        if self.reason:
            yield f"The student took no row in this run, as {self.reason}."
        elif not taken:
            yield "The student took no row in this run, as those it is sure of had saved answers."
        else:
            yield from self._result_lines(taken, rows)
        if self.costly and (self.reason or taken):
            labels = [*self.given_up, *self.costly]
            advice = set_to("student_may_miss", labels)
            if is_one_of_several:  # No flag reaches into a question.
                advice = (
                    f"this question's student_may_miss to {json.dumps(labels, ensure_ascii=False)}"
                )
            yield (
                f"It cannot tell the rows of {_listed(self.costly)} from the others, so it left "
                f"{'all' if self.reason else 'most'} rows to the model. If such rows may get other "
                f"labels, set {advice}."
            )

    def _result_lines(self, taken: int, rows: int) -> Iterator[str]:
        yield (
            f"The student labelled {taken:,} of {rows:,} rows ({taken / max(1, rows):.0%}), which "
            f"saved about {taken * self.tokens_per_row:,.0f} tokens. {self.asked:,} of the model's "
            "answers trained and checked it."
        )
        value, low, high = Agreement(*self.agreement)
        interval = f"95% interval: {low:.1%} to {high:.1%}"
        if value == 1:
            yield f"In the check, all its labels were the model's ({interval} of the table)."
        else:
            yield f"By the check, {value:.1%} of the table has the model's label ({interval})."
        if self.unvouched:
            yield f"Too rare for the check: {_listed(self.unvouched)}."
        if self.unmet:
            most = f"probably in at most {self.most_unmet_rows:,} rows each"
            yield f"Not met in its sample, and so {most}: {_listed(self.unmet)}."
        if self.unvouched or self.unmet:
            yield (
                "Rows that are like those labels, or unlike all that it learned, went to the "
                f"model. But nothing vouches that those labels keep {RECALL:.0%} of their rows."
            )
        if self.given_up:
            yield f"Given up, so their rows may have other labels: {_listed(self.given_up)}."


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels))
