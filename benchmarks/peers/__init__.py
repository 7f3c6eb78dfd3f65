"""The `cpu` engine against other programs: llama.cpp, OpenVINO GenAI, and transformers on PyTorch."""
