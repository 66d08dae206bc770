"""A program is never stale, and compiles are few."""

import copy
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_models
from mlx.utils import tree_map
from mlx_lm.models import llama
from oracle import exact, normal

import backend_cuda
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.engine import history, modules

pytestmark = pytest.mark.usefixtures("cpu")


class Wrapped(nn.Module):
    def __init__(self, inner, after):
        super().__init__()
        self.inner, self.after = inner, after

    def __call__(self, x):
        return self.after(self.inner(x))


class Doubled(nn.RMSNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def in_place(model, _):
    model.model.norm.weight *= 2


CHANGES = {
    "update": lambda model, _: model.update(tree_map(lambda x: -x if x.ndim == 1 else x, model.parameters())),
    "load_weights": lambda model, _: model.load_weights([("model.norm.weight", mx.ones(128))], strict=False),
    "item": lambda model, _: model.layers[1].mlp.up_proj.scales.__setitem__(slice(9), 1),
    "operator": in_place,
    "attribute": lambda model, _: setattr(model.layers[0].self_attn, "scale", 1.0),
    "raw attribute": lambda model, _: vars(model.layers[0].self_attn.rope).update(base=3.0),
    "new attribute": lambda model, _: setattr(model.layers[0].mlp.down_proj, "bias", mx.ones(128)),
    "configuration": lambda model, _: setattr(model.args, "tie_word_embeddings", True),
    "layer order": lambda model, _: model.model.layers.reverse(),
    "module": lambda model, _: setattr(model.model, "norm", Wrapped(model.model.norm, mx.tanh)),
    "class": lambda model, _: setattr(model.model.norm, "__class__", Doubled),
    "method": lambda _, patch: patch.setattr(llama.MLP, "__call__", lambda self, x: x),
    "global": lambda _, patch: patch.setattr(llama, "swiglu", mx.add),
    "mlx function": lambda _, patch: patch.setattr(mx.fast, "rope", lambda x, *_, **__: x),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_traces_again(twins, monkeypatch, name):
    pair = twins(tiny_models.build("llama", tie_word_embeddings=False))
    assert pair.decode(2) == 2
    CHANGES[name](pair.model, monkeypatch)
    assert pair.decode(4) == 2
    assert (pair.counted("traces"), pair.counted("invalidations")) == (2, 1)


def test_a_write_while_deactivated(twins):
    pair = twins("llama")
    pair.decode(3)
    backend_cuda.deactivate()
    in_place(pair.model, None)
    backend_cuda.activate("cpu")
    assert pair.decode(5) == 3


def test_a_model_that_changes_at_every_token_is_compiled_once(twins):
    pair = twins("llama")
    for i in range(40):
        pair.model.layers[0].self_attn.scale = 1 / (i + 1)
        pair.decode(1)
    assert pair.counted("traces") == 1
    pair.cache, pair.plain = (tiny_models.prefilled(pair.model) for _ in range(2))
    assert pair.decode(2) == 2  # The wait was that sequence's own.


def test_training_mode_with_dropout(twins):
    pair = twins("llama")
    pair.model.model.norm = Wrapped(pair.model.model.norm, nn.Dropout(0.5).eval())
    assert pair.decode(3) == 3
    pair.model.train()
    logits = {exact(pair.model(mx.array([[1]]), cache=copy.deepcopy(pair.cache))).tobytes() for _ in range(7)}
    assert len(logits) == 7
    assert pair.reasons() == ["declined: the step calls mlx.core.random.bernoulli, which is not known to be pure"]


RECORDED = []


def record_globally(x):
    RECORDED.append(x)
    return x


@pytest.mark.parametrize("where", ["closure", "global", "attribute", "mock"])
def test_a_recorder_sees_every_step(twins, where):
    pair, seen = twins("llama"), []
    pair.decode(3)
    RECORDED.clear()
    spy = mock.Mock(wraps=lambda x: x)
    after, read = {
        "closure": (lambda x: seen.append(x) or x, lambda: seen[-1]),
        "global": (record_globally, lambda: RECORDED[-1]),
        "attribute": (lambda x: setattr(norm, "last", x) or x, lambda: norm.last),
        "mock": (spy, lambda: spy.call_args.args[0]),
    }[where]
    norm = pair.model.model.norm = Wrapped(pair.model.model.norm, after)
    values = set()
    for seed in range(8):
        pair.model(tiny_models.tokens(1, 1, seed), cache=pair.cache)
        values.add(exact(read()).tobytes())
    assert len(values) == 8
    assert pair.counted("replays") == 3
    assert where == "mock" or pair.reasons() == ["declined: the step changes Python state"]
    pair.model.model.norm, pair.plain = norm.inner, copy.deepcopy(pair.cache)
    assert pair.decode(24) >= 2


@pytest.mark.parametrize("transform", [mx.grad, mx.vmap])
def test_transformations_run_op_by_op(twins, transform):
    pair = twins(tiny_models.build("llama", quantized=False))
    pair.decode(3)

    def function(x):
        return (pair.model(tiny_models.tokens(1, 1), cache=copy.deepcopy(pair.cache)) * x).sum()

    got = transform(function)(mx.ones(128))
    with pair.op_by_op():
        assert mx.allclose(got, transform(function)(mx.ones(128)))
    assert "inside mx.compile" in pair.reasons()[0]


def test_the_switch(twins, monkeypatch):
    pair = twins("llama")
    pair.decode(3)
    monkeypatch.setenv("EDGE0_STEP", "0")
    assert pair.decode(2) == 0
    monkeypatch.setenv("EDGE0_STEP", "1")
    assert pair.decode(2) == 2


def test_copies_of_a_model_have_their_own_programs(twins):
    pair = twins("llama")
    pair.decode(3)
    other = twins(copy.deepcopy(pair.model))
    in_place(other.model, None)
    assert (other.decode(3), pair.decode(3)) == (3, 3)


def test_replaced_weights_are_let_go_at_the_next_call(twins):
    pair = twins("llama")
    pair.decode(3)
    old = weakref.ref(pair.model.model.norm)
    pair.model.model.norm = nn.RMSNorm(128)
    pair.model(tiny_models.tokens(1, 4))
    assert old() is None


def test_unused_lazy_weights_stay_unloaded(twins, tmp_path):
    pair = twins("llama")
    mx.save_safetensors(str(tmp_path / "w.safetensors"), {"used": mx.ones(128), "unused": mx.zeros(1 << 21)})
    lazy = mx.load(str(tmp_path / "w.safetensors"))
    pair.model.model.norm.weight, pair.model.spare = lazy["used"], lazy["unused"]
    before = mx.get_active_memory()
    for _ in range(3):
        pair.model(tiny_models.tokens(1, 1), cache=pair.cache)
    assert pair.counted("replays") == 3
    assert mx.get_active_memory() - before < 1 << 22


def test_a_model_too_large_to_load_can_still_give_its_shapes(twins):
    weight = mx.random.normal((1 << 20, 1 << 20))
    assert backend_cuda.compile_step(lambda x: x @ weight)(mx.ones((1, 1 << 20))).shape == (1, 1 << 20)
    assert twins.reasons() == ["declined: lazy weights that do not fit in memory"]


def test_a_trace_on_one_thread_invalidates_nothing_on_another(twins):
    pair, inside, threads = twins("llama"), threading.Event(), []
    pair.decode(3)
    steps = modules.steps_of(pair.model)

    def check():
        inside.set()
        steps.check(pair.model)

    def function(arrays, _):
        threads.append(threading.Thread(target=check))
        threads[0].start()
        inside.wait()
        threads[0].join(0.05)
        return arrays

    trace(function, [mx.ones(2)])
    threads[0].join()
    assert pair.decode(1) == 1


def test_a_long_run_is_traced_once_in_flat_memory(twins):
    pair = twins(tiny_models.build("llama", num_hidden_layers=1))
    used = []
    for length in (130, 3, 40, 17, 70, 3):
        cache = tiny_models.prefilled(pair.model)
        for _ in range(length):
            mx.eval(pair.model(tiny_models.tokens(1, 1), cache=cache))
        mx.synchronize()
        used.append(mx.get_active_memory())
    assert pair.counted("traces") == 1
    assert used[-1] <= used[1]


def test_weights_that_keep_changing_are_compiled_ever_more_rarely(small):
    weight = mx.zeros(4)
    step = backend_cuda.compile_step(lambda x: x + weight)
    for i in range(600):
        if i % 5 == 0:
            weight[0] = i
        assert step(mx.ones(4))[0] == i // 5 * 5 + 1
    assert backend_cuda.stats()["step"]["traces"] <= 9


def test_rare_shapes_are_not_compiled_and_programs_are_bounded(small, monkeypatch):
    monkeypatch.setattr("backend_cuda.engine.steps.MAX_PROGRAMS", 3)
    step = backend_cuda.compile_step(mx.exp)
    for size in [*range(1, 30)] * 3:
        step(mx.ones(size))
    assert backend_cuda.stats()["step"]["traces"] <= 3 * history.FIRST_KINDS
    for size in range(11, 17):
        for _ in range(20):
            step(mx.ones(size))
    assert len(step.steps.programs) == 3


def test_extra_state_and_outputs(twins):
    pair, head = twins("qwen3_next"), normal((128, 4), mx.float32)
    notes = SimpleNamespace(calls=0, head=head)

    def function(tokens, cache, state, *, decay):
        notes.calls += 1
        logits = pair.model(tokens, cache=cache)
        return logits, {"mean": decay * state["mean"] + logits @ notes.head, "same": state["same"]}, cache

    step = backend_cuda.compile_step(function, ignore=["calls"], watch=[pair.model, notes])
    ours = theirs = {"mean": mx.zeros((1, 1, 4)), "same": head}
    for seed, decay in enumerate([0.5] * 4 + [0.25] * 4):
        tokens = tiny_models.tokens(1, 1, seed)
        _, ours, cache = step(tokens, pair.cache, ours, decay=decay)
        with pair.op_by_op():
            _, theirs, _ = function(tokens, pair.plain, theirs, decay=decay)
        assert cache is pair.cache
        assert all(mx.allclose(ours[key], theirs[key], atol=1e-4) for key in theirs)
    assert (pair.counted("traces"), pair.counted("replays")) == (2, 4)


@pytest.mark.parametrize(
    "change", [lambda state: state.__setitem__(0, state[0] + 1), lambda state: state[0].__iadd__(1)]
)
def test_a_replay_changes_the_arguments_as_the_step_does(twins, change):
    step, state = backend_cuda.compile_step(lambda state: (change(state), state[0] * 2)[1]), [mx.zeros(1)]
    assert [step(state).item() for _ in range(5)] == [2, 4, 6, 8, 10]
    assert state[0].item() == 5 and twins.counted("replays") == 5


def test_a_step_that_widens_an_argument_runs_op_by_op(twins):
    step, counts = backend_cuda.compile_step(lambda x: x.__iadd__(0.5) * 2), [mx.array([i]) for i in range(3)]
    assert [step(x).item() for x in counts] == [1, 3, 5]
    assert [x.item() for x in counts] == [0.5, 1.5, 2.5] and not twins.counted("replays")
