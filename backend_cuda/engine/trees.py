"""A call's arguments and results, split into their arrays and all the rest."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.kv import layers

Tree = tuple[Any, ...]

_CACHES = "caches"
_CHANGES_ARGUMENTS = "the step changes its arguments"


def flatten(value: Any, arrays: list[mx.array], lists: list[Any]) -> Tree:
    """Collect the arrays and the lists of caches in ``value``, and return all the rest of it, hashable."""
    kind = type(value)
    if kind is mx.array:
        arrays.append(value)
        return (kind,)
    if kind in (list, tuple) and layers.is_caches(value):
        lists.append(value)
        return (_CACHES,)
    if kind in (list, tuple):
        return kind, *[flatten(each, arrays, lists) for each in value]
    if kind is dict:
        return kind, *[(key, flatten(each, arrays, lists)) for key, each in value.items()]
    if value is None or kind in (bool, int, float, str):
        return kind, value
    raise Unsupported(f"an argument or result of type {kind.__name__}")


def arrays_in(value: Any) -> list[mx.array]:
    arrays: list[mx.array] = []
    flatten(value, arrays, [])
    return arrays


def unflatten(tree: Tree, arrays: Iterator[mx.array], cache: Any) -> Any:
    kind, *parts = tree
    if kind is mx.array:
        return next(arrays)
    if kind is _CACHES:
        return cache
    if kind in (list, tuple):
        return kind(unflatten(part, arrays, cache) for part in parts)
    return {key: unflatten(part, arrays, cache) for key, part in parts} if kind is dict else parts[0]


class FlatFunction:
    """A function as a trace calls it: on proxies of its caches and a list of arrays, while ``observer`` watches."""

    result_tree: Tree
    result_count: int

    def __init__(self, function: Callable[..., Any], tree: Tree, observer: Observer) -> None:
        self._function, self._tree, self._observer = function, tree, observer

    def __call__(self, proxies: list[Any], inputs: list[mx.array]) -> list[mx.array]:
        """Return the results, and then the arguments as the function left them."""
        before = list(map(id, proxies))
        args, kwargs = unflatten(self._tree, iter(inputs), proxies)
        result = self._observer.traced_call(partial(self._function, *args, **kwargs))
        results: list[mx.array] = []
        self.result_tree = flatten(result, results, [])
        self.result_count = len(results)
        arguments: list[mx.array] = []
        if flatten((args, kwargs), arguments, []) != self._tree or list(map(id, proxies)) != before:
            raise Unsupported(_CHANGES_ARGUMENTS)
        return results + arguments

    @staticmethod
    def without_arguments(outputs: Sequence[Node], slots: Sequence[int]) -> list[Node]:
        """Drop the arguments from the end of a traced graph's outputs. They must still be the inputs in ``slots``."""
        end = len(outputs) - len(slots)
        for node, slot in zip(outputs[end:], slots, strict=True):
            if node.op != Op.INPUT or node.attrs["slot"] != slot:
                raise Unsupported(_CHANGES_ARGUMENTS)
        return list(outputs[:end])
