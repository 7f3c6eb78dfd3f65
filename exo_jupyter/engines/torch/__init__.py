"""The torch engine: transformers' own model code, on PyTorch."""
