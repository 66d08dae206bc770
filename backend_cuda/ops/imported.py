"""Run what ``mx.import_function`` returns on our kernels.

MLX builds an imported graph in C++, where no replacement is seen. So a graph that holds a replaced op is read through
MLX's exporter, and built again by calling MLX's public functions. A graph with a primitive that they cannot spell stays
as MLX built it.
"""

import io
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from backend_cuda.ops.primitives import REPLACED, RULES, Primitive, Unspellable
from backend_cuda.runtime import stock
from backend_cuda.runtime.launch import Shape
from backend_cuda.runtime.leaves import evaluate_leaves
from backend_cuda.runtime.replacement import Replacement

Function = Callable[..., tuple[mx.array, ...]]
Specs = tuple[tuple[Shape, mx.Dtype], ...]
_MAX_SHAPES = 64


class _Graph(NamedTuple):
    """Arrays go by their names. Each step is a primitive with its inputs and outputs."""

    inputs: list[str]
    outputs: list[str]
    constants: dict[str, mx.array]
    steps: list[tuple[Primitive, list[str], list[str]]]

    def __call__(self, arrays: Sequence[mx.array]) -> tuple[mx.array, ...]:
        values = self.constants | dict(zip(self.inputs, arrays, strict=True))
        for primitive, inputs, outputs in self.steps:
            results = RULES[primitive.name](primitive, *map(values.__getitem__, inputs))
            values.update(zip(outputs, [results] if isinstance(results, mx.array) else results, strict=True))
        return tuple(values[name].__copy__() for name in self.outputs)  # The caller may change them in place.


def on_our_kernels(imported: Function) -> Function:
    """Return a function like ``imported``."""

    @lru_cache(_MAX_SHAPES)
    def graph_for(keywords: tuple[str | None, ...], specs: Specs) -> _Graph | None:
        def flat(*arrays: mx.array) -> tuple[mx.array, ...]:
            named = {key: each for key, each in zip(keywords, arrays, strict=True) if key is not None}
            return imported(*arrays[: len(arrays) - len(named)], **named)

        return _read(flat, [mx.zeros(*spec) for spec in specs])

    def call(*args: Any, **kwargs: Any) -> tuple[mx.array, ...]:
        by_mlx = imported(*args, **kwargs)  # Unevaluated, it checks the arguments.
        named = args[-1] if args and isinstance(args[-1], dict) else kwargs
        arrays = [each for _, each in tree_flatten([args, kwargs])]
        keywords = (*[None] * (len(arrays) - len(named)), *named)
        graph = graph_for(keywords, tuple((each.shape, each.dtype) for each in arrays))
        return graph(arrays) if graph else by_mlx

    return Replacement(call, imported)


def _read(function: Function, examples: list[mx.array]) -> _Graph | None:
    outputs = function(*examples)
    mx.export_to_dot(picture := io.StringIO(), *outputs)
    if REPLACED.isdisjoint(re.findall(r'label ="(\w+)"', picture.getvalue())):
        return None
    evaluate_leaves(outputs)  # The exporter cannot list constants that are still in the file.
    records: list[dict[str, Any]] = []
    stock.export_function(records.append, function, *examples)
    header = {each["type"]: each[each["type"]] for each in records if each["type"] in each}
    graph = _Graph(_names(header["inputs"]), _names(header["outputs"]), dict(header["constants"]), [])
    for record in (each for each in records if each["type"] == "primitive"):
        _, shape, dtype = record["outputs"][0]
        if record["name"] not in RULES or dtype == mx.float64:  # Only a CPU stream has float64.
            return None
        primitive = Primitive(record["name"], record["arguments"], tuple(shape), dtype)
        graph.steps.append((primitive, _names(record["inputs"]), _names(record["outputs"])))
    try:
        graph(examples)
    except Unspellable:
        return None
    return graph


def _names(arrays: Any) -> list[str]:
    return [name for name, _, _ in arrays]
