"""Scores each passage against its query, and keeps the best three for each query.

python examples/rerank.py examples/search_hits.csv --output best.jsonl
"""

import argparse
import sys

import pandas as pd

import beam_vllm


def main(hits: str, query: str, passage: str, output: str, model: str, keep: int) -> int:
    scores = f"{output}.scores.parquet"
    report = beam_vllm.run_job(
        model=model,
        task="rerank",
        input=hits,
        query=f"{{{query}}}",
        prompt=f"{{{passage}}}",
        output=scores,
        overwrite=True,  # The scores stay in the checkpoint, so only new pairs are asked.
    )
    print(report)

    # A search engine's hits often have a `score` already, and ours then has another name.
    score = report.added_columns["score"]
    ranked = pd.read_parquet(scores).sort_values([query, score], ascending=[True, False])
    best = ranked.groupby(query).head(keep)
    best.to_json(output, orient="records", lines=True, force_ascii=False, date_format="iso")
    print(f"The best {len(best)} passages are in {output}.")
    return 3 if report.failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hits", help="a table with a row for each query and passage")
    parser.add_argument("--query", default="query", help="the exact name of that column")
    parser.add_argument("--passage", default="passage", help="the name of that column")
    parser.add_argument("--output", required=True, help="the JSON Lines file to write")
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--keep", type=int, default=3, help="passages for each query")
    sys.exit(main(**vars(parser.parse_args())))
