"""Gives each row of one batch its own way of sampling, beam search among them."""

import argparse

import apache_beam as beam
from apache_beam.ml.inference.base import PredictionResult, RunInference

from beam_vllm import Request, VLLMCompletionsModelHandler

PROMPT = "The best thing about the sea is"
REQUESTS = [
    Request(PROMPT, temperature=0),
    Request(PROMPT, temperature=0.9, top_k=40, min_p=0.05, seed=1, n=2),
    Request(PROMPT, temperature=0.9, best_of=4, stop=["."]),
    Request(PROMPT, use_beam_search=True, n=3, max_tokens=6),
]


def show(result: PredictionResult) -> None:
    print(result.example.params, "=>", [choice.text for choice in result.inference.choices])


def main(model: str) -> None:
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = (
            pipeline
            | beam.Create(REQUESTS)
            | RunInference(VLLMCompletionsModelHandler(model), inference_args={"max_tokens": 12})
            | beam.Map(show)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
