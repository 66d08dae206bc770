"""Which classes of cache programs can hold, and in which of mlx-lm's layouts each keeps its fields."""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.kv import lookalikes, watches


class Layout(Enum):
    """Each value is the name of mlx-lm's class."""

    KV = "KVCache"
    ROTATING = "RotatingKVCache"
    QUANTIZED = "QuantizedKVCache"
    CHUNKED = "ChunkedKVCache"
    BATCH_KV = "BatchKVCache"
    BATCH_ROTATING = "BatchRotatingKVCache"
    RECURRENT = "ArraysCache"
    LIST = "CacheList"


UNBATCHED_KV = (Layout.KV, Layout.ROTATING, Layout.QUANTIZED, Layout.CHUNKED)
KV = (*UNBATCHED_KV, Layout.BATCH_KV, Layout.BATCH_ROTATING)

MARKERS = {
    Layout.KV: set(),
    Layout.ROTATING: {"max_size", "keep", "_idx"},
    Layout.QUANTIZED: {"bits"},
    Layout.CHUNKED: {"start_position"},
    Layout.BATCH_KV: {"left_padding", "_idx"},
    Layout.BATCH_ROTATING: {"left_padding", "max_size", "_idx"},
    Layout.RECURRENT: {"left_padding", "cache"},
    Layout.LIST: {"caches"},
}
"""The fields by which sessions tell the layouts apart. A cache may have none of another layout's."""
ALL_MARKERS = set[str]().union(*MARKERS.values())


@dataclass(frozen=True)
class Adapter:
    layout: Layout
    unset: tuple[str, ...] = ()
    """Fields that must be ``None`` for the cache to behave as mlx-lm's does."""
    prompts_see_kept_rows: bool = False
    """Whether a prompt that slides past the window still sees the first ``keep`` tokens. In mlx-lm it does not."""
    methods: tuple[FunctionType, ...] = ()
    """Those that a registered class had then."""


MODULES = ("mlx_lm.models.cache", "mlx_vlm.models.cache", "mlx_audio.lm.models.cache")
"""Each has classes with mlx-lm's names, on a base class of its own."""

_BUILT_IN = {(module, layout.value): Adapter(layout) for module in MODULES for layout in Layout} | {
    ("mlx_vlm.models.cache", "ArraysCache"): Adapter(Layout.RECURRENT, unset=("_speculation",)),
    ("mlx_vlm.models.cache", "RotatingKVCache"): Adapter(Layout.ROTATING, prompts_see_kept_rows=True),
    ("mlx_vlm.models.hy_v4.cache", "HyV4KVCache"): Adapter(Layout.KV),  # It only grows in other steps.
}
_REPLACED = frozenset(
    """
    update_and_fetch keys_and_values make_mask advance empty keys values offset lengths left_padding
    maybe_trim_front start_position __getattribute__ __getattr__ __setattr__
    """.split()  # noqa: SIM905
)
"""What a trace or a session does in the cache's place. A subclass that defines one of these means something else."""

_registered: dict[type, Adapter] = {}
_by_class: Any = cache  # mypy does not take a class to be hashable.


def register(kind: type, like: str) -> None:
    """Declare that a class keeps the fields of mlx-lm's class ``like``, and updates them as that does."""
    names = [layout.value for layout in Layout]
    if like not in names:
        raise ValueError(f"[register_cache] `like` must be one of {', '.join(names)}, but is {like!r}.")
    if not (isinstance(kind, type) and _can_be_watched(kind)):
        raise TypeError(f"[register_cache] Expected a class without __slots__ or __eq__, but got {kind!r}.")
    if kind not in _registered:
        watches.report_access(kind)
    _registered[kind] = Adapter(Layout(like), methods=_methods(kind))
    is_cache.cache_clear()
    adapter_of.cache_clear()


def _can_be_watched(kind: type) -> bool:
    return bool(kind.__dictoffset__ and kind.__weakrefoffset__) and kind.__eq__ is object.__eq__  # type: ignore[comparison-overlap]


@_by_class
def is_cache(kind: type) -> bool:
    """Say whether a class is a cache, even one that has no adapter. A copy of ``KVCache`` is registered here."""
    for base in kind.__mro__:
        if base in _registered or (base.__module__ in MODULES and "Cache" in base.__name__):
            return True
    for base in kind.__mro__:
        own = [name for each in base.__mro__[:-1] for name in _REPLACED.intersection(vars(each))]
        if own == [lookalikes.UPDATE] and _can_be_watched(base) and lookalikes.is_kv_cache(base):
            register(base, Layout.KV.value)
            return True
    return False


@_by_class
def adapter_of(kind: type) -> Adapter:
    """Raises ``Unsupported`` if there is none."""
    base = adapted_class(kind)
    return _registered.get(base) or _BUILT_IN[base.__module__, base.__qualname__]


def adapted_class(kind: type) -> type:
    """Return the class itself, or the base class whose behaviour it keeps."""
    for base in kind.__mro__:
        if base in _registered or (base.__module__, base.__qualname__) in _BUILT_IN:
            return base
        if not _REPLACED.isdisjoint(vars(base)):
            break
    raise Unsupported(f"a cache of type {kind.__name__}")


def replaced_code(kind: type) -> list[CodeType]:
    """Return the code of the methods that a proxy has its own for. One that was put in later is not among them."""
    vouched = adapter_of(kind).methods
    return [each.__code__ for each in _methods(kind) if each in vouched or each.__globals__.get("__name__") in MODULES]


def _methods(kind: type) -> tuple[FunctionType, ...]:
    return tuple(method for name in _REPLACED if type(method := getattr(kind, name, None)) is FunctionType)


def layout_of(cache: object) -> Layout:
    return adapter_of(type(cache)).layout
