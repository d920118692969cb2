"""A real model's accuracy under each wording and with examples, and what confidences are worth.

python -m benchmarks.forms --data FOLDER --half choose banking:default clinc:hand receipts:examples

The folder holds banking77-train.csv, clinc.csv, receipts-gold.csv and the receipts that it names.
Each set is split in two. Wordings are chosen on one half, and the manual reports the other.
Examples come from the half that is not asked about.
"""

import argparse
import csv
import json
import random
import re
import statistics
from pathlib import Path
from typing import Any

import beam_vllm
from beam_vllm.engines import VLLM, Endpoint

# Small blocks let the CPU build cache a form as short as these.
FLAGS = {"max-model-len": 2048, "block-size": 32, "max-num-batched-tokens": 512}
_INTENTS = [
    *("apple_pay_or_google_pay", "balance_not_updated_after_bank_transfer", "card_linking"),
    *("cash_withdrawal_charge", "edit_personal_details", "exchange_charge", "passcode_forgotten"),
    *("pending_cash_withdrawal", "top_up_failed", "top_up_limits", "transfer_timing"),
    "verify_top_up",
]
_FIELDS = {
    "company": "The name of the business that issued the receipt",
    "date": "The date of the purchase, as printed",
    "address": "The address of the business",
    "total": "The amount paid, with no currency",
}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "description": text} for name, text in _FIELDS.items()},
    "required": list(_FIELDS),
}
_LABEL_HEAD = "Choose the label that fits best. Write the label only.\nLIST"
_QUESTION = "Which of these labels fits the text best? Answer with the label only."
# LIST stands for the labels or the fields, one on each line.
_LABEL_PROMPTS = {
    "system": {"system": _LABEL_HEAD, "prompt": "{text}"},
    "joined": {"prompt": _LABEL_HEAD + "\n\n{text}"},
    "apart": {"prompt": _QUESTION + "\n\nLIST\n\nText: {text}"},
    "after": {"prompt": 'Labels:\nLIST\n\nText: "{text}"\n\n' + _QUESTION},
}
_RECORD_PROMPTS = {
    "last": {"prompt": "{text}\n\nAnswer in JSON, with these fields:\nLIST"},
    "above": {"prompt": "{text}\n\nAnswer in JSON, with these fields about the text above:\nLIST"},
}
# What someone who knows the data would write.
CAREFUL_PROMPTS = {
    "banking": "Classify a customer's message to their bank by its intent. The intents are:\nLIST\n"
    "\nAnswer with the intent only.\n\nMessage: {text}",
    "clinc": "Classify a request to a voice assistant by its domain. The domains are:\nLIST\n\n"
    "Answer with the domain only.\n\nRequest: {text}",
    "receipts": "{text}\n\nThat is the text of a scanned receipt. Extract these fields, copying "
    "each value exactly as it is printed. Answer in JSON.\nLIST",
}


def _rows(folder: Path, name: str) -> list[dict[str, str]]:
    with (folder / name).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)  # The files are in order of label.
    return rows


def data_set(folder: Path, name: str) -> list[dict[str, str]]:
    """Each row has `text`, and `gold` or a `gold_FIELD` for each field."""
    if name.startswith("banking"):
        rows, intents = _rows(folder, "banking77-train.csv"), _INTENTS
        if name == "banking-other":  # No default was chosen on these.
            others = sorted({row["category"] for row in rows} - {*_INTENTS})
            intents = random.Random(0).sample(others, len(_INTENTS))
        rows = [row for row in rows if row["category"] in intents]
        return [{"text": row["text"].strip(), "gold": row["category"]} for row in rows]
    if name == "clinc":
        return [{"text": row["text"], "gold": row["domain"]} for row in _rows(folder, "clinc.csv")]
    return [
        {"text": (folder / row["path"]).read_text().strip()}
        | {f"gold_{field}": row[field] for field in _FIELDS}
        for row in _rows(folder, "receipts-gold.csv")
    ]


def examples_from(rows: list[dict[str, str]]) -> dict[str, Any]:
    """Keywords for `run`: ten examples of each label, or all the receipts."""
    if "gold" not in rows[0]:
        golds = [f"gold_{field}" for field in _FIELDS]
        return {"examples": rows, "example_answer": golds, "examples_per_row": 1}
    labels = sorted({row["gold"] for row in rows})
    examples = [one for label in labels for one in [r for r in rows if r["gold"] == label][:10]]
    return {"examples": examples, "example_answer": "gold"}


