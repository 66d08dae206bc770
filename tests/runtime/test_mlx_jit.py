"""MLX's own kernels, compiled quickly."""

import ctypes
import json
import os
import signal
import subprocess
import threading
from ctypes import c_char_p, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from processes import TESTS, python

import backend_cuda
from backend_cuda.runtime import jit
from backend_cuda.runtime.mlx_jit import background, callbacks, slots, variants
from backend_cuda.runtime.mlx_jit import nvrtc as quick

SOURCE = """
#include <cuda/std/array>
#include "half.h"
namespace mlx::core::cu {
template <class T, class I, int NIDX, int IDX_NDIM, class LocT>
__global__ void gather(T* out, LocT size, unsigned slice_size, cuda::std::array<int, NIDX * IDX_NDIM> indices_shape) {
  LocT idx_elem = size / HALF;
  out[elem_to_loc_nd<IDX_NDIM>(idx_elem, indices_shape.data(), nullptr)] = BODY;
}
}
"""


def names(index_arrays=1, dtype="float"):
    sizes = ("int32_t", "int64_t")
    return [f"mlx::core::cu::gather<{dtype}, int, {index_arrays}, {n}, {size}>" for n in range(11) for size in sizes]


@pytest.mark.parametrize(
    ("arrays", "axes"), [(0, [10] * 11), (1, [10] * 11), (2, [5] * 6 + [10] * 5), (4, [2] * 3 + [8] * 6 + [9, 10])]
)
def test_a_variant_serves_all_whose_vectors_have_room_for_its_axes(arrays, axes):
    source, kernels = variants.merge(SOURCE, listed := names(arrays))
    assert list(kernels.values()) == [listed[2 * each + is_large] for each in axes for is_large in (0, 1)]
    assert "elem_to_loc_nd" not in source


@pytest.mark.parametrize(("source", "kernels"), [(SOURCE.replace("BODY", "IDX_NDIM"), names()), (SOURCE, names()[:4])])
def test_variants_stay_unless_all_is_as_expected(source, kernels):
    assert variants.merge(source, kernels) == (source, {name: name for name in kernels})


@pytest.mark.parametrize("kernels", [names(dtype="complex64_t"), ["mine"], ["mlx::core::cu::mine_strided<1>"]])
def test_other_kernels_are_left_alone(kernels):
    assert variants.merge(SOURCE, kernels) is None


def compile_as_mlx_does(source, headers):
    """Return the cubin and the kernels' mangled names."""
    jit.build("nothing", 'extern "C" __global__ void KERNEL() {}', 90)
    path = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnvrtc.so" in line)
    nvrtc, program, size, lowered = quick.functions(ctypes.CDLL(path)), c_void_p(), c_size_t(), c_char_p()

    def call(name, *arguments):
        arguments = [(c_char_p * len(each))(*each) if type(each) is list else each for each in arguments]
        assert nvrtc[f"nvrtc{name}"](*arguments) == 0

    backend_cuda.reset_stats()
    call("CreateProgram", program, source.encode(), b"a.cu", len(headers), list(headers.values()), list(headers))
    for name in names():
        call("AddNameExpression", program, name.encode())
    call("CompileProgram", program, 2, [b"-default-device", b"--gpu-architecture=sm_90a"])
    mangled = [call("GetLoweredName", program, name.encode(), lowered) or lowered.value for name in names()]
    call("GetCUBINSize", program, size)
    call("GetCUBIN", program, code := ctypes.create_string_buffer(size.value))
    call("DestroyProgram", program)
    return code.raw, mangled


