"""A job's corrections: which row has which, and how it takes the place of the model's answer."""

from collections.abc import Callable, Sequence
from typing import Any

from beam_vllm._core import (
    ConfigError,
    JobRow,
    Json,
    Record,
    Row,
    RowFault,
    find_files,
    set_to,
    setting,
    to_json,
)
from beam_vllm._io import CORRECTIONS_SUFFIX
from beam_vllm._tables.corrections.file import Correction, read_corrections
from beam_vllm._tables.corrections.finder import CorrectionFinder, Found
from beam_vllm._tables.corrections.review import Position, Review, Settled
from beam_vllm._tables.question.question import Question
from beam_vllm._tables.values.given_tables import comparable, refuse_rows, tables_in
from beam_vllm._tables.values.input_rows import InputRows


class Corrections:
    """All the corrections of one question. Building it checks each, and finds its rows.

    Args:
        given: The tables of this run, if it has any. A later one wins.
        stored: The corrections that the output has had so far.
        migrated: Those that come from an older format of the job's records.
        adopts: Whether the job had only this question until now, so that those with no question's
            name are its own.
        earlier: Gives a row's line in the records of the last run, if it has one.

    Attributes:
        read_tables: The places among `given` of the tables that have this question's columns.
        new: What must be added to the stored ones.
        whole: The positions of the rows that need no model.
        lessons: Those rows with their answers, if the job has a student to learn from them.
    """

    def __init__(
        self,
        given: Any,
        question: Question,
        input_rows: InputRows,
        *,
        stored: Sequence[Correction] = (),
        migrated: Sequence[Settled] = (),
        adopts: bool = False,
        earlier: Callable[[Row], Json | None] | None = None,
    ) -> None:
        if not can_be_corrected(question):
            if given is not None:
                what = (
                    "a batch file" if question.is_batch else set_to("task", question.columns.task)
                )
                raise ConfigError(
                    f"{setting('corrections')} needs answers that a person can write, which {what} "
                    "does not give."
                )
            raise ConfigError(
                f"{(stored or migrated)[0].place} corrects another job's answers. Give the output "
                "another name."
            )
        self._columns, self._form = question.columns, question.form
        self._needs, self._about = question.needs, dict[Position, Json | None]()
        self.read_tables: set[int] = set()
        self._unmarked: dict[Position, Json | None] = {}
        self._values: dict[Position, Json] = {}
        self.new: list[Correction] = []
        has_student = bool(question.settings.student)
        finder = CorrectionFinder(question, input_rows, with_cells=has_student)
        unnamed = [one for one in stored if one.question is None] if adopts else []
        finder.add(unnamed, "stored")
        finder.add(_own(stored, question), "stored")
        finder.add(migrated, "migrated")
        tables = () if given is None else tables_in(given, setting("corrections"))
        for place, source in enumerate(tables):
            if isinstance(name := source[0], str) and name.endswith(CORRECTIONS_SUFFIX):
                for path in find_files([name]):
                    finder.add(own := _own(read_corrections(path), question), "given")
                    self.read_tables.update(
                        [place] if own or not question.is_one_of_several else ()
                    )
                continue
            review = Review(source, question, input_rows)
            settled = review.settled
            if question.needs.answers and not review.has_marks:  # A person gave each answer.
                settled = [one._replace(about={}) for one in settled]
            elif question.needs.answers and earlier:
                settled = [_with_about(one, earlier(one.item.row)) for one in settled]
            finder.add(settled, "given")
            self._unmarked |= review.unmarked
            self.read_tables.update([place] if review.has_answers else ())
        found = list(finder.found())
        self._check(question, self._add_up(found))
        owner = question.name if question.is_one_of_several else None
        self.new = [one._replace(question=owner) for one in [*unnamed, *self.new]]
        self.whole = {at for at, values in self._values.items() if self._is_whole(values)}
        rows = {one.row.position: one.row for *_, some in found for one in some if has_student}
        self.lessons = [
            (rows[at], self._values[at]["answer"]) for at in sorted(self.whole & {*rows})
        ]

    def __len__(self) -> int:
        return len(self._values)

    def _add_up(self, found: Sequence[Found]) -> dict[Position, tuple[str, ...]]:
        """Gives each row what its corrections come to, and returns the places that this is from."""
        places: dict[Position, tuple[str, ...]] = {}
        before_given: dict[Position, tuple[Json | None, Json | None]] = {}
        for origin, correction, rows in found:
            positions = [item.row.position for item in rows]
            if origin == "migrated":
                if any(at in self._values for at in positions):
                    continue  # An interrupted run has moved it already.
                self.new.append(correction)
            is_whole = self._is_whole(correction.values)
            for at in positions:
                # The same table may be given again, when the model's answer is no longer known.
                is_repeat = origin == "given" and self._repeats(at, correction.values)
                if origin == "given":
                    before_given.setdefault(at, (self._values.get(at), self._about.get(at)))
                if correction.about is not None or not is_repeat:
                    self._about[at] = correction.about or None
                if is_whole or at not in self._values:
                    self._values[at], places[at] = {}, ()
                self._values[at] = self._merged(self._values[at], correction.values)
                places[at] += (correction.place,)
        # The same command may be run again, so only what changes a row is stored.
        changed = {
            at for at, old in before_given.items() if old != (self._values[at], self._about.get(at))
        }
        for origin, correction, rows in found:
            if origin == "given" and any(item.row.position in changed for item in rows):
                self.new.append(correction)
        return places

    def _repeats(self, position: Position, values: Json) -> bool:
        """Whether these are the values of a correction that holds only for some earlier answers."""
        is_tied = self._about.get(position) is not None
        return is_tied and comparable(values) == comparable(self._values[position])

    def _check(self, question: Question, places: dict[Position, tuple[str, ...]]) -> None:
        """Raises unless each row's values fit the job as it is now. Overruled ones need not."""
        problems: list[str] = []
        checked: dict[bytes, Json] = {}
        for at, values in self._values.items():
            try:
                if (key := to_json(values)) not in checked:
                    checked[key] = question.checked_correction(values)
                self._values[at] = checked[key]
            except (ValueError, RowFault) as error:
                problems.append(f"{' with '.join(places[at])}: {getattr(error, 'message', error)}")
        refuse_rows("the corrections", problems)

    def _is_whole(self, values: Json) -> bool:
        return "answer" in values and self._form.is_whole(values["answer"])

    def _merged(self, earlier: Json, later: Json) -> Json:
        merged = earlier | later
        if "answer" in earlier and "answer" in later:
            merged["answer"] = self._form.merged(earlier["answer"], later["answer"])
        return merged

    def is_about(self, item: JobRow) -> bool:
        """Whether a person has corrected this row, or has it in a reviewed copy."""
        position = item.row.position
        return self._still_holds(item) if position in self._values else position in self._unmarked

    def has_values_for(self, item: JobRow) -> bool:
        return item.row.position in self._values

    def settles(self, item: JobRow) -> bool:
        """Whether a person has given this row's whole answer."""
        return item.row.position in self.whole and self._still_holds(item)

    def _still_holds(self, item: JobRow) -> bool:
        about = self._about.get(item.row.position)
        return about is None or comparable(about) == comparable(self._needs.values_for(item))

    def applied(self, item: JobRow, record: Record | None) -> Record:
        """Returns a row's last record with the person's values in it.

        Only a row that is corrected as a whole may have no record.
        """
        position = item.row.position
        if record is None or position in self.whole:
            return self._record(item, record)
        if (values := self._values.get(position)) is None:
            return record._replace(differs_from_copy=self._differs(record))
        if record.answer is None:
            # Nothing says which fields a program would have given, so the person's must do.
            can_stand = self._form.is_open and "answer" in values
            return self._record(item, None) if can_stand else record
        answer = self._merged(record.answer, values)
        paths = self._form.values_of(values["answer"]) if "answer" in values else ()
        return self._columns.corrected(item, answer, paths)._replace(replaced=_detached(record))

    def _record(self, item: JobRow, own: Record | None) -> Record:
        values = self._merged({"answer": None}, self._values[item.row.position])
        record = self._columns.corrected(item, values)
        return record._replace(replaced=_detached(own) if own and own.answer else None)

    def _differs(self, record: Record) -> bool:
        """Whether a reviewed copy has another answer than this run for a row with no mark."""
        if (values := self._unmarked[record.position]) is None or record.answer is None:
            return True
        own = {key: record.answer.get(key) for key in values}
        return comparable(self._merged(own, values)) != comparable(own)


def can_be_corrected(question: Question) -> bool:
    return not (question.is_batch or question.columns.task in ("embeddings", "rerank"))


def _own(corrections: Sequence[Correction], question: Question) -> list[Correction]:
    names = [question.name] if question.is_one_of_several else [question.name, None]
    return [one for one in corrections if one.question in names]


def _with_about(settled: Settled, line: Json | None) -> Settled:
    """Ties an answer that a person left as the model gave it to the earlier answers that it had.

    The person may have changed those in the same row, and the answer is then to another question.
    """
    own = line and {key: line["answer"].get(key) for key in settled.values}
    is_the_models = line and comparable(own) == comparable(settled.values)
    return settled._replace(about=line.get("about")) if line and is_the_models else settled


def unmarked_warning(count: int) -> str:
    return (
        f"{count:,} unmarked rows of {setting('corrections')} differ from this run's answers, and "
        "were not used. If you changed them, put an x in their column `confirmed`."
    )


def _detached(record: Record) -> Record:
    return record._replace(element=None, cells={}, added={})
