"""Finds the categories in a column of free text, and writes them as a job's choices.

    python examples/find_categories.py examples/tickets.csv ticket --output categories.json

Read and edit that file, and then label every row with `--choices @categories.json`.
"""

import argparse
import collections
import json
from pathlib import Path

import pydantic

import beam_vllm

NAME_THE_TOPIC = "Name the general topic of that text in one to three words. Write nothing else."
GROUP_THE_TOPICS = """These are the topics of some texts, each with its number of texts:

{topics}

Group them into {count} broad categories that do not overlap, and that together cover them all."""


class Category(pydantic.BaseModel):
    label: str = pydantic.Field(description="One or two words", min_length=1, max_length=30)
    description: str = pydantic.Field(description="What belongs in it, briefly", max_length=150)


def topics_of(path: str, column: str, model: str, sample: int) -> collections.Counter[str]:
    """Has the model name the topic of some random rows, and counts each topic."""
    report = beam_vllm.run_job(
        model=model,
        input=path,
        sample=sample,
        prompt=f"{{{column}}}\n\n{NAME_THE_TOPIC}",
        regex="[^\n]{1,40}",
        too_long="truncate",
    )
    print(report)
    answer = report.added_columns["answer"]  # It has another name if the input has this one.
    return collections.Counter(
        row[answer].strip(" .").lower() for row in report.table if row.get(answer)
    )


def categories_of(topics: collections.Counter[str], model: str, count: int) -> dict[str, str]:
    """Has the model group the topics, and returns each category's description by its label."""
    listed = "\n".join(f"{topic}: {texts}" for topic, texts in topics.most_common())
    (row,) = beam_vllm.run(
        [{"topics": listed, "count": count}],
        model,
        prompt=GROUP_THE_TOPICS,
        schema=pydantic.conlist(Category, min_length=count, max_length=count),
        max_failure_ratio=0,
    )
    found = {category["label"].lower(): category["description"] for category in row["answer"]}
    return found | {"other": "Anything that fits no other category"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", help="a table in any format that the command reads")
    parser.add_argument("column", help="its column of text")
    parser.add_argument("--output", required=True, type=Path, help="the JSON file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--sample", type=int, default=200, help="how many rows to read")
    parser.add_argument("--categories", type=int, default=6, help="how many to find")
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists, and may hold your edits. Name another file.")

    topics = topics_of(args.input, args.column, args.model, args.sample)
    text = json.dumps(
        categories_of(topics, args.model, args.categories), indent=2, ensure_ascii=False
    )
    args.output.write_text(text + "\n", encoding="utf-8")
    print(text)
