"""A call's arguments and results, split into their arrays, their caches and all the rest."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, token_axis
from backend_cuda.compiler.frontend.integers import INT32, TracedInt, Unread
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.guard import purity
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.kv import adapters, layers
from backend_cuda.runtime.tracing import record_of

Tree = tuple[Any, ...]
"""Hashable. Its first item is one of the tags below, or ``list``, ``tuple`` or ``dict``."""

_ARRAY, _CACHE, _CACHES, _NUMBER, _CONSTANT, _RECORD, _ARGUMENT = range(7)
_CONSTANTS = (type(None), bool, int, float, str, mx.Dtype)
_FLAGS = (-1, 0, 1)
"""Numbers that are always part of a program. Models branch on them, and there are few."""
_CHANGES_ARGUMENTS = (
    "the step changes a list of caches, an array's type or an object's set of fields among its arguments"
)
_MAX_FIELDS = 32
"""An object with more is no state of a model's, and would take long to look through at each call."""


class _Leaves:
    """Collects what a tree leaves out. Each of ``known`` stands for an object by its id."""

    def __init__(self, numbers_are_data: bool = False, known: dict[int, Tree] | None = None) -> None:
        self.arrays: list[mx.array] = []
        self.caches: list[Any] = []
        self.numbers: list[Any] = []
        self.containers: list[Any] = []
        """The lists, dictionaries and records, which a call could change."""
        self.kinds: set[type] = set()
        """The classes of the records."""
        self._open: list[int] = []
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
        is_result = self._known is not None and kind in (int, token_axis.Length)
        if is_result or kind in (TracedInt, Unread) or (self._numbers_are_data and _is_data(value)):
            self.numbers.append(value)
            return _NUMBER, float if isinstance(value, float) else int
        if kind in _CONSTANTS or isinstance(value, Enum):
            return _CONSTANT, kind, value
        if adapters.is_cache(kind):
            self.caches.append(value)
            return (_CACHE,)
        return self._of_record(value, kind)

    def _of_record(self, record: Any, kind: type) -> Tree:
        """A result may be an object of the model's, which a copy could not stand for. So only arguments can be any."""
        is_known = _is_named_tuple(kind) or _is_dataclass(kind) or (self._known is None and _is_state(record))
        if not is_known or id(record) in self._open:
            raise Unsupported(f"an argument or result of type {kind.__name__}")
        self.containers.append(record)
        self.kinds.add(kind)
        self._open.append(id(record))
        fields = _fields_of(record)
        tree = _RECORD, kind, (dict, tuple(fields), *map(self.flatten, fields.values()))
        self._open.pop()
        return tree


def _is_data(value: Any) -> bool:
    return (type(value) is float or (type(value) is int and value in INT32)) and value not in _FLAGS


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__


def _is_state(value: Any) -> bool:
    """Say whether an object is just a few attributes, as a hand-written cache is."""
    kind: Any = type(value)
    return _is_plain(kind) and len(vars(value)) <= _MAX_FIELDS and dict not in map(type, vars(value).values())


@cache
def _is_plain(kind: type) -> bool:
    """Say whether all that an instance holds is in its ``__dict__``, so that a trace can be given a copy."""
    bases = kind.__mro__[:-1]
    is_python = all(purity.is_python_class(base) and not vars(base).get("__slots__") for base in bases)
    is_inert = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return is_python and is_inert and bool(kind.__dictoffset__)


