"""One RoPE for every family and every kind of scaling, in the place of those that mlx-lm builds."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.rope import frequencies
from exo_jupyter.protocol.description import Rope

_CLASS = re.compile(r"RoPE$|RotaryEmbedding$")


class ScaledRoPE(nn.Module):  # type: ignore[misc]
    def __init__(self, rope: Rope, dims: int, traditional: bool) -> None:
        super().__init__()
        self.dims, self.traditional, self.amplitude = dims, traditional, rope.amplitude
        with np.errstate(divide="ignore"):  # MLX takes positions for each radian, endless for a pair at rest
            self._freqs = mx.array((1 / frequencies(rope, dims)).astype(np.float32))

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self.amplitude != 1:
            turns_all = self.dims == x.shape[-1]
            x = x * self.amplitude if turns_all else x.at[..., : self.dims].multiply(self.amplitude)
        return mx.fast.rope(
            x, self.dims, traditional=self.traditional, base=None, scale=1.0, offset=offset, freqs=self._freqs
        )


def install_ropes(layers: Sequence[nn.Module], ropes: Sequence[Rope | None]) -> None:
    """Replace the RoPEs. mlx-lm's still say which layers turn, over how many dimensions, and how paired."""
    found = False
    for layer, rope in zip(layers, ropes, strict=False):
        for owner, name in places_of_ropes(layer):
            if rope:
                owner[name] = _made(rope, owner[name].dims, getattr(owner[name], "traditional", False))
                found = True
            elif getattr(owner[name], "base", 0) is None:
                raise Unsupported("its rope_theta is null")
    if not found and any(rope and rope.scaling for rope in ropes):
        raise Unsupported("it has no RoPE that the scaling in its rope_parameters could be applied to")


def places_of_ropes(module: nn.Module) -> Iterator[tuple[Any, str]]:
    for owner in module.modules():
        yield from (
            (owner, name) for name, child in list(owner.items()) if _CLASS.search(type(child).__name__)
        )


def _made(rope: Rope, dims: int, traditional: bool) -> nn.Module:
    if rope.scaling or rope.amplitude != 1:
        return ScaledRoPE(rope, dims, traditional)
    return nn.RoPE(dims, traditional=traditional, base=rope.base)
