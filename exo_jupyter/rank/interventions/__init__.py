"""Applies edits, hooks and captures of activations on every rank."""
