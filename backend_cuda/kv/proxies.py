"""What a model gets in place of its caches during a trace."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, opaque_ops
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir.graph import Node, Unsupported
from backend_cuda.kv import quantized
from backend_cuda.kv.positions import KVGroup
from backend_cuda.kv.sessions import Layer, Session, Spec, flat, stacked, unstacked


def trace_step(
    function: Callable[[list[Any], list[mx.array]], Sequence[mx.array]], session: Session, arrays: Sequence[mx.array]
) -> list[Node]:
    """Return the graph of ``function(caches, arrays)``.

    Its inputs are the session's arrays, then ``arrays``. Its outputs are the caches' new arrays, then the results.
    """
    sizes = kv_axis.SIZES[: len(session.tracks)]
    buffers = [mx.zeros(shape, dtype) for shape, dtype in _buffer_specs(session.layers, sizes)]
    own = buffers + [mx.zeros((count, *shape), dtype) for (shape, dtype), count in session.stacks.items()]
    shared = [mx.zeros(track.batch, mx.int32) for track in session.tracks if track.batch for _ in range(2)]

    def step(inputs: list[mx.array], integers: list[mx.array]) -> list[mx.array]:
        vectors = iter(inputs[len(own) :])
        clocks = [
            _TracedPosition(
                track, size, *integers[4 * i : 4 * i + 4], *(next(vectors) for _ in range(2 if track.batch else 0))
            )
            for i, (track, size) in enumerate(zip(session.tracks, sizes, strict=True))
        ]
        leaves: list[_Proxy] = []
        states = unstacked(session.stacks, inputs[len(buffers) :])
        results = function(_proxies(session.layers, clocks, iter(inputs), states, leaves), list(vectors))

        def arrays_of(kind: type) -> Iterator[mx.array]:
            return (array for leaf in leaves if isinstance(leaf, kind) for array in leaf._arrays())

        return [*arrays_of(_KV), *stacked(arrays_of(_Recurrent)), *results]

    outputs = trace(step, [*own, *shared, *arrays], 4 * len(sizes))
    bounds = {size: kv_axis.Bounds(session.tracks[i].capacity, 4 * i + 2) for i, size in enumerate(sizes)}
    return kv_axis.resolve(outputs, bounds)


def _buffer_specs(layers: Sequence[Layer | None], sizes: Sequence[int]) -> Iterator[Spec]:
    for layer in flat(layers):
        for shape, dtype in filter(None, layer.specs):
            if layer.track is not None:
                yield (*shape[:2], sizes[layer.track], shape[3]), dtype


class _TracedPosition(NamedTuple):
    """A track's traced counters. See ``clocks.KVPosition``."""

    track: KVGroup
    size: int
    offset: mx.array
    position: mx.array
    length: mx.array
    sequences: mx.array
    shifts: mx.array | None = None
    firsts: mx.array | None = None

    def mask(self, window: int | None, as_array: bool) -> mx.array | str | None:
        """Return which of the rows in use the new tokens see, or ``None`` for all."""
        narrow = window is not None and not (self.track.window and self.track.window <= window)
        if self.track.tokens > 1:  # No row has been used twice yet.
            ages = self.position + mx.arange(self.track.tokens)[:, None] - mx.arange(self.size)
            return (ages >= 0) & (ages < window) if narrow else ages >= 0 if as_array else "causal"
        if not narrow and self.firsts is None:
            return None
        if narrow and self.track.keep:
            raise Unsupported("a window inside a rotating cache that keeps its first tokens")
        ages = self.position - mx.arange(self.size)
        ages = mx.where(ages < 0, ages + self.length, ages) if self.track.window else ages[None]
        if self.firsts is None:
            return ages < window
        real = ages <= (self.offset - self.firsts).reshape(-1, 1, 1, 1)
        return real & (ages < window) if narrow else real


def _proxies(
    layers: Sequence[Layer | None],
    clocks: Sequence[_TracedPosition],
    buffers: Iterator[mx.array],
    states: dict[Spec, Iterator[mx.array]],
    leaves: list["_Proxy"],
) -> list[Any]:
    def make(layer: Layer) -> Any:
        if layer.children is not None:
            return layer.kind(*_proxies(layer.children, clocks, buffers, states, leaves))
        own = [spec and next(states[spec] if layer.track is None else buffers) for spec in layer.specs]
        if layer.track is None:
            leaves.append(_class(_Recurrent, layer.kind)(own))
        else:
            clock = clocks[layer.track]
            in_place = bool(clock.track.batch) and _counts_in_place(layer.kind)
            leaves.append(_class(_KV, layer.kind)(own, clock, in_place, layer.packing))
        return leaves[-1]

    return [layer and make(layer) for layer in layers]


