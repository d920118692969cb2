"""A local model for Beam's `EvaluateDecisions`, as a table job with several questions."""

import collections
import os
import threading
from collections.abc import Mapping
from typing import Any, Unpack

from beam_vllm._beam.handlers import HandlerKeywords, VLLMClassifyModelHandler
from beam_vllm._core import (
    DECODE_ADVICE,
    ConfigError,
    JobRow,
    Json,
    brief,
    cell_text,
    jsonable,
    row_error,
    shows_keywords,
)
from beam_vllm._steps import FailureLimit, LocalPass
from beam_vllm._tables.plan import Plan, build_plan
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.question.several import errors_naming
from beam_vllm._tasks import read_choices

try:
    from apache_beam.ml.inference import decision
except ImportError:  # It came with Beam 2.79, and the rest of `ml` works without it.
    decision = None

_Base: Any = decision.DecisionModel if decision else object
_TRUE, _FALSE = "true", "false"


class VLLMDecisionModel(_Base):
    """Answers the choice, boolean and score questions of Beam's `EvaluateDecisions`.

    Each answer has the model's probability for every label, from the machine's shared server. An
    element's questions are sent together, so that a long text is read once. An element that is no
    text is shown as JSON. If one of its questions fails, it raises a RowError.

    Example:
        model = VLLMDecisionModel("Qwen/Qwen3-8B")
        tickets | EvaluateDecisions(model, {"urgent": BooleanQuestion("It is urgent.")})
    """

    @shows_keywords
    def __init__(
        self,
        model_name: str,
        chat_template_path: str | os.PathLike[str] | None = None,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        system_prompt: str | None = None,
        **keywords: Unpack[HandlerKeywords],
    ) -> None:
        """Takes the arguments of `VLLMClassifyModelHandler`."""
        if decision is None:
            raise ConfigError("VLLMDecisionModel needs Apache Beam 2.79 or later. Upgrade Beam.")
        handler = VLLMClassifyModelHandler(
            model_name,
            chat_template_path,
            vllm_server_kwargs,
            system_prompt=system_prompt,
            **keywords,
        )
        self._model = handler.model_spec
        self._local = threading.local()

    def __getstate__(self) -> Json:
        return {"_model": self._model}

    def __setstate__(self, state: Json) -> None:
        self._model, self._local = state["_model"], threading.local()

    def evaluate(self, state: Any, questions: Mapping[str, Any]) -> Any:
        """Returns Beam's `DecisionResponse`, with an answer for each question."""
        if isinstance(state, bytes):
            raise ConfigError(f"The element {brief(state)} is bytes. {DECODE_ADVICE}")
        plan, (first, *others) = self._plan_for(questions)
        (stage,), text = (
            plan.stages,
            cell_text(state if isinstance(state, str) else jsonable(state)),
        )
        (outcome,) = first.outcomes([JobRow.of({"text": text})], others)
        item, answers = stage.answered(outcome.element, outcome.output), {}
        for (name, question), own in zip(questions.items(), plan.questions, strict=True):
            record = item.state(own.name).record
            assert record
            if record.problem:
                failure = record._replace(element=state).as_failure()
                advice = "To keep the other elements, use with_exception_handling()."
                raise row_error(failure, f"The question was {name!r}. {advice}")
            answers[name] = _answer_to(question, record.added)
        return decision.DecisionResponse(answers, self._model.settings.model, "vllm")

    def _plan_for(self, questions: Mapping[str, Any]) -> tuple[Plan, list[LocalPass]]:
        """Returns this thread's plan and passes for these questions, which seldom change."""
        if getattr(self._local, "questions", None) != questions:
            # Beam's names need not be those of columns, so the job has its own.
            own = {f"q{n}": _settings_of(*one) for n, one in enumerate(questions.items())}
            # Without the space, JSON that holds a conversation would be sent as its turns.
            settings = TableSettings(prompt="{text} ", questions=own)
            plan = build_plan(self._model, settings)
            steps = plan.answering_steps()
            passes = [LocalPass(one, FailureLimit(), collections.Counter()) for one in steps]
            self._local.ready = plan, passes
            self._local.questions = dict(questions)
        ready: tuple[Plan, list[LocalPass]] = self._local.ready
        return ready


def _settings_of(name: str, question: Any) -> Json:
    """Returns one of Beam's questions as one of a table job's."""
    words = str(getattr(question, "instructions", "")).replace("{", "{{").replace("}", "}}")
    if isinstance(question, decision.BooleanQuestion):
        # Asked for yes or no, a model leans far toward no.
        return {"prompt": f"True or false? {words}", "choices": [_TRUE, _FALSE]}
    if not isinstance(question, decision.ChoiceQuestion | decision.ScoreQuestion):
        raise ConfigError(
            f"The question {name!r} must be a ChoiceQuestion, a BooleanQuestion or a "
            f"ScoreQuestion, not {brief(question)}."
        )
    if not question.criteria or isinstance(question.criteria, str):
        raise ConfigError(f"The question {name!r} needs several criteria to choose from.")
    if isinstance(question, decision.ChoiceQuestion):
        choices = question.criteria
    else:
        choices = {str(level): one for level, one in enumerate(question.criteria)}
    with errors_naming(name):
        read_choices(choices, "criteria")
    return {"prompt": words, "choices": choices}


def _answer_to(question: Any, columns: Json) -> Any:
    probabilities, confidence = columns["probabilities"], columns["confidence"]
    if isinstance(question, decision.BooleanQuestion):
        return decision.BooleanAnswer(probabilities[_TRUE])
    if isinstance(question, decision.ChoiceQuestion):
        return decision.ChoiceAnswer(columns["answer"], probabilities, confidence)
    levels = {int(label): probability for label, probability in probabilities.items()}
    mean = sum(level * probability for level, probability in levels.items())
    return decision.ScoreAnswer(min(mean, max(levels)), levels, confidence)
