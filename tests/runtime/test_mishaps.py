"""Forks, threads, sudden exits, lack of memory and bad numbers. What could crash runs in a process of its own."""

import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from oracle import exact
from processes import TESTS, python

import backend_cuda
from backend_cuda.engine import modules
from backend_cuda.runtime import last_error

GENERATING = """
import backend_cuda, mlx.core as mx, tiny_models
from mlx_lm.generate import generate_step

model = tiny_models.build("qwen3_moe")

def steps(seed=0, count=12):
    return generate_step(tiny_models.tokens(1, 5, seed)[0], model, max_tokens=count)

def generate(seed=0):
    return [token for token, _ in steps(seed)]
"""
on_gpu = pytest.mark.parametrize("backend", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture
def script(backend):
    """Run source that has a model to generate with. It must end well, and print no warning."""

    def run(source):
        process = python(GENERATING + dedent(source), cwd=TESTS, EDGE0_BACKEND=backend_cuda.stats()["backend"])
        assert not process.stderr
        return process.stdout

    return run


def test_a_spawned_child_generates_and_a_forked_one_is_told_why_it_cannot(script):
    source = f"""
        import multiprocessing, sys, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")

        def in_child(method, source):
            sys.stdout.flush()
            scope = globals() if method == "fork" else {{}}
            child = multiprocessing.get_context(method).Process(target=exec, args=[source, scope])
            child.start()
            child.join(120)
            child.kill()
            assert child.exitcode == 0

        print(generate())
        in_child("spawn", {GENERATING!r} + "print(generate())")
        in_child("fork", "print('no MLX here')")
        in_child("fork", "try: generate()\\nexcept RuntimeError as error: print(error)")
        print(generate())
        """
    before, spawned, bystander, forked, after = script(source).splitlines()
    assert before == spawned == after and bystander == "no MLX here"
    assert ("forked after MLX was imported" in forked and "spawn" in forked) or "initialization error" in forked


def test_threads_generate_with_one_model(script):
    script("""
        import os
        from concurrent.futures import ThreadPoolExecutor

        expected = list(map(generate, range(4)))
        for _ in range(3):  # A new thread is most at risk when MLX already has every buffer that it needs.
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(generate, [*range(4)] * 3)) == expected * 3
        assert backend_cuda.stats()["step"]["replays"] > 150
        os._exit(0)  # Stock MLX 0.32 can abort if Python exits just after threads that used mx.compile.
        """)


@pytest.mark.gpu
def test_short_programs_exit_cleanly():
    source = "import mlx.core as mx; print((mx.arange(3) * 2).tolist())"
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: python(source, EDGE0_BACKEND="cuda").stdout, range(8))) == {"[0, 2, 4]\n"}


def test_exit_with_work_in_flight(script):
    """What ``sys`` holds dies last, after Python has emptied the other modules."""
    source = """
        import sys
        unfinished = steps(count=-1)
        for _ in range(8):
            next(unfinished)
        cache = tiny_models.prefilled(model)
        for _ in range(200):
            mx.async_eval(model(tiny_models.tokens(1, 1), cache=cache))
        sys.survivors = list(sys.modules.values()), model, cache
        print(backend_cuda.stats()["step"]["replays"])
        """
    assert int(script(source)) >= 200


@on_gpu
def test_a_smaller_request_works_after_running_out_of_memory(script):
    """On the CPU, stock MLX crashes when an allocation fails."""
    source = """
        expected, interrupted = generate(), steps()
        tokens = [next(interrupted)[0] for _ in range(6)]
        packed = mx.quantize(mx.ones((1 << 19, 64)))
        try:
            mx.eval(mx.quantized_matmul(mx.ones((1 << 19, 64)), *packed))  # A terabyte.
        except (RuntimeError, MemoryError) as error:
            print(error)
        assert mx.allclose(mx.quantized_matmul(mx.ones((2, 64)), *packed), mx.array(64.0))
        assert tokens + [token for token, _ in interrupted] == generate() == expected
        """
    assert re.search("out of memory|Unable to allocate", script(source))


@on_gpu
@pytest.mark.parametrize("cached", [0, 1 << 30])
def test_generation_survives_running_out_of_memory_at_any_point(script, cached):
    """The process gets a small pool of its own, so the card stays free. Each attempt has a little more room."""
    source = f"""
        import ctypes, itertools, struct
        from cupy import cuda

        expected, driver, pool = generate(), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        mx.synchronize(), mx.clear_cache(), mx.set_cache_limit({cached})
        properties = struct.pack("4i2Q56x", 1, 0, 1, 0, 0, 32 << 20)  # Pinned, on device 0, and at most this size.
        assert not driver.cuMemPoolCreate(ctypes.byref(pool), properties) and not driver.cuDeviceSetMemPool(0, pool)
        ballast = []
        try:
            while len(ballast) < 1 << 16:
                ballast.append(cuda.runtime.mallocAsync(16 << 10, 0))
        except cuda.runtime.CUDARuntimeError:
            pass
        for failures in itertools.count():
            try:
                assert generate() == expected
                break
            except RuntimeError as error:
                assert "out of memory" in str(error), error
            mx.synchronize(), mx.clear_cache()
            cuda.runtime.freeAsync(ballast.pop(), 0), cuda.runtime.deviceSynchronize()
        print(failures)
        """
    assert int(script(source)) > 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_functions_are_found_in_mlx_s_library():
    name = "_ZNK3mlx4core5array9is_tracerEv"
    assert last_error.address_in_mlx(name) == ctypes.cast(ctypes.CDLL(mx.__file__)[name], ctypes.c_void_p).value
    assert bool(last_error.address_in_mlx("cudaGetLastError")) == mx.cuda.is_available()


def test_a_step_that_runs_out_of_memory_can_be_repeated(backend):
    model = tiny_models.build("qwen3_moe")

    def decode(failing=None):
        cache = tiny_models.prefilled(model)
        for i in range(6):
            if i == failing:
                [(_, program)] = modules.steps_of(model).programs.values()
                with mock.patch.object(program, "runner", side_effect=MemoryError), pytest.raises(MemoryError):
                    model(tiny_models.tokens(1, 1), cache=cache)
            yield exact(model(tiny_models.tokens(1, 1, i), cache=cache))

    np.testing.assert_allclose([*decode()], [*decode(failing=3)], atol=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_spoil_only_their_own_sequence(backend, value, monkeypatch):
    """They pass through attention and the choice of experts, both op by op and in compiled steps."""
    model, poison = tiny_models.build("qwen3_moe", tie_word_embeddings=False), 127
    model.model.embed_tokens.biases[poison] = value

    def decode(at=None):
        cache = tiny_models.prefilled(model, [2, 3])
        steps = (mx.array([[poison if i == at else i], [i]]) for i in range(6))
        return np.array([exact(model(tokens, cache=cache)) for tokens in steps])

    expected = decode()
    assert np.isfinite(expected).all()
    for switch in "01":
        monkeypatch.setenv("EDGE0_STEP", switch)
        logits = decode(at=3)
        assert np.isnan(logits[3:, 0]).all()
        logits[3:, 0] = expected[3:, 0]
        np.testing.assert_allclose(logits, expected, atol=1e-3)
    np.testing.assert_allclose(decode(), expected, atol=1e-3)
    assert backend_cuda.stats()["step"]["replays"] >= 12
