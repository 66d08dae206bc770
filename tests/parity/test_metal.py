"""Real outputs of Metal, and Metal's quantizers restated in NumPy."""

import os
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from oracle import DTYPES, E2M1, E4M3, FORMATS, exact, rounded
from safetensors.numpy import load_file

from backend_cuda.runtime import versions

FOLDER = Path(os.environ.get("EDGE0_METAL_FIXTURES") or Path(__file__).parents[3] / "shared/metal")
PARTS = ("wq", "scales", "biases")


@pytest.fixture(params=[4, 8])
def metal(request):
    """The file tests/fixtures/quant_q4q8.safetensors of the project SceneWorks/mlx-gen."""
    path = FOLDER / "quant_q4q8.safetensors"
    if not path.exists():
        pytest.skip(f"needs {path.name} in the folder that EDGE0_METAL_FIXTURES names")
    return {key.removeprefix(f"q{request.param}."): v for key, v in load_file(path).items()} | {"bits": request.param}


def test_packing_equals_metal_s(backend, metal):
    for ours, part in zip(mx.quantize(mx.array(metal["w"]), 64, metal["bits"]), PARTS, strict=True):
        assert np.array(ours).tobytes() == metal[part].tobytes(), part


def test_dequantize_equals_metal_s(everywhere, metal):
    ours = np.array(mx.dequantize(*(mx.array(metal[part]) for part in PARTS), 64, metal["bits"]))
    # The CPU rounds the product before it adds the bias. Metal and the kernels round once.
    allowed = np.spacing(2 * np.abs(metal["biases"]).max()) if everywhere == "reference" else 0
    assert np.abs(ours - metal["deq"]).max() <= allowed


@pytest.mark.parametrize("rows", [1, 4])
def test_products_match_metal_s(everywhere, metal, rows):
    ours = mx.quantized_matmul(mx.array(metal["x"][:rows]), *(mx.array(metal[p]) for p in PARTS), bits=metal["bits"])
    assert np.abs(np.array(ours) - metal["qmm"][:rows]).max() <= 2e-5 * np.abs(metal["qmm"]).max()


def _round_away(x):
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, x)).astype(np.float32)


def _nearest_even(x, grid):
    """Return the codes in ``grid`` that are nearest to the magnitudes of ``x``."""
    middles = (grid[1:] + grid[:-1]) / 2
    below, above = (np.searchsorted(middles, np.abs(x), side) for side in ("left", "right"))
    return np.where(below % 2, above, below)


def as_metal_packs(w, mode, group, bits):
    """Return codes, scales and biases. Shared exponents round up."""
    w = w.astype(np.float32).reshape(-1, group)
    if mode == "affine":
        top, low, high = np.float32(2**bits - 1), w.min(1, keepdims=True), w.max(1, keepdims=True)
        high = high.clip(0) if versions.numbers(mx.__version__) < (0, 32, 5) else high  # As those do on Metal.
        edge = np.where(abs(low) > high, low, high)
        scale = np.maximum((high - low) / top, np.float32(1e-7)) * np.where(abs(low) > high, 1, -1).astype(np.float32)
        steps = _round_away(edge / scale)
        scale, bias = np.divide(edge, steps, out=scale, where=steps != 0), edge * (steps != 0)
        return _round_away((w - bias) / scale).clip(0, top), scale, bias
    grid = E2M1[:8] if bits == 4 else E4M3[:127]
    scale_grid = E4M3[:127] if mode == "nvfp4" else 2.0 ** np.arange(-127, 128)
    ideal = np.abs(w).max(1, keepdims=True) / np.float32(grid[-1])
    stored = _nearest_even(ideal, scale_grid) if mode == "nvfp4" else np.searchsorted(scale_grid, ideal)
    scale = scale_grid[stored].astype(np.float32)
    inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)
    return _nearest_even(w * inverse, grid) + np.signbit(w) * 2 ** (bits - 1), stored


def _unpack(words, bits):
    stream = np.unpackbits(np.array(words).view(np.uint8), bitorder="little").reshape(-1, bits)
    return np.packbits(stream, -1, "little").ravel()


def differences(w, format):
    """Count the codes, scales and biases of ``mx.quantize(w)`` that are not Metal's."""
    mode, group, bits = FORMATS[format]
    outputs = mx.quantize(w, group, bits, mode)
    mx.eval(outputs)
    codes, *rest = as_metal_packs(exact(w), mode, group, bits)
    rest = [exact(rounded(each, w.dtype)) for each in rest] if mode == "affine" else rest
    wrong = _unpack(outputs[0], bits).reshape(codes.shape) != codes
    if mode == "nvfp4":
        wrong &= rest[0] != 0  # Under a scale of zero, every code means zero.
    others = (exact(ours).ravel() != theirs.ravel() for ours, theirs in zip(outputs[1:], rest, strict=True))
    return [int(each.sum()) for each in (wrong, *others)]


def test_the_restated_quantizer_gives_metal_s_file(metal):
    codes, scales, biases = as_metal_packs(metal["w"], "affine", 64, metal["bits"])
    assert np.array_equal(codes.ravel(), _unpack(metal["wq"], metal["bits"]))
    assert np.array_equal(scales.ravel(), metal["scales"].ravel())
    assert np.array_equal(biases.ravel(), metal["biases"].ravel())


@pytest.mark.parametrize("format", FORMATS)
def test_the_restated_quantizer_agrees_with_the_cpu_where_their_rules_do(cpu, format):
    from backend_cuda.parity import cases

    [case] = [each for each in cases.op_cases() if each.name == f"quantize {format} float32"]
    assert not any(differences(mx.array(case.inputs["w"].data), format))


VIEWS = {
    "contiguous": lambda w: w,
    "one-row": lambda w: w[5:6, :128],
    "stack": lambda w: w.reshape(2, 64, 384),
    "transposed": lambda w: w.T,
    "stack-transposed": lambda w: w.reshape(3, 128, 128).swapaxes(1, 2),
    "stack-reversed-axes": lambda w: w.reshape(128, 3, 128).T,
    "sliced": lambda w: w[1::2, 1:257],
    "reversed": lambda w: w[::-1, ::-1],
    "broadcast": lambda w: mx.broadcast_to(w[5], (3, 384)),
    "unaligned": lambda w: w.flatten()[1 : 1 + 5 * 384].reshape(5, 384),
}


@pytest.mark.parametrize("view", VIEWS)
def test_quantize_on_the_gpu_is_metal_s(gpu, view):
    values = np.random.default_rng(0).normal(size=(128, 384))
    values[0], values[1], values[2], values[3] = 0, 0.37, -abs(values[2]), abs(values[3])
    found = {}
    for name, dtype in DTYPES.items():
        w = VIEWS[view](rounded(values, dtype))
        for format in FORMATS:
            try:
                found[format, name] = any(counts := differences(w, format)) and counts
            except RuntimeError as error:
                found[format, name] = str(error)
    wrong = [f"{format} {dtype}: {what}" for (format, dtype), what in found.items() if what]
    assert not wrong, "\n".join(["Wrong codes, scales and biases:", *wrong])
