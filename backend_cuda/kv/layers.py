"""Lists of mlx-lm's caches: what they hold, and how to put them back as they were."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.kv import watches
from backend_cuda.kv.positions import Fields, buffers_of, fields_of

MODULE = "mlx_lm.models.cache"
UNBATCHED_KV = ("KVCache", "RotatingKVCache", "QuantizedKVCache")
KV = (*UNBATCHED_KV, "BatchKVCache", "BatchRotatingKVCache")
_KNOWN = (*KV, "ArraysCache", "CacheList")

Spec = tuple[tuple[int, ...], mx.Dtype]


class CacheLayout(NamedTuple):
    """What a program must know of one cache. A KV cache has a ``group``, and a ``CacheList`` has ``children``."""

    kind: type
    specs: tuple[Spec | None, ...] = ()
    """A recurrent cache's states, or a KV cache's buffers with no rows."""
    group: int | None = None
    children: tuple[Any, ...] | None = None
    packing: tuple[int, int] | None = None
    """A quantized cache's group size and bits."""


def flat(layouts: Sequence[CacheLayout | None]) -> Iterator[CacheLayout]:
    """Return the layouts that hold arrays, in order."""
    for layout in filter(None, layouts):
        if layout.children is None:
            yield layout
        else:
            yield from flat(layout.children)


def is_caches(value: Sequence[Any]) -> bool:
    """Say whether a list holds mlx-lm's caches."""
    return any(kind.__module__ == MODULE for kind in type(first(value)).__mro__)


def first(caches: Sequence[Any]) -> Any:
    """Return the first cache. Some layers have none."""
    return next((each for each in caches if each is not None), None)


def leaves(caches: Sequence[Any]) -> list[Any]:
    """Return every cache, those inside a ``CacheList`` too, with its attributes up to date."""
    found = []
    for cache in caches:
        if cache is None:
            continue
        kind = type(cache)
        if kind.__module__ != MODULE or kind.__name__ not in _KNOWN:
            raise Unsupported(f"a cache of type {kind.__name__}")
        watches.settle(cache)
        found.append(cache)
        if kind.__name__ == "CacheList":
            found += leaves(fields_of(cache)["caches"])
    return found


def supported_leaves(caches: Sequence[Any]) -> list[Any]:
    """Return ``leaves(caches)``, if a trace can stand in for each."""
    found = leaves(caches)
    if len(set(found)) < len(found):
        raise Unsupported("a cache that several layers share")
    if any(any(map(callable, fields_of(cache).values())) for cache in found):
        raise Unsupported("a cache with a method of its own")
    return found


def packing_of(fields: Fields) -> tuple[int, int] | None:
    if "bits" not in fields:
        return None
    if fields["bits"] not in (2, 4, 8):
        raise Unsupported("a quantized cache of other than 2, 4 or 8 bits")
    return fields["group_size"], fields["bits"]


def states_of(fields: Fields) -> list[mx.array]:
    """Return the states that a recurrent cache has so far."""
    return [x for x in fields.get("cache", ()) if x is not None]


def check_recurrent(fields: Fields, vectors: dict[int, tuple[int, ...]]) -> None:
    """Padding that is not positive masks nothing, now or later, so programs need not count it down."""
    padding = vectors.get(id(fields.get("left_padding")), [0])
    if fields.get("lengths") is not None or max(padding) > 0:
        raise Unsupported("a recurrent cache that is still in its padding")
    if not all(isinstance(x, mx.array) for x in states_of(fields)):
        raise Unsupported("a recurrent cache that holds more than arrays")


def is_empty(caches: Sequence[Any]) -> bool:
    """Say whether the caches have seen no token, going by the first. No session ends for this."""
    cache = first(caches)
    if not is_caches([cache]):
        return False
    fields = fields_of(cache)
    if "caches" in fields:
        return is_empty(fields["caches"])
    return fields.get("keys") is None and not states_of(fields)


def take_several(caches: Sequence[Any]) -> bool:
    """Say whether a decode step may add several tokens to these caches, as speculative decoding does."""
    return all(type(each).__name__ in UNBATCHED_KV and fields_of(each).get("keys") is not None for each in caches)


def checkpoint(caches: Sequence[Any]) -> Callable[[], None]:
    """Return a function that puts the caches back as they are now. Until it is dropped, it holds their buffers."""
    members = leaves(caches)

    def exposed(cache: Any) -> Fields:
        watches.expose(cache)
        return fields_of(cache)

    def copied(fields: Fields) -> Any:
        """A cache assigns into its arrays and its lists."""
        return tree_map(lambda x: x.__copy__() if isinstance(x, mx.array) else x, fields)

    saved = [copied(exposed(cache)) for cache in members]

    def rewind() -> None:
        for fields, before in zip(map(exposed, members), saved, strict=True):
            fields.clear()
            fields.update(copied(before))

    return rewind


def newest(caches: Sequence[Any], tokens: int) -> list[list[mx.array]]:
    """Return what each cache has of the last ``tokens``, to be read before the next call. Packed rows are left out."""
    found = []
    for cache in leaves(caches):
        fields = fields_of(cache)
        if watch := watches.watch_of(cache):
            watch.flight.order_before()
        if "bits" not in fields and "keys" in fields:
            end = fields["_idx" if "_idx" in fields else "offset"]
            found.append([mx.contiguous(each[:, :, end - tokens : end]) for each in buffers_of(fields)])
        elif "caches" not in fields:
            found.append(states_of(fields))
    mx.eval(found)
    return found
