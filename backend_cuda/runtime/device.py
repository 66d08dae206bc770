"""The GPU that a stream runs on, as planners see it."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import backend
from backend_cuda.runtime.probe import OLDEST_ARCH, Gpu, query_driver

Stream = Any
"""Whatever MLX takes as ``stream``: a stream, a device, a device type or ``None``."""

_TURING_SHARED = 64 * 1024
_last = [(mx.Device(mx.cpu), repr(mx.Device(mx.cpu)))]


def target(stream: Stream = None) -> Gpu | None:
    """Return the GPU behind ``stream``, or ``None`` where no kernel may run."""
    if backend.active != "cuda":
        return None
    if stream is None:
        default, (last, name) = mx.default_device(), _last[0]
        if default == last:  # Making its name takes longer than building a node.
            return _describe(name)
        _last[0] = default, repr(default)
        return _describe(repr(default))
    device = getattr(stream, "device", stream)
    return _describe(repr(mx.Device(device) if isinstance(device, mx.DeviceType) else device))


def is_stock(stream: Stream) -> bool:
    """Say whether a call with no target belongs to stock MLX, rather than to the ``cpu`` backend's reference."""
    return backend.active != "cpu" or stream is not None


def index(device: str = "") -> int:
    """Take text such as ``Device(gpu, 0)``, by default the default device's: MLX shows an index in no other way."""
    return int((device or repr(mx.default_device())).rstrip(")").rpartition(",")[2])


@cache
def _describe(device: str) -> Gpu | None:
    if "gpu" not in device:
        return None
    gpu = query_driver().gpus[index(device)]
    forced = os.environ.get("EDGE0_CUDA_ARCH", "").strip().removeprefix("sm_") or str(gpu.arch)
    if not (forced.isdecimal() and OLDEST_ARCH <= (arch := int(forced)) <= gpu.arch):
        raise backend.BackendError("cuda", f"EDGE0_CUDA_ARCH is {forced!r}", f"give a number from 75 to {gpu.arch}")
    return replace(gpu, arch=arch, shared_bytes=_TURING_SHARED if arch < 80 else gpu.shared_bytes, ptx=arch != gpu.arch)
