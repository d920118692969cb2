"""Finds the categories in a column of free text, and writes them as a job's choices.

    python examples/find_categories.py examples/tickets.csv ticket --output categories.json

Read and edit that file, and then label every row with `--choices @categories.json`.
"""

import argparse
import collections
import json
import sys
from pathlib import Path

import pydantic

import beam_vllm

NAME_THE_TOPIC = "Name the general topic of that text in one to three words. Write nothing else."
GROUP_THE_TOPICS = (
    "These are the topics of some texts, the commonest first:\n\n{topics}\n\n"
    "Invent {count} broad categories that do not overlap, and that together cover those topics. "
    "Do not list the topics."
)


class Category(pydantic.BaseModel):
    label: str = pydantic.Field(description="One or two words", min_length=1)
    description: str = pydantic.Field(description="One short sentence that says what belongs in it")


def topics_of(args: argparse.Namespace) -> collections.Counter[str]:
    """Has the model name the topic of some random rows, and counts each topic."""
    report = beam_vllm.run_job(
        model=args.model,
        input=args.input,
        sample=args.sample,
        checkpoint_dir=f"{args.output}.checkpoint",  # Another try then only groups them anew.
        prompt=f"{{{args.column}}}\n\n{NAME_THE_TOPIC}",
        regex="[^\n]{1,40}",
        too_long="truncate",
    )
    print(report)
    if not report.answered:
        sys.exit(f"No row has a topic. The first: {report.first_failure}")
    answer = report.added_columns["answer"]  # It has another name if the input has this one.
    return collections.Counter(
        row[answer].strip(" .").lower() for row in report.table if row.get(answer)
    )


def categories_of(topics: collections.Counter[str], model: str, count: int) -> dict[str, str]:
    """Has the model group the topics, and returns each category's description by its label."""
    listed = ", ".join(topic for topic, _ in topics.most_common())
    (row,) = beam_vllm.run(
        [{"topics": listed, "count": count}],
        model,
        prompt=GROUP_THE_TOPICS,
        schema=pydantic.conlist(Category, min_length=count, max_length=count),
        reask=2,
        max_failure_ratio=0,
    )
    found = {category["label"].lower(): category["description"] for category in row["answer"]}
    return found | {"other": "Anything that fits no other category"}


def main(args: argparse.Namespace) -> int:
    if args.output.exists():
        sys.exit(f"{args.output} may hold your edits. Delete it, or name another file.")
    categories = categories_of(topics_of(args), args.model, args.categories)
    text = json.dumps(categories, indent=2, ensure_ascii=False)
    args.output.write_text(text + "\n", encoding="utf-8")
    print(text)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", help="a table in any format that the command reads")
    parser.add_argument("column", help="its column of text")
    parser.add_argument("--output", required=True, type=Path, help="the JSON file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--sample", type=int, default=200, help="how many rows to read")
    parser.add_argument("--categories", type=int, default=5, help="how many to find")
    try:
        sys.exit(main(parser.parse_args()))
    except beam_vllm.BeamVLLMError as error:
        sys.exit(str(error))
