"""Held KV caches: their records on rank 0, and the handlers that extend, edit and read them."""
