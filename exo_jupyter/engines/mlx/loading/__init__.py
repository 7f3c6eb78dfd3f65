"""Builds mlx-lm's model for a checkpoint, so that it computes what transformers does."""
