"""Write the code for one element of a node. Layout ops only change the place, so they cost nothing."""

from collections.abc import Callable, Sequence
from math import gcd

from backend_cuda.compiler.codegen import index, render
from backend_cuda.compiler.codegen.body import Body
from backend_cuda.compiler.codegen.index import ZERO, Coords, Index, flatten, variable
from backend_cuda.compiler.codegen.render import converted, register_type
from backend_cuda.compiler.codegen.tiles import Tiles, read
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.megakernel.schedule import reduced_length, size
from backend_cuda.runtime.launch import C_TYPES

_PREFETCHED_BYTES = 2 << 20
_MAX_UPDATES = 128


def replaced(place: Coords, axis: int, *indices: Index) -> Coords:
    return (*place[:axis], *indices, *place[axis + 1 :])


class Values:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.tiles = Tiles(body, self.at)

    def at(self, node: Node, place: Coords) -> str:
        """Return a variable or a literal that holds ``node[place]``."""
        known = self.body.current.known
        if (node, place) not in known:
            stored = node.op in (Op.INPUT, Op.WEIGHT) or self.body.schedule.is_read(node, self.body.phase)
            known[node, place] = (self._load if stored else getattr(self, f"_{node.op}"))(node, place)
        return known[node, place]

    def assume(self, node: Node, place: Coords, text: str) -> None:
        """Give the value that a kernel has computed for the root of its phase."""
        self.body.current.known[node, place] = self._let(node, converted(text, node.dtype))

    def store_all(self, places: Sequence[Coords]) -> None:
        """Store what the phase keeps, at the root's ``places``. An epilogue keeps each element's position."""
        body, root = self.body, self.body.phase.root
        own = {root: [self.at(root, place) for place in places]}
        for node in body.phase.epilogue:
            for i, place in enumerate(places):
                at = index.reshape(place, root.shape, node.shape)
                for each in filter(own.__contains__, node.inputs):
                    body.current.known[each, index.reshape(at, node.shape, each.shape)] = own[each][i]
                own.setdefault(node, []).append(self.at(node, at))
        for node in body.phase.stores:
            body.store(self.pointer(node, False), C_TYPES[node.dtype], flatten(places[0], root.shape), own[node])

    def address(self, node: Node) -> str:
        """Return where the node lies, as a number. The step then waits for the phase that stores it."""
        if self.body.schedule.is_read(node, self.body.phase):
            self.body.current.loads[node] = None
        return f"argument({self.body.argument('pointer', node)})"

    def pointer(self, node: Node, constant: bool = True) -> str:
        return f"global_pointer<{'const ' * constant}{C_TYPES[node.dtype]}>({self.address(node)})"

    def cache_offset(self, write: Node, place: Coords) -> Index:
        """Return where the buffer has ``place``. Its capacity and sequences can change with no new compile."""
        (buffer, _, _, sequences), sequence = write.inputs, place[0]
        if sequences.op != Op.SCALAR:
            sequence = variable(f"math::min(u32({sequence}), u32({self.at(sequences, ())} - 1))", buffer.shape[0])
        head = flatten((sequence, place[1]), buffer.shape[:2])
        capacity = f"u32(argument({self.body.argument('capacity', buffer)}))"
        return (variable(f"({head} * {capacity})", size(buffer)) + place[2]) * buffer.shape[3] + place[3]

    def old_row(self, write: Node, place: Coords) -> str:
        """Read a ``cache_write``'s buffer as it was."""
        buffer = write.inputs[0]
        text = read(self.body, self.pointer(buffer), self.cache_offset(write, place), gcd(buffer.shape[3], 8))
        return self._let(buffer, text)

    def new_row(self, write: Node, place: Coords) -> str:
        return self.tiles.cached(write.inputs[1], replaced(place, 2, self.among_new(write, place[2])[1]))

    def among_new(self, write: Node, row: Index) -> tuple[str, Index]:
        """Return a test of whether a ``cache_write`` replaces the row, and if so by which of its own."""
        count, past = write.inputs[1].shape[2], f"{row} - u32({self.at(write.inputs[2], ())})"
        return f"{past} < {count}u", variable(f"math::min({past}, {count - 1}u)", count)

    def _let(self, node: Node, text: str) -> str:
        return self.body.let(register_type(node.dtype), text)

    def _load(self, node: Node, place: Coords) -> str:
        if size(node) >= 2**32:
            raise Unsupported("an unquantized array of over 2^32 elements")
        if node.op in (Op.INPUT, Op.WEIGHT) and 64 < size(node) * node.dtype.size <= _PREFETCHED_BYTES:
            self.body.early[node] = None
        # An input may be a view at any offset.
        width = 1 if node.op == Op.INPUT else gcd(size(node), 8, 16 // node.dtype.size)
        return self._let(node, read(self.body, self.pointer(node), flatten(place, node.shape), width))

    def _integer(self, node: Node, place: Coords) -> str:
        return self._let(node, f"argument({self.body.argument('integer', node)})")

    def _scalar(self, node: Node, place: Coords) -> str:
        return render.scalar(node.attrs["value"], node.dtype)

    def _iota(self, node: Node, place: Coords) -> str:
        return f"int({place[0]})"

    def _map(self, node: Node, place: Coords) -> str:
        operands = [self.at(each, place) for each in node.inputs]
        return self._let(node, render.elementwise(node.attrs["name"], operands, node.dtype))

    def _cast(self, node: Node, place: Coords) -> str:
        return self._let(node, converted(self.at(node.inputs[0], place), node.dtype))

    def _reshape(self, node: Node, place: Coords) -> str:
        return self.at(node.inputs[0], index.reshape(place, node.shape, node.inputs[0].shape))

    def _broadcast(self, node: Node, place: Coords) -> str:
        [x] = node.inputs
        own = place[len(place) - len(x.shape) :]
        return self.at(x, tuple(ZERO if length == 1 else i for i, length in zip(own, x.shape, strict=True)))

    def _transpose(self, node: Node, place: Coords) -> str:
        return self.at(node.inputs[0], tuple(place[node.attrs["axes"].index(axis)] for axis in range(len(place))))

    def _slice(self, node: Node, place: Coords) -> str:
        axes = zip(place, node.attrs["starts"], node.attrs["steps"], strict=True)
        return self.at(node.inputs[0], tuple(i * step + start for i, start, step in axes))

    def _concatenate(self, node: Node, place: Coords) -> str:
        """Compute every part that the place may fall in, and pick one: no branch holds up the loads."""
        axis, end, text = node.attrs["axis"], node.shape[node.attrs["axis"]], ""
        for part in reversed(node.inputs):
            start = end - part.shape[axis]
            if (place[axis].low < end and (place[axis].high >= start)) or not (text or start):
                value = self.at(part, replaced(place, axis, (place[axis] + -start).clamped(end - start)))
                text = f"{place[axis]} < {end}u ? {value} : {text}" if text else value
            end = start
        return self._let(node, text)

    def _position(self, indices: Node, place: Coords, length: int) -> Index:
        return variable(self.body.let("u32", f"wrap({self.at(indices, place)}, {length})"), length)

    def _take(self, node: Node, place: Coords) -> str:
        (x, indices), axis = node.inputs, node.attrs["axis"]
        end = axis + len(indices.shape)
        return self.at(x, (*place[:axis], self._position(indices, place[axis:end], x.shape[axis]), *place[end:]))

    def _take_along(self, node: Node, place: Coords) -> str:
        (x, indices), axis = node.inputs, node.attrs["axis"]
        return self.at(x, replaced(place, axis, self._position(indices, place, x.shape[axis])))

    def _put_along(self, node: Node, place: Coords) -> str:
        (x, indices, updates), axis = node.inputs, node.attrs["axis"]
        if indices.shape[axis] > _MAX_UPDATES:
            raise Unsupported(f"a scatter of over {_MAX_UPDATES} values along one axis")
        value = self.at(x, place)
        for i in range(indices.shape[axis]):
            source = replaced(place, axis, Index(i))
            target = self._position(indices, source, x.shape[axis])
            value = self._let(node, f"{target} == {place[axis]} ? {self.at(updates, source)} : {value}")
        return value

    def _fold(self, node: Node, place: Coords, kind: str, term: Callable[[Coords, Index], str]) -> str:
        if reduced_length(node):
            return self._let(node, converted(self.tiles.reduced(node, place, kind, term), node.dtype))
        total, *terms = (term(place, Index(i)) for i in range(node.inputs[0].shape[-1]))
        for each in terms:
            total = self._let(node, f"{render.combine(kind)}({total}, {each})")
        return self._let(node, converted(total, node.dtype))

    def _reduce(self, node: Node, place: Coords) -> str:
        return self._fold(node, place, node.attrs["kind"], lambda row, i: self.at(node.inputs[0], (*row[:-1], i)))

    def _matmul(self, node: Node, place: Coords) -> str:
        x, w = node.inputs
        # Each row of x is read for many outputs, so keep it in shared memory if it fits.
        left = self.tiles.cached if reduced_length(node) and x.shape[-1] <= 8192 and node.shape[-1] > 256 else self.at

        def term(at: Coords, i: Index) -> str:
            return self._let(node, f"multiply({left(x, (*at[:-1], i))}, {self.at(w, (*at[:-2], at[-1], i))})")

        return self._fold(node, place, "sum", term)

    def _argsort(self, node: Node, place: Coords) -> str:
        return self.tiles.sorted(node, place)

    def _dequantize(self, node: Node, place: Coords) -> str:
        (w, scales, *biases), format, row = node.inputs, node.attrs["format"], place[:-1]
        unit, code = divmod(place[-1], 8)
        first, byte = divmod(unit * format.bits, 4)
        last = divmod(unit * format.bits + (format.bits - 1), 4)[0]
        group = (*row, divmod(place[-1], format.group_size)[0])
        words = f"({self.at(w, (*row, first))} | u64({self.at(w, (*row, last))}) << 32) >> 8 * {byte}"
        bias = self.at(biases[0], group) if biases else "-0.0f"
        values = self.body.let("auto", f"dequantize_unit<{format}>({words}, {self.at(scales, group)}, {bias})")
        return self._let(node, converted(f"{values}.at[{code}]", node.dtype))

    def _cache_write(self, node: Node, place: Coords) -> str:
        is_new, _ = self.among_new(node, place[2])
        return self._let(node, f"{is_new} ? {self.new_row(node, place)} : {self.old_row(node, place)}")
