"""What the student saves, from file to file.

python -m benchmarks.student replay --data FOLDER [--reviews CSV] [--embedding_model MODEL]
python -m benchmarks.student rare --data FOLDER
python -m benchmarks.student scale --rows 1000000
python -m benchmarks.student real --data FOLDER --work FOLDER [--peer_rows 300]

`replay` and `rare` have a fake engine give the labels that are in the data. `scale` runs on the
simulated engine.
 `real` runs the command on CLINC, and then vLLM in process. docs/inside/performance.md lists the
files that the data's folder must hold.
"""

import argparse
import csv
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import beam_vllm
from beam_vllm._tables.student import Census, DistinctText
from beam_vllm._tables.student.pool import Lesson
from beam_vllm._tables.student.promise import Goal
from beam_vllm._tables.student.sample import key_of
from beam_vllm._tables.student.training import train
from beam_vllm.testing import FakeEngine
from benchmarks import command, forms, offline, report, servers, texts
from benchmarks.cli_scale import measure
from benchmarks.loads import Load
from benchmarks.trial import simulated_env

Row = dict[str, Any]


def _share(rows: list[Row], column: str) -> float:
    return sum(row["answer"] == row[column] for row in rows) / len(rows)


def _asked(rows: list[Row]) -> int:
    return len({row["text"] for row in rows if row["answered_by"] != "student"})


def _labelled(path: Path, column: str) -> list[Row]:
    """Returns a CSV's distinct texts, with its makers' labels as those that the model `said`."""
    with path.open(newline="", encoding="utf-8") as file:
        said = {row["text"].strip(): row[column] for row in csv.DictReader(file)}
    return [{"text": text, "gold": label, "said": label} for text, label in said.items()]


def _labels_in(rows: list[Row]) -> list[str]:
    return sorted({row["gold"] for row in rows})


def _recorded(args: argparse.Namespace) -> Iterator[tuple[str, list[Row], Row]]:
    """Gives each trial's name, its rows with the label that the model `said`, and its settings."""
    rows = command.read_rows(args.data / "clinc-by-smollm3.jsonl")
    rows = [{"text": row["text"], "gold": row["domain"], "said": row["answer"]} for row in rows]
    job = {"choices": json.loads((args.data / "clinc-labels.json").read_text())}
    yield "CLINC", rows, job
    yield "CLINC at 0.9", rows, job | {"student": 0.9}
    yield (
        "CLINC at 0.9, unprotected",
        rows,
        job | {"student": 0.9, "student_may_miss": _labels_in(rows)},
    )
    yield "CLINC", rows[:1500], job
    rows = [
        {"text": row["text"], "gold": row["category"], "said": max(chances, key=chances.get)}
        for row in command.read_rows(args.data / "banking-by-smollm3.jsonl")
        for chances in [row["probabilities"]]
    ]
    yield "Banking77, 12 intents", rows, {}
    yield (
        "Banking77, its makers' labels",
        _labelled(args.data / "banking77-train.csv", "category"),
        {},
    )
    yield "CLINC, its makers' labels", _labelled(args.data / "clinc.csv", "domain"), {}
    for path in args.reviews:
        yield path.stem, _labelled(path, "label"), {}


def _replayed(given: list[Row], draw: int, **settings: Any) -> list[Row]:
    """Runs a job whose model gives what the rows say. Each `draw` has another sample and check."""
    # A text's hash decides whether it is drawn, and spaces change that but no feature.
    rows = [row | {"text": row["text"].replace(" ", " " * (draw + 1), 1)} for row in given]
    said = {row["text"].strip(): row["said"] for row in rows}
    engine = FakeEngine(lambda prompt: said[prompt.rpartition("»")[2].strip()])
    job = {"prompt": "»{text}", "choices": _labels_in(given), "student": True} | settings
    return beam_vllm.run(rows, beam_vllm.VLLMChatModelHandler("recorded", engine=engine), **job)


def _least_recall(rows: list[Row]) -> float:
    labels = {row["said"] for row in rows}
    return min(_share([row for row in rows if row["said"] == one], "said") for one in labels)


