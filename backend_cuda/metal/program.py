"""Wrap a Metal kernel's text as CUDA source, and report what fails in terms of the user's lines."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import mlx.core as mx

from backend_cuda.metal import dialect, places
from backend_cuda.metal.tokens import Text
from backend_cuda.runtime.jit import CompileError
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu

TYPES = {
    mx.bool_: "bool",
    mx.float32: "float",
    mx.float16: "half",
    mx.bfloat16: "bfloat",
    mx.complex64: "complex64_t",
    **{getattr(mx, f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_ATTRIBUTE = re.compile(
    r"(thread|threadgroup)_position_in_grid|thread_position_in_threadgroup|thread_execution_width"
    r"|thread_index_in_(thread|simd|quad)group|(simd|quad)group_index_in_threadgroup|threads_per_simdgroup"
    r"|(threads|threadgroups)_per_grid|(dispatch_)?(thread|simdgroup|quadgroup)s_per_threadgroup"
)
_USERS_LINE = re.compile(r"^user\((\d+)\)|at line (\d+) of user", re.MULTILINE)
_AMBIGUOUS_CONDITIONAL = re.compile(r'"\?"|\?:')
_MAX_PROBLEMS = 5


@dataclass(frozen=True)
class Signature:
    """What a call fixes at compile time.

    An input is the dtype and rank of an array, or the type of a Python number, which is passed by value. A template
    value is C++ text, so that ``1`` and ``True`` differ.
    """

    inputs: tuple[tuple[mx.Dtype, int] | type, ...]
    outputs: tuple[mx.Dtype, ...]
    template: tuple[tuple[str, str, str], ...]
    most_threads: int
    folded: bool


@dataclass(frozen=True)
class Program:
    """The arguments of ``mx.fast.metal_kernel``.

    Its entry point takes the array inputs, the strides if :attr:`strided` names any, and the outputs. Then come the
    numbers among the inputs and the shapes of the arrays in :attr:`shaped`, in the order of the inputs, then the grid
    and the threadgroup.
    """

    name: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    source: str
    header: str
    ensure_row_contiguous: bool
    atomic_outputs: bool

    @cached_property
    def strided(self) -> frozenset[str]:
        """The inputs whose strides are known only when the kernel runs."""
        return frozenset(() if self.ensure_row_contiguous else self._mentioned("_strides"))

    @cached_property
    def shaped(self) -> frozenset[str]:
        return frozenset(self._mentioned("_shape") | (self._mentioned("_strides") - self.strided))

    def _mentioned(self, suffix: str) -> set[str]:
        return {name for name in self.input_names if name + suffix in self.source}

    def cuda(self, signature: Signature, rank_conditionals: bool = False) -> str:
        """Return the translation. The header's lines and then the source's are numbered as one file, ``user``."""
        header = Text(self.header, 1)
        source = Text(self.source, header.next_line, header.next_number)
        if problems := dialect.translate(header, source):
            raise self._error(problems)
        places.mark(header, source)
        if rank_conditionals:
            dialect.rank_conditionals(header)
            dialect.rank_conditionals(source)
        dialect.drop_twins(header.code)

        entry = _Entry()
        for name, kind in zip(self.input_names, signature.inputs, strict=True):
            self._add_input(entry, name, kind)
        if entry.strides:
            entry.pointers.append("const long* metal_strides")
        for name, dtype in zip(self.output_names, signature.outputs, strict=True):
            pointer = f"atomic<{TYPES[dtype]}>*" if self.atomic_outputs else f"{TYPES[dtype]}*"
            entry.give(pointer, name, entry.take(entry.pointers, pointer))
        sizes = ["{" + ", ".join(entry.take(entry.scalars, "int") for _ in range(3)) + "}" for _ in range(2)]
        for word in sorted({token.word for token in source.all if _ATTRIBUTE.fullmatch(token.word)}):
            entry.give(f"decltype(metal::inner::Thread().{word}())", word, f"metal_thread.{word}()")

        names = ", ".join(f"{kind} {dialect.respell(name)}" for kind, name, _ in signature.template)
        values = ", ".join(value for _, _, value in signature.template)
        parameters = ", ".join(entry.pointers + entry.scalars)
        return f"""#include "metal/prelude.cuh"
