"""How often the student misses its promise, on simulated tables with a simulated model.

python -m benchmarks.student_trials --trials 1000 easy hard rare sorted duplicates hidden

Each trial draws a new table, and runs the real training and check on it. There is no server.
"""

import argparse
import collections
import statistics
from typing import NamedTuple

import numpy as np

from beam_vllm._tables.student import Census, DistinctText
from beam_vllm._tables.student.pool import Lesson
from beam_vllm._tables.student.promise import Goal, NoStudent
from beam_vllm._tables.student.sample import key_of
from beam_vllm._tables.student.training import train

SHARE, RECALL = 0.95, 0.8


class Kind(NamedTuple):
    shares: tuple[float, ...]  # Of each label.
    clarity: float  # The chance that a word of a text is one of its label's own.
    noise: float  # The share of texts that the model labels by chance.
    is_sorted: bool = False
    has_duplicates: bool = False
    hidden: float = 0  # The share of one more label, which no word shows.


# The noise makes the budgets of errors bind, so that a trial can miss.
KINDS = {
    "easy": Kind((0.4, 0.3, 0.3), 0.9, 0.1),
    "hard": Kind((0.25, 0.25, 0.25, 0.25), 0.55, 0.15),
    "rare": Kind((0.58, 0.4, 0.02), 0.6, 0.12),
    "sorted": Kind((0.4, 0.3, 0.3), 0.7, 0.12, is_sorted=True),
    "duplicates": Kind((0.4, 0.3, 0.3), 0.7, 0.12, has_duplicates=True),
    "hidden": Kind((0.4, 0.3, 0.3), 0.9, 0.03, hidden=0.004),
}
_WORDS_OF_A_LABEL, _WORDS_OF_A_TEXT = 8, 3


class Result(NamedTuple):
    agreement: float
    least_recall: float
    requests: int
    texts: int  # The distinct ones, which a job with no student asks about.
    is_in_interval: bool


def table(kind: Kind, size: int, dice: np.random.Generator) -> tuple[list[str], np.ndarray]:
    """Texts of a few made-up words, and the model's label for each."""
    count = len(kind.shares)
    letters = dice.integers(97, 123, ((count + 1) * _WORDS_OF_A_LABEL, 3))
    words = np.array(["".join(map(chr, word)) for word in letters])
    topics = dice.choice(count, size, p=kind.shares)
    shape = (size, _WORDS_OF_A_TEXT)
    groups = np.where(dice.random(shape) < kind.clarity, topics[:, None], count)
    chosen = words[groups * _WORDS_OF_A_LABEL + dice.integers(_WORDS_OF_A_LABEL, size=shape)]
    by_chance = dice.choice(count, size, p=kind.shares)
    labels = np.where(dice.random(size) < kind.noise, by_chance, topics)
    labels[dice.choice(size, round(kind.hidden * size), replace=False)] = count
    order = np.argsort(labels) if kind.is_sorted else np.arange(size)
    return [f"{' '.join(row)} {n}" for n, row in enumerate(chosen[order].tolist())], labels[order]


def trial(name: str, seed: int, size: int = 3000) -> Result:
    kind, dice = KINDS[name], np.random.default_rng([seed, *name.encode()])
    texts, labels = table(kind, size, dice)
    rows = np.minimum(dice.zipf(1.8, size), 1000) if kind.has_duplicates else np.ones(size, int)
    questions = [
        DistinctText(key_of(text), count, text, place)
        for place, (text, count) in enumerate(zip(texts, rows.tolist(), strict=True))
    ]
    is_asked = np.zeros(size, bool)

    def ask(chosen: list[DistinctText]) -> np.ndarray:
        is_asked[places := [one.row for one in chosen]] = True
        return labels[places]

    label_count, census = labels.max() + 1, Census(rows.sum(), size, questions[0].size * rows.sum())
    lessons = [Lesson(f"label {label}", label) for label in range(label_count)]
    try:
        checked = train(questions, census, lambda: lessons, Goal(label_count, SHARE), ask)
    except NoStudent:
        return Result(1, 1, size, size, True)
    given, requests = labels.copy(), size
    left = [question for question in questions if not is_asked[question.row]]
    for question, chances in zip(left, checked.labels_for(left), strict=True):
        if chances is not None:
            given[question.row], requests = chances.argmax(), requests - 1
    is_same = given == labels
    agreement = np.average(is_same, weights=rows)
    recalls = np.bincount(labels, rows * is_same) / np.bincount(labels, rows)
    is_in_interval = checked.agreement.low <= agreement <= checked.agreement.high
    return Result(agreement, recalls.min(), requests, size, is_in_interval)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--texts", type=int, default=3000)
    args = parser.parse_args()
    print(
        "| Table | Share missed | A recall missed | Outside the interval | Agreement | Requests |"
    )
    for name in args.kinds:
        results = [trial(name, seed, args.texts) for seed in range(args.trials)]
        misses = collections.Counter[str]()
        for one in results:
            misses["share"] += one.agreement < SHARE
            misses["recall"] += one.least_recall < RECALL
            misses["interval"] += not one.is_in_interval
        cells = [f"{count / args.trials:.1%}" for count in misses.values()]
        cells.append(f"{statistics.fmean(one.agreement for one in results):.1%}")
        cells.append(f"{statistics.fmean(one.requests / one.texts for one in results):.0%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
