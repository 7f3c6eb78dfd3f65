"""Where a rank computes, and in which type."""

from collections import Counter

import torch

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.model_spec import Dtype

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def compute_dtype(checkpoint: Checkpoint, dtype: Dtype) -> torch.dtype:
    """The type of the weights, the activations and the caches."""
    if dtype != "auto":
        return getattr(torch, dtype)
    sizes: Counter[torch.dtype] = Counter()
    for info in checkpoint.tensors.values():
        if info.dtype in _FLOATS:
            sizes[_FLOATS[info.dtype]] += info.nbytes
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
