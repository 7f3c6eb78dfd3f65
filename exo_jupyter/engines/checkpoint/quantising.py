"""What `bits=` makes of a checkpoint: the same as `mlx_lm.convert`, but in memory and a tensor at a time."""

import math

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES, TensorInfo

GROUP = 64  # inputs that share a scale and a bias
_STORED = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def cast_of(checkpoint: Checkpoint) -> str | None:
    """The type that converting first casts every float to: the one that the config names, if any."""
    config = checkpoint.written
    named = config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
    return _STORED.get(str(named)) if checkpoint.bits else None


def float_type(checkpoint: Checkpoint, stored: str) -> str:
    """The type that a tensor stored as `stored` is held in, or else that of its scales."""
    return (cast_of(checkpoint) or stored) if stored in FLOAT_BYTES else stored


def held_bytes(checkpoint: Checkpoint, info: TensorInfo) -> tuple[int, int]:
    """What a tensor takes in memory: the bytes that are not floats, and those that are.

    It goes by names and shapes, so it is off by the few small matrices that some models' code leaves alone.
    """
    if (scales := checkpoint.tensors.get(f"{info.name}_scale_inv")) and scales.dtype in FLOAT_BYTES:
        return 0, 2 * info.nbytes  # FP8 is widened to bfloat16 while loading
    if info.dtype not in FLOAT_BYTES:
        return info.nbytes, 0
    count, item = math.prod(info.shape), FLOAT_BYTES[float_type(checkpoint, info.dtype)]
    is_matrix = len(info.shape) >= 2 and (info.name.endswith(".weight") or len(info.shape) == 3)
    if checkpoint.bits and is_matrix and info.shape[-1] % GROUP == 0:
        return count * checkpoint.bits // 8, 2 * item * count // GROUP
    return 0, count * item


def has_groups(checkpoint: Checkpoint) -> bool:
    """Whether there is anything to quantise."""
    return any(len(info.shape) >= 2 and info.shape[-1] % GROUP == 0 for info in checkpoint.tensors.values())
