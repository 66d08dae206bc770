"""A program is trusted only if it went where the real step went, and gave its result."""

import mlx.core as mx
import pytest
import tiny_models
from mlx_lm.models import cache as lm

from backend_cuda.step import program

pytestmark = pytest.mark.usefixtures("cpu")


def positioned(twins, position, dtype=mx.float32):
    pair = twins(tiny_models.build("llama", dtype), tolerance=0)
    for layer in pair.model.layers:
        layer.self_attn.rope = lambda x, offset, rope=layer.self_attn.rope: rope(x, offset=position(offset))
    return pair


@pytest.mark.parametrize(
    "position",
    [
        lambda offset: offset if isinstance(offset, int) else 0,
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


def test_another_result_with_no_branch(twins):
    pair = positioned(twins, lambda offset: offset * isinstance(offset, int))
    assert pair.decode(4) == 0
    assert pair.reasons() == ["declined: its result differs from the real step's"]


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
        patch.setattr(program, "_build", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            pair.model(tiny_models.tokens(1, 1), cache=pair.cache)
    assert pair.decode(2) == 2


@pytest.mark.parametrize(
    ("got", "wanted", "expected"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([mx.nan, -mx.inf, 1.0], [mx.nan, -mx.inf, 1.0], 0),
        ([mx.nan, 1.0], [1.0, 1.0], 0.5),
        ([1, 2], [3, 4], 0),
        ([1e30, 1e30], [1e30, 1e30], 0),
        ([2e30, 2e30], [1e30, 1e30], 1),
        ([0.0], [0.0], 0),
    ],
)
def test_distance(got, wanted, expected):
    assert program.distance([mx.array(got)], [mx.array(wanted)]) == pytest.approx(expected)
