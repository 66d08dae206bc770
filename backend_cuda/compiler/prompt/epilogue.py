"""Write the code with which the GEMM combines two products, such as an MLP's activation with its biases."""

from collections.abc import Sequence

from backend_cuda.compiler.codegen import index
from backend_cuda.compiler.codegen.body import Body
from backend_cuda.compiler.codegen.index import ZERO, Coords, flatten, variable
from backend_cuda.compiler.codegen.values import Values
from backend_cuda.compiler.ir.analysis import LAYOUT
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.prompt import sizes
from backend_cuda.ops.gemm import Epilogue
from backend_cuda.runtime.launch import C_TYPES

MAX_NODES = 64

_ROW = "unknown_row"
"""The epilogue knows a result's column and expert, so no code that it keeps may name this."""
_ALLOWED = (*LAYOUT, Op.MAP, Op.CAST, Op.TAKE, Op.SCALAR, Op.WEIGHT)


def write(combined: Node, members: Sequence[Node], routes: Node | None) -> tuple[Epilogue, list[Node]] | None:
    """Return the code and the weights that it reads, or ``None`` if it needs more than the GEMM has at hand."""
    body = Body()
    values = _EpilogueValues(body, members, routes)
    with body.stage(inline=True):
        try:
            result = values.at(combined, index.reshape(values.coords, members[0].shape, combined.shape))
        except Unsupported:
            return None
        body.emit(f"return {result};")
    if _ROW in (text := body.text()):
        return None
    parameters = tuple(f"const {C_TYPES[node.dtype]}* __restrict__ in{i}" for i, node in enumerate(values.weights))
    return Epilogue(parameters, text), values.weights


class _EpilogueValues(Values):
    def __init__(self, body: Body, members: Sequence[Node], routes: Node | None) -> None:
        super().__init__(body)
        rows, *middle, columns = members[0].shape
        self.coords = (variable(_ROW, rows), *[ZERO] * len(middle), variable("column", columns))
        self.weights: list[Node] = []
        self._sums = dict(zip(members, ("first", "second"), strict=True))
        self._routes = routes

    def at(self, node: Node, coords: Coords) -> str:
        if node in self._sums and coords == self.coords:
            self.assume(node, coords, self._sums[node])
        elif node is self._routes and flatten(coords, node.shape) == self.coords[0]:
            self.assume(node, coords, "expert")
        elif node.op not in _ALLOWED or sizes.counted_scalar(node):
            raise Unsupported(f"{node.op} in an epilogue")
        return super().at(node, coords)

    def pointer(self, node: Node, constant: bool = True) -> str:
        if node not in self.weights:
            self.weights.append(node)
        return f"in{self.weights.index(node)}"
