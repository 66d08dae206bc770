"""Samplers that take their settings as data, against the packages' own."""

import importlib.util
import io
import re

import mlx.core as mx
import numpy as np
import pytest
from oracle import DTYPES, exact, rounded

import backend_cuda
from backend_cuda.ops.sampling import keep_likeliest

SAMPLERS = ["mlx_lm.sample_utils", "mlx_vlm.sample_utils", "mlx_audio.lm.sample_utils"]


def fresh(name):
    """Run a module's source again, so that it meets the ``mx.compile`` of the backend that is active now."""
    pytest.importorskip(name)
    spec = importlib.util.spec_from_file_location(name, importlib.import_module(name).__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def logprobs(shape, dtype, spread=3.0):
    logits = np.random.default_rng(0).normal(size=shape) * spread
    return rounded(logits - np.log(np.exp(logits).sum(-1, keepdims=True)), dtype)


def top_k(values, count):
    places = np.argsort(np.argsort(-values, axis=-1, kind="stable"), axis=-1)
    return np.where(places < count, values, -np.inf)


def top_p(values, share):
    rows = []
    for row in values.reshape(-1, values.shape[-1]):
        ordered = np.sort(row)[::-1]
        sums = np.cumsum(np.exp(ordered - ordered[0]))
        rows.append(np.where(row >= ordered[min(np.searchsorted(sums, share * sums[-1]), len(row) - 1)], row, -np.inf))
    return np.reshape(rows, values.shape)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_the_kernel_keeps_what_a_sort_would(main_kernels, dtype):
    for shape, spread in (((2, 1, 5), 1), ((1000,), 0), ((1, 151_936), 3), ((2, 9001), 0.05)):
        x = logprobs(shape, dtype, spread)
        values = exact(x)
        for count in {1, min(40, shape[-1] - 2), shape[-1] // 2, shape[-1] - 1}:
            np.testing.assert_array_equal(exact(keep_likeliest(x, count=count)), top_k(values, count))
        for share in (1e-12, 0.3, 0.95):
            kept = exact(keep_likeliest(x, share=share))
            assert (top_p(values, share * 0.99999) <= kept).all() and (kept <= top_p(values, share * 1.00001)).all()
    assert set(backend_cuda.stats()["kernels"]) == {"keep_likeliest"}


def test_raw_logits_masks_and_zeros(main_kernels):
    rows = [[200, 199, -np.inf, 150, 199], [-0.0, -1, 0, -np.inf, -np.inf], [-500, -501, -3.3e38, -500.5, -510]]
    x = rounded(np.transpose(rows), mx.float32).T
    for count in (1, 2, 4):
        np.testing.assert_array_equal(exact(keep_likeliest(x, count=count)), top_k(exact(x), count))
    for share in (0.3, 0.7):
        np.testing.assert_array_equal(exact(keep_likeliest(x, share=share)), top_p(exact(x), share))
    spoilt = mx.array([[np.nan, -1, -2], [-np.inf] * 3])
    np.testing.assert_array_equal(exact(keep_likeliest(spoilt, share=0.5)), exact(spoilt))
    np.testing.assert_array_equal(exact(keep_likeliest(spoilt, count=1)), [[-np.inf, -1, -np.inf], [-np.inf] * 3])


def draws(module, settings, x):
    mx.random.seed(3)
    return [module.make_sampler(**each)(x).tolist() for each in settings for _ in range(3)]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seed_draws_the_same_tokens(main_kernels, uncompiled, monkeypatch, name):
    settings = [
        {"temp": 0.7, "top_p": 0.9, "top_k": 20},
        {"temp": 1.5, "min_p": 0.1},
        {"temp": 1.3, "min_p": 0.2, "min_tokens_to_keep": 1 + (name != SAMPLERS[1]) * (mx.__version__ > "0.32.2")},
        {"temp": 1, "xtc_probability": 0.5, "xtc_threshold": 0.05, "xtc_special_tokens": [1]},
        *[{"temp": 0.8, "top_n_sigma": 2.0, "typical_p": 0.9}, {"temp": 2.0, "p_less": True}] * (name == SAMPLERS[1]),
    ]
    module, x = fresh(name), logprobs((4, 300), mx.float32)
    ours = draws(module, settings, x)
    assert backend_cuda.stats()["kernels"]["keep_likeliest"] >= 3
    monkeypatch.setattr("backend_cuda.runtime.backend.active", None)
    assert ours == draws(module, settings, x)


def fused_kernels(array):
    mx.export_to_dot(picture := io.StringIO(), array)
    return re.findall(r'label ="(Compiled\w+)"', picture.getvalue())


def test_no_setting_reaches_a_fused_kernel(cpu):
    """Only min-p and the draw are fused, and one trace of each serves every value."""
    module, x = fresh(SAMPLERS[0]), logprobs((1, 300), mx.float32)
    plain, traces = fused_kernels(module.make_sampler(1.0, min_p=0.5)(x)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.random, "categorical", traces.append)
        patch.setattr(mx.array, "max", traces.append)
        sampler = module.make_sampler(0.61, 0.87, 0.03, 1, 7, 0.4, 0.11)
        assert fused_kernels(sampler(x)) == plain and not traces


def test_a_step_that_samples_draws_as_it_would_uncompiled(cpu, uncompiled):
    def tokens(function):
        mx.random.seed(0)
        return [function(x).item() for _ in range(4)]

    sampler, x = fresh(SAMPLERS[0]).make_sampler(1.0), logprobs((1, 300), mx.float32, 1)
    assert tokens(sampler) == tokens(backend_cuda.compile_step(sampler))


def test_a_bad_setting_raises_as_ever(cpu):
    module, x = fresh(SAMPLERS[0]), logprobs((1, 30), mx.float32)
    for count in (0, 30, 2.0):
        with pytest.raises(ValueError, match="top_k"):
            module.apply_top_k(x, top_k=count)


@pytest.mark.parametrize("name", ["mlx_whisper.decoding", "mlx_audio.stt.models.whisper.decoding"])
def test_whisper_draws_the_same_tokens(gpu, monkeypatch, name):
    def tokens():
        mx.random.seed(1)
        return [module.categorical(x, temperature).tolist() for temperature in (0.4, 0.4, 0.8, 0.4)]

    module, x = fresh(name), logprobs((8, 300), mx.float32, 1)
    ours = tokens()
    monkeypatch.setattr("backend_cuda.runtime.backend.active", None)
    assert ours == tokens()
