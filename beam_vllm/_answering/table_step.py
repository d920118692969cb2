"""One use of AddAnswers: a step from a table's rows to the same rows with their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from beam_vllm._answering.step import Step, make_step
from beam_vllm._tables import AnswerColumns, RequestBuilder, Steps, TableProgram
from beam_vllm._tasks import ModelSpec
from beam_vllm._types import ConfigError, Json, RowFault, is_too_long, must_be, set_to, setting


class TableStep(NamedTuple):
    step: Step
    builder: RequestBuilder
    columns: AnswerColumns


def make_table_step(
    model: ModelSpec,
    *,
    prompt: str | None = None,
    system: str | None = None,
    image: str | Sequence[str] | None = None,
    schema: Any = None,
    regex: str | None = None,
    choices: Sequence[str] | None = None,
    flatten: bool = True,
    reask: int | None = None,
    vote: int | None = None,
    too_long: str = "fail",
    combine_prompt: str | None = None,
    space_before_choice: bool = True,
    inference_args: Mapping[str, Any] | None = None,
    builder: RequestBuilder | None = None,
    **keywords: Any,
) -> TableStep:
    """Checks `AddAnswers`' arguments. A `builder` takes the place of the templates."""
    settings = _with_constraint(inference_args, schema=schema, regex=regex, choices=choices)
    step = make_step(model, inference_args=settings, **keywords)
    task = model.task(settings)
    images = [image] if isinstance(image, str) else image or ()
    builder = builder or RequestBuilder(
        task.name, prompt, system, images, settings.get("choices"), space_before_choice
    )
    steps = Steps(reask, vote, too_long, combine_prompt)
    steps.check(task.name, settings)
    columns = AnswerColumns(task.name, task.answer_schema(), flatten, steps.column_types)
    step = replace(
        step,
        request_fn=builder,
        program=TableProgram(builder, steps, task.name) if steps.are_needed else None,
        finish=columns.add_to,
        explain=_suggest_too_long,
        notes=builder.template_texts,
    )
    return TableStep(step, builder, columns)


def _with_constraint(inference_args: Any, **constraints: Any) -> Json:
    if not isinstance(inference_args, Mapping | None):
        raise must_be("inference_args", "a dict", inference_args)
    given = {name: value for name, value in constraints.items() if value is not None}
    if len(given) > 1:
        first, second, *_ = given
        raise ConfigError(
            setting(first) + " and " + setting(second) + " each decide the answer's form. Keep one."
        )
    for name in given.keys() & (inference_args or {}).keys():
        raise ConfigError(
            setting(name) + " is also in " + setting("inference_args") + ". Keep one."
        )
    return {**(inference_args or {}), **given}


def _suggest_too_long(fault: RowFault) -> RowFault:
    if not is_too_long(fault):
        return fault
    advice = (
        " For such rows, set "
        + set_to("too_long", "truncate")
        + " or "
        + set_to("too_long", "split")
        + "."
    )
    return RowFault(fault.kind, fault.message + advice, fault.raw)
