"""Gradients by the sites of a shard, from PyTorch's autograd."""
