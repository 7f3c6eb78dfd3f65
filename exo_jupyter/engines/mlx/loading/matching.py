"""Matches a checkpoint's tensors to a model's parameters, and fits the model where the config says so."""

import re
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from exo_jupyter.engines.checkpoint.weight_files import layer_of
from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.intercept import Model
from exo_jupyter.engines.mlx.loading import head
from exo_jupyter.engines.mlx.loading.lazy_tensors import Weights
from exo_jupyter.engines.mlx.loading.model_args import BIASES, settings_of
from exo_jupyter.protocol.description import Description

Sanitize = Callable[[Weights], Weights]
_FUSED = re.compile(r"(?P<block>.+)\.experts\.(?P<matrix>gate_up_proj|up_proj|down_proj)")
_PARTS: dict[type, dict[str, tuple[str, ...]]] = {
    SwitchGLU: {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    SwitchMLP: {"up_proj": ("fc1",), "down_proj": ("fc2",)},
}


def matched(model: Model, weights: Weights, description: Description, sanitize: Sanitize) -> Weights:
    """`weights` under the names of the parameters. `sanitize` is mlx-lm's own step towards that."""
    if not description.defaults:  # mlx-lm's reading stands
        return sanitize(weights)
    config = settings_of(description)
    for correction in reversed(corrections_for(description)):
        weights = correction.tensors(weights, config)
    own_head = {} if description.tied or head.has_head(model) else head.take_head(weights)
    weights = _unfused(model, sanitize(weights)) | own_head
    if not description.tied and not head.has_head(model):
        head.add_head(model)
    _fit_biases(model, weights, description)
    if description.tied:
        head.tie(model)
    return weights


def _fit_biases(model: Model, weights: Weights, description: Description) -> None:
    """Many of mlx-lm's matrices have a bias, or none, whatever the config says."""
    stated = {name: description.settings[name] for name in BIASES if name in description.defaults}
    may_gain = any(stated.values())
    may_lose = any(description.defaults[name] and not value for name, value in stated.items())
    for path, module in model.named_modules():
        if type(module) is nn.Linear:
            if may_gain and f"{path}.bias" in weights:
                module.bias = mx.zeros(len(module.weight))
            elif may_lose and f"{path}.bias" not in weights:
                module.pop("bias", None)


def _unfused(model: nn.Module, weights: Weights) -> Weights:
    """Split experts that are held as transformers holds them: in one tensor, each gate above its up matrix.

    They go to the experts of their layer, and the rest of their block to the block of those.
    """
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
