"""The generated kernel compiles for every supported GPU. No GPU is needed."""

import mlx.core as mx
import pytest
import tiny_models
from test_architectures import FATBIN, GPUS

from backend_cuda.runtime import compiler
from backend_cuda.step.chain.program import Program


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_a_step_compiles(cpu, gpu):
    turn = GPUS.index(gpu)
    model = tiny_models.build("qwen3_5_moe", (mx.float16, mx.bfloat16, mx.float32)[turn % 3], head_dim=64)
    outputs, *_ = tiny_models.traced_step(model, tiny_models.prefilled(model, 2), tiny_models.tokens(1, 1))
    assert compiler.build("step", Program(outputs, gpu).source, gpu.arch).code.startswith(FATBIN)
