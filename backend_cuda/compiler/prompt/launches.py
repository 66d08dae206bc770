"""A prompt's launches, and the kernels among them as they are fitted to a bucket of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.prompt.eager import Eager
from backend_cuda.compiler.prompt.row_kernel import RowKernel
from backend_cuda.compiler.prompt.tiled import TiledLaunch
from backend_cuda.ops.attention import CausalAttention, RowAttention
from backend_cuda.ops.gated_delta import DeltaScan
from backend_cuda.ops.gemm import BoundGemm, Gemm
from backend_cuda.ops.product import HiLoSplit
from backend_cuda.ops.sum_tokens import SumTokens
from backend_cuda.ops.thin import ThinProducts
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu

INTEGERS = 0
"""The slot of the array that holds the run-time integers. Every kernel takes it first."""


@dataclass(frozen=True)
class GemmLaunch:
    """It takes x, ``weights`` arrays, the epilogue's weights, and for experts the table of a ``RoutingLaunch``."""

    gemm: Gemm
    weights: int


@dataclass(frozen=True)
class RoutingLaunch:
    """It groups routes by expert, for this product and for any other like it with as many experts."""

    product: Gemm | TiledLaunch


_ProductOp = GemmLaunch | TiledLaunch | HiLoSplit | RoutingLaunch | ThinProducts
KernelOp = RowKernel | _ProductOp | CausalAttention | RowAttention | DeltaScan | SumTokens


class Launch(NamedTuple):
    """Arrays are named by slot, and each slot is written once. So a launch waits for the writers of its inputs."""

    op: KernelOp | Eager
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    uses_kv: bool = False
    """Whether it writes or reads a KV buffer, and so may not stay lazy."""
    ends_layer: bool = False
    """Whether it is a layer's attention or recurrence. Work is queued, paced and cut into chunks after these."""


class Bound(NamedTuple):
    kernels: Sequence[Kernel]
    run: Callable[[list[mx.array]], Sequence[mx.array]]


class Limits(NamedTuple):
    """The most that a bucket takes. Only the first may change a kernel's code."""

    all_tokens: int
    sequences: int
    tokens: int
    """Of one sequence."""


def bind(op: KernelOp, limits: Limits, gpu: Gpu) -> Bound:
    """Return the launch for a bucket. It compiles nothing yet."""
    max_tokens = limits.all_tokens
    if isinstance(op, RowKernel):
        kernel = op.kernel(max_tokens, gpu)
        return Bound([kernel], partial(op.launch, kernel, max_tokens, limits.sequences))
    if isinstance(op, ThinProducts):
        return Bound([op.kernel(gpu)], lambda arrays: op.launch(arrays, max_tokens, gpu))
    if isinstance(op, SumTokens):
        return Bound([op.kernel(gpu)], lambda arrays: op.launch(arrays, limits.sequences, gpu))
    if isinstance(op, RoutingLaunch):
        routing = op.product.bind(max_tokens, gpu).routing
        assert routing
        return Bound([routing.kernel], lambda arrays: routing(arrays[1], arrays[0]))
    if isinstance(op, GemmLaunch):
        gemm = op.gemm.bind(max_tokens, gpu)
        return Bound([gemm.kernel], partial(_multiply, gemm, op.weights))
    if isinstance(op, TiledLaunch):
        product = op.bind(max_tokens, gpu)
        return Bound([product.kernel], lambda arrays: product.launch([*arrays[1:], arrays[0]]))
    if isinstance(op, HiLoSplit):
        return Bound([op.kernel(gpu)], lambda arrays: op(arrays[1], arrays[0], max_tokens * op.per_token, gpu))
    if isinstance(op, CausalAttention):
        attention = op.bind(max_tokens, gpu)
        return Bound(attention.kernels, partial(_attend, attention, op.sinks))
    if isinstance(op, RowAttention):
        attention = op.bind(max_tokens, limits.tokens, limits.sequences, gpu)
        return Bound(attention.kernels, partial(_attend_rows, attention, op.sinks))
    scan = op.bind(max_tokens, gpu)
    return Bound(scan.kernels, partial(_scan, scan))


def _scan(scan: Callable[..., list[mx.array]], arrays: list[mx.array]) -> list[mx.array]:
    integers, *operands = arrays
    return scan(*operands, integers)


def _multiply(gemm: BoundGemm, count: int, arrays: list[mx.array]) -> list[mx.array]:
    integers, x, *others = arrays
    tables = [others.pop()] if gemm.routing else []
    return [gemm(x, others[:count], integers, tables, others[count:])]


def _attend(attention: Callable[..., mx.array], has_sinks: bool, arrays: list[mx.array]) -> list[mx.array]:
    integers, q, k, v, *after = arrays
    sinks = after.pop(0) if has_sinks else None
    return [attention(q, k, v, integers, sinks, after)]


def _attend_rows(attention: Callable[..., mx.array], has_sinks: bool, arrays: list[mx.array]) -> list[mx.array]:
    integers, q, k, v, *masks = arrays
    sinks = masks.pop(0) if has_sinks else None
    return [attention(q, k, v, integers, sinks, mask=next(iter(masks), None))]
