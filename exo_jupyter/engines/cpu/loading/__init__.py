"""Reads a shard's weights into the layout that the kernels want."""
