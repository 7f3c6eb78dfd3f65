"""Matches a checkpoint's tensors to a model's parameters, and fits the model's head and biases to them."""

import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from exo_jupyter.engines.checkpoint.tensor_names import EMBEDDING, HEAD, layer_of
from exo_jupyter.engines.intercept import Model, override
from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.corrections.correction import Weights
from exo_jupyter.engines.mlx.loading.model_args import BIASES, settings_of
from exo_jupyter.protocol.description import Description

Sanitize = Callable[[Weights], Weights]
_ADDED = "lm_head"  # the name of a head that mlx-lm has not built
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
    own_head = {} if description.tied or has_head(model) else take_head(weights)
    weights = _unfused(model, sanitize(weights)) | own_head
    if not description.tied and not has_head(model):
        add_head(model)
    _fit_biases(model, weights, description)
    if description.tied:
        tie_head(model)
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


class TiedHead(nn.Module):  # type: ignore[misc]
    def __init__(self, model: nn.Module, bias: mx.array | None) -> None:
        super().__init__()
        owner, name = _place(model, EMBEDDING, nn.Embedding)
        self._embedding: Callable[[], Any] = lambda: owner[name]  # quantising replaces it
        if bias is not None:
            self.bias = bias

    def __call__(self, x: mx.array) -> mx.array:
        logits: mx.array = self._embedding().as_linear(x)
        return logits + self.bias if "bias" in self else logits


def has_head(model: nn.Module) -> bool:
    return _place(model, HEAD, nn.Linear)[0] is not None


def tie_head(model: nn.Module) -> None:
    owner, name = _place(model, HEAD, nn.Linear)
    if owner is not None:
        owner[name] = TiedHead(model, owner[name].get("bias"))


def take_head(weights: Weights) -> Weights:
    """Removes the head's tensors, and returns them under the names that `add_head` gives its own."""
    names = [name for name in weights if HEAD.search(name) and layer_of(name) is None]
    return {f"{_ADDED}.{name.rpartition('.')[2]}": weights.pop(name) for name in names}


def add_head(model: nn.Module) -> None:
    owner, name = _place(model, EMBEDDING, nn.Embedding)
    vocab, hidden = owner[name].weight.shape
    model[_ADDED] = nn.Linear(hidden, vocab, bias=False)
    model.has_added_head = True


def use_added_head(model: nn.Module) -> None:
    """The model's code asks its embedding for the logits. Call this once that is no longer replaced."""
    if getattr(model, "has_added_head", False):
        owner, name = _place(model, EMBEDDING, (nn.Embedding, nn.QuantizedEmbedding))
        override(owner[name], "as_linear", lambda _, x: model[_ADDED](x))


def _place(model: nn.Module, pattern: Any, kinds: Any) -> tuple[Any, str]:
    """The owner and the name of the first such module outside the layers, or None and nothing."""
    for path, owner in sorted(model.named_modules(), key=lambda each: len(each[0])):
        for name, child in owner.items():
            if isinstance(child, kinds) and pattern.search(f"{name}.") and layer_of(f"{path}.") is None:
                return owner, name
    return None, ""
