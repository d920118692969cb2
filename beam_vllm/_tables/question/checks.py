"""Refuses the settings of a question that its model's task, or its engine, cannot serve."""

from collections.abc import Collection, Sequence
from typing import Any

from beam_vllm._core import ConfigError, did_you_mean, must_be, set_to, setting, to_text
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tasks import ModelSpec, TableOptions, positive_int, read_choices
from beam_vllm.engines import Endpoint

_GENERATING = ("chat", "completions")
NOT_FOR_A_STUDENT = ("image", "schema", "regex", "multi_label", "answers_per_row", "vote")


def table_options(task: str, settings: TableSettings) -> TableOptions:
    """Returns what a table job adds to its requests, and raises if the task cannot give it."""
    fields = settings.request_fields
    can_switch = ("chat",) if settings.thinking else ("chat", "classify")
    if settings.thinking is not None and task not in can_switch:
        raise ConfigError(
            f"{set_to('thinking', settings.thinking)} has no effect with {set_to('task', task)}. "
            "Remove one of them."
        )
    for name in ("vote", "answers_per_row"):
        if (count := getattr(settings, name)) is None or (name == "vote" and not count):
            continue
        if positive_int(name, count) > 1 and task not in _GENERATING:
            raise ConfigError(
                f"{set_to(name, count)} needs generated answers, which "
                f"{set_to('task', task)} does not give."
            )
        for field, greedy in (("temperature", 0), ("top_k", 1)):
            if count > 1 and fields.get(field) == greedy:
                raise ConfigError(
                    f"{set_to(name, count)} needs samples that differ, so raise "
                    f"{setting(field)} above {greedy}."
                )
    if settings.multi_label and task not in _GENERATING:
        raise ConfigError(
            f"{set_to('task', task)} gives one label. For {set_to('multi_label', True)}, use "
            f"{set_to('task', 'chat')}, which gives a {setting('confidence')} too."
        )
    has_own = bool(settings.vote or settings.program) or task in ("classify", "select")
    wants_confidence = settings.confidence or settings.min_confidence is not None
    if wants_confidence and not has_own and task not in _GENERATING:
        raise ConfigError(f"{set_to('task', task)} gives no {setting('confidence')}.")
    is_sampled = settings.vote or (settings.answers_per_row or 1) > 1
    return TableOptions(settings.show_form, wants_confidence and not has_own, not is_sampled)


def check_examples(task: str, settings: TableSettings) -> None:
    if task in ("embeddings", "rerank"):
        raise ConfigError(f"{setting('examples')} has no effect with {set_to('task', task)}.")
    if settings.image:
        raise ConfigError(
            f"{setting('examples')} are chosen by their text, so they cannot serve "
            f"{setting('image')}. Remove one of them."
        )


def check_student(task: str, settings: TableSettings) -> None:
    student, choices = setting("student"), settings.request_fields.get("choices")
    if task not in (*_GENERATING, "classify"):
        raise ConfigError(f"{student} cannot serve {set_to('task', task)}. Remove one of them.")
    for name in NOT_FOR_A_STUDENT:
        if settings.is_given(name):
            raise ConfigError(
                f"{student} gives a row one label, by its text, so it cannot serve "
                f"{setting(name)}. Remove one of them."
            )
    if choices is None or len(read_choices(choices).labels) < 2:
        raise ConfigError(f"{student} needs two or more {setting('choices')}, for all the rows.")
    labels = read_choices(choices).labels
    for name in (
        one for one in labels_named(settings.student_may_miss, labels) if one not in labels
    ):
        raise ConfigError(
            f"{setting('student_may_miss')} names {name!r}, which is not among the "
            f"{setting('choices')}.{did_you_mean(name, labels)}"
        )
    if (settings.inference_args or {}).get("n", 1) != 1:
        raise ConfigError(f"{student} gives a row one label. Remove {setting('n')}.")


def labels_named(given: Any, labels: Sequence[str]) -> list[str]:
    """Returns the names in `student_may_miss`, as `labels` spell them. A text may list several."""
    if not isinstance(given, str | Collection | None):
        raise must_be("student_may_miss", "a label, or a list of them", given)
    names = [given] if isinstance(given, str) else list(map(to_text, given or ()))
    known = {label.strip(): label for label in labels}
    if len(names) == 1 and names[0].strip() not in known:
        names = names[0].split(",")
    return sorted({known.get(name.strip(), name) for name in names})


def check_can_think(model: ModelSpec, settings: TableSettings) -> None:
    """Raises if the engine cannot give an answer with a form after the model has thought.

    Only vLLM can be told to go on from a model's thinking. Other servers must see to that.
    """
    has_form = settings.schema or settings.regex or settings.choices
    is_provided_for = (
        model.engine.has_tokenizer
        or isinstance(model.engine, Endpoint)
        or any(name.startswith("reasoning-") for name in model.settings.flags)
    )
    if settings.thinking and has_form and not is_provided_for:
        raise ConfigError(
            f"On the {model.engine!r} engine, {set_to('thinking', True)} with a form needs the "
            f"server's own reasoning parser. Turn that on in {setting('vllm_server_kwargs')}."
        )
