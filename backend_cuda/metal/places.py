"""Tell each SIMD-group function its place in the source, so that lanes can rejoin as they do on Metal.

``kernels/metal/converge.cuh`` lets the lanes at the earliest place go first. That is Metal's order, once lanes also
meet before each call of a function that holds such a place, and at the end of each turn of a loop that does.
"""

import re
from collections.abc import Iterator

from backend_cuda.metal.tokens import Run, Text

_BUILT_IN = re.compile(
    r"simdgroup_barrier|(simd|quad)_(sum|product|max|min|and|or|xor|all|any|ballot|is_first|active_threads_mask"
    r"|broadcast(_first)?|prefix_(in|ex)clusive_(sum|product)|shuffle(_xor|(_rotate|_and_fill)?_(up|down))?)"
)
_ATTRIBUTES = ("__attribute__", "alignas", "decltype")


def mark(header: Text, source: Text) -> None:
    """Add the places to a kernel's text."""
    bodies = list(_functions(header.code))
    regions = [(header.code, body) for _, body in bodies] + [(source.code, range(len(source.code)))]
    macros = [(run, range(run.body, len(run))) for run in header.macros + source.macros]
    named = [(name, header.code, body) for name, body in bodies]
    named += [(name, run, body) for run in (header.code, source.code) for name, body in _lambdas(run)]
    functions = {name for name, _, _ in named}
    named += [(run[2], run, body) for run, body in macros]

    collective = {run[i] for run, body in regions + macros for i in body if _BUILT_IN.fullmatch(run[i])}
    while more := {name for name, run, body in named if any(run[i] in collective for i in body)} - collective:
        collective |= more

    for run, body in regions + macros:
        for i in body:
            if run[i] in ("for", "while", "do"):
                _mark_loop(run, i, collective)
            elif run[i] in collective and run[opener := run.past_angles(i + 1)] == "(" and opener in run.partner:
                closer = run.partner[opener]
                if run[i] in functions:
                    run.prefix(_callee_start(run, i), f"(metal::inner::meet({_place(run, i, closer)}), ")
                    run.suffix(closer, ")")
                elif _BUILT_IN.fullmatch(run[i]):
                    run.prefix(closer, ", " * (closer > opener + 1) + _place(run, closer, closer))


def _place(run: Run, here: int, there: int) -> str:
    """Write the place of the token ``there``, for use at ``here``. In a macro, the line is that of each use."""
    ahead = 0 if run.is_directive else run.tokens[there].line - run.tokens[here].line
    return f"metal::inner::Place{{(__LINE__ + {ahead}u) << 17 | {run.tokens[there].number % 2**17}}}"


def _mark_loop(run: Run, i: int, collective: set[str]) -> None:
    end = run.statement_end(i)
    if not any(run[j] in collective for j in range(i, end + 1)):
        return
    if run[i] == "for":
        before = next((j for j in run.walk(i + 2) if run[j] == ";"), None)
    else:
        before = i + 1 if run[i] == "while" else run.partner.get(end)
    if before is not None:
        run.suffix(before, f"metal::inner::meet({_place(run, before, end)}), " + "true" * (run[before + 1] == ";"))


def _functions(run: Run, start: int = 0) -> Iterator[tuple[str, range]]:
    """Find the functions of a namespace or struct, and the tokens of their bodies."""
    name = None
    for i in run.walk(start):
        if run[i] == "(" and name is None and run[i - 1] not in _ATTRIBUTES:
            name = run[run.past_angles(i - 1, -1)]
        elif run[i] == "{":
            yield from _functions(run, i + 1) if name is None else [(name, range(i, run.partner.get(i, i)))]
        if run[i] in ("{", ";"):
            name = None


def _lambdas(run: Run) -> Iterator[tuple[str, range]]:
    for i in run.find("["):
        if run[i - 1] == "=" and (body := next((j for j in run.walk(i) if run[j] == "{"), None)):
            yield run[i - 2], range(body, run.partner.get(body, body))


def _callee_start(run: Run, i: int) -> int:
    """Go back from the ``f`` of ``a[0].b::template f(...)`` to the ``a``."""
    while run[i - 1] in (".", "->", "::", "template"):
        i -= 1
        if run[i] != "template":
            while run[i - 1] in (")", "]") and i - 1 in run.partner:
                i = run.partner[i - 1]
            i = run.past_angles(i - 1, -1) + 1
            i -= run[i - 1].isidentifier() and run[i - 1] != "return"
    return i
