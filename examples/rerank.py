"""Scores each passage against its query, and keeps the best three for each query.

python examples/rerank.py examples/search_hits.csv --output best.jsonl
"""

import argparse
import collections
import json
import sys
from pathlib import Path

import beam_vllm
from beam_vllm.io import Row


def main(hits: Path, output: Path, model: str, keep: int) -> int:
    if output.suffix != ".jsonl" or output.resolve() == hits.resolve():
        sys.exit("--output must be a .jsonl file other than the input.")
    scores = output.with_suffix(".scores.jsonl")
    report = beam_vllm.run_job(
        model=model,
        task="rerank",
        input=hits,
        query="{query}",
        prompt="{passage}",
        output=scores,
        overwrite=True,  # The scores stay in the checkpoint, so only new pairs are asked.
    )
    print(report)

    # A search engine's hits often have a `score` already, and ours then has another name.
    score = report.added_columns["score"]
    by_query = collections.defaultdict(dict)
    with scores.open(encoding="utf-8") as lines:
        for line in lines:
            row = Row(json.loads(line))  # It finds a column in any case, as a template does.
            by_query[row["query"]].setdefault(row["passage"], (row[score], line))
    with output.open("w", encoding="utf-8") as best:
        for passages in by_query.values():
            best.writelines(line for _, line in sorted(passages.values(), reverse=True)[:keep])
    print(f"The best passages for {len(by_query)} queries are in {output}.")
    return 3 if report.failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hits", type=Path, help="a table with the columns `query` and `passage`")
    parser.add_argument("--output", required=True, type=Path, help="the .jsonl file to write")
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--keep", type=int, default=3, help="passages for each query")
    try:
        sys.exit(main(**vars(parser.parse_args())))
    except beam_vllm.BeamVLLMError as error:
        sys.exit(str(error))
