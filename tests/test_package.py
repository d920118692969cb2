"""The shape of the package: its names, its layers and its weight."""

import ast
import collections
import graphlib
import importlib
import importlib.metadata
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

# From the bottom up. Packages of one layer do not import each other. `testing` is an engine.
LAYERS = [
    ["_core"],
    ["engines"],
    ["testing", "_server"],
    ["_client"],
    ["_tasks"],
    ["_steps"],
    ["_io", "programs"],
    ["_tables"],
    ["_beam", "_evaluate"],
    ["_jobs"],
    ["_cli", "io", "yaml", "ml", "examples"],
    ["__init__", "__main__"],
]
LAYER_OF = {package: number for number, layer in enumerate(LAYERS) for package in layer}
PACKAGE = ROOT / "beam_vllm"


def imports():
    """Each as (file, its package, the module that it imports)."""
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, own, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, own, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_down_and_only_the_top_needs_beam():
    for path, own, name in imports():
        top, *rest = name.split(".")
        assert top not in ("vllm", "torch", "transformers"), path
        if top == "apache_beam" and path != PACKAGE / "_core" / "files.py":  # For URLs only.
            assert LAYER_OF[own] >= LAYER_OF["_beam"], f"{path} imports {name}"
        if top == "beam_vllm" and rest[0] != own and own != "examples":
            assert LAYER_OF[rest[0]] < LAYER_OF[own], f"{path} imports {name}"


def test_no_imports_go_in_a_circle():
    graph = collections.defaultdict(set)
    for path, _, name in imports():
        own = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        as_path = ROOT.joinpath(*name.split("."))
        is_module = as_path.is_dir() or as_path.with_name(f"{as_path.name}.py").exists()
        graph[own].add(name if is_module else name.rpartition(".")[0])
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 200


def test_the_folders_of_the_table_job_import_only_those_below():
    order = ["values", "question", "corrections", "student", "memory", "ends", "stages"]
    for path, own, name in imports():
        folder, parts = path.parent.name, name.split(".")
        if own == "_tables" and folder in order and parts[1:2] == ["_tables"] and parts[2] in order:
            assert order.index(parts[2]) <= order.index(folder), f"{path} imports {name}"


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    owners = importlib.metadata.packages_distributions()
    # Dask is imported only under Beam's Dask runner, and pydantic_core comes with pydantic.
    known = {*sys.stdlib_module_names, "beam_vllm", "dask", "pydantic_core", "compression"}
    for top in {name.partition(".")[0] for _, _, name in imports()} - known:
        assert declared.intersection(map(canonicalize_name, owners[top])), top


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import beam_vllm._server.supervisor", {"apache_beam", "openai", "torch"}),
        # Beam's RunInference imports torch by itself, where it finds it.
        ("from beam_vllm import *; import beam_vllm.engines", {"vllm", "transformers"}),
    ],
)
def test_imports_stay_light(statement, absent):
    code = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not absent.intersection(loaded)


@pytest.mark.parametrize(
    "more", ["", "--checkpoint_dir saved --group_by_prefix", "--output out.jsonl"]
)
def test_a_local_job_imports_nothing_slow_that_it_has_no_use_for(tmp_path, more):
    (tmp_path / "in.txt").write_text("Hi")
    flags = "run --input in.txt --limit 1 --model m --engine beam_vllm.testing:FakeEngine"
    code = "import sys; from beam_vllm.__main__ import main; main(); print(*sys.modules)"
    argv = [sys.executable, "-c", code, *flags.split(), *more.split()]
    *rows, loaded = subprocess.check_output(argv, cwd=tmp_path, text=True).splitlines()
    assert '"answer":"Hi"' in (rows[0] if rows else (tmp_path / "out.jsonl").read_text())
    slow = {"aiohttp", "apache_beam", "jsonschema", "openai", "pandas", "pydantic", "torch"}
    assert not slow.intersection(loaded.split())


def test_run_takes_a_models_name_and_then_needs_neither_beam_nor_torch():
    code = """
import sys, beam_vllm, beam_vllm.engines, beam_vllm.testing
beam_vllm.engines.VLLM.launch = lambda _, settings: beam_vllm.testing.FakeEngine().launch(settings)
print(beam_vllm.run(["Hi"], "m", fallback="large")[0]["answer"], *sys.modules)
"""
    answer, *loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (answer, {"apache_beam", "torch"}.intersection(loaded)) == ("Hi", set())


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            "beam_vllm",
            "AddAnswers BeamVLLMError ConfigError EngineError Failure Generate OpenAIChatMessage "
            "PostProcessor Request RowError VLLMChatModelHandler VLLMClassifyModelHandler "
            "VLLMCompletionsModelHandler "
            "VLLMEmbeddingsModelHandler VLLMRerankModelHandler VLLMSelectModelHandler "
            "evaluate programs run run_job",
        ),
        ("beam_vllm.engines", "Aphrodite Command Endpoint LightLLM LlamaCpp SGLang Spyre VLLM"),
        ("beam_vllm.io", "ReadRows Row WriteRows"),
        ("beam_vllm.ml", "VLLMDecisionModel VLLMTextEmbeddings"),
        ("beam_vllm.programs", "reask vote"),
        ("beam_vllm.testing", "FakeEngine"),
        ("beam_vllm.yaml", "Generate"),
    ],
)
def test_exported_names(module, names):
    imported = importlib.import_module(module)
    assert sorted(imported.__all__) == names.split()
    assert all(getattr(imported, name).__doc__ for name in names.split())
