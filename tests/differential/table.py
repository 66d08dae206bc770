"""The calls that are compared. A case's name starts with the op that it covers."""

from functools import partial
from itertools import product
from operator import attrgetter

import mlx.core as mx
import numpy as np
from differential.comparison import KEEPING, VIEWS, Case

from backend_cuda.repairs.common import IS_EARLY

CASES = {}
MANY = 65_537
"""Past the limit of a CUDA grid's second and third axes."""
LONG = 65_535 * 64 + 1
"""Past what those hold in tiles of float32."""
AXES = (2,) * 12
"""MLX's CUDA kernels take ten."""
LARGE = {"halves": False, "views": ("plain", "transposed", "offset")}
FORWARD = {"gradient": False}
FEW = {"views": ("plain", "offset", "strided", "transposed", "batch-broadcast")}
SPLITTING = {"views": tuple(view for view in VIEWS if view != "reversed" or not IS_EARLY)}
"""Before 0.32.5, MLX splits a reversed array wrongly on every device."""


def add(names, call, *operands, note="", **options):
    """Add ``call(op, *operands)`` for each named op that this version of MLX has."""
    for name in names.split():
        try:
            attrgetter(name)(mx)
        except AttributeError:
            continue
        shapes = ["x".join(map(str, each)) for each in operands if not callable(each)]
        label = "-".join(map(str, filter(None, [name, *shapes, note]))).replace(" ", "")
        assert label not in CASES, label
        CASES[label] = Case(partial(_call, call, name), operands, **options)


def _call(call, name, *operands):
    """Look the op up now, when the backend has replaced it."""
    return call(attrgetter(name)(mx), *operands)


def given(*arguments, **keywords):
    return lambda op, *operands: op(*operands, *arguments, **keywords)


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def below(count, *shape, dtype=np.int32):
    return lambda rng: rng.integers(0, count, shape).astype(dtype)


def ascending(count, *shape):
    return lambda rng: np.sort(rng.integers(0, count, shape).astype(np.uint32), None).reshape(shape)


def flags(*shape):
    return lambda rng: rng.random(shape) < 0.7


