"""A job file describes the same job as the flags do."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest
import yaml
from PIL import Image

from beam_vllm import ConfigError, run_job
from beam_vllm.testing import FakeEngine
from tests.support import build_parser, main, read_jsonl, write_jsonl

ROWS = [{"id": 0, "text": "say yes"}, {"id": 1, "text": "say no"}]
JOB = """
input: in.jsonl
output: out.jsonl
prompt: "{text}"
"""


@pytest.fixture
def job_file(engine):
    """Writes a job file with the engine's keys after its own, and an input beside it."""

    def write(text=JOB, path="job.yaml"):
        Path(path).parent.mkdir(exist_ok=True)
        write_jsonl(Path(path).with_name("in.jsonl"), ROWS)
        Path(path).write_text(textwrap.dedent(text).strip("\n") + "\n" + yaml.safe_dump(engine))
        return path

    return write


def answers(path="out.jsonl"):
    return [row["answer"] for row in read_jsonl(path)]


def test_a_file_the_flags_and_keywords_make_one_job(job_file, engine, server):
    path = job_file(JOB + "choices: [yes, no]\nmax-tokens: 5\nstop: [END]\nparam: {min_p: 0.1}")
    assert main(["run", path]) == 0
    assert answers() == ["yes", "no"]
    assert server.bodies[0]["structured_outputs"] == {"choice": ["yes", "no"]}
    assert {"max_tokens": 5, "stop": ["END"], "min_p": 0.1}.items() <= server.bodies[0].items()

    flags = f"run --model m --engine {server.url} --engine_arg dialect=vllm --input in.jsonl"
    flags += " --output out.jsonl --prompt {text} --choices yes no --max_tokens 5 --stop END"
    assert main([*flags.split(), "--param", "min_p=0.1"]) == 0
    keys = {"choices": ["yes", "no"], "max_tokens": 5, "stop": "END", "param": ["min_p=0.1"]}
    run_job(input="in.jsonl", output=Path("out.jsonl"), prompt="{text}", **engine, **keys)
    assert run_job(path).answered == 2
    assert len(server.requests) == 2


def test_every_flag_is_a_key(job_file):
    for flag in {*build_parser().flag_names} - {"-h", "--help", "-v"}:
        Path("job.yaml").write_text(f"{flag[2:]}:")
        with pytest.raises(ConfigError, match="input is missing"):
            run_job("job.yaml")


@pytest.mark.parametrize(
    "labels", ["yes, no, on, off", "007, 1.10, 1e3, 0x1F", "true, null, ~, NO", "2026-01-02, 1:30"]
)
def test_labels_stay_as_they_are_typed(labels, job_file, server):
    run_job(job_file(f"{JOB}choices: [{labels}]"), output=None, limit=1)
    assert server.bodies[0]["structured_outputs"]["choice"] == labels.split(", ")


def test_labels_may_have_descriptions_and_one_may_hold_a_comma(job_file):
    shown = run_job(job_file(JOB + "choices:\n  yes: it agrees\n  no:"), preview=1).text
    assert "- yes: it agrees\n- no\n" in shown
    assert "- yes, sure\n" in run_job(job_file(JOB + "choices: ['yes, sure']"), preview=1).text


def test_a_schema_has_numbers_and_truths_but_yes_is_text(job_file, server):
    schema = """schema:
      type: object
      additionalProperties: false
      properties: {no: {enum: [yes, "1", 2]}, n: {type: integer, maximum: 5}}"""
    run_job(job_file(JOB + schema), output=None, limit=1)
    sent = server.bodies[0]["structured_outputs"]["json"]
    assert sent["additionalProperties"] is False
    assert sent["properties"] == {
        "no": {"enum": ["yes", "1", 2]},
        "n": {"type": "integer", "maximum": 5},
    }


@pytest.mark.parametrize(
    ("line", "is_on"),
    [
        ("all_rows: true", True),
        ("all_rows: Yes", True),
        ("all_rows: no", False),
        ("all_rows:", False),
    ],
)
def test_a_switch_takes_the_usual_words(line, is_on, job_file):
    run_job(job_file(JOB + line))
    assert ("error" in read_jsonl("out.jsonl")[0]) == is_on


def test_a_switch_may_be_named_as_its_negative_flag(job_file, server):
    run_job(job_file(JOB + "no_chat: true"))
    assert server.requests[0].path == "/v1/completions"
    assert main(["run", "job.yaml", "--chat", "--overwrite"]) == 0
    assert server.requests[-1].path == "/v1/chat/completions"


