"""What decides the phases of a decode step, and their sizes. None of these changes a result by more than rounding."""

# The launch

RESIDENT_BLOCKS = 2
"""On each multiprocessor. One can prefetch its weights while the other works, and each still has 128 registers."""
MAX_SOURCE = 1 << 20
"""Characters of generated code. NVRTC takes about half a minute for this many."""
PREFETCHED_BYTES = range(65, (2 << 20) + 1)
"""Sizes of the inputs and weights, such as a norm's, that a phase brings into L2 before it waits. A smaller one is a
single load. A larger one is usually a table, of which little is read."""
PREFETCH_GRAIN = 1024
"""Blocks divide such an array in multiples of this many bytes, so that most of them have nothing to ask for."""

# Fusion

SMALL_VALUE = 1 << 17
"""Elements. A value up to this size is cheap to store, and cheap for each of its readers to reduce again."""
MAX_UNROLLED_ELEMENTS = 4096
"""A short reduction over more elements than this gets a phase, or every block that reads it would load them all."""
MAX_INLINE_SORT = 512
"""The longest row that each reader sorts for itself. A sort compares every key with every other."""
MIN_ROWS_OF_SORT_PHASE = 32
"""From this many rows, sorting each once repays the level that a phase adds."""
MAX_INLINE_PARTS = 4
"""A reader computes every part of a concatenation that its element may fall in, so more parts get a phase."""
MIN_EMBEDDING_WIDTH = 257
"""Half-precision rows that are looked up are taken for an embedding from this width."""
DEFAULT_COST = 2
"""Instructions for one element of an op: itself and its rounding."""
MAP_COSTS = {
    "sin": 40,
    "cos": 40,
    "power": 60,
    "logaddexp": 40,
    "erf": 20,
    "tanh": 15,
    "exp": 8,
    "sigmoid": 6,
    "divide": 8,
}
"""Rough instruction counts of the ops that take more."""
MAX_STAGING_COST = 256 * 500
"""Instructions that each block of a GEMV may spend on making its activations: 500 for each thread."""
MIN_STORED_COST = 3
"""Instructions for each element from which later phases load a value, rather than compute it again."""
MIN_STORED_COST_AT_START = 40
"""The same for a value that needs no phase's result, such as RoPE's angles. Readers compute it while they wait."""

# Sorts

TOP_K_ROW_LENGTHS = range(65, 513)
"""Rows whose ends one warp picks, with the keys in its registers. A shorter row is sorted whole as quickly."""
MAX_TOP_K = 12
"""The picks are made one after another, so more of them take longer than a whole sort."""

# GEMV

MAX_COLUMNS = 32
"""Columns of activations for one pass over the weights. Their sums fill a thread's registers."""
MIN_DENSE_SIDE = 64
"""An unquantized matrix with a shorter side would leave most of a warp's tile empty."""
MIN_QUERIES_OF_CACHE_GEMV = 16
"""Queries that score the same cached keys outside attention. A plain phase reads the keys again for each."""
WIDE_DENSE_GEMV_BYTES = 78 * 1024
"""The least shared memory of a block that takes ``MAX_COLUMNS`` of those. A smaller GPU makes more passes instead."""
MAX_TRANSPOSED_COPY = 1 << 20
"""Elements of a weight that is worth keeping a second time, transposed. It is meant for LoRA's first factor."""
STAGED_BYTES = 32 * 1024
"""Activations up to this size are copied to each block's shared memory."""
SPARE_SHARED_BYTES = 4096
"""Shared memory that a GEMV leaves for the block's arguments and the epilogue."""
GROUP_COLUMNS = 8
"""Columns for the tokens that share an expert: the width of one MMA."""
GROUPED_ITEMS = range(16, 1025)
"""Routes that may be grouped by expert. Fewer seldom share one, and the block that groups them compares all pairs."""
LARGE_EXPERT = 1 << 22
"""Grouping repays the phases that it adds from two items a matrix, or from one if each has this many weights."""
GROUP_WAVES = 4
"""Only the step knows how many groups it has. Smaller blocks let the GPU even the work out."""

# Attention

MAX_KV_SPLITS = 64
"""One block merges the splits' partial results, and that takes longer with each."""
MAX_LANE_HEADS = 4
"""Query heads of a block without tensor cores. Each adds its own sums and scores to a thread's registers."""
LANE_SUMS = 32
"""Registers that such a thread has for the sums of all its heads."""
LANE_LOADS = 4
"""Vectors of keys that it has in flight together."""
MAX_TENSOR_CORE_VALUES = 128
"""Values of each head that a block on tensor cores makes. Their sums stay in registers."""
PREFETCHED_KEYS = 384
"""Rows of its split that a block brings into L2 while it waits for the queries: its first three turns."""

# Other phases

MIN_VECTORIZED_ELEMENTS = 32 * 256 + 1
"""From this size, a thread of an elementwise phase takes several neighbours. Below it, more blocks finish sooner."""
MAX_REDUCTION_TURNS = 16
"""Rows that a reduction's threads take one after another, once the GPU is full. It bounds a block's shared memory."""
MAX_PAIRED_DELTA_KEYS = 128
"""Up to this width of key, a thread of the delta rule has the registers for two rows of the state."""
