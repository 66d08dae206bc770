"""How a compiled prompt is cut up and queued."""

SMALLEST_BUCKET = 16
"""Buffers and grids are sized for a power of two of tokens, from this one up. Each bucket may need its own GEMM tiles,
which take seconds to compile, and blocks past the real count leave at once."""

LAYERS_AHEAD = 2
"""The layers that may be queued while the host builds the next. Queued work holds its buffers."""
PACED_TOKENS = 256
"""Below this many tokens those buffers are small, so the host never waits."""

MIN_LANES = 8
"""The threads that share a row of a reduction. Fewer would read less than a cache line together."""
