"""Casts and quantises with MLX itself, so that the weights are the mlx engine's to the bit.

In NumPy, a bfloat16 is its bits in a uint16.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

_TYPES = {"F32": mx.float32, "BF16": mx.bfloat16, "F16": mx.float16}


def quantised(piece: NDArray[Any], bits: int, group: int) -> list[NDArray[Any]]:
    """The packed words, the scales and the biases of [outputs, depth]."""
    with mx.stream(mx.cpu):
        return [_from_mlx(part) for part in mx.quantize(_to_mlx(piece), group, bits)]


def cast(piece: NDArray[Any], stored: str) -> NDArray[Any]:
    with mx.stream(mx.cpu):
        return _from_mlx(_to_mlx(piece).astype(_TYPES[stored]))


def _to_mlx(piece: NDArray[Any]) -> mx.array:
    array = mx.array(np.ascontiguousarray(piece))
    return array.view(mx.bfloat16) if piece.dtype == np.uint16 else array


def _from_mlx(array: mx.array) -> NDArray[Any]:
    return np.array(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
