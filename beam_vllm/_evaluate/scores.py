"""The figures of one table against the truth: for whole rows, for each field, and for labels."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from beam_vllm._core import Json
from beam_vllm._evaluate.answered import EMPTY, NO_ITEMS, Values
from beam_vllm._evaluate.statistics import (
    Cuts,
    Interval,
    accuracy_interval,
    cascade_threshold,
    difference_interval,
)

_MOST_LABELS, _CURVE_POINTS = 200, 100
_USUAL_TARGETS = (0.8, 0.9, 0.95, 0.99)


@dataclasses.dataclass
class Score:
    """One table's figures, or one field's. An interval is `(low, high)`, at 95%."""

    name: str
    rows: int  # Those that have gold, and are in every table.
    failed: int  # Those of them that have no answer, and so count as wrong.
    accuracy: float
    interval: Interval
    versus_first: Interval | None  # This accuracy less the first table's, on the same rows.
    invented: int = 0  # Values that the model gave where the gold has none.
    missed: int = 0  # Values of the gold for which a row that did not fail has none.
    unpaired: int = 0  # This table's rows that found no partner in the others.
    precision: float | None = None  # For lists: the share of the model's items that are right.
    recall: float | None = None  # For lists: the share of the gold's items that the model gave.
    tokens: Json = dataclasses.field(default_factory=dict)  # The means for a row.
    confidence_column: str | None = None
    threshold: float | None = None
    coverage: float = 0.0  # The share of the rows that the threshold keeps.
    more_rows_needed: int | None = None
    is_input_too_small: bool = False  # A threshold would take more rows than the job's input has.
    targets: list[Json] = dataclasses.field(default_factory=list, repr=False)
    cascade: Json | None = None  # With another table's model as this one's fallback.
    curve: list[Json] = dataclasses.field(default_factory=list, repr=False)
    calibration: list[Json] = dataclasses.field(default_factory=list, repr=False)
    labels: list[Json] = dataclasses.field(default_factory=list, repr=False)
    confusions: list[Json] = dataclasses.field(default_factory=list, repr=False)
    wrong_rows: list[Json] = dataclasses.field(default_factory=list, repr=False)
    fields: dict[str, "Score"] = dataclasses.field(default_factory=dict, repr=False)


@dataclasses.dataclass
class Column:
    """One field's values in the rows that are scored."""

    name: str
    values: Values
    places: np.ndarray

    def __post_init__(self) -> None:
        self.hashes = self.values.at(self.places)
        self.is_empty = (self.hashes == EMPTY) | (self.hashes == NO_ITEMS)

    def of_rows(self, rows: np.ndarray) -> "Column":
        return Column(self.name, self.values, self.places[rows])


@dataclasses.dataclass
class Verdicts:
    """Which rows of a table are right, for one field or for all, and how sure the model was."""

    right: np.ndarray
    failed: np.ndarray
    confidence: np.ndarray  # NaN where there is none.
    confidence_column: str | None

    def of_rows(self, rows: np.ndarray) -> "Verdicts":
        arrays = (self.right[rows], self.failed[rows], self.confidence[rows])
        return Verdicts(*arrays, self.confidence_column)


def is_right(truth: Column, given: Column, failed: np.ndarray) -> np.ndarray:
    return ((given.hashes == truth.hashes) | (given.is_empty & truth.is_empty)) & ~failed


def score_of(
    name: str, verdicts: Verdicts, first: Verdicts, target: float, repeats: float, input_rows: int
) -> Score:
    """Scores one field, or whole rows. `input_rows` is all that the job has, or 0 if unknown."""
    right = verdicts.right
    score = Score(
        name,
        len(right),
        int(verdicts.failed.sum()),
        float(right.mean()),
        accuracy_interval(right, repeats),
        None if first is verdicts else difference_interval(right, first.right, repeats),
    )
    if (known := np.isfinite(verdicts.confidence)).any():
        score.confidence_column = verdicts.confidence_column
        _add_thresholds(score, verdicts.confidence[known], right[known], target, repeats)
    if input_rows and (score.more_rows_needed or 0) * repeats > input_rows - score.rows:
        score.more_rows_needed, score.is_input_too_small = None, True
    return score


def _add_thresholds(
    score: Score, confidence: np.ndarray, right: np.ndarray, target: float, repeats: float
) -> None:
    cuts = Cuts.of(confidence, right)
    for one in sorted({*_USUAL_TARGETS, target}):
        threshold = cuts.threshold(one, repeats)
        kept = 0 if threshold is None else int((confidence >= threshold).sum())
        score.targets.append({"target": one, "threshold": threshold, "coverage": kept / score.rows})
        if one == target:
            score.threshold, score.coverage = threshold, kept / score.rows
    if score.threshold is None:
        score.more_rows_needed = cuts.more_rows_needed(target, repeats, score.rows)
    points = np.unique(np.linspace(0, len(cuts.kept) - 1, _CURVE_POINTS).round().astype(int))
    score.curve = [
        {"confidence": sure, "coverage": kept / score.rows, "accuracy": 1 - errors / kept}
        for sure, kept, errors in zip(*(line[points].tolist() for line in cuts), strict=True)
    ]
    tenths = np.clip(confidence * 10, 0, 9).astype(int)
    for inside in (tenths == tenth for tenth in np.unique(tenths)):
        means = {"confidence": confidence[inside].mean(), "accuracy": right[inside].mean()}
        score.calibration.append({name: float(mean) for name, mean in means.items()})
        score.calibration[-1]["rows"] = int(inside.sum())


