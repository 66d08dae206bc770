"""What a call asks MLX to run. On the CPU, only this shows that a fault is avoided."""

import io
import re
from unittest import mock

import mlx.core as mx

from backend_cuda.runtime import stock


def primitives(function, *arrays, named=None):
    """Return the exported primitives, each with its ``name``, ``arguments``, and the shapes of its ``inputs``."""
    records = []
    with mock.patch.object(mx, "contiguous", lambda x, **_: x):  # MLX cannot export it.
        stock.export_function(records.append, function, *arrays)
    found = (each for each in records if each["type"] == "primitive" and named in (None, each["name"]))
    return [{**each, "inputs": [tuple(shape) for _, shape, _ in each["inputs"]]} for each in found]


def names(function, *arrays):
    return [each["name"] for each in primitives(function, *arrays)]


def drawn(*arrays):
    """Return the names of the primitives behind unevaluated arrays."""
    mx.export_to_dot(picture := io.StringIO(), *arrays)
    return re.findall(r'label ="(\w+)"', picture.getvalue())
