"""The rules that keep the layers apart."""

import ast
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import fusewright as fw
from fusewright.backends import targets

ROOT = Path(fw.__file__).parent
BASE = "errors cache collector concurrency files paths progress shortage".split()
MAY_IMPORT = {
    **dict.fromkeys(BASE, ""),
    "ir": "",
    "tensor": "ir",
    "formats": "ir tensor",
    "frontends": "ir tensor",
    "pystate": "ir tensor formats",
    "checkpoints": "ir tensor formats",
    "models": "ir tensor formats checkpoints",
    "writers": "ir tensor formats checkpoints models engine",
    "passes": "ir",
    "backends": "ir",
    "explain": "ir backends",
    "saved": "ir backends explain",
    "driver": "ir passes backends explain saved",
    "feedback": "ir tensor formats backends driver",
    "eager": "ir tensor formats pystate explain driver feedback",
    "verifier": "ir passes backends explain saved driver eager",
    "pytorch": "ir tensor frontends pystate backends explain driver",
    "exported": "ir tensor frontends checkpoints models passes",
    "engine": "ir tensor formats checkpoints models exported backends explain saved driver eager",
    "quantizer": "ir tensor formats checkpoints models backends driver feedback eager engine "
    "writers",
    "deploy": "ir backends saved driver engine",
    "serve": "engine",
    "bench": "ir tensor formats checkpoints models passes backends explain driver eager engine "
    "pytorch",
    "cli": "ir tensor frontends checkpoints backends explain saved driver verifier engine "
    "quantizer bench deploy serve",
}
STAGES = {
    "passes": ["graph", "recognize", "fusion", "weights", "launches"],
    "backends": ["codegen", "simt", "opencl", "triton", "cuda"],
}
"""Folders of one package, of which none may import a later one."""


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in ROOT.rglob("*.py")}


@cache
def imports(module):
    """The package's modules that it imports anywhere: in functions and for type checkers too."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [f"{node.module}.{x.name}" for x in node.names]
        elif isinstance(node, ast.Import):
            names += [x.name for x in node.names]
    ours = [x.removeprefix("fusewright.") for x in names if x.startswith("fusewright.")]
    return {x if x in MODULES else x.rpartition(".")[0] for x in ours} - {"", module}


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def imported_by(package):
    return {name for module in MODULES if within(module, package) for name in imports(module)}


def circle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return " <- ".join(error.args[1])


def test_every_layer_has_a_rule():
    layers = {name.split(".")[0] for name in MODULES}
    assert layers - {"__init__", "__main__", "public"} == set(MAY_IMPORT)
    assert not circle({layer: allowed.split() for layer, allowed in MAY_IMPORT.items()})


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    allowed = {layer, *BASE, *MAY_IMPORT[layer].split()}
    assert {name.split(".")[0] for name in imported_by(layer)} <= allowed


@pytest.mark.parametrize("package", STAGES)
def test_no_stage_imports_a_later_one(package):
    stages = [f"{package}.{x}" for x in STAGES[package]]
    assert {*stages} <= {*MODULES}
    for i, stage in enumerate(stages):
        later = stages[i + 1 :]
        assert not [x for x in imported_by(stage) if any(within(x, y) for y in later)], stage


def test_no_files_import_each_other_in_a_circle():
    assert not circle({module: imports(module) for module in MODULES})


def test_a_circle_through_a_lazy_import_would_be_found():
    assert "passes.pipeline" in imports("driver.compile")  # It is imported inside a function.
    graph = {module: imports(module) for module in MODULES}
    assert circle(graph | {"passes.pipeline": {"driver.compile"}})


def test_no_files_of_the_c_runtime_call_each_other_in_a_circle():
    words = re.compile(r'/\*.*?\*/|"(?:\\.|[^"\\])*"', re.S)  # Comments and strings call nothing.
    texts = {x.name: words.sub("", x.read_text()) for x in (ROOT / "deploy/runtime").glob("*.c")}
    defined = {
        name: set(re.findall(r"^(?!static)\w[^\n(;=]*?(\w+)\([^;{]*\) \{", text, re.M))
        for name, text in texts.items()
    }
    assert all(defined.values())
    used = {name: set(re.findall(r"\w+", text)) - defined[name] for name, text in texts.items()}
    assert not circle({name: {x for x in texts if used[name] & defined[x]} for name in texts})


def test_what_is_found_in_a_model_is_warned_of_so_that_the_cache_can_repeat_it():
    for module, path in MODULES.items():
        if module.split(".")[0] in ("checkpoints", "models", "exported", "engine"):
            assert "warnings.warn" not in path.read_text(), f"{path} should call errors.warn"


def test_each_back_end_has_what_the_table_of_targets_imports_by_name():
    """The other tests cannot see those imports, so none may lead back to the table."""
    assert "backends.targets" not in imported_by("backends")
    for family in targets.FAMILIES.values():
        for name, protocol in {"target": targets.Finder, "stored": targets.KernelStore}.items():
            module = import_module(f"fusewright.backends.{family.folder}.{name}")
            wanted = [x for x in (*vars(protocol), *protocol.__annotations__) if x[0] != "_"]
            assert wanted and all(hasattr(module, x) for x in wanted), module


def test_back_ends_never_see_the_graph():
    assert not imported_by("backends") & {"ir.graph", "ir.evaluate"}


@pytest.mark.parametrize("layer", ["passes", "backends"])
def test_no_model_or_format_is_named(layer):
    for path in (ROOT / layer).rglob("*.[pch]*"):
        if path.suffix != ".pyc":
            assert not re.search("llama|q4|gptq|awq|gguf|smollm", path.read_text(), re.I), path
