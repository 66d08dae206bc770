"""Streaming experts."""

COPYING_BLOCKS = 32
"""The blocks that copy experts from the host: enough to fill the bus, and few enough to leave the GPU to other work."""

WAVE_BYTES = 32 << 20
"""The most of one part of a prompt's experts that is on the GPU in one piece. Three such waves are in flight."""

MIN_SLOTS = 32
"""The fewest experts that the GPU's pool or the cache in RAM holds. One fetch may take only half of the pool."""
