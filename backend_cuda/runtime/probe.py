"""Check the driver and the installed packages before MLX loads."""

import ctypes
import sys
from dataclasses import dataclass
from importlib import metadata

from backend_cuda.runtime.backend import BackendError

OLDEST_ARCH = 75
_MLX_BUILDS = {"mlx-cuda-12": 12, "mlx-cuda-13": 13}
_CUPY_BUILDS = {"cupy-cuda12x": 12, "cupy-cuda13x": 13}
PACKAGES = ("mlx", "mlx-cpu", *_MLX_BUILDS, *_CUPY_BUILDS, "cupy", "mlx-lm")
_OLDEST_DRIVER = {12: 525, 13: 580}
_USE_CPU = "or set EDGE0_BACKEND=cpu (with the extra 'cpu' installed) for the slow reference backend"
_NO_DEVICE = 100
_ATTRIBUTES = (75, 76, 16, 97, 18)  # Compute capability (major, minor), then the other fields of Gpu.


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
        """Whether kernels can use the wide MMA, which no later card has."""
        return self.arch == 90 and not self.ptx


@dataclass(frozen=True)
class Driver:
    """What the NVIDIA driver reports."""

    cuda: tuple[int, int]
    gpus: tuple[Gpu, ...]


def installed() -> dict[str, str]:
    """Return the version of each of :data:`PACKAGES` that is installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    return {name: package.version for name, package in found.items() if package}


def query_driver() -> Driver:
    """Ask the driver itself: MLX reports a GPU as its default device even where none works."""
    if sys.platform == "darwin":
        raise BackendError("cuda", "a Mac has no NVIDIA GPU", "unset EDGE0_BACKEND to run on Metal")
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise BackendError(
            "cuda", "no NVIDIA driver was found", f"install one (in Colab, pick a GPU runtime), {_USE_CPU}"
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
    facts = ([ask("cuDeviceGetAttribute", attribute, device) for attribute in _ATTRIBUTES] for device in devices)
    gpus = tuple(Gpu(10 * major + minor, count, shared, bool(same)) for major, minor, count, shared, same in facts)
    return Driver((version // 1000, version % 1000 // 10), gpus)


def check_cuda(driver: Driver, packages: dict[str, str]) -> None:
    """Raise the first reason why ``driver`` and ``packages`` cannot run kernels."""

    def refuse(cause: str, fix: str) -> BackendError:
        return BackendError("cuda", cause, fix)

    if not driver.gpus:
        raise refuse("no GPU is visible", f"check nvidia-smi and CUDA_VISIBLE_DEVICES, {_USE_CPU}")
    if driver.gpus[0].arch < OLDEST_ARCH:
        raise refuse(f"this GPU is sm_{driver.gpus[0].arch}", "use a T4, an RTX 20 card or newer (sm_75 and up)")
    if driver.cuda[0] < 12:
        raise refuse("the driver is too old for CUDA 12", f"update it to version {_OLDEST_DRIVER[12]} or later")

    builds = {name: major for name, major in (_MLX_BUILDS | _CUPY_BUILDS).items() if name in packages}
    install = f"pip install '.[cuda{min(driver.cuda[0], 13)}]' in the edge0-cuda checkout"
    remove = f"pip uninstall mlx {' '.join(name for name in ('mlx-cpu', *builds) if name in packages)}"
    if "mlx-cpu" in packages:
        raise refuse("the CPU-only build of MLX is installed", f"{remove}, then {install}")
    if len(set(builds.values())) > 1:
        raise refuse(f"CUDA 12 and 13 packages are mixed ({', '.join(builds)})", f"{remove}, then {install}")
    if not packages.keys() & {"cupy", *_CUPY_BUILDS}:
        raise refuse("CuPy is not installed", install)
    if (major := max(builds.values(), default=12)) > driver.cuda[0]:
        raise refuse(
            f"the driver is too old for the CUDA {major} packages: it supports CUDA {driver.cuda[0]}.{driver.cuda[1]}",
            f"update it to version {_OLDEST_DRIVER[major]} or later, or {remove}, then {install}",
        )
