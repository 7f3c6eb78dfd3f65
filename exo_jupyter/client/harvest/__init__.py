"""Harvests: the activations of many texts, in files."""
