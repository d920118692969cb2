"""Trains the student on the model's labels for as long as that pays, and then has it checked."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from beam_vllm._tables.student import promise, rare_labels
from beam_vllm._tables.student.check import Checked, check
from beam_vllm._tables.student.classifier import Calibration
from beam_vllm._tables.student.pool import Ask, Lesson, Pool
from beam_vllm._tables.student.promise import Goal, NoStudent
from beam_vllm._tables.student.sample import Census, DistinctText

_FEWEST_TEXTS = 500
_FIRST_SAMPLE, _FIRST_FOR_A_LABEL, _LARGEST_FIRST_SAMPLE = 100, 8, 4_000
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 200, 1_000
_SMALLEST_ROUND, _GROWTH, _MOST_LEARNED = 100, 0.3, 20_000
_LEAST_SAVING = 0.05  # Of the requests.
# A student that shows no saving is given up once the model has answered this much of the table.
_FEWEST_TRIED, _SHARE_TRIED = 1_000, 0.05
# By chance, a check may find more of a label's errors than expected, or fewer. Bad luck costs more
# requests than good luck saves, so the check's size is planned for this many standard deviations.
_BAD_LUCK = 1.0


class _Forecast(NamedTuple):
    """What would come of stopping now, if the student's own probabilities are right."""

    requests: float  # For the whole table.
    left_for_model: np.ndarray  # Their places in the pool, the most instructive first.
    check_rate: float
    is_rare: np.ndarray  # For each label, whether the check would be unable to vouch for it.
    costly_labels: list[int]


def train(
    drawn: Sequence[DistinctText],
    census: Census,
    lessons: Callable[[], Sequence[Lesson]],
    goal: Goal,
    ask: Ask,
) -> Checked:
    """Trains a student and checks it.

    The `lessons` must have every label. Raises NoStudent if one would not pay, or is not safe.
    """
    if reason := _why_no_student(census, goal):
        raise NoStudent(reason)
    is_in_pool = census.is_in_pool([one.key for one in drawn], [one.rows for one in drawn])
    if is_in_pool.sum() < 2 * _FEWEST_HELD_OUT:
        raise NoStudent("nearly all of the table's rows repeat a few texts")
    pool = Pool(drawn, census, lessons(), goal.label_count, ask)
    calibration, forecast = _learn(pool, goal)
    learned = rare_labels.search(pool, forecast.is_rare)
    return check(pool, goal, learned, calibration, forecast.check_rate)


def fewest_requests(census: Census, goal: Goal) -> float:
    """Returns about how many texts the model is asked about, however easy the table is."""
    if _why_no_student(census, goal):
        return census.texts
    first = _first_sample(census, goal)
    rate = census.check_rates(goal.share, census.rows, has_unmet=False)[0]
    return first + (census.texts - first) * rate


def _why_no_student(census: Census, goal: Goal) -> str | None:
    """Returns the reason if a table of this size can have no student, whatever its texts say."""
    if census.texts < _FEWEST_TEXTS:
        return (
            f"there are {census.texts:,} distinct rows to ask about, and it needs {_FEWEST_TEXTS}"
        )
    if not goal.can_be_checked(census.rows, census.check_rates(goal.share)[-1]):
        return f"a check of this table cannot vouch for a share of {goal.share:g}"
    return None


def _held_out(census: Census) -> int:
    """Returns how many random texts show the student how often it errs, while it is learning."""
    return min(
        max(_FEWEST_HELD_OUT, census.texts // 60), _MOST_HELD_OUT, int(census.pool_size) // 4
    )


def _first_sample(census: Census, goal: Goal) -> int:
    """Returns how many random texts come first. A large table can afford to find rare labels."""
    size = max(_FIRST_SAMPLE, _FIRST_FOR_A_LABEL * goal.label_count, census.texts // 250)
    return _held_out(census) + min(size, _LARGEST_FIRST_SAMPLE, census.texts // 3)


def _learn(pool: Pool, goal: Goal) -> tuple[Calibration, _Forecast]:
    """Asks in rounds about the rows that the student would have to leave to the model anyway."""
    texts = pool.census.texts
    pool.ask_about(np.arange(min(_first_sample(pool.census, goal), pool.size)), is_random=True)
    held_out = pool.labelled[pool.labelled < _held_out(pool.census)]
    if len(held_out) < _FEWEST_HELD_OUT / 4:
        raise NoStudent("the model failed most rows of the first sample")

    while True:
        classifier = pool.classifier_of(np.setdiff1d(pool.labelled, held_out))
        scores, log_shares = classifier.scores(pool.encoded.features), classifier.log_shares
        calibration = Calibration.fit(scores[held_out], log_shares, pool.labels[held_out])
        forecast = _forecast(pool, goal, calibration.probabilities(scores, log_shares))

        asked = int(pool.is_asked.sum())
        is_useful = forecast.requests < (1 - _LEAST_SAVING) * texts
        is_hopeless = not is_useful and asked > max(_FEWEST_TRIED, _SHARE_TRIED * texts)
        # Only half of those rows, as what they teach may make the other half needless.
        size = max(_SMALLEST_ROUND, int(_GROWTH * (asked - len(held_out))))
        size = min(size, len(forecast.left_for_model) // 2, _MOST_LEARNED - asked)
        if size < _SMALLEST_ROUND / 2 or is_hopeless:
            break
        pool.ask_about(forecast.left_for_model[:size])

    if not is_useful:
        if forecast.costly_labels:
            raise NoStudent.for_labels(forecast.costly_labels)
        raise NoStudent(f"after {asked:,} of the model's answers it was sure of too few rows")
    return calibration, forecast


def _forecast(pool: Pool, goal: Goal, chances: np.ndarray) -> _Forecast:
    """Returns the forecast for the best size of the check, from the chances of the pool's texts."""
    census, unasked, asked = pool.census, pool.unasked, pool.is_asked.sum()
    chances, texts, own_rows = chances[unasked], pool.stands_for[unasked], pool.rows[unasked]
    risks, known = promise.risks_of(chances), pool.rows_by_label(pool.rows)
    label_rows = known + (texts * own_rows) @ chances
    # A small label may be missed in fewer rows, so a doubt about it counts for more.
    doubts = risks[:, 1:] @ np.maximum(label_rows, 1) ** -0.5
    label_rows *= known > 0

    def at_rate(rate: float, bad_luck: float = 0) -> _Forecast:
        allowed, is_rare = goal.allowed_errors(census.rows, label_rows, rate)
        # A limit stands at the first error that is not allowed.
        stops = allowed + 1
        stops[1:] *= np.maximum(1 - bad_luck / np.sqrt(stops[1:]), 0.25)
        stops[1:][is_rare] = np.inf  # The chances of a label with so few rows are mere guesses.
        errors = risks * (texts * own_rows * rate)[:, None]
        limits = promise.limits(risks, errors, stops, goal.most_risk)
        is_taken = promise.is_taken(risks, limits)
        saved = (texts * (1 - rate) ** own_rows)[is_taken].sum() / max(1, texts.sum())
        left = np.flatnonzero(~is_taken)
        return _Forecast(
            asked + (census.texts - asked) * (1 - saved),
            unasked[left[np.argsort(-doubts[left], kind="stable")]],
            rate,
            is_rare,
            promise.costly_labels(risks, limits),
        )

    rarest = label_rows[(known > 0) & goal.is_protected].min(initial=census.rows)
    rates = census.check_rates(goal.share, rarest, has_unmet=not known[goal.is_protected].all())
    return at_rate(min(rates, key=lambda rate: at_rate(rate, _BAD_LUCK).requests))