def test_what_our_headers_cannot_compile_goes_to_nvrtc_as_it_is(monkeypatch):
    """The real headers come with MLX's CUDA build, so these stand for them and for the half types."""
    headers = {
        b"half.h": b"#define HALF 2",
        b"cuda/std/array": b"""
            using int32_t = int; using int64_t = long long;
            namespace cuda::std { template <class T, int N> struct array {
              T at[N + 1];
              T* data() { return at; }
              T operator[](int i) const { return at[i]; }
            }; }
            constexpr int only_here = 1;
            template <int N> int elem_to_loc_nd(int, const int*, const long long*) { return N; }
        """,
    }
    small = {b"cuda/std/array": headers[b"cuda/std/array"].replace(b"only_here", b"other")}
    small[b"cuda/std/array"] += jit.expand('#include "mlx/axes.cuh"').encode()
    monkeypatch.setattr(quick, "_small_headers", lambda: small)
    for body, way, distinct in (("1", "quick", 2), ("only_here", "stock", 22)):
        code, mangled = compile_as_mlx_does(SOURCE.replace("BODY", body), headers)
        assert backend_cuda.stats()["mlx_jit"] == {way: 1} and len(set(mangled)) == distinct
        assert code.startswith(b"\x7fELF") and all(name in code for name in mangled)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """``twice`` and ``load`` call through slots, as MLX does. ``offset`` reads a shape that rubbish follows."""
    source = jit.expand('#include "mlx/axes.cuh"').replace('_Pragma("unroll 1")', "")
    source += """
    #include <signal.h>
    #include <stdlib.h>
    #include <string.h>
    int result;
    extern "C" int cuModuleLoadDataEx(char* module, const char* image, unsigned, void*, void*) {
      return strcpy(module, image), 0;
    }
    extern "C" int load(char* module, const char* image) { return cuModuleLoadDataEx(module, image, 0, 0, 0); }
    extern "C" int twice(int interrupt) { if (interrupt) raise(SIGINT); return result = abs(-20) + abs(-1); }
    extern "C" int index_axes(int size, const int (&shapes)[30]) { return count_index_axes<2>(shapes, 7 * size, 7); }
    extern "C" int offset(int size, int element, const int (&shape)[10], const long long* strides) {
      return locate(count_axes(shape, size), element, shape, strides);
    }
    """
    path = tmp_path_factory.mktemp("library") / "library.so"
    flags = ["-shared", "-fPIC", "-fno-builtin", "-Wl,-z,lazy", "-w", "-x", "c++", "-", "-o", path]
    subprocess.run(["g++", *flags], input=source, text=True, check=True)
    return ctypes.CDLL(str(path))


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 3, 1, 1), (2, 1, 3, 2), (2,) * 10])
def test_the_number_of_axes_is_found_from_the_size(library, shape):
    strides, rubbish = [3, -7, 0, 11, 1, 5, 9, 2, 4, 6][: len(shape)], [-99] * (10 - len(shape))
    arrays = (ctypes.c_int * 10)(*shape, *rubbish), (ctypes.c_int64 * 10)(*strides, *rubbish)
    expected = [int(np.dot(place, strides)) for place in np.ndindex(shape)]
    assert [library.offset(len(expected), i, *arrays) for i in range(len(expected))] == expected
    assert library.index_axes(len(expected), (ctypes.c_int * 30)(*shape, *shape, 1, 1, 9)) == len(shape) * (
        len(expected) > 1
    )


def test_a_redirected_call_survives_an_interrupt_and_an_error(library, capsys):
    [slot], seen = slots.find(library, {"abs"}).values(), []
    ours = callbacks.Server(failure=7).callback(lambda x: seen.append(x) or 100 // (x + 1), [ctypes.c_int])
    original, slot.value = slot.value, ctypes.cast(ours, c_void_p).value
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            library.twice(1)
            seen.append("a call lets Python look at its signals")
    finally:
        slot.value = original
        signal.signal(signal.SIGINT, handler)
    assert seen[:2] == [-20, -1] and ctypes.c_int.in_dll(library, "result").value == -6 + 7
    assert "ZeroDivisionError" in capsys.readouterr().err and library.twice(0) == 21


def test_kernels_compile_side_by_side_and_a_load_waits_for_its_own(library, monkeypatch, capsys):
    def redirection(names, functions):
        return slots.Redirection(slots.find(library, names), functions(library))

    def build(name):
        both_started.wait(60)
        return jit.Image(name, b"code of " + name.encode())

    def loaded(image):
        return library.load(module := ctypes.create_string_buffer(64), image) or module.value

    monkeypatch.setattr(slots, "of_mlx", redirection)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    compiler, both_started = background.Compiler(), threading.Barrier(2)
    tickets = [compiler.start(name, partial(build, name)).code for name in "ab"]
    assert [loaded(each) for each in (*tickets, b"an image")] == [b"code of a", b"code of b", b"an image"]
    assert loaded(compiler.start("bad", lambda: jit.build("bad", "nonsense", 75)).code) == 200
    assert "nonsense" in capsys.readouterr().err
    with pytest.raises(jit.CompileError):
        compiler.finish()


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["fused", "gathers", "scatters"])
def test_quick_kernels_agree_with_the_cpu(tmp_path, part):
    source = f"import mlx_jit_cases; mlx_jit_cases.check(mlx_jit_cases.{part})"
    counts = json.loads(python(source, cwd=TESTS, EDGE0_BACKEND="cuda", MLX_PTX_CACHE_DIR=tmp_path).stdout)
    assert counts["quick"] >= 5 and "stock" not in counts
