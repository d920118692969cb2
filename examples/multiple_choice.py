"""Scores a model on multiple-choice questions by the likelihood of each answer."""

import argparse

import apache_beam as beam

from beam_vllm import Generate, Request, VLLMSelectModelHandler

QUESTIONS = [
    {"text": "The capital of France is", "choices": [" Rome", " Paris", " Oslo"], "right": 1},
    {"text": "Cows give us", "choices": [" milk", " petrol", " glass"], "right": 0},
    {"text": "The opposite of hot is", "choices": [" green", " loud", " cold"], "right": 2},
]


def main(model: str) -> None:
    select = Generate(
        VLLMSelectModelHandler(model),
        request_fn=lambda question: Request(question["text"], choices=question["choices"]),
        max_failure_ratio=0,  # A score that leaves questions out would mislead.
    )
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = (
            (pipeline | beam.Create(QUESTIONS) | select).results
            | beam.Map(lambda result: int(result.inference.index == result.example["right"]))
            | beam.combiners.Mean.Globally()
            | beam.Map(lambda accuracy: print(f"Accuracy: {accuracy:.0%}"))
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
