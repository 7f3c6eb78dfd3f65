"""The steps that the corrections of recurrent and hybrid models share."""

from collections.abc import Iterable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.mlx.corrections.correction import wrap

LINEAR, FULL = "linear_attention", "full_attention"


class _Scaled:
    """Stands for a module in its own code."""

    def __init__(self, module: nn.Module, factors: Mapping[str, float | mx.array]) -> None:
        self._module, self._factors = module, factors

    def __getattr__(self, name: str) -> Any:
        part, factor = getattr(self._module, name), self._factors.get(name)
        if factor is None:
            return part

        def scaled(x: mx.array) -> mx.array:
            result: mx.array = part(x)
            return (result * factor).astype(result.dtype)

        return scaled


def scale_parts(module: nn.Module, **factors: float | mx.array) -> None:
    """Multiplies what these parts return. They stay plain matrices, which can be quantised and batched."""
    factors = {name: each for name, each in factors.items() if isinstance(each, mx.array) or each != 1}
    if factors:
        wrap(module, lambda call, this, *args, **kwargs: call(_Scaled(this, factors), *args, **kwargs))


def require_mixed(setting: str, attends: Iterable[bool]) -> None:
    """For a model whose loop makes its masks from one cache of each kind."""
    if len(set(attends)) < 2:
        raise Unsupported(
            f"by its {setting}, all layers attend or none does, and mlx-lm's code for it needs both kinds"
        )
