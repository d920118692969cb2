"""The handlers under RunInference."""

import importlib
import inspect
import json
import pickle
import sys
import threading
import time

import apache_beam as beam
import openai.types.chat
import pytest
from apache_beam.ml.inference.base import KeyedModelHandler, PredictionResult, RunInference

import beam_vllm
from beam_vllm import (
    ConfigError,
    Failure,
    OpenAIChatMessage,
    PostProcessor,
    Request,
    RowError,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
)
from beam_vllm.testing import FakeEngine
from tests.scripted import answer_to
from tests.support import Sink, infer, pipeline


@pytest.fixture
def vllm_inference(monkeypatch):
    """Beam's own handlers, without the ten seconds in which they would import vLLM."""
    monkeypatch.setitem(sys.modules, "vllm", None)
    return importlib.import_module("apache_beam.ml.inference.vllm_inference")


def test_results_are_openai_types_in_input_order():
    def slower_for_earlier(prompt):
        time.sleep((50 - int(prompt)) / 500)
        return f"re {prompt}"

    handler = VLLMCompletionsModelHandler("m", engine=FakeEngine(slower_for_earlier))
    answers = infer(map(str, range(50)), handler)
    assert [answer.choices[0].text for answer in answers] == [f"re {i}" for i in range(50)]
    assert isinstance(answers[0], openai.types.Completion)
    assert "parsed" not in answers[0].model_dump()
    assert pickle.loads(pickle.dumps(answers[0])) == answers[0]


def test_chat_takes_every_form_of_conversation(chat, script, vllm_inference):
    beams_own = vllm_inference.OpenAIChatMessage("user", "d")
    own_system = [{"role": "system", "content": "own"}, {"role": "user", "content": "c"}]
    rows = ["a", [OpenAIChatMessage("user", "b")], own_system, (beams_own,)]
    answers = infer(rows, chat(system_prompt="Be brief."))
    assert [answer.text for answer in answers] == [answer_to(prompt) for prompt in "abcd"]
    assert isinstance(answers[0], openai.types.chat.ChatCompletion)
    bodies = script.bodies()
    assert bodies["a"]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a"},
    ]
    assert bodies["c"]["messages"] == own_system


def test_keys_and_pre_and_postprocessing(completions):
    handler = (
        KeyedModelHandler(completions())
        .with_preprocess_fn(lambda pair: (pair[0], pair[1].upper()))
        .with_postprocess_fn(lambda pair: (pair[0], pair[1].inference.text))
    )
    with pipeline() as p:
        sink = Sink(p | beam.Create([(1, "a"), (2, "b")]) | RunInference(handler))
    assert sorted(sink.read()) == [(1, answer_to("A")), (2, answer_to("B"))]


@pytest.mark.parametrize("options", [{}, {"timeout": 60}, {"use_subprocess": True}])
def test_exception_handling_dead_letters_the_bad_row_alone(completions, options):
    with pipeline() as p:
        step = RunInference(completions()).with_exception_handling(**options)
        good, bad = p | beam.Create(["a", "E400", "b"]) | step
        sinks = Sink(good), Sink(bad.failed_inferences)
    assert sorted(result.example for result in sinks[0].read()) == ["a", "b"]
    ((batch, (kind, message, _)),) = sinks[1].read()
    assert (batch, kind, bad.failed_postprocessing) == (["E400"], RowError, [])
    assert "too long" in message


def test_a_dead_letter_keeps_its_key_and_reaches_no_code_of_the_users(completions):
    plain = completions()
    handler = KeyedModelHandler(plain).with_postprocess_fn(lambda pair: pair[1].inference.text)
    monitor = beam.Map(lambda pair: pair[1].inference.text)
    with pipeline() as p:
        step = RunInference(handler, monitoring_transform=monitor).with_exception_handling()
        good, bad = p | beam.Create([(1, "a"), (2, "E400")]) | step
        sinks = map(Sink, [good, bad.failed_inferences | beam.Keys(), *bad.failed_postprocessing])
        sinks = list(sinks)
    assert [sink.read() for sink in sinks] == [[answer_to("a")], [[(2, "E400")]], []]
    with pytest.raises(RowError):  # The handler itself is as it was.
        infer(["E400"], plain)


def test_the_threshold_of_dead_letters_counts_rows(completions):
    def run(**options):
        with pipeline() as p:
            step = RunInference(completions()).with_exception_handling(**options)
            _ = p | beam.Create(["a", "b", "c", "E400"]) | step

    run(threshold=0.3)
    with pytest.raises(ValueError, match="1 / 4"):
        run(threshold=0.2)
    with pytest.raises(RowError):
        run(exc_class=KeyError)


def test_a_bad_row_raises_with_the_way_out(completions):
    with pytest.raises(RowError, match=r'(?s)bad E400.*too long.*on_error="return"'):
        infer(["a", "bad E400"], completions())


def test_a_returned_failure_leaves_its_neighbours_alone(completions):
    first, refused, empty, last = infer(["a", "E400", "", "b"], completions(on_error="return"))
    assert (first.text, last.text) == (answer_to("a"), answer_to("b"))
    assert (refused.example, refused.kind, refused.attempts) == ("E400", "invalid_request", 1)
    assert empty == Failure("", "invalid_request", "The prompt is empty.", 0, None)


def test_the_handlers_recover_from_a_crash_too(completions):
    rows = ["a", "CRASH ONCE", "b"]
    assert [answer.text for answer in infer(rows, completions())] == list(map(answer_to, rows))


