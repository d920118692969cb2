"""What several questions for each row cost: python -m benchmarks.questions {long,short,documents}

long       Four label questions about long reviews, against vLLM in process.
short      Four label questions about short messages, against four jobs.
documents  Five questions about 2,000-word documents on the simulated engine, against five jobs.

`long` and `short` take a CSV with the columns `text` and `label`, which is positive or negative.
"""

import argparse
import csv
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import beam_vllm
from beam_vllm._tasks import read_choices
from beam_vllm._tasks.forms import with_form
from benchmarks import servers
from benchmarks.meter import METER
from benchmarks.trial import SIMULATOR, simulated_env

Rows = list[dict[str, str]]
# Each has its labels for a positive review and for a negative one, so that all can be scored.
QUESTIONS = {
    "tone": ("What is the tone of the review?", ["positive", "negative"]),
    "advice": ("Would the writer recommend the film?", ["yes", "no"]),
    "let_down": ("Was the writer disappointed?", ["no", "yes"]),
    "rating": ("What rating would the writer give?", ["high", "low"]),
}
_WARM_UP = [{"text": "A fine film, and well acted.", "label": "positive"}]
_NO_THINKING = {"enable_thinking": False}


class Result(NamedTuple):
    seconds: float
    computed: float  # The tokens that the engine wrote, and those that its cache lacked.
    right: list[bool]


def _verdicts(rows: Rows, answers: dict[str, list[str]]) -> list[bool]:
    return [
        answer == labels[row["label"] == "negative"]
        for name, (_, labels) in QUESTIONS.items()
        for row, answer in zip(rows, answers[name], strict=True)
    ]


def in_process(load: Any, rows: Rows) -> dict[str, Result]:
    """A pass for each question, and then all of a row's questions together with the text first.

    A pass has its labels first, which is all that the cache can keep on a table of any size.
    """
    keywords = servers.adopt_settings(load)
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    llm = LLM(load.model, **keywords)

    def ask(rows: Rows, lots: list[list[tuple[int, str]]], *, is_text_first: bool) -> Result:
        llm.reset_prefix_cache()
        answers: dict[str, list[str]] = {name: [] for name in QUESTIONS}
        began, computed = time.perf_counter(), 0
        for lot in lots:
            chats, settings = [], []
            for place, name in lot:
                words, labels = QUESTIONS[name]
                text, form = f"{rows[place]['text']}\n\n{words}", read_choices(labels)
                # Both have our own words for the labels, at the start or at the end.
                start = "" if is_text_first else with_form("?", form, is_shared=True)[:-1]
                turns = [{"role": "user", "content": start + text}]
                if is_text_first:
                    turns = with_form(
                        turns, form, is_shared=False, shares_text=True, has_question=True
                    )
                chats.append(turns)
                choice = StructuredOutputsParams(choice=labels)
                settings.append(SamplingParams(temperature=0, structured_outputs=choice))
            outputs = llm.chat(chats, settings, use_tqdm=False, chat_template_kwargs=_NO_THINKING)
            for (_, name), output in zip(lot, outputs, strict=True):
                answers[name].append(output.outputs[0].text)
                computed += len(output.prompt_token_ids) + len(output.outputs[0].token_ids)
                computed -= output.num_cached_tokens or 0
        return Result(time.perf_counter() - began, computed, _verdicts(rows, answers))

    places = range(len(rows))
    ask(_WARM_UP, [[(0, name) for name in QUESTIONS]], is_text_first=True)
    passes = [[(place, name) for place in places] for name in QUESTIONS]
    together = [[(place, name) for place in places for name in QUESTIONS]]
    results = {
        "vLLM in process, a pass for each": ask(rows, passes, is_text_first=False),
        "vLLM in process, text first": ask(rows, together, is_text_first=True),
    }
    llm.llm_engine.engine_core.shutdown()  # This process would wait for the engine's for ever.
    return results


def _measured(work: Callable[[], list[bool]]) -> Result:
    before, began = METER.engine_totals()["computed_tokens"], time.perf_counter()
    right = work()
    seconds = time.perf_counter() - began
    return Result(seconds, METER.engine_totals()["computed_tokens"] - before, right)


