"""Imports go one way."""

import re
from pathlib import Path

import pytest

import backend_cuda

PACKAGE = Path(backend_cuda.__file__).parent
LAYERS = ["runtime", "ops", "experts", "compiler", "kv", "engine", "repairs", "metal", "parity", "synthetic", "cli"]


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_only_those_before_it(layer):
    source = "".join(path.read_text(encoding="utf-8") for path in (PACKAGE / layer).rglob("*.py"))
    imported = re.findall(r"^ *(?:from|import) (?:backend_cuda\.|(?=edge0_cuda_shims))(\w+)", source, re.MULTILINE)
    assert imported and set(imported) <= set(LAYERS[: LAYERS.index(layer) + 1])
