"""The manual's Python runs, and its pages agree with the source. `make lint` checks its links."""

import importlib
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest

from beam_vllm.testing import FakeEngine
from tests.scripted import obey_constraints
from tests.support import ROOT, code_blocks, launch_in_place_of_vllm

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if code_blocks(p, "python")], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    launch_in_place_of_vllm(monkeypatch, FakeEngine(obey_constraints))
    monkeypatch.chdir(tmp_path)
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    for snippet in code_blocks(page, "python"):
        exec(compile(snippet, page.name, "exec"), vars(main))


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_readme_shows_the_example_job_as_it_is():
    (shown,) = code_blocks("README.md", "yaml")
    assert (ROOT / "examples/triage.yaml").read_text().partition("\n")[2] == shown


def test_the_recipes_page_leads_to_every_example():
    page = (ROOT / "docs/guides/recipes.md").read_text()
    examples = [path for path in (ROOT / "examples").glob("*.*") if path.suffix != ".csv"]
    assert [path for path in examples if f"/examples/{path.name})" not in page] == []


def test_the_pages_that_the_source_names_exist():
    source = "".join(path.read_text() for path in (ROOT / "beam_vllm").rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_page_of_settings_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/write_settings.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run `make docs`."


def test_the_changelog_starts_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_the_site_has_every_public_name_and_its_build_names_each_broken_link(tmp_path):
    for name in ("docs", "examples", "scripts", "beam_vllm", "flex_template"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, tmp_path)
    broken = ["gone.md", "install.md#gone", "#gone-too", "../../examples/gone.py"]
    with open(tmp_path / "docs/start/tutorial.md", "a") as page:
        page.writelines(f"\n[Link]({target})\n" for target in broken)

    argv = [sys.executable, "-m", "mkdocs", "build"]
    built = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode != 0
    assert [target for target in broken if target not in built.stderr] == []

    api = (tmp_path / "build/site/docs/reference/api.html").read_text()
    for module in ("", ".io", ".ml", ".engines", ".programs", ".testing", ".yaml"):
        names = set(importlib.import_module(f"beam_vllm{module}").__all__) - {"programs"}
        assert [name for name in names if f'id="beam_vllm{module}.{name}"' not in api] == []