def replay(args: argparse.Namespace) -> None:
    embedder = args.embedding_model and beam_vllm.VLLMEmbeddingsModelHandler(args.embedding_model)
    print("| Set | Rows | Fewer requests | Agreement | Least recall | Right | Model's | Missed |")
    for name, given, settings in _recorded(args):
        if not re.search(args.only, f"{name} {len(given)}"):
            continue
        tables = [_replayed(given, n, embedder=embedder, **settings) for n in range(args.draws)]
        gains = [len({row["text"] for row in rows}) / _asked(rows) for rows in tables]
        agreed, recalls = [_share(rows, "said") for rows in tables], [*map(_least_recall, tables)]
        right = [_share(rows, "gold") for rows in tables]
        models = [row["said"] == row["gold"] for row in given]
        cells = [
            name,
            f"{len(given):,}",
            f"{fmean(gains):.2f}x ({min(gains):.2f}–{max(gains):.2f})",
        ]
        cells += [f"{fmean(shares):.1%}" for shares in (agreed, recalls, right, models)]
        share = settings.get("student", 0.95)
        missed = sum(one < share for one in agreed), sum(one < 0.8 for one in recalls)
        print(f"| {' | '.join(cells)} | {missed[0]} and {missed[1]} |", flush=True)


def rare(args: argparse.Namespace) -> None:
    """Puts five rows of one intent among all those of 20 others, for each of many intents."""
    whole, kept, taken = _labelled(args.data / "banking77-train.csv", "category"), [], []
    for draw, intent in enumerate(_labels_in(whole)[:: args.every]):
        others = random.Random(draw).sample(
            [*(one for one in _labels_in(whole) if one != intent)], 20
        )
        own = random.Random(draw).sample([row for row in whole if row["gold"] == intent], 5)
        rows = _replayed([*own, *(row for row in whole if row["gold"] in others)], 0)
        kept.append(sum(row["answer"] == intent for row in rows[:5]))
        taken.append(1 - _asked(rows) / len(rows))
    print(
        f"In {len(kept)} tables, {sum(kept)} of {5 * len(kept)} rare rows kept their label, and "
        f"{sum(count < 4 for count in kept)} lost more than one. The student stood back in "
        f"{taken.count(0)}, and took {fmean(filter(None, taken)):.0%} of the others' rows."
    )


def scale(args: argparse.Namespace) -> None:
    print(f"The classifier labels {_own_speed():,.0f} rows in a second of CPU.")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        os.environ.update(simulated_env(folder))
        command.write_rows(source, texts.events(args.rows, random.Random(0)))
        load = Load("simulated", True, args.rows, 8, {"instant": True})
        flags = [f"--input={source}", f"--output={output}", "--prompt={text}", "--no_show_form"]
        seconds, cpu, peak = measure(
            command.argv(load, *flags, "--student", "--choices", *texts.TOPICS)
        )
        rows = command.read_rows(output)
    print(
        f"{len(rows):,} rows took {_asked(rows):,} requests, {seconds:.0f} s, {cpu:.0f} s of CPU "
        f"and {peak:.0f} MB. {_share(rows, 'gold_answer'):.2%} have the model's label."
    )


def _own_speed() -> float:
    rows = texts.events(50_000, random.Random(0))
    questions = [DistinctText(key_of(row["text"]), 1, row["text"], row) for row in rows]
    checked = train(
        questions[:5000],
        Census(5000, 5000, 300_000),
        lambda: [Lesson(topic, number) for number, topic in enumerate(texts.TOPICS)],
        Goal(len(texts.TOPICS), 0.95),
        lambda asked: [texts.TOPICS.index(one.row["gold_answer"]) for one in asked],
    )
    began = time.process_time()
    checked.labels_for(questions)
    return len(questions) / (time.process_time() - began)


