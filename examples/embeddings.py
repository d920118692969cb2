"""Embeds some texts, and finds the two that mean most nearly the same."""

import argparse
import itertools

import apache_beam as beam
import numpy as np
from apache_beam.ml.inference.base import PredictionResult

from beam_vllm import Generate, VLLMEmbeddingsModelHandler

TEXTS = [
    "How do I reset my password?",
    "The train to Lyon leaves at noon.",
    "I forgot my login and cannot get in.",
    "Basil grows best in full sun.",
]


def cosine(pair: tuple[PredictionResult, PredictionResult]) -> float:
    first, second = (np.array(result.inference) for result in pair)
    return float(first @ second / np.linalg.norm(first) / np.linalg.norm(second))


def show_closest(results: list[PredictionResult]) -> None:
    pair = max(itertools.combinations(results, 2), key=cosine)
    print(f"Closest, at {cosine(pair):.2f}:", *sorted(result.example for result in pair))


def main(model: str) -> None:
    with beam.Pipeline("FnApiRunner") as pipeline:
        vectors, failures = (
            pipeline | beam.Create(TEXTS) | Generate(VLLMEmbeddingsModelHandler(model))
        )
        _ = vectors | beam.combiners.ToList() | beam.Map(show_closest)
        _ = failures | beam.Map(print)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    main(parser.parse_args().model)
