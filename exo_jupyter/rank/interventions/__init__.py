"""Edits, hooks and captures of activations: checked on rank 0, and applied on every rank."""
