"""Where a rank computes, and in which type."""

from collections import Counter

import torch

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.plugins.torch import ENGINE
from exo_jupyter.protocol.model_spec import Dtype


def default_device() -> torch.device:
    """The GPU that the planner was told of, if PyTorch finds it. All ranks of a host use the same one."""
    if ENGINE.gpu() is None:
        return torch.device("cpu")
    if torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False  # convolutions would round float32 to 10 bits
        return torch.device("cuda", 0)
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def memory_on(device: torch.device) -> tuple[int, int]:
    """The bytes that this process has taken from a GPU, now and at most. MPS records no peak."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device), torch.cuda.max_memory_reserved(device)
    taken = torch.mps.driver_allocated_memory() if device.type == "mps" else 0
    return taken, taken


def compute_dtype(checkpoint: Checkpoint, dtype: Dtype) -> torch.dtype:
    """The type of the weights, the activations and the caches, on any device.

    `auto` is the checkpoint's type, but never float16: some models overflow it, and most CPUs emulate it.
    """
    if dtype != "auto":
        return getattr(torch, dtype)
    sizes: Counter[str] = Counter()
    for info in filter(None, map(checkpoint.tensors.get, checkpoint.names)):
        sizes[info.dtype] += info.nbytes
    return torch.bfloat16 if 2 * sizes["BF16"] > sizes.total() else torch.float32
