"""Reads and edits activations while mlx-lm's model code runs."""