def test_a_flag_wins_and_named_values_are_merged(job_file, server):
    path = job_file(JOB + "all_rows: true\nstop: [a, b]\nparam: {min_p: 0.1, n: 1}")
    flags = "--output other.jsonl --no_all_rows --stop c --param min_p=0.2"
    assert main(["run", path, *flags.split()]) == 0
    assert {"stop": ["c"], "min_p": 0.2, "n": 1}.items() <= server.bodies[0].items()
    assert "error" not in read_jsonl("other.jsonl")[0]
    assert not Path("out.jsonl").exists()


def test_paths_are_relative_to_the_file_and_a_flags_to_the_working_folder(
    job_file, server, monkeypatch
):
    text = """
        input: [in.jsonl]
        output: done/out.jsonl
        prompt: "@prompt.txt"
        system: "@home is where {id} lives"
        choices: "@labels.txt"
        examples: examples.jsonl
        corrections: fixes.csv
        checkpoint_dir: saved
        """
    path = job_file(text, "my jobs/job.yaml")
    folder = Path("my jobs")
    (folder / "prompt.txt").write_text("Now {text}\n")
    (folder / "labels.txt").write_text("yes\nno\n")
    (folder / "fixes.csv").write_text("id,answer\n1,yes\n")
    write_jsonl(folder / "examples.jsonl", [{"id": 9, "text": "so no", "answer": "no"}])
    assert main(["run", path]) == 0
    assert answers(folder / "done/out.jsonl") == ["yes", "yes"]
    assert server.bodies[0]["messages"][0]["content"] == "@home is where 0 lives"
    assert main(["run", path, "--output", "here.jsonl"]) == 0
    assert answers("here.jsonl") == ["yes", "yes"]

    shutil.move(folder, "moved")
    monkeypatch.chdir("moved")
    assert main(["run", "job.yaml"]) == 0
    assert len(server.requests) == 1


def test_code_and_images_beside_the_file_give_one_job_from_any_folder(
    job_file, server, monkeypatch
):
    path = job_file(JOB + "image: photos/{id}.png\nschema: models.py:Word", "jobs/job.yaml")
    Path("jobs/photos").mkdir()
    for number in (0, 1):
        Image.new("L", (2, 2), number).save(f"jobs/photos/{number}.png")
    Path("jobs/models.py").write_text("import pydantic\nclass Word(pydantic.BaseModel): word: str")
    server.intercept, server.respond = lambda _: None, lambda _: json.dumps({"word": "hi"})
    assert run_job(path).answered == 2
    Path("linked").symlink_to("jobs")
    assert run_job("linked/job.yaml").answered == 2
    monkeypatch.chdir("jobs")
    assert run_job("job.yaml").answered == len(server.requests) == 2


def test_only_a_models_own_folder_makes_its_name_a_path(job_file, engine, script):
    engine.clear()
    engine["model"] = "tuned"
    path = job_file("input: in.jsonl\noutput: tuned/out.jsonl", "jobs/job.yaml")
    for _ in range(2):
        run_job(path, prompt="{text}", engine=FakeEngine(script))
    Path("jobs/tuned/config.json").write_text("{}")
    run_job(path, prompt="{text}", engine=FakeEngine(script), output="other.jsonl")
    models = [entry["body"]["model"] for entry in script.log() if entry["prompt"] != "Hello"]
    assert models == ["tuned"] * 2 + [str(Path("jobs/tuned").absolute())] * 2


def test_paths_start_at_the_real_file_through_any_link(job_file, server):
    Path("project").mkdir()
    text = JOB.replace("out.jsonl", "../out.jsonl") + "checkpoint_dir: ../saved"
    path = job_file(text, "project/jobs/job.yaml")
    Path("folder").symlink_to("project/jobs")
    Path("file.yaml").symlink_to(path)
    for way in (path, "folder/job.yaml", "file.yaml"):
        assert run_job(way).answered == len(server.requests) == 2
    assert answers("project/out.jsonl") == ["yes", "no"]


@pytest.mark.parametrize("pattern", ["'*.jsonl'", "."])
def test_a_glob_or_a_folder_takes_neither_the_job_file_nor_its_folders_name(pattern, job_file):
    path = job_file(JOB.replace("in.jsonl", pattern), "copy [1]/job.yaml")
    assert (run_job(path).answered, run_job(path).failed) == (2, 0)


def test_a_flag_wins_wherever_the_file_has_its_setting(job_file, server):
    more = "param: {temperature: .5, min_p: .1}\nseed: 1\npreview: true\nprice_per_hour: 2"
    flags = "--temperature 0 --param seed=2 --no_preview"
    assert main(["run", job_file(JOB + more), *flags.split()]) == 0
    assert {"temperature": 0, "seed": 2, "min_p": 0.1}.items() <= server.bodies[0].items()


