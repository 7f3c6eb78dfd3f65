"""The engine that runs mlx-lm's own model code, split by one generic mechanism."""

import importlib
import os
import resource
from unittest import mock

from exo_jupyter.engines.torchless import import_transformers

_OPEN_FILES = 4096  # each weight file stays open for as long as one of its tensors is unread


def _import_mlx_lm() -> None:
    """mlx-lm sets both limits on open files as it is imported: that fails under a low hard limit, and
    lowers a high one for good. Raise the soft limit as far as is allowed instead."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    with mock.patch.object(resource, "setrlimit"):
        importlib.import_module("mlx_lm")


# By default MLX lets a GPU compute float32 products in TF32, and float32 is what users choose for exact work.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
import_transformers()
_import_mlx_lm()
