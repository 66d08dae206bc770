"""A call's arguments and results, split into their arrays, their caches and all the rest."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis
from backend_cuda.compiler.frontend.integers import INT32, TracedInt, Unread
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.kv import adapters, layers
from backend_cuda.runtime.tracing import record_of

Tree = tuple[Any, ...]
"""Hashable. Its first item is one of the tags below, or ``list``, ``tuple`` or ``dict``."""

_ARRAY, _CACHE, _CACHES, _NUMBER, _CONSTANT, _RECORD, _ARGUMENT = range(7)
_CONSTANTS = (type(None), bool, int, float, str, mx.Dtype)
_FLAGS = (-1, 0, 1)
"""Numbers that are always part of a program. Models branch on them, and there are few."""
_CHANGES_ARGUMENTS = "the step changes a list of caches, a dataclass or an array's type among its arguments"


class _Leaves:
    """Collects what a tree leaves out. Each of ``known`` stands for an object by its id."""

    def __init__(self, numbers_are_data: bool = False, known: dict[int, Tree] | None = None) -> None:
        self.arrays: list[mx.array] = []
        self.caches: list[Any] = []
        self.numbers: list[Any] = []
        self.containers: list[Any] = []
        """The lists, dictionaries and dataclasses, which a call could change."""
        self._numbers_are_data, self._known = numbers_are_data, known

    def flatten(self, value: Any) -> Tree:
        if self._known and id(value) in self._known:
            return self._known[id(value)]
        kind = type(value)
        if kind is mx.array:
            self.arrays.append(value)
            return (_ARRAY,)
        if kind is tuple:
            return kind, *map(self.flatten, value)
        if kind is list:
            self.containers.append(value)
            if self._known is None and layers.are_all_caches(value):
                self.caches += value
                return _CACHES, len(value)
            return kind, *map(self.flatten, value)
        if kind is dict:
            self.containers.append(value)
            return kind, tuple(value), *map(self.flatten, value.values())
        if kind in (TracedInt, Unread) or (self._numbers_are_data and _is_data(value)):
            self.numbers.append(value)
            return _NUMBER, float if isinstance(value, float) else int
        if kind in _CONSTANTS or isinstance(value, Enum):
            return _CONSTANT, kind, value
        if adapters.is_cache(kind):
            self.caches.append(value)
            return (_CACHE,)
        fields = _fields_of(value)
        self.containers.append(value)
        return _RECORD, kind, self._of_dictionary(fields)

    def _of_dictionary(self, fields: dict[str, Any]) -> Tree:
        return dict, tuple(fields), *map(self.flatten, fields.values())


def _is_data(value: Any) -> bool:
    return (type(value) is float or (type(value) is int and value in INT32)) and value not in _FLAGS


def _fields_of(record: Any) -> dict[str, Any]:
    """Return all that a named tuple or a dataclass holds."""
    kind = type(record)
    if isinstance(record, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, record, strict=True))
    if dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__:
        fields = {field.name: getattr(record, field.name, None) for field in dataclasses.fields(kind)}
        return fields | getattr(record, "__dict__", {})
    raise Unsupported(f"an argument or result of type {kind.__name__}")


class _Sources(NamedTuple):
    """What goes back into a tree."""

    arrays: Iterator[mx.array]
    caches: Iterator[Any] = iter(())
    numbers: Iterator[Any] = iter(())
    arguments: Sequence[Sequence[Any]] = ()

    def unflatten(self, tree: Tree) -> Any:
        tag = tree[0]
        if tag == _ARRAY:
            return next(self.arrays)
        if tag is tuple or tag is list:
            return tag(map(self.unflatten, tree[1:]))
        if tag == _CONSTANT:
            return tree[2]
        if tag == _ARGUMENT:
            return self.arguments[tree[1]][tree[2]]
        if tag is dict:
            return dict(zip(tree[1], map(self.unflatten, tree[2:]), strict=True))
        if tag == _RECORD:
            return _record(tree[1], self.unflatten(tree[2]))
        if tag == _CACHES:
            return [next(self.caches) for _ in range(tree[1])]
        if tag == _CACHE:
            return next(self.caches)
        number = next(self.numbers, None)
        return number if number is not None and tree[1] is int else Unread(tree[1])


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    """Its constructor has run in the trace, and is not run again."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


class Outcome(NamedTuple):
    """What a call returned, and what it changed in its arguments."""

    tree: Tree
    arrays: list[mx.array]


