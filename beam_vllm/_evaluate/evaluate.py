"""`evaluate`: how often answers are right, which table is better, and which rows to trust."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from beam_vllm._core import (
    CONFIRMED,
    TOKEN_KEYS,
    ConfigError,
    Json,
    Row,
    brief,
    cell_text,
    must_be,
    setting,
)
from beam_vllm._evaluate.answered import EMPTY, AnsweredTable
from beam_vllm._evaluate.equality import Equality, common_type
from beam_vllm._evaluate.items import with_paired_items
from beam_vllm._evaluate.pairing import gold_columns, match_gold, name_rows, pair
from beam_vllm._evaluate.report import Evaluation
from beam_vllm._evaluate.scores import (
    Column,
    Score,
    Verdicts,
    add_field_figures,
    add_item_figures,
    cascade_of,
    is_right,
    score_of,
)
from beam_vllm._tables.values.given_tables import is_output_column, shared_columns

_WRONG_ROWS, _ROWS_TRIED_LOOSELY, _MOST_LABELS_NAMED = 50, 1000, 10


def evaluate(
    *tables: Any,
    gold: str | Sequence[str] | None = None,
    answer: str | Sequence[str] | None = None,
    target: float = 0.95,
    gold_table: Any = None,
    match: Literal["exact", "loose"] = "exact",
) -> Evaluation:
    """Scores answered tables, and compares each with the first. It starts no engine.

    Example:
        print(evaluate("sample.xlsx", gold_table="checked.xlsx"))

    Args:
        tables: Paths of outputs, DataFrames or lists of rows. Their rows are paired by input cells.
        gold: The column of right answers, or one for each field. It is in `gold_table`, or else in
            the first table. Without either, the first table's answers are the reference.
        answer: The column of the model's answers, or one for each `gold`. By default, the job's.
        target: How often the rows that a confidence threshold keeps must be right.
        gold_table: A table of right answers, matched by the input columns that both have.
            If it has a column `confirmed`, only its marked rows count, unless `gold` is named.
            For an output with a row for each item, it has those too, in any order.
        match: With "loose", punctuation and spacing in text make no difference either.
    """
    golds, names = _names("gold", gold), _names("answer", answer)
    if golds and names and len(golds) != len(names):
        raise ConfigError(f"Give one {setting('answer')} column for each {setting('gold')} column.")
    if not (isinstance(target, float) and 0 < target < 1):
        raise must_be("target", "above 0 and below 1, such as 0.95", target)
    if match not in ("exact", "loose"):
        raise must_be("match", '"exact" or "loose"', match)
    if len(tables) < (1 if golds or gold_table is not None else 2):
        raise ConfigError(f"Give a table and its {setting('gold')} column, or tables to compare.")
    read = [AnsweredTable(table, f"table {number}") for number, table in enumerate(tables, 1)]
    for table in read:
        table.check_is_whole()
    header_has = golds or [*read[0].fields().values(), "answer", "gold"]
    own_gold = (
        None if gold_table is None else AnsweredTable(gold_table, "the gold table", header_has)
    )
    return _Comparison(read, own_gold, golds, names, match == "loose").evaluation(target)


def _names(keyword: str, given: Any) -> list[str]:
    names = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(name, str) for name in names):
        raise must_be(keyword, "a column's name, or a list of them", given)
    return names


class _Comparison:
    """Finds the columns, reads the tables, and lines their rows up with the truth."""

    def __init__(
        self,
        tables: list[AnsweredTable],
        gold_table: AnsweredTable | None,
        golds: list[str],
        names: list[str],
        is_loose: bool,
    ) -> None:
        first = tables[0]
        self._tables, self._source, self._warnings = tables, gold_table or first, list[str]()
        is_named = bool(golds)
        if gold_table and not is_named:
            golds = names or gold_columns(first, gold_table)
        self._golds = [self._source.column(name, "gold") for name in golds]
        beside_answers = [] if gold_table else self._golds
        if not (names or golds) and len(first.fields()) > 1:
            names = [*first.fields()]
        count = len(names or golds) or 1
        asked: list[Any] = names or [None] * count
        beside: list[Any] = self._golds or [None] * count
        self._answers = [
            [
                table.answer_column(name, gold, beside_answers)
                for name, gold in zip(asked, beside, strict=True)
            ]
            for table in tables
        ]
        if len(set(self._answers[0])) < count:
            raise ConfigError(
                f"Give one {setting('answer')} column for each {setting('gold')} column."
            )
        self._reference = self._golds or self._answers[0]
        if gold_table and not is_named:
            self._keep_settled(gold_table)
        elif gold_table and {*self._golds} & {*self._answers[0]}:
            self._warn_of_unmarked_gold(gold_table)
        self._items_per_answer = 1.0
        if gold_table and first.record.exploded:
            gold_table = self._pair_items(gold_table)
        self._is_loose = is_loose
        self._rules = self._find_rules()
        self._unmatched = self._corrected = 0
        self._unjudged: Any = False  # Which rows count as wrong because they could have no gold.
        self._load(gold_table, beside_answers)

    def _pair_items(self, gold_table: AnsweredTable) -> AnsweredTable:
        """Gives all the tables a row for each pair of items, and returns the new table of gold."""
        self._shown = [self._tables[0].inputs(self._answers[0])]
        matched = self._columns_to_match(gold_table)
        self._tables, self._source, self._items_per_answer = with_paired_items(
            self._tables, self._answers, gold_table, self._golds, matched
        )
        return self._source

    def _keep_settled(self, gold_table: AnsweredTable) -> None:
        """Sees to it that neither side of the comparison holds the other's answers."""
        inputs = self._tables[0].inputs(self._answers[0])
        advice = f"If the gold is in a column of its own, name that with {setting('gold')}."
        gold_table.keep_settled(self._golds, inputs, advice)
        for table, own in zip(self._tables, self._answers, strict=True):
            if table.given.has_marks([*table.inputs(own), *own]):
                raise ConfigError(
                    f"{table.name} has marked rows, so some of its answers may be a person's. "
                    "Score the output as the job wrote it: the same command with another --output "
                    "and its --checkpoint_dir writes that again, and asks nothing."
                )

    def _warn_of_unmarked_gold(self, gold_table: AnsweredTable) -> None:
        if gold_table.given.mark_column([*self._tables[0].inputs(self._answers[0]), *self._golds]):
            self._warnings.append(
                f"As its gold was named, every row of {gold_table.name} counts, also those with no "
                "mark. For the marked rows alone, name the model's column as the answer instead."
            )

    def _find_rules(self) -> list[dict[str, Equality]]:
        """Returns the rules for the columns of each table, and last for those of the truth."""
        tables, source = self._tables, self._source
        names = [*self._answers, self._reference]
        surveys = [
            table.survey([*own, *self._reference * (table is source)])
            for table, own in zip(tables, self._answers, strict=True)
        ]
        surveys.append(surveys[0] if source is tables[0] else source.survey(self._reference))
        rules: list[dict[str, Equality]] = [{} for _ in names]
        for field in range(len(self._reference)):
            *models, truth = columns = [
                one[own[field]] for one, own in zip(surveys, names, strict=True)
            ]
            known = [t.type_for(own[field]) for t, own in zip(tables, self._answers, strict=True)]
            type_ = common_type(known, models, truth)
            for number, (own, column) in enumerate(zip(names, columns, strict=True)):
                is_gold = number == len(tables) and bool(self._golds)
                own_type = type_ if is_gold else type_._replace(labels=())
                rules[number][own[field]] = Equality(own_type, column, is_gold, self._is_loose)
        return rules

    def _load(self, gold_table: AnsweredTable | None, beside_answers: list[str]) -> None:
        """Sets each table's places of the rows that are scored, and those of their truth."""
        tables, first = self._tables, self._tables[0]
        inputs = [table.inputs(own) for table, own in zip(tables, self._answers, strict=True)]
        self._shown = [[one for one in some if one not in beside_answers] for some in inputs]
        shared = [one for one in self._shown[0] if all(one in some for some in inputs)]
        sample = first.sample_column(shared)
        matched = self._columns_to_match(gold_table) if gold_table else {}
        keys = [*shared, *filter(None, [sample])] if tables[1:] or sample else []
        for table, own, rules in zip(tables, self._answers, self._rules, strict=False):
            numbers = [table.beside(one, "confidence") for one in own]
            numbers += [table.beside(own[0], "confidence", whole_row=True), sample]
            numbers += [table.beside(own[0], kind) for kind in TOKEN_KEYS]
            table.load(
                rules | self._rules[-1] if table is self._source else rules,
                [*keys, *(matched if table is first else ())],
                [one for one in numbers if one and one not in own],
                {table.beside(one, "answered_by") for one in own},
            )
        self._repeats = first.repeats(sample, shared) if sample else 1
        places = pair(tables, [one for one in keys if one != sample or self._repeats == 1])
        self._repeats *= self._items_per_answer  # The items of one answer tend to fail together.
        truth_places = places[0]
        if gold_table:
            truth_places = self._match(gold_table, matched)[places[0]]
        truth = [self._source.values[name].at(truth_places) for name in self._reference]
        has_gold = np.any([column != EMPTY for column in truth], axis=0)
        has_gold |= (truth_places >= 0) & self._source.has_blank_gold
        asked = self._where_asked(truth, places)
        has_gold &= np.any(asked, axis=0)
        if not has_gold.any():
            raise ConfigError(f"{', '.join(self._reference)} of {self._source.name} is empty.")
        if beside_answers and first.record.input_columns:
            has_gold = self._with_unlabelled_failures(has_gold, places[0])
        has_gold = self._without_corrected(has_gold, places)
        self._paired, self._places = len(places[0]), [some[has_gold] for some in places]
        self._asked = [some[has_gold] for some in asked]
        self._truth = [
            Column(name, self._source.values[name], truth_places[has_gold])
            for name in self._reference
        ]

    def _where_asked(self, truth: list[np.ndarray], places: list[np.ndarray]) -> list[np.ndarray]:
        """Says for each field which rows it is scored on.

        One of several questions may be for only some rows. It is not right about the others just
        because neither side has a value there.
        """
        questions = list(map(self._tables[0].question_of, self._answers[0]))
        filled: dict[str, Any] = {"": np.ones(len(places[0]), bool)}
        for field, question in enumerate(questions):
            given = zip(self._tables, self._answers, places, strict=True)
            for column in [truth[field], *(t.values[own[field]].at(at) for t, own, at in given)]:
                filled[question] = filled.get(question, False) | (column != EMPTY)
        return [filled[question] for question in questions]

    def _without_corrected(self, has_gold: np.ndarray, places: list[np.ndarray]) -> np.ndarray:
        """Leaves out the rows for which any table has only a person's answer."""
        corrected = [
            table.is_corrected[own] for table, own in zip(self._tables, places, strict=True)
        ]
        is_corrected = has_gold & np.any(corrected, axis=0)
        self._corrected = int(is_corrected.sum())
        if self._corrected == has_gold.sum():
            raise ConfigError(
                "Every row with gold has only a person's correction, so there is no answer of the "
                f"model's to score. Score an output that was made without {setting('corrections')}."
            )
        return has_gold & ~is_corrected

    def _columns_to_match(self, gold_table: AnsweredTable) -> dict[str, str]:
        others = [name for name in gold_table.columns if name not in self._golds]
        if matched := shared_columns(self._shown[0], others):
            # A person who accepts one sample of a row says nothing about its others.
            sample = self._tables[0].record.columns.get("sample") if gold_table.is_marked else None
            return matched | shared_columns(filter(None, [sample]), others)
        raise ConfigError(
            f"{gold_table.name} has none of the input's columns, by which its rows are matched. "
            f"Give it one of {', '.join(self._shown[0][:40])}."
        )

    def _match(self, gold_table: AnsweredTable, matched: dict[str, str]) -> np.ndarray:
        first, theirs = self._tables[0], [*matched.values()]
        gold_table.load(self._rules[-1], theirs, [])
        if not gold_table.is_marked and all(
            (one.at(np.arange(gold_table.size)) == EMPTY).all()
            for one in gold_table.values.values()
        ):
            raise ConfigError(f"{', '.join(self._golds)} of {gold_table.name} is empty.")
        places, unmatched = match_gold(first, gold_table, matched)
        if len(unmatched):
            named = name_rows(gold_table, unmatched, theirs)
            is_field = not (first.record.columns or self._answers[0][0].startswith("answer"))
            if is_field and len(matched) > 1:
                # If one of those is a field, the very rows that got it wrong would drop out.
                raise ConfigError(
                    f"These rows of {gold_table.name} match none of {first.name} by "
                    f"{', '.join(matched)}: {named}. If the model wrote any of those columns, add "
                    f"it to {setting('gold')}. Otherwise remove those rows."
                )
            self._unmatched = len(unmatched)
            self._warnings.append(f"These rows of {gold_table.name} match no row: {named}.")
        return places

    def _with_unlabelled_failures(self, has_gold: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Gold that was added to an output is not in its failed file, whose rows still count."""
        first = self._tables[0]
        is_apart = places >= first.size - first.rows_in_failed_file
        if self._golds[0] in first.record.input_columns or not (is_apart & ~has_gold).any():
            return has_gold
        if not has_gold[~is_apart].all():
            raise ConfigError(
                f"The rows in the failed file of {first.name} have no gold, and leaving them out "
                "would flatter the model. Label a --sample, whose output holds all its rows."
            )
        self._unjudged = is_apart & ~has_gold
        return np.ones_like(has_gold)

    def evaluation(self, target: float) -> Evaluation:
        verdicts = [self._verdicts(number) for number in range(len(self._tables))]
        scores = [self._score(n, own, verdicts[0], target) for n, own in enumerate(verdicts)]
        # The first table's model is the large one. Of two, it is whichever is right more often.
        large = int(len(scores) == 2 and scores[1].accuracy > scores[0].accuracy)
        for small, score in enumerate(scores):
            if small != large and score.confidence_column:
                both = [verdicts[small][-1], verdicts[large][-1]]
                score.cascade = cascade_of([score, scores[large]], both, target, self._repeats)
        self._warn_of_gold_elsewhere(scores[0])
        without_gold = self._paired - scores[0].rows - self._corrected
        left_out = without_gold, max(score.unpaired for score in scores)
        return Evaluation(
            scores,
            self._golds,
            self._answers[0],
            target,
            *left_out,
            self._warnings,
            self._unmatched,
            self._corrected,
        )

    def _warn_of_gold_elsewhere(self, score: Score) -> None:
        """A person may have marked rows, but typed the right answers in a new column."""
        source, known = self._source, [*self._tables[0].columns, CONFIRMED]
        added = [name for name in source.columns if not (name in known or is_output_column(name))]
        if source.is_marked and score.accuracy == 1 and added:
            self._warnings.append(
                f"Every marked row of {source.name} has the model's own answer. If its gold is in "
                f"{' or '.join(map(repr, added))}, name that column as the gold."
            )

    def _given(self, number: int) -> list[Column]:
        table, places = self._tables[number], self._places[number]
        return [Column(name, table.values[name], places) for name in self._answers[number]]

    def _verdicts(self, number: int) -> list[Verdicts]:
        """One for each field, and last that of whole rows. With one field, those are the same."""
        table, places, given = self._tables[number], self._places[number], self._given(number)
        failed = np.all([column.hashes == EMPTY for column in given], axis=0)
        if tokens := table.beside(given[0].name, TOKEN_KEYS[1]):
            # A record may be all nulls, and no value may be the right answer.
            may_be_empty = bool(given[1:]) | self._truth[0].is_empty
            failed &= np.isnan(table.numbers[tokens][places]) | ~may_be_empty
        failed |= self._unjudged

        def verdicts(right: np.ndarray, column: str | None) -> Verdicts:
            sure = table.numbers[column][places] if column in table.numbers else np.nan
            return Verdicts(right, failed, np.where(failed, np.nan, sure), column)

        fields = [
            verdicts(is_right(truth, own, failed), table.beside(own.name, "confidence"))
            for truth, own in zip(self._truth, given, strict=True)
        ]
        if len(fields) == 1:
            return fields
        whole = np.all([field.right for field in fields], axis=0)
        return [*fields, verdicts(whole, table.beside(given[0].name, "confidence", whole_row=True))]

    def _score(
        self, number: int, verdicts: list[Verdicts], firsts: list[Verdicts], target: float
    ) -> Score:
        table, given, places = self._tables[number], self._given(number), self._places[number]
        names = [*(own.name for own in given if given[1:]), table.name]
        most = self._tables[0].record.input_rows
        everywhere, scores = np.ones(len(places), bool), []
        # A field that no row has is still shown, with the figures of all the rows.
        asked = [some if some.any() and given[1:] else everywhere for some in self._asked]
        for name, own, first, rows in zip(
            names, verdicts, firsts, [*asked, everywhere], strict=False
        ):
            some = own.of_rows(rows)
            against = some if first is own else first.of_rows(rows)
            scores.append(score_of(name, some, against, target, self._repeats, most))
        whole, failed = scores[-1], verdicts[-1].failed
        for score, gold, said, rows in zip(scores, self._truth, given, asked, strict=False):
            truth, column = gold.of_rows(rows), said.of_rows(rows)
            is_list = truth.values.rule.type.is_list
            add_field_figures(
                score, truth, column, failed[rows], is_list=is_list, is_alone=not given[1:]
            )
            self._check_spelling(table, score, truth, column)
        items = [n for n, column in enumerate(given) if column.name in table.item_columns()]
        if items:
            add_item_figures(whole, [(self._truth[n], given[n], verdicts[n]) for n in items])
        if given[1:]:
            whole.fields = {score.name: score for score in scores[:-1]}
            whole.invented = sum(score.invented for score in scores[:-1])
            whole.missed = sum(score.missed for score in scores[:-1])
        whole.unpaired = table.size - self._paired
        for kind in TOKEN_KEYS:
            counts = table.numbers.get(table.beside(given[0].name, kind) or "")
            if counts is not None and np.isfinite(counts[places]).any():
                whole.tokens[kind] = float(np.nanmean(counts[places]))
        self._add_wrong_rows(whole, number, verdicts)
        return whole

    def _check_spelling(
        self, table: AnsweredTable, score: Score, truth: Column, given: Column
    ) -> None:
        """Where the job's labels are not known, names the gold that may not be among them."""
        wanted, said = truth.hashes[~truth.is_empty], given.hashes[~given.is_empty]
        type_ = truth.values.rule.type
        if type_.labels or not (len(wanted) and len(said)):
            return
        are_labels = type_.is_list or len(np.unique(said)) <= len(said) / 2
        unsaid = [one["label"] for one in score.labels if one["precision"] is None]
        if not (type_.is_list or np.isin(said, wanted).any()):
            self._warnings.append(
                f"The gold and {given.name!r} of {table.name} share no value: one has "
                f"{truth.values.spellings.get(wanted[0])!r}, and the other "
                f"{given.values.spellings.get(said[0])!r}. Are they spelled alike?"
            )
        elif self._golds and are_labels and unsaid and table.type_for(given.name) is None:
            named = ", ".join(map(brief, unsaid[:_MOST_LABELS_NAMED]))
            self._warnings.append(
                f"{table.name} never has this gold: {named}. If it is not among the job's labels, "
                "correct it, since it counts as wrong."
            )

    def _add_wrong_rows(self, score: Score, number: int, verdicts: list[Verdicts]) -> None:
        """Adds the surest wrong rows, and how many wrong values a loose match would take."""
        table, own, whole = self._tables[number], self._answers[number], verdicts[-1]
        wrong = np.flatnonzero(~whole.right)
        wrong = wrong[np.argsort(-whole.confidence[wrong], kind="stable")[:_ROWS_TRIED_LOOSELY]]
        rows = table.rows_at(self._places[number][wrong])
        truths = (
            rows if table is self._source else self._source.rows_at(self._truth[0].places[wrong])
        )
        are_loosely_equal = []
        for row, truth, at in zip(rows, truths, wrong.tolist(), strict=True):
            fields = [field for field in range(len(own)) if not verdicts[field].right[at]]
            are_loosely_equal += [
                _loose_text(row, own[field], self._rules[number])
                == _loose_text(truth, self._reference[field], self._rules[-1])
                != ""
                for field in fields
            ]
            if len(score.wrong_rows) < _WRONG_ROWS:
                sure = float(whole.confidence[at])
                score.wrong_rows.append(
                    {
                        "input": _texts(row, self._shown[number]),
                        "gold": _texts(truth, self._reference),
                        "answer": _texts(row, own),
                        "wrong": [own[field] for field in fields],
                        "confidence": sure if math.isfinite(sure) else None,
                    }
                )
        if sum(are_loosely_equal) >= max(2, len(are_loosely_equal) / 10):
            self._warnings.append(
                f"In {table.name}, {sum(are_loosely_equal):,} of {len(are_loosely_equal):,} wrong "
                "values differ only in punctuation or spacing. To count those as right, use "
                '--match loose, or match="loose" in Python.'
            )


def _loose_text(row: Row, name: str, rules: dict[str, Equality]) -> str:
    rule = rules[name]._replace(is_loose=True)
    return rule.text(rule.value(dict.get(row, name)))


def _texts(row: Json, names: Sequence[str]) -> dict[str, str]:
    return {name: cell_text(row.get(name))[:2000] for name in names}
