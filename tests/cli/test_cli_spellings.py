"""However a folder of documents is spelled, its answers are paid for once."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.support import ROOT, read_jsonl

PAGES = "--input_format pages --image {image} --prompt Read."
NOTES = "--input_format document --prompt '{path}: {text}'"
PROGRAM = """
async def read(row, ask):
    parts = [{"type": "image", "image": row["image"]}, f"Read {row['path']}."]
    return {"said": (await ask([{"role": "user", "content": parts}])).text}
"""


@pytest.fixture(autouse=True)
def folders(cli):
    for folder in ("scans", "notes", "other"):
        os.mkdir(folder)
    for name, colour in (("a", "red"), ("b", "blue")):
        Image.new("RGB", (8, 8), colour).save(f"scans/{name}.png")
        Path(f"notes/{name}.md").write_text(f"This is notes/{name}.md, in {colour}.")
    Path("mine.py").write_text(PROGRAM)


@pytest.mark.parametrize(
    ("folder", "flags"),
    [
        ("scans", PAGES),
        ("scans", f"{PAGES} --reask 1"),
        ("scans", f"{PAGES} --runner FnApiRunner"),
        ("scans", "--input_format pages --image {path} --prompt 'Read {path}.'"),
        ("scans", "--input_format pages --program ROOT/mine.py:read"),
        ("notes", NOTES),
        ("notes", "--input_format document --prompt {text}"),
    ],
)
def test_every_spelling_resumes_and_is_written_as_given(asked, tmp_path, folder, flags):
    job = f"{flags.replace('ROOT', str(tmp_path))} --output {tmp_path}/out.jsonl"
    assert len(asked(f"{job} --input ./{folder}")) == 2
    os.symlink(folder, "link")
    for place, spelling in [
        (".", folder),
        (".", f"{folder}/"),
        (".", f"other/../{folder}"),
        (".", "link"),
        (".", f"{tmp_path}/{folder}"),
        ("other", f"../{folder}"),
        (folder, "[ab].*"),
    ]:
        os.chdir(tmp_path / place)
        assert asked(f"{job} --input {spelling}") == []
        assert all(os.path.exists(row["path"]) for row in read_jsonl(tmp_path / "out.jsonl"))


def test_a_try_and_later_files_are_found_under_any_spelling(asked, cli, server):
    tryout = f"--model m --engine {server.url} --engine_arg dialect=vllm --limit 1"
    assert cli(f"{tryout} {NOTES} --input ./notes --checkpoint_dir saved").status == 0
    job = f"{NOTES} --checkpoint_dir saved"
    assert asked(f"{job} --input notes") == ["notes/b.md: This is notes/b.md, in blue."]
    Path("notes/c.md").write_text("New")
    assert asked(f"{job} --input notes/") == ["notes/c.md: New"]
    assert asked(f"{job} --input other/../notes") == []


@pytest.mark.parametrize(("folder", "flags"), [("scans", PAGES), ("notes", NOTES)])
def test_a_repair_keeps_answers_under_another_spelling_with_no_checkpoint(asked, folder, flags):
    asked(f"{flags} --input {folder}")
    for spelling in (f"./{folder}", os.path.abspath(folder)):
        shutil.rmtree("out.jsonl.checkpoint", ignore_errors=True)
        assert asked(f"{flags} --input {spelling} --retry_failed") == []
    assert not os.path.exists("out.jsonl.checkpoint")


def test_a_job_that_was_moved_resumes_under_another_spelling(asked, tmp_path_factory):
    asked(f"{PAGES} --input {os.path.abspath('scans')}")
    os.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved"), dirs_exist_ok=True))
    assert asked(f"{PAGES} --input scans") == []


def test_a_copy_in_another_folder_is_another_input(asked, refused):
    asked(f"{NOTES} --input notes")
    shutil.copytree("notes", "copy")
    refused(f"{NOTES} --input copy")
    assert len(asked(f"{NOTES} --input copy --overwrite")) == 2


@pytest.mark.parametrize("lost", ["", "*.checkpoint/*", ".*.jsonl.*"])
@pytest.mark.parametrize(("name", "flags"), [("scans", PAGES), ("notes", NOTES)])
def test_a_released_job_resumes_even_after_another_spelling(run, asked, name, flags, lost):
    """That release ran these jobs on `./scans` and `./notes`."""
    shutil.copytree(ROOT / "tests/data/released-documents", ".", dirs_exist_ok=True)
    for path in Path().glob(lost) if lost else ():
        path.unlink()
    job = f"{flags} --output {name}.jsonl --engine_arg same_as=http://127.0.0.1:18499/v1"
    job += {"": "", "*.checkpoint/*": " --retry_failed", ".*.jsonl.*": " --overwrite"}[lost]
    run(f"{job} --input {name} --estimate 1".replace(" --retry_failed", ""))
    assert asked(f"{job} --input ./{name}") == []
    assert [row["answer"] for row in read_jsonl(f"{name}.jsonl")] == ["released"] * 2
