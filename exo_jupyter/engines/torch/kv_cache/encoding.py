"""Rows as `cache_format` stores them. Encoded rows are still one tensor, which is moved like any other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from exo_jupyter.engines.cache_format import LARGEST_MULTIPLE, group_size


@dataclass(frozen=True)
class RowFormat:
    """How a cache stores its keys or its values. An 8-bit row has its multiples, then its scales' bytes."""

    width: int
    dtype: torch.dtype  # as attention uses them
    bits: int | None = None

    def encode(self, rows: Tensor) -> Tensor:
        """From any float type."""
        if self.bits != 8:
            return rows.to(torch.float16 if self.bits and self.dtype.itemsize > 2 else self.dtype)
        groups = rows.float().unflatten(-1, (-1, group_size(self.width)))
        largest = groups.abs().amax(-1)
        scales = (largest.where(largest.isfinite(), torch.nan) / LARGEST_MULTIPLE).bfloat16()
        step = scales.float()[..., None]
        multiples = (groups / step).round().where(step > 0, 0).clamp(-LARGEST_MULTIPLE, LARGEST_MULTIPLE)
        return torch.cat([multiples.to(torch.int8).flatten(-2), _viewed(scales, torch.int8)], -1)

    def decode(self, stored: Tensor) -> Tensor:
        """Exactly, so 8-bit rows come as float32."""
        if self.bits != 8:
            return stored
        scales = _viewed(stored[..., self.width :], torch.bfloat16).float()
        groups = stored[..., : self.width].unflatten(-1, (-1, group_size(self.width)))
        return (groups * scales[..., None]).flatten(-2)

    def for_attention(self, stored: Tensor) -> Tensor:
        return self.decode(stored).to(self.dtype) if self.bits else stored


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another type. A view of another width needs an aligned and unbroken last axis."""
    width = tensor.shape[-1] * tensor.dtype.itemsize // dtype.itemsize
    flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(dtype).reshape(*tensor.shape[:-1], width)
