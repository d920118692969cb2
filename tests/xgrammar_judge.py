"""Compiles `structured_outputs` with xgrammar, by the steps that vLLM's back end takes."""

import __future__

import ast
import importlib.util
import json
import re
from pathlib import Path

import xgrammar

COMPILER = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1, cache_enabled=False)


def vllm_function(module, name):
    """Taken from vLLM's source, as importing vLLM would change this process for other tests."""
    (package,) = importlib.util.find_spec("vllm").submodule_search_locations
    path = Path(package, "v1", "structured_output", f"{module}.py")
    kept = [
        node
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Set))
    ]
    for node in kept:
        node.decorator_list = []
    names = {"re": re}
    exec(compile(ast.Module(kept, []), path, "exec", __future__.annotations.compiler_flag), names)
    return names[name]


is_lark = vllm_function("utils", "grammar_is_likely_lark")
is_refused = vllm_function("backend_xgrammar", "has_xgrammar_unsupported_json_features")


def judge(sent):
    """A function that says whether a value may be written, with those arguments of json.dumps."""
    allows = judge_of_texts(sent)
    return lambda value, **spelling: allows(json.dumps(value, **{"ensure_ascii": False} | spelling))


def judge_of_texts(sent):
    if "grammar" in sent:
        # vLLM compiles Lark with a vocabulary that lets special tokens into strings.
        assert not is_lark(sent["grammar"])
        compiled = COMPILER.compile_grammar(sent["grammar"])
    else:
        assert not is_refused(sent["json"])
        compiled = COMPILER.compile_json_schema(json.dumps(sent["json"]), any_whitespace=True)

    def allows(text):
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()

    return allows
