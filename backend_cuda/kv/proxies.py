"""What a model gets in place of its caches during a trace."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from typing import Any, Protocol

import mlx.core as mx

from backend_cuda.compiler.frontend.opaque_ops import HiddenKeys, ZerosLike
from backend_cuda.compiler.ir.graph import MAX_TOKENS, Unsupported
from backend_cuda.kv import adapters, quantized
from backend_cuda.kv.layers import CacheLayout
from backend_cuda.kv.positions import KVGroup


class TracedGroup(Protocol):
    """Where a group of KV caches stands, as traced integers. Decode steps and prompts each have their kind."""

    @property
    def group(self) -> KVGroup: ...

    def offset(self) -> mx.array:
        """Return the tokens that each sequence has seen."""

    def start(self) -> mx.array:
        """Return the position of the first token that the call sees of a chunked cache."""

    def mask(self, window: int | None, as_array: bool) -> mx.array | str | None:
        """Return which of the rows in use the new tokens see, or ``None`` for all."""


Write = Callable[[int, mx.array], mx.array]
"""Takes the number of one of a cache's buffers and its new rows, and returns the rows in use."""


def build(layouts: Sequence[CacheLayout | None], make: Callable[[CacheLayout], Any]) -> list[Any]:
    """Return the list for the model. ``make`` gives the proxy of each cache that holds arrays, in order."""

    def proxy(layout: CacheLayout) -> Any:
        return make(layout) if layout.children is None else layout.kind(*build(layout.children, make))

    return [layout and proxy(layout) for layout in layouts]


def for_kv(layout: CacheLayout, traced: TracedGroup, write: Write) -> "KVProxy":
    in_place = bool(traced.group.batch) and _counts_in_place(layout.kind)
    return _class(ChunkedProxy if traced.group.chunk else KVProxy, layout.kind)(layout, traced, write, in_place)


def for_recurrent(layout: CacheLayout, states: list[mx.array | None]) -> "RecurrentProxy":
    return _class(RecurrentProxy, layout.kind)(layout, states)


@cache
def _class(proxy: type, kind: type) -> type:
    """Models may ask what type a cache has."""
    return type(kind.__name__, (proxy, kind), {})


@cache
def _counts_in_place(kind: type) -> bool:
    """Say whether an update changes the very array that ``offset`` returned before it, as in mlx-lm 0.31."""
    adapted = adapters.adapted_class(kind)
    sample = adapted(2, [0]) if adapters.adapter_of(kind).layout == adapters.Layout.BATCH_ROTATING else adapted([0])
    before, row = sample.offset, mx.zeros((1, 1, 1, 1))
    sample.update_and_fetch(row, row)
    return sample.offset is before


@cache
def _state_is_rows(kind: type) -> bool:
    """Say whether ``state`` is just the keys and values in use, as in mlx-vlm and mlx-lm 0.31."""
    adapted, layout = adapters.adapted_class(kind), adapters.adapter_of(kind).layout
    if adapted.__module__ not in adapters.MODULES or layout not in (adapters.Layout.KV, adapters.Layout.ROTATING):
        return False
    sample, row = adapted(2) if layout == adapters.Layout.ROTATING else adapted(), mx.zeros((1, 1, 1, 1))
    sample.update_and_fetch(row, row)
    return kind.state is adapted.state and [getattr(x, "shape", ()) for x in sample.state] == [row.shape] * 2  # type: ignore[attr-defined]


