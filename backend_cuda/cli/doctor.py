"""Describe the GPU, driver and packages, and run a self-test."""

import argparse
import platform
from contextlib import suppress
from importlib import import_module, metadata, util

import backend_cuda
from backend_cuda.cli import CommandError, select_backend
from backend_cuda.runtime import cache, probe


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(args: argparse.Namespace) -> None:
    import edge0_cuda_shims

    packages = {"edge0-cuda": metadata.version("edge0-cuda"), "python": platform.python_version(), **probe.installed()}
    _show("versions", ", ".join(f"{name} {version}" for name, version in packages.items()))
    with suppress(backend_cuda.BackendError):  # Selecting the backend reports it, if it matters.
        _show("driver", "supports CUDA {}.{}".format(*probe.query_driver().cuda))
    _show("cache", str(cache.root()))
    backend = select_backend()
    _show("backend", backend)

    import mlx.core as mx

    from backend_cuda.experts import budget
    from backend_cuda.runtime import device

    budget.cap(budget.GPU_CAP), budget.cap(budget.HOST_CAP), device.target()  # Each refuses a bad variable.
    if backend == "cuda":
        info = mx.device_info()
        _show("gpu", f"{info['device_name']}, {info['architecture']}, {info['total_memory'] / 2**30:.1f} GiB")
    if util.find_spec("mlx_lm"):
        import_module("mlx_lm.models.gated_delta")  # A module is patched when it is imported.
    _show("patched", ", ".join(edge0_cuda_shims.patched()) or "nothing")
    try:
        error = _self_test()
    except RuntimeError as failure:
        raise CommandError(f"the self-test failed: {failure}\nFix: {_REINSTALL}") from failure
    if not error < 1e-4:
        raise CommandError(f"the self-test is off by {error:.1e}. Fix: {_REINSTALL}")
    ran = backend_cuda.stats()["kernels"] or backend_cuda.stats()["reference"] or ["stock MLX"]
    _show("self-test", f"passed through {', '.join(ran)}, with a relative error of {error:.1e}")


_REINSTALL = "install into a new virtual environment, with one of the extras cuda13 and cuda12."


def _show(name: str, text: str) -> None:
    print(f"{name:<10} {text}", flush=True)


def _self_test() -> float:
    """Return the worst error against NumPy. Indexing and matmul also exercise MLX's own compiler and cuBLAS."""
    import mlx.core as mx
    import numpy as np

    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((96, 1, 256), (4, 128, 256)))
    indices = rng.integers(0, 4, 96).astype(np.int32)
    packed = mx.quantize(mx.array(w))
    expected = x @ np.array(mx.dequantize(*packed, stream=mx.cpu)).swapaxes(1, 2)[indices]
    rows, chosen = mx.array(x), mx.array(indices)
    results = (
        mx.gather_qmm(rows, *packed, rhs_indices=chosen),
        mx.quantized_matmul(rows, *(each[chosen] for each in packed)),
        rows @ mx.dequantize(*packed)[chosen].swapaxes(1, 2),
    )
    return float(np.max([np.linalg.norm(np.array(each) - expected) for each in results]) / np.linalg.norm(expected))
