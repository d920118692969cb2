"""Turns a plan into the steps of a pipeline."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsSingleton
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.decorators import IOTypeHints
from apache_beam.utils.windowed_value import WindowedValue

from beam_vllm._beam.generate import NoteSaved, run_step
from beam_vllm._beam.metrics import StepMetrics
from beam_vllm._beam.shuffling import Origin
from beam_vllm._beam.streams import on_stream
from beam_vllm._beam.upstream import is_bounded
from beam_vllm._core import ConfigError, JobRow, Json, errors_spelled, pickling, setting
from beam_vllm._steps import FailureLimit
from beam_vllm._tables.passes import Passes
from beam_vllm._tables.plan import Plan
from beam_vllm._tables.stages.base import Stage, TableSample
from beam_vllm._tables.student import Census
from beam_vllm.engines import Endpoint

# A text's key, with its number of rows, its size, and its pickled `DistinctText`.
_Counted = tuple[bytes, tuple[int, int, bytes]]


class PlanOutput(NamedTuple):
    """What a plan's steps give."""

    # Between them these have a record for each row. A local runner would hold all the rows in
    # memory to flatten them, so that is left to a caller that needs it.
    records: list[beam.PCollection]
    # For each stage that learned from the table, by its id: one pickle of what it prepared.
    learned: dict[str, beam.PCollection]


def label_of(stage: Stage) -> str:
    """Returns the label of a stage's transform, which is a part of each of its steps' names."""
    return stage.name.title().replace("_", "") + stage.scope


def apply_plan(
    plan: Plan, rows: beam.PCollection, unreadable: Sequence[beam.PCollection] = ()
) -> PlanOutput:
    """Adds the steps of each stage to a pipeline of `JobRow`s. No model sees the `unreadable`."""
    open_rows, others = [rows], list(unreadable)
    learned: dict[str, beam.PCollection] = {}
    may_be_settled, may_have_answers = False, set[str]()  # The second has questions' names.
    earlier: Stage | None = None  # The last stage that needed a model.
    for stage in plan.stages:
        if stage.step or stage.needs_sample:
            is_split = may_be_settled or not stage.question  # Such a stage takes only some rows.
            taken, passed = _split(open_rows, stage) if is_split else (open_rows[0], [])
            ends, sides = is_bounded(taken), {}
            if stage.needs_sample and not ends:
                _refuse_stream(stage, plan)
            steps = [stage.step, *stage.beside] if stage.step else []
            limits = [plan.limit_of(one, has_answers=False, is_bounded=ends) for one in steps]
            # The rows that earlier answers leave are no fair sample, so their failures say little.
            if answered := may_have_answers.intersection(
                one.question for one, limit in zip(steps, limits, strict=True) if limit.first_rows
            ):
                sides["has_answers"] = AsSingleton(_any_answer(open_rows, stage, sorted(answered)))
            waits = ends and _needs_the_gpu_of(stage, earlier)
            run = _RunStage(stage if ends else _on_stream(stage, rows), limits, sides, waits=waits)
            given, *prepared = taken | label_of(stage) >> run
            open_rows, earlier = [given, *passed], stage if stage.step else earlier
            learned |= {stage.id: prepared[0]} if stage.needs_sample else {}
        else:
            outputs = _through_each([*open_rows, *others], stage)
            open_rows, others = outputs[: len(open_rows)], outputs[len(open_rows) :]
        may_be_settled = may_be_settled or stage.may_settle
        may_have_answers.update(one.question for one in stage.members if one.answers)
    records = [
        collection | f"Records{number}" >> beam.Map(plan.record_of).with_output_types(Any)
        for number, collection in enumerate([*open_rows, *others])
    ]
    return PlanOutput(records, learned)


def _through_each(collections: Sequence[beam.PCollection], stage: Stage) -> list[beam.PCollection]:
    """Applies a stage that needs no model to each of the collections."""
    label, sides = label_of(stage), {}
    if stage.has("prepare"):
        prepare = _Prepare(stage, FailureLimit())
        sides["prepared"] = AsSingleton(collections[0] | f"{label}Prepare" >> prepare)
    return [
        rows | f"{label}{number}" >> beam.ParDo(_ProcessFn(stage), **sides).with_output_types(Any)
        for number, rows in enumerate(collections)
    ]


