"""Follow a step's Python code, an instruction at a time, to learn what it reads and which branches it takes.

This is a trace hook. A profile hook would show neither the branches nor calls into Cython, nanobind or a type.
"""

import builtins
import dis
import gc
import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from importlib.util import resolve_name
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend import opaque_ops
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.guard.reads import Reads, is_followed, layer_class
from backend_cuda.kv import adapters
from backend_cuda.runtime.tracing import transforming

_BY_NAME, _TEST = ("getattr", "hasattr", "setattr"), "isinstance"
_BY_KEY, _WHOLE = ("__getitem__", "get"), ("items", "values", "copy")
_IMPORTER = ("importlib._bootstrap", "_frozen_importlib")
_COMMON = sys.stdlib_module_names | {"numpy"}
_LIBRARIES = tuple(f"{name}." for name in (*_COMMON, "mlx", "mlx_lm", "mlx_vlm", "mlx_audio.lm"))
"""Their code may take other branches in a trace, as mlx-lm's does for a batch's offsets. Each is tested for that."""
_PATH_SLACK = 20_000  # Instructions that a function may run in a trace, beyond a multiple of the real call's longest.

Paths = Counter[tuple[CodeType, tuple[int, ...]]]
"""How often a function ran each sequence of its instructions, with the answers to its tests of types."""


class Observer:
    """Watches the real call of a step, and then its trace. ``refusal`` says why the step cannot be compiled."""

    def __init__(self, roots: Sequence[Any], caches: Collection[type], ignore: Collection[str]) -> None:
        self.reads, self._roots = Reads(ignore), (*roots, *caches)
        self._replaced = {code for kind in caches for code in adapters.replaced_code(kind)}
        self.refusal: str | None = None
        self.has_given_up = False
        self.extended: dict[int, int] = {}
        """By the id of an array that the real call concatenated another onto, the axis."""
        self.longest_path = sys.maxsize
        """The most instructions that one function may run."""
        self._longest_real_path = 0
        self._real, self._traced = Paths(), Paths()
        self._paths, self._undo, self._swaps = self._real, ExitStack(), ExitStack()
        layer = layer_class()
        self._known = {getattr(layer, name).__code__ for name in ("__getattr__", "__setattr__", "__delattr__")}

    def real_call(self, function: Callable[[], Any]) -> Any:
        """Return ``function()``. After a refusal, it goes on unobserved."""
        hook = sys.gettrace()
        sys.settrace(None)
        try:
            return sys.call_tracing(self._follow, (function,))  # Hooks are off while a debugger runs an expression.
        finally:
            sys.settrace(sys.gettrace() or hook)  # The step may have called breakpoint().

    def traced_call(self, function: Callable[[], Any]) -> Any:
        """Raise ``Unsupported`` at a refusal, or if the trace did not go where the real call went.

        The trace may run more: the body of a function under ``mx.compile``, which the real call skipped.
        """
        self._paths = self._traced
        self.longest_path = _PATH_SLACK + 4 * self._longest_real_path
        result = self.real_call(function)
        if self.refusal:  # The step caught it.
            raise Unsupported(self.refusal)
        for code, _ in self._real - self._traced:
            raise Unsupported(f"{code.co_name} takes another branch when it is traced")
        return result

    def _follow(self, function: Callable[[], Any]) -> Any:
        with self._undo as undo:
            undo.enter_context(opaque_ops.LOCK)
            if gc.isenabled():  # A collection would run unrelated finalizers.
                gc.disable()
                undo.callback(gc.enable)
            if self.note(self._begin):
                undo.enter_context(self._swaps)
                self._swap()
                undo.callback(sys.settrace, None)
                sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this in settrace.
                sys.settrace(self._enter)
            return function()

    def _swap(self) -> None:
        _report_hidden_arguments(self._swaps)
        for name in ("concatenate", "concat") if self._paths is self._real else ():
            self._swaps.callback(setattr, mx, name, original := getattr(mx, name))
            setattr(mx, name, partial(self._concatenate, original))

    def _concatenate(self, original: Callable[..., mx.array], arrays: Any, axis: Any = 0, **options: Any) -> mx.array:
        if type(arrays) in (list, tuple) and len(arrays) == 2 and axis is not None:
            self.extended[id(arrays[0])] = axis
        return original(arrays, axis, **options)

    def _begin(self) -> None:
        """Watch all that is about to be swapped, here or in the trace, as it is now."""
        for name in (*_BY_NAME, _TEST):
            self.reads.variable(vars(builtins), name, enter=False)
        for module, name, _ in (*opaque_ops.swaps(), *opaque_ops.wraps()):
            if module is not mx.array:  # The class is watched as a whole.
                self.reads.variable(vars(module), name)
        self.reads.reach(mx, mx.fast, mx.array, layer_class(), *self.reads.hand_over(*self._roots))

    def note(self, method: Callable[..., None], *arguments: Any) -> bool:
        """Call a method of ``reads``, and say whether the step may still be compiled."""
        try:
            if not self.refusal:
                method(*arguments)
        except Unsupported as reason:
            self.refusal = str(reason)
            if self._paths is self._traced:
                raise
            self._undo.close()  # The step may be about to wait for a thread that needs the lock.
        return not self.refusal

    def give_up_if_impure(self, reason: str) -> bool:
        """In the real call, stop following it if it has been refused, or has changed something so far."""
        if not self.refusal:
            self._swaps.close()  # The guard watches what is swapped.
            if self.reads.guard.holds_so_far():
                self._swap()
                return False
            self.refusal = reason
            self._undo.close()
        self.has_given_up = True
        return True

    def returned(self, instructions: int) -> None:
        self._longest_real_path = max(self._longest_real_path, instructions)

    def _enter(self, frame: FrameType, _event: str, _argument: Any) -> "_Frame | None":
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code in self._known or not is_followed(module) or not self._is_the_step_s(frame, module):
            return None
        self.note(self.reads.call, code)
        caller = frame.f_back and frame.f_back.f_trace
        is_replaced = code in self._replaced or (type(caller) is _Frame and caller.is_replaced)
        is_optional = (
            is_replaced or f"{module}.".startswith(_LIBRARIES) or (self._paths is self._real and transforming())
        )
        is_cache_s = is_replaced or module in adapters.MODULES
        frame.f_trace = follower = _Frame(self, code, None if is_optional else self._paths, not is_cache_s, is_replaced)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return follower

    def _is_the_step_s(self, frame: FrameType, module: str) -> bool:
        """Tell the step's calls from those of our ops, which use the standard library more on their first run."""
        caller = frame.f_back
        if caller and caller.f_globals is globals() and caller.f_code.co_name == "reported":
            caller = caller.f_back
        if caller and type(caller.f_trace) is _Frame:
            return frame.f_code in self.reads.codes or not module.startswith(_IMPORTER)
        return frame.f_code in (self.reads.entries if module.partition(".")[0] in _COMMON else self.reads.codes)


