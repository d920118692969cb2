"""Labels with a confidence."""

import pytest

import beam_vllm
from beam_vllm import ConfigError, Request, VLLMClassifyModelHandler, VLLMSelectModelHandler
from beam_vllm.engines import Command, LlamaCpp, SGLang, Spyre
from beam_vllm.testing import FakeEngine
from tests.support import generate, infer


def classifier(weights, log=None, **keywords):
    def respond(prompt):
        if log:
            with open(log, "a") as file:
                file.write(".")
        return weights

    return VLLMClassifyModelHandler("m", engine=FakeEngine(respond), on_error="return", **keywords)


def test_a_label_may_start_another_and_be_in_any_script():
    weights = {
        "card": 0.1,
        "card lost": 0.35,
        "card lost abroad": 0.05,
        "退款 请求": 0.3,
        "Well, I": 0.2,
    }
    labels = list(weights)[:4]
    (answer,) = infer([Request("Where is it?", choices=labels)], classifier(weights))
    assert answer.probabilities == pytest.approx({label: weights[label] / 0.8 for label in labels})
    assert (answer.choice, answer.text) == ("card lost", "card lost")
    assert (answer.confidence, answer.label_share) == pytest.approx((0.35 / 0.8, 0.8))


def test_unlikely_forks_stay_unread_among_a_thousand_labels(tmp_path):
    labels = [f"group{n // 5} item{n % 5}" for n in range(1000)]
    handler = classifier({labels[777]: 0.995, labels[3]: 0.005}, tmp_path / "reads")
    (answer,) = infer(["a"], handler, choices=labels)
    assert (answer.choice, list(answer.probabilities)) == (labels[777], labels)
    assert answer.confidence == pytest.approx(0.995)
    assert sum(answer.probabilities.values()) == pytest.approx(1)
    assert (tmp_path / "reads").read_text() == "..."  # Two requests for the 200 groups, and one.


def test_labels_that_start_differently_take_one_read_and_resume(tmp_path):
    handler = classifier({"no": 1}, tmp_path / "reads")
    keywords = {"inference_args": {"choices": ["yes", "no"]}, "checkpoint_dir": tmp_path / "saved"}
    for _ in range(2):
        assert generate("ab", handler, **keywords).texts == {"a": "no", "b": "no"}
    assert (tmp_path / "reads").read_text() == ".."


def test_a_low_share_is_warned_of(caplog):
    infer("abcde", classifier({"yes": 0.02, "no": 0.01, "Sure": 0.97}), choices=["yes", "no"])
    assert "labels hold only 3%" in caplog.text
    assert "rather write 'Sure'" in caplog.text


def test_a_table_reads_after_a_cue_if_the_model_would_not_begin_with_a_label():
    weights = {"no": 0.02, "yes": 0.01, "Answer: yes": 0.6, "Answer: no": 0.2, "The topic": 0.17}
    (row,) = beam_vllm.run(["a"], classifier(weights), choices=["yes", "no"])
    assert (row["answer"], row["confidence"]) == ("yes", pytest.approx(0.75))


def test_a_table_shows_the_labels():
    def respond(_, body):
        return "no" if "- yes\n- no" in body["messages"][0]["content"] else "yes"

    handler = VLLMClassifyModelHandler("m", engine=FakeEngine(respond))
    assert beam_vllm.run(["a"], handler, choices=["yes", "no"])[0]["answer"] == "no"


def test_bad_rows_fail_alone():
    image = [{"role": "user", "content": [b"GIF89a", "What?"]}]
    rows = ["no labels", Request(image, choices=["a"]), Request("word " * 50, choices=["a"])]
    handler = classifier({"a": 1}, vllm_server_kwargs={"max-model-len": 20})
    *failures, fine = infer([*rows, Request("fine", choices=["a", "b"])], handler)
    for failure, said in zip(failures, ["choices", "only text", "context holds 20"], strict=True):
        assert (failure.kind, said in failure.message) == ("invalid_request", True)
    assert fine.choice == "a"


@pytest.mark.parametrize("engine", [SGLang(), LlamaCpp(), Spyre(), Command(["server", "{port}"])])
def test_other_engines_refuse_by_name(engine):
    with pytest.raises(ConfigError, match='does not support "classify"'):
        VLLMClassifyModelHandler("m", engine=engine)


def test_select_has_probabilities_and_token_counts():
    handler = VLLMSelectModelHandler("m", engine=FakeEngine(lambda text: -1 if "b" in text else -2))
    (answer,) = infer(["Pick"], handler, choices=[" a", " b"])
    assert answer.probabilities == pytest.approx({" a": 0.2689, " b": 0.7311}, abs=1e-4)
    assert (answer.confidence, answer.prompt_tokens) == (answer.probabilities[" b"], 5)
