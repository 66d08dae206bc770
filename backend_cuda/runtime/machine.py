"""Refuse a GPU, driver or set of CUDA packages that cannot run, with the fix."""

from backend_cuda.runtime import probe, versions
from backend_cuda.runtime.backend import BackendError
from backend_cuda.runtime.probe import BUILDS, NVRTC, OLDEST_ARCH, USE_CPU, Driver

WHEEL_ARCHS = (75, 80, 86, 89, 90, 100, 120, 121)
"""The GPUs that MLX's wheels have machine code for. Their PTX serves only later ones.

sm_80's code also runs on sm_86 and sm_89, but not on a Jetson's sm_87. From sm_90, code is for one GPU alone.
"""
_OLDEST_DRIVER = {12: 550, 13: 580}
_WHEEL_CUDA = (12, 4)
"""What driver 550 reports. No earlier one can decompress the code in MLX's wheels."""
_CUPY_WITH_BINDINGS = (14, 3)
_LEFTOVERS = (
    *(f"nvidia-{name}-cu{major}" for name in ("cudnn", "nccl") for major in (12, 13)),
    "nvidia-nvfatbin-cu12",
    "nvidia-nvfatbin",
)
"""What would get in another extra's way. Both builds of cuDNN install to the same paths, as do both of NCCL."""
_CPU_TORCH = ("torch", "--index-url", "https://download.pytorch.org/whl/cpu")


def check(driver: Driver, packages: dict[str, str]) -> None:
    """Raise the first reason why ``driver`` and ``packages`` cannot run kernels."""
    wheels = [name for name in BUILDS if name in packages and name in versions.MLX_BUILDS]
    if not driver.gpus:
        raise _refusal("no GPU is visible", f"check nvidia-smi and CUDA_VISIBLE_DEVICES, {USE_CPU}")
    if (arch := driver.gpus[0].arch) < OLDEST_ARCH:
        raise _refusal(f"this GPU is sm_{arch}", "use a T4, an RTX 20 card or newer (sm_75 and up)")
    if wheels and arch < max(WHEEL_ARCHS) and arch not in WHEEL_ARCHS:
        fix = f"{versions.replace(['mlx', *wheels])}, then build MLX from its source with -DMLX_BUILD_CUDA=ON"
        raise _refusal(f"MLX's wheels have no code for this GPU, which is sm_{arch}", fix)
    if driver.cuda < (_WHEEL_CUDA if wheels else (12, 0)):
        cause = "the driver is too old: it supports CUDA {}.{}".format(*driver.cuda)
        raise _refusal(cause, f"update it to version {_OLDEST_DRIVER[12]} or later")
    _check_packages(driver, packages)
    if wheels and arch > max(WHEEL_ARCHS):
        _check_compiler(arch, driver, packages)


def _check_packages(driver: Driver, packages: dict[str, str]) -> None:
    builds = {name: major for name, major in BUILDS.items() if name in packages}
    major, cupy = max(builds.values(), default=0), next((name for name in builds if "cupy" in name), None)
    if "mlx-cpu" in packages:
        raise _refusal("the CPU-only build of MLX is installed", _change_extra(driver, packages))
    if len(set(builds.values())) > 1:
        raise _refusal(f"CUDA 12 and 13 packages are mixed ({', '.join(builds)})", _change_extra(driver, packages))
    if not cupy and "cupy" not in packages:
        raise _refusal("CuPy is not installed", _change_extra(driver, packages))
    if major > driver.cuda[0]:
        raise _refusal(
            "the driver is too old for the CUDA {} packages: it supports CUDA {}.{}".format(major, *driver.cuda),
            f"update it to version {_OLDEST_DRIVER[major]} or later, or {_change_extra(driver, packages)}",
        )
    if major == 12 and NVRTC[13] in packages:  # CuPy takes the newest NVRTC, and cuDNN and NCCL overwrite MLX's.
        cause = "CUDA 13's libraries, which PyTorch from PyPI brings, are installed beside the extra cuda12"
        raise _refusal(cause, _change_extra(driver, packages))
    uses_bindings = cupy and versions.numbers(packages[cupy]) >= _CUPY_WITH_BINDINGS
    if uses_bindings and versions.numbers(packages.get("cuda-bindings", str(major)))[0] != major:
        cause = f"{cupy} {packages[str(cupy)]} does not load with cuda-bindings {packages['cuda-bindings']}"
        raise _refusal(cause, versions.replace([], [f"{cupy}>=14,<14.3"]))


def _check_compiler(arch: int, driver: Driver, packages: dict[str, str]) -> None:
    """MLX compiles some kernels as it runs, and only to the GPU's own machine code."""
    from backend_cuda.runtime import jit

    if arch not in jit.architectures():
        upgrade = versions.replace([], ["--upgrade", f"{NVRTC[13]}==13.*", "nvidia-nvfatbin==13.*"])
        fix = upgrade if "mlx-cuda-13" in packages else _change_extra(driver, packages)
        raise _refusal(f"the installed NVRTC does not know this GPU, which is sm_{arch}", fix)


def _change_extra(driver: Driver, packages: dict[str, str]) -> str:
    """Return the fix that leaves the extra which suits the driver, and a PyTorch that suits it if there is one."""
    major = min(driver.cuda[0], 13)
    old = [name for name in ("mlx", "mlx-cpu", *BUILDS, *NVRTC.values()) if name in packages]
    old += probe.installed(_LEFTOVERS)
    extra, has_torch = f".[cuda{major}]", "torch" in packages
    if has_torch and major == 12 and NVRTC[13] in packages:  # That PyTorch cannot use this driver either.
        fix = versions.replace([*old, "torch"], [extra], _CPU_TORCH)
    else:
        fix = versions.replace(old, [extra, *["torch"] * (has_torch and major == 13)])
    return f"in the edge0-cuda checkout, {fix}"


def _refusal(cause: str, fix: str) -> BackendError:
    return BackendError("cuda", cause, fix)