def _split(
    collections: Sequence[beam.PCollection], stage: Stage
) -> tuple[beam.PCollection, list[beam.PCollection]]:
    """Returns the rows that a stage takes, and those that go past it."""
    label, taken, passed = label_of(stage), [], []
    for number, rows in enumerate(collections):
        # These are filters because the Dask runner ignores output tags.
        taken.append(rows | f"For{label}{number}" >> beam.Filter(_is_taken, stage, True))
        passed.append(rows | f"Past{label}{number}" >> beam.Filter(_is_taken, stage, False))
    return taken | f"AllFor{label}" >> beam.Flatten() if taken[1:] else taken[0], passed


def _is_taken(item: Any, stage: Stage, wanted: bool) -> bool:
    return stage.takes(item) == wanted


def _needs_the_gpu_of(stage: Stage, earlier: Stage | None) -> bool:
    """Whether two stages have different models, both of which run on the workers."""
    if not (earlier and earlier.step and stage.step) or earlier.turn == stage.turn:
        return False
    return not any(isinstance(step.model.engine, Endpoint) for step in (earlier.step, stage.step))


def _any_answer(
    collections: Sequence[beam.PCollection], stage: Stage, questions: list[str]
) -> beam.PCollection:
    """Gives one value, which says whether any row has an answer to one of a stage's questions."""
    label = f"Before{label_of(stage)}"
    found = [
        rows
        | f"{label}{number}" >> beam.Map(_has_answer, questions)
        | f"{label}Whole{number}" >> beam.WindowInto(GlobalWindows())
        | f"{label}Any{number}" >> beam.CombineGlobally(any)
        for number, rows in enumerate(collections)
    ]
    return found | f"{label}All" >> beam.Flatten() | label >> beam.CombineGlobally(any)


def _has_answer(item: Any, questions: list[str]) -> bool:
    records = (item.state(name).record for name in questions)
    return any(record and record.status != "failed" for record in records)


def _refuse_stream(stage: Stage, plan: Plan) -> None:
    with errors_spelled(plan.spelling):
        raise ConfigError(
            f"{setting(stage.name)} needs bounded input, as its promise is about the whole table. "
            "Leave it out on a stream."
        )


def _on_stream(stage: Stage, rows: beam.PCollection) -> Stage:
    """Returns a copy of a stage whose model takes only its share of the GPU, even to prepare."""
    stage = copy.copy(stage)
    if stage.step:
        stage.step = replace(stage.step, model=on_stream(stage.step.model, rows.pipeline))
    return stage


class _RunStage(beam.PTransform):
    """Gives the rows that a stage makes of those that it takes, and what it prepared, if anything.

    If it `waits`, a shuffle ends the work of the model before it, so that the two take turns.
    `limits` has one for each of its steps, and `sides` are the side inputs of those that ask.
    """

    def __init__(
        self, stage: Stage, limits: Sequence[FailureLimit], sides: Json, *, waits: bool
    ) -> None:
        super().__init__()
        self._stage, self._sides, self._waits = stage, sides, waits
        self._limits = limits or [FailureLimit()]

    def default_type_hints(self) -> IOTypeHints:
        return IOTypeHints.empty()  # Beam would read them from `expand`, and warn.

    def expand(self, rows: beam.PCollection) -> Any:
        stage = self._stage
        if self._waits:  # Beam's own pickler fails on a class that a worker cannot import.
            rows = rows | "Pack" >> beam.Map(pickling.dumps).with_output_types(bytes)
            rows = rows | "Wait" >> beam.Reshuffle() | "Unpack" >> beam.Map(_unpickled)
        prepared = (
            [rows | "Prepare" >> _Prepare(stage, self._limits[0])] if stage.has("prepare") else []
        )
        if stage.step and stage.asks:
            rows = rows | "Answer" >> _Ask(stage, self._limits, self._sides)
        if stage.needs_saved and stage.step and stage.step.checkpoint_dir:
            rows = rows | "Saved" >> NoteSaved(replace(stage.step.anew(), reports_saved=False))
        if stage.has("process"):
            sides = {"prepared": AsSingleton(prepared[0])} if prepared else {}
            process = beam.ParDo(_ProcessFn(stage), **sides)
            rows = rows | "Process" >> process.with_output_types(Any)
        return rows, *prepared


