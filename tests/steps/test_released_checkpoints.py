"""Checkpoints that release 0.1.0 wrote must resume in every later release.

data/released holds what 0.1.0 saved for these cases, so change neither. No engine here can start:
a row whose key has changed fails its test. Each case has a prompt of its own, so that it cannot
resume from another's answer.
"""

import json
import shlex
import shutil
from pathlib import Path

import apache_beam as beam
import pyarrow
import pyarrow.parquet
import pydantic
import pytest
import yaml
from apache_beam.yaml.yaml_transform import YamlTransform

import beam_vllm.yaml
from beam_vllm import (
    Generate,
    OpenAIChatMessage,
    Request,
    VLLMChatModelHandler,
    VLLMCompletionsModelHandler,
    VLLMEmbeddingsModelHandler,
    VLLMSelectModelHandler,
)
from beam_vllm.engines import VLLM, Aphrodite, Command, Endpoint, LightLLM, LlamaCpp, SGLang, Spyre
from beam_vllm.testing import FakeEngine
from tests.support import ROOT, Sink, main, pipeline

RELEASED = ROOT / "tests" / "data" / "released"
NOWHERE = "/no/engine/here"
GIF = b"GIF89a"
DECOMPOSED = "cafe\u0301"
HANDLERS = {
    "completions": VLLMCompletionsModelHandler,
    "chat": VLLMChatModelHandler,
    "select": VLLMSelectModelHandler,
    "embeddings": VLLMEmbeddingsModelHandler,
}


class Count(pydantic.BaseModel):
    """Enters the key as the schema's description."""

    n: int
    note: str | None = None


