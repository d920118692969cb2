"""`VLLMDecisionModel` under Beam's own `EvaluateDecisions`."""

import apache_beam as beam
import pytest

from beam_vllm import ConfigError
from beam_vllm.ml import VLLMDecisionModel
from beam_vllm.testing import FakeEngine
from tests.support import finish, pipeline

decision = pytest.importorskip("apache_beam.ml.inference.decision")
QUESTIONS = {
    "which team?": decision.ChoiceQuestion("Who {takes} it?", {"billing": "Bills", "other": ""}),
    "error": decision.BooleanQuestion("It is urgent."),
    "anger": decision.ScoreQuestion("How angry?", ["Calm", "Cross", "Furious"]),
}


def weights(prompt):
    if "bad" in prompt:
        raise ValueError("the prompt is too long")
    if "Who {takes} it?" in prompt and "billing: Bills" in prompt:
        return {"billing": 0.9, "other": 0.1} if "paid" in prompt else {"other": 1}
    return {"true": 0.25, "false": 0.75} if "urgent" in prompt else {"0": 0.1, "1": 0.3, "2": 0.6}


@pytest.fixture
def model():
    return VLLMDecisionModel("m", engine=FakeEngine(weights), keep_warm=5)


def test_each_kind_of_question_gets_its_probabilities_and_a_bad_element_fails_alone(model):
    p = pipeline()
    ask = decision.EvaluateDecisions(model, QUESTIONS).with_exception_handling()
    good, bad = (
        p
        | beam.Create(
            [
                "I paid",
                [{"role": "user", "content": "paid"}, {"role": "assistant", "content": "Hm"}],
                "bad",
                "",
            ]
        )
        | ask
    )
    outputs = finish(p, good, bad | beam.Keys())
    assert sorted(outputs.failures) == ["", "bad"] and len(outputs.results) == 2
    for result in outputs.results:
        team, urgent, anger = map(result.response.answers.get, QUESTIONS)
        assert (team.choice, team.confidence) == ("billing", pytest.approx(0.9))
        assert team.probabilities == pytest.approx({"billing": 0.9, "other": 0.1})
        assert urgent.probability == pytest.approx(0.25)
        assert (anger.score, anger.probabilities[2]) == pytest.approx((1.5, 0.6))
        assert (result.response.model, result.response.provider) == ("m", "vllm")


def test_it_takes_other_questions_from_one_call_to_the_next(model):
    for name in QUESTIONS:
        assert list(model.evaluate("Hi", {name: QUESTIONS[name]}).answers) == [name]


@pytest.mark.parametrize(
    "question",
    ["Is it?", decision.ChoiceQuestion("Which?", {}), decision.ChoiceQuestion("?", {1: "a"})],
)
def test_a_question_that_cannot_be_asked_is_named(model, question):
    with pytest.raises(ConfigError, match="mine"):
        model.evaluate("Hi", {"mine": question})
