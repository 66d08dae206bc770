"""Write an attention phase. Generated lambdas give the kernel its queries, keys, values, mask and sinks."""

from math import prod

from backend_cuda.compiler.codegen.body import WARPS
from backend_cuda.compiler.codegen.index import ZERO, Coords, Index, flatten, variable
from backend_cuda.compiler.codegen.render import literal
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel.attention_plan import cache_behind, is_boolean, mask_of, plan_attention
from backend_cuda.compiler.megakernel.body import Kind, PhaseBody, PhaseValues
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning


def write(body: PhaseBody, values: PhaseValues, root: Node, gpu: Gpu) -> None:
    writer = _Writer(body, values, root, gpu)
    with body.stage(inline=True) as start:
        writer.find_split()
        writer.prefetch_caches()
    with body.stage(start, inline=True) as sums:
        writer.define_bias()
        if writer.plan.on_tensor_cores:
            writer.accumulate_on_tensor_cores()
        else:
            writer.accumulate_on_lanes()
    with body.stage(sums, inline=True):
        writer.finish()


class _Writer:
    def __init__(self, body: PhaseBody, values: PhaseValues, root: Node, gpu: Gpu) -> None:
        self.body, self.values, self.root = body, values, root
        self.q, self.k, self.v, self.length, *_ = root.inputs
        self.mask = mask_of(root)
        self.plan = plan = plan_attention(root, values.is_loaded(self.k) or values.is_loaded(self.v), gpu)
        batch, *others = plan.grid
        self.sequence, self.split, self.key_head, self.part, self.piece, self.token = body.spread(
            [batch, plan.kv_splits, *others]
        )
        self.first_head = self.key_head * (self.q.shape[1] // self.k.shape[1]) + self.part * plan.heads
        self.first_value = self.piece * plan.dv
        # The parameters of the lambdas.
        self.head = self.first_head + variable("head", plan.heads)
        self.key = variable("key", self.k.shape[2])
        # The sizes of ``Split::Partial`` and ``Split::Shared``.
        self.partial_bytes = ceil_div(4 * plan.heads * (plan.dv + 2), 16) * 16
        self.shared_offset = body.reserve(WARPS * self.partial_bytes + 16)

    def find_split(self) -> None:
        body, plan, tokens = self.body, self.plan, self.q.shape[2]
        head_pitch = tokens * self.v.shape[3]
        body.emit(f"using Split = KvSplit<{plan.heads}, {plan.dv}, {head_pitch}, {plan.stride}, {plan.kv_splits}>;")
        seen = self.values.at(self.length, ())
        if self.root.attrs["causal"]:
            seen = f"{seen} - {tokens - 1} + {self.token}"
        body.emit(f"const Split split({self.split}, {seen});", "if (split.index >= split.count) return;")

    def prefetch_caches(self) -> None:
        """Of the blocks that read the same rows, the first asks for them."""
        read: list[Node] = []
        for x in (self.k, self.v):
            read += x.inputs if x.op == Op.DEQUANTIZE and not self.values.is_loaded(x) else [x]
        first_row = (self.sequence, self.key_head, variable("split.begin", self.k.shape[2]), ZERO)
        rows = f"math::min(split.end - split.begin, {tuning.PREFETCHED_KEYS}u)"
        for cache in dict.fromkeys(each for each in read if each.op == Op.CACHE_WRITE):
            buffer, offset = cache.inputs[0], self.values.cache_offset(cache, first_row)
            start, size = f"{self.values.pointer(buffer)} + {offset}", f"{rows} * {buffer.shape[3] * buffer.dtype.size}"
            is_first = f"{self.part + self.piece + self.token} == 0"
            self.body.emit(f"if ({is_first}) prefetch({start}, {size}, threadIdx.x, THREADS);")

    def define_bias(self) -> None:
        with self.body.scope("const auto bias = [&](u32 head, u32 key)", "};"):
            bias = self.values.at(self.mask, (self.sequence, self.head, self.token, self.key)) if self.mask else "0.0f"
            self.body.emit(
                f"return {bias} ? 0.0f : negative_infinity();" if is_boolean(self.mask) else f"return {bias};"
            )

    def accumulate_on_tensor_cores(self) -> None:
        query = self.values.tiles.stored(self.q, (self.sequence, self.head, self.token, ZERO))
        self.body.emit(f"const auto queries = [&](u32 head) {{ return {query}; }};")
        self._define_pointers("keys", self.k, ZERO)
        self._define_pointers("values", self.v, self.first_value)
        spare = f"values({self.values.at(self.v.inputs[2], ())})" if is_boolean(self.mask) else "nullptr"
        kind = f"{self._sizes()}, {C_TYPES[self.q.dtype]}"
        self.body.emit(f"accumulate_on_tensor_cores<{kind}>({self._operands()}, {spare});")

    def accumulate_on_lanes(self) -> None:
        body, plan = self.body, self.plan
        with body.scope("const auto queries = [&](u32 head, u32 run)", "};"):
            query = [self.values.tiles.cached(self.q, coords) for coords in self._run(self.q, self.head, self.token)]
            body.emit(f"return Vector<float, {plan.run}>{_braced(query)};")
        self._define_runs("keys", self.k)
        self._define_runs("values", self.v)
        body.emit(f"accumulate_on_lanes<{self._sizes()}, {plan.run}, {plan.lanes}>({self._operands()});")

    def finish(self) -> None:
        body, values, root, plan = self.body, self.values, self.root, self.plan
        with body.scope("const auto sink = [&](u32 head)", "};"):
            sink = values.at(root.inputs[-1], (self.head,)) if root.attrs["sinks"] else "negative_infinity()"
            body.emit(f"return {sink};")
        groups = prod(plan.grid)
        group = flatten((self.sequence, self.key_head, self.part, self.piece, self.token), plan.grid)
        # A cache line holds the partial results of one group only, so that none is read before it is complete.
        pitch = ceil_div(plan.kv_splits * self.partial_bytes, 128) * 128
        scratch = f"pointer<u8>({body.argument(Kind.SCRATCH, groups * pitch)}) + {group * pitch}"
        partials = f"reinterpret_cast<Split::Partial*>({scratch})"
        ticket = f"pointer<u32>({body.argument(Kind.ZEROS, 4 * groups)}) + {group}"
        first = flatten((self.sequence, self.first_head, self.token, self.first_value), root.shape)
        out = f"{values.pointer(root, constant=False)} + {first}"
        body.emit(f"split.finish({self._shared()}, {partials}, {ticket}, sink, {out});")

    def _sizes(self) -> str:
        return f"{self.plan.heads}, {self.q.shape[3]}, {self.plan.dv}"

    def _shared(self) -> str:
        return f"*{self.body.shared_pointer('Split::Shared', self.shared_offset)}"

    def _operands(self) -> str:
        scale = literal(self.root.attrs["scale"], self.root.dtype)
        return f"split, {self._shared()}, {scale}, queries, keys, values, bias"

    def _define_pointers(self, name: str, x: Node, column: Index) -> None:
        """The step's own rows are not in the buffer yet."""
        body, values, cache = self.body, self.values, cache_behind(x)
        assert cache
        (buffer, rows, *_), row = cache.inputs, variable("key", cache.shape[2])
        is_new, which = values.among_new(cache, row)
        offset = values.cache_offset(cache, (self.sequence, self.key_head, ZERO, column))
        new = values.tiles.stored(rows, (self.sequence, self.key_head, which, column))
        body.emit(f"const auto* old_{name} = {values.pointer(buffer)} + {offset};")
        with body.scope(f"const auto {name} = [&](u32 key)", "};"):
            if x is not cache:
                picked = values.at(x.inputs[1], (self.sequence, self.key_head, self.key, ZERO))
                body.emit(f"key = wrap({picked}, {cache.shape[2]});")
            body.emit(f"return {is_new} ? {new} : old_{name} + key * {buffer.shape[3]};")

    def _run(self, node: Node, head: Index, row: Index) -> list[Coords]:
        width = self.plan.run
        first = variable("run", node.shape[3] // width) * width
        return [(self.sequence, head, row, first + i) for i in range(width)]

    def _define_runs(self, name: str, node: Node) -> None:
        body, values = self.body, self.values
        run, is_cache = self._run(node, self.key_head, self.key), node.op == Op.CACHE_WRITE
        with body.scope(f"const auto {name} = [&](u32 key, u32 run)", "};"):
            old = [values.old_row(node, coords) if is_cache else values.at(node, coords) for coords in run]
            body.emit(f"Vector<float, {self.plan.run}> row{_braced(old)};")
            if is_cache:
                is_new, _ = values.among_new(node, self.key)
                with body.scope(f"if ({is_new})"):
                    body.emit(f"row = {_braced([values.new_row(node, coords) for coords in run])};")
            body.emit("return row;")


def _braced(elements: list[str]) -> str:
    """Return the initializer of a ``Vector``."""
    return "{{" + ", ".join(elements) + "}}"
