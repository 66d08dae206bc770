"""Recordings replay within tolerance, and bugs do not."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta

import backend_cuda
from backend_cuda.cli import main
from backend_cuda.parity import cases, compare, models, recording

SHIPPED = recording.read(recording.SHIPPED)
FOLDER = os.environ.get("EDGE0_PARITY_DIR")
PRODUCTS = ("quantized_matmul", "gather_qmm")


def named(*words):
    found = [case for case in SHIPPED.cases if all(word in case.name for word in words)]
    assert found
    return found


def misses(cases):
    return {case.name: verdict for case in cases if not (verdict := compare.check(case)).passed}


def test_the_shipped_recording_is_small_complete_and_labelled():
    assert recording.SHIPPED.stat().st_size < 1e6
    assert SHIPPED.origin["device"] == "cpu"
    assert [case.name for case in SHIPPED.cases] == [case.name for case in (*cases.op_cases(), *models.tiny_cases())]
    covered = {(case.op, case.label.split()[0]) for case in SHIPPED.cases}
    assert covered >= {(op, format) for op in ("quantize", "dequantize", *PRODUCTS) for format in cases.FORMATS}


@pytest.mark.parametrize(
    "part",
    ["2bit", "3bit", "4bit", "5bit", "6bit", "8bit", "fp4", "fp8", "gated_delta", "llama", "qwen3_moe", "qwen3_5"],
)
def test_the_shipped_recording(backend, part):
    assert not misses(named(part))
    assert backend_cuda.stats()["kernels" if backend == "gpu" else "reference"]


@pytest.mark.parametrize("path", sorted(Path(FOLDER).glob("*.safetensors")) or [None] if FOLDER else [None], ids=str)
def test_recordings_in_a_folder(backend, path, monkeypatch):
    if not FOLDER:
        pytest.skip("EDGE0_PARITY_DIR names no folder of recordings")
    assert path, f"{FOLDER} holds no .safetensors file"
    monkeypatch.setenv("EDGE0_BACKEND", backend_cuda.stats()["backend"])
    assert main(["parity", "check", str(path)]) == 0


def _drop_a_column(op, x, w, **named):
    return op(x * (mx.arange(x.shape[-1]) != 7), w, **named)


def _swap_two_columns(op, x, w, **named):
    return op(x[..., mx.array([1, 0, *range(2, x.shape[-1])])], w, **named)


def _neighbouring_scale(op, x, w, scales, **named):
    return op(x, w, scales=mx.roll(scales, 1, -1), **named)


def _two_percent_too_large(op, x, w, **named):
    return op(x, w, **named) * 1.02


def _one_nan(op, x, w, **named):
    out = op(x, w, **named)
    return mx.where(mx.arange(out.size).reshape(out.shape) == out.size - 1, mx.array(mx.nan).astype(out.dtype), out)


def _wrong_dtype(op, x, w, **named):
    return op(x, w, **named).astype(mx.float16 if x.dtype == mx.float32 else mx.float32)


@pytest.mark.parametrize(
    "bug", [_drop_a_column, _swap_two_columns, _neighbouring_scale, _two_percent_too_large, _one_nan, _wrong_dtype]
)
def test_a_bug_misses_in_every_format_and_dtype(cpu, bug):
    chosen = named("M=33") + named("sorted")
    with pytest.MonkeyPatch.context() as patch:
        for name in PRODUCTS:
            patch.setattr(mx, name, partial(bug, getattr(mx, name)))
        assert list(misses(chosen)) == [case.name for case in chosen]


def _sum_in_half(op, x, w, **named):
    terms = x[..., None] * op(mx.eye(x.shape[-1], dtype=x.dtype), w, **named)
    return sum(terms[..., k, :] for k in range(x.shape[-1]))


def test_half_precision_sums_miss(cpu):
    chosen = [case for case in named("M=33") if case.outputs[0].dtype != "float32"]
    with mock.patch.object(mx, "quantized_matmul", partial(_sum_in_half, mx.quantized_matmul)):
        assert len(misses(chosen)) == len(chosen)


def test_float32_operands_cut_to_ten_bits_miss(cpu):
    chosen, op = named("quantized_matmul", "float32"), mx.quantized_matmul
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            mx, "quantized_matmul", lambda x, w, **named: op(x.astype(mx.float16).astype(x.dtype), w, **named)
        )
        assert len(misses(chosen)) == len(chosen)


def test_one_wrong_bit_of_packing_misses(cpu):
    for case in named("quantize 3bit-g32 bfloat16"):
        if case.op == "quantize":
            words = case.outputs[0].data.copy()
            words[1, 2] ^= 1
            assert misses([replace(case, outputs=[recording.Tensor.of(words), *case.outputs[1:]])])


def test_a_forgotten_state_misses_in_the_op_and_the_model(cpu):
    chosen, op = named("gated_delta") + named("qwen3_5"), gated_delta.gated_delta_ops
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            gated_delta, "gated_delta_ops", lambda q, k, v, g, beta, state, mask: op(q, k, v, g, beta, state * 0, mask)
        )
        assert len(misses(chosen)) == len(chosen)


def test_positions_stuck_at_zero_miss_in_every_model(cpu, monkeypatch):
    rope = mx.fast.rope
    monkeypatch.setattr(mx.fast, "rope", lambda *args, offset, **named: rope(*args, offset=0, **named))
    assert len(misses(named("model"))) == 4


def test_a_recorder_s_own_rounding_widens_the_tolerance_within_a_limit(cpu):
    [case] = named("quantized_matmul 4bit-g64 bfloat16, M=33")
    with mock.patch.object(mx, "quantized_matmul", partial(_sum_in_half, mx.quantized_matmul)):
        native = compare.record(case, sum_in_float32=False)
    assert compare.tolerance(case) < compare.check(native).error < compare.tolerance(native)
    assert compare.tolerance(replace(native, slack=1.0)) < 0.06