def add_field_figures(
    score: Score, truth: Column, given: Column, failed: np.ndarray, *, is_list: bool, is_alone: bool
) -> None:
    """`is_alone` says that this is the only field, and so most likely a label."""
    score.invented = int((truth.is_empty & ~given.is_empty & ~failed).sum())
    score.missed = int((~truth.is_empty & given.is_empty & ~failed).sum())
    spellings = given.values.spellings | truth.values.spellings | {EMPTY: "(no answer)"}
    if is_list:
        return _add_items(score, truth, given, spellings)
    labels, counts = np.unique(truth.hashes, return_counts=True)
    if len(labels) > min(_MOST_LABELS, max(10, 0.8 * score.rows) if is_alone else score.rows / 3):
        return None
    for label, count in zip(labels.tolist(), counts.tolist(), strict=True):
        gold = "(no value)" if label == EMPTY else spellings.get(label, "(other)")
        wrong = given.hashes[(truth.hashes == label) & (given.hashes != label)].tolist()
        said = int((given.hashes == label).sum())
        score.labels.append(_label(gold, count, count - len(wrong), said))
        others = collections.Counter(spellings.get(code, "(other)") for code in wrong)
        score.confusions += [{"gold": gold, "answer": a, "rows": n} for a, n in others.items()]
    score.labels.sort(key=lambda one: one["label"].casefold())
    score.confusions.sort(key=lambda one: (-one["rows"], one["gold"], one["answer"]))
    return None


def add_item_figures(score: Score, fields: Sequence[tuple[Column, Column, Verdicts]]) -> None:
    """For a row for each item. `fields` has the gold, the answers and the verdicts of each."""
    wanted = ~np.all([truth.is_empty for truth, _, _ in fields], 0)
    said = ~np.all([given.is_empty for _, given, _ in fields], 0)
    right = wanted & np.all([verdicts.right for *_, verdicts in fields], 0)
    whole = _label("", int(wanted.sum()), int(right.sum()), int(said.sum()))
    score.precision, score.recall = whole["precision"], whole["recall"]


def _label(name: str, in_gold: int, right: int, said: int) -> Json:
    precision, recall = right / said if said else None, right / in_gold if in_gold else None
    return {"label": name, "rows": in_gold, "precision": precision, "recall": recall}


def _add_items(score: Score, truth: Column, given: Column, spellings: dict[int, str]) -> None:
    """An item that a row has twice in the gold must be there twice in the answer."""
    (wanted, wanted_rows), (said, said_rows) = (c.values.items_at(c.places) for c in (truth, given))
    gold_keys, first, gold_counts = np.unique(
        wanted * 1_000_003 + wanted_rows, return_index=True, return_counts=True
    )
    said_keys, said_counts = np.unique(said * 1_000_003 + said_rows, return_counts=True)
    _, in_gold, in_said = np.intersect1d(gold_keys, said_keys, return_indices=True)
    right = np.repeat(
        wanted[first[in_gold]], np.minimum(gold_counts[in_gold], said_counts[in_said])
    )
    whole = _label("", len(wanted), len(right), len(said))
    score.precision, score.recall = whole["precision"], whole["recall"]
    if len(labels := np.unique(np.concatenate([wanted, said]))) <= _MOST_LABELS:
        for label in labels.tolist():
            counts = (int((items == label).sum()) for items in (wanted, right, said))
            score.labels.append(_label(spellings.get(label, "(other)"), *counts))
        score.labels.sort(key=lambda one: one["label"].casefold())


def cascade_of(
    scores: Sequence[Score], verdicts: Sequence[Verdicts], target: float, repeats: float
) -> Json:
    """For a small model, which comes first, and a large one for its failed and unsure rows."""
    small, large = verdicts
    threshold = cascade_threshold(small.confidence, small.right, large.right, target, repeats)
    cascade: Json = {"fallback": scores[1].name, "threshold": threshold}
    if threshold is not None:
        kept = small.confidence >= threshold
        own, other = (sum(score.tokens.values()) for score in scores)
        cascade["coverage"] = float(kept.mean())
        cascade["accuracy"] = float(np.where(kept, small.right, large.right).mean())
        cascade["tokens"] = {"own": own, "fallback": other * (1 - cascade["coverage"])}
    return cascade
