"""Imports go one way, and the shims keep to what is public."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import edge0_cuda_shims
import pytest

import backend_cuda

PACKAGE = Path(backend_cuda.__file__).parent
SHIMS = Path(edge0_cuda_shims.__file__).parent
LAYERS = [
    *("runtime", "tuning", "ops", "compiler", "experts", "kv", "engine"),
    *("repairs", "metal", "parity", "synthetic", "cli"),
]


def nodes_of(*paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_only_those_before_it(layer):
    source = "".join(path.read_text(encoding="utf-8") for path in (PACKAGE / layer).rglob("*.py"))
    imported = re.findall(r"^ *(?:from|import) (?:backend_cuda\.|(?=edge0_cuda_shims))(\w+)", source, re.MULTILINE)
    assert source and set(imported) <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_the_shims_import_each_other_in_no_circle():
    def name_of(path):
        return ".".join(path.relative_to(SHIMS.parent).with_suffix("").parts)

    imports = {name_of(path): set() for path in SHIMS.rglob("*.py")}
    for path in SHIMS.rglob("*.py"):
        for node in nodes_of(path):
            if isinstance(node, ast.ImportFrom):
                imports[name_of(path)] |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("edge0_cuda_shims.selection") < order.index("edge0_cuda_shims.hook")


def test_the_shims_use_no_private_name_of_the_compiler_or_the_engine():
    """A shim's ``self`` is its own object or a foreign one, unless its class extends one of ours."""
    defined = set()
    for node in nodes_of(*(path for layer in ("compiler", "kv", "engine") for path in (PACKAGE / layer).rglob("*.py"))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(ast.unparse(node).rpartition(".")[2])
    private = {name for name in defined if re.match(r"_[^_]", name)}
    for path in SHIMS.rglob("*.py"):
        nodes = nodes_of(path)
        bases = {ast.unparse(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases}
        extends_ours = not defined.isdisjoint(bases)
        used = {node.name for node in nodes if isinstance(node, ast.alias)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and (extends_ours or ast.unparse(node.value) != "self"):
                used.add(node.attr)
        assert not used & private, path.name