class Arguments:
    """If ``numbers_are_data``, calls that differ only in their numbers have the same ``tree``."""

    def __init__(self, args: Any, kwargs: Any, numbers_are_data: bool = False) -> None:
        leaves = _Leaves(numbers_are_data)
        self.tree = leaves.flatten((args, kwargs))
        self.arrays, self.caches, self.numbers = leaves.arrays, leaves.caches, leaves.numbers
        self._containers = leaves.containers

    def remember(self) -> None:
        """Note the arguments as they are before the call, for :meth:`outcome` and :meth:`rewind`."""
        self._copies = [x.__copy__() for x in self.arrays]
        self._contents = list(map(_contents, self._containers))

    def _changed_arrays(self) -> list[int]:
        pairs = enumerate(zip(self.arrays, self._copies, strict=True))
        return [i for i, (x, before) in pairs if record_of(x) != record_of(before)]

    def _changed_containers(self) -> list[int]:
        pairs = enumerate(zip(map(_contents, self._containers), self._contents, strict=True))
        return [i for i, (now, before) in pairs if not _are_identical(now, before)]

    def can_rewind(self) -> bool:
        """Say whether the call has changed its arguments only in ways that can be undone and done again."""
        for i in self._changed_arrays():
            x, before = self.arrays[i], self._copies[i]
            if (kv_axis.true_shape(x), x.dtype) != (kv_axis.true_shape(before), before.dtype):
                return False
        changed = [(self._containers[i], self._contents[i]) for i in self._changed_containers()]
        return all(type(now) is dict or (type(now) is list and not layers.is_caches(before)) for now, before in changed)

    def rewind(self) -> None:
        containers = [(i, self._contents[i]) for i in self._changed_containers()]
        self._apply(containers, [(i, self._copies[i]) for i in self._changed_arrays()])
        self._copies = [x.__copy__() for x in self.arrays]

    def outcome(self, result: Any) -> Outcome:
        if not self.can_rewind():
            raise Unsupported(_CHANGES_ARGUMENTS)
        known: dict[int, Tree] = {}
        for which, objects in enumerate(self._objects()):
            known |= {id(each): (_ARGUMENT, which, i) for i, each in enumerate(objects) if each is not None}
        containers = [(i, _contents(self._containers[i])) for i in self._changed_containers()]
        arrays = [(i, self.arrays[i].__copy__()) for i in self._changed_arrays()]
        leaves = _Leaves(known=known)
        tree = leaves.flatten((result, containers, arrays))
        if leaves.caches or leaves.numbers:
            raise Unsupported("a result that is a new cache, or a position as a number")
        return Outcome(tree, leaves.arrays)

    def finish(self, tree: Tree, arrays: Iterable[mx.array]) -> Any:
        """Change the arguments as the call of this outcome did, and return its result."""
        result, containers, written = _Sources(iter(arrays), arguments=self._objects()).unflatten(tree)
        self._apply(containers, written)
        return result

    def _objects(self) -> tuple[list[Any], ...]:
        return self.arrays, self.caches, self._containers

    def _apply(self, containers: Iterable[tuple[int, Any]], arrays: Iterable[tuple[int, mx.array]]) -> None:
        for i, contents in containers:
            container = self._containers[i]
            container.clear()
            (container.update if type(container) is dict else container.extend)(contents)
        for i, value in arrays:
            self.arrays[i][...] = value


def _contents(container: Any) -> Any:
    return container.copy() if type(container) in (list, dict) else _fields_of(container)


def _are_identical(a: Any, b: Any) -> bool:
    if type(a) is dict:
        return list(a) == list(b) and _are_identical(list(a.values()), list(b.values()))
    return len(a) == len(b) and all(map(operator.is_, a, b))


class FlatFunction:
    """A function as a trace calls it: on proxies of its caches and a list of arrays, while ``observer`` watches."""

    result_tree: Tree
    result_count: int

    def __init__(self, function: Callable[..., Any], tree: Tree, observer: Observer) -> None:
        self._function, self._tree, self._observer = function, tree, observer

    def __call__(self, proxies: list[Any], inputs: list[mx.array], numbers: Sequence[TracedInt] = ()) -> list[mx.array]:
        """Return the arrays of the call's ``Outcome``. Without ``numbers``, the function may use none of its own."""
        args, kwargs = _Sources(iter(inputs), iter(proxies), iter(numbers)).unflatten(self._tree)
        arguments = Arguments(args, kwargs)
        arguments.remember()
        result = self._observer.traced_call(partial(self._function, *args, **kwargs))
        self.result_tree, arrays = arguments.outcome(result)
        self.result_count = len(arrays)
        return arrays
