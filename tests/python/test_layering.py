"""Includes point one way, from later stages to earlier ones. So do Python's imports."""

import ast
import graphlib
import importlib.util
import re

import pytest

from harness import ROOT

SOURCES = ROOT / "src" / "kilnrt"
PACKAGE = ROOT / "python" / "kilnrt"

# What each stage stands on directly. It may also include whatever those may.
BELOW = {
    "base": [],
    "program": ["base"],
    "network": ["base"],
    "convert": ["program", "network"],
    "optimize": ["network"],
    "kernel": ["network"],
    "plan": ["kernel", "optimize"],
    "cpu": ["plan"],
    "cuda": ["plan"],
    "runtime": ["convert", "cpu", "cuda"],
    "onnx": ["runtime"],
    "generate": ["runtime"],
    "serving": ["generate"],
    "capi": ["onnx", "serving"],
    "cli": ["onnx", "serving"],
}


def visible_from(stage):
    return {stage}.union(*map(visible_from, BELOW[stage]))


@pytest.mark.parametrize("stage", sorted(path.name for path in SOURCES.iterdir() if path.is_dir()))
def test_a_stage_includes_only_what_is_below_it(stage):
    assert stage in BELOW, "give the new stage its place in the table"
    allowed = visible_from(stage)
    wrong = [
        f"{path.relative_to(ROOT)} includes {folder}/"
        for path in (SOURCES / stage).rglob("*.*")
        for folder in re.findall(r'^#include ["<](?:kilnrt|\.\.)/(\w+)/', path.read_text(), re.MULTILINE)
        if folder not in allowed
    ]
    assert not wrong


# The headers that programs may rely on. Those of cli, cpu and cuda are not installed.
RELEASED = {
    "base": "byte_source bytes dtype error expr hooks shape",
    "capi": "kilnrt",
    "convert": "call common composite convert device promote registry",
    "generate": "generator",
    "network": "builder functions layers network",
    "plan": "backend",
    "program": "program read",
    "runtime": "describe device engine file format model tensor execution/context",
    ".": "kilnrt",
}


def test_every_installed_header_is_released_or_marked_internal():
    released = {
        SOURCES / folder / f"{name}.h" for folder, names in RELEASED.items() for name in names.split()
    }
    installed = [
        h for h in SOURCES.rglob("*.h") if h.relative_to(SOURCES).parts[0] not in ("cli", "cpu", "cuda")
    ]
    assert {h for h in installed if "#pragma once  // internal" not in h.read_text()} == released


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(module, in_functions):
    """What the module imports as it loads, and with `in_functions` later too. Annotations do not count."""
    package = module_name(MODULES[module].parent / "__init__.py")
    pending, found = [ast.parse(MODULES[module].read_text())], set()
    while pending:
        match node := pending.pop():
            case ast.Import():
                found |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{source}.{alias.name}" for alias in node.names]
                found |= {name if name in MODULES else source for name in names}
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                pass
            case _ if in_functions or not isinstance(node, ast.FunctionDef):
                pending += ast.iter_child_nodes(node)
    return found


def needs_torch(module):
    return f"{module}.".startswith(("torch.", "kilnrt.pytorch.", "kilnrt.dynamo_backend."))


def test_the_python_package_has_no_import_circle():
    graphlib.TopologicalSorter({module: imports(module, in_functions=True) for module in MODULES}).prepare()


def test_only_the_pytorch_folder_and_the_back_end_import_torch_as_they_load():
    free = [module for module in MODULES if not needs_torch(module)]
    assert not [(m, name) for m in free for name in imports(m, in_functions=False) if needs_torch(name)]


def test_the_python_core_stands_on_nothing_else_in_the_package():
    core = {module for module in MODULES if module.startswith("kilnrt.core")}
    used = {name for module in core for name in imports(module, in_functions=True)}
    assert used & MODULES.keys() <= {*core, "kilnrt.errors"}
