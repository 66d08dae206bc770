"""How a compiled prompt is cut up and queued."""

SMALLEST_BUCKET = 16
"""Buffers and grids are sized for a power of two of tokens, from this one up. Each bucket may need its own GEMM tiles,
which take seconds to compile, and blocks past the real count leave at once."""

MIN_DIRECT_LAUNCHES = 5
"""Borrowing MLX's stream costs the host about as much as this many of MLX's nodes."""
FIRST_CHUNK_LAYERS = 3
CHUNK_GROWTH = 3
"""A chunk of launches starts only once MLX has queued its inputs and allocated its outputs. So the first is short,
and the GPU works on each while the host prepares the next."""
MAX_LAUNCH_LISTS = 64
"""That a run keeps, one for each bucket and capacity of KV buffers. Making one again takes milliseconds."""

LAYERS_AHEAD = 2
"""Where eager launches part them, the layers that may be queued while the host builds the next. Queued work holds
its buffers."""
PACED_TOKENS = 256
"""Below this many tokens those buffers are small, so the host never waits."""
SCRATCH_BYTES_AHEAD = 512 << 20
PACED_SCRATCH_BYTES = 16 << 20
"""The host waits for all but the last run of launches while their scratch buffers take more than the first. It counts
only buffers of at least the second, since the GPU keeps up with runs that have smaller ones."""

MIN_LANES = 8
"""The threads that share a row of a reduction. Fewer would read less than a cache line together."""

MAX_WHOLE_HEAD_TOKENS = 64
"""Up to here, all the tokens' logits take little longer than the last one's, so they are not computed apart."""