@cache
def _class(proxy: type, kind: type) -> type:
    """Models may ask what type a cache has."""
    return type(kind.__name__, (proxy, kind), {})


@cache
def _counts_in_place(kind: type) -> bool:
    """Say whether an update changes the very array that ``offset`` returned before it, as in mlx-lm 0.31."""
    sample = kind(2, [0]) if "Rotating" in kind.__name__ else kind([0])
    before, row = sample.offset, mx.zeros((1, 1, 1, 1))
    sample.update_and_fetch(row, row)
    return sample.offset is before


class _Proxy:
    """Refuses whatever it does not model, so that ``hasattr`` and ``getattr`` cannot take another branch unnoticed."""

    _ABSENT = ("bits", "group_size", "max_size", "keep")

    def __new__(cls, *_: Any) -> "_Proxy":
        return object.__new__(cls)

    def __getattr__(self, name: str) -> Any:
        if name in self._ABSENT or name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported(f"the model reads a cache's '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unsupported(f"the model sets a cache's '{name}'")

    def _arrays(self) -> list[mx.array]:
        raise NotImplementedError


class _KV(_Proxy):
    def __init__(
        self, buffers: list[mx.array], clock: _TracedPosition, in_place: bool, packing: tuple[int, int] | None
    ) -> None:
        offset = copy(clock.offset) if clock.shifts is None else clock.offset + clock.shifts
        vars(self).update(_buffers=buffers, _clock=clock, _in_place=in_place, _count=offset, _updated=False)
        if clock.track.window:
            vars(self).update(max_size=clock.track.window, keep=clock.track.keep)
        if packing:
            vars(self).update(group_size=packing[0], bits=packing[1])

    @property
    def offset(self) -> mx.array:
        return self._count if self._in_place else copy(self._count)

    def empty(self) -> bool:
        return False

    def make_mask(self, tokens: int, *, return_array: bool = False, window_size: int | None = None) -> Any:
        if tokens != self._clock.track.tokens or self._updated:
            raise Unsupported("a mask that is not for the step's tokens")
        return self._clock.mask(window_size, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, ...]:
        if self._updated:
            raise Unsupported("a cache that is updated twice in a step")
        clock, new = self._clock, [keys, values]
        if hasattr(self, "bits"):
            new = [part for each in new for part in quantized.quantize(each, self.group_size, self.bits)]
        for i, (buffer, row) in enumerate(zip(self._buffers, new, strict=True)):
            batch, heads, _, width = kv_axis.true_shape(buffer)
            if row.shape != (batch, heads, clock.track.tokens, width):
                raise Unsupported("a cache update that is not the step's tokens")
            sequences = clock.sequences if clock.track.batch and batch > 2 else mx.array(batch)
            self._buffers[i] = opaque_ops.cache_write(buffer, row, clock.position, sequences)
        vars(self).update(_updated=True, _count=self._count.__iadd__(clock.track.tokens))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, ...]:
        arrays = tuple(map(copy, self._arrays()))
        return (arrays[:3], arrays[3:]) if hasattr(self, "bits") else arrays

    def _arrays(self) -> list[mx.array]:
        if not self._updated:
            raise Unsupported("a cache that the step does not update first")
        return self._buffers


class _Recurrent(_Proxy):
    lengths = None

    def __init__(self, states: list[mx.array | None]) -> None:
        vars(self).update(cache=states, _before=self._layout(states))

    @staticmethod
    def _layout(states: Sequence[Any]) -> list[Any]:
        return [(x.shape, x.dtype) if isinstance(x, mx.array) else x for x in states]

    def advance(self, tokens: int) -> None:
        """There is no padding left to count down."""

    def make_mask(self, tokens: int) -> None:
        """There is no padding left to mask."""

    def _arrays(self) -> list[mx.array]:
        if self._layout(self.cache) != self._before:
            raise Unsupported("a recurrent state that changes its shape or dtype")
        return [x for x in self.cache if x is not None]
