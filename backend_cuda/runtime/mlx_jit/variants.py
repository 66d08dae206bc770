"""Have one kernel stand for the variants that MLX compiles for each number of axes, of which a program uses few.

A variant with more axes takes their place, and finds the real number at run time. A launch then copies more of a shape
or of strides than MLX filled in, but never more than its vector has room for.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_MAX_AXES = 10
_INLINE, _SMALLEST_HEAP = 10, 32
"""The numbers that MLX's ``SmallVector`` has room for: in itself, and at least once it has outgrown that."""

_KERNEL = re.compile(r"mlx::core::cu::(\w+)<(.*)>")
_COUNT = re.compile(r"\b(IDX_)?NDIM\b")
_HARMLESS = re.compile(r"\bint (IDX_)?NDIM\b|array<\w+, (NDIM|NIDX \* IDX_NDIM)>")
"""Uses of the count that may stay: its declaration, and the types of parameters."""


class _Family(NamedTuple):
    """``axes`` is the position of the count among the template's arguments, and ``edits`` replace its uses."""

    axes: int | None = None
    edits: dict[str, str] = {}  # noqa: RUF012
    index_arrays: int | None = None
    """The position of the number of these. Their shapes share one vector."""


def _with_index_axes(count: str) -> dict[str, str]:
    return {
        "  LocT idx_elem = ": f"  const int index_axes = {count};\n  LocT idx_elem = ",
        "elem_to_loc_nd<IDX_NDIM>(": "locate(index_axes, ",
        "+ IDX_NDIM": "+ index_axes",
        "i * IDX_NDIM": "i * index_axes",
    }


_WALK = "  {\n    IdxT loc = index;"
_ALONG_AXIS = {"elem_to_loc_nd<NDIM>(": "locate(count_axes(shape, idx_size_pre * idx_size_post), "}
_FAMILIES = {
    "contiguous": _Family(),
    "strided": _Family(
        0,
        {
            "#pragma unroll\n    for (int i = NDIM": "#pragma unroll 1\n    for (int i = NDIM",
            _WALK: f"  const int axes = ::max(count_axes(shape, size), 1);\n{_WALK}",
            "NDIM - 1": "axes - 1",
        },
    ),
    "gather": _Family(3, _with_index_axes("count_index_axes<NIDX>(indices_shape, size, slice_size)"), 2),
    "scatter": _Family(4, _with_index_axes("upd_ndim - out_ndim"), 3),
    "gather_axis": _Family(2, _ALONG_AXIS),
    "scatter_axis": _Family(3, _ALONG_AXIS),
    **dict.fromkeys(("masked_scatter", "masked_scatter_vec_contiguous"), _Family()),
    **dict.fromkeys(("slice_update_op", "compute_dynamic_offset"), _Family()),
}


def merge(source: str, names: Sequence[str]) -> tuple[str, dict[str, str]] | None:
    """Return the source to compile, and the kernel that serves each of MLX's names, if we know all those kernels."""
    if any(re.search(r"complex(64|128)_t", text) for text in (source, *names)):
        return None
    edits, kernels = dict[str, str](), {}
    for name in names:
        match = _KERNEL.fullmatch(name)
        family = match and (_FAMILIES.get(match[1]) or _fused(match[1], source))
        if not (match and family):
            return None
        arguments = match[2].split(", ")
        if family.axes is not None:
            arrays = 1 if family.index_arrays is None else int(arguments[family.index_arrays])
            arguments[family.axes] = str(_most_axes(int(arguments[family.axes]), arrays))
            edits |= family.edits
        kernels[name] = f"mlx::core::cu::{match[1]}<{', '.join(arguments)}>"
    edited = source
    for old, new in edits.items():
        edited = edited.replace(old, new)
    is_as_expected = not _COUNT.search(_HARMLESS.sub("", edited)) and set(kernels.values()) <= set(names)
    return (edited, kernels) if is_as_expected else (source, {name: name for name in names})


def _most_axes(axes: int, arrays: int) -> int:
    """Return how many axes each of the ``arrays`` could have, in a vector that was made for ``axes`` each."""
    room = _INLINE if arrays * axes <= _INLINE else max(_SMALLEST_HEAP, arrays * axes)
    return min(room // max(arrays, 1), _MAX_AXES)


def _fused(template: str, source: str) -> _Family | None:
    """The name of a kernel of ``mx.compile`` spells its ops, and ends with its kind."""
    stem, _, kind = template.rpartition("_")
    is_fused = all(f"void {stem}_{each}(" in source for each in ("contiguous", "strided"))
    return _FAMILIES.get(kind) if is_fused else None
