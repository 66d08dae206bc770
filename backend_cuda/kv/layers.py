"""Lists of caches: what they hold, and how to put them back as they were."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.kv import adapters, watches
from backend_cuda.kv.adapters import Layout
from backend_cuda.kv.positions import UNEXPECTED, Fields, Vectors, buffers_of, end_row, fields_of, is_batched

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
    fields: tuple[str, ...] = ()
    """The names of its attributes."""


def flat(layouts: Sequence[CacheLayout | None]) -> Iterator[CacheLayout]:
    """Return the layouts that hold arrays, in order."""
    for layout in filter(None, layouts):
        if layout.children is None:
            yield layout
        else:
            yield from flat(layout.children)


def is_caches(value: Sequence[Any]) -> bool:
    """Say whether a list holds caches, going by the first."""
    return adapters.is_cache(type(first(value)))


def are_all_caches(value: Sequence[Any]) -> bool:
    return bool(value) and all(map(adapters.is_cache, set(map(type, value))))


def field_names(fields: Fields) -> tuple[str, ...]:
    return tuple(sorted(fields.keys() - {watches.ATTRIBUTE}))


def first(caches: Sequence[Any]) -> Any:
    """Return the first cache. Some layers have none."""
    return next((each for each in caches if each is not None), None)


def leaves(caches: Sequence[Any]) -> list[Any]:
    """Return every cache, those inside a ``CacheList`` too, with its attributes up to date."""
    found = []
    for cache in caches:
        if cache is None:
            continue
        layout = adapters.layout_of(cache)
        watches.settle(cache)
        found.append(cache)
        if layout == Layout.LIST:
            found += leaves(fields_of(cache)["caches"])
    return found


def supported_leaves(caches: Sequence[Any]) -> list[Any]:
    """Return ``leaves(caches)``, if a trace can stand in for each."""
    found = leaves(caches)
    if len(set(found)) < len(found):
        raise Unsupported("a cache that several layers share")
    for cache in found:
        fields, adapter = fields_of(cache), adapters.adapter_of(type(cache))
        if any(map(callable, fields.values())):
            raise Unsupported("a cache with a method of its own")
        is_foreign = not adapters.MARKERS[adapter.layout].issuperset(adapters.ALL_MARKERS.intersection(fields))
        if is_foreign or any(fields.get(name) is not None for name in adapter.unset):
            raise Unsupported(UNEXPECTED)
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


def arrays_of(caches: Sequence[Any]) -> list[mx.array]:
    """Return what the caches hold. A program may still be writing into those that it was last given."""
    found = []
    for fields in map(fields_of, leaves(caches)):
        found += buffers_of(fields) if fields.get("keys") is not None else states_of(fields)
    return [x for x in found if isinstance(x, mx.array)]


def check_recurrent(cache: Any, vectors: Vectors) -> None:
    """Padding that is not positive masks nothing, now or later, so programs need not count it down."""
    fields = fields_of(cache)
    if getattr(cache, "lengths", None) is not None or max(vectors.get((id(fields), "left_padding"), [0])) > 0:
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
    return all(map(_is_filled_kv, caches))


def _is_filled_kv(cache: Any) -> bool:
    fields = fields_of(cache)
    return fields.get("keys") is not None and not is_batched(fields)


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
            end = end_row(fields)
            found.append([mx.contiguous(each[:, :, end - tokens : end]) for each in buffers_of(fields)])
        elif "caches" not in fields:
            found.append(states_of(fields))
    mx.eval(found)
    return found
