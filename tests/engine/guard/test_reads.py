"""Whatever a step reads is either guarded, or keeps the step from being compiled."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import importlib
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Sized
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import backend_cuda
from backend_cuda.engine.guard import reads

pytestmark = pytest.mark.usefixtures("cpu", "uncompiled")

GUARDED, DECLINED = {}, {}
"""Functions that return two others: one that reads a number, and one that changes it."""


def case(table):
    return lambda function: table.setdefault(function.__name__, function)


class Plain:
    """From Python 3.13, such an object holds its attributes itself, even once it has a ``__dict__``."""

    shared = 1

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def layer(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    monkeypatch.setenv("STEERING", "1")


@case(GUARDED)
def dict_key():
    ablated = {"layer1": True}
    return lambda: ablated.get("layer0", False), lambda: (ablated.clear(), ablated.update(layer0=True))


@case(GUARDED)
def renamed_attribute(make=Plain):
    item = make(ablate=True)
    return lambda: hasattr(item, "steer"), lambda: (delattr(item, "ablate"), setattr(item, "steer", True))


@case(GUARDED)
def renamed_attribute_of_a_layer():
    return renamed_attribute(layer)


@case(GUARDED)
def attribute_that_hot_code_sets():
    """Python specializes such a store, and then writes straight into the object."""
    plain = Plain(scale=1)

    def store(value):
        plain.scale = value

    for _ in range(99):
        store(1)
    return lambda: plain.scale, lambda: store(2)


@case(GUARDED)
def order_of_keys():
    ordered = OrderedDict(a=1, b=2)
    return lambda: next(iter(ordered.values())), lambda: ordered.move_to_end("a")


@case(GUARDED)
def nested_containers():
    nested = defaultdict(list, a=[deque([(Plain(members={1}),)])])
    return lambda: len(nested["a"][0][0][0].members), lambda: nested["a"][0][0][0].members.add(2)


@case(GUARDED)
def import_inside_a_function():
    def read():
        import settings

        return settings.on

    sys.modules["settings"].on = 1
    return read, lambda: setattr(sys.modules["settings"], "on", 2)


@case(GUARDED)
def replaced_module():
    def read():
        from settings import on

        return on

    sys.modules["settings"].on = 1
    return read, lambda: sys.modules.update(settings=SimpleNamespace(on=2))


@case(GUARDED)
def absent_from_a_module():
    module = sys.modules["settings"]
    return lambda: getattr(module, "on", 0), lambda: setattr(module, "on", 1)


@case(GUARDED)
def computed_name():
    plain, number = Plain(scale3=[1]), 3
    return lambda: getattr(plain, f"scale{number}")[0], lambda: plain.scale3.insert(0, 2)


@case(GUARDED)
def computed_key_of_a_layer():
    module, number = layer(scale3=[1]), 3
    return lambda: module[f"scale{number}"][0], lambda: module.scale3.insert(0, 2)


@case(GUARDED)
def values_of_a_layer():
    module = layer(scales=[1])
    return lambda: sum(map(sum, module.values())), lambda: module.scales.append(2)


@case(GUARDED)
def reloaded_code():
    def read():
        return 1

    return read, lambda: setattr(read, "__code__", (lambda: 2).__code__)


@case(GUARDED)
def default_argument():
    scales = [1]
    return lambda own=scales: own[0], lambda: scales.insert(0, 2)


@case(GUARDED)
def closure():
    value = 1

    def change():
        nonlocal value
        value = 2

    return lambda: [value for _ in range(1)][0], change  # noqa: RUF015


@case(GUARDED)
def shadowed_builtin():
    space = {}
    return eval("lambda: abs(-1)", space), lambda: space.update(abs=float)


@case(GUARDED)
def shadowed_class_attribute():
    plain = Plain()
    return lambda: plain.shared, lambda: setattr(plain, "shared", 2)


@case(GUARDED)
def base_class():
    base = type("Base", (Plain,), {})
    plain = type("Derived", (base,), {})()
    return lambda: plain.shared, lambda: setattr(base, "shared", 2)


@case(GUARDED)
def other_class():
    plain = Plain()
    return lambda: plain.shared, lambda: setattr(plain, "__class__", type("Other", (Plain,), {"shared": 2}))


@case(GUARDED)
def other_dictionary():
    module = layer(scale=1)
    return lambda: module.scale, lambda: object.__setattr__(module, "__dict__", vars(module) | {"scale": 2})


@case(GUARDED)
def special_method_and_property():
    scales = [1]
    kind = type("Kind", (), {"__float__": lambda self: self.scale, "scale": property(lambda _: 1.0 * scales[0])})
    return lambda item=kind(): float(item), lambda: scales.insert(0, 2)  # noqa: B008


@case(GUARDED)
def slots():
    item = dataclasses.make_dataclass("Slotted", ["scale"], slots=True)(1)
    return lambda: item.scale, lambda: setattr(item, "scale", 2)


@case(GUARDED)
def named_tuple_and_enum():
    modes = enum.Enum("Modes", "ONE TWO")
    pair = namedtuple("Pair", "plain other")(Plain(mode=modes.ONE), None)
    return lambda: math.sqrt(pair.plain.mode.value), lambda: setattr(pair.plain, "mode", modes.TWO)


@case(GUARDED)
def bound_method_in_a_partial():
    scales = {}
    return functools.partial(scales.get, "scale", 1), lambda: scales.update(scale=2)


@case(GUARDED)
def cached_settings():
    get = functools.lru_cache(lambda: Plain(scale=1))
    get()
    return lambda: get().scale, lambda: setattr(get(), "scale", 2)


@case(GUARDED)
def environment_variable():
    return lambda: int(os.getenv("STEERING")), lambda: os.environ.update(STEERING="2")


@case(GUARDED)
def numpy_array():
    vector = np.ones(1 << 16)
    return lambda: float(np.sum(vector)), lambda: vector.put(-1, 2)


@case(GUARDED)
def negative_zero():
    plain = Plain(zero=0.0)
    return lambda: math.copysign(1, plain.zero), lambda: setattr(plain, "zero", -0.0)


@case(DECLINED)
def context_variable():
    variable = contextvars.ContextVar("variable", default=1)
    return variable.get, lambda: variable.set(2)


@case(DECLINED)
def thread_local():
    local = threading.local()
    return lambda: getattr(local, "scale", 1), lambda: setattr(local, "scale", 2)


@case(DECLINED)
def iterator():
    counter = itertools.count()
    return lambda: next(counter), tuple


@case(DECLINED)
def generator():
    numbers = (i for i in range(99))
    return lambda: next(numbers), tuple


@case(DECLINED)
def python_s_random_numbers():
    random.seed(0)
    return lambda: random.random(), tuple


@case(DECLINED)
def numpy_s_random_numbers():
    np.random.seed(0)
    return lambda: np.random.rand(), tuple


@case(DECLINED)
def clock_behind_a_partial():
    deadline, now = [math.inf], functools.partial(time.monotonic)
    return lambda: now() > deadline[0], lambda: deadline.insert(0, 0)


@case(DECLINED)
def file():
    return lambda: os.path.exists(__file__) + int(os.getenv("STEERING")), lambda: os.environ.update(STEERING="2")


@case(DECLINED)
def attributes_without_names():
    plain = Plain(scale=1)
    return lambda: sum(plain.__dict__.values()), lambda: setattr(plain, "scale", 2)


@case(DECLINED)
def attribute_getter():
    plain, get = Plain(scale=1), operator.attrgetter("scale")
    return lambda: get(plain), lambda: setattr(plain, "scale", 2)


@case(DECLINED)
def import_by_name():
    module = sys.modules["settings"]
    return lambda: getattr(importlib.import_module("settings"), "on", 0), lambda: setattr(module, "on", 1)


@case(DECLINED)
def byte_array():
    scales = bytearray([1])
    return lambda: scales[0], lambda: scales.insert(0, 2)


@case(DECLINED)
def long_list():
    scales = [[1]] * (reads.MAX_ITEMS + 1)
    return lambda: scales[0][0], lambda: scales[0].insert(0, 2)


@case(DECLINED)
def counter():
    plain = Plain(calls=0)

    def read():
        plain.calls += 1
        return plain.calls

    return read, tuple


def outputs(make, wrap):
    read, change = make()
    step, results = wrap(lambda x: x * float(read())), []
    for i in range(8):
        if i == 3:
            change()
        results.append(step(mx.ones(2)).tolist())
    return results


@pytest.mark.parametrize("name", GUARDED | DECLINED)
def test_a_change_between_calls_shows(name):
    make = (GUARDED | DECLINED)[name]
    got, counts = outputs(make, backend_cuda.compile_step), backend_cuda.stats()["step"]
    os.environ["STEERING"] = "1"
    vars(sys.modules["settings"]).pop("on", None)
    assert got == outputs(make, lambda function: function)
    assert got[2] != got[3]
    if name in GUARDED:
        assert counts == {"traces": 2, "replays": 6, "invalidations": 1, "warm-up": 2}
    else:
        assert "replays" not in counts


@pytest.mark.parametrize("holder", [Plain, layer])
def test_what_the_step_does_not_read_is_not_watched(holder):
    class Record(dict):
        def __getattribute__(self, name):
            raise AssertionError("the guard looked at the data set")

    experiment = holder(scale=2, seen=0, data=[Record(text=str(i)) for i in range(reads.MAX_ITEMS + 1)])
    step = backend_cuda.compile_step(lambda x: x * experiment.scale if experiment.scale else experiment.data)
    for i in range(6):
        experiment.data.pop()
        experiment.seen, experiment.scale = i, 1 + 1
        setattr(experiment, f"note{i}", i)
        assert step(mx.ones(2)).tolist() == [2, 2]
    assert backend_cuda.stats()["step"] == {"traces": 1, "replays": 6}
    experiment.scale = 3
    assert step(mx.ones(2)).tolist() == [3, 3]


def test_a_setting_given_its_old_value_is_no_change():
    plain = Plain(scale=0.5)
    step = backend_cuda.compile_step(lambda x: x * plain.scale)
    for _ in range(4):
        plain.scale = float("0.5")
        step(mx.ones(2))
    assert backend_cuda.stats()["step"] == {"traces": 1, "replays": 4}


@pytest.mark.parametrize("record", [setattr, object.__setattr__, dict.__setitem__, lambda *a: setattr(*a)])
def test_a_recorder_that_names_no_attribute(record):
    module = layer()
    step = backend_cuda.compile_step(lambda x: record(module, "last", 2 * x) or x)
    for i in range(6):
        step(mx.array([i]))
        assert module.last.item() == 2 * i


def test_what_our_ops_do_on_their_first_run_is_not_the_step_s():
    """The step reaches the code of ``repr`` and of an ABC's hook, which are impure, but only our op runs them."""
    settings, unseen = dataclasses.make_dataclass("Settings", ["scale"])(2), type("Unseen", (), {})
    source = "lambda x: (repr(settings), issubclass(unseen, Sized)) and x"
    ours = eval(source, {"__name__": "backend_cuda.op", "settings": settings, "unseen": unseen, "Sized": Sized})
    step = backend_cuda.compile_step(lambda x: ours(x) * settings.scale * int(os.environ["STEERING"]))
    assert step(mx.ones(1)).item() == 2
    assert backend_cuda.stats()["step"] == {"traces": 1, "replays": 1}