# Every saved text is this one, so every constraint allows it.
ANSWER = '{"n": 1}'
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "é": {}}, "required": ["n"]}
REGEX = r'\{"n": \d\}'
CHOICES = [ANSWER, "é"]
GRAMMAR = "root ::= [^x]+"
TAG = {"type": "structural_tag", "structures": [], "triggers": ["<f"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def json_schema_format(**more):
    return {"type": "json_schema", "json_schema": {"name": "count", "schema": SCHEMA, **more}}


CONSTRAINT_OF_FEATURE = {
    "schema": {"schema": SCHEMA},
    "json_object": {"response_format": {"type": "json_object"}},
    "regex": {"regex": REGEX},
    "choices": {"choices": CHOICES},
    "grammar": {"grammar": GRAMMAR},
    "structural_tag": {"structural_tag": json.dumps(TAG)},
}
SETTINGS = {
    **CONSTRAINT_OF_FEATURE,
    "pydantic": {"schema": Count},
    "schema as text": {"schema": json.dumps(SCHEMA, indent=1)},
    "format text": {"response_format": {"type": "text"}},
    "format schema": {"response_format": json_schema_format()},
    "format strict": {"response_format": json_schema_format(strict=True)},
    "format not strict": {"response_format": json_schema_format(strict=False)},
    "format pydantic": {"response_format": Count},
    "format tag": {"response_format": TAG},
    "guided_json": {"guided_json": SCHEMA},
    "guided_regex": {"guided_regex": REGEX},
    "guided_choice": {"guided_choice": CHOICES},
    "guided_grammar": {"guided_grammar": GRAMMAR},
    "guided in extra_body": {"extra_body": {"guided_regex": REGEX}},
    "structured json": {"structured_outputs": {"json": SCHEMA}},
    "structured object": {"structured_outputs": {"json_object": True}},
    "structured choice": {"structured_outputs": {"choice": CHOICES, "regex": None}},
    "structured options": {
        "structured_outputs": {
            "whitespace_pattern": " ?",
            "json": Count,
            "disable_any_whitespace": False,
            "disable_additional_properties": True,
        }
    },
    "structured in extra_body": {"extra_body": {"structured_outputs": {"regex": REGEX}}},
    "greedy": {"temperature": 0.0, "max_tokens": 9},
    "sampled": {"temperature": 0.7, "top_p": 1.0, "top_k": 5, "min_p": 1e-05, "seed": 2**40},
    "penalties": {"presence_penalty": -1.0, "repetition_penalty": 1.1, "logit_bias": {7: -1.0}},
    "stops": {"stop": ("é", "\n"), "stop_token_ids": [2], "bad_words": ["x"], "ignore_eos": True},
    "one stop": {"stop": "."},
    "alias": {"max_completion_tokens": 9},
    "unset": {"temperature": None, "stream": False},
    "samples": {"n": 2},
    "best_of": {"best_of": 2},
    "best_of in extra_body": {"extra_body": {"best_of": 2}},
    "beams": {"use_beam_search": True, "n": 2, "length_penalty": 2.0},
    "truncated": {"truncate_prompt_tokens": 5, "truncation_side": "left"},
    "extra_body": {"top_k": 1, "extra_body": {"top_k": 2.0, "own": {"b": 1.0, "a": None}}},
    "bookkeeping": {"cache_salt": "s", "priority": 1, "request_id": "r", "session_id": "s"},
    "transport": {"user": "u", "timeout": 9, "extra_headers": {"a": "b"}, "extra_query": {"c": 1}},
}
CHAT_SETTINGS = {
    "tools": {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": False},
    "thinking": {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"},
    "own template": {"chat_template": "{{ messages }}", "add_generation_prompt": False},
    "logprobs": {"logprobs": True, "top_logprobs": 2},
}
ANSWER_FLAGS = {
    "chat-template": "/templates/own.jinja",
    "chat-template-content-format": "string",
    "code-revision": "c1",
    "convert": "none",
    "default-chat-template-kwargs": {"enable_thinking": False},
    "dtype": "bfloat16",
    "generation-config": "vllm",
    "hf-overrides": {"rope_theta": 1.0},
    "logits-processors": ["a:B"],
    "logprobs-mode": "raw_logits",
    "mm-processor-kwargs": '{"crops": 4}',
    "override-generation-config": {"top_k": 3},
    "pooler-config": {"pooling_type": "MEAN"},
    "quantization": "fp8",
    "reasoning-parser": "qwen3",
    "revision": "r1",
    "tokenizer": "org/tokenizer",
    "tokenizer-revision": "t1",
    "tool-call-parser": "hermes",
}
CAPACITY_FLAGS = {
    "max-model-len": 512,
    "max-num-seqs": 4,
    "gpu-memory-utilization": 0.5,
    "tensor-parallel-size": 2,
    "pipeline-parallel-size": 2,
    "data-parallel-size": 2,
}
VLLM_FLAGS = {
    "answer flags": ANSWER_FLAGS,
    "spellings": {"--tokenizer_revision": "t1", "hf_overrides.rope_theta": 2, "dtype": None},
    "config": {"config": "engine.yaml"},
    "kv-cache-dtype": {"kv-cache-dtype": "fp8"},
    "other flags": {
        **CAPACITY_FLAGS,
        "enable-prefix-caching": False,
        "enforce-eager": True,
        "host": "127.0.0.1",
        "max-num-batched-tokens": 4096,
        "seed": 1,
        "served-model-name": "short",
        "trust-remote-code": None,
    },
}


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    """Copies a released checkpoint into the working folder, beside the files that cases name."""
    monkeypatch.chdir(tmp_path)
    Path("chat.jinja").write_text("\ufeff{{ messages }} é\r\n", "utf-8")
    Path("engine.yaml").write_text("dtype: float16\n")
    Path("schema.json").write_text(json.dumps(SCHEMA, indent=2))
    Path("cat.gif").write_bytes(GIF)

    def saved(name):
        Path("saved").mkdir()
        shutil.copy(RELEASED / f"answers-{name}.jsonl", "saved")
        return str(tmp_path / "saved")

    return saved


def assert_all_resume(folder, cases):
    """A case is a handler, its rows and perhaps its inference_args."""
    with beam.Pipeline(argv=["--runner=FnApiRunner", "--no_pipeline_type_check"]) as p:
        start, outputs = p | beam.Impulse(), []
        for name, (handler, rows, *args) in cases.items():
            step = Generate(
                handler,
                request_fn=lambda place, rows=rows: rows[place[1]],
                inference_args=args[0] if args else None,
                checkpoint_dir=folder,
            )
            places = [(name, index) for index in range(len(rows))]
            outputs += start | name >> beam.FlatMap(lambda _, own=places: own) | f"{name}?" >> step
        sink = Sink(outputs | beam.Flatten())
    outputs = sink.read()
    assert [output for output in outputs if isinstance(output, beam_vllm.Failure)] == []
    assert len(outputs) == sum(len(case[1]) for case in cases.values())


def requests(case, settings):
    return [Request(f"{case}: {name}", **given) for name, given in settings.items()]


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_every_engine_and_task(saved, server):
    server.stop()
    # Only vLLM and its kin know which of their flags change an answer.
    flags = {"max-model-len": 512, "max-num-seqs": 4, "dtype": "half", "threads": 2}
    argv = [NOWHERE, "{model}", "--port", "{port}"]
    engines = {
        "VLLM": (VLLM(python=NOWHERE), flags),
        "Aphrodite": (Aphrodite(python=NOWHERE), flags),
        "Spyre 1": (Spyre(python=NOWHERE, version=1), flags),
        "Spyre 2": (Spyre(python=NOWHERE), flags),
        "SGLang": (SGLang(python=NOWHERE), {**flags, **CAPACITY_FLAGS, "config": "engine.yaml"}),
        "LlamaCpp": (LlamaCpp(binary=NOWHERE), {**flags, "ngl": 9}),
        "LightLLM": (LightLLM(python=NOWHERE), flags),
        "Command": (Command(argv, env={"A": "b"}), flags),
        "Command as VLLM": (Command(argv, dialect=VLLM()), flags),
        "Endpoint": (Endpoint(server.url), {}),
        "Endpoint as VLLM": (Endpoint(server.url, dialect=VLLM()), {"served-model-name": "short"}),
    }
    cases = {}
    for name, (engine, own_flags) in engines.items():
        for task in sorted(HANDLERS.keys() & engine.features):
            settings = {"plain": {"choices": [" a", " b"]} if task == "select" else {}}
            if task in ("chat", "completions"):
                settings["sampled"] = {"temperature": 0.5, "max_tokens": 9, "stop": "."}
            if task == "chat":
                settings |= {k: v for k, v in CONSTRAINT_OF_FEATURE.items() if k in engine.features}
            if task == "chat" and "schema" in engine.features:
                settings |= {k: SETTINGS[k] for k in ("pydantic", "format strict", "alias")}
            handler = HANDLERS[task](
                "org/model", vllm_server_kwargs=own_flags, engine=engine, startup_timeout=1
            )
            cases[f"{name} {task}"] = handler, requests(name, settings)
    assert_all_resume(saved("engines"), cases)


def test_every_setting_of_a_handler_and_a_request(saved):
    def handler(task, flags=None, **keywords):
        engine = VLLM(python=NOWHERE)
        return HANDLERS[task]("org/model", vllm_server_kwargs=flags, engine=engine, **keywords)

    lora = {"adapters": {"sql": "/adapters/sql", "unused": "/adapters/unused"}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    conversations = [
        f'text {DECOMPOSED} 😀 "\\\n\u2028 ',
        [OpenAIChatMessage("system", "Own."), OpenAIChatMessage("user", "objects")],
        [{"role": "developer", "content": "Own."}, {"content": "dicts", "role": "user"}],
        [{"role": "user", "content": "null key", "name": None}],
        [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "result", "tool_call_id": "1"},
        ],
        user("parts", {"type": "text", "text": "more"}),
        user("bytes", GIF),
        user("path", Path("cat.gif")),
        user("image key", {"type": "image", "image": "cat.gif"}),
        user("data", {"type": "image_url", "image_url": "data:image/gif;base64,R0lGODlh"}),
        user("url", {"image_url": {"url": "https://images.invalid/a.png", "detail": "low"}}),
    ]
    domains = {"allowed-media-domains": ["images.invalid"]}
    text_rows = ["bare", [1, 2], (3, 4), Request("scored", echo=True, logprobs=0, suffix="s")]
    overriding = {"kept": {}, "changed": {"max_tokens": 5}, "unset": {"temperature": None}}
    overriding["other constraint"] = {"regex": REGEX}
    defaults = {"max_tokens": 9, "temperature": 1.0, "schema": Count, "extra_body": {"own": 1}}
    cases = {
        "completions": (handler("completions"), [*requests("text", SETTINGS), *text_rows]),
        "chat": (handler("chat"), requests("chat", SETTINGS | CHAT_SETTINGS)),
        "defaults": (handler("chat"), requests("defaults", overriding), defaults),
        "conversations": (handler("chat", domains), conversations),
        "system": (
            handler("chat", system_prompt="Be brief."),
            ["system", [{"role": "system", "content": "Wins."}, *user("own system")]],
        ),
        "template": (handler("chat", chat_template_path="chat.jinja"), ["template"]),
        "adapter": (handler("chat", **lora), [Request("adapter", adapter="sql"), "no adapter"]),
        "select": (
            handler("select", score="mean", **lora),
            ["select", Request("own", choices=("x", "y"), adapter="sql", add_special_tokens=False)],
            {"choices": [" a", " b"]},
        ),
        "embeddings": (
            handler("embeddings"),
            ["embed", [1, 2], Request("short", dimensions=2, extra_body={"own": 1})],
        ),
        **{name: (handler("chat", flags), [name]) for name, flags in VLLM_FLAGS.items()},
    }
    assert_all_resume(saved("settings"), cases)


def turns(text):
    return [
        {"role": "user", "content": f"{text} {DECOMPOSED}", "name": None},
        {"role": "assistant", "content": "Yes?", "name": "bot"},
    ]


def batch(url, *bodies):
    return [
        {"custom_id": str(n), "method": "POST", "url": url, "body": {"model": "m", **body}}
        for n, body in enumerate(bodies)
    ]


CELLS = [
    {"Review Text": f" {DECOMPOSED} {{x}}\n", "n": 7, "more": {"a": [1.0, None], "é": DECOMPOSED}},
    {"Review Text": "gaps", "n": None, "more": [True, "b"]},
    {"Review Text": "", "n": 1e21, "more": False},
]
CHAT_ROWS = [
    {"messages": turns("list")},
    {"messages": json.dumps(turns("text"))},
    {"messages": [{"role": "system", "content": "Own."}, *turns("own system")]},
    {"prompt": "beside messages"},
]
SELECT_ROWS = [{"prompt": "Pick:"}, {"prompt": "Pick one: "}, {"prompt": "Pick a line\n"}]
# The input's name, its text or rows, and the flags.
COMMANDS = {
    "template": ("in.jsonl", CELLS, "--prompt '{{A}} { review_text }|{n}|{more}'"),
    "sole column": (
        "in.jsonl",
        [{"a": f" sole {DECOMPOSED} "}, {"a": 1.0}, {"a": ["x", 1]}, {"a": {"k": None}}],
        "--prompt {a}",
    ),
    "default column": (
        "in.jsonl",
        [{"id": 1, "Prompt": f"default {DECOMPOSED}"}, {"id": 2, "Prompt": [5, 6]}],
        "--no_chat",
    ),
    "only column": ("in.csv", 'question\n"only, one"\n007\n', ""),
    "lines": ("in.txt", f" line {DECOMPOSED} \r\n\nlast line", ""),
    "table": ("in.csv", 'id,Review\n007,"très, ""bon"""\nNA, 1.50\n', "--prompt '{id}: {review}'"),
    "system": (
        "in.jsonl",
        [{"prompt": "system", "tone": DECOMPOSED}, {"prompt": "blank system", "tone": " "}],
        "--system {tone}",
    ),
    "image": (
        "in.jsonl",
        [{"name": "cat"}],
        "--prompt Describe. --system Look. --image {name}.gif --image cat.gif",
    ),
    "messages": ("in.jsonl", CHAT_ROWS, ""),
    "messages and system": ("in.jsonl", CHAT_ROWS, "--system Brief."),
    "messages in Parquet": ("in.parquet", [{"Messages": turns("parquet")}], "--prompt {messages}"),
    "conversation in another column": (
        "in.jsonl",
        [{"chat": turns("other")}],
        "--prompt {chat}",
    ),
    "conversation in the prompt column": ("in.jsonl", [{"prompt": turns("in")}], "--system Hi."),
    "select": ("in.jsonl", SELECT_ROWS, "--task select --choices a b"),
    "select with commas": ("in.jsonl", SELECT_ROWS, "--task select --choices 'c, d' --score mean"),
    "select with spaces": ("in.jsonl", SELECT_ROWS, "--task select --choices e ' f'"),
    "select as it is": ("in.jsonl", SELECT_ROWS, "--task select --no_chat --choices g h"),
    "select from a column": (
        "in.jsonl",
        [
            {"prompt": "List:", "choices": ["a", DECOMPOSED]},
            {"prompt": "Text:", "choices": '["a", "b"]'},
            {"prompt": "Spaced:", "choices": [" a", "b"]},
        ],
        "--task select",
    ),
    "embed": ("in.jsonl", [{"a": f"embed {DECOMPOSED}"}], "--task embed --param dimensions=2"),
    "sampling": (
        "in.txt",
        "sampling",
        "--max_tokens 9 --temperature 1 --top_p 0.5 --top_k 3 --seed 0 --stop . --stop é "
        "--param min-p=0.1 --param ignore_eos=True --schema schema.json",
    ),
    "server": (
        "in.txt",
        "server",
        "--adapter org/lora --chat_template chat.jinja --dtype half --max_model_len 512 "
        "--server_flag revision=1 --server_flag quantization=fp8 --server_flag enforce-eager "
        "--server_flag kv_cache_dtype=fp8 --server_flag config=engine.yaml "
        + shlex.join(["--regex", REGEX]),
    ),
    "choices": ("in.txt", "choices", shlex.join(["--no_chat", "--choices", *CHOICES])),
    "chat batch": (
        "in.jsonl",
        batch(
            "/v1/chat/completions",
            {"messages": turns("batch"), "max_completion_tokens": 5, "seed": None},
            {"messages": user("plain"), "stream": False, "store": False, "user": "u"},
            {"messages": user("strict"), "response_format": json_schema_format(strict=True)},
        ),
        "--max_tokens 9",
    ),
    "completions batch": (
        "in.jsonl",
        batch("/v1/completions", {"prompt": DECOMPOSED}, {"prompt": ["one"]}, {"prompt": [7, 8]}),
        "",
    ),
    "embeddings batch": (
        "in.jsonl",
        batch("/v1/embeddings", {"input": "batch", "encoding_format": "float"}, {"input": [[9]]}),
        "",
    ),
}


@pytest.mark.parametrize("case", COMMANDS)
def test_the_command(saved, capsys, case):
    name, content, flags = COMMANDS[case]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), name)
    else:
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        Path(name).write_bytes(text.encode())
    usual = f"run --model m --engine_arg python={NOWHERE} --input {name} --output out.jsonl"
    status = main([*shlex.split(f"{usual} {flags}"), "--checkpoint_dir", saved("command")])
    assert status == 0, capsys.readouterr().err
    assert Path("out.jsonl").read_text()


# The rows, and the step's config.
YAML_STEPS = {
    "template": (
        [{"Review_Text": f" {DECOMPOSED}\n", "n": 7, "x": 1.0, "ok": True, "tags": ["a", "é"]}],
        {"prompt": "{{A}} {review text}|{n}|{x}|{ok}|{tags}"},
    ),
    "nested": ([{"item": {"size": 2, "box": {"é": DECOMPOSED}}}], {"prompt": "{item}"}),
    "sole_list": ([{"ids": [1, 2]}], {"prompt": "{ids}", "task": "completions"}),
    "system": (
        [{"text": "system", "tone": DECOMPOSED}, {"text": "blank system", "tone": " "}],
        {"prompt": "{text}", "system": "{tone}"},
    ),
    "conversation": ([{"chat": turns("yaml")}], {"prompt": "{chat}"}),
    "conversation_and_system": (
        [
            {"messages": turns("system")},
            {"messages": [{"role": "developer", "content": "Own.", "name": None}, *turns("own")]},
        ],
        {"prompt": "{messages}", "system": "Brief."},
    ),
    "select": (
        SELECT_ROWS,
        {
            "prompt": "{prompt}",
            "task": "select",
            "choices": ["a", "b"],
            "space_before_choice": False,
        },
    ),
    "embed": ([{"text": f"embed {DECOMPOSED}"}], {"prompt": "{text}", "task": "embed"}),
    "settings": (
        [{"text": "settings"}],
        {
            "prompt": "{text}",
            "inference_args": {"schema": SCHEMA, "temperature": 0.0, "adapter": "sql"},
            "handler_args": {
                "system_prompt": "Be brief.",
                "chat_template_path": "chat.jinja",
                "adapters": {"sql": "/adapters/sql"},
                "vllm_server_kwargs": {"dtype": "half", "max-num-seqs": 4},
            },
        },
    ),
}


def test_yaml(saved):
    usual = {"model": "m", "engine_args": {"python": NOWHERE}, "checkpoint_dir": saved("yaml")}
    transforms = []
    for name, (rows, config) in YAML_STEPS.items():
        transforms += [
            {"type": "Create", "name": f"{name}_rows", "config": {"elements": rows}},
            {"type": "Generate", "name": name, "input": f"{name}_rows", "config": usual | config},
        ]
    spec = {"type": "composite", "transforms": transforms, "output": {n: n for n in YAML_STEPS}}
    providers = {"Generate": beam_vllm.yaml.Generate}
    with pipeline() as p:
        outputs = p | YamlTransform(yaml.safe_dump(spec, sort_keys=False), providers)
        sinks = {
            n: Sink(rows | f"Mark {n}" >> beam.Map(lambda _: 1)) for n, rows in outputs.items()
        }
    counts = {name: len(sink.read()) for name, sink in sinks.items()}
    assert counts == {name: len(rows) for name, (rows, _) in YAML_STEPS.items()}


async def ask_twice(row, ask):
    return [(await ask(Request(row["prompt"], schema={"type": "integer"}))).parsed for _ in "ab"]


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_equal_rows_keep_the_records_that_were_sampled_for_them(is_pipeline):
    """The release that saved these still sampled forms. Its engine counted from 1."""
    shutil.copytree(RELEASED.with_name("released-samples"), "saved")
    chat = VLLMChatModelHandler("m", engine=FakeEngine(lambda _: "0"))
    rows = [{"id": number, "prompt": "A number"} for number in range(3)]

    def answers(rows, **settings):
        if not is_pipeline:
            return [row["answer"] for row in beam_vllm.run(rows, chat, **settings)]
        with pipeline(workers=2) as p:
            answered, _ = p | beam.Create(rows) | beam_vllm.AddAnswers(chat, **settings)
            sink = Sink(answered)
        return [row["answer"] for row in sorted(sink.read(), key=lambda row: row["id"])]

    assert answers(rows, schema={"type": "integer"}, checkpoint_dir="saved") == [1, 2, 3]
    assert answers(rows[:1], program=ask_twice, checkpoint_dir="saved") == [[4, 5]]
