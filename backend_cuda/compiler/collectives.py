"""Have every rank issue the same collectives in the same order, whether its step is compiled or not.

MLX issues a collective when something that depends on it is evaluated, in an order that depends on the whole graph.
A compiled rank has another graph than one that runs op by op. So during a model's call, each collective is instead
queued as it is called, and a program keeps all of them, in that order.

A step that builds a program runs two or three times, and other ranks may run it once. So only its real call
communicates, and the later runs are given what that received.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import calls, token_axis
from backend_cuda.compiler.frontend.opaque_ops import is_recording
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.runtime.tracing import transforming

in_use = False
"""Whether a model of this process has talked to other ranks. Those expect a batch's true size, not a rounded one."""


class Exchange(NamedTuple):
    """One collective that a step has called."""

    name: str
    operands: list[mx.array]
    result: mx.array


Log = list[Exchange]


class _State(threading.local):
    depth = 0
    """Of the running calls of models."""
    log: Log | None = None
    replayed: Iterator[Exchange] | None = None
    last_traced: mx.array | None = None


_state = _State()


class in_order:
    """The context of a model's call. It is entered for each token, and a class costs less than a generator."""

    def __enter__(self) -> None:
        _state.depth += 1

    def __exit__(self, *_: Any) -> None:
        _state.depth -= 1


def call(name: str, original: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
    """Stand for the function ``original`` of ``mx.distributed``."""
    result = original(*args, **kwargs)
    if not (_state.depth or is_recording()) or (kwargs.get("group") or mx.distributed.init()).size() == 1:
        return result
    if is_recording():
        return _trace(name, *calls.bind(original, args, kwargs), result)
    if transforming():
        return result
    return _issue(name, [each for each in (*args, *kwargs.values()) if isinstance(each, mx.array)], result)


def _issue(name: str, operands: list[mx.array], result: mx.array) -> mx.array:
    """Queue ``result``, which is still lazy, or return a recorded one in its place."""
    global in_use
    in_use = True
    if _state.replayed is None:
        mx.async_eval(result)
    else:
        result = next(_state.replayed).result.__copy__()
    if _state.log is not None:  # The step may go on to change these arrays in place.
        _state.log.append(Exchange(name, [each.__copy__() for each in operands], result.__copy__()))
    return result


def _run(name: str, function: calls.Function, operands: int, inputs: list[mx.array]) -> list[mx.array]:
    [result] = function(inputs[:operands])
    return [_issue(name, inputs[:operands], result)]


def _trace(name: str, function: calls.Function, operands: list[mx.array], like: mx.array) -> mx.array:
    """The collective before this one becomes its last input, which keeps the two in order."""
    if token_axis.is_tracing():
        raise Unsupported("a prompt that talks to other ranks")
    inputs = operands if _state.last_traced is None else [*operands, _state.last_traced]
    run = partial(_run, name, function, len(operands))
    [result] = calls.opaque_call(name, run, inputs, [calls.spec_of(like)], any_length=name != "recv", collective=True)
    _state.last_traced = result.__copy__()
    return result


@contextmanager
def tracing() -> Iterator[None]:
    """The context of one trace."""
    try:
        yield
    finally:
        _state.last_traced = None


def in_graph(outputs: Sequence[Node]) -> list[Node]:
    """Return a graph's collectives, in order."""
    return [node for node in walk(outputs) if node.op == Op.CALL and "collective" in node.attrs]


@contextmanager
def recording() -> Iterator[Log]:
    """Give a list that the collectives are added to as they are issued."""
    _state.log = log = Log()
    try:
        yield log
    finally:
        _state.log = None


@contextmanager
def replaying(real: Log) -> Iterator[Log]:
    """Like :func:`recording`, but communicate nothing: each collective gives the result of the next in ``real``."""
    _state.replayed = iter(real)
    try:
        with recording() as log:
            yield log
    finally:
        _state.replayed = None


def require_same(outputs: Sequence[Node], real: Log) -> None:
    """Raise ``Unsupported`` unless the graph has just the collectives that the real call issued."""
    traced = [(node.attrs["name"], node.shape, node.dtype) for node in in_graph(outputs)]
    if traced != [(each.name, each.result.shape, each.result.dtype) for each in real]:
        raise Unsupported("a collective whose result is unused, or that is inside mx.compile")


def sent(log: Log) -> list[list[mx.array]]:
    """Return each collective's operands. A replay hides a fault in them from all that follows, so they are compared."""
    return [each.operands for each in log]
