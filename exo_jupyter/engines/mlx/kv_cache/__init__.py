"""The `mlx` engine's KV caches, which are mlx-lm's own cache objects."""