@pytest.mark.parametrize("nested", [False, True])
def test_a_step_behind_a_decorator_of_the_standard_library(nested):
    plain = Plain(scale=1)
    step = backend_cuda.compile_step(functools.partial(Decorator()(lambda x: x * plain.scale)))
    step = backend_cuda.compile_step(lambda x, inner=step: inner(x)) if nested else step
    for plain.scale in (1, 2):
        assert step(mx.ones(1)).item() == plain.scale


class Decorator(contextlib.ContextDecorator, contextlib.nullcontext):
    pass


def test_output_happens_once_a_call(capsys, caplog):
    logger = logging.getLogger("steering")
    printing = backend_cuda.compile_step(lambda x: print("step") or -x)
    logged = backend_cuda.compile_step(lambda x: logger.info("step") or -x)
    for i in range(8):
        caplog.set_level(logging.INFO if i >= 4 else logging.WARNING, "steering")
        printing(mx.ones(2)), logged(mx.ones(2))
    assert (capsys.readouterr().out, len(caplog.records)) == ("step\n" * 8, 4)


def test_a_step_may_wait_for_a_thread_that_compiles():
    inner = backend_cuda.compile_step(mx.exp)

    def outer(x):
        thread = threading.Thread(target=lambda: inner(mx.ones(2)), daemon=True)
        thread.start()
        thread.join(60)
        return x * thread.is_alive()

    assert backend_cuda.compile_step(outer)(mx.ones(1)).item() == 0


def test_python_is_left_as_it_was_even_after_an_error():
    def state():
        return sys.gettrace(), getattr, hasattr, setattr, dict(vars(nn.Module))

    before, hook = sys.gettrace(), lambda *_: None
    sys.settrace(hook)
    try:
        expected = state()
        backend_cuda.compile_step(lambda x: -x)(mx.ones(2))
        with pytest.raises(ZeroDivisionError):
            backend_cuda.compile_step(lambda x: 1 / 0)(mx.ones(2))
        assert state() == expected
    finally:
        sys.settrace(before)


def test_a_call_from_a_debugger_is_guarded_too():
    plain, results = Plain(scale=1), []
    step = backend_cuda.compile_step(lambda x: x * plain.scale)

    def debugger(*_):
        results.append(step(mx.ones(1)).item())

    before = sys.gettrace()
    for plain.scale in (1, 2):
        sys.settrace(debugger)
        (lambda: None)()
        sys.settrace(before)
    assert results == [1, 2]
