"""Catches a layer's attention as it runs, and works out the weights that its kernel never stores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from math import prod
from typing import Any
from unittest import mock

import mlx.core as mx

from exo_jupyter.engines.mlx.kv_cache.views import mask_for


@dataclass(frozen=True)
class FusedAttention:
    """A call of `mx.fast.scaled_dot_product_attention`."""

    output: mx.array
    queries: mx.array  # [1, heads, tokens, dim]
    keys: mx.array  # [1, kv_heads, keys, dim]
    scale: float
    mask: mx.array | str | None
    sinks: mx.array | None  # [heads]: a score that takes part in the softmax, and has no value
    picked: mx.array | None  # which of the cache's rows the keys are, if an indexer gathered them

    @property
    def heads(self) -> int:
        return int(self.queries.shape[1])

    def weights(self, rows: Sequence[int]) -> mx.array:
        """In float32, [heads, len(rows), keys]."""
        index = mx.array(list(rows), mx.int32)
        kv_heads, n_keys, dim = self.keys.shape[1:]
        queries = self.queries[0][:, index].astype(mx.float32) * self.scale
        grouped = queries.reshape(kv_heads, self.heads // kv_heads * len(rows), dim)
        scores = grouped @ self.keys[0].astype(mx.float32).swapaxes(1, 2)
        scores = self._masked(scores.reshape(self.heads, len(rows), n_keys), index)
        if self.sinks is not None:
            sinks = mx.broadcast_to(self.sinks.astype(mx.float32)[:, None, None], (self.heads, len(rows), 1))
            scores = mx.concatenate([scores, sinks], axis=-1)
        return _softmax(scores)[..., :n_keys]

    def _masked(self, scores: mx.array, index: mx.array) -> mx.array:
        tokens, n_keys = self.queries.shape[2], self.keys.shape[2]
        if self.mask is None:
            return scores
        if isinstance(self.mask, str):  # "causal", with the last query at the last key
            mask = mx.arange(n_keys) <= index[:, None] + (n_keys - tokens)
        else:
            mask = mx.broadcast_to(self.mask, (1, self.heads, tokens, n_keys))[0][:, index]
        return mx.where(mask, scores, -mx.inf) if mask.dtype == mx.bool_ else scores + mask.astype(mx.float32)


@dataclass(frozen=True)
class EagerAttention:
    """A softmax that the layer calls itself, such as after capping the scores."""

    output: mx.array
    keys: mx.array  # the scores, [1, heads in one or two axes, tokens, keys], which are made from them
    picked: None = None

    @property
    def heads(self) -> int:
        return prod(self.keys.shape[:-2])

    def weights(self, rows: Sequence[int]) -> mx.array:
        scores = self.keys.reshape(self.heads, *self.keys.shape[-2:])
        return _softmax(scores[:, mx.array(list(rows), mx.int32)].astype(mx.float32))


Attention = FusedAttention | EagerAttention


@contextmanager
def attention_observed(tokens: int, listen: Callable[[Attention], None]) -> Iterator[None]:
    """Report each attention over `tokens` queries. Model code looks these functions up as it calls them."""
    fused, softmax, take = mx.fast.scaled_dot_product_attention, mx.softmax, mx.take_along_axis
    gathered: list[tuple[mx.array, mx.array]] = []

    def on_fused(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        output = fused(q, k, v, **options)
        picked = next((indices[0, 0, :, 0] for result, indices in gathered if result is k), None)
        scale, mask, sinks = options["scale"], mask_for(q, k, options.get("mask")), options.get("sinks")
        listen(FusedAttention(copy(output), q, k, scale, mask, sinks, picked))
        return output

    def on_softmax(scores: mx.array, *args: Any, **options: Any) -> mx.array:
        output = softmax(scores, *args, **options)
        if scores.ndim >= 4 and scores.shape[-2] == tokens:
            listen(EagerAttention(copy(output), scores))
        return output

    def on_take(array: mx.array, indices: mx.array, *args: Any, **options: Any) -> mx.array:
        gathered.append((take(array, indices, *args, **options), indices))
        return gathered[-1][0]

    with (
        mock.patch.object(mx.fast, "scaled_dot_product_attention", on_fused),
        mock.patch.multiple(mx, softmax=on_softmax, take_along_axis=on_take),
    ):
        yield


def _softmax(scores: mx.array) -> mx.array:
    """Spelled out, since `mx.softmax` is being listened to. A masked score is far enough down to give 0."""
    shifted = scores - scores.max(axis=-1, keepdims=True)
    powers = mx.where(shifted < -100, 0, mx.exp(shifted))
    return powers / powers.sum(axis=-1, keepdims=True)
