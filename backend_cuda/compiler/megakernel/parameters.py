"""What the host passes to a megakernel at each launch."""

from collections.abc import Sequence

from backend_cuda.compiler.ir.graph import Node, Op, Unsupported

ADDRESSES = ("table", "counters", "scratch", "used")
"""The buffers that we allocate. ``used`` is the set of counters that the launch before this one used."""
_MAX_PARAMETERS = 500  # Of 8 bytes, in the 4 KB that every driver allows.


class Parameters:
    """In order, the kernel takes:

    - pointers: the arrays in ``array_slots``, an output that it leaves alone, and the ``fresh`` outputs;
    - the ``ADDRESSES``, and how many bytes of ``used`` to clear;
    - integers: those in ``integer_slots``, and the rows of one KV buffer for each of the graph's ``capacities``.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.array_slots = _slots(nodes, Op.INPUT)
        self.integer_slots = _slots(nodes, Op.INTEGER)
        self.fresh = [node for node in outputs if node.op != Op.CACHE_WRITE]
        buffers = [node.inputs[0] for node in nodes if node.op == Op.CACHE_WRITE]
        self.capacities: dict[int, int] = {buffer.shape[2]: buffer.attrs["slot"] for buffer in buffers}
        """The slot of a buffer, by its rows in the graph. Buffers with equal rows there must have equal real rows."""
        self.pointers = len(self.array_slots) + 1 + len(self.fresh)
        self.integers = len(self.integer_slots) + len(self.capacities)
        if self.pointers + len(ADDRESSES) + self.integers > _MAX_PARAMETERS:
            raise Unsupported(f"a step with over {_MAX_PARAMETERS} arguments and results")

    # The table adds each of its entries to one *base*: a pointer, or after those one of ``other_bases``.

    @property
    def other_bases(self) -> list[str]:
        return ["0", "counters", "scratch", *(f"u64(i{i})" for i in range(self.integers))]

    def array_base(self, slot: int) -> int:
        return self.array_slots.index(slot)

    def output_base(self, number: int) -> int:
        return len(self.array_slots) + 1 + number

    @property
    def zero_base(self) -> int:
        return self.pointers

    @property
    def counters_base(self) -> int:
        return self.pointers + 1

    @property
    def scratch_base(self) -> int:
        return self.pointers + 2

    def integer_base(self, slot: int) -> int:
        return self.pointers + 3 + self.integer_slots.index(slot)

    def capacity_base(self, rows: int) -> int:
        return self.pointers + 3 + len(self.integer_slots) + list(self.capacities).index(rows)


def _slots(nodes: Sequence[Node], op: Op) -> list[int]:
    return list(dict.fromkeys(node.attrs["slot"] for node in nodes if node.op == op))