def real(args: argparse.Namespace) -> None:
    """Both clocks leave out the engine's start. The two take turns, as each needs the memory."""
    given = forms.data_set(args.data, "clinc")[: args.rows]
    described = json.loads((args.data / "clinc-labels.json").read_text())
    listed = "\n".join(f"- {label}: {description}" for label, description in described.items())
    prompt = forms.CAREFUL_PROMPTS["clinc"].replace("LIST", listed)
    load = Load(args.model, False, len(given), 16, forms.FLAGS)
    source, output = args.work / "in.jsonl", args.work / "out.jsonl"
    args.work.mkdir(exist_ok=True)
    command.write_rows(source, given)

    flags = [f"--input={source}", f"--output={output}", f"--prompt={prompt}", "--no_show_form"]
    flags += [f"--checkpoint_dir={args.work / 'saved'}", "--stall_timeout=3600"]
    servers.started(load)
    began = time.perf_counter()
    command.main(command.words(load, *flags, "--student", "--choices", *described))
    seconds, rows = time.perf_counter() - began, command.read_rows(output)
    servers.release()
    print(
        f"The command: {len(rows):,} rows, {_asked(rows):,} requests, {seconds:.0f} s, "
        f"{_share(rows, 'gold'):.1%} right.",
        flush=True,
    )

    rows = rows[: args.peer_rows]  # They are in a random order.
    peer_seconds, said = _in_process(load, [prompt.format_map(row) for row in rows], [*described])
    rows = [row | {"said": label} for row, label in zip(rows, said, strict=True)]
    command.write_rows(args.work / "peer.jsonl", rows)
    right = sum(row["said"] == row["gold"] for row in rows) / len(rows)
    print(
        f"vLLM in process: {len(rows):,} rows, {peer_seconds:.0f} s, {right:.1%} right. On those "
        f"rows the command is {_share(rows, 'gold'):.1%} right, and {_share(rows, 'said'):.1%} "
        f"agree. It is {peer_seconds / len(rows) * len(given) / seconds:.2f}x as fast for each row."
    )
    if args.save:
        save(args.model, (len(rows), peer_seconds), (len(given), seconds))


def save(model: str, peer: tuple[int, float], ours: tuple[int, float]) -> None:
    """Keeps each one's rows and seconds for the README's chart."""
    readings = {"vLLM in process": peer, "beam-vllm run --student": ours}
    report.save(
        [
            {"engine": f"real vLLM, {model}", "load": f"labels for {ours[0]:,} rows of CLINC"}
            | {"contender": name, "place": place, "round": 0, "rows": rows}
            | {"tokens_may_differ": True, "columns": ["seconds"], "measure": "seconds_per_row"}
            | {"reading": {"rows": rows, "seconds": seconds, "seconds_per_row": seconds / rows}}
            for place, (name, (rows, seconds)) in enumerate(readings.items())
        ]
    )


def _in_process(load: Load, prompts: list[str], labels: list[str]) -> tuple[float, list[str]]:
    llm = offline.loaded_vllm(load)
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    params = SamplingParams(
        **load.settings, structured_outputs=StructuredOutputsParams(choice=labels)
    )
    options = {"chat_template_kwargs": {"enable_thinking": False}, "use_tqdm": False}
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    # This fills the prefix cache, whose cost would otherwise weigh on a short run.
    llm.chat([{"role": "user", "content": prompts[0] + "?"}], params, **options)
    began = time.perf_counter()
    replies = llm.chat(conversations, params, **options)
    return time.perf_counter() - began, [reply.outputs[0].text for reply in replies]


def main() -> None:
    measures = {"replay": replay, "rare": rare, "scale": scale, "real": real}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--data", type=Path, required="scale" not in sys.argv)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the most rows")
    parser.add_argument("--reviews", type=Path, nargs="*", default=[], help="with text and label")
    parser.add_argument("--draws", type=int, default=10, help="the runs of each set in a replay")
    parser.add_argument("--only", default="", help="a regex for the names and sizes of its sets")
    parser.add_argument("--every", type=int, default=1, help="for rare, try every nth intent")
    parser.add_argument("--embedding_model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--work", type=Path, default=Path("student-benchmark"))
    parser.add_argument("--peer_rows", type=int, help="give the peer only this random part")
    parser.add_argument("--save", action="store_true", help="keep the times in readings.jsonl")
    args = parser.parse_args()
    measures[args.measure](args)


if __name__ == "__main__":
    main()
