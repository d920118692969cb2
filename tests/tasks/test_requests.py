"""All that a row can ask: settings, constraints, select, embeddings and images."""

import base64
import io
import itertools
import json

import openai
import pydantic
import pytest
from PIL import ExifTags, Image, ImageOps

from beam_vllm import (
    ConfigError,
    Generate,
    OpenAIChatMessage,
    Request,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
    VLLMSelectModelHandler,
)
from beam_vllm.testing import FakeEngine
from tests import bucket
from tests.scripted import Script
from tests.support import generate, infer


class Rating(pydantic.BaseModel):
    stars: int = pydantic.Field(ge=1, le=5)


def echoing(handler_class=VLLMCompletionsModelHandler, respond=None, **keywords):
    return handler_class("m", engine=FakeEngine(respond), on_error="return", **keywords)


def test_a_row_overrides_the_defaults_for_itself_only(chat, script):
    rows = [
        "plain",
        Request("own", max_tokens=2, top_k=1, seed=None, extra_body={"y": 2}, stop=openai.omit),
        Request("adapted", adapter="law"),
    ]
    defaults = {"max_completion_tokens": 9, "seed": 1, "extra_body": {"x": 1, "top_k": 5}}
    infer(rows, chat(adapters={"law": "/adapters/law"}), **defaults)
    sent = {k: {n: v for n, v in b.items() if n != "messages"} for k, b in script.bodies().items()}
    assert sent["plain"] == {"model": "m", "max_tokens": 9, "seed": 1, "x": 1, "top_k": 5}
    assert sent["own"] == {"model": "m", "max_tokens": 2, "top_k": 1, "x": 1, "y": 2}
    assert sent["adapted"]["model"] == "law"


_REFUSED = [
    ({"max_token": 5}, 'Did you mean "max_tokens"'),
    ({"max_new_tokens": 5}, 'Did you mean "max_tokens"'),
    ({"tools": []}, '"tools" is not a setting'),
    ({"stream": True}, "handler.client()"),
    ({"extra_body": {"stream": True}}, "handler.client()"),
    ({"temperature": float("nan")}, "finite"),
    ({"regex": "("}, "not a regular expression"),
    ({"schema": {"type": "nope"}}, "not a valid JSON Schema"),
    ({"schema": {"vendor": {"name": "string"}, "total": "number"}}, "constrains nothing"),
    ({"schema": {"name": "a", "schema": {"title": "A"}}}, "constrains nothing"),
    ({"schema": 5}, "pydantic model or a JSON Schema"),
    ({"choices": "yes"}, "list of texts"),
    ({"regex": "a", "choices": ["a"]}, "one constraint only"),
    ({"structured_outputs": {"regexp": "a"}}, 'Did you mean "regex"'),
    ({"best_of": 1, "n": 2}, "at least n"),
    ({"use_beam_search": True, "stop": ["."]}, "Beam search would ignore"),
    ({"length_penalty": 2}, "use_beam_search"),
    ({"adapter": "law"}, "no adapter 'law'"),
    ({"guided_decoding_backend": "outlines"}, "structured-outputs-config"),
]


@pytest.mark.parametrize(("settings", "complaint"), _REFUSED)
def test_bad_inference_args_are_refused_before_the_job(settings, complaint):
    for start in (
        lambda h: Generate(h, inference_args=settings),
        lambda h: infer([], h, **settings),
    ):
        with pytest.raises(ConfigError) as caught:
            start(echoing())
        assert complaint in str(caught.value)


def test_the_same_in_a_row_is_that_rows_failure():
    failures = infer([Request("a", **settings) for settings, _ in _REFUSED], echoing())
    for failure, (_, complaint) in zip(failures, _REFUSED, strict=True):
        assert (failure.kind, failure.attempts) == ("invalid_request", 0)
        assert complaint in failure.message


def test_old_and_other_spellings_are_translated(completions, script):
    schema = {"type": "object"}
    as_openai = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    cases = {
        "a": ({"guided_regex": "a+"}, {"regex": "a+"}),
        "b": ({"extra_body": {"guided_choice": ["b"]}}, {"choice": ["b"]}),
        "c": ({"guided_json": json.dumps(schema)}, {"json": schema}),
        "d": ({"guided_grammar": 'root ::= "d"'}, {"grammar": 'root ::= "d"'}),
        "e": ({"response_format": as_openai}, {"json": schema}),
        "f": ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        "g": ({}, {"regex": "default"}),
        "i": ({"schema": as_openai}, {"json": schema}),
        "j": ({"schema": as_openai["json_schema"] | {"strict": True}}, {"json": schema}),
        "k": ({"schema": {"name": "f", "parameters": schema}}, {"json": schema}),
        "h": ({"response_format": {"type": "text"}}, None),
    }
    rows = [Request(prompt, **settings) for prompt, (settings, _) in cases.items()]
    infer(rows, completions(on_error="return"), regex="default")
    for prompt, body in script.bodies().items():
        assert body.pop("structured_outputs", None) == cases[prompt][1]
        assert body == {"model": "m", "prompt": prompt}


