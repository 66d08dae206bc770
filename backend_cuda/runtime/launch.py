"""Launch a kernel as a lazy node of MLX's graph."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from ctypes import c_float
from dataclasses import dataclass
from functools import cache, cached_property, partial
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.runtime import jit, stock
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.mlx_jit import background
from backend_cuda.runtime.probe import Gpu

Shape = tuple[int, ...]
Launch = Callable[..., list[mx.array]]

MAX_KEPT = 1024
"""The most launches that are kept compiled. Later ones build their node at each call."""

C_TYPES = {
    mx.float32: "float",
    mx.float16: "f16",
    mx.bfloat16: "bf16",
    mx.bool_: "bool",
    mx.uint8: "u8",
    mx.uint16: "u16",
    mx.uint32: "u32",
    mx.uint64: "u64",
    mx.int8: "i8",
    mx.int16: "i16",
    mx.int32: "int",
    mx.int64: "i64",
}
"""The names that ``kernels/scalars.cuh`` gives to MLX's types."""


class _FixedShapes(threading.local):
    nodes = 0


fixed_shapes = _FixedShapes()
"""Counts the nodes that this thread has built which hold for one shape only."""


class _CompiledNodes:
    """The launches that have been passed through ``mx.compile``.

    They belong to the process, not to their kernels, since they must never be freed: other threads would keep a dead
    function's trace, and use it for the next one at that address.
    """

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Launch] = {}

    def get(self, key: Hashable, node: Launch) -> Launch:
        if key not in self._nodes and len(self._nodes) < MAX_KEPT:
            self._nodes.setdefault(key, stock.compile(node))
        return self._nodes.get(key, node)


_compiled_nodes = _CompiledNodes()


class _unlocked_cached_property(cached_property[jit.Image]):
    """Before Python 3.12, all instances share one lock, so that only one thread at a time could compile a kernel."""

    def __init__(self, func: Callable[[Any], jit.Image]) -> None:
        super().__init__(func)
        self.lock = nullcontext()


@dataclass(eq=False)
class Placeholder:
    """Stands for an array. A launch whose first input is one is only added to ``calls``."""

    shape: Shape
    dtype: mx.Dtype
    calls: list["KernelCall"]

    @cached_property
    def nbytes(self) -> int:
        return int(prod(self.shape) * self.dtype.size)


class KernelCall(NamedTuple):
    kernel: "Kernel"
    inputs: Sequence[Placeholder]
    outputs: Sequence[Placeholder]
    scalars: Sequence[int | float]
    blocks: Shape
    threads: int
    shared: int = 0
    stream: None = None


@dataclass(frozen=True)
class Kernel:
    """CUDA source for one GPU. It defines ``extern "C" __global__ void KERNEL(inputs..., outputs..., scalars...)``."""

    label: str
    source: str
    gpu: Gpu

    @_unlocked_cached_property
    def image(self) -> jit.Image:
        return jit.build(self.label, self.source, self.gpu.arch, ptx=self.gpu.ptx)

    @_unlocked_cached_property
    def _image_for_nodes(self) -> jit.Image:
        """A kernel that has yet to be compiled holds up its first launch, but not the building of the graph."""
        may_wait = background.compiler.is_on and "image" not in vars(self)
        entry = may_wait and jit.uncached_entry(self.label, self.source, self.gpu.arch, ptx=self.gpu.ptx)
        return background.compiler.start(entry, lambda: self.image) if entry else self.image

    def __call__(
        self,
        inputs: Sequence[mx.array],
        shapes: Sequence[Shape],
        dtypes: Sequence[mx.Dtype],
        scalars: Sequence[int | float] = (),
        **options: Any,
    ) -> list[mx.array]:
        """Return the outputs. ``options`` are those of :meth:`_node`."""
        if inputs and type(first := inputs[0]) is Placeholder:
            outputs = [Placeholder(*spec, first.calls) for spec in zip(shapes, dtypes, strict=True)]
            first.calls.append(KernelCall(self, inputs, outputs, scalars, **options))
            return outputs
        return self._launch(self._node(shapes, dtypes, scalars, **options), inputs)

    def bound(self, *arguments: Hashable, repeated: bool, **options: Hashable) -> Launch:
        """Fix all arguments but the inputs.

        MLX copies a kernel's image into each new node. So if the launch is ``repeated``, ``mx.compile`` keeps one node.
        """
        node, key = self._node(*arguments, **options), (self, arguments, *options.items())  # type: ignore[arg-type]
        return partial(self._launch, _compiled_nodes.get(key, node) if repeated else node)

    def _launch(self, node: Launch, inputs: Sequence[mx.array]) -> list[mx.array]:
        count("kernels", self.label)
        fixed_shapes.nodes += 1
        return node(inputs=inputs)

    def _node(
        self,
        shapes: Sequence[Shape],
        dtypes: Sequence[mx.Dtype],
        scalars: Sequence[int | float],
        *,
        blocks: Shape,
        threads: int,
        shared: int = 0,
        fill: float | None = None,
        contiguous: bool = True,
        stream: Stream = None,
    ) -> Launch:
        """Outputs start as ``fill`` if that is given.

        Inputs reach the kernel row-contiguous unless ``contiguous`` is false, and aligned only to their element size.
        """
        x, y, z = (*blocks, 1, 1)[:3]
        image = self._image_for_nodes
        return partial(  # It runs no Python, so no other thread can meet its trace half done.
            mx.fast.precompiled_cuda_kernel,
            name=image.entry,
            compiled_source=image.code,
            output_shapes=shapes,
            output_dtypes=dtypes,
            scalars=[c_float(x).value if type(x) is float else x for x in scalars],  # MLX will not round them.
            grid=(x * threads, y, z),
            threadgroup=(threads, 1, 1),
            shared_memory=shared,
            init_value=fill,
            ensure_row_contiguous=contiguous,
            stream=stream,
        )


@contextmanager
def compiling(kernels: Sequence[Kernel]) -> Iterator[None]:
    """Compile kernels side by side, or load them, while the body runs."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        images = pool.map(lambda kernel: kernel.image, dict.fromkeys(kernels))
        yield
        list(images)


def compile_all(kernels: Sequence[Kernel]) -> None:
    with compiling(kernels):
        pass


@cache
def kernel(name: str, gpu: Gpu, **parameters: object) -> Kernel:
    """Return ``kernels/<name>.cu``, preceded by ``parameters``: dtypes, flags, integers, or C++ text by ``str``."""

    def declare(key: str, value: object) -> str:
        if isinstance(value, mx.Dtype):
            return f"using {key} = {C_TYPES[value]};"
        return f"constexpr auto {key} = {str(value).lower()};" if isinstance(value, int) else f"#define {key} {value}"

    lines = ['#include "scalars.cuh"', *(declare(*each) for each in parameters.items()), f'#include "{name}.cu"']
    return Kernel(name.rpartition("/")[2], "\n".join(lines), gpu)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def grid(columns: int, rows: int) -> Shape:
    """Spread ``rows`` blocks over y and z, which hold only 65,535 each. Kernels skip the surplus."""
    layers = ceil_div(rows, 65535)
    return columns, ceil_div(rows, layers), layers
