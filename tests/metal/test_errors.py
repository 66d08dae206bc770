"""What cannot run says why, and where in the user's text. NVRTC needs no GPU for this."""

from unittest import mock

import mlx.core as mx
import pytest
from metal.harness import run

from backend_cuda.runtime import backend, device
from backend_cuda.runtime.jit import CompileError
from backend_cuda.runtime.probe import Gpu

OUT = {"out": ((1,), mx.float32)}


@pytest.fixture
def compiling(cpu):
    with (
        mock.patch.object(backend, "active", "cuda"),
        mock.patch.object(device, "target", lambda stream=None: Gpu(75, 1, 65536) if stream is None else None),
    ):
        yield


@pytest.mark.parametrize(
    ("header", "line", "where", "construct"),
    [
        ("", "texture2d<float> image;", "source, line 3", "`texture2d`"),
        ("", "float4x4 m;", "source, line 3", "`float4x4`"),
        ("\n#include <metal_tensor>", "", "header, line 2", "#include <metal_tensor>"),
        ('#include "scalars.cuh"', "", "header, line 1", '#include "scalars.cuh"'),
        ("#define SPACE threadgroup\n", "", "header, line 1", "`threadgroup`"),
        ("\n\n", "out[0] = pack_float_to_unorm4x8(float4(1));", "source, line 3", "pack_float_to_unorm4x8"),
        ("/* two\nlines */\nfloat f() { return nothing; }", "", "header, line 3", "nothing"),
        ("void f(device int*) {}\nvoid f(thread int* p) { *p = 1; }", "", "header, line 2", "already been defined"),
        ("", "out[0] = grid_origin.x;", "source, line 3", "grid_origin"),
        ("", "out[0] = as_type<half>(1.0);", "source, line 3", "as_type needs two types of one size"),
        ("", "out[0] = float2(1).xyz.x;", "source, line 3", "no such component"),
        ("", "simdgroup_matrix<float, 16, 16> m;", "source, line 3", "8 by 8"),
        ("", "half a, b; (out[0] ? a : 1.0) = 2;", "source, line 3", "lvalue"),
        ("", "threadgroup float big[13000]; big[int(out[0])] = 1; out[0] = big[7];", "source, line 3", "48 KB"),
    ],
)
def test_an_error_names_the_construct_and_quotes_its_line(compiling, header, line, where, construct):
    with pytest.raises(CompileError) as error:
        run(f"// A comment.\nout[1] = 1.0;\n{line}\n", {}, OUT, (1,), header=header)
    title, problem, quote = str(error.value).split("\n")[:3]
    assert title == "[metal_kernel] Cannot run `test` on CUDA."
    assert problem.startswith(where) and construct in problem
    assert quote.strip() == (line or header.strip().split("\n")[-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": []}, "`inputs` to have size 1 but got size 0"),
        ({"output_dtypes": []}, "`output_dtypes` to have size 1"),
        ({"output_dtypes": [mx.float64]}, "no type for"),
        ({"threadgroup": (64, 32, 1)}, r"Thread group size \(2048\)"),
        ({"threadgroup": (0, 1, 1)}, "three positive sizes"),
        ({"grid": (-1, 1, 1)}, "three positive sizes"),
        ({"grid": (2**20, 2**20, 1)}, "threadgroups"),
        ({"template": [("T", 1.5)]}, "Invalid template argument"),
        ({"template": [("T> int x; <", 1)]}, "not an identifier"),
        ({"stream": mx.cpu}, "Only supports the GPU"),
    ],
)
def test_bad_calls(compiling, change, message):
    call = {"inputs": [1], "output_shapes": [(1,)], "output_dtypes": [mx.int32], "grid": (1, 1, 1)}
    with pytest.raises(ValueError, match=message):
        mx.fast.metal_kernel("test", ["x"], ["out"], "")(**call | {"threadgroup": (1, 1, 1)} | change)


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [([], None, "at least one output"), (["a b"], None, "identifier"), (["out"], {"math_mode": "quick"}, "math_mode")],
)
def test_bad_definitions(compiling, outputs, options, message):
    with pytest.raises(ValueError, match=message):
        mx.fast.metal_kernel("test", [], outputs, "", compile_options=options)


def test_the_cpu_backend_keeps_stock_mlxs_error(cpu):
    with pytest.raises(RuntimeError, match="No Metal back-end"):
        run("out[0] = 1;", {}, OUT, (1,))
