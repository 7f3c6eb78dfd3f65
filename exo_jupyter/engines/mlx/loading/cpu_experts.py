"""Unquantised 16-bit experts on a CPU, where MLX's `gather_mm` takes only float32."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.switch_layers import SwitchLinear

from exo_jupyter.engines.mlx.intercept import override
from exo_jupyter.engines.mlx.loading.architecture import Model


def widen_on_cpu(model: Model) -> None:
    """Make such experts widen their weights for each use, so that they are still held in 16 bits."""
    if mx.default_device() == mx.cpu:
        for module in model.modules():
            if type(module) is SwitchLinear and module.weight.dtype != mx.float32:
                override(module, "__call__", widened_experts)


def widened_experts(experts: Any, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
    weight, chosen = experts.weight, indices  # [experts, out, in]
    if indices.size < len(weight):  # a decode step widens only the few that it uses
        weight, chosen = weight[indices.flatten()], mx.arange(indices.size).reshape(indices.shape)
    wide = weight.astype(mx.float32).swapaxes(-1, -2)
    y = mx.gather_mm(x.astype(mx.float32), wide, rhs_indices=chosen, sorted_indices=sorted_indices)
    y = y.astype(mx.result_type(x, weight))
    return y + mx.expand_dims(experts.bias[indices], -2) if "bias" in experts else y