@pytest.mark.parametrize("handler_class", [VLLMCompletionsModelHandler, VLLMChatModelHandler])
def test_structured_answers_are_validated_and_never_repaired(handler_class):
    schema = Rating.model_json_schema()
    valid = [
        (Request('{"stars": 4}', schema=Rating), Rating(stars=4)),
        (Request('{"stars": 4}', schema=schema), {"stars": 4}),
        (Request("éa", regex=r"\p{L}+"), "éa"),
        (Request("no", choices=["yes", "no"]), "no"),
    ]
    invalid = [
        Request('{"stars": 9}', schema=Rating),
        Request('{"stars": 9}', schema=schema),
        Request('Here it is: {"stars": 4}', schema=Rating),
        Request("NaN", schema={"type": "number"}),
        Request("12a", regex=r"\d+"),
        Request("no ", choices=["yes", "no"]),
    ]
    cut_off = Request("12 34", regex=r"[\d ]+", max_tokens=1)
    rows = [request for request, _ in valid] + invalid + [cut_off]
    answers = infer(rows, echoing(handler_class))
    assert [answer.parsed for answer in answers[:4]] == [parsed for _, parsed in valid]
    assert [(f.kind, f.raw) for f in answers[4:]] == [
        ("invalid_output", raw) for raw in [*(request.prompt for request in invalid), "12"]
    ]


@pytest.mark.parametrize("handler_class", [VLLMCompletionsModelHandler, VLLMChatModelHandler])
def test_best_of_keeps_the_highest_mean_logprob(handler_class):
    samples = itertools.cycle(
        [("a", [-2]), ("b b b", [-1, -1, -1]), ("c", [-5]), ("d d", [-1, -2])]
    )

    def respond(prompt):
        text, logprobs = next(samples)
        return {"text": text, "token_logprobs": None if prompt == "none" else logprobs}

    handler = echoing(handler_class, respond, max_in_flight=1)
    answer, unscored = infer(["x", "none"], handler, best_of=4, n=2)
    texts = [getattr(c, "text", None) or c.message.content for c in answer.choices]
    assert texts == ["b b b", "d d"]
    assert [(c.index, c.logprobs) for c in answer.choices] == [(0, None), (1, None)]
    assert unscored.kind == "server_error"


@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [
        ("date", "2024-02-29", ["2024-02-31", "20240229", "soon"]),
        ("time", "23:59:59Z", ["25:00:00Z", "23"]),
        ("date-time", "2024-02-29t10:00:00+01:00", ["2023-02-29T10:00:00Z", "2024-02-29"]),
    ],
)
def test_dates_and_times_must_exist(kind, valid, invalid):
    schema = {"type": "array", "items": {"format": kind}}
    rows = [json.dumps([text, None]) for text in (valid, *invalid)]
    answer, *failures = infer(rows, echoing(), schema=schema)
    assert answer.parsed == [valid, None]
    assert [failure.kind for failure in failures] == ["invalid_output"] * len(invalid)


def test_options_that_vllm_would_ignore_are_refused(chat, script):
    names = {"whitespace_pattern": " ?", "disable_any_whitespace": True}
    rows = [Request("{}", structured_outputs={"json": Rating, n: v}) for n, v in names.items()]
    for failure, name in zip(infer(rows, chat(on_error="return")), names, strict=True):
        assert (failure.kind, name in failure.message) == ("invalid_request", True)
    assert not script.log()


def test_a_pil_image_is_sent_upright(chat, script):
    images = [Image.frombytes("L", (3, 2), bytes(range(6))) for _ in range(8)]
    for orientation, image in enumerate(images, 1):
        image.getexif()[ExifTags.Base.Orientation] = orientation
    handler = chat()
    handler.run_inference([[OpenAIChatMessage("user", images)]], handler.load_model())
    for image, part in zip(images, script.log()[0]["body"]["messages"][0]["content"], strict=True):
        sent = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        upright = ImageOps.exif_transpose(image)
        assert (sent.size, sent.tobytes()) == (upright.size, upright.tobytes())


