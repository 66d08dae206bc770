"""Every kernel compiles for every supported GPU, and fits its shared memory. No GPU is needed."""

from dataclasses import replace

import mlx.core as mx
import pytest

from backend_cuda.ops import plan
from backend_cuda.ops.attention import CausalAttention, RowAttention
from backend_cuda.ops.formats import DENSE, Format
from backend_cuda.ops.gated_delta import DeltaScan
from backend_cuda.ops.gemm import Epilogue, Gemm
from backend_cuda.ops.layout import Layout, Selector
from backend_cuda.ops.product import Product
from backend_cuda.ops.thin import ThinProducts
from backend_cuda.runtime import jit
from backend_cuda.runtime.launch import kernel
from backend_cuda.runtime.probe import Gpu

pytest.importorskip("cupy_backends", reason="compiling needs CuPy")

SHARED_KB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99, 121: 99}
FATBIN = (0xBA55ED50).to_bytes(4, "little")
GPUS = [Gpu(arch, 40, 1024 * size) for arch, size in SHARED_KB.items()]
FORMATS = [Format("affine", group, bits, mx.bfloat16) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
FORMATS += [Format(*each, mx.uint8) for each in (("mxfp4", 32, 4), ("mxfp8", 32, 8), ("nvfp4", 16, 4))]
DTYPES = (mx.bfloat16, mx.float32, mx.float16)


def problems(format, dtype):
    out = dtype if format.mode != "affine" or dtype == format.scale_dtype else mx.float32
    yield plan.Problem(format, dtype, out, True, 1, 4096, 4096)
    yield plan.Problem(format, dtype, out, False, 2, 4096, 4096)
    yield plan.Problem(format, dtype, out, True, 1, 512, 2048, 16384, 64, gathered=True)
    for rows in (9, 17, 40, 200, 2048):
        yield plan.Problem(format, dtype, out, True, rows, 1024, 4096)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_every_kernel_compiles(gpu):
    turn = GPUS.index(gpu)
    format, dtype = FORMATS[(7 + 5 * turn) % len(FORMATS)], DTYPES[turn % 3]
    kernels = [
        kernel("gemm/split", gpu, X=dtype, PARTS=2, THREADS=256, PER_TOKEN=turn % 2, SUMMED=turn % 2 == 0),
        kernel("sum_tokens", gpu, T=mx.float32, WARPS=16, LENGTH_SLOT=1),
        kernel("gemm/route", gpu, MAX_THREADS=1024, LIMIT=64, STEP=32),
        kernel("empty", gpu),
        kernel("keep_likeliest", gpu, X=dtype, THREADS=1024),
        kernel("whisper/timestamp_rules", gpu, TOKEN=mx.int64, THREADS=1024),
        kernel("whisper/append_tokens", gpu, TOKEN=mx.int32, THREADS=256),
        kernel("integers", gpu, VALUES="int i0", NAMES="i0"),
        kernel("depthwise", gpu, X=dtype, TAPS=4, STEPS=16, THREADS=256),
        kernel("experts", gpu, STAGE=turn % 3),
        kernel("addresses", gpu, OTHERS=", u64"),
        kernel("rope", gpu, X=dtype, WIDTH=128, DIMS=64, TRADITIONAL=False, THREADS=256),
        kernel("rows", gpu, INDEX=mx.int32, BYTES=16, THREADS=256, STEPS=4),
        kernel("dequantize", gpu, FORMAT=format, OUT=dtype, THREADS=256, STEPS=4),
    ]
    types = dict.fromkeys(("Q", "K", "V", "G", "BETA", "STATE", "NEW_STATE"), dtype)
    delta = types | {"DK": 128, "PER_CHANNEL": turn % 2 == 0, "MASKED": True}
    kernels += [
        kernel("delta/gated_delta", gpu, **delta),
        kernel("delta/delta_gradient", gpu, **delta, THREADS=256, EACH=4),
    ]
    kernels.append(
        kernel("gated_mxfp8", gpu, X=dtype, ACTIVATION=turn % 3, THREADS=256, STEPS=2, RESULTS=str(1 + turn % 2))
    )
    kernels.append(kernel("scale_gradient", gpu, FORMAT=FORMATS[2 * turn], DOWN=dtype, ACROSS=mx.float32, TILE=128))
    half = mx.float16 if gpu.arch < 80 else mx.bfloat16
    attention = CausalAttention(half, 6, 2, 96, 64, 0.1, 4096, True, 1).bind(16, gpu)
    kernels += (replace(attention, mask_dtype=mx.bool_ if turn % 2 else None).kernels[0], attention.kernels[1])
    kernels += RowAttention(mx.float32, 2, 2, 32, 32, 0.1, False, 1).bind(16, 16, 1, gpu).kernels * (turn % 5 == 0)
    kernels += DeltaScan((mx.bfloat16,) * 6, 1, 2, 64, 64, turn % 2 == 0).bind(64, gpu).kernels
    kernels.append(ThinProducts(mx.bfloat16, half, 2048 if turn % 2 else 16, 2048, (0, 16), (16, 2)).kernel(gpu))
    packing = replace(format, scale_dtype=half) if format.mode == "affine" else format
    backward = plan.Problem(packing, half, half, False, 1, 2048, 512, 16384, 64, gathered=True)
    batched = plan.Problem(packing, half, half, True, 40, 4096, 128, 8, 8)
    for problem in [*list(problems(format, dtype))[:3], backward, *[batched] * gpu.hopper]:
        layout = Layout(problem, (), (), Selector((), 1), Selector((), 1))
        kernels.append(Product(layout, plan.choose(problem, gpu), gpu).kernel)
    if gpu.hopper:
        kernels.append(
            Gemm(packing, half, 2048, (512, 512), epilogue=Epilogue((), "return first;")).bind(16, gpu).kernel
        )
        kernels.append(Gemm(packing, half, 2048, (256, 1), may_split=True).bind(16, gpu).kernel)
        kernels.append(Gemm(Format("affine", 64, 4, half), mx.float32, 2048, (256,)).bind(16, gpu).kernel)
        kernels.append(Gemm(DENSE, dtype, 200, (256,), weight_dtype=dtype).bind(16, gpu).kernel)
    needs_sm_80 = {"chunked_delta"} if gpu.arch < 80 else set()
    needs_hopper = set() if gpu.hopper else {"gemm"}
    labels = {each.label for each in kernels} | needs_sm_80 | needs_hopper
    assert labels == {path.stem for path in jit.KERNELS.rglob("*.cu")}
    assert all(each.image.code.startswith(FATBIN) for each in kernels)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_every_plan_fits_shared_memory(gpu):
    for format in FORMATS:
        for problem in (each for dtype in DTYPES for each in problems(format, dtype)):
            chosen = plan.choose(problem, gpu)
            assert plan.shared_bytes(chosen, format) <= gpu.shared_bytes
            assert gpu.arch >= 80 or problem.x_dtype == mx.float16 or chosen.hi_lo_parts or not problem.transpose
