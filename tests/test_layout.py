"""The rules of the source layout that import-linter's contracts, in pyproject.toml, can't state."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import ctrlkit
from ctrlkit.attributes.registry import installed

ROOT = Path(ctrlkit.__file__).parent


def test_the_core_names_no_attribute():
    names = {*installed().gauges, "word_count", "reading_grade", "sentiment"}
    pattern = re.compile("|".join([*names, r"attributes\.(builtin|counts)"]))
    parts = "model", "decoding", "engines", "training", "evaluation"
    files = [ROOT / "core" / "dial.py", *(path for part in parts for path in (ROOT / part).rglob("*.py"))]
    assert len(files) > 40
    assert [path for path in files if pattern.search(path.read_text("utf-8"))] == []


def test_no_modules_import_each_other():
    graph = grimp.build_graph("ctrlkit", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 100


def imports_inside_functions(path):
    nodes = ast.walk(ast.parse(path.read_bytes()))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_an_import_is_inside_a_function_only_to_keep_torch_out_of_the_command_line():
    graph = grimp.build_graph("ctrlkit", include_external_packages=True, cache_dir=None)
    heavy = graph.find_downstream_modules("torch")
    found = [
        f"{path.relative_to(ROOT)}: {module}"
        for path in ROOT.rglob("*.py")
        for module in imports_inside_functions(path)
        if not (path.parent == ROOT / "cli" and module in heavy)
    ]
    assert found == []
