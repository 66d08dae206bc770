"""Load single modules of other packages from a folder, without their dependencies, as on a Mac or as elsewhere."""

import __future__

import ast
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import mlx.core as mx
from metal.harness import assert_close, on_cpu

_TREES = ("on_mac", "off_mac")
_LAZY_TYPES = __future__.annotations.compiler_flag
CASES = {}


class Finder:
    """Serves ``on_mac.mlx_vlm.x`` and ``off_mac.mlx_vlm.x``.

    It skips each ``__init__``, and each statement that needs what is absent.
    """

    def __init__(self, root):
        self.root = Path(root)

    def find_spec(self, name, path=None, target=None):
        tree, *parts = name.split(".")
        place = self.root.joinpath(*parts)
        if tree in _TREES and (place.is_dir() or place.with_suffix(".py").exists()):
            return ModuleSpec(name, self, origin=str(place.with_suffix(".py")), is_package=place.is_dir())
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if not hasattr(module, "__path__"):
            module.__file__ = module.__spec__.origin
            for statement in ast.parse(Path(module.__file__).read_text()).body:
                with suppress(ImportError, NameError):
                    exec(compile(ast.Module([statement], []), module.__file__, "exec", _LAZY_TYPES), vars(module))


def serve(root):
    sys.meta_path.insert(0, Finder(root))


def mac(name, tree="on_mac"):
    """Return a module. A name without its package is one of mlx-vlm's models."""
    return import_module(f"{tree}.{name if name.startswith('mlx_') else 'mlx_vlm.models.' + name}")


def plain(name, function):
    """Return ``function(module)`` where there is no Metal, on the CPU."""
    with mock.patch.object(mx.metal, "is_available", lambda: False):
        return on_cpu(lambda: function(mac(name, "off_mac")))


def agree(name, function, tolerance=1e-2):
    """Compare a module's kernel with the package's own fallback."""
    assert_close(function(mac(name)), plain(name, function), tolerance)


def case(*variants):
    """Register a function that launches kernels and asserts their results, once for each tuple of arguments."""

    def register(function):
        for arguments in variants or [()]:
            CASES[function.__name__ + "".join(f" {each}" for each in arguments)] = function, arguments
        return function

    return register
