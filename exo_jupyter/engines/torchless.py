"""Imports transformers quickly, and without PyTorch unless that is wanted: it costs 200 MB and seconds."""

import gc
import importlib
import logging
import os
import sys
import threading
from typing import Any, cast
from unittest import mock

from exo_jupyter.engines.transformers_index import index_from_disk

_HIDDEN = cast(Any, None)  # in sys.modules, Python's own way to say that a module cannot be imported
_importing = threading.Lock()


def import_transformers(*, with_torch: bool = False) -> None:
    """Call this before anything else imports transformers, as mlx-lm does.

    transformers asks once whether PyTorch exists, and is told that it does not, unless it has been imported.
    `import torch` works afterwards, but transformers' own models need a call `with_torch`, which then
    imports it afresh.
    """
    with _importing:
        if with_torch:
            importlib.import_module("torch")  # first: if it is missing or broken, nothing else may change
            os.environ["USE_HUB_KERNELS"] = "NO"  # or model code may download other code, and run it
            if (imported := sys.modules.get("transformers")) and not imported.is_torch_available():
                _forget_transformers()
        if "transformers" in sys.modules:
            return
        gc.disable()  # or a fifth of the import's time goes to looking through objects that all stay
        try:
            _import(with_torch)
        finally:
            gc.freeze()
            gc.enable()


def _import(with_torch: bool) -> None:
    hides_torch = not with_torch and "torch" not in sys.modules
    if hides_torch:
        sys.modules["torch"] = _HIDDEN
    if with_torch:
        sys.modules.setdefault("kernels", _HIDDEN)  # RWKV's code would use it despite USE_HUB_KERNELS
    try:
        quiet = mock.patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1")  # "PyTorch was not found"
        with quiet, index_from_disk():
            importlib.import_module("transformers.models.auto.tokenization_auto")  # with the configs
            if with_torch:
                importlib.import_module("transformers.modeling_utils")
    finally:
        if hides_torch:
            del sys.modules["torch"]


def _forget_transformers() -> None:
    """What has been made with it, such as a tokenizer, keeps its code and goes on working."""
    for name in [name for name in list(sys.modules) if name.partition(".")[0] == "transformers"]:
        del sys.modules[name]
    logging.getLogger("transformers").handlers.clear()
