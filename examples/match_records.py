"""Finds the records of two tables that stand for the same thing.

    python examples/match_records.py examples/catalogue.csv examples/price_list.csv \\
        --left "{product}" --right "{brand} {description}" --output pairs.csv

Embeddings find a few candidates for each record on the left, and the model judges each such pair.
"""

import argparse
import sys
from typing import Any, NamedTuple

import numpy as np
from pyarrow import parquet
from sklearn.neighbors import NearestNeighbors

import beam_vllm

QUESTION = """Record A: {left}
Record B: {right}

Are A and B the very same product? The wording may differ, but not the model, size or colour."""


class Table(NamedTuple):
    """One side of the pairs. Its columns start with `left_` or `right_`, in its template too."""

    rows: list[dict[str, Any]]
    vectors: np.ndarray
    template: str
    failed_file: str | None  # It holds the records that have no vector.


def embed(side: str, path: str, template: str, args: argparse.Namespace) -> Table:
    output = f"{args.output}.{side}.parquet"
    report = beam_vllm.run_job(
        model=args.embedding_model,
        task="embed",
        input=path,
        prompt=template,
        output=output,
        overwrite=True,  # The vectors stay in the checkpoint, so only new records are asked.
    )
    if not report.answered:
        sys.exit(str(report))
    table, columns = parquet.read_table(output), report.input_columns
    rows = table.select(columns).rename_columns([f"{side}_{name}" for name in columns]).to_pylist()
    vectors = np.stack(table[report.added_columns["answer"]].to_numpy())
    return Table(rows, vectors, template.replace("{", f"{{{side}_"), report.failed_file)


def main(args: argparse.Namespace) -> int:
    left = embed("left", args.left_table, args.left, args)
    right = embed("right", args.right_table, args.right, args)
    search = NearestNeighbors(n_neighbors=min(args.candidates, len(right.rows)), metric="cosine")
    nearest = search.fit(right.vectors).kneighbors(left.vectors, return_distance=False)
    pairs = [
        row | right.rows[place]
        for row, places in zip(left.rows, nearest, strict=True)
        for place in places
    ]

    report = beam_vllm.run_job(
        model=args.model,
        input=pairs,
        prompt=QUESTION.format(left=left.template, right=right.template),
        choices=["yes", "no"],
        answer_column="same",
        confidence=True,
        all_rows=True,
        output=args.output,
        overwrite=args.overwrite,
    )
    print(report)
    left_out = [table.failed_file for table in (left, right) if table.failed_file]
    for path in left_out:
        print(f"Some records are in no pair. They are in {path}, with the reasons.")
    return 3 if left_out or report.failed else 0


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
    parser.add_argument("--overwrite", action="store_true", help="replace other pairs")
    try:
        sys.exit(main(parser.parse_args()))
    except beam_vllm.BeamVLLMError as error:
        sys.exit(str(error))
