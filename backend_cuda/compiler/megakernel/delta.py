"""Write the delta rule's phase: a block takes some rows of one head's state, and keeps them in registers."""

from collections.abc import Callable, Sequence
from math import gcd

from backend_cuda.compiler.codegen.body import THREADS
from backend_cuda.compiler.codegen.index import ZERO, Coords, Index, flatten, variable
from backend_cuda.compiler.codegen.render import converted
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.megakernel.body import PhaseBody, PhaseValues
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.tuning import megakernel as tuning

# As in kernels/delta/delta_rule.cuh, this many lanes share a row, and each has runs of neighbouring columns.
_LANES, _RUN = 16, 4
_TEAMS = THREADS // _LANES
_MAX_KEY_WIDTH = 512


def write(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    q, k, v, decay, beta, state = root.inputs
    batch, heads, dv, dk = root.shape
    if dk > _MAX_KEY_WIDTH:
        raise Unsupported(f"a delta rule with keys wider than {_MAX_KEY_WIDTH}")
    count = 2 if dk <= tuning.MAX_PAIRED_DELTA_KEYS and dv > _TEAMS else 1  # Rows that a thread has a share of.
    sequence, head, part = body.spread([batch, heads, ceil_div(dv, _TEAMS * count)])
    lane, team = variable(f"(threadIdx.x % {_LANES})", _LANES), variable(f"(threadIdx.x / {_LANES})", _TEAMS)
    columns = [lane * _RUN + (start + i) for start in range(0, dk, _LANES * _RUN) for i in range(_RUN)]
    rows = [(sequence, head, (part * _TEAMS + team) * count + i) for i in range(count)]
    clamped_rows = [(sequence, head, row.clamped(dv)) for _, _, row in rows]

    def own_columns(read: Callable[[Node, Coords], str], node: Node, outer: Coords) -> str:
        """Those past the end of a row are zero."""
        texts = []
        for column in columns:
            value = read(node, (*outer, column.clamped(dk)))
            texts.append(value if column.high < dk else f"{column} < {dk}u ? {value} : 0.0f")
        return ", ".join(texts)

    with body.stage(inline=True) as start:
        loaded = ", ".join([own_columns(values.at, state, row) for row in clamped_rows])
        body.emit(f"DeltaRows<{dk}, {count}> rows{{{{{loaded}}}}};")
    body.prefetched.pop(state, None)  # It is loaded before any wait.

    with body.stage(start, inline=True):
        for name, node in (("q", q), ("k", k), ("decay", decay)):
            body.emit(f"const float {name}[] = {{{own_columns(values.tiles.cached, node, (sequence, head))}}};")
        beta_as_rows = Node(Op.RESHAPE, (beta,), (batch, heads, 1), beta.dtype)
        strength = values.tiles.cached(beta_as_rows, (sequence, head, ZERO))
        own_v = ", ".join([values.tiles.cached(v, row) for row in clamped_rows])
        body.emit(f"const float v[] = {{{own_v}}};", f"float out[{count}];")
        body.emit(f"rows.step(q, k, decay, v, {strength}, out);")
        for number, row in enumerate(rows):
            _store_row(body, values, number, row, columns)


def _store_row(body: PhaseBody, values: PhaseValues, number: int, row: Coords, columns: Sequence[Index]) -> None:
    """Store one of the thread's rows of the state, and the token's output if anything reads it."""
    state = body.phase.root
    *rows_shape, dk = state.shape
    out = body.let("float", f"warp_reduce<{_LANES}>(out[{number}], Sum{{}})")
    with body.inside(row, rows_shape):
        for output in body.phase.epilogue:
            with body.scope(f"if (threadIdx.x % {_LANES} == 0)"):
                pointer = values.pointer(output, constant=False)
                body.store(pointer, C_TYPES[output.dtype], flatten(row, rows_shape), [converted(out, output.dtype)])
        width = gcd(dk, _RUN)
        for first in range(0, len(columns), width):
            with body.inside([columns[first]], [dk]):
                updated = [f"rows.state[{number}][{first + i}]" for i in range(width)]
                offset = flatten((*row, columns[first]), state.shape)
                body.store(values.pointer(state, constant=False), C_TYPES[state.dtype], offset, updated)
