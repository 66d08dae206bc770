"""Have every rank issue the same collectives in the same order, whether its step is compiled or not.

MLX issues a collective when something that depends on it is evaluated, in an order that depends on the whole graph.
A compiled rank has another graph than one that runs op by op. So during a model's call, each collective is made
to follow the one before, and all are queued by the time the call returns. A program keeps all of them, in that order.

A step that builds a program runs two or three times, and other ranks may run it once. So only its real call
communicates, and the later runs are given what that received.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import calls, token_axis
from backend_cuda.compiler.frontend.opaque_ops import is_recording
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.runtime import backend, stock, turns
from backend_cuda.runtime.tracing import transforming

_NCCL_ADDRESS = "NCCL_HOST_IP"
"""MLX makes no NCCL group without this variable."""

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
    unqueued: mx.array | None = None
    """The result of the last collective, which is behind all others that are not queued yet."""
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
        flush()


def flush() -> None:
    """Queue the collectives that have been called."""
    last, _state.unqueued = _state.unqueued, None
    if last is not None:
        mx.async_eval(last)


def call(name: str, original: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
    """Stand for the function ``original`` of ``mx.distributed``."""
    is_ordered = is_recording() or (_state.depth and not transforming())
    if not is_ordered or (kwargs.get("group") or mx.distributed.init()).size() == 1:
        return original(*args, **kwargs)
    function, operands = calls.bind(original, args, kwargs)
    if is_recording():
        return _trace(name, function, operands)
    if not (operands and _sends(name)):
        flush()
    elif _state.unqueued is not None:
        operands = [_after(_state.unqueued, *operands)]
    return _issue(name, function, len(operands), operands)[0]


def _sends(name: str) -> bool:
    return not name.startswith("recv")


def _after(earlier: mx.array, x: mx.array) -> mx.array:
    """Return ``x`` from a kernel that reads ``earlier``. ``mx.depends`` would not order the nodes of a CUDA graph.

    Queueing each collective would order them too, but costs the host several times as much.
    """
    if not earlier.size:
        flush()
        return x
    element = stock.getitem(earlier.reshape(-1), slice(1))
    return mx.where(True, x, element.reshape(()).astype(x.dtype))


def _issue(name: str, function: calls.Function, count: int, inputs: list[mx.array]) -> list[mx.array]:
    """Take ``count`` operands, which come after the collective before. Return the result, or a recorded one."""
    global in_use
    in_use = True
    operands = inputs[:count]
    if _state.replayed is None:
        [result] = function(list(map(turns.lazy_view, operands)))  # The ring and MPI run on the CPU.
        if _crosses_devices():
            mx.eval(result)
        else:
            _state.unqueued = result.__copy__()  # The step may go on to change its arrays in place.
    else:
        mx.async_eval(operands)  # The recorded result does not depend on them, so later launches could overtake theirs.
        result = next(_state.replayed).result.__copy__()
    if _state.log is not None:
        _state.log.append(Exchange(name, [each.__copy__() for each in operands], result.__copy__()))
    return [result]


def _crosses_devices() -> bool:
    """Say whether collectives run on the CPU for a model on the GPU. Those are waited for, never left queued.

    MLX has the GPU wait for a queued op of the CPU with a kernel that spins. The CPU ends that with a launch, which
    can be stuck behind a ``cudaFree`` that itself waits for the spinning kernel.
    """
    return backend.active == "cuda" and _NCCL_ADDRESS not in os.environ


def _trace(name: str, function: calls.Function, operands: list[mx.array]) -> mx.array:
    """The collective before this one becomes its last input, which keeps both in the graph and in order.

    The call's attribute ``sent`` says how many of its inputs it reads.
    """
    if token_axis.is_tracing():
        raise Unsupported("a prompt that talks to other ranks")
    inputs = operands if _state.last_traced is None else [*operands, _state.last_traced]
    issue, specs = partial(_issue, name, function, len(operands)), list(map(calls.spec_of, function(operands)))
    sent = len(operands) if _sends(name) else 0
    [result] = calls.opaque_call(name, issue, inputs, specs, any_length=name != "recv", sent=sent)
    _state.last_traced = result.__copy__()
    return result


def is_collective(node: Node) -> bool:
    return node.op == Op.CALL and "sent" in node.attrs


@contextmanager
def tracing() -> Iterator[None]:
    """The context of one trace."""
    try:
        yield
    finally:
        _state.last_traced = None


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
    traced = [(node.attrs["name"], node.shape, node.dtype) for node in walk(outputs) if is_collective(node)]
    if traced != [(each.name, each.result.shape, each.result.dtype) for each in real]:
        raise Unsupported("a collective whose result is unused, or that is inside mx.compile")


def sent(log: Log) -> list[list[mx.array]]:
    """Return each collective's operands. A replay hides a fault in them from all that follows, so they are compared."""
    return [each.operands for each in log]
