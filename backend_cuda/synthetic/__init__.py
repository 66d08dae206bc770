"""Models and checkpoints with seeded random weights, for tests and benchmarks."""