def _fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return dict(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    declared = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    return {field.name: getattr(record, field.name, None) for field in declared} | getattr(record, "__dict__", {})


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
    _assign(record := object.__new__(kind), fields)
    return record


def _assign(record: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        object.__setattr__(record, name, value)


class Outcome(NamedTuple):
    """What a call returned, and what it changed in its arguments."""

    tree: Tree
    arrays: list[mx.array]
    numbers: list[Any]


class _Formula(NamedTuple):
    """An integer among a call's results: the one in ``slot``, if any, plus a size."""

    slot: int | None
    size: token_axis.Size

    @classmethod
    def of(cls, number: Any) -> "_Formula":
        if type(number) is Unread:
            raise Unsupported("a result that is a number among the arguments")
        slot, added = (number.slot, number.added) if type(number) is TracedInt else (None, int.__int__(number))
        is_traced = token_axis.is_tracing() and type(number) is not int and token_axis.varies(added)
        size = token_axis.parse(added) if is_traced else token_axis.Size(0, added)
        if size is None or token_axis.counts_sequences(added):
            raise Unsupported("a result that is the number of sequences")
        return cls(slot, size)


class Results(NamedTuple):
    """The ``Outcome`` of any call that one trace stands for."""

    tree: Tree
    formulas: list[_Formula]

    def numbers(self, integers: Sequence[int], tokens: int) -> list[int]:
        return [(0 if slot is None else integers[slot]) + size.at(tokens) for slot, size in self.formulas]


class Arguments:
    """If ``numbers_are_data``, calls that differ only in their numbers have the same ``tree``."""

    def __init__(self, args: Any, kwargs: Any, numbers_are_data: bool = False) -> None:
        leaves = _Leaves(numbers_are_data)
        self.tree = leaves.flatten((args, kwargs))
        self.arrays, self.caches, self.numbers = leaves.arrays, leaves.caches, leaves.numbers
        self._containers, self.kinds = leaves.containers, leaves.kinds
        self.distinct = len(set(map(id, self.arrays))), len(set(map(id, self._containers)))
        """A trace gets a copy for each mention of an array or a container, so sharing one is part of a call's kind."""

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
        return all(_can_restore(now, before) for now, before in changed)

    def rewind(self) -> None:
        containers = {i: self._contents[i] for i in self._changed_containers()}
        self._apply(containers, {i: self._copies[i] for i in self._changed_arrays()})
        self._copies = [x.__copy__() for x in self.arrays]

    def outcome(self, result: Any) -> Outcome:
        if not self.can_rewind():
            raise Unsupported(_CHANGES_ARGUMENTS)
        known: dict[int, Tree] = {}
        for which, objects in enumerate(self._objects()):
            known |= {id(each): (_ARGUMENT, which, i) for i, each in enumerate(objects) if each is not None}
        containers = {i: _news(self._containers[i], self._contents[i]) for i in self._changed_containers()}
        arrays = {i: self.arrays[i].__copy__() for i in self._changed_arrays()}
        leaves = _Leaves(known=known)
        tree = leaves.flatten((result, containers, arrays))
        if leaves.caches:
            raise Unsupported("a result that is a new cache")
        return Outcome(tree, leaves.arrays, leaves.numbers)

    def finish(self, results: Results, arrays: Iterable[mx.array], integers: Sequence[int], tokens: int) -> Any:
        """Change the arguments as the traced call did, and return its result."""
        numbers = results.numbers(integers, tokens) if results.formulas else ()
        sources = _Sources(iter(arrays), numbers=iter(numbers), arguments=self._objects())
        result, containers, written = sources.unflatten(results.tree)
        self._apply(containers, written)
        return result

    def _objects(self) -> tuple[list[Any], ...]:
        return self.arrays, self.caches, self._containers

    def _apply(self, containers: dict[int, Any], arrays: dict[int, mx.array]) -> None:
        for i, contents in containers.items():
            container = self._containers[i]
            if type(container) in (list, dict):
                container.clear()
                (container.update if type(container) is dict else container.extend)(contents)
            else:
                _assign(container, contents)
        for i, value in arrays.items():
            self.arrays[i][...] = value


def _contents(container: Any) -> Any:
    return container.copy() if type(container) in (list, dict) else _fields_of(container)


def _news(container: Any, before: Any) -> Any:
    """Return all that a list or a dictionary holds, or the fields of a record that have changed."""
    now = _contents(container)
    return now if type(container) in (list, dict) else {name: x for name, x in now.items() if x is not before[name]}


def _can_restore(container: Any, before: Any) -> bool:
    if type(container) is list:
        return not layers.is_caches(before)
    return type(container) is dict or _fields_of(container).keys() == before.keys()


def _are_identical(a: Any, b: Any) -> bool:
    if type(a) is dict:
        return list(a) == list(b) and _are_identical(list(a.values()), list(b.values()))
    return len(a) == len(b) and all(map(operator.is_, a, b))


class FlatFunction:
    """A function as a trace calls it: on proxies of its caches and a list of arrays, while ``observer`` watches."""

    results: Results

    def __init__(self, function: Callable[..., Any], tree: Tree, observer: Observer) -> None:
        self._function, self._tree, self._observer = function, tree, observer

    def __call__(self, proxies: list[Any], inputs: list[mx.array], numbers: Sequence[TracedInt] = ()) -> list[mx.array]:
        """Return the arrays of the call's ``Outcome``. Without ``numbers``, the function may use none of its own."""
        args, kwargs = _Sources(iter(inputs), iter(proxies), iter(numbers)).unflatten(self._tree)
        arguments = Arguments(args, kwargs)
        arguments.remember()
        result = self._observer.traced_call(partial(self._function, *args, **kwargs))
        tree, arrays, integers = arguments.outcome(result)
        self.results = Results(tree, list(map(_Formula.of, integers)))
        return arrays
