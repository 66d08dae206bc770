"""``mx.fast.metal_kernel``, with MLX's signature and errors."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.metal import strides
from backend_cuda.metal.program import TYPES, Program, Signature, build
from backend_cuda.runtime import device, launch
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Kernel, Shape, ceil_div
from backend_cuda.runtime.probe import Gpu

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_INT = range(-(2**31), 2**31)
_MAX_THREADS = 1024
_MAX_BLOCKS = 65535


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    compile_options: dict[str, str] | None = None,
) -> Callable[..., list[mx.array]]:
    """Return a function that runs Metal source. Every ``math_mode`` gets the results of ``"safe"``."""
    if not output_names:
        raise ValueError("[metal_kernel] Must specify at least one output.")
    for key, value in (compile_options or {}).items():
        if key != "math_mode":
            raise ValueError(f"[metal_kernel] Unknown compile option `{key}`.")
        if value not in ("safe", "relaxed", "fast"):
            raise ValueError("[metal_kernel] Expected math_mode to be 'safe', 'relaxed', or 'fast'.")
    for each in (*input_names, *output_names):
        _check_name(each)
    names = tuple(input_names), tuple(output_names)
    return partial(_run, Program(name, *names, source, header, ensure_row_contiguous, atomic_outputs))


def _run(
    program: Program,
    *,
    inputs: Sequence[Any],
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[mx.Dtype],
    grid: Shape,
    threadgroup: Shape,
    template: Sequence[tuple[str, Any]] | None = None,
    init_value: float | None = None,
    verbose: bool = False,
    stream: Stream = None,
) -> list[mx.array]:
    _check_size("inputs", inputs, len(program.input_names))
    _check_size("output_shapes", output_shapes, len(program.output_names))
    _check_size("output_dtypes", output_dtypes, len(program.output_names))
    gpu = device.target(stream)
    if not gpu and stream is None:  # As on a Mac, the default device does not matter.
        gpu = device.target(stream := mx.gpu)
    if not gpu:
        raise ValueError("[metal_kernel] Only supports the GPU.")
    if 0 in grid:
        return [
            mx.full(shape, mx.array(init_value or 0, dtype), stream=stream)  # MLX 0.32.2 promotes a plain number.
            for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
        ]

    kinds: list[Any] = []
    arrays, strided, scalars = [], [], []
    for name, value in zip(program.input_names, inputs, strict=True):
        if not isinstance(value, mx.array):
            if type(value) in (float, bool) or (type(value) is int and value in _INT):
                kinds.append(type(value))
                scalars.append(value)
                continue
            value = mx.array(value)
        kinds.append((value.dtype, value.ndim))
        arrays.append(value)
        if name in program.shaped:
            scalars += value.shape
        if name in program.strided and value.ndim:
            strided.append(value)
    if strided:
        arrays.append(strides.strides_of(strided, stream))

    typed: Any = tuple([(name, type(value), value) for name, value in template or ()])  # Or 1 and True would collide.
    kernel, blocks, threads, sizes = _plan(program, gpu, (*kinds,), (*output_dtypes,), typed, (*grid,), (*threadgroup,))
    if verbose:
        print(f"Generated source code for `{program.name}`:\n```\n{kernel.source}```")
    return kernel(
        arrays,
        output_shapes,  # type: ignore[arg-type]
        output_dtypes,
        [*scalars, *sizes],
        blocks=blocks,
        threads=threads,
        fill=init_value,
        contiguous=program.ensure_row_contiguous,
        stream=stream,
    )


@lru_cache(maxsize=4096)
def _plan(
    program: Program,
    gpu: Gpu,
    inputs: tuple[Any, ...],
    outputs: tuple[mx.Dtype, ...],
    template: tuple[tuple[str, type, Any], ...],
    grid: Shape,
    threadgroup: Shape,
) -> tuple[Kernel, Shape, int, Shape]:
    """Return the kernel, CUDA's grid and block size, and the grid and threadgroup that the kernel is told."""
    grid, threadgroup = tuple(map(int, grid)), tuple(map(int, threadgroup))
    _check_launch(grid, threadgroup)
    group = tuple(map(min, threadgroup, grid))
    blocks, threads = tuple(map(ceil_div, grid, group)), prod(group)
    folded = max(blocks[1:]) > _MAX_BLOCKS or (blocks[0] + 1) * threads not in _INT
    if folded and prod(blocks) > _MAX_BLOCKS**2:
        raise ValueError(f"[metal_kernel] The grid {grid} has more than {_MAX_BLOCKS**2} threadgroups.")
    signature = Signature(
        tuple(kind if isinstance(kind, type) else (_checked(kind[0]), kind[1]) for kind in inputs),
        tuple(map(_checked, outputs)),
        tuple(_template_argument(name, value) for name, _, value in template),
        # The bound limits registers. Up to 256 threads can have all there are.
        max(256, 1 << (threads - 1).bit_length()),
        folded,
    )
    return build(program, signature, gpu), launch.grid(1, prod(blocks)) if folded else blocks, threads, grid + group


def _template_argument(name: str, value: Any) -> tuple[str, str, str]:
    _check_name(name)
    if isinstance(value, mx.Dtype):
        return "typename", name, TYPES[_checked(value)]
    if isinstance(value, bool):
        return "bool", name, str(value).lower()
    if isinstance(value, int):
        return "int", name, str(int(value))
    raise ValueError("[metal_kernel] Invalid template argument. Must be `mlx.core.Dtype`, `int` or `bool`.")


def _checked(dtype: mx.Dtype) -> mx.Dtype:
    if dtype not in TYPES:
        raise ValueError(f"[metal_kernel] Metal has no type for {dtype}.")
    return dtype


def _check_name(name: str) -> None:
    if not _IDENTIFIER.fullmatch(name):
        raise ValueError(f"[metal_kernel] {name!r} cannot name an argument, because it is not an identifier.")


def _check_size(name: str, given: Sequence[Any], expected: int) -> None:
    if len(given) != expected:
        raise ValueError(f"[metal_kernel] Expected `{name}` to have size {expected} but got size {len(given)}.")


def _check_launch(grid: Shape, threadgroup: Shape) -> None:
    if len(grid) != 3 or len(threadgroup) != 3 or min(grid + threadgroup) < 1:
        raise ValueError(f"[metal_kernel] The grid {grid} and the threadgroup {threadgroup} need three positive sizes.")
    if (size := prod(threadgroup)) > _MAX_THREADS:
        raise ValueError(
            f"Thread group size ({size}) is greater than the maximum allowed threads per threadgroup ({_MAX_THREADS})."
        )