def _unpickled(data: bytes) -> Any:
    return pickling.loads(data)


class _Ask(beam.PTransform):
    def __init__(self, stage: Stage, limits: Sequence[FailureLimit], sides: Json) -> None:
        super().__init__()
        self._stage, self._limits, self._sides = stage, limits, sides

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        stage, (limit, *others) = self._stage, self._limits
        assert stage.step
        beside = list(zip(stage.beside, others, strict=True))
        return run_step(rows, stage.step, limit, stage.answered, beside, **self._sides)


class _Prepare(beam.PTransform):
    """Calls a stage's `prepare` on one worker, and gives a pickle of what that returns."""

    def __init__(self, stage: Stage, limit: FailureLimit) -> None:
        super().__init__()
        self._stage, self._limit = stage, limit

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        stage, sample = self._stage, []
        if stage.needs_sample:
            texts = (
                rows
                | "Texts" >> beam.FlatMap(_text_of, stage)
                | beam.WindowInto(GlobalWindows())
                | "CountEqual" >> beam.CombinePerKey(_merged)
            )
            total = beam.CombineGlobally(Census.total_of).with_output_types(Any)
            census = AsSingleton(texts | beam.Map(_census_of).with_output_types(Any) | total)
            sample = [AsIter(texts | "Sample" >> beam.Filter(_is_drawn, stage, census)), census]
        return rows.pipeline | beam.Impulse() | beam.Map(_prepared, stage, self._limit, *sample)


def _text_of(item: Any, stage: Stage) -> Iterable[_Counted]:
    if text := stage.text_of(item):
        yield text.key.to_bytes(8), (1, text.size, pickling.dumps(text))


def _merged(equal: Iterable[tuple[int, int, bytes]]) -> tuple[int, int, bytes]:
    merged = (0, 0, b"")
    for rows, size, text in equal:
        merged = (merged[0] + rows, size, text) if rows else merged
    return merged


def _census_of(text: _Counted) -> Census:
    _, (rows, size, _) = text
    return Census(rows, 1, rows * size)


def _is_drawn(text: _Counted, stage: Stage, census: Census) -> bool:
    return bool(stage.is_drawn(census, int.from_bytes(text[0]), text[1][0]))


def _prepared(
    _: Any,
    stage: Stage,
    limit: FailureLimit,
    drawn: Iterable[_Counted] = (),
    census: Census = Census(),  # noqa: B008
) -> bytes:
    texts = [pickling.loads(data)._replace(rows=rows) for _, (rows, _, data) in drawn]
    with Passes(lambda _: limit) as passes:
        prepared = stage.prepare(passes, TableSample(texts, census))
    if stage.answers and stage.step:
        metrics = StepMetrics()
        metrics.counts.update(passes.counts[stage.step.id])
        del metrics.counts["saved_answers"]  # The step that asks about the other rows counts them.
        metrics.report()
    return pickling.dumps(prepared)


class _ProcessFn(beam.DoFn):
    """Gives a stage the rows that it takes, in batches of its size, and passes on the others."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def setup(self) -> None:
        self._passes, self._is_loaded, self._prepared = Passes(), False, None

    def start_bundle(self) -> None:
        self._waiting: list[tuple[JobRow, Origin]] = []

    def process(
        self,
        item: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
        prepared: bytes | None = None,
    ) -> Iterable[Any]:
        stage = self._stage
        if prepared is not None and not self._is_loaded:
            self._is_loaded, self._prepared = True, pickling.loads(prepared)
        if not stage.takes(item):
            yield item
        elif stage.batch_size == 1:
            yield from stage.process([item], self._prepared, self._passes)
        else:
            self._waiting.append((item, Origin(timestamp, window, pane)))
            if len(self._waiting) >= stage.batch_size:
                yield from self._processed()

    def finish_bundle(self) -> Iterable[Any]:
        yield from self._processed()

    def _processed(self) -> Iterator[WindowedValue]:
        waiting, self._waiting = self._waiting, []
        if waiting:
            items = self._stage.process([item for item, _ in waiting], self._prepared, self._passes)
            for item, (_, origin) in zip(items, waiting, strict=True):
                yield origin.place(item)
