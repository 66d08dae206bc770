"""Time the quantized products beside stock MLX, PyTorch (where installed) and the hardware's floor."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gpu_timer
import mlx.core as mx
import numpy as np

import backend_cuda
from backend_cuda.runtime import stock
from backend_cuda.synthetic.models import random_packed

ROTATED_BYTES = 200e6
"""Weights are rotated through this much memory, four times an H100's L2 cache."""


@dataclass(frozen=True)
class Case:
    n: int
    k: int
    rows: int
    experts: int = 1
    top: int = 1
    bits: int = 4
    mode: str = "affine"
    dtype: mx.Dtype = mx.bfloat16

    def __str__(self) -> str:
        routed = f"{self.experts} experts of " * (self.experts > 1) + f"{self.n}x{self.k}"
        format = f"{self.bits}-bit" if self.mode == "affine" else self.mode
        return f"{routed}, {self.rows} rows, {format}, {str(self.dtype).rpartition('.')[2]}"

    @property
    def packing(self) -> dict[str, Any]:
        return {"group_size": {"affine": 64, "nvfp4": 16}.get(self.mode, 32), "bits": self.bits, "mode": self.mode}

    @property
    def weight_bytes(self) -> float:
        """The bytes of the matrices that one call uses."""
        per_weight = self.bits / 8 + (4 if self.mode == "affine" else 1) / self.packing["group_size"]
        return min(self.experts, self.rows * self.top) * self.n * self.k * per_weight

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.top * self.n * self.k

    @property
    def calls(self) -> int:
        return int(np.clip(1e12 / self.operations, 4, 60))

    def operands(self) -> list[tuple[list[mx.array], dict[str, Any]]]:
        """Return each call's arguments, shaped as mlx-lm's layers shape them."""
        stack = (self.experts,) * (self.experts > 1)
        copies = min(int(ROTATED_BYTES / (self.weight_bytes * max(self.experts / self.rows / self.top, 1))) + 1, 60)
        scale_dtype = mx.float16 if self.dtype == mx.float16 else mx.bfloat16
        weights = [random_packed((*stack, self.n, self.k), **self.packing, dtype=scale_dtype) for _ in range(copies)]
        ordered = self.rows * self.top >= 64
        shape = (self.rows * self.top, 1) if ordered else (self.rows, 1, 1)
        x = mx.random.normal((*(shape if stack else [self.rows]), self.k)).astype(self.dtype)
        rng, calls = np.random.default_rng(0), []
        for i in range(self.calls):
            options = dict(self.packing)
            if stack:
                routes = rng.random((self.rows, self.experts)).argsort(-1)[:, : self.top].astype(np.uint32)
                on_host = mx.array(np.sort(routes, None) if ordered else routes)
                options |= {"rhs_indices": on_host + 0, "sorted_indices": ordered}
            calls.append(([x, *weights[i % copies]], options))
        mx.eval(calls)
        return calls


TARGETS = [
    *(Case(4096, 4096, rows) for rows in (1, 4, 16, 2048)),
    Case(151936, 2048, 1),
    *(Case(512, 2048, rows, 256, 8) for rows in (1, 2048)),
    Case(2880, 2880, 2048, 32, 4, mode="mxfp4"),
]
OTHERS = [
    *(Case(4096, 4096, rows) for rows in (32, 64, 128, 256, 512)),
    *(Case(4096, 4096, 1, bits=bits) for bits in (2, 3, 5, 6, 8)),
    *(Case(4096, 4096, 1, bits=bits, mode=mode) for bits, mode in ((4, "mxfp4"), (8, "mxfp8"), (4, "nvfp4"))),
    *(Case(4096, 4096, rows, dtype=dtype) for dtype in (mx.float16, mx.float32) for rows in (1, 16, 2048)),
    *(Case(512, 2048, rows, 256, 8, dtype=mx.float32) for rows in (1, 2048)),
    *(Case(512, 2048, 2048, 256, 8, bits) for bits in (3, 8)),
    *(Case(2048, 768, rows, 128, 8) for rows in (16, 128, 2048)),
    Case(576, 1536, 1),
    Case(8192, 28672, 1),
]


def ceilings() -> tuple[float, float]:
    """Return the measured bytes and bf16 operations per microsecond."""
    block, square = mx.random.normal((1 << 28,)), mx.random.normal((8192, 8192)).astype(mx.bfloat16)
    mx.eval(block, square)
    copy, product = gpu_timer.time_mlx([lambda: -block] * 3), gpu_timer.time_mlx([lambda: square @ square.T] * 3)
    return 2 * block.nbytes / copy, 2 * 8192**3 / product


def time_torch(case: Case) -> dict[str, float]:
    import torch

    def rotate(product: Callable[..., Any], make: Callable[[], tuple[Any, ...]], size: float) -> float:
        weights = [make() for _ in range(min(int(ROTATED_BYTES / size) + 1, case.calls))]
        return gpu_timer.time_torch([partial(product, x, *weights[i % len(weights)]) for i in range(case.calls)])

    def int4() -> tuple[Any, ...]:
        codes = torch.randint(0, 256, (case.n, case.k // 2), dtype=torch.uint8, device="cuda")
        return torch._convert_weight_to_int4pack(codes, 8), 64, normal(case.k // 64, case.n, 2)

    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    x = normal(case.rows, case.k)
    return {
        "torch int4": rotate(torch._weight_int4pack_mm, int4, case.weight_bytes),
        "torch bf16": rotate(torch.matmul, lambda: (normal(case.n, case.k).T,), 2 * case.n * case.k),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="add other sizes, formats and dtypes")
    parser.add_argument("--no-peers", action="store_true", help="skip stock MLX, which compiles for minutes")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    backend_cuda.activate()
    bandwidth, rate = ceilings()
    card = f"{mx.device_info()['device_name']}, MLX {mx.__version__}"
    print(f"{card}: {bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s. Microseconds per call:")
    results = {}
    for case in TARGETS + OTHERS * args.all:
        calls, op = case.operands(), "gather_qmm" if case.experts > 1 else "quantized_matmul"
        times = results[str(case)] = {"floor": max(case.weight_bytes / bandwidth, case.operations / rate)}
        compare = case in TARGETS and not args.no_peers
        for name, module in {"ours": mx, "stock": stock}.items():
            if name == "ours" or compare:
                times[name] = gpu_timer.time_mlx([partial(getattr(module, op), *each, **kw) for each, kw in calls])
        if compare and case.experts == 1 and find_spec("torch"):
            times |= time_torch(case)
        print(f"{case!s:56}", "  ".join(f"{name} {value:.1f}" for name, value in times.items()), flush=True)
    if args.json:
        args.json.write_text(json.dumps({"card": card, "microseconds": results}, indent=1))


if __name__ == "__main__":
    main()
