"""A program is trusted only if it went where the real step went, and gave its result."""

import mlx.core as mx
import pytest
import tiny_models
from mlx_lm.models import cache as lm

from backend_cuda.compiler import launches
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir import reference
from backend_cuda.engine import agreement

pytestmark = pytest.mark.usefixtures("cpu")


def positioned(twins, position, dtype, name="llama", layers=slice(2)):
    pair = twins(tiny_models.build(name, dtype), tolerance=0)
    for layer in pair.model.layers[layers]:
        layer.self_attn.rope = lambda x, offset, rope=layer.self_attn.rope: rope(x, offset=position(offset))
    return pair


@pytest.mark.parametrize(
    "position",
    [
        lambda offset: offset if isinstance(offset, int) else 0,
        lambda offset: offset * isinstance(offset, int),
        lambda offset: 0 if hasattr(offset, "dtype") else offset,
        lambda offset: 7 if type(offset) is int and offset > 7 else offset,  # They agree at the first step.
    ],
)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_another_branch(twins, position, dtype):
    pair = positioned(twins, position, dtype)
    assert pair.decode(5) == 0
    assert pair.reasons() == ["declined: <lambda> takes another branch when it is traced"]
    assert pair.counted("traces") == 1


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(("name", "layers"), [("llama", slice(1)), ("llama", slice(1, 2)), ("qwen3_moe", slice(2))])
def test_another_result_with_no_branch(twins, name, layers, dtype):
    pair = positioned(twins, lambda offset: offset * (type(offset) is int), dtype, name, layers)
    pair.tolerance = 0.05  # The layers that it leaves alone are compiled.
    assert pair.decode(3) == 0
    assert pair.reasons() == ["declined: its result differs from the real step's"]


def test_a_wrong_kernel_is_not_used(twins, monkeypatch):
    def build(outputs, _gpu):
        run = reference.build(outputs)
        return lambda *arguments: [*(results := run(*arguments))[:-1], results[-1] * 1.05]

    monkeypatch.setattr("backend_cuda.compiler.launches.build", build)
    assert twins("llama", tolerance=0).decode(3) == 0


@pytest.mark.parametrize(
    ("distances", "chooses", "expected"),
    [
        ([0.004, 0.02, 0.09, 0.4, 1.2], False, True),
        ([0.004, 0.004, 0.004, 0.15], False, False),
        ([0.004, 0.004, 0.6, 1.4], True, True),
        ([0.2, 0.2, 0.2], True, False),
        ([0.004, 0.004, 3.0], True, False),
        ([0.6], True, True),
    ],
)
def test_rounding_grows_gradually_or_follows_a_choice(distances, chooses, expected):
    x = mx.ones(4, mx.bfloat16)
    outputs = trace(lambda arrays, _: [arrays[0][mx.argsort(arrays[0])] if chooses else -arrays[0]], [x])
    ours, real = [[mx.array([1.0 + each])] for each in distances], [[mx.array([1.0])]] * len(distances)
    assert agreement.agree(outputs, ours, real) == expected


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_replaced_method_of_a_cache(twins, monkeypatch, where):
    pair, update = twins("llama"), lm.KVCache.update_and_fetch
    pair.decode(2)

    def halving(cache, keys, values):
        return update(cache, keys, values * 0.99)

    if where == "class":
        monkeypatch.setattr(lm.KVCache, "update_and_fetch", halving)
    else:
        pair.both(lambda cache: setattr(cache, "update_and_fetch", halving.__get__(cache)))
    assert pair.decode(5) == 0


def test_a_cache_that_a_hook_holds(twins):
    pair, other = twins("llama"), twins("llama")
    norm, watched = pair.model.model.norm, other.cache[0]
    pair.model.model.norm = lambda x: norm(x) * watched.offset
    for _ in range(3):
        assert (pair.decode(1), other.decode(1)) == (0, 1)


def test_the_body_of_a_compiled_function_may_run_only_in_the_trace(twins):
    mx.enable_compile()
    pair, double = twins(tiny_models.build("gpt2")), mx.compile(lambda x: x + x)
    norm = pair.model.model.ln_f
    pair.model.model.ln_f = lambda x: double(double(norm(x)))
    assert pair.decode(2) == 2


def test_an_interrupted_compile_leaves_the_step_undone(twins, monkeypatch):
    pair = twins("qwen3_next")
    with monkeypatch.context() as patch:
        patch.setattr(launches, "build", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            pair.model(tiny_models.tokens(1, 1), cache=pair.cache)
    assert pair.decode(2) == 2


@pytest.mark.parametrize(
    ("got", "wanted", "expected"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([mx.nan, -mx.inf, 1.0], [mx.nan, -mx.inf, 1.0], 0),
        ([mx.nan, 1.0], [1.0, 1.0], mx.inf),
        ([1, 2], [3, 4], 0),
        ([1e30, 1e30], [1e30, 1e30], 0),
        ([2e30, 2e30], [1e30, 1e30], 1),
        ([0.0], [0.0], 0),
    ],
)
def test_distance(got, wanted, expected):
    assert agreement.distance([mx.array(got)], [mx.array(wanted)]) == pytest.approx(expected)