def complexes(*shape):
    return lambda rng: (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(np.complex64)


def distinct(*shape):
    """No ties, whose order is each device's own."""
    return lambda rng: rng.permutation(np.prod(shape)).reshape(shape) / 64


plain, sort, ODD = given(), given(sorted_indices=True), (3, 5, 37)

# Elementwise ops share their loops, so a few stand for the rest in the unusual sizes.
add(
    "abs arcsinh arctan cos cosh degrees erf exp expm1 negative radians sigmoid sin sinh square tanh", plain, ODD, **FEW
)
add("positive conjugate real nan_to_num stop_gradient", plain, ODD, **FEW)
add("arccos arcsin arctanh erfinv tan", plain, between(-0.9, 0.9, *ODD), **FEW)
add("arccosh log log10 log1p log2 reciprocal rsqrt sqrt", plain, between(1.1, 4, *ODD), **FEW)
add("ceil floor round sign trunc isfinite isinf isnan isneginf isposinf logical_not", plain, ODD, **FORWARD, **FEW)
add("abs conjugate exp imag real sqrt square", plain, complexes(*ODD), note="complex", **FORWARD, halves=False)
add("add subtract multiply maximum minimum logaddexp", plain, ODD, (5, 1))
add("divide power arctan2", plain, between(0.5, 2, *ODD), between(0.5, 2, 37), **FEW)
add(
    "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor",
    plain,
    ODD,
    ODD,
    **FORWARD,
)
add("isclose allclose array_equal", plain, ODD, ODD, **FORWARD, **FEW)
INTEGERS = (lambda rng: rng.integers(-99, 99, ODD, np.int32)), (lambda rng: rng.integers(1, 9, 37, np.int32))
add("bitwise_and bitwise_or bitwise_xor left_shift right_shift", plain, *INTEGERS, **FORWARD, halves=False)
add("remainder floor_divide divmod power", plain, below(9, *ODD), INTEGERS[1], note="int", **FORWARD, halves=False)
add("remainder floor_divide divmod", plain, *INTEGERS, note="negative", **FORWARD, halves=False)
add("remainder floor_divide divmod", plain, ODD, between(1, 2, 37), **FORWARD, halves=False)
add("bitwise_invert", plain, INTEGERS[0], **FORWARD, halves=False)
add("where", plain, flags(5, 37), ODD, (3, 1, 37))
add("clip", given(-0.5, 0.5), ODD)
add("astype", lambda op, x: [op(x, each) for each in (mx.int32, mx.bool_, mx.complex64, mx.int64)], ODD, **FORWARD)
WIDER = mx.uint32 if IS_EARLY else mx.int64  # MLX 0.32.2 faults on a wider view of a slice that starts between two.
add("view", lambda op, x: [op(x, mx.uint8), op(x, WIDER) >> 8], below(9, 3, 5, 6), **FORWARD, halves=False)
add("to_fp8", lambda op, x: mx.from_fp8(op(x), mx.float32), ODD, **FORWARD)
add("from_fp8", given(mx.float32), below(120, *ODD, dtype=np.uint8), **FORWARD, halves=False)
for shape in ((MANY, 3), (3, MANY, 2), AXES):
    add("exp", plain, shape, **LARGE)
    add("add", lambda op, x, y: op(x, y[..., :1]), shape, shape, **LARGE)
    add("where", lambda op, x, y: op(x > 0, x, y[:1]), shape, shape, **LARGE)
    add("divmod", lambda op, x, y: op(x, abs(y[..., :1]) + 1), shape, shape, **LARGE, **FORWARD)

# Copies and changes of shape.
for shape in (ODD, (MANY, 2, 3), AXES):
    size = {} if shape == ODD else LARGE
    add("contiguous flatten transpose matrix_transpose flip tril triu zeros_like ones_like", plain, shape, **size)
    add("reshape", given((-1, shape[0])), shape, **size)
    add("swapaxes moveaxis", lambda op, x: op(x, 0, -1).flatten(), shape, **size)
    add("concatenate stack", lambda op, x, y: op([x, y], 1), shape, shape, **size)
    add("split", given([1], -1), shape, **(size or SPLITTING))
    add("unstack", given(axis=1), shape, **(size or SPLITTING))
    add("repeat roll", given(2, -1), shape, **size)
    add("tile", given((2, 1)), shape, **size)
    add("diff", plain, shape, **size)
add("diagonal trace", given(0, 1, 2), ODD, halves=False)
add("diagonal trace", given(0, 1, 2), (MANY, 2, 3), **LARGE)
for mode in ("constant", "edge"):
    add("pad", given(((0, 1), (2, 0), (1, 3)), mode), ODD, note=mode)
for shape in ((LONG, 2), (2, LONG), (2049, 2048, 3)):
    add("moveaxis", lambda op, x: op(x, -1, 0).flatten(), shape, halves=False, views=("plain",))
add("transpose", lambda op, x: mx.contiguous(op(x, (3, 11, 0, 5, 2, 9, 7, 1, 10, 4, 8, 6))), AXES, note="mixed")
add("expand_dims", lambda op, x: mx.squeeze(op(x, 1)), ODD)
add("squeeze atleast_1d atleast_2d atleast_3d", plain, (5, 1), **FEW)
add("unflatten", given(1, (2, 3)), (5, 6, 7))
add("broadcast_to", given((2, *ODD)), (5, 1))
add("broadcast_arrays meshgrid", plain, (7,), (1,), **FEW)
add("as_strided", given((4, 9), (7, 2), 3), ODD, halves=False, views=("plain", "offset", "window", "transposed"))
add("diag", plain, (7,))
add("full", lambda op, x: op(ODD, x), (5, 1))
add("full_like", plain, ODD, (37,), **FORWARD)
add("slice", lambda op, x, i: op(x, i, (1, 2), (3, 2, 9)), ODD, below(3, 2), **FORWARD)
add("slice_update", lambda op, x, y, i: op(x, y, i, (1, 2)), ODD, (3, 2, 9), below(3, 2), **FORWARD)
for name, arguments in {"arange": (3, MANY), "linspace": (0, 1, MANY), "eye": (37, 5, -1), "tri": (37, 5, 1)}.items():
    add(name, given(*arguments), **FORWARD, halves=False, views=("plain",))
add("identity zeros ones bartlett blackman hamming hanning fft.fftfreq fft.rfftfreq", given(37), **FORWARD, **LARGE)

# Reductions, scans and sorts.
SIZES = [((3, 5, 37), -1), ((3, 37, 5), 1), ((130, 3, 33), 0), ((2, 1, 4099), -1), ((2, 8, 264), -1)]
SIZES += [((MANY, 3), -1), ((MANY, 3), 0), ((3, MANY), -1), ((3, MANY), 0), ((MANY, 2, 2), 1), (AXES, 5)]
for shape, axis in SIZES:
    size = {"note": f"axis{axis}", **(LARGE if MANY in shape or shape == AXES else {})}
    along, wide = given(axis=axis), {**size, "halves": size.get("halves", shape[axis] < 64)}
    add("sum mean var logsumexp softmax linalg.norm cumsum", along, shape, **wide, slack=2)
    add("max min", along, shape, **size)
    add("argmax argmin cummax cummin argsort", along, shape, **size, **FORWARD)
    add("any all count_nonzero", lambda op, x, axis=axis: op(x > 0, axis=axis), shape, **size, **FORWARD)
    label = {**size, "note": f"{shape}{axis}", "halves": False}
    exclusive = given(axis, inclusive=False)
    add("cumsum", exclusive, shape, **{**wide, "note": f"exclusive{axis}"}, slack=2)
    add("cummax logcumsumexp", exclusive, shape, **{**label, "note": f"exclusive{axis}"}, slack=5, **FORWARD)
    add("prod cumprod", along, between(0.999, 1.001, *shape), **label, slack=5)
    add("logcumsumexp", along, shape, **wide, slack=5, **FORWARD)
    add("cumsum", given(axis, reverse=True, inclusive=False), below(9, *shape), **label, **FORWARD)
    unique = {**label, "views": size.get("views", KEEPING)}
    add("sort median", along, distinct(*shape), **unique)
    add("topk", lambda op, x, axis=axis: mx.sort(op(x, 2, axis), axis), distinct(*shape), **unique)
    add("partition", lambda op, x, axis=axis: mx.take(op(x, 1, axis), 1, axis), distinct(*shape), **unique, **FORWARD)
    add("argpartition", lambda op, x, i=axis: mx.take(op(x, 1, i), 1, i), distinct(*shape), **unique, **FORWARD)
for shape, axes in (((3, 5, 7, 9), (0, 2)), ((3, 5, 7, 9), (1, 3)), (ODD, None), (AXES, (0, 2, 4))):
    add("max std minmax softmax median", given(axes), shape, note=axes or "all", slack=2, **FORWARD)
    # The GPU sums in the array's own precision, and a whole sum may cancel to far less than its parts.
    add("sum", given(axes), shape, note=axes or "all", slack=2 if axes else 4, **FORWARD)
add("sum", given(1), complexes(*ODD), note="complex", **FORWARD, halves=False)
add("sort argsort argmax cumsum", given(None), ODD, note="flat", **FORWARD, halves=False)
add("sum max cumsum sort", given(-1), (0, 4), **FORWARD, views=("plain",))
add("max min sort cummax", lambda op, x: op(mx.where(x > 2, mx.nan, x), -1), ODD, note="nan", **FORWARD)
add("searchsorted", plain, ascending(99, 37), below(99, 3, 5, dtype=np.uint32), **FORWARD, halves=False)
add("unique", given(12, True, True, True), below(9, *ODD), **FORWARD, halves=False)


# Indexing. MLX compiles a kernel for each form and dtype.
def assigned(x, key, values):
    x = x * 1
    x[key] = values
    return x


for shape in ((7, 5, 37), (MANY, 2, 3), AXES):
    size, rows = {"halves": False} if shape[0] == 7 else LARGE, shape[0]
    keeping = {"views": KEEPING, **size}
    add("take", given(0), shape, below(rows, rows), **size)
    add("take_along_axis", given(1), shape, below(2, *shape), **size)
    add(
        "put_along_axis", lambda op, x, i, y: op(x, i, y[:, :1], 1), shape, below(2, rows, 1, *shape[2:]), shape, **size
    )
    if shape == AXES:  # MLX indexes by arrays in at most ten axes.
        continue
    add(
        "array.__getitem__",
        lambda _, x, i: [x[i], x[i, -1 - i % 2], x[1:, ::-1, ..., 1::2]],
        shape,
        below(rows, 9),
        **size,
    )
    add(
        "array.__setitem__",
        lambda _, x, i, y: assigned(x, i, y),
        shape,
        lambda r, n=rows: r.permutation(n),
        shape,
        **keeping,
    )
    add(
        "array.__setitem__", lambda _, x, y: assigned(x, np.s_[..., 1:], y[..., 1:]), shape, shape, note="slice", **size
    )
    add("array.at", lambda _, x, i, y: x.at[i].add(y), shape, below(rows, rows), shape, **size)
for how in ("add", "multiply", "maximum", "minimum"):
    update = partial(lambda how, _, x, i, y: getattr(x.at[:, i], how)(y), how)
    add("array.at", update, ODD, below(5, 4), (3, 4, 37), note=how, halves=how == "add", **FORWARD)
add("array.at", lambda _, x, y: x.at[:, 1:3].add(y), ODD, (3, 2, 37), note="slice", halves=False)
add("array.__setitem__", lambda _, x, m, y: assigned(x, m, y), ODD, flags(*ODD), (555,), note="mask", halves=False)
add("array.__setitem__", lambda _, x, m, y: assigned(x, m, y), (5000, 2), flags(5000), (5000, 2), **LARGE)
add("take_along_axis", given(-1), ODD, below(37, 3, 5, 4), note="last")

# Products.
PAIRS = [((64, 64), (64, 64)), ((5, 37), (37, 9)), ((1, 128), (128, 24)), ((24, 128), (128, 1)), ((64,), (64, 8))]
PAIRS += [((3, 8, 16), (16, 24)), ((2, 3, 8, 16), (2, 1, 16, 8)), ((3, 1, 128), (3, 128, 8))]
PAIRS += [((MANY, 2, 3), (MANY, 3, 2)), ((MANY, 1, 3), (MANY, 3, 1)), ((2, MANY, 2, 2), (2, 1, 2, 2)), (AXES, AXES)]
for a, b in PAIRS:
    size = LARGE if MANY in a or a == AXES else {}
    add("matmul", plain, a, b, **size)
    add("addmm", plain, b[-1:], a, b, **size)
add("addmm", given(0.5, 2.0), (8, 24), (3, 8, 16), (16, 24))
add("matmul", lambda op, x, w: op(x[:, None], w.swapaxes(1, 2)), (3, 128), (3, 8, 128))
add("addmm", plain, (8, 1), (8, 16), (16, 8))
add("matmul", plain, complexes(8, 16), complexes(16, 8), note="complex", **FORWARD, halves=False)
add("inner outer kron vecdot", plain, (3, 16), (3, 16))
add("tensordot", given(([0, 2], [1, 0])), (4, 5, 8), (8, 4, 3))
add("tensordot", given(([1, 7], [0, 1])), AXES, (2, 2, 2, 2), **LARGE)
add("einsum", lambda op, x, y: op("bij,bkj->kbi", x, y), (3, 8, 16), (3, 5, 16))
add("linalg.cross", plain, (37, 3), (37, 3), **SPLITTING)
for shape in ((3, 12), (3, 28), (3, 160), (3, 16384), (MANY, 4)):
    add("hadamard_transform", plain, shape, **LARGE)
for (m, k, n), count in product(((1, 64, 32), (1, 37, 9), (2, 32, 8), (70, 8, 1), (130, 1, 130)), (4,)):
    a, b = (6, m, k), (count, k, n)
    add("gather_mm", plain, a, b, below(6, 2, 5), below(count, 5))
    add(
        "gather_mm",
        lambda op, x, w, i: op(x, w, None, i, sorted_indices=True),
        a,
        b,
        ascending(count, 6),
        note="sorted",
    )
for items, count in ((6, 1025), (MANY, 3)):
    a, b, size = (items, 1, 8), (count, 8, 8), {"views": ("plain", "swapped"), "halves": items < MANY}
    add("gather_mm", lambda op, x, w, i: op(x, w, None, i), a, b, below(count, items), **size)
    add("gather_mm", lambda op, x, w, i: sort(op, x, w, None, i), a, b, ascending(count, items), note="sorted", **size)
SHARED_ROWS = (3, 1, 1, 16), (4, 16, 8), ascending(4, 3, 2)
add("gather_mm", lambda op, x, w, i: sort(op, x, w, None, i), *SHARED_ROWS, **FORWARD, views=KEEPING)
add("gather_mm", lambda op, x, w, i: sort(op, x, w, i), (4, 2, 16), (6, 16, 8), ascending(4, 6), **FORWARD)
add("segmented_mm", plain, (16, 40), (40, 24), ascending(40, 5, 2), **FORWARD)
add("segmented_mm", plain, (5, 37), (37, 9), ascending(37, 1100, 2), **FORWARD, **FEW)
add(
    "block_masked_mm",
    lambda op, x, y, *m: op(x, y, 32, *m),
    (2, 40, 70),
    (70, 33),
    flags(2, 2),
    flags(2, 3),
    flags(3, 2),
)

# Convolutions. cuDNN makes a plan for each, and some here differ in a single setting.
for stride, padding, dilation, groups in ((1, 0, 1, 1), (2, 1, 1, 1), (3, 2, 2, 2), (1, 1, 1, 8)):
    how, note = given(stride, padding, dilation, groups), (stride, padding, dilation, groups)
    add("conv1d", how, (2, 19, 8), (8, 3, 8 // groups), note=note, **FEW)
    add("conv2d", how, (2, 9, 7, 8), (8, 3, 2, 8 // groups), note=note, **FEW)
add("conv1d", given(groups=5), (2, 19, 5), (5, 4, 1))
add("conv2d", given(padding=1), (1, 9, 7, 3), (5, 3, 3, 3))
add("conv3d", given(2, 1), (2, 5, 6, 7, 3), (4, 2, 3, 2, 3), **FEW)
add("conv1d conv_transpose1d", plain, (MANY, 4, 2), (2, 3, 2), **LARGE)
add("conv1d conv_transpose1d", given(2), (1, 2 * MANY, 2), (2, 3, 2), **LARGE)
for dims, (name, x, w) in enumerate((("1d", (2, 9, 4), (4, 3, 4)), ("2d", (2, 5, 6, 4), (4, 3, 3, 4))), 1):
    add(f"conv_transpose{name}", lambda op, x, w: [op(x, w, stride) for stride in (1, 2, 3)], x, w, **FEW)
    add(f"conv_transpose{name}", given(2, 1, 2, 1), x, w, note="padded", **FEW)
    add(f"conv_transpose{name}", given(2, 3), x, w, note="cropped", **FEW)
    add(f"conv_transpose{name}", given(2, groups=2), x, (*w[:-1], 2), **FEW)
    for flip, stride in product((False, True), (1, 2)):
        how = partial(lambda s, f, op, x, w: [op(x, w, s, 1, 1, spread, flip=f) for spread in (1, 2)], stride, flip)
        add("conv_general", how, x, w, note=(flip, stride), views=("plain", "transposed"))
    add("conv_general", given(2, ([0] * dims, [2] * dims)), x, w, note="uneven", **FEW)
add("conv1d", lambda op, x, y, w: [op(x, w, 1, 1), op(y, w, 2, 1)], (2, 6, 4), (2, 11, 4), (4, 3, 4), **FEW)
add("conv1d", given(1, 2, groups=2), (2, 9, 4), (6, 3, 2), **FEW)
add("conv_general", given(2, ([2, 1], [2, 1]), 1, (1, 1), 2, True), (2, 5, 6, 4), (6, 3, 2, 2), **FEW)
add("conv_transpose1d", given(3, 1, 2, 2, 2), (2, 9, 4), (6, 3, 2), **FEW)
add("conv1d", plain, (0, 9, 4), (4, 3, 4), **FORWARD, views=("plain",))
add("conv_transpose3d", given(2), (1, 3, 4, 3, 2), (3, 2, 2, 3, 2), **FEW)
add("conv_general", given(1, 1, 1, 2), (2, 1, 4), (4, 3, 4), **FEW)
for mode in ("full", "same", "valid"):
    add("convolve", given(mode), (37,), (6,), note=mode, **FEW)

# Fourier transforms.
for shape in ((3, 6, 16), (2, 5, 37), (MANY, 2, 4)):
    size = {"halves": False, **(LARGE if MANY in shape else {})}
    add("fft.rfft fft.rfft2 fft.rfftn fft.fftshift fft.ifftshift", plain, shape, **size)
    add(
        "fft.fft fft.fft2 fft.fftn fft.ifft fft.ifft2 fft.ifftn",
        plain,
        complexes(*shape),
        note=shape,
        **size,
        **FORWARD,
    )
    add("fft.irfft fft.irfft2 fft.irfftn", plain, complexes(*shape), note=shape, **size, **FORWARD)
    add("fft.rfft", lambda op, x: mx.fft.irfft(op(x, 7, 1), 7, 1), shape, note="back", **size)
add("fft.stft", given(16), (2, 99), halves=False)
add("fft.istft", given(16), complexes(2, 9, 11), halves=False, **FORWARD)
add("linalg.cholesky", lambda op, x: op(x @ x.swapaxes(1, 2) + mx.eye(5)), (3, 5, 5), halves=False, **FORWARD)
if IS_EARLY:
    del CASES["linalg.cholesky-3x5x5"]
for order in (1, "fro"):
    add("linalg.norm", given(order, (1, 2)), ODD, note=order)

# mx.fast.
for shape in (*((2, 3, width) for width in (5, 8, 30, 132, 264, 512, 1000, 4099, 8200)), (MANY, 6), (MANY, 8)):
    size = LARGE if MANY in shape else {} if shape[-1] < 500 else FEW
    add("fast.rms_norm", given(1e-2), shape, shape[-1:], **size)
    add("fast.layer_norm", given(1e-2), shape, shape[-1:], shape[-1:], **size)
    add("fast.cross_entropy", plain, shape, below(shape[-1], *shape[:-1]), **size)
add("fast.rms_norm", given(None, 1e-2), ODD)
add("fast.layer_norm", given(None, None, 1e-2), ODD)
ROPES = (
    (2, 5, 7, 16),
    (1, 3, 1, 16),
    (3, 7, 16),
    (2, 2, 3, 5, 16),
    (1, 2, 130, 16),
    (MANY, 1, 2, 16),
    (1, MANY, 1, 16),
    (130, 1, 1, 16),
)
for shape, (dims, traditional) in product(ROPES, ((16, False), (8, True))):
    how = given(dims, traditional=traditional, base=100.0, scale=0.5, offset=3)
    add("fast.rope", how, shape, note=dims, **(LARGE if MANY in shape else {}))
add(
    "fast.rope",
    lambda op, x, i, f: op(x, 16, traditional=False, base=None, scale=1.0, offset=i, freqs=f + 1),
    *((2, 5, 7, 16), below(9, 2), below(9, 8)),
)


def attention(queries, keys, width=64, mask=None, batch=2, sinks=False, low=False, keywords=(), **options):
    if IS_EARLY and queries == 128 and (sinks or mask == "added"):  # MLX has no gradient for those.
        options |= FORWARD

    def call(op, q, k, v, *rest):
        if low:  # Every score is near -120.
            q, k = (assigned(x * 0.1, np.s_[..., 0], first) for x, first in ((q, 8), (k, -120)))
        seen = {"bool": lambda: rest[0] | (mx.arange(keys) == 0), "added": lambda: rest[0]}.get(mask, lambda: mask)()
        return op(q, k, v, scale=0.125, mask=seen, sinks=rest[-1] if sinks else None, **dict(keywords))

    kv = batch, 2, keys, width
    masks = {"bool": [flags(queries, keys)], "added": [(4, queries, keys)]}.get(mask, [])
    note = "-".join(filter(None, [mask, "sinks" * sinks, "low" * low, *dict(keywords)]))
    operands = (batch, 4, queries, width), kv, kv, *masks, *[(4,)] * sinks
    add("fast.scaled_dot_product_attention", call, *operands, note=note, **{"slack": 2, **options})


ONE_QUERY = {"views": tuple(view for view in VIEWS if view != "row-broadcast" or not IS_EARLY), **FORWARD}
"""Before 0.32.5, MLX divides by the stride of the keys."""
for keys, width, sinks in ((37, 64, False), (300, 64, False), (300, 64, True), (1100, 128, False), (300, 80, False)):
    attention(1, keys, width, sinks=sinks, **ONE_QUERY)
attention(1, 256, batch=1, **ONE_QUERY)
add(
    "fast.scaled_dot_product_attention",
    lambda op, q, k, v: [op(q, k[:, :, :256], x, scale=0.1) for x in (k[:, :, :256], v, mx.flip(k, 0)[:, :, :256])],
    *((2, 4, 1, 64), (2, 2, 512, 64), (2, 2, 256, 64)),
    **FORWARD,
    views=("plain",),
)
attention(1, 1, batch=MANY, **FORWARD, views=("plain",), halves=False)
attention(3, 37, 96, "causal")
attention(9, 37, 40)
attention(9, 37, 40, "bool", views=("plain", "head", "offset", "batch-broadcast"))
attention(9, 37, 192, "added", sinks=True)
attention(9, 5, 64, "causal", **FEW)
for keys, mask in product((128, 192), (None, "causal", "bool", "added")):
    attention(128, keys, 64, mask, batch=1, low=True, views=("plain",), slack=30)
attention(128, 128, 64, "causal", batch=1, views=("plain", "head", "heads", "scalar"))
attention(128, 128, 64, "added", batch=1, sinks=True, views=("plain",))
if not IS_EARLY:
    for (queries, keys), mask in product(((1, 300), (9, 37), (128, 128)), (None, "causal")):
        attention(queries, keys, 64, mask, batch=1, keywords={"window_size": 5}, views=("plain", "window"))

# Random numbers depend on their key alone.
KEY, ONCE = below(99, 2, dtype=np.uint32), {"halves": False, "views": ("plain", "offset", "strided"), **FORWARD}
add("random.normal random.uniform random.gumbel random.laplace", lambda op, k: op(shape=(MANY, 3), key=k), KEY, **ONCE)
add("random.randint random.truncated_normal", lambda op, key: op(0, 2, ODD, key=key), KEY, **ONCE)
add("random.bernoulli random.categorical random.permutation", lambda op, x, key: op(x, key=key), ODD, KEY, **ONCE)
add("random.permutation", lambda op, key: op(MANY, key=key), KEY, **ONCE)
add("random.categorical", lambda op, x, key: op(x, num_samples=99, key=key), (9000,), KEY, **ONCE, slack=9)
add("random.split", given(MANY), KEY, **ONCE)

LEFT_OUT = {
    "another name for an op that is compared": """acos acosh asin asinh atan atan2 atanh bitwise_left_shift
        bitwise_right_shift concat conj cumulative_prod cumulative_sum matrix_norm permute_dims pow""",
    "compared with float64 in tests/ops": """dequantize quantize quantized_matmul gather_qmm gather_qqmm qqmm
        fast.gated_delta_update""",
    "runs on no GPU, Metal's included": """linalg.cholesky_inv linalg.det linalg.eig linalg.eigh linalg.eigvals
        linalg.eigvalsh linalg.inv linalg.lu linalg.lu_factor linalg.pinv linalg.qr linalg.slogdet linalg.solve
        linalg.solve_triangular linalg.svd linalg.tri_inv random.multivariate_normal"""
    + " linalg.cholesky" * IS_EARLY,
    "runs the caller's code": """checkpoint compile grad jvp value_and_grad vjp vmap export_function export_to_dot
        exporter import_function fast.cuda_kernel fast.metal_kernel fast.precompiled_cuda_kernel""",
    "computes nothing": """asarray async_eval broadcast_shapes can_cast clear_cache clear_streams default_device
        default_stream depends device_count device_info disable_compile einsum_path empty empty_like enable_compile eval
        from_dlpack get_active_memory get_array_buffer_size get_cache_memory get_memory_limit get_peak_memory
        get_printoptions is_available isdtype issubdtype load new_stream new_thread_local_stream
        new_thread_unsafe_stream printoptions reset_peak_memory result_type save save_gguf save_safetensors savez
        savez_compressed set_cache_limit set_default_device set_default_stream set_memory_limit set_printoptions
        set_wired_limit stream synchronize random.key random.seed""",
}