def as_questions(handler: Any, rows: Rows) -> Result:
    questions = {name: {"prompt": one[0], "choices": one[1]} for name, one in QUESTIONS.items()}
    fields = {"cache_salt": uuid.uuid4().hex}  # No contender finds another's prompts in the cache.

    def work() -> list[bool]:
        keys: dict[str, Any] = {"questions": questions, "inference_args": fields}
        table = beam_vllm.run(rows, handler, prompt="{text}", **keys)
        return _verdicts(rows, {name: [row[name] for row in table] for name in QUESTIONS})

    return _measured(work)


def as_jobs(handler: Any, rows: Rows) -> Result:
    fields = {"cache_salt": uuid.uuid4().hex}

    def answers_to(words: str, labels: list[str]) -> list[str]:
        prompt = f"{{text}}\n\n{words}"
        table = beam_vllm.run(rows, handler, prompt=prompt, choices=labels, inference_args=fields)
        return [row["answer"] for row in table]

    return _measured(
        lambda: _verdicts(rows, {name: answers_to(*one) for name, one in QUESTIONS.items()})
    )


def long_texts(load: Any, rows: Rows, _rounds: int) -> dict[str, list[Result]]:
    # The peer gets a process of its own, so that its model is gone before ours is loaded.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = pool.submit(in_process, load, rows).result()
    as_questions(handler := servers.handler(load), _WARM_UP)
    results["questions"] = as_questions(handler, rows)
    return {name: [result] for name, result in results.items()}


def short_texts(load: Any, rows: Rows, rounds: int) -> dict[str, list[Result]]:
    as_questions(handler := servers.handler(load), _WARM_UP)
    pairs = [(as_jobs(handler, rows), as_questions(handler, rows)) for _ in range(rounds)]
    return {"four jobs": [one for one, _ in pairs], "questions": [one for _, one in pairs]}


def documents(load: Any, count: int, rounds: int) -> dict[str, list[Result]]:
    handler, draw = servers.handler(load), random.Random(0)
    asked = {f"q{n}": f"What does it say about topic {n}?" for n in range(5)}
    keys: dict[str, Any] = {"inference_args": {"max_tokens": 4, "temperature": 0}}

    def timed(jobs: list[dict[str, Any]]) -> Result:
        words = ([f"w{draw.randrange(50_000)}" for _ in range(2000)] for _ in range(count))
        rows = [{"text": " ".join(own)} for own in words]
        return _measured(lambda: [beam_vllm.run(rows, handler, **keys, **job) for job in jobs][:0])

    passes = [{"prompt": f"{{text}}\n\n{words}"} for words in asked.values()]
    joint = {"prompt": "{text}", "questions": {n: {"prompt": one} for n, one in asked.items()}}
    pairs = [(timed(passes), timed([joint])) for _ in range(rounds)]
    return {"five jobs": [one for one, _ in pairs], "questions": [one for _, one in pairs]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["long", "short", "documents"])
    parser.add_argument("--reviews", help="the CSV")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3, help="for short and documents")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--block_size", type=int)
    args = parser.parse_args()
    flags = {"max-model-len": 4096} | ({"block-size": args.block_size} if args.block_size else {})
    load = SimpleNamespace(model=args.model, flags=flags, job="chat", tcp=False)
    if args.suite == "documents":
        os.environ.update(simulated_env(tempfile.mkdtemp()))
        sys.path.insert(0, str(SIMULATOR))
        load.model, load.flags = "simulated", {}
        results = documents(load, args.rows, args.rounds)
    else:
        with open(args.reviews, encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))[: args.rows]
        results = (long_texts if args.suite == "long" else short_texts)(load, rows, args.rounds)
    servers.release()
    ours = results["questions"]
    print("| Contender | Seconds | Computed tokens | Right | Only it, only we | Our speed |")
    for name, own in results.items():
        ratios = [one.seconds / mine.seconds for one, mine in zip(own, ours, strict=True)]
        pairs = list(zip(own[0].right, ours[0].right, strict=True))
        print(
            f"| {name} | {statistics.median(one.seconds for one in own):.1f} "
            f"| {own[0].computed:,.0f} | {sum(own[0].right)} of {len(pairs)} "
            f"| {pairs.count((True, False))}, {pairs.count((False, True))} "
            f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()