def test_comments_and_anchors_are_as_in_any_yaml(job_file, server):
    more = """system: &brief "Be #1"  # A comment.
limit: 1 #too
stop: [*brief, "\\n"]
choices:  # These.
  - yes  # It agrees.
  - no"""
    run_job(job_file(JOB + more))
    assert server.bodies[0]["stop"] == ["Be #1", "\n"] and answers() == ["yes"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(encoding, job_file):
    path = Path(job_file(JOB.replace('"{text}"', "|-\n  Très\n  {text}")))
    clean = run_job(path, preview=True).text
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert "Très\nsay yes" in clean == run_job(path, preview=True).text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("choises: [a, b]", ["line 4", "'choises'", "'choices'"]),
        ("fallback: large", ["line 4", "'fallback_model'"]),
        ("min_p: 0.1", ["line 4", "param: {min_p"]),
        ("quantization: fp8", ["line 4", "server_flag: {quantization"]),
        ("direct_num_worker: 2", ["line 4", "'direct_num_workers'"]),
        ("vote: three", ["line 4", "vote", "'three'", "whole number"]),
        ("temperature: 0,5", ["line 4", "temperature", "number"]),
        ("all_rows: maybe", ["line 4", "true or false"]),
        ("system: {text}", ["line 4", "quotes"]),
        ("system: {{text}}", ["line 4", "quotes"]),
        ("system: Answer: now", ["line 4", "quotes"]),
        ("system: @system.txt", ["line 4", "quotes"]),
        ("system: '@system.txt'", ["system.txt", "does not exist"]),
        ("choices:\n\t- yes", ["line 5", "spaces"]),
        ("output: again.jsonl", ["line 4", "'output'", "twice"]),
        ("flatten: true\nno_flatten: true", ["line 5", "same setting"]),
        ("schema: &s {not: *s}", ["line 4", "itself"]),
        ("choices: [[a, b], c]", ["choices", "list of texts"]),
        ("system: Our #1 problem", ["line 4", "#", "quotes"]),
        ("stop: ###", ["line 4", "#", "quotes"]),
        ("choices:\n  late: as in order #5", ["line 5", "#", "quotes"]),
        ("system: !IMPORTANT be brief", ["line 4", "quotes"]),
        ("system: &co is brief", ["line 4", "quotes"]),
        ("choices: [“yes”, “no”]", ["line 4", "curly"]),
        ("choices: {yes: good, fine, no: bad}", ["line 4", "comma"]),
        (r"stop: \n", ["line 4", "double quotes"]),
        (r'regex: "\b[a-z]+"', ["line 4", "single quotes"]),
        ("schema: {a: &a {type: string}, b: {<<: *a}}", ["line 4", "<<"]),
        ("param: {chat_template_kwargs: {enable_thinking: no}}", ["line 4", "true or false"]),
        ("server_flag:\n  enforce-eager:", ["line 4", "enforce-eager", "true or false"]),
        ("param: [min_p=0.1, min_p=0.2]", ["line 4", "twice"]),
        ("labels: [yes, no]", ["line 4", "'runner'", "'choices'"]),
        ("dry_run: true", ["line 4", "'preview'"]),
        ("engine_arg: {}\n---\nlimit: 1", ["line 5", "YAML"]),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_fix(line, words, job_file, server, capsys):
    assert main(["run", job_file(JOB + line)]) == 2
    message = capsys.readouterr().err
    assert [word for word in words if word not in message] == [], message
    assert (server.requests, Path("out.jsonl").exists()) == ([], False)


@pytest.mark.parametrize("text", [None, "", "- a list", "just words"])
def test_a_file_that_is_no_job_is_refused(text, engine):
    if text is not None:
        Path("job.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"job\.yaml"):
        run_job("job.yaml")


def test_a_job_file_after_the_flags_is_pointed_to_its_place(job_file, capsys):
    assert main(["run", "--all_rows", job_file()]) == 2
    assert "comes first" in capsys.readouterr().err


def test_beams_flags_are_keys_too(job_file, submitted_job):
    more = """runner: FnApiRunner
job_name: from-file
max_num_workers: 3
experiments: [one, two]
use_public_ips: no
labels: {team: data}"""
    assert (
        main(["run", job_file(JOB + more), "--job-name", "from-flag", "--experiments=three"]) == 1
    )
    assert (submitted_job["job_name"], submitted_job["max_num_workers"]) == ("from-flag", 3)
    assert "three" in submitted_job["experiments"] and "one" not in submitted_job["experiments"]
    assert submitted_job["use_public_ips"] is False
    assert json.loads(submitted_job["labels"][0]) == {"team": "data"}
