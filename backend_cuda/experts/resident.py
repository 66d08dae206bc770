"""One layer's routed experts, all in the device's memory."""

import os
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import mlx.nn as nn

from backend_cuda.runtime import device
from backend_cuda.runtime.backend import BackendError

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_PARTS = ("weight", "scales", "biases")


class ResidentExperts:
    """Quantized SwiGLU experts. Routes never leave the device, so no call waits for it and no expert is dropped."""

    def __init__(self, projections: Mapping[str, tuple[mx.array, ...]], packing: Mapping[str, Any]) -> None:
        self._projections, self._packing = projections, packing
        self.nbytes = sum(part.nbytes for parts in projections.values() for part in parts)

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        """Map x [..., H] and indices [..., K] to each expert's unweighted output, [..., K, H].

        The rows are not sorted here: for a long prompt, ``gather_qmm`` groups them by expert itself.
        """

        def project(name: str, rows: mx.array) -> mx.array:
            return mx.gather_qmm(rows, *self._projections[name], rhs_indices=indices, **self._packing)

        x = mx.expand_dims(x, (-2, -3))
        return project("down_proj", nn.silu(project("gate_proj", x)) * project("up_proj", x)).squeeze(-2)


_loaded: WeakValueDictionary[tuple[Any, ...], ResidentExperts] = WeakValueDictionary()


def open_experts(files: Mapping[str, str], prefix: str, **packing: Any) -> ResidentExperts:
    """Load the stacked tensors ``<prefix>.<projection>.<part>``. ``files`` maps each name to its safetensors file.

    Models that are open at once share one copy.
    """
    names = {projection: [f"{prefix}.{projection}.{part}" for part in _PARTS] for projection in _PROJECTIONS}
    try:
        paths = sorted({files[name] for parts in names.values() for name in parts})
    except KeyError as error:
        raise ValueError(f"The checkpoint has no tensor {error}. Download it again, with every shard.") from None
    versions = ((each.st_dev, each.st_ino, each.st_ctime_ns) for each in map(os.stat, paths))
    key = (*versions, prefix, *packing.items(), repr(mx.default_device()))
    if (experts := _loaded.get(key)) is None:
        lazy = {path: mx.load(path) for path in paths}
        projections = {each: tuple(lazy[files[name]][name] for name in parts) for each, parts in names.items()}
        mx.eval(projections)
        experts = _loaded[key] = ResidentExperts(projections, packing)
    return experts


def require_room(nbytes: int) -> None:
    """Refuse, before anything is loaded, weights that the GPU cannot hold."""
    if device.target() and nbytes > (total := mx.device_info()["total_memory"]):
        cause = f"the weights take {nbytes / 1e9:.1f} GB, and this GPU has {total / 1e9:.1f} GB"
        raise BackendError("cuda", cause, "use a larger GPU or a smaller model")
