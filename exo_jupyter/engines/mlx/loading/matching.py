"""From a checkpoint's tensors to a model's parameters, and the model made to fit where the config says so."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.loading import head
from exo_jupyter.engines.mlx.loading.architecture import Model
from exo_jupyter.engines.mlx.loading.fused_experts import unfused
from exo_jupyter.engines.mlx.loading.lazy_tensors import Weights
from exo_jupyter.engines.mlx.loading.model_args import BIASES, settings_of
from exo_jupyter.protocol.description import Description

Sanitize = Callable[[Weights], Weights]


def matched(model: Model, weights: Weights, description: Description, sanitize: Sanitize) -> Weights:
    """`weights` under the names of the parameters. `sanitize` is mlx-lm's own step towards that."""
    if not description.defaults:  # mlx-lm's reading stands
        return sanitize(weights)
    config = settings_of(description)
    for correction in reversed(corrections_for(description)):
        weights = correction.tensors(weights, config)
    own_head = {} if description.tied or head.has_head(model) else head.take_head(weights)
    weights = unfused(model, sanitize(weights)) | own_head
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
