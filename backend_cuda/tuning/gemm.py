"""Tuning of the quantized products. Times are in cycles of one multiprocessor, and were fitted on an H100."""

TOKEN_TILES = (16, 32, 64, 128)
"""The rows of x that a tile of the Hopper GEMM may hold. 128 of them by 256 rows of weights fill the registers."""

TOKEN_STEP = 32
"""A part-filled tile uses a narrower wgmma, in these steps. Each width is another copy of the main loop to compile."""

STAGE_DEPTH = 128
"""The columns of K in a stage. With fewer, a row of 4-bit codes would be a single 32-byte sector."""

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

GROUP_SLACK = 1.5
"""An expert's tile has room for this many times the mean rows, since a second tile decodes its weights again."""

DECODE_CYCLES = 26
"""To decode 64 x 16 weights, which the tensor cores multiply in half a cycle for each token."""

MEMORY_BYTES_PER_CYCLE = 12.5
"""Each multiprocessor's share of the memory's bandwidth."""

L2_BYTES_PER_CYCLE = 32
"""What one multiprocessor can draw from L2."""

TILE_CYCLES = 1000
"""To start a tile and store its results."""

ROUTING_THREADS = 1024
"""Every block of the routing kernel counts all routes, so a few large blocks are the least work."""

MAX_ROUTED_MATRICES = 4000
"""The routing kernel's tallies fit in the 64 KB of shared memory that every GPU has."""
