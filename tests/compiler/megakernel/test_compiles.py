"""The generated kernel compiles for every supported GPU. No GPU is needed."""

import mlx.core as mx
import pytest
import tiny_models
from test_architectures import FATBIN, GPUS

from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.megakernel.assembly import Assembly
from backend_cuda.runtime import jit
from backend_cuda.synthetic.models import random_packed


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_a_step_compiles(cpu, gpu):
    turn = GPUS.index(gpu)
    model = tiny_models.build("qwen3_5_moe", (mx.float16, mx.bfloat16, mx.float32)[turn % 3], head_dim=64)
    outputs, *_ = tiny_models.traced_step(model, tiny_models.prefilled(model, 2), tiny_models.tokens(1, 1))
    assert jit.build("step", Assembly(outputs, gpu).source, gpu.arch).code.startswith(FATBIN)


@pytest.mark.parametrize("batch", [2, 4, 8])
def test_a_wide_product_fits_a_t4(cpu, batch):
    w, x = random_packed((14336, 4096), dtype=mx.float16), mx.zeros((batch, 4096), mx.float16)
    square = random_packed((4096, 4096), dtype=mx.float16)
    outputs = trace(lambda arrays, _: [mx.quantized_matmul(mx.quantized_matmul(arrays[0], *square), *w)], [x])
    assert Assembly(outputs, GPUS[0]).shared_bytes <= 64 * 1024
