"""The typed graph, its builder, its verifier and each op's definition in plain MLX."""