class _Frame:
    """Follows one call. The attributes that a cache's methods name are the cache's own, and no guard's concern."""

    def __init__(
        self, observer: Observer, code: CodeType, paths: Paths | None, attributes: bool, is_replaced: bool
    ) -> None:
        self.is_replaced = is_replaced
        """Whether a cache's proxy does this work in a trace."""
        self.observer, self._paths, self._attributes = observer, paths, attributes
        self._reading, self.path = _reading(code), list[int]()

    def __call__(self, frame: FrameType, event: str, _argument: Any) -> "_Frame":
        if event == "opcode":
            self.path.append(offset := frame.f_lasti)
            if len(self.path) > self.observer.longest_path:
                self.observer.note(_refuse_loop)
            if instruction := self._reading.get(offset):
                self.observer.note(self._read, frame, *instruction)
        elif event == "return":
            self.observer.returned(len(self.path))
            if self._paths is not None:
                self._paths[frame.f_code, tuple(self.path)] += 1
        return self

    def _read(self, frame: FrameType, kind: str, name: str) -> None:
        reads = self.observer.reads
        if kind == "global":
            reads.variable(frame.f_globals, name)
            if name not in frame.f_globals:
                reads.variable(frame.f_builtins, name)
        elif kind == "cell":
            reads.cell(name)
        elif kind == "import":
            reads.module(resolve_name(name, frame.f_globals.get("__package__")).rstrip("."))
        elif self._attributes:
            reads.attribute(name)


def _refuse_loop() -> None:
    """A prompt is traced with a far larger number of tokens than it has."""
    raise Unsupported("the model loops over its tokens in Python")


@lru_cache(4096)
def _reading(code: CodeType) -> dict[int, tuple[str, str]]:
    """Return the kind and the name of what each instruction reads or writes, by its offset."""
    found: dict[int, tuple[str, str]] = {}
    earlier: list[dis.Instruction] = []
    offsets = []
    for each in dis.get_instructions(code):
        offsets.append(each.offset)  # Some versions report an instruction at the offset of its EXTENDED_ARG.
        if each.opcode == dis.EXTENDED_ARG:
            continue
        read = None
        if each.opname == "IMPORT_NAME":
            read = "import", "." * earlier[-2].argval + each.argval
        elif each.opname == "MATCH_CLASS":
            read = "attribute", "__getattribute__"
        elif each.opcode in dis.hasname:
            read = "global" if each.opname.endswith(("_GLOBAL", "_NAME")) else "attribute", each.argval
        elif each.opname.endswith("_DEREF"):
            read = "cell", each.argval
        found |= dict.fromkeys(offsets if read else (), read)  # type: ignore[arg-type]
        earlier, offsets = [*earlier[-1:], each], []
    return found


def _report_hidden_arguments(undo: ExitStack) -> None:
    """Swap the functions that take an attribute's name as a value, or whose answer may be used with no branch."""

    def reporting(original: Callable[..., Any], names: Callable[..., Any]) -> Callable[..., Any]:
        def reported(*args: Any) -> Any:
            if type(caller := sys._getframe(1).f_trace) is not _Frame:
                return original(*args)
            for name in names(*args):
                caller.observer.note(caller.observer.reads.attribute, name)
            if type(answer := original(*args)) is bool:
                caller.path.append(answer)
            return answer

        return reported

    def second(*args: Any) -> Any:
        return args[1:2]

    layer = layer_class()
    of_builtins = (builtins, _BY_NAME, second), (builtins, [_TEST], lambda *_: ())
    for owner, attributes, names in (*of_builtins, (layer, _BY_KEY, second), (layer, _WHOLE, list)):
        for name in attributes:
            original = getattr(owner, name)
            undo.callback(*((setattr, owner, name, original) if name in vars(owner) else (delattr, owner, name)))
            setattr(owner, name, reporting(original, names))