class _Proxy:
    """Refuses whatever it does not model, so that ``hasattr`` and ``getattr`` cannot take another branch unnoticed."""

    def __new__(cls, *_: Any) -> "_Proxy":
        return object.__new__(cls)

    def __init__(self, layout: CacheLayout) -> None:
        unset = dict.fromkeys(adapters.adapter_of(layout.kind).unset)
        vars(self).update(unset, _fields=layout.fields)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self)["_fields"]:
            raise AttributeError(name)
        raise Unsupported(f"the model reads a cache's '{name}'")

    def __delattr__(self, name: str) -> None:
        raise Unsupported(f"the model deletes a cache's '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (type(value) is HiddenKeys and value is vars(self).get(name)):
            raise Unsupported(f"the model sets a cache's '{name}'")


class KVProxy(_Proxy):
    def __init__(self, layout: CacheLayout, traced: TracedGroup, write: Write, in_place: bool) -> None:
        _Proxy.__init__(self, layout)
        vars(self).update(_traced=traced, _write=write, _in_place=in_place, _count=traced.offset(), _buffers=None)
        vars(self).update(_state_is_rows=_state_is_rows(layout.kind))
        if traced.group.window:
            vars(self).update(max_size=traced.group.window, keep=traced.group.keep)
        if packing := layout.packing:
            vars(self).update(group_size=packing[0], bits=packing[1])

    @property
    def offset(self) -> mx.array:
        return self._count if self._in_place else copy(self._count)

    def empty(self) -> bool:
        if self._buffers is None and self._traced.group.tokens > MAX_TOKENS:  # One trace serves every prompt.
            raise Unsupported("the model asks whether a cache is empty")
        return False

    def make_mask(self, tokens: int, *, return_array: bool = False, window_size: int | None = None) -> Any:
        if tokens != self._traced.group.tokens or self._buffers is not None:
            raise Unsupported("a mask that is not for the step's tokens")
        return self._traced.mask(window_size, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, ...]:
        if self._buffers is not None:
            raise Unsupported("a cache that is updated twice in a step")
        tokens, new = self._traced.group.tokens, [keys, values]
        if any(each.ndim != 4 or each.shape[2] != tokens for each in new):
            raise Unsupported("a cache update that is not the step's tokens")
        if hasattr(self, "bits"):
            new = [part for each in new for part in quantized.quantize(each, self.group_size, self.bits)]
        buffers = [self._write(number, rows) for number, rows in enumerate(new)]
        count = self._count
        count += tokens  # A batch's offsets are an array, which this changes in place.
        vars(self).update(_buffers=buffers, _new=new, keys=HiddenKeys(), values=HiddenKeys(), _count=count)
        return self.keys_and_values()

    def __setattr__(self, name: str, value: Any) -> None:
        """Only the new rows of the values are zeroed, since each earlier call has done the same."""
        if name == "values" and type(value) is ZerosLike and value.keys is vars(self).get("keys"):
            keys, values, *packed = self._new
            if not packed and (keys.shape, keys.dtype) == (values.shape, values.dtype):
                self._buffers[1] = self._write(1, mx.zeros_like(values))
                return
        _Proxy.__setattr__(self, name, value)

    @property
    def state(self) -> tuple[Any, ...]:
        """Layers that share a cache read it so, unless it has the method ``keys_and_values``."""
        if not self._state_is_rows:
            raise Unsupported("the model reads a cache's 'state'")
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, ...]:
        arrays = tuple(map(copy, self.written()))
        return (arrays[:3], arrays[3:]) if hasattr(self, "bits") else arrays

    def written(self) -> list[mx.array]:
        if self._buffers is None:
            raise Unsupported("a cache that the step does not update first")
        return self._buffers


class ChunkedProxy(KVProxy):
    """The session trims the cache, so the model must too, before it uses it."""

    def maybe_trim_front(self) -> None:
        if self._buffers is not None:
            raise Unsupported("a chunked cache that is trimmed after its update")
        vars(self).update(start_position=self._traced.start(), chunk_size=self._traced.group.chunk)

    @property
    def make_mask(self) -> Any:  # type: ignore[override]
        raise AttributeError("make_mask")

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, ...]:
        if "start_position" not in vars(self):
            raise Unsupported("a chunked cache that the model does not trim first")
        return KVProxy.update_and_fetch(self, keys, values)


class RecurrentProxy(_Proxy):
    lengths = left_padding = None

    def __init__(self, layout: CacheLayout, states: list[mx.array | None]) -> None:
        _Proxy.__init__(self, layout)
        vars(self).update(cache=states)

    def advance(self, tokens: int) -> None:
        """There is no padding left to count down."""

    def make_mask(self, tokens: int) -> None:
        """There is no padding left to mask."""
