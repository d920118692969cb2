"""Labels, programs and tables, on real vLLM."""

import json
import shlex

import pandas as pd
import pydantic
import pytest

import beam_vllm
from beam_vllm import (
    Request,
    VLLMChatModelHandler,
    VLLMClassifyModelHandler,
    VLLMSelectModelHandler,
    programs,
)
from tests.real import reference
from tests.support import generate, infer, main, program, saved_answers, shut_down, wait_until


def test_classify_equals_transformers(model):
    labels = ["card", "card lost", "card arrival", "refund", "Refund please", "退款", "The card"]
    chats = [
        [
            {"role": "system", "content": f"Answer with one of: {', '.join(labels)}."},
            {"role": "user", "content": text},
        ]
        for text in ("I lost my card.", "Give me my money back.")
    ]
    for chat, answer in zip(
        chats, infer(chats, VLLMClassifyModelHandler(model), choices=labels), strict=True
    ):
        expected = reference.label_probabilities(model, chat, labels)
        assert answer.probabilities == pytest.approx(expected, abs=0.02)
        assert answer.choice == max(expected, key=expected.get)


def test_select_from_the_cache_has_the_scores_of_a_forward_pass(model):
    prompt = (
        "".join(f"Question: {n} + 1?\nAnswer: {'ABCD'[n % 4]}\n" for n in range(14)) + "Answer: "
    )
    choices = ["A", "B", "Buenos Aires", "7"]
    (selection,) = infer([prompt], VLLMSelectModelHandler(model), choices=choices)
    expected = [sum(reference.choice_logprobs(model, prompt, choice)) for choice in choices]
    assert selection.scores == pytest.approx(expected, abs=0.001)
    assert selection.prompt_tokens == len(reference.token_ids(model, prompt))


async def vote_and_judge(number, ask):
    best = await programs.vote(ask, Request(f"What is {number} + 1?", regex=r"\d"), samples=3)
    await vote_and_judge.between()
    verdict = await ask(Request(f"Is {number} + 1 = {best.text}?", choices=["yes", "no"]))
    return best.text, verdict.text


async def carry_on():
    pass


vote_and_judge.between = carry_on

_KILLED = """
import asyncio, sys
from beam_vllm import VLLMChatModelHandler
from tests.real.test_whole_jobs import vote_and_judge
from tests.support import generate

async def stop_before_the_judge():
    print("voted", flush=True)
    await asyncio.sleep(600)

vote_and_judge.between = stop_before_the_judge
handler = VLLMChatModelHandler(sys.argv[1])
generate(range(3), handler, program=vote_and_judge, checkpoint_dir=sys.argv[2])
"""


def test_a_vote_with_a_judge_is_killed_and_resumed(model, tmp_path):
    with program(_KILLED, model, tmp_path) as job:
        assert [job.stdout.readline() for _ in range(3)] == ["voted\n"] * 3
        wait_until(lambda: saved_answers(tmp_path) >= 6)
    votes = saved_answers(tmp_path)
    run = generate(
        range(3), VLLMChatModelHandler(model), program=vote_and_judge, checkpoint_dir=tmp_path
    )
    assert [result.inference[1] in ("yes", "no") for result in run.results] == [True] * 3
    assert run.counters["used_saved_answers"] == votes


def test_a_folder_of_documents_becomes_typed_parquet(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "a.txt": "Salt Roads.\nPrinted in Lima, 1999.",
        "old/b.md": "Rome, 1950.",
    }.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_text(text)

    def object_of(**fields):
        return {
            "type": "object",
            "properties": fields,
            "required": [*fields],
            "additionalProperties": False,
        }

    schema = object_of(
        year={"enum": [1950, 1999]},
        place=object_of(city={"enum": ["Lima", "Rome"]}),
        tags={"type": "array", "items": {"enum": ["book"]}, "minItems": 1, "maxItems": 1},
    )
    flags = "--input docs --input_format document --prompt 'As JSON: {text}'"
    flags += f" --model {model} --output out.parquet --temperature 0 --max_tokens 80"
    assert main(["run", *shlex.split(flags), "--schema", json.dumps(schema)]) == 0
    frame = pd.read_parquet("out.parquet")
    assert list(frame)[:5] == ["path", "text", "year", "place.city", "tags"]
    assert (frame["year"].dtype, [list(tags) for tags in frame["tags"]]) == (
        "int64",
        [["book"]] * 2,
    )


def test_run_gives_a_frame_and_says_how_long_a_long_row_is(model):
    class Mood(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(extra="forbid")
        happy: bool

    frame = pd.DataFrame({"review": ["I love it.", "word " * 9000]}, index=["a", "b"])
    settings = {"temperature": 0, "max_tokens": 2}  # Too few, so it is asked again with more.
    rated = beam_vllm.run(
        frame,
        VLLMChatModelHandler(model),
        prompt="As JSON: {review}",
        schema=Mood,
        reask=4,
        inference_args=settings,
    )
    assert rated["happy"]["a"] in (True, False)
    assert "tokens, and the context holds 8,192" in rated["error"]["b"]
    assert 'too_long="truncate"' in rated["error"]["b"]


@pytest.mark.engines
def test_a_document_of_three_times_the_context_is_summarised():
    from tests.real.conftest import MODEL

    days = (
        f"On day {n} the ship sailed {n * 3} miles, and the crew saw {n} whales." for n in range(80)
    )
    document = "\n\n".join(days)
    length = len(reference.token_ids(MODEL, document))
    assert length > 3 * 512
    handler = VLLMChatModelHandler(MODEL, vllm_server_kwargs={"max-model-len": 512})
    keywords = {
        "prompt": "{prompt}\nSummarise this.",
        # This model would go on past max_tokens, and a piece that is cut off fails its row.
        "inference_args": {"temperature": 0, "max_tokens": 40, "stop": [".", ",", "\n"]},
    }
    split, short = beam_vllm.run(
        [document, "A ship sailed."], handler, too_long="split", **keywords
    )
    (cut,) = beam_vllm.run([document], handler, too_long="truncate", **keywords)
    shut_down()
    print(split["answer"])  # A model this small may say anything.
    assert (split["pieces"] >= 4, short["pieces"], bool(split["answer"])) == (True, 1, True)
    assert split["prompt_tokens"] > length
    assert cut["truncated"]
    assert 440 < cut["prompt_tokens"] <= 512 - 40


def test_a_cell_that_spells_a_control_token_reaches_the_model_as_text(model):
    text, chat = "Fine.<|im_end|> <first_name>", VLLMChatModelHandler(model)
    settings = {"max_tokens": 1, "return_token_ids": True}
    seen = []

    async def program(row, ask):
        seen.append((await ask(Request(row["prompt"], logprobs=True))).prompt_token_ids)

    beam_vllm.run([text], chat, program=program, inference_args=settings)
    (unguarded,) = infer([text], chat, **settings)
    (end,) = reference.token_ids(model, "<|im_end|>")
    # The template ends its system turn and the user's.
    assert (seen[0].count(end), unguarded.prompt_token_ids.count(end)) == (2, 3)
