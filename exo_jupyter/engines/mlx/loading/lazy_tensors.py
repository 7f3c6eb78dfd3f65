"""A checkpoint's tensors as lazy arrays, with blanks in the place of those that cannot be read.

A model's `sanitize` renames, stacks and ties weights according to which names it finds, in any layer.
So it has to see every name, even on a host that has only some of the files.
"""

import re
from collections import Counter
from typing import Any

import mlx.core as mx

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.mlx.corrections.correction import Weights
from exo_jupyter.protocol.errors import LoadError

FLOATS = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}
_DTYPES = FLOATS | {"U32": mx.uint32, "I32": mx.int32, "I64": mx.int64, "I8": mx.int8, "BOOL": mx.bool_}
_NUMBER = re.compile(r"\.\d+\.")


def readable(checkpoint: Checkpoint) -> Weights:
    weights: Weights = {}
    for file in checkpoint.files:
        try:
            weights |= mx.load(str(file), format="safetensors")
        except (RuntimeError, ValueError) as error:
            raise LoadError(
                f"{file} cannot be read ({error}). Delete it and download or copy it again."
            ) from None
    return {name: weights[name] for name in checkpoint.names if name in weights}


def outlines(checkpoint: Checkpoint) -> Weights:
    """A blank for each tensor whose header is known, wherever its file is."""
    infos = filter(None, map(checkpoint.tensors.get, checkpoint.names))
    return {info.name: mx.zeros(info.shape, _DTYPES.get(info.dtype, mx.uint8)) for info in infos}


def blanks(checkpoint: Checkpoint) -> Weights:
    """The tensors of damaged and absent files. Without a header, a shape is that of another layer's."""
    if not checkpoint.damaged:
        return {}
    alike = {_NUMBER.sub("..", name): info for name, info in checkpoint.tensors.items()}
    fallback = main_dtype(checkpoint)
    weights = {}
    for name in checkpoint.names:
        if checkpoint.file_of(name) in checkpoint.damaged:
            info = checkpoint.tensors.get(name) or alike.get(_NUMBER.sub("..", name))
            shape, dtype = (info.shape, _DTYPES.get(info.dtype, mx.uint8)) if info else ((1, 1), fallback)
            weights[name] = mx.zeros(shape, dtype)
    return weights


def main_dtype(checkpoint: Checkpoint) -> Any:
    """The float type that most of the checkpoint's bytes are held in."""
    sizes: Counter[str] = Counter()
    for info in checkpoint.tensors.values():
        sizes[checkpoint.float_type(info.dtype)] += info.nbytes
    return FLOATS[max(FLOATS, key=lambda name: sizes[name])]
