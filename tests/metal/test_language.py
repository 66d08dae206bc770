"""Metal's language and library, against NumPy."""

import math
from itertools import product

import mlx.core as mx
import numpy as np
import pytest
from metal.harness import run, runs_kernels
from oracle import exact, normal, rounded

pytestmark = runs_kernels


def evaluate(expressions, inputs, threads, setup="", header="", **options):
    """Return each expression's value on each thread ``i``."""
    lines = [f"out[{n * threads} + i] = float({each});" for n, each in enumerate(expressions)]
    source = "\n".join(["uint i = thread_position_in_grid.x;", setup, *lines])
    outputs = {"out": ((len(lines), threads), mx.float32)}
    return np.array(run(source, inputs, outputs, (threads,), header=header, **options)[0])


def check(cases, *arguments, tolerance=0, **options):
    for (expression, expected), got in zip(cases.items(), evaluate(cases, *arguments, **options), strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=expression)


@pytest.mark.parametrize(("grid", "group"), [((37, 7, 5), (16, 3, 2)), ((3, 2, 200), (8, 1, 100))])
def test_attributes_in_threadgroups_that_the_grid_cuts_short(grid, group):
    vectors = (
        "thread_position_in_threadgroup threadgroup_position_in_grid threads_per_threadgroup "
        "dispatch_threads_per_threadgroup threadgroups_per_grid threads_per_grid"
    )
    scalars = (
        "thread_index_in_threadgroup thread_index_in_simdgroup simdgroup_index_in_threadgroup "
        "simdgroups_per_threadgroup dispatch_simdgroups_per_threadgroup thread_index_in_quadgroup "
        "quadgroup_index_in_threadgroup threads_per_simdgroup simd_sum(1) total"
    )
    values = [f"{name}.{axis}" for name in vectors.split() for axis in "xyz"] + scalars.split()
    source = f"""
        threadgroup uint seen[1024];
        seen[thread_index_in_threadgroup] = 1;
        threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        uint3 size = threads_per_threadgroup, p = thread_position_in_grid;
        uint total = 0;
        for (uint i = 0; i < size.x * size.y * size.z; i++) total += seen[i];
        out += ((p.x * threads_per_grid.y + p.y) * threads_per_grid.z + p.z) * {len(values)};
        {"".join(f"*out++ = {each};" for each in values)}
    """
    got = np.array(run(source, {}, {"out": ((*grid, len(values)), mx.int32)}, grid, group)[0])
    asked = np.minimum(group, grid)
    for position in product(*map(range, grid)):
        number, local = np.divmod(position, asked)
        size = np.minimum(asked, grid - number * asked)
        i, total = local[0] + size[0] * (local[1] + size[1] * local[2]), size.prod()
        expected = [*local, *number, *size, *asked, *-(-np.array(grid) // asked), *grid, i, i % 32, i // 32]
        expected += [-(-total // 32), -(-asked.prod() // 32), i % 4, i // 4, 32, min(32, total - i // 32 * 32), total]
        assert got[position].tolist() == expected


@pytest.mark.parametrize("grid", [(3, 70001, 1), (1, 1, 66001)])
def test_grids_beyond_cudas_limits(grid):
    source = """
        uint3 p = thread_position_in_grid;
        uint i = (p.x * threads_per_grid.y + p.y) * threads_per_grid.z + p.z;
        out[i] += i;
    """
    (out,) = run(source, {}, {"out": ((math.prod(grid),), mx.int32)}, grid, (2, 1, 1), init_value=5)
    np.testing.assert_array_equal(out, 5 + np.arange(math.prod(grid)))


@pytest.mark.parametrize("threads", [64, 52])
def test_simd_functions(threads):
    x = np.random.default_rng(0).integers(1, 100, threads).astype(np.int32)
    i = np.arange(threads)
    lane, first, padded = i % 32, i // 32 * 32, np.pad(x, (0, 64 - threads))

    def each(function, width=32, values=x):
        groups = np.split(values, range(width, threads, width))
        return np.concatenate([np.broadcast_to(function(group), group.shape) for group in groups])

    def read(lanes):
        return padded[first + np.where((lanes >= 0) & (lanes < 32), lanes, lane)]

    cases = {
        "simd_sum(v)": each(np.sum),
        "metal::simd_max(float(v))": each(np.max),
        "simd_min(half(v))": each(np.min),
        "simd_sum(bfloat(v))": exact(rounded(each(np.sum), mx.bfloat16)),
        "simd_sum(float2(v, 1)).y": each(len),
        "simd_sum(long(v) << 32) >> 32": each(np.sum),
        "simd_product(v % 2 + 1.0)": each(np.prod, values=x % 2 + 1.0),
        "simd_xor(v)": each(np.bitwise_xor.reduce),
        "simd_or(uchar(v & 9))": each(np.bitwise_or.reduce, values=x & 9),
        "simd_prefix_inclusive_sum(v)": each(np.cumsum),
        "simd_prefix_exclusive_sum(v)": each(np.cumsum) - x,
        "simd_prefix_exclusive_product(2.0f)": 2.0**lane,
        "simd_shuffle(v, 31 - i % 32)": read(31 - lane),
        "simd_shuffle_xor(half(v), 5)": read(lane ^ 5),
        "simd_shuffle_up(v, 3)": read(lane - 3),
        "simd_shuffle_down(int3(0, 0, v), 3).z": read(lane + 3),
        "simd_shuffle_rotate_up(v, 3)": read((lane - 3) % 32),
        "simd_shuffle_and_fill_up(v, -v, 1, 4)": np.where(i % 4, read(lane - 1), -read(lane + 3)),
        "simd_broadcast(v, 7)": read(7 + 0 * lane),
        "simd_broadcast_first(v)": x[first],
        "simd_is_first()": lane == 0,
        "simd_all(v > 0) + 2 * simd_any(i == 40)": 1 + 2 * (i >= 32),
        "popcount(simd_vote::vote_t(simd_ballot(v > 50)))": each(np.sum, values=x > 50),
        "quad_sum(v)": each(np.sum, 4),
        "quad_prefix_exclusive_sum(v)": each(np.cumsum, 4) - x,
        "quad_shuffle_xor(v, 1)": x[i ^ 1],
    }
    check(cases, {"x": x}, threads, "int v = x[i];")


def test_simd_functions_see_only_the_active_lanes():
    header = """
        #define COUNT() simd_sum(1)
        template <int BY> inline int scaled() { return BY * simd_sum(1); }
        struct Counter { int count(bool skip) const thread { if (skip) return 0; return simd_sum(1); } };
    """
    setup = """
        int a, b, c = 0, d = 0, e = 0, f, g = 0;
        if (i % 3 == 0) a = simd_sum(1); else a = -simd_sum(1);
        if (i < 5) b = scaled<1>(); else b = scaled<1>() + 100;
        for (uint n = 0; n < i % 4; n++) c += simd_sum(1);
        for (uint n = 0; n < 4; n++) {
            if (i % 4 != n) continue;
            d += COUNT();
        }
        uint n = 0;
        while (true) { if (n++ == i / 8) break; if (i % 2) e += Counter().count(i % 4 == 3); }
        if (i < 9)
            f = COUNT();
        else
            f = COUNT();
        n = 0;
        do if (i % 2 == n) g = simd_sum(1); while (++n < 2);
        threadgroup int shared[32];
        if (i < 2) shared[i] = simd_sum(7);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (i >= 30) { for (int k = 0; k < 11; k++) out[k * 32 + i] = -1; return; }
    """
    i = np.arange(32)
    cases = {
        "a": np.where(i % 3, -21, 11),
        "b": np.where(i < 5, 5, 127),
        "c": np.array([0, 24, 40, 48])[i % 4],
        "d": 8,
        "e": np.array([0, 6, 10, 12])[i // 8] * (i % 4 == 1),
        "f": np.where(i < 9, 9, 23),
        "g": 16,
        "shared[1]": 14,
        "simd_sum(1)": 30,
        "simd_sum(i < 4 ? simd_max(i) : 0)": 12,
        "i % 2 ? simd_prefix_exclusive_sum(1) : simd_broadcast_first(i + 5)": np.where(i % 2, i // 2, 5),
    }
    check({key: np.where(i < 30, value, -1) for key, value in cases.items()}, {}, 32, setup, header)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_half_precision_rounds_after_each_operation(dtype):
    x, y = normal((32,), dtype, 1), normal((32,), dtype, 2)
    a, b, i = exact(x), exact(y), np.arange(32)
    constants = np.array([0.1, -6.1e-5, 3e-7, 65519, 65520, 1e-9, 1.00048828125, 1.01171875], np.float32)

    def r(values):
        return exact(rounded(values, dtype))

    cases = {
        "a * b + a": r(r(a * b) + a),
        "a / 3": r(a / 3),
        "a * 0.1": a.astype(np.float32) * np.float32(0.1),
        "1 / a": r(1 / a),
        "sum": r(r(a + b) * 3),
        "-abs(a)": -abs(a),
        "max(a, b)": np.maximum(a, b),
        "sqrt(abs(a))": r(np.sqrt(abs(a))),
        "(a < b) + 2 * (a >= 0)": (a < b) + 2 * (a >= 0),
        "int(a * 4)": np.trunc(a * 4),
        "i % 2 ? a : 0.3f": np.where(i % 2, a, np.float32(0.3)),
        "(i % 2 ? a : 1) * b": r(np.where(i % 2, a, 1) * b),
        "i < 5 ? 2 : i < 9 ? a : b": np.where(i < 5, 2, np.where(i < 9, a, b)),
        "same_type(i < 5 ? a : b, a)": np.where(i < 5, a, b),
        "OR_ZERO(i < 5, a)": np.where(i < 5, a, 0),
        "as_type<T>(ushort(as_type<ushort>(a) ^ 0x8000))": -a,
        "table<T>[i % 8]": r(constants)[i % 8],
        "Limits<T>::finite_max": mx.finfo(dtype).max,
        "Limits<T>::min": -np.inf,
        "sizeof(1.0) + 10 * sizeof(1e3h) + 100 * sizeof(.5bf * 2)": 224,
        "dot(vec<T, 2>(a, b), vec<T, 2>(1, 2))": r(a + 2 * b),
    }
    header = f"""
        #define OR_ZERO(test, value) (test) ? value : 0
        template <class T> constexpr constant T table[] = {{{", ".join(f"{each:.12e}" for each in constants)}}};
        template <class T> T same_type(T first, T) {{ return first; }}
    """
    setup = "T a = x[i], b = y[i], sum = 0; sum += a; sum += b; sum *= 3;"
    check(cases, {"x": x, "y": y}, 32, setup, header, template=[("T", dtype)])


def test_maths():
    x = np.random.default_rng(0).uniform(0.05, 0.95, 32).astype(np.float32)
    n = np.random.default_rng(1).integers(1, 2**20, 32).astype(np.uint32)
    names = "sin cos tan sinh cosh tanh exp exp2 log log2 log10 log1p sqrt".split()  # noqa: SIM905
    cases = {f"{space}{name}(v)": getattr(np, name)(x) for name in names for space in ("", "metal::fast::")}
    cases |= {
        f"precise::{name}(v * 9 - 4)": getattr(np, name)(x * 9 - 4) for name in ("floor", "ceil", "trunc", "rint")
    }
    cases |= {
        "acos(v) + 2 * asin(v) + atan2(v, 2.0)": np.arccos(x) + 2 * np.arcsin(x) + np.arctan2(x, 2),
        "rsqrt(v) + exp10(v) + pow(v, 3) + powr(v, v)": x**-0.5 + 10**x + x**3 + x**x,
        "sinpi(v) + cospi(v) * M_PI_F": np.sin(np.pi * x) + np.cos(np.pi * x) * np.pi,
        "round(2.5) + 10 * rint(2.5)": 23,
        "fract(-v) + fmod(7.5, 2.0)": 2.5 - x,
        "clamp(v, 0.3, 0.6) + saturate(v * 2)": x.clip(0.3, 0.6) + (x * 2).clip(0, 1),
        "mix(1.0, 3.0, v) + step(0.5, v) + smoothstep(0.0, 1.0, v)": 1 + 2 * x + (x >= 0.5) + x * x * (3 - 2 * x),
        "sign(v - 0.5) + copysign(2.0, -v)": np.sign(x - 0.5) - 2,
        "max(NAN, v) + min(v, NAN)": 2 * x,
        "isnan(NAN) + 2 * isinf(-INFINITY) + 4 * isfinite(v) + 8 * signbit(-0.0)": 15,
        "ldexp(v, 3) + fma(v, v, v)": 9 * x + x * x,
        "select(1, 2, v > 0.5) + median3(1, 9, 5) + abs(-3)": 9 + (x > 0.5),
        "popcount(m) + 100 * clz(m)": [bin(each).count("1") + 100 * (32 - int(each).bit_length()) for each in n],
        "ctz(8u) + 100 * ctz(0u) + 10000 * clz(uchar(1))": 73203,
        "extract_bits(m, 3, 5)": n >> 3 & 31,
        "extract_bits(0xf0, 4, 4) + insert_bits(0xffu, 2u, 4, 4)": 46,
        "rotate(0x80000001u, 1u) + reverse_bits(uchar(1)) + mulhi(0x80000000u, 6u) + absdiff(3u, 5u)": 136,
        "char(200) + (numeric_limits<int>::min() == INT_MIN) + numeric_limits<ushort>::max()": 65480,
    }
    check(cases, {"x": x, "n": n}, 32, "float v = x[i]; uint m = n[i];", tolerance=1e-5)


def test_vectors_and_address_spaces():
    x = np.random.default_rng(0).integers(-9, 9, (32, 4)).astype(np.float32)
    header = """
        #include <metal_stdlib>
        using namespace metal;
        constant int ROWS = 32;
        constant const float weights[4] = {1, 2, 3, 4.};
        constant float4 ramp = float4(1, 2, 3, 4);
        struct Pair { float rgb; /* A field, not a swizzle. */ threadgroup float* at; };
        typedef threadgroup float* Shared;
        template <class T> T first(const device T* at) { return *at; }
        template <class T> T first(const threadgroup T* at) { return *at; }
        inline float second(const threadgroup float row[4], thread float& also, constant float* w) {
            also = w[1];
            return row[1];
        }
    """
    setup = """
        threadgroup float tile[ROWS][4], last;  // threadgroup float unused[1 << 20];
        float4 v = reinterpret_cast<const device float4*>(x)[i], w = v;
        *(threadgroup float4*)tile[i] = v;
        if (i == ROWS - 1) last = v.w;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        threadgroup float* other = tile[ROWS - 1 - i];
        threadgroup float (*rows)[4] = tile;
        Pair pair = {2.0, other};
        float also, total = 0;
        #pragma clang loop unroll(full)
        for (int k = 0; k < KERNEL; k++) total += v[k] * weights[k];
        w.zx = v.xy; w.yw += 1; w[3] *= 2;
        float3 p = *(const device packed_float3*)(x + 1 + i);
    """
    a, b, c, d = x.T
    cases = {
        "total + dot(v, ramp)": 2 * x @ [1, 2, 3, 4],
        "second(other, also, weights) + last + rows[0][0]": b[::-1] + d[-1] + a[0],
        "also + pair.rgb + pair.at[2]": 4 + c[::-1],
        "dot(w, float4(1, 100, 1e4, 0)) + w.a": b + 100 * (b + 1) + 1e4 * a + 2 * (d + 1),
        "(2 * v.wzy - 1).x": 2 * d - 1,
        "float4(v.zw, 5, v.x)[i % 4]": np.choose(np.arange(32) % 4, [c, d, 5, a]),
        "max(v, 0.0).y + abs(-v).z": b.clip(0) + abs(c),
        "select(v, float4(7), v < 0).x": np.where(a < 0, 7, a),
        "any(v > 5) + 2 * all(v.xy != 0)": (x > 5).any(1) + 2 * (x[:, :2] != 0).all(1),
        "(int4(v) << 2 | 1).w": d.astype(int) << 2 | 1,
        "cross(v.xyz, float3(1, 2, 3)).y + length(float2(3, 4))": c - 3 * a + 5,
        "as_type<half2>(as_type<uint>(half2(v.xy))).y + as_type<uchar4>(0x04030201).z": b + 3,
        "first(x) + first(other)": a[0] + a[::-1],
        "p.z": x.ravel()[3:35],
        "sizeof(float3) + 100 * sizeof(packed_float3) + 10000 * alignof(half4)": 81216,
    }
    check(cases, {"x": x}, 32, setup, header, template=[("KERNEL", 4)])


def test_simdgroup_matrices():
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 8, 16)).astype(np.float32)
    source = """
        simdgroup_float8x8 left, right, sum = make_filled_simdgroup_matrix<float, 8>(1.0);
        for (int k = 0; k < 16; k += 8) {
            simdgroup_load(left, a + k, 16);
            simdgroup_load(right, b, 16, ulong2(k, 0), true);
            simdgroup_multiply_accumulate(sum, left, right, sum);
        }
        simdgroup_multiply(sum, sum, simdgroup_matrix<float, 8, 8>(2));
        simdgroup_store(sum, out);
        uint lane = thread_index_in_simdgroup, quad = lane / 4;
        uint at = ((quad & 4) + lane / 2 % 4) * 8 + (quad & 2) * 2 + lane % 2 * 2;
        for (int i = 0; i < 2; i++) by_hand[at + i] = sum.thread_elements()[i];
    """
    for out in run(source, {"a": a, "b": b}, dict.fromkeys(("out", "by_hand"), ((8, 8), mx.float32)), (32,)):
        np.testing.assert_array_equal(out, 2 * (a @ b.T + 1))


def test_atomics():
    x = np.random.default_rng(0).integers(0, 1000, 300).astype(np.int32)
    source = """
        threadgroup atomic_uint count;
        if (thread_index_in_threadgroup == 0) atomic_store_explicit(&count, 0, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        int v = x[thread_position_in_grid.x];
        atomic_fetch_add_explicit(&sums[v % 4], v, memory_order_relaxed);
        atomic_fetch_max_explicit(&others[0], v, memory_order_relaxed);
        atomic_fetch_xor_explicit(&others[1], v, memory_order_relaxed);
        int old = atomic_load_explicit(&others[2], memory_order_relaxed);
        while (!atomic_compare_exchange_weak_explicit(
            &others[2], &old, old + 2, memory_order_relaxed, memory_order_relaxed));
        if (atomic_fetch_add_explicit(&count, 1, memory_order_relaxed) == 0)
            atomic_fetch_sub_explicit(&others[3], 1, memory_order_relaxed);
    """
    outputs = {"sums": ((4,), mx.float32), "others": ((4,), mx.int32)}
    sums, others = run(source, {"x": x}, outputs, (300,), (64,), init_value=0, atomic_outputs=True)
    assert sums.tolist() == np.bincount(x % 4, x).tolist()
    assert others.tolist() == [x.max(), np.bitwise_xor.reduce(x), 600, -5]


@pytest.mark.parametrize("contiguous", [True, False])
def test_shapes_and_strides(contiguous):
    base = np.arange(120, dtype=np.int32).reshape(4, 5, 6)  # A view of floats at an odd offset would be copied.
    view, expected = mx.array(base).transpose(2, 0, 1)[1:, :, 2:], base.transpose(2, 0, 1)[1:, :, 2:]
    source = """
        uint i = thread_position_in_grid.x;
        out[i] = x[elem_to_loc(i, x_shape, x_strides, x_ndim)] + y[i % 3 * y_strides[0]];
        if (i < 3) steps[i] = x_strides[i];
    """
    inputs, outputs = (
        {"x": view, "y": mx.array(base[0, 0])[::2]},
        {"out": (view.shape, mx.float32), "steps": ((3,), mx.int64)},
    )
    out, steps = run(source, inputs, outputs, (view.size,), ensure_row_contiguous=contiguous)
    np.testing.assert_array_equal(out, expected + base[0, 0, ::2])
    assert steps.tolist() == ([12, 3, 1] if contiguous else [1, 30, 6])


def test_scalar_inputs_templates_and_complex_numbers():
    inputs = {"n": -3, "f": 0.5, "flag": True, "big": 2**40, "held": mx.array(7, mx.uint8), "z": mx.array([1 + 2j])}
    source = """
        out[0] = n * f + flag + (big >> 38) + held + N;
        if constexpr (B) out[1] = is_same_v<T, short>; else out[1] = T::never_compiled;
        square[0] = z[0] * z[0];
    """
    outputs = {"out": ((2,), mx.float32), "square": ((1,), mx.complex64)}
    out, square = run(source, inputs, outputs, (1,), template=[("N", -20), ("B", True), ("T", mx.int16)])
    assert (out.tolist(), square.tolist()) == ([-9.5, 1], [-3 + 4j])


def test_an_empty_grid_runs_nothing():
    assert run("out[0] = 1;", {}, {"out": ((2,), mx.int32)}, (0,), (32,), init_value=4)[0].tolist() == [4, 4]
