"""Join a megakernel's functions into its source."""

from backend_cuda.compiler.megakernel.parameters import ADDRESSES, Parameters
from backend_cuda.compiler.megakernel.tasks import Functions
from backend_cuda.tuning import megakernel as tuning

_HEADERS = (
    "generated/sort.cuh",
    "megakernel/gemv.cuh",
    "megakernel/groups.cuh",
    "megakernel/lane_attention.cuh",
    "megakernel/tensor_attention.cuh",
    "megakernel/top_k.cuh",
    "delta/delta_rule.cuh",
    "experts.cuh",
)


def write(functions: Functions, parameters: Parameters, argument_bytes: int) -> str:
    """A block keeps its arguments in the first ``argument_bytes`` of its shared memory."""
    lines = [f'#include "{header}"' for header in _HEADERS]
    lines.append(f"constexpr int LOCALS = {argument_bytes};")
    for text, number in functions.stages.items():
        lines.append(f"\n__device__ __noinline__ void stage{number}{text}")
    for text, number in functions.bodies.items():
        lines.append(f"\n__device__ __noinline__ void body{number}(const u32 block) {{\n{text}\n}}")
    return "\n".join([*lines, "", *_entry(len(functions.bodies), parameters)])


def timed(source: str) -> str:
    """Return the source of a kernel that also records when each phase starts, stops waiting and ends."""
    return f"#define TIMED\n{source}"


def _entry(bodies: int, parameters: Parameters) -> list[str]:
    declared = ["const __grid_constant__ u64 first", *["u64"] * (parameters.pointers - 1)]
    declared += [f"int {name}_low, int {name}_high" for name in ADDRESSES]
    declared += ["int used_bytes", *(f"int i{i}" for i in range(parameters.integers))]
    zero, *others = parameters.other_bases
    choices = "".join(f"base == {number} ? {name} : " for number, name in enumerate(others, 1))
    return [
        f'extern "C" __global__ void __launch_bounds__(THREADS, {tuning.RESIDENT_BLOCKS})',
        f"KERNEL({', '.join(declared)}) {{",
        *(f"const u64 {name} = address({name}_low, {name}_high);" for name in ADDRESSES),
        "clear_counters(used, used_bytes);",
        f"load_arguments(table, first, {parameters.pointers}, [=](u32 base) {{ return {choices}{zero}; }});",
        "const u32 block = blockIdx.x - u32(argument(FIRST_BLOCK));",
        "switch (u32(argument(BODY))) {",
        *(f"case {number}: body{number}(block); break;" for number in range(bodies)),
        "}",
        "finish_block();",
        "}",
    ]
