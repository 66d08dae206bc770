"""Record what stock MLX computes on one machine, and compare this backend with it on another."""
