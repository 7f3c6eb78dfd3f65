"""Keeps transformers from importing PyTorch just because it is installed, at a cost of 200 MB and seconds."""

import gc
import importlib
import os
import sys
from typing import Any, cast
from unittest import mock

from exo_jupyter.engines.transformers_index import index_from_disk


def import_transformers() -> None:
    """Call this before anything else imports transformers, as mlx-lm does.

    transformers asks once whether PyTorch exists, and is told that it does not. `import torch` works
    afterwards, but transformers' own models do not: a process that runs those imports torch first.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    sys.modules["torch"] = cast(Any, None)  # Python's own way to say that a module cannot be imported
    gc.disable()  # or a fifth of the import's time goes to looking through objects that all stay
    try:
        quiet = mock.patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1")  # "PyTorch was not found"
        with quiet, index_from_disk():
            importlib.import_module("transformers.models.auto.tokenization_auto")  # with the configs
    finally:
        gc.freeze()
        gc.enable()
        del sys.modules["torch"]