def test_null_texts_and_new_finish_reasons_are_results():
    reply = {"text": None, "finish_reason": "repetition"}
    (answer,) = infer(["a"], echoing(respond=lambda _: reply), use_beam_search=True, n=2)
    assert (answer.text, answer.parsed, answer.choices[1].finish_reason) == ("", None, "repetition")


@pytest.mark.parametrize(
    ("score", "scores", "index"), [("sum", [-3, -4], 0), ("mean", [-3, -2], 1)]
)
def test_select_scores_the_choices_own_tokens(score, scores, index):
    def per_token(text):
        return -3 if text.endswith("Rome") else -2

    handler = echoing(VLLMSelectModelHandler, per_token, score=score)
    choices = ["Rome", "New York"]
    # The trailing space merges into each choice's first token.
    selected, no_choices = infer([Request("The city is ", choices=choices), "bare"], handler)
    assert (selected.scores, selected.index, selected.choice) == (scores, index, choices[index])
    assert "choices" in no_choices.message


@pytest.mark.parametrize("logprobs", [None, [None, None], [-1]])
def test_select_never_scores_missing_logprobs(logprobs):
    handler = echoing(VLLMSelectModelHandler, lambda _: {"token_logprobs": logprobs})
    assert infer(["Say"], handler, choices=[" a", " b"])[0].kind == "server_error"


def test_embeddings_share_requests_while_a_bad_text_fails_alone(tmp_path, script):
    def respond(text, body):
        Script(tmp_path)(text, body)
        return [len(text), 1]

    rows = ["x" * length for length in range(1, 200)] + [[5, 6], Request("own", dimensions=2)]
    rows[70:70] = ["E400", "CRASH", None]
    handler = VLLMEmbeddingsModelHandler("m", engine=FakeEngine(respond))
    run = generate(range(len(rows)), handler, request_fn=lambda i: rows[i])
    assert run.kinds == {70: "invalid_request", 71: "engine_crash", 72: "invalid_request"}
    vectors = {result.example: result.inference for result in run.results}
    lengths = {i: len(row) if isinstance(row, str) else 3 for i, row in enumerate(rows)}
    assert vectors == {i: [lengths[i], 1] for i in lengths.keys() - run.kinds.keys()}
    assert max(len(entry["body"]["input"]) for entry in script.log()) == 32
    assert script.asked().count("CRASH") <= 10


def test_images_come_from_bytes_pil_and_any_filesystem(chat, script, tmp_path):
    image, path = Image.new("RGB", (2, 2), "red"), tmp_path / "red.png"
    image.save(path)
    parts = [
        path.read_bytes(),
        image,
        image.convert("CMYK"),
        path,
        {"type": "image", "image": bucket.url(path)},
        {"type": "image_url", "image_url": {"url": str(path), "detail": "low"}},
    ]
    infer([[OpenAIChatMessage("user", ["Colour?", *parts])]], chat())
    text, *sent = script.log()[0]["body"]["messages"][0]["content"]
    assert text == {"type": "text", "text": "Colour?"}
    assert (len(sent), sent[-1]["image_url"]["detail"]) == (len(parts), "low")
    for part in sent:
        data = base64.b64decode(part["image_url"]["url"].removeprefix("data:image/png;base64,"))
        assert Image.open(io.BytesIO(data)).getpixel((0, 0)) == (255, 0, 0)


def test_only_allowed_domains_reach_the_server(chat, script):
    def asking(part):
        return [{"role": "user", "content": [part]}]

    refused = [
        {"type": "image_url", "image_url": {"url": "http://other.invalid/a.png"}},
        {"image_url": "HTTPS://pictures.invalid.other.invalid/a.png"},
        {"type": "image", "image": "http://pictures.invalid@other.invalid/a.png"},
        {"type": "video_url", "video_url": {"url": "http://other.invalid/a.mp4"}},
        {"type": "image", "image": __file__},
        {"type": "image", "image": "/no/such.png"},
    ]
    allowed = {"type": "image_url", "image_url": {"url": "https://pictures.invalid/a.png"}}
    handler = chat(None, {"allowed-media-domains": ["pictures.invalid"]}, on_error="return")
    *failures, _ = infer(map(asking, [*refused, allowed]), handler)
    assert [failure.kind for failure in failures] == ["invalid_request"] * len(refused)
    assert "allowed-media-domains" in failures[0].message
    assert [entry["body"]["messages"] for entry in script.log()] == [asking(allowed)]
