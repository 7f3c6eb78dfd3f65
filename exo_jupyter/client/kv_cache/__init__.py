"""Handles to the KV caches on the ranks, and the files that they are saved to."""
