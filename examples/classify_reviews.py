"""Classifies reviews into a pydantic model, then drafts replies on the same server."""

import argparse
from typing import Literal

import apache_beam as beam
import pydantic
from apache_beam.ml.inference.base import PredictionResult

from beam_vllm import Generate, Request, VLLMChatModelHandler

REVIEWS = [
    "The kettle boils fast and looks great. I love it.",
    "It arrived broken, and nobody answered my emails.",
    "Does the job, though the lid is a bit stiff.",
]


class Verdict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    sentiment: Literal["positive", "mixed", "negative"]
    stars: Literal[1, 2, 3, 4, 5]


def classify(review: str) -> Request:
    return Request(f"Give this review's sentiment and stars, as JSON: {review}", schema=Verdict)


def draft_reply(classified: PredictionResult) -> str:
    sentiment = classified.inference.parsed.sentiment
    return f"Reply in one sentence to this {sentiment} review: {classified.example}"


def show(reply: PredictionResult) -> None:
    review, verdict = reply.example.example, reply.example.inference.parsed
    print(f"{review} | {verdict} | {reply.inference.text!r}")


def main(model: str) -> None:
    handler = VLLMChatModelHandler(model)
    settings = {"temperature": 0, "max_tokens": 40}
    with beam.Pipeline("FnApiRunner") as pipeline:
        verdicts, unclassified = (
            pipeline
            | beam.Create(REVIEWS)
            | "Classify" >> Generate(handler, request_fn=classify, inference_args=settings)
        )
        replies, unanswered = verdicts | "Reply" >> Generate(
            handler, request_fn=draft_reply, inference_args=settings
        )
        _ = replies | beam.Map(show)
        _ = (unclassified, unanswered) | beam.Flatten() | beam.Map(print)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
