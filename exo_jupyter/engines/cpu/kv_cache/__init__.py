"""The `cpu` engine's KV cache."""
