"""Recognize copies of mlx-lm's ``KVCache``, which many projects carry.

A class is one if its update passes two tests. Its code names nothing but the usual fields and small numbers, so it can
have no window, no limit and no side effect. And on NumPy arrays, it stores and returns what mlx-lm's would.
"""

from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

UPDATE = "update_and_fetch"

_WIDTH = 2
_ALLOCATION = {"step": 4, "n_kv_heads": 1, "head_dim": _WIDTH, "k_head_dim": _WIDTH, "v_head_dim": _WIDTH}
"""The fields that size new buffers, with the values that the test gives them."""
_NAMES = {"keys", "values", "offset", "shape", "dtype", "mx", "zeros", "concatenate", *_ALLOCATION}
_LARGEST_NUMBER = 4
_UPDATES = (5, 1, 1, 9, *[1] * 70, 300, 1)
"""Tokens at a time."""
_SPARE_ROWS = 3


def is_kv_cache(kind: type) -> bool:
    """Judge the update that the class itself defines."""
    update = vars(kind).get(UPDATE)
    if type(update) is not FunctionType or update.__closure__ or update.__globals__.get("mx") is not mx:
        return False
    code = update.__code__
    return _NAMES.issuperset(code.co_names) and _is_small(code.co_consts) and _appends(update)


def _is_small(constant: Any) -> bool:
    if type(constant) is slice:
        constant = constant.start, constant.stop, constant.step
    if type(constant) is tuple:
        return all(map(_is_small, constant))
    if type(constant) is int:
        return abs(constant) <= _LARGEST_NUMBER
    return constant is None or constant is ... or type(constant) is str


def _appends(update: FunctionType) -> bool:
    """Programs leave spare rows past the offset, so it must cope with those."""
    on_numpy = FunctionType(update.__code__, {"mx": np})
    cache = SimpleNamespace(keys=None, values=None, offset=0, **_ALLOCATION)
    rows = np.random.default_rng(0).normal(size=(2, 1, 1, sum(_UPDATES), _WIDTH))
    for number, end in enumerate(np.cumsum(_UPDATES)):
        try:
            returned = on_numpy(cache, *rows[..., cache.offset : end, :].copy())
            stored = np.stack([cache.keys, cache.values])
            is_right = all(np.array_equal(x, rows[..., :end, :]) for x in (returned, stored[..., :end, :]))
        except Exception:
            return False
        if not is_right or cache.offset != end:
            return False
        if number == 1:
            spare = np.full_like(rows[..., :_SPARE_ROWS, :], np.nan)
            cache.keys, cache.values = np.concatenate([stored[..., :end, :], spare], axis=-2)
    return True
