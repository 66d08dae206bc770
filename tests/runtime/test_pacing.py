"""When a prompt that runs op by op is submitted."""

import mlx.core as mx
import pytest

from backend_cuda.runtime import pacing
from backend_cuda.runtime.mlx_jit import background
from backend_cuda.runtime.tracing import is_computed


@pytest.mark.parametrize(
    ("tokens", "is_compiling", "is_submitted"),
    [(8, False, False), (256, False, True), (256, True, False), (2048, True, True)],
)
def test_only_a_short_prompt_waits_for_the_compiler(main_kernels, monkeypatch, tokens, is_compiling, is_submitted):
    monkeypatch.setattr(background.compiler, "is_busy", lambda: is_compiling)
    x = mx.arange(4) + 1
    with pacing.paced(tokens, tuple):
        pacing.reached(x)
    mx.synchronize()
    assert is_computed(x) == is_submitted