@pytest.mark.parametrize("name", ["VLLMCompletionsModelHandler", "VLLMChatModelHandler"])
def test_takes_all_of_beams_arguments(vllm_inference, name):
    theirs = inspect.signature(getattr(vllm_inference, name)).parameters.values()
    positional = [p.name for p in theirs if p.kind is p.POSITIONAL_OR_KEYWORD]
    ours = getattr(beam_vllm, name)
    assert list(inspect.signature(ours).parameters)[: len(positional)] == positional
    defaults = {p.name: p.default for p in theirs} | {"model_name": "m"}
    assert ours(**defaults).batch_elements_kwargs()["min_batch_size"] >= 4096


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ({}, [6]),
        ({"max_batch_size": 4}, [4, 2]),
        ({"min_batch_size": 2, "max_batch_size": 2}, [2, 2, 2]),
        ({"max_batch_weight": 9, "element_size_fn": len}, [3, 3]),
        ({"max_batch_size": 6, "element_size_fn": len}, [2, 2, 2]),
    ],
)
def test_batching_arguments_keep_their_meaning(arguments, sizes):
    kwargs = VLLMCompletionsModelHandler("m", **arguments).batch_elements_kwargs()
    with pipeline() as p:
        sink = Sink(p | beam.Create(["abc"] * 6) | beam.BatchElements(**kwargs) | beam.Map(len))
    assert sink.read() == sizes


def test_default_batches_are_bounded_in_bytes():
    kwargs = VLLMChatModelHandler("m").batch_elements_kwargs()
    row = ("key", Request([OpenAIChatMessage("user", "x" * 30_000_000)]))
    assert 30_000_000 < kwargs["element_size_fn"](row) < kwargs["max_batch_weight"] < 100_000_000


@pytest.mark.parametrize("slots", [32, 256, 1024])
def test_fills_every_slot_without_tuning(slots):
    def wait_for_a_full_engine(prompt, _gate={}):  # noqa: B006
        _gate.setdefault(0, threading.Barrier(slots)).wait(60)
        return "full"

    engine = FakeEngine(wait_for_a_full_engine)
    handler = VLLMCompletionsModelHandler("m", {"max-num-seqs": slots}, engine=engine)
    assert {answer.text for answer in infer(map(str, range(slots)), handler)} == {"full"}


def test_template_is_read_through_beams_filesystems(chat, bucket):
    template = bucket.write("t.jinja", b"{{ messages }}")
    assert infer(["a"], chat(template))[0].text == answer_to("a")


def test_a_missing_template_is_one_error_and_no_dead_letter(chat, script):
    with pytest.raises(ConfigError, match=r"chat_template_path '/no/such\.jinja'"), pipeline() as p:
        _ = p | beam.Create(["a"]) | RunInference(chat("/no/such.jinja")).with_exception_handling()
    assert not script.log()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"use_dynamo": True}, "use_dynamo"),
        ({"on_error": "skip"}, '"raise" or "return"'),
        ({"max_in_flight": 0}, "max_in_flight"),
        ({"stall_timeout": -1}, "stall_timeout"),
        ({"request_timeout": "5"}, "request_timeout"),
        ({"engine": "vllm"}, "beam_vllm.engines"),
        ({"model_name": ""}, "model_name"),
        ({"vllm_server_kwargs": {"port": 8000}}, 'Remove "port"'),
        ({"vllm_server_kwargs": {"seed": object()}}, "seed"),
        ({"vllm_server_kwargs": {"max_num_seqs": "many"}}, "max-num-seqs"),
        ({"vllm_server_kwargs": "--enforce-eager"}, "must be a dict"),
        ({"chat_template_path": {"dtype": "half"}}, "vllm_server_kwargs="),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, complaint):
    with pytest.raises(ConfigError, match=complaint):
        VLLMChatModelHandler(**{"model_name": "m", **arguments})


def test_a_mistyped_keyword_gets_the_nearest():
    with pytest.raises(TypeError, match='Did you mean "stall_timeout"'):
        VLLMChatModelHandler("m", stall_timout=1)


def test_post_processor_writes_one_line_for_each(chat):
    conversation = [OpenAIChatMessage("user", "two\nlines\u2028")]
    result = PredictionResult(conversation, infer([conversation], chat())[0])
    failure = Failure("\ud800", "timeout", "Too slow.", 1)

    def line(element, *format):
        (text,) = PostProcessor(*format).process(element)
        assert len(text.encode().decode().splitlines()) == 1 or format == ("raw",)
        return text

    assert line(result) == r"user: two\nlines\u2028 => answer to two\nlines"
    assert line(("k", result)).startswith("k: user:")
    assert line(failure) == r"\ud800 => FAILED (timeout): Too slow."
    assert line(result, "raw") == str(result.example) + ": " + str(result.inference)
    assert json.loads(line(failure, "jsonl"))["error"]["kind"] == "timeout"
    assert json.loads(line(result, "jsonl")) == {
        "example": [{"role": "user", "content": "two\nlines\u2028"}],
        "answer": "answer to two\nlines\u2028",
        "finish_reason": "stop",
        "prompt_tokens": 3,
        "completion_tokens": 5,
    }


def test_client_shares_the_server_and_follows_a_restart(completions, script, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    handler = completions()
    infer(["a"], handler)
    with handler.client() as client:

        def ask(prompt, **arguments):
            messages = [{"role": "user", "content": prompt}]
            return client.chat.completions.create(model="m", messages=messages, **arguments)

        assert [card.id for card in client.models.list()] == ["m"]
        pieces = [chunk.choices[0].delta.content for chunk in ask("b", stream=True)]
        assert pieces == ["answer", " to", " b", ""]
        assert len(script.pids()) == 1
        assert ask("CRASH ONCE").choices[0].message.content == answer_to("CRASH ONCE")