def keywords_for(name: str, way: str, labels: list[str]) -> dict[str, Any]:
    """For `run`. The way "hand", and those that are listed above, replace our own form."""
    keywords: dict[str, Any] = {"prompt": "{text}", "confidence": True}
    if name == "receipts":
        form = {"json": _SCHEMA} | ({"disable_any_whitespace": False} if way == "spaced" else {})
        temperature = 0.6 if way == "sampled" else 0  # SmolLM3's own files ask for 0.6.
        short = {"temperature": temperature, "max_tokens": 200}
        sampling = {"seed": 0} if way == "thinking" else short
        keywords["inference_args"] = sampling | {"structured_outputs": form}
        prompts, lines = _RECORD_PROMPTS, [f"{f} (string): {text}" for f, text in _FIELDS.items()]
    else:
        keywords["choices"], prompts, lines = labels, _LABEL_PROMPTS, labels
    if way == "thinking":
        return keywords | {"thinking": True}
    if way in ("default", "classify", "spaced", "sampled", "examples"):
        return keywords
    listed = "\n".join(f"- {line}" for line in lines)
    templates = {"prompt": CAREFUL_PROMPTS[name]} if way == "hand" else prompts[way]
    own = {setting: text.replace("LIST", listed) for setting, text in templates.items()}
    return keywords | own | {"show_form": False, "thinking": False}


def auroc(scored: list[tuple[bool, float]]) -> str:
    """The chance that a right answer has a higher confidence than a wrong one."""
    right, wrong = ([c for ok, c in scored if ok is wanted] for wanted in (True, False))
    pairs = [(r > w) + (r == w) / 2 for r in right for w in wrong]
    return f"{statistics.fmean(pairs):.2f}" if pairs else "-"


def _scores(row: dict[str, Any]) -> list[tuple[bool, float]]:
    """Whether each of the row's values is right, but for case, spacing and punctuation."""

    def plain(value: Any) -> str:
        return re.sub(r"\W", "", str(value)).casefold()

    if "gold" in row:
        return [(row.get("answer") == row["gold"], row.get("confidence") or 0)]
    return [
        (plain(row.get(name)) == plain(row[f"gold_{name}"]), row.get(f"{name}_confidence") or 0)
        for name in _FIELDS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", metavar="SET:WAY")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--half", choices=["choose", "report"], default="report")
    parser.add_argument("--rows", type=int, default=60, help="the most rows of a set's half")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--url", help="a vLLM that is already running")
    parser.add_argument("--answers", type=Path, help="a file to which the answers are added")
    args = parser.parse_args()
    where = {"engine": Endpoint(args.url, dialect=VLLM())} if args.url else {}
    where = where or {"vllm_server_kwargs": FLAGS, "stall_timeout": 3600}
    chat = beam_vllm.VLLMChatModelHandler(args.model, **where)
    classify = beam_vllm.VLLMClassifyModelHandler(args.model, **where)

    print("| Set | Way | Right | AUROC | Prompt tokens a row | Answer tokens a row | Failed |")
    for trial in args.trials:
        name, way = trial.split(":")
        whole = data_set(args.data, name)
        labels = sorted({row.get("gold", "") for row in whole})
        half = whole[args.half == "report" :: 2][: args.rows]
        handler = classify if way == "classify" else chat
        keywords = keywords_for(name, way, labels)
        keywords |= examples_from(whole[args.half == "choose" :: 2]) if way == "examples" else {}
        rows = beam_vllm.run(half, handler, **keywords)
        scored = [score for row in rows for score in _scores(row)]
        answered = [row for row in rows if not row.get("error")]
        tokens = [
            f"{statistics.fmean([row[column] for row in answered] or [0]):.1f}"
            for column in ("prompt_tokens", "completion_tokens")
        ]
        right = f"{sum(ok for ok, _ in scored)} of {len(scored)}"
        cells = [name, way, right, auroc(scored), *tokens, str(len(rows) - len(answered))]
        print(f"| {' | '.join(cells)} |", flush=True)
        if args.answers:
            with args.answers.open("a") as file:
                file.writelines(json.dumps({"trial": trial} | row) + "\n" for row in rows)


if __name__ == "__main__":
    main()
