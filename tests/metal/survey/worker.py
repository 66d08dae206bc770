"""Run one case, and note which kernels it launched. MLX is imported only in the worker processes."""

import sys
import traceback
from contextlib import ExitStack
from functools import cache
from unittest import mock

from conftest import why_no_gpu

import backend_cuda
from backend_cuda.runtime.jit import CompileError

OUTCOMES = ("matches", "runs but its case fails", "does not compile")
_launches = {}


def _cases():
    if not why_no_gpu():
        backend_cuda.activate()
    from metal.survey import attention, others, packages, products, turboquant  # noqa: F401

    return packages.CASES


def case_names():
    return list(_cases())


@cache
def _prepare(root):
    import emulator
    import mlx.core as mx
    from metal import harness
    from metal.survey import packages

    stack = ExitStack()
    if why_no_gpu():
        stack.enter_context(emulator.emulating())
        stack.enter_context(harness.emulating_metal())
    stack.enter_context(harness.on_a_mac())
    info = {**mx.device_info(), "architecture": "applegpu_g16s"}  # Some launchers want a recent Mac.
    stack.enter_context(mock.patch.object(mx, "device_info", lambda: info))
    stack.enter_context(mock.patch.object(mx.fast, "metal_kernel", _noting(mx.fast.metal_kernel)))
    mx.disable_compile()
    packages.serve(root)
    return stack


def _noting(metal_kernel):
    def define(*args, **kwargs):
        caller, kernel = sys._getframe(1), metal_kernel(*args, **kwargs)
        site = caller.f_code.co_filename, caller.f_lineno

        def launch(**call):
            _launches[site] = True
            try:
                return kernel(**call)
            except CompileError:
                _launches[site] = False
                raise

        return launch

    return define


def run_case(root, name):
    function, arguments = _cases()[name]
    _prepare(root)
    _launches.clear()
    error = None
    try:
        function(*arguments)
    except Exception:
        error = traceback.format_exc(limit=-2)
    return name, [(*site, OUTCOMES[bool(error) if compiles else 2]) for site, compiles in _launches.items()], error
