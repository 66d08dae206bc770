"""Write the code for one element of a node. Layout ops only change the coordinates, so they cost nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import gcd

from backend_cuda.compiler.codegen import index, render
from backend_cuda.compiler.codegen.body import Body
from backend_cuda.compiler.codegen.index import ZERO, Coords, Index, flatten, variable
from backend_cuda.compiler.codegen.render import converted, register_type
from backend_cuda.compiler.codegen.tiles import Lanes, Tiles, lanes_for, read
from backend_cuda.compiler.ir.analysis import reduced_length, size
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported

_MAX_UPDATES = 128


def replaced(coords: Coords, axis: int, *indices: Index) -> Coords:
    return (*coords[:axis], *indices, *coords[axis + 1 :])


class Values(ABC):
    """A subclass says which nodes lie in memory, and how its kernel finds them."""

    def __init__(self, body: Body, lanes: Lanes = lanes_for) -> None:
        self.body = body
        self.tiles = Tiles(body, self.at, lanes)

    @abstractmethod
    def pointer(self, node: Node, constant: bool = True) -> str:
        """Return a pointer to the first element of a node that lies in global memory."""

    def integer(self, node: Node) -> str:
        """Return the value of an ``integer`` node."""
        raise Unsupported("a run-time integer in a kernel that takes none")

    def capacity(self, buffer: Node) -> str:
        """Return how many rows a KV buffer has for each head, as a ``u32``."""
        raise Unsupported("a KV buffer in a kernel that reads none")

    def slice_start(self, start: int) -> Index | int:
        return start

    def is_loaded(self, node: Node) -> bool:
        """Say whether the node is loaded, rather than computed from its inputs."""
        return node.op in (Op.INPUT, Op.WEIGHT)

    def load(self, node: Node, coords: Coords) -> str:
        """Return a variable that holds one element of a loaded node."""
        if size(node) >= 2**32:
            raise Unsupported("an unquantized array of over 2^32 elements")
        # An input may be a view at any offset.
        width = 1 if node.op == Op.INPUT else gcd(size(node), 8, 16 // node.dtype.size)
        return self._let(node, read(self.body, self.pointer(node), flatten(coords, node.shape), width))

    def at(self, node: Node, coords: Coords) -> str:
        """Return a variable or a literal that holds ``node[coords]``."""
        known = self.body.current.known
        if (node, coords) not in known:
            write = self.load if self.is_loaded(node) else getattr(self, f"_{node.op}")
            known[node, coords] = write(node, coords)
        return known[node, coords]

    def assume(self, node: Node, coords: Coords, text: str) -> None:
        """Give the value that a kernel has computed by itself, such as a product's sum."""
        self.body.current.known[node, coords] = self._let(node, converted(text, node.dtype))

    def cache_offset(self, write: Node, coords: Coords) -> Index:
        """Return where the buffer has ``coords``. Its capacity and sequences can change with no new compile."""
        (buffer, _, _, sequences), sequence = write.inputs, coords[0]
        if sequences.op != Op.SCALAR:
            sequence = variable(f"math::min(u32({sequence}), u32({self.at(sequences, ())} - 1))", buffer.shape[0])
        head = flatten((sequence, coords[1]), buffer.shape[:2])
        capacity = self.capacity(buffer)
        return (variable(f"({head} * {capacity})", size(buffer)) + coords[2]) * buffer.shape[3] + coords[3]

    def old_row(self, write: Node, coords: Coords) -> str:
        """Read a ``cache_write``'s buffer as it was."""
        buffer = write.inputs[0]
        text = read(self.body, self.pointer(buffer), self.cache_offset(write, coords), gcd(buffer.shape[3], 8))
        return self._let(buffer, text)

    def new_row(self, write: Node, coords: Coords) -> str:
        return self.tiles.cached(write.inputs[1], replaced(coords, 2, self.among_new(write, coords[2])[1]))

    def among_new(self, write: Node, row: Index) -> tuple[str, Index]:
        """Return a test of whether a ``cache_write`` replaces the row, and if so by which of its own."""
        count, past = write.inputs[1].shape[2], f"{row} - u32({self.at(write.inputs[2], ())})"
        return f"{past} < {count}u", variable(f"math::min({past}, {count - 1}u)", count)

    def _let(self, node: Node, text: str) -> str:
        return self.body.let(register_type(node.dtype), text)

    def _integer(self, node: Node, coords: Coords) -> str:
        return self._let(node, self.integer(node))

    def _scalar(self, node: Node, coords: Coords) -> str:
        return render.scalar(node.attrs["value"], node.dtype)

    def _iota(self, node: Node, coords: Coords) -> str:
        return f"int({coords[0]})"

    def _map(self, node: Node, coords: Coords) -> str:
        operands = [self.at(each, coords) for each in node.inputs]
        return self._let(node, render.elementwise(node.attrs["name"], operands, node.dtype))

    def _cast(self, node: Node, coords: Coords) -> str:
        return self._let(node, converted(self.at(node.inputs[0], coords), node.dtype))

    def _reshape(self, node: Node, coords: Coords) -> str:
        return self.at(node.inputs[0], index.reshape(coords, node.shape, node.inputs[0].shape))

    def _broadcast(self, node: Node, coords: Coords) -> str:
        [x] = node.inputs
        own = coords[len(coords) - len(x.shape) :]
        return self.at(x, tuple(ZERO if length == 1 else i for i, length in zip(own, x.shape, strict=True)))

    def _transpose(self, node: Node, coords: Coords) -> str:
        return self.at(node.inputs[0], tuple(coords[node.attrs["axes"].index(axis)] for axis in range(len(coords))))

    def _slice(self, node: Node, coords: Coords) -> str:
        axes = zip(coords, node.attrs["starts"], node.attrs["steps"], strict=True)
        return self.at(node.inputs[0], tuple(i * step + self.slice_start(start) for i, start, step in axes))

    def _concatenate(self, node: Node, coords: Coords) -> str:
        """Compute every part that the element may fall in, and pick one: no branch holds up the loads."""
        axis, end, text = node.attrs["axis"], node.shape[node.attrs["axis"]], ""
        for part in reversed(node.inputs):
            start = end - part.shape[axis]
            if (coords[axis].low < end and (coords[axis].high >= start)) or not (text or start):
                value = self.at(part, replaced(coords, axis, (coords[axis] + -start).clamped(end - start)))
                text = f"{coords[axis]} < {end}u ? {value} : {text}" if text else value
            end = start
        return self._let(node, text)

    def _position(self, indices: Node, coords: Coords, length: int) -> Index:
        return variable(self.body.let("u32", f"wrap({self.at(indices, coords)}, {length})"), length)

    def _take(self, node: Node, coords: Coords) -> str:
        (x, indices), axis = node.inputs, node.attrs["axis"]
        end = axis + len(indices.shape)
        return self.at(x, (*coords[:axis], self._position(indices, coords[axis:end], x.shape[axis]), *coords[end:]))

    def _take_along(self, node: Node, coords: Coords) -> str:
        (x, indices), axis = node.inputs, node.attrs["axis"]
        return self.at(x, replaced(coords, axis, self._position(indices, coords, x.shape[axis])))

    def _put_along(self, node: Node, coords: Coords) -> str:
        (x, indices, updates), axis = node.inputs, node.attrs["axis"]
        if indices.shape[axis] > _MAX_UPDATES:
            raise Unsupported(f"a scatter of over {_MAX_UPDATES} values along one axis")
        value = self.at(x, coords)
        for i in range(indices.shape[axis]):
            source = replaced(coords, axis, Index(i))
            target = self._position(indices, source, x.shape[axis])
            value = self._let(node, f"{target} == {coords[axis]} ? {self.at(updates, source)} : {value}")
        return value

    def _fold(self, node: Node, coords: Coords, kind: str, term: Callable[[Coords, Index], str]) -> str:
        if reduced_length(node):
            return self._let(node, converted(self.tiles.reduced(node, coords, kind, term), node.dtype))
        total, *terms = (term(coords, Index(i)) for i in range(node.inputs[0].shape[-1]))
        for each in terms:
            total = self._let(node, f"{render.combine(kind)}({total}, {each})")
        return self._let(node, converted(total, node.dtype))

    def _reduce(self, node: Node, coords: Coords) -> str:
        return self._fold(node, coords, node.attrs["kind"], lambda row, i: self.at(node.inputs[0], (*row[:-1], i)))

    def _matmul(self, node: Node, coords: Coords) -> str:
        x, w = node.inputs
        # Each row of x is read for many outputs, so keep it in shared memory if it fits.
        left = self.tiles.cached if reduced_length(node) and x.shape[-1] <= 8192 and node.shape[-1] > 256 else self.at

        def term(at: Coords, i: Index) -> str:
            return self._let(node, f"multiply({left(x, (*at[:-1], i))}, {self.at(w, (*at[:-2], at[-1], i))})")

        return self._fold(node, coords, "sum", term)

    def _argsort(self, node: Node, coords: Coords) -> str:
        return self.tiles.sorted(node, coords)

    def _dequantize(self, node: Node, coords: Coords) -> str:
        (w, scales, *biases), format, row = node.inputs, node.attrs["format"], coords[:-1]
        unit, code = divmod(coords[-1], 8)
        first, byte = divmod(unit * format.bits, 4)
        last = divmod(unit * format.bits + (format.bits - 1), 4)[0]
        group = (*row, divmod(coords[-1], format.group_size)[0])
        words = f"({self.at(w, (*row, first))} | u64({self.at(w, (*row, last))}) << 32) >> 8 * {byte}"
        bias = self.at(biases[0], group) if biases else "-0.0f"
        values = self.body.let("auto", f"dequantize_unit<{format}>({words}, {self.at(scales, group)}, {bias})")
        return self._let(node, converted(f"{values}.at[{code}]", node.dtype))

    def _cache_write(self, node: Node, coords: Coords) -> str:
        is_new, _ = self.among_new(node, coords[2])
        return self._let(node, f"{is_new} ? {self.new_row(node, coords)} : {self.old_row(node, coords)}")
