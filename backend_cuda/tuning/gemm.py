"""Tuning of the quantized products, fitted on an H100. Times are in cycles of one multiprocessor."""

# Which kernel an op takes.

MAX_GEMV_COLUMNS = 16
"""Up to here the GEMV's split of K inside a block beats any tiled kernel."""

MAX_TILED_FLOAT_ROWS = 128
"""In float32 and up to here, a single product has too few of the Hopper GEMM's tiles to fill the GPU."""

MIN_ROUTED_ITEMS = 64
MIN_ROUTED_ITEMS_PER_MATRIX = 2
"""Grouping rows by expert costs a launch, and saves only the second reads of a matrix."""

MIN_BUSY_SHARE = 0.75
"""A tiled kernel needs blocks for this share of the multiprocessors, or else smaller tiles are faster."""

LIBRARY_ROWS = 256
LIBRARY_ROWS_UNTILED = 96
"""Past these rows, expanding the weights for cuBLAS beats matmul.cu, or the GEMV if no tile fills the GPU."""

SMALL_MATRIX = 1 << 22
"""The library takes three launches, which this few weights do not repay where the tensor cores are Hopper's."""

SCRATCH_BYTES = 256 << 20
"""The most that a library product dequantizes at a time, unless one row of each matrix is more."""

MAX_VECMAT_ROWS = 16
"""Up to here an untransposed product is quicker without tensor cores than by the library."""

MAX_NARROW_TRANSPOSED_ROWS = 24
"""Mean rows of an expert up to which transposed.cu's 32 columns, and not 64, hold most experts."""

GROUP_SLACK = 1.5
"""An expert's tile has room for this many times the mean rows, since a second tile decodes its weights again."""

# The GEMV.

GEMV_STAGES = 2
"""Warp tiles in flight for each warp. More crowd out the second block of a multiprocessor."""

MAX_WARP_TILE_BYTES = 3600
"""Two stages of this size for eight warps let two blocks share a multiprocessor. Wider codes get shallower tiles."""

GEMV_SUMS_BYTES = 17000
"""The shared memory for a block's sums, which limits its rows."""

GEMV_WAVE_TILES = 4
"""Starting and ending a block takes as long as this many warp tiles."""

GEMV_RESERVED_BYTES = 512
"""Shared memory that a block leaves unused, since the driver takes some for each."""

# The Hopper GEMM.

TOKEN_TILES = (16, 32, 64, 128)
"""The rows of x that a tile of the Hopper GEMM may hold. 128 of them by 256 rows of weights fill the registers."""

TOKEN_STEP = 32
"""A part-filled tile uses a narrower wgmma, in these steps. Each width is another copy of the main loop to compile."""

MAX_NARROW_TOKENS = 64
"""Up to here a tile has the registers to decode any format two steps at once, and the shared memory for deep stages."""

STAGE_DEPTHS = (128, 256)
"""The columns of K in a stage. With fewer, a row of 4-bit codes would be a single 32-byte sector."""

SHALLOW_STAGE_DEPTH = 64
"""The same for unquantized weights, and for float32. Three or four stages of the largest tiles then fit."""

MAX_STAGES = 8
"""More stages than this add nothing to hide the memory's latency."""

SCALE_WINDOWS = 3
"""Buffers for scales. With two, a short last window would stop the producer from running ahead."""

ASSIGNMENTS = 4
"""How many tiles the producer may run ahead, where K is short."""

BAND = 16
"""Token tiles that pass over the weights together. Their rows of x stay in L2."""

MAX_SPLITS = 8
"""Each split of K writes float32 sums, which the next kernel reads."""

DECODE_CYCLES = 12
"""What decoding 64 x 16 weights adds to their product, which takes half a cycle for each token."""

MEMORY_BYTES_PER_CYCLE = 16
"""Each multiprocessor's share of the memory's bandwidth. Partial sums mostly stay in L2, which raises it."""

L2_BYTES_PER_CYCLE = 48
"""What one multiprocessor can draw from L2."""

STAGE_CYCLES = 100
"""The tensor cores idle this long between two stages."""

TILE_CYCLES = 4000
"""To start a tile and store its results."""

# Unquantized products in a compiled prompt.

MAX_THIN_WIDTH = 256
MAX_THIN_DEPTH = 64
"""thin.cu takes a matrix with at most this many rows, or columns. It keeps nothing in shared memory, so a GEMM wins on
larger ones."""

# Grouping rows by expert.

ROUTING_THREADS = 1024
"""Every block of the routing kernel counts all routes, so a few large blocks are the least work."""

MAX_ROUTED_MATRICES = 3000
"""The routing kernel's tallies fit in the 48 KB of shared memory that any launch may have."""
