"""Rows as `cache_format` stores them. Encoded rows are still one array, which is moved like any other."""

from dataclasses import dataclass

import mlx.core as mx

from exo_jupyter.engines.cache_format import LARGEST_MULTIPLE, group_size


@dataclass(frozen=True)
class RowFormat:
    """How a cache stores its keys or its values. An 8-bit row has its multiples, then its scales' bytes."""

    width: int
    dtype: mx.Dtype  # as attention uses them
    bits: int | None = None

    def encode(self, rows: mx.array) -> mx.array:
        """From any float type."""
        if self.bits != 8:
            return rows.astype(mx.float16 if self.bits and self.dtype.size > 2 else self.dtype)
        groups = self._grouped(rows.astype(mx.float32))
        largest = mx.where(mx.isfinite(groups).all(axis=-1), mx.abs(groups).max(axis=-1), mx.nan)
        scales = (largest / LARGEST_MULTIPLE).astype(mx.bfloat16)
        step = scales.astype(mx.float32)[..., None]
        multiples = mx.clip(
            mx.where(step > 0, mx.round(groups / step), 0), -LARGEST_MULTIPLE, LARGEST_MULTIPLE
        )
        return mx.concatenate([multiples.astype(mx.int8).flatten(-2), scales.view(mx.int8)], axis=-1)

    def decode(self, stored: mx.array) -> mx.array:
        """Exactly, so 8-bit rows come as float32."""
        if self.bits != 8:
            return stored
        scales = stored[..., self.width :].view(mx.bfloat16).astype(mx.float32)
        return (self._grouped(stored[..., : self.width].astype(mx.float32)) * scales[..., None]).flatten(-2)

    def _grouped(self, rows: mx.array) -> mx.array:
        size = group_size(self.width)
        return rows.reshape(*rows.shape[:-1], self.width // size, size)


Formats = tuple[RowFormat, RowFormat]  # of keys, and of values
