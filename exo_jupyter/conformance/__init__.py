"""The conformance suite for engines, with its tiny checkpoints and its reference."""
