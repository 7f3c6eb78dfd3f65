"""Reads the weights of one of MLX's matrices back as floats, whether they are quantised or not."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.mlx.boundary import to_host
from exo_jupyter.protocol.arrays import Floats

EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
FOLDED = ("falcon_h1",)  # mlx-lm multiplies their weights while loading, and converts them so


def inputs_of(module: nn.Module) -> int:
    return int(module.scales.shape[1] * module.group_size if "scales" in module else module.weight.shape[1])


def rows_of(module: nn.Module, outputs: NDArray[np.int64]) -> Floats:
    """[outputs, inputs]."""
    return _unpacked(module, [part[mx.array(outputs)] for part in _parts(module)])


def columns_of(module: nn.Module, span: range) -> Floats:
    """[len(span), outputs]. Only their groups are unpacked."""
    group, inputs = getattr(module, "group_size", 1), inputs_of(module)
    start, stop = span.start // group * group, -(-span.stop // group) * group
    parts = [p[:, start * p.shape[1] // inputs : stop * p.shape[1] // inputs] for p in _parts(module)]
    return np.ascontiguousarray(_unpacked(module, parts)[:, span.start - start : span.stop - start].T)


def _parts(module: nn.Module) -> list[mx.array]:
    return [module[name] for name in ("weight", "scales", "biases") if module.get(name) is not None]


def _unpacked(module: nn.Module, parts: list[mx.array]) -> Floats:
    """The weights that some of a module's `_parts` stand for."""
    wide = [part.astype(mx.float32) if mx.issubdtype(part.dtype, mx.floating) else part for part in parts]
    if "scales" not in module:
        return to_host(wide[0])
    packing = {name: getattr(module, name) for name in ("group_size", "bits", "mode")}
    return to_host(mx.dequantize(*wide, dtype=mx.float32, **packing))
