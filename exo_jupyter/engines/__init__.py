"""The engines, each of which runs one shard of a model and holds its KV caches."""
