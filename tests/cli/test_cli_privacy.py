"""Whoever cannot read a job's input cannot read what the job writes."""

import os
import stat
from pathlib import Path

import pytest

import beam_vllm
from beam_vllm._tables.memory.workspace import Workspace
from beam_vllm.testing import FakeEngine
from tests.support import write_jsonl

JOB = "--input in.jsonl --prompt {text} --output job/out.jsonl"


@pytest.fixture(autouse=True)
def table(cli):
    write_jsonl("in.jsonl", [{"text": "fine"}, {"text": "too long"}])
    os.mkdir("job")
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def team():
    """A group that this user may give files to, and that new files do not get."""
    groups = {*os.getgroups(), *([4321] if os.geteuid() == 0 else [])} - {os.stat(".").st_gid}
    return min(groups) if groups else pytest.skip("This user is in only one group.")


def share(path, mode, group):
    os.chown(path, -1, group)
    os.chmod(path, mode)


def access(*paths):
    return {(stat.S_IMODE(os.stat(path).st_mode), os.stat(path).st_gid) for path in paths}


def modes():
    """Those of all the files that the job wrote."""
    return {mode for mode, _ in access(*filter(Path.is_file, Path("job").rglob("*")))}


@pytest.mark.parametrize(
    "flags", ["", "--fallback_model other", "--num_shards 2", "--checkpoint_dir job/saved"]
)
@pytest.mark.parametrize(("given", "made"), [(0o640, 0o600), (0o604, 0o600), (0o644, 0o644)])
def test_another_group_reads_only_what_everyone_may(asked, team, flags, given, made):
    share("in.jsonl", given, team)
    asked(f"{JOB} {flags}", status=3)
    assert modes() == {made}


def test_the_inputs_own_group_can_read_a_job_in_its_folder(asked, team):
    share("in.jsonl", 0o640, team)
    share("job", 0o2775, team)
    asked(JOB, status=3)
    assert access(*filter(Path.is_file, Path("job").rglob("*"))) == {(0o640, team)}


def test_a_rerun_closes_the_jobs_own_files_once_the_input_is_closed(asked, team):
    asked(JOB, status=3)
    share("in.jsonl", 0o640, team)
    asked(JOB, status=3)
    assert [path.name for path in Path("job").iterdir() if path.stat().st_mode & 0o77] == [
        "out.jsonl"
    ]


@pytest.mark.parametrize("flag", ["--examples", "--corrections"])
def test_a_table_beside_the_input_counts_too(asked, flag):
    write_jsonl("mine.jsonl", [{"text": "fine", "answer": "secret"}])
    os.chmod("mine.jsonl", 0o600)
    asked(f"{JOB} {flag} mine.jsonl", status=3)
    assert modes() == {0o600}


def test_answers_are_closed_in_a_folder_that_belongs_to_someone_else(asked, monkeypatch):
    def chmod_of_a_guest(path, mode, chmod=os.chmod, **keywords):
        if os.path.samefile(path, "job"):
            raise PermissionError
        chmod(path, mode, **keywords)

    os.chmod("in.jsonl", 0o600)
    monkeypatch.setattr(os, "chmod", chmod_of_a_guest)
    asked("--input in.jsonl --prompt {text} --checkpoint_dir job", status=3)
    assert modes() == {0o600}


def test_a_pipelines_summary_is_closed_too(asked, monkeypatch):
    seen, take = [], Workspace.take_summary
    monkeypatch.setattr(Workspace, "take_summary", lambda self: seen.append(modes()) or take(self))
    os.chmod("in.jsonl", 0o600)
    asked(f"{JOB} --runner FnApiRunner", status=3)
    assert seen == [{0o600}]


def test_a_replaced_output_opens_to_no_new_group(asked, team, monkeypatch):
    def chown_of_a_stranger(*_):
        raise PermissionError

    asked(JOB, status=3)
    share("job/out.jsonl", 0o640, team)
    asked(JOB, status=3)
    assert access("job/out.jsonl") == {(0o640, team)}
    monkeypatch.setattr(os, "chown", chown_of_a_stranger)
    asked(JOB, status=3)
    assert access("job/out.jsonl") == {(0o600, os.stat("job").st_gid)}


@pytest.mark.parametrize(("folder", "mode"), [("job/new", 0o600), ("job", 0o644)])
def test_run_makes_a_private_checkpoint_unless_it_is_given_a_folder_that_exists(folder, mode):
    handler = beam_vllm.VLLMChatModelHandler("m", engine=FakeEngine())
    beam_vllm.run(["secret"], handler, checkpoint_dir=folder)
    assert modes() == {mode}
