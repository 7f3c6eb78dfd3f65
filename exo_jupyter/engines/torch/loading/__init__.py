"""Builds transformers' model for a checkpoint without its weights, and reads a shard's part of them."""
