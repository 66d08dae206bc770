"""Ask the driver and list the installed packages, before MLX loads.

This uses ctypes, because ``cuda.bindings`` may be missing or broken, and takes longer to import than MLX does.
"""

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from importlib import metadata

from backend_cuda.runtime.backend import BackendError

OLDEST_ARCH = 75
BUILDS = {"mlx-cuda-12": 12, "mlx-cuda-13": 13, "cupy-cuda12x": 12, "cupy-cuda13x": 13}
"""The packages that are built for one major version of CUDA."""
NVRTC = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
PACKAGES = ("mlx", "mlx-cpu", *BUILDS, "cupy", "mlx-lm", *NVRTC.values(), "cuda-bindings", "torch")
USE_CPU = "or set EDGE0_BACKEND=cpu (with the extra 'cpu' installed) for the slow reference backend"
_NO_DEVICE = 100


class _Attribute(IntEnum):
    """The driver's ``CUdevice_attribute``."""

    MULTIPROCESSOR_COUNT = 16
    INTEGRATED = 18
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


@dataclass(frozen=True)
class Gpu:
    """``arch`` is 90 for sm_90. ``ptx`` means that the card is newer, and translates the code itself.

    An ``integrated`` GPU, such as a Jetson's, has the host's memory for its own.
    """

    arch: int
    processors: int
    shared_bytes: int
    integrated: bool = False
    ptx: bool = False

    @property
    def hopper(self) -> bool:
        """Whether kernels can use wgmma, which no later card has."""
        return self.arch == 90 and not self.ptx


@dataclass(frozen=True)
class Driver:
    """What the NVIDIA driver reports."""

    cuda: tuple[int, int]
    gpus: tuple[Gpu, ...]


def installed(names: Sequence[str] = PACKAGES) -> dict[str, str]:
    """Return the version of each package that is installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: package.version for name, package in found.items() if package}


def query_driver() -> Driver:
    """Ask the driver itself: MLX reports a GPU as its default device even where none works."""
    if sys.platform == "darwin":
        raise BackendError("cuda", "a Mac has no NVIDIA GPU", "unset EDGE0_BACKEND to run on Metal")
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise BackendError(
            "cuda", "no NVIDIA driver was found", f"install one (in Colab, pick a GPU runtime), {USE_CPU}"
        ) from None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    status = cuda.cuInit(0)
    if status not in (0, _NO_DEVICE):
        raise BackendError(
            "cuda",
            f"the NVIDIA driver did not start (CUDA error {status})",
            "check that nvidia-smi works, and start child processes with spawn, not fork",
        )
    version, devices = ask("cuDriverGetVersion"), range(0 if status else ask("cuDeviceGetCount"))
    gpus = []
    for device in devices:
        facts = {attribute: ask("cuDeviceGetAttribute", attribute, device) for attribute in _Attribute}
        gpu = Gpu(
            arch=10 * facts[_Attribute.COMPUTE_CAPABILITY_MAJOR] + facts[_Attribute.COMPUTE_CAPABILITY_MINOR],
            processors=facts[_Attribute.MULTIPROCESSOR_COUNT],
            shared_bytes=facts[_Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN],
            integrated=bool(facts[_Attribute.INTEGRATED]),
        )
        gpus.append(gpu)
    return Driver((version // 1000, version % 1000 // 10), tuple(gpus))
