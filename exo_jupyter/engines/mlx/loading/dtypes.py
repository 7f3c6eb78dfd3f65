"""The type that a model computes in. mlx-lm's code has no such setting: it follows the weights' types."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.switch_layers import SwitchLinear

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.intercept import Model, override
from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.loading.lazy_tensors import main_dtype
from exo_jupyter.protocol.model_spec import Dtype


def resolved(checkpoint: Checkpoint, dtype: Dtype) -> Dtype:
    """The type to compute in. `auto` stands for the stored one, unless the activations do not fit it."""
    overflows = any(correction.overflows for correction in corrections_for(checkpoint.description))
    return "float32" if dtype == "auto" and overflows and main_dtype(checkpoint) == mx.float16 else dtype


def is_float(dtype: Any) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))


def narrow(model: Model, dtype: Any) -> None:
    may_narrow = getattr(model, "cast_predicate", lambda _: True)
    _cast(model, dtype, lambda name: may_narrow(name) and not name.endswith(".global_scale"))


def widen(model: Model) -> None:
    """Compute in float32. On a CPU the matrices stay as stored, since each product widens them anyway."""
    stay = {}
    if mx.default_device() == mx.cpu:
        kinds = (nn.Linear, nn.Embedding, SwitchLinear)
        stay = {f"{path}.weight": each for path, each in model.named_modules() if type(each) in kinds}
    _cast(model, mx.float32, lambda name: name not in stay)
    for module in stay.values():
        if type(module) is nn.Embedding and module.weight.dtype != mx.float32:
            override(module, "__call__", lambda this, tokens: this.weight[tokens].astype(mx.float32))


def _cast(model: Model, dtype: Any, chosen: Callable[[str], bool]) -> None:
    """Not on the GPU: Metal ends a command buffer that waits some seconds for a slow disk."""
    parameters = [
        (name, weight.astype(dtype, stream=mx.cpu) if is_float(weight.dtype) and chosen(name) else weight)
        for name, weight in tree_flatten(model.parameters())
    ]
    model.update(tree_unflatten(parameters))
