"""Rank 0's view of the KV caches: their memory, the prefix cache, and the handles of clients."""
