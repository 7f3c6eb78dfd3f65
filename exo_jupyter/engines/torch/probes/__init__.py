"""Finds the sites in transformers' own model code, and stops there for a probe."""
