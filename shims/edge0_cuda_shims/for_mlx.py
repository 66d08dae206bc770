"""What is replaced in MLX."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from backend_cuda.runtime import backend, probe, versions
from edge0_cuda_shims.patch import Patch, replacement

Function = Callable[..., Any]
_LAUNCHER = "mlx._distributed_utils.launch"
_DEVICES = "CUDA_VISIBLE_DEVICES"


def _exporting(original: Function) -> Function:
    from backend_cuda.runtime.exporting import with_stock_ops

    def export(*args: Any, **kwargs: Any) -> Any:
        fun = args[1] if len(args) > 1 else kwargs.get("fun")
        if not callable(fun):
            return original(*args, **kwargs)
        if len(args) > 1:
            return original(args[0], with_stock_ops(fun), *args[2:], **kwargs)
        return original(*args, **kwargs | {"fun": with_stock_ops(fun)})

    return export


def _import_function(original: Function) -> Function:
    def import_function(*args: Any, **kwargs: Any) -> Any:
        from backend_cuda.ops.imported import on_our_kernels

        found = original(*args, **kwargs)
        return (on_our_kernels(found[0]), found[1]) if type(found) is tuple else on_our_kernels(found)

    return import_function


def _vmap(original: Function) -> Function:
    """Before MLX 0.32.5, ``mx.vmap`` also walks into a custom function's body, and cannot map a kernel there."""
    import mlx.core as mx

    from backend_cuda.runtime.tracing import mapping

    def vmap(fun: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
        @wraps(fun, updated=())
        def counted(*args: Any) -> Any:
            mapping.depth += 1
            try:
                return fun(*args)
            finally:
                mapping.depth -= 1

        return original(counted if callable(fun) else fun, in_axes, out_axes)

    return vmap if versions.numbers(mx.__version__) < (0, 32, 5) else original


def _with_number_on_gpu(original: Function) -> Function:
    from backend_cuda.ops.numbers import with_number_on_gpu

    return with_number_on_gpu(original)


def _gated_delta_update(original: Function) -> Function:
    import mlx.core as mx

    from backend_cuda.ops import gated_delta

    @wraps(original)
    def gated_delta_update(
        q: Any, k: Any, v: Any, gamma: Any, beta: Any, initial_state: Any = None, mask: Any = None, stream: Any = None
    ) -> list[Any]:
        if stream is not None:
            return original(q, k, v, gamma, beta, initial_state, mask, stream)
        state = mx.zeros((len(q), *v.shape[2:], q.shape[3])) if initial_state is None else initial_state
        return list(gated_delta.gated_delta(q, k, v, gamma, beta, state.astype(mx.float32), mask))

    return gated_delta_update


def _launch_mpi(original: Function) -> Function:
    @wraps(original)
    def launch_mpi(parser: Any, hosts: Any, args: Any, command: Any) -> Any:
        args.env = [f"{backend.VARIABLE}={backend.active}", *args.env]
        return original(parser, hosts, args, command)

    return launch_mpi


def _start_rank(original: Function) -> Function:
    """ssh forwards no variables, and MLX deals out the GPUs only for NCCL. Later entries, the user's, win."""

    @wraps(original)
    def __init__(self: Any, rank: int, host: str, python: Any, cwd: Any, files: Any, env: Any, command: Any) -> None:
        ours = [f"{backend.VARIABLE}={backend.active}"]
        if backend.active == "cuda" and host == "127.0.0.1":
            count = len(probe.query_driver().gpus)
            visible = os.environ[_DEVICES].split(",") if _DEVICES in os.environ else range(count)
            ours.append(f"{_DEVICES}={visible[rank % count]}")
        original(self, rank, host, python, cwd, files, [*ours, *env], command)

    return __init__


PATCHES = [
    Patch("mlx.core", "quantized_matmul", replacement("backend_cuda.ops.matmul:quantized_matmul")),
    Patch("mlx.core", "gather_qmm", replacement("backend_cuda.ops.matmul:gather_qmm")),
    Patch("mlx.core", "qqmm", replacement("backend_cuda.ops.qqmm:qqmm")),
    Patch("mlx.core", "gather_qqmm", replacement("backend_cuda.ops.qqmm:gather_qqmm")),
    Patch("mlx.core", "dequantize", replacement("backend_cuda.ops.dequantize:dequantize")),
    Patch("mlx.core", "vmap", _vmap),
    Patch("mlx.core", "quantize", replacement("backend_cuda.ops.quantize:quantize")),
    Patch("mlx.core", "array.__getitem__", replacement("backend_cuda.ops.indexing:getitem")),
    Patch("mlx.core", "take_along_axis", replacement("backend_cuda.ops.indexing:take_along_axis")),
    Patch("mlx.core", "fast.rope", replacement("backend_cuda.ops.rope:rope")),
    Patch("mlx.core", "fast.scaled_dot_product_attention", replacement("backend_cuda.ops.attention:attention")),
    Patch("mlx.core", "fast.gated_delta_update", _gated_delta_update, optional=True),
    Patch("mlx.core", "compile", replacement("backend_cuda.compiler.pointwise:compile")),
    *(Patch("mlx.core", name, _exporting) for name in ("export_function", "exporter")),
    Patch("mlx.core", "import_function", _import_function),
    Patch("mlx.core", "conv1d", replacement("backend_cuda.ops.depthwise:conv1d")),
    *(Patch("mlx.core", f"array.__{name}__", _with_number_on_gpu) for name in ("mul", "rmul", "add", "radd")),
    Patch(_LAUNCHER, "RemoteProcess.__init__", _start_rank),
    Patch(_LAUNCHER, "launch_mpi", _launch_mpi),
]
