"""The work that a client can ask of a language model, and its outputs."""
