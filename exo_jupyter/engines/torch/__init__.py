"""The torch engine: transformers' own model code, on PyTorch."""

from exo_jupyter.engines.torchless import import_transformers

import_transformers(with_torch=True)
