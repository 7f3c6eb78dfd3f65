"""The `tinygrad` engine: Llama-style decoders on the core interface. See docs/writing-an-engine.md."""