namespace msl {{
#line 1 "user"
{header}
#line 1 "signature"
template <{names or "int = 0"}> __forceinline__ void metal_body({", ".join(entry.parameters)}) {{
#line {header.next_line} "user"
{source}
#line 2 "signature"
}}
extern "C" __global__ void __launch_bounds__({signature.most_threads}) KERNEL({parameters}) {{
  const auto metal_thread = metal::inner::Thread::locate<{str(signature.folded).lower()}>({", ".join(sizes)});
  if (!metal_thread.exists()) return;
  {" ".join(entry.locals)}
  metal_body<{values}>({", ".join(entry.arguments)});
}}
}}  // namespace msl
using msl::KERNEL;
"""

    def _add_input(self, entry: "_Entry", name: str, kind: tuple[mx.Dtype, int] | type) -> None:
        if isinstance(kind, type):
            entry.give(f"const {kind.__name__}&", name, entry.take(entry.scalars, kind.__name__))
            return
        element, rank = f"const {TYPES[kind[0]]}", kind[1]
        pointer = entry.take(entry.pointers, f"{element}* __restrict__")
        if not rank:
            entry.give(f"{element}&", name, f"*{pointer}")
            return
        entry.give(f"{element}*", name, pointer)
        shape = [entry.take(entry.scalars, "int") for _ in range(rank * (name in self.shaped))]
        if name in self._mentioned("_shape"):
            entry.give("const int*", f"{name}_shape", entry.array("int", shape))
        if name in self.strided:
            entry.give("const long*", f"{name}_strides", f"metal_strides + {entry.strides}")
            entry.strides += rank
        elif name in self._mentioned("_strides"):
            strides = (" * ".join(["1l", *shape[axis + 1 :]]) for axis in range(rank))
            entry.give("const long*", f"{name}_strides", entry.array("long", strides))
        if name in self._mentioned("_ndim"):
            entry.give("const int&", f"{name}_ndim", str(rank))

    def explain(self, log: str) -> CompileError:
        """Turn NVRTC's log into an error that quotes the user's own lines."""
        problems = []
        for entry in re.split(r"\n\s*\n", log.partition("] ")[2]):
            if (message := re.search(r"error(?: #\S+)?: (.*)", entry)) and (line := _USERS_LINE.search(entry)):
                problems.append((int(line[1] or line[2]), re.sub(r"msl::|metal::|inner::", "", message[1])))
        if "too much shared data" in log:
            declarations = (i for i, line in enumerate(self._lines, 1) if re.search(r"\bthreadgroup\b", line))
            problems += [(i, "threadgroup memory exceeds 48 KB (Metal allows 32 KB)") for i in declarations]
        return (
            self._error(problems) if problems else CompileError(f"[metal_kernel] Cannot compile `{self.name}`: {log}")
        )

    @property
    def _lines(self) -> list[str]:
        return f"{self.header}\n{self.source}".split("\n")

    def _error(self, problems: list[dialect.Problem]) -> CompileError:
        in_header, report = self.header.count("\n") + 1, [f"[metal_kernel] Cannot run `{self.name}` on CUDA."]
        for line, message in list(dict.fromkeys(problems))[:_MAX_PROBLEMS]:
            where = f"header, line {line}" if line <= in_header else f"source, line {line - in_header}"
            report.append(f"{where}: {message}\n    {''.join(self._lines[line - 1 : line]).strip()}")
        return CompileError("\n".join(report))


class _Entry:
    """The entry point's parameters, and how it passes them on under the user's names."""

    def __init__(self) -> None:
        self.pointers: list[str] = []
        self.scalars: list[str] = []
        self.locals: list[str] = []
        self.parameters: list[str] = []
        self.arguments: list[str] = []
        self.strides = 0

    def take(self, parameters: list[str], kind: str) -> str:
        name = f"metal_{len(self.pointers) + len(self.scalars)}"
        parameters.append(f"{kind} {name}")
        return name

    def array(self, kind: str, values: Iterable[str]) -> str:
        name = f"metal_array_{len(self.locals)}"
        self.locals.append(f"const {kind} {name}[] = {{{', '.join(values)}}};")
        return name

    def give(self, kind: str, name: str, value: str) -> None:
        self.parameters.append(f"{kind} {dialect.respell(name)}")
        self.arguments.append(value)


@cache
def build(program: Program, signature: Signature, gpu: Gpu) -> Kernel:
    """Compile now, so that an error points at the call."""

    def attempt(rank_conditionals: bool) -> Kernel:
        kernel = Kernel(f"metal_{program.name}", program.cuda(signature, rank_conditionals), gpu)
        try:
            _ = kernel.image
        except CompileError as error:
            if rank_conditionals or not _AMBIGUOUS_CONDITIONAL.search(str(error)):
                raise program.explain(str(error)) from None
            return attempt(True)
        return kernel

    return attempt(False)
