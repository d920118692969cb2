"""Finds the records of two tables that stand for the same thing.

    python examples/match_records.py examples/catalogue.csv examples/price_list.csv \\
        --left "{product}" --right "{brand} {description}" --output pairs.csv

Embeddings find a few candidates for each record on the left, and the model judges each such pair.
"""

import argparse
import sys

import numpy as np
import pandas as pd
from sklearn.neighbors import NearestNeighbors

import beam_vllm

QUESTION = """Record A: {left}
Record B: {right}

Are A and B the very same product? The wording may differ, but not the model, size or colour."""


def embed(
    path: str, template: str, model: str, output: str
) -> tuple[pd.DataFrame, np.ndarray, int]:
    """Returns a table's own columns, a vector for each row, and how many rows were left out."""
    report = beam_vllm.run_job(
        model=model, task="embed", input=path, prompt=template, output=output, overwrite=True
    )
    print(report)
    table = pd.read_parquet(output)
    vectors = np.stack(table[report.added_columns["answer"]])
    return table[report.input_columns], vectors, report.failed


def in_pair(template: str, side: str) -> str:
    """Returns a table's template for a pair, whose columns start with `left_` or `right_`."""
    return template.replace("{", f"{{{side}_")


def main(args: argparse.Namespace) -> int:
    left, left_vectors, left_failed = embed(
        args.left_table, args.left, args.embedding_model, f"{args.output}.left.parquet"
    )
    right, right_vectors, right_failed = embed(
        args.right_table, args.right, args.embedding_model, f"{args.output}.right.parquet"
    )
    count = min(args.candidates, len(right))
    search = NearestNeighbors(n_neighbors=count, metric="cosine").fit(right_vectors)
    nearest = search.kneighbors(left_vectors, return_distance=False)

    sides = [
        left.loc[left.index.repeat(count)].add_prefix("left_"),
        right.iloc[nearest.ravel()].add_prefix("right_"),
    ]
    report = beam_vllm.run_job(
        model=args.model,
        input=pd.concat([side.reset_index(drop=True) for side in sides], axis="columns"),
        prompt=QUESTION.format(left=in_pair(args.left, "left"), right=in_pair(args.right, "right")),
        choices=["yes", "no"],
        answer_column="same",
        confidence=True,
        all_rows=True,
        output=args.output,
    )
    print(report)
    return 3 if left_failed or right_failed or report.failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("left_table", help="a table in any format that the command reads")
    parser.add_argument("right_table", help="the table in which to look for its records")
    parser.add_argument("--left", required=True, help="a template that describes a left record")
    parser.add_argument("--right", required=True, help="the same for a right record")
    parser.add_argument("--output", required=True, help="the pairs, with yes or no in `same`")
    parser.add_argument("--candidates", type=int, default=3, help="for each left record")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--embedding_model", default="sentence-transformers/all-MiniLM-L6-v2")
    sys.exit(main(parser.parse_args()))
