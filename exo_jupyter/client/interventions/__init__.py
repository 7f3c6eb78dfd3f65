"""Edits of a model's activations, and traces that capture them."""
