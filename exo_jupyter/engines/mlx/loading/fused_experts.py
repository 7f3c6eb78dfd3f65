"""Experts as transformers holds them: one tensor for all, with each one's gate above its up projection."""

import re

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from exo_jupyter.engines.checkpoint.weight_files import layer_of
from exo_jupyter.engines.mlx.loading.lazy_tensors import Weights

_FUSED = re.compile(r"(?P<block>.+)\.experts\.(?P<matrix>gate_up_proj|up_proj|down_proj)")
_PARTS: dict[type, dict[str, tuple[str, ...]]] = {
    SwitchGLU: {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    SwitchMLP: {"up_proj": ("fc1",), "down_proj": ("fc2",)},
}


def unfused(model: nn.Module, weights: Weights) -> Weights:
    """Gives such tensors to the experts of their layer, and the rest of their block to the block of those."""
    fused = list(filter(None, map(_FUSED.fullmatch, weights)))
    if not fused:
        return weights
    places = {
        layer_of(path): (path, parts)
        for path, module in model.named_modules()
        for kind, parts in _PARTS.items()
        if isinstance(module, kind)
    }
    weights, blocks = dict(weights), {}
    for found in fused:
        path, parts = places.get(layer_of(found.string), ("", {}))
        if names := parts.get(found["matrix"]):
            pieces = mx.split(weights.pop(found.string), len(names), axis=1, stream=mx.cpu)
            for name, piece in zip(names, pieces, strict=True):
                weights[f"{path}.{name}.weight"] = mx.contiguous(piece, stream=mx.cpu)
            blocks[f"{found['block']}."] = f"{path.rpartition('.')[0]}."
    for theirs, ours in blocks.items():
        for name in [name for name in weights if name.startswith(theirs) and not name.startswith(ours)]:
            if (moved := ours + name.removeprefix(theirs)) not in weights:
                weights[moved] = weights.pop(name)
    return weights
