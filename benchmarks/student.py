"""What the student saves, from file to file.

python -m benchmarks.student replay --data FOLDER [--embedding_model MODEL]
python -m benchmarks.student scale --rows 1000000
python -m benchmarks.student real --data FOLDER --work FOLDER [--peer_rows 300]

`replay` has a fake engine give the labels that are in the data. `scale` runs on the simulated
engine. `real` runs the command on CLINC, and then vLLM in process. docs/performance.md lists the
files that the data's folder must hold.
"""

import argparse
import csv
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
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


def _recorded(folder: Path) -> Iterator[tuple[str, list[Row], Any]]:
    """Each set's name, its rows with the label that the model `said`, and its choices."""
    rows = command.read_rows(folder / "clinc-by-smollm3.jsonl")
    rows = [{"text": row["text"], "gold": row["domain"], "said": row["answer"]} for row in rows]
    described = json.loads((folder / "clinc-labels.json").read_text())
    yield "CLINC", rows, described
    yield "CLINC", rows[:1500], described
    rows = [
        {"text": row["text"], "gold": row["category"], "said": max(chances, key=chances.get)}
        for row in command.read_rows(folder / "banking-by-smollm3.jsonl")
        for chances in [row["probabilities"]]
    ]
    yield "Banking77, 12 intents", rows, sorted({row["gold"] for row in rows})
    with (folder / "banking77-train.csv").open(newline="", encoding="utf-8") as file:
        rows = [
            {"text": row["text"], "gold": row["category"], "said": row["category"]}
            for row in csv.DictReader(file)
        ]
    yield "Banking77, its makers' labels", rows, sorted({row["gold"] for row in rows})


def replay(args: argparse.Namespace) -> None:
    embedder = args.embedding_model and beam_vllm.VLLMEmbeddingsModelHandler(args.embedding_model)
    print("| Set | Rows | Embedder | Fewer requests | Agreement | Least recall | Right | Model's |")
    for name, given, choices in _recorded(args.data):
        said = {row["text"].strip(): row["said"] for row in given}
        engine = FakeEngine(lambda prompt, said=said: said[prompt.rpartition("»")[2].strip()])
        handler = beam_vllm.VLLMChatModelHandler("recorded", engine=engine)
        for own in dict.fromkeys([None, embedder]):
            rows = beam_vllm.run(
                given, handler, prompt="»{text}", choices=choices, student=True, embedder=own
            )
            groups = ([row for row in rows if row["said"] == one] for one in {*said.values()})
            models = sum(row["said"] == row["gold"] for row in rows) / len(rows)
            shares = [_share(rows, "said"), min(_share(group, "said") for group in groups)]
            shares += [_share(rows, "gold"), models]
            cells = [name, f"{len(rows):,}", str(bool(own)), f"{len(said) / _asked(rows):.2f}x"]
            print(f"| {' | '.join(cells + [f'{one:.1%}' for one in shares])} |", flush=True)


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
    measures = {"replay": replay, "scale": scale, "real": real}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--data", type=Path, required="scale" not in sys.argv)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the most rows")
    parser.add_argument("--embedding_model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--work", type=Path, default=Path("student-benchmark"))
    parser.add_argument("--peer_rows", type=int, help="give the peer only this random part")
    parser.add_argument("--save", action="store_true", help="keep the times in readings.jsonl")
    args = parser.parse_args()
    measures[args.measure](args)


if __name__ == "__main__":
    main()
