"""mlx-lm's caches, as compiled programs hold them and as traces see them."""
