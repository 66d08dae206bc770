"""Evaluate the leaves of a lazy graph and nothing else. Python has no way to reach them, but MLX's records do."""

import ctypes
from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from backend_cuda.runtime.tracing import native, record_of

_INPUTS = 312  # The byte offset of the vector of inputs in MLX's ArrayDesc.
_ARRAY_BYTES = 16


def evaluate_leaves(arrays: Sequence[mx.array]) -> None:
    """With an MLX whose records differ, this evaluates the whole graph."""
    if not _knows_layout():
        return mx.eval(arrays)
    evaluate = ctypes.CDLL(mx.__file__)._ZN3mlx4core5array4evalEv
    pending, seen = list(map(native, arrays)), set[int]()
    while pending:
        if (record := _word(array := pending.pop())) not in seen:
            seen.add(record)
            pending += (inputs := _inputs(record))
            if not inputs:
                evaluate(ctypes.c_void_p(array))


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _inputs(record: int) -> range:
    return range(_word(record + _INPUTS), _word(record + _INPUTS + 8), _ARRAY_BYTES)


@cache
def _knows_layout() -> bool:
    total = mx.add(a := mx.array(0), b := mx.array(1))
    inputs = _inputs(record_of(total))
    is_pair = inputs.stop - inputs.start == 2 * _ARRAY_BYTES
    return is_pair and list(map(_word, inputs)) == [record_of(a), record_of(b)]
